"""Make failures in JAX training cheap."""

from perturbax import bounds, checkpoint, codes, faults, layout
from perturbax.catalog import Save
from perturbax.checkpointer import Checkpointer
from perturbax.errors import (
    DamageError,
    DamageWarning,
    DivergedError,
    InputError,
    PeerError,
    PerturbaxError,
    ReplicaError,
    StorageError,
    SupersededError,
)
from perturbax.formats import Incident
from perturbax.launch import initialize
from perturbax.manager import Manager
from perturbax.recovery import Report, fork, history, incidents, load
from perturbax.state import PerHost

__all__ = [
    "Checkpointer",
    "DamageError",
    "DamageWarning",
    "DivergedError",
    "Incident",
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
    "fork",
    "history",
    "incidents",
    "initialize",
    "layout",
    "load",
]
