"""Make failures in JAX training cheap."""

from perturbax import bounds, checkpoint, codes, faults, layout
from perturbax.errors import (
    DamageError,
    DamageWarning,
    InputError,
    PeerError,
    PerturbaxError,
    StorageError,
    SupersededError,
)
from perturbax.launch import initialize
from perturbax.runtime import Checkpointer, Manager, PerHost, Report

__all__ = [
    "Checkpointer",
    "DamageError",
    "DamageWarning",
    "InputError",
    "Manager",
    "PeerError",
    "PerHost",
    "PerturbaxError",
    "Report",
    "StorageError",
    "SupersededError",
    "bounds",
    "checkpoint",
    "codes",
    "faults",
    "initialize",
    "layout",
]
