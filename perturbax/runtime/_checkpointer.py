"""The Manager in the shape of Orbax's `training.Checkpointer`."""


class Checkpointer:
    """Stands in for `orbax.checkpoint.v1.training.Checkpointer`."""
