"""Leaves as *symbols*, the form on which every code is linear, and back.

`lift` turns a leaf into 32-bit *words*, which are summed exactly, and under an approximate code a
floating-point leaf also into *values*, which are summed with real weights. `lower` undoes it.
Arrays here have one row per shard, and may be NumPy's or JAX's.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.layout import from_words, num_words, to_words

# Narrower floats go exactly: their weighted sums would need more memory than their bits do.
_WEIGHTED = {"float32": "float32", "float64": "float64"}
_WEIGHTED |= {"complex64": "float32", "complex128": "float64"}
_NON_FINITE = (np.nan, np.inf, -np.inf)


class Symbols(NamedTuple):
    """What is summed: `words` modulo 2^32, and for a weighted leaf `values` in floating point.

    The values of a weighted leaf are finite. Its words hold each shard's floor, its least finite
    value, and two bits per element that mark NaN and the infinities.
    """

    words: Any
    values: Any = None


def namespace(array: Any) -> Any:
    """The module whose functions keep `array` where it is."""
    return np if isinstance(array, np.ndarray) else jnp


def value_dtype(dtype: Any, exact: bool) -> np.dtype | None:
    """The type in which a leaf is weighted, or None if it is carried exactly."""
    return None if exact or str(dtype) not in _WEIGHTED else np.dtype(_WEIGHTED[str(dtype)])


def symbol_counts(shape: tuple[int, ...], dtype: Any, exact: bool) -> tuple[int, int]:
    """The numbers of words and of values for one shard of this shape."""
    if (real := value_dtype(dtype, exact)) is None:
        return num_words(shape, dtype), 0
    size = math.prod(shape) * dtype.itemsize // real.itemsize
    return num_words((), real) + -(-size // 16), size


def lift(leaf: Any, exact: bool) -> Symbols:
    """The symbols of each row of `leaf`."""
    xp, real = namespace(leaf), value_dtype(leaf.dtype, exact)
    if real is None:
        return Symbols(_to_words(leaf))
    values = leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))
    if leaf.dtype != real:
        values = xp.hstack([values.real, values.imag])
    if xp is np and np.isfinite(values).all():
        return Symbols(plain_side_words(values), values)
    return Symbols(side_words(values), finite_part(values))


def side_words(values: Any) -> Any:
    """What a weighted leaf needs exactly: each row's floor, then its packed marks."""
    xp, (count, size) = namespace(values), values.shape
    finite = xp.isfinite(values)
    marks = xp.where(finite, 0, xp.where(values > 0, 2, xp.where(values < 0, 3, 1)))
    marks = pad_to(marks.astype(np.uint32), 16).reshape(count, 16, -(-size // 16))
    packed = sum(marks[:, i] << 2 * i for i in range(16))
    return xp.hstack([floor_words(xp.where(finite, values, np.inf)), packed])


def plain_side_words(values: Any) -> Any:
    """`side_words`, for values that are all finite."""
    return namespace(values).pad(floor_words(values), ((0, 0), (0, -(-values.shape[1] // 16))))


def finite_part(values: Any) -> Any:
    """`values` with zeros for NaN and the infinities."""
    xp = namespace(values)
    return xp.where(xp.isfinite(values), values, 0)


def floors_of(words: Any, real: Any) -> Any:
    """The least finite value of each shard, as a column."""
    return _from_words(words, (1,), real)


def lower(symbols: Symbols, shape: tuple[int, ...], dtype: Any) -> Any:
    """Undo `lift`, for shards of the given shape. Padding is ignored.

    No value falls below its shard's floor, so rounding cannot make a variance negative.
    """
    words, values = symbols
    if values is None:
        return _from_words(words, shape, dtype)
    xp, real = namespace(values), values.dtype
    count, size = symbol_counts(shape, dtype, exact=False)
    packed = words[:, num_words((), real) : count]
    marks = xp.hstack([packed >> 2 * i & 3 for i in range(16)])[:, :size]
    values = xp.clip(values[:, :size], floors_of(words, real), np.finfo(real).max)
    for mark, special in enumerate(_NON_FINITE, start=1):
        values = xp.where(marks == mark, special, values)
    if dtype != real:
        pair = values[:, : size // 2], values[:, size // 2 :]
        values = lax.complex(*pair) if xp is jnp else np.stack(pair, axis=-1).view(dtype)
    return values.reshape(len(values), *shape)


def pad_to(array: Any, multiple: int) -> Any:
    """`array` with zeros after its last axis, up to a multiple."""
    if not (extra := -array.shape[-1] % multiple):
        return array
    return namespace(array).pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)])


def matmul(matrix: Any, array: Any) -> Any:
    """`matrix @ array` in the type of `array`, at full precision on any back end."""
    if isinstance(array, np.ndarray):
        return np.asarray(matrix, array.dtype) @ array
    return jnp.matmul(jnp.asarray(matrix, array.dtype), array, precision=lax.Precision.HIGHEST)


def floor_words(values: Any) -> Any:
    """The least value of each row, as words."""
    floors = values.min(axis=1, initial=np.inf)
    return _to_words(namespace(values).where(floors == 0, 0, floors))  # Either zero could win.


def _to_words(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return jax.vmap(to_words)(leaf)
    if leaf[0].nbytes % 4:
        return np.stack([to_words(row) for row in leaf])
    return to_words(leaf).reshape(len(leaf), leaf[0].nbytes // 4)  # No copy.


def _from_words(words: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    if not isinstance(words, np.ndarray):
        return jax.vmap(lambda row: from_words(row, shape, dtype))(words)
    data = np.ascontiguousarray(words).view(np.uint8)[:, : math.prod(shape) * dtype.itemsize]
    return np.ascontiguousarray(data).view(dtype).reshape(len(words), *shape)
