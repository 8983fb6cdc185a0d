"""Equally long vectors that are read and written a stretch at a time, in NumPy or in JAX.

The arithmetic of this package is written once, for both. What differs between them is here.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """`count` vectors in one array. In NumPy a write changes the array, and may overhang a row."""

    array: Any  # A matrix, or one row after another in a vector.
    count: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, array: Any, count: int, *, by_column: bool = False) -> Self:
        """Cut an array of any shape into rows. Set `by_column` if all will be read together.

        A TPU pads a matrix to a multiple of 8 rows, and a slice of one row too. So the rows lie in
        a vector, unless they are many and read together, or 32-bit indices would not reach.
        """
        matrix = isinstance(array, np.ndarray) or array.size >= 2**31 or (by_column and count > 4)
        return cls(array.reshape((count, array.size // count) if matrix else -1), count)

    @property
    def length(self) -> int:
        return self.array.size // self.count

    def zeros(self, count: int, length: int, dtype: Any) -> "Rows":
        """New rows in the same library."""
        if isinstance(self.array, np.ndarray):
            return Rows(np.zeros((count, length), dtype), count)
        return Rows.of(jnp.zeros_like(self.array, dtype, shape=(count * length,)), count)

    def index(self, row: Any, column: Any) -> tuple[Any, ...]:
        """Where an entry is in `array`."""
        row, column = jnp.asarray(row, int), jnp.asarray(column, int)
        return (row, column) if self.array.ndim == 2 else (row * self.length + column,)

    def read(self, row: Any, start: Any, size: int) -> Any:
        if isinstance(self.array, np.ndarray):
            found = self.array[row, start : start + size]
            return found if len(found) == size else np.pad(found, (0, size - len(found)))
        at, shape = self.index(row, start), (1, size)[-self.array.ndim :]
        return lax.dynamic_slice(self.array, at, shape, allow_negative_indices=False).ravel()

    def write(self, row: Any, start: Any, new: Any) -> "Rows":
        if isinstance(self.array, np.ndarray):
            self.array[row, start : start + len(new)] = new[: max(self.length - start, 0)]
            return self
        at, new = self.index(row, start), new.reshape((1, len(new))[-self.array.ndim :])
        array = lax.dynamic_update_slice(self.array, new, at, allow_negative_indices=False)
        return Rows(array, self.count)

    def columns(self, start: Any, size: int) -> Any:
        """The same stretch of every row, one after another in a vector."""
        if isinstance(self.array, jax.Array) and self.array.ndim == 2:
            return lax.dynamic_slice_in_dim(self.array, start, size, axis=1).ravel()
        return namespace(self.array).hstack([self.read(i, start, size) for i in range(self.count)])

    def with_columns(self, start: Any, new: jax.Array) -> "Rows":
        """Write what `columns` reads."""
        rows, new = self, new.ravel()
        if self.array.ndim == 2:
            new = new.reshape(self.count, len(new) // self.count)
            return Rows(lax.dynamic_update_slice_in_dim(self.array, new, start, axis=1), self.count)
        for i, stretch in enumerate(jnp.split(new, self.count)):
            rows = rows.write(i, start, stretch)
        return rows


def namespace(array: Any) -> Any:
    """The module whose functions keep `array` where it is."""
    return np if isinstance(array, np.ndarray) else jnp


def repeat(count: Any, step: Callable[[Any, Rows], Rows], rows: Rows) -> Rows:
    """`rows = step(i, rows)` for each `i` below `count`. For JAX, `step` is traced only once."""
    if not isinstance(rows.array, np.ndarray):
        return lax.fori_loop(0, count, step, rows)
    for i in range(count):
        rows = step(i, rows)
    return rows


def in_chunks(width: int, limit: int, step: Callable[[Any, int, Rows], Rows], rows: Rows) -> Rows:
    """`rows = step(start, size, rows)` for equal chunks of at most `limit` that cover `width`.

    Chunks of over 1,024 are whole multiples of 128. The last is moved back to fit, so `step` must
    do no harm to a column that it has done before.
    """
    unit = 128 if min(width, limit) > 1024 else 1
    count = max(-(-width // (limit // unit * unit)), 2 if width % unit else 1)
    if count == 1:
        return step(0, width, rows) if width else rows
    size, xp = -(-width // (count * unit)) * unit, namespace(rows.array)
    return repeat(count, lambda i, rows: step(xp.minimum(i * size, width - size), size, rows), rows)
