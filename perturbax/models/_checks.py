"""Checks on the data that a model is given."""

import math

import numpy as np

from perturbax.errors import InputError


def check_indices(name: str, values: np.ndarray, count: float = math.inf) -> None:
    """Require integers from 0 to below `count`. Indexing would wrap or clip others in silence."""
    if values.dtype.kind not in "iu":
        raise InputError(f"The {name} are {values.dtype}. Give integers, counted from 0.")
    if (outside := values[(values < 0) | (values >= count)]).size:
        limit = "" if count == math.inf else f" to {count - 1}"
        raise InputError(f"One of the {name} is {outside[0]}. Number them from 0{limit}.")


def check_positive(**settings: float) -> None:
    """Require each setting to be above 0."""
    for name, value in settings.items():
        if not value > 0:
            raise InputError(f"{name} is {value}. It must be positive.")
