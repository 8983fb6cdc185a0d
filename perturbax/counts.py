"""Whole numbers: checking those that users pass, and cutting a total into parts."""

import math
import operator
from typing import Any

from perturbax.errors import InputError


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python integer, if it is an integer and large enough."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise InputError(f"`{name}` is {value!r}. Pass a whole number, at least {least}.")


def share(fraction: float, count: int) -> int:
    """`fraction` of `count`, rounded up, but not by a rounding error."""
    return math.ceil(fraction * count * (1 - 1e-12))


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that hold `total`."""
    return -(-total // -(-total // most))
