"""Make failures in JAX training cheap."""

from perturbax import layout
from perturbax._errors import InputError, PerturbaxError

__all__ = ["InputError", "PerturbaxError", "layout"]
