"""Make failures in JAX training cheap."""

from perturbax import bounds, checkpoint, codes, faults, layout, runtime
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

# Programs may import it from there too. `runtime` lies below `launch`, so it cannot do this itself.
runtime.__dict__["initialize"] = initialize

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
