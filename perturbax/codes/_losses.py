"""The `lost` argument of codes and schemes: how it is read, and the error when it is too long."""

import operator
from collections.abc import Iterable

import jax

from perturbax.errors import InputError


class TooManyLossesError(InputError):
    """More was lost than a code or a scheme can rebuild."""


def as_indices(lost: Iterable[int], limit: int, meaning: str) -> tuple[int, ...]:
    """The distinct members of `lost` in order, each checked to be an index below `limit`.

    Args:
        meaning: What the indices count, to end the message about one that is out of range.
    """
    try:
        given = list(lost)
        indices = sorted({operator.index(index) for index in given})
    except jax.errors.TracerIntegerConversionError:
        raise InputError(
            "`lost` is traced, but must be concrete. Make it a static argument, or pass "
            "`plan(lost)` into the jitted function to compile once for all patterns of a size."
        ) from None
    except TypeError:
        given = indices = None
    if given is None or indices is None or any(isinstance(index, bool) for index in given):
        raise InputError(
            f"`lost` must list indices, such as [0, 3], but is {lost!r}. "
            "Convert a mask with `numpy.flatnonzero`."
        )
    if outside := [index for index in indices if not 0 <= index < limit]:
        raise InputError(f"`lost` holds {outside}, but {meaning}.")
    return tuple(indices)
