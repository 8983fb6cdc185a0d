"""The assumptions of the bounds, as errors."""

import math
from typing import Any

import numpy as np

from perturbax.errors import InputError


def number(name: str, value: Any, *, zero: bool = False) -> float:
    """`value` as a finite float above 0, or at 0 if `zero` allows it."""
    x = _as_float(value)
    if not (0 < x < math.inf or (zero and x == 0)):
        wanted = "0 or more" if zero else "above 0"
        raise InputError(f"`{name}` is {value!r}. Pass one finite number, {wanted}.")
    return x


def contraction(rate: Any) -> float:
    """`rate` as a float between 0 and 1."""
    if not 0 < _as_float(rate) < 1:
        raise InputError(
            f"`rate` is {rate!r}, but the bounds hold only if each step shrinks the distance to "
            "the optimum by a factor between 0 and 1. Measure the cost with `faults.run_trials`."
        )
    return float(rate)


def sizes(name: str, values: Any) -> np.ndarray:
    """`values` as float64, with a last axis of steps, none negative or not finite."""
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"`{name}` must be an array of numbers, from outside jit.") from None
    if not array.ndim:
        raise InputError(f"`{name}` is one number. Pass one for each step, from step 0.")
    if (bad := np.argwhere(~(np.isfinite(array) & (array >= 0)))).size:
        where = ", ".join(map(str, bad[0]))
        raise InputError(
            f"`{name}[{where}]` is {array[tuple(bad[0])]}. Each must be finite and not negative."
        )
    return array


def log(x: Any) -> np.ndarray:
    """The logarithm, which is -inf at 0, without a warning."""
    with np.errstate(divide="ignore"):
        return np.log(x)


def _as_float(value: Any) -> float:
    """`value` if it is one concrete number, and else NaN. `float` alone would accept text."""
    try:
        return math.nan if isinstance(value, str | bytes) or np.ndim(value) else float(value)
    except (TypeError, ValueError):
        return math.nan
