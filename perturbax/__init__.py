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
from perturbax.runtime import Manager, Report, initialize

__all__ = [
    "DamageError",
    "DamageWarning",
    "InputError",
    "Manager",
    "PeerError",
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
