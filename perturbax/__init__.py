"""Make failures in JAX training cheap."""

from perturbax import bounds, checkpoint, codes, faults, layout
from perturbax.errors import (
    DamageError,
    DamageWarning,
    InputError,
    PeerError,
    PerturbaxError,
    ReplicaError,
    StorageError,
    SupersededError,
)
from perturbax.launch import initialize
from perturbax.runtime import Checkpointer, Manager, PerHost, Report, Save, history, load

__all__ = [
    "Checkpointer",
    "DamageError",
    "DamageWarning",
    "InputError",
    "Manager",
    "PeerError",
    "PerHost",
    "PerturbaxError",
    "ReplicaError",
    "Report",
    "Save",
    "StorageError",
    "SupersededError",
    "bounds",
    "checkpoint",
    "codes",
    "faults",
    "history",
    "initialize",
    "layout",
    "load",
]
