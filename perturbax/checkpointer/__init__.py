"""`Checkpointer`: Orbax's `training.Checkpointer`, as a front on the engine."""

from perturbax.checkpointer._checkpointer import Checkpointer

__all__ = ["Checkpointer"]
