"""The Manager, and the engine under it: one thread that owns the run, and its workers."""

from perturbax.manager._engine import Engine, Progress, is_clean_exit, observe_saves
from perturbax.manager._job import JobContext
from perturbax.manager._manager import Manager
from perturbax.manager._metrics import Metrics
from perturbax.manager._restore import restart_event
from perturbax.manager._settings import ManagerSettings

__all__ = [
    "Engine",
    "JobContext",
    "Manager",
    "ManagerSettings",
    "Metrics",
    "Progress",
    "is_clean_exit",
    "observe_saves",
    "restart_event",
]
