"""Models to train and to break. Import the one you need, such as `models.transformer`."""
