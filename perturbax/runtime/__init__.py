"""The Manager: what is due, one capture for it, and the choice of what to recover from."""

from perturbax.durable import Save
from perturbax.runtime._claims import remember_claims
from perturbax.runtime._export import export
from perturbax.runtime._load import history, list_leaves, load
from perturbax.runtime._manager import Manager
from perturbax.runtime._observers import Progress, observe_saves
from perturbax.runtime._per_host import PerHost
from perturbax.runtime._preemption import note_jax_handler
from perturbax.runtime._report import Report
from perturbax.runtime.adapter import Checkpointer

__all__ = [
    "Checkpointer",
    "Manager",
    "PerHost",
    "Progress",
    "Report",
    "Save",
    "export",
    "history",
    "list_leaves",
    "load",
    "note_jax_handler",
    "observe_saves",
    "remember_claims",
]
