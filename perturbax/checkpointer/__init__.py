"""`Checkpointer`: Orbax's `training.Checkpointer`, carried out by a Manager."""

from perturbax.runtime.adapter._checkpointer import Checkpointer

__all__ = ["Checkpointer"]
