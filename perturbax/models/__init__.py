"""Models to train and to break. Import the one you need, such as `models.transformer`."""

__all__: list[str] = []
