"""The Manager, and the engine under it: one thread that owns the run, and its workers."""

from perturbax.manager._engine import Progress, observe_saves
from perturbax.manager._manager import Manager

__all__ = ["Manager", "Progress", "observe_saves"]
