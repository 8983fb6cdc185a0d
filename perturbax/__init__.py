"""Make failures in JAX training cheap."""

from perturbax import checkpoint, codes, layout
from perturbax._errors import (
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
    "checkpoint",
    "codes",
    "initialize",
    "layout",
]
