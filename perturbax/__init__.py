"""Make failures in JAX training cheap."""

from perturbax import checkpoint, codes, layout
from perturbax._errors import InputError, PerturbaxError

__all__ = ["InputError", "PerturbaxError", "checkpoint", "codes", "layout"]
