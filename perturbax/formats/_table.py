"""A long list of ranks or hosts, stored as the rule that makes it."""

import functools
import math
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, Struct

from perturbax.formats._fields import MOST_DEVICES, Positive, require

_Value = Annotated[int, Meta(ge=-MOST_DEVICES, le=MOST_DEVICES)]


class Table(Struct, frozen=True, array_like=True, dict=True):
    """Each of `starts`, spread by each of `steps` in turn into `count` values `stride` apart.

    The ranks of a mesh's devices are such a sum of strides, whatever its size. An irregular list
    has more `starts`, and at worst is all of them.

    >>> Table.of(np.array([0, 0, 4, 4, 1, 1, 5, 5]))
    Table(starts=(0,), steps=((2, 1), (2, 4), (2, 0)))
    """

    starts: Annotated[tuple[_Value, ...], Meta(min_length=1)]
    steps: Annotated[tuple[tuple[Positive, _Value], ...], Meta(max_length=32)] = ()

    def __post_init__(self) -> None:
        require(self.size <= MOST_DEVICES, "a table of ranks is too long")

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        values, steps = np.ravel(values), []
        while len(values) > 1:
            gaps = np.diff(values)
            # A step repeats between the places where the first gap does not.
            count = int(np.gcd.reduce(np.flatnonzero(gaps != gaps[0]) + 1, initial=len(values)))
            if count == 1:
                break
            steps.insert(0, (count, int(gaps[0])))
            values = values[::count]
        return cls(tuple(values.tolist()), tuple(steps))

    @property
    def size(self) -> int:
        return len(self.starts) * math.prod(count for count, _ in self.steps)

    @functools.cached_property
    def values(self) -> np.ndarray:
        values = np.array(self.starts, np.int32)
        for count, stride in self.steps:
            values = np.add.outer(values, stride * np.arange(count, dtype=np.int32)).ravel()
        return values

    def is_below(self, limit: int) -> bool:
        """Whether every value is in `range(limit)`."""
        reaches = [(count - 1) * stride for count, stride in self.steps]
        least = min(self.starts) + sum(reach for reach in reaches if reach < 0)
        return least >= 0 and max(self.starts) + sum(r for r in reaches if r > 0) < limit
