"""One shard of a leaf as *symbols*, the form on which every code is linear, and back.

`lift` turns it into 32-bit *words*, which are summed exactly, and under an approximate code a
floating-point shard also into *values*, which are summed with real weights. `lower` undoes it.
Both are vectors, of NumPy or of JAX.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.codes._rows import namespace
from perturbax.layout import from_words, num_words, to_words

# Narrower floats go exactly: their weighted sums would need more memory than their bits do.
_WEIGHTED = {"float32": "float32", "float64": "float64"}
_WEIGHTED |= {"complex64": "float32", "complex128": "float64"}


class Symbols(NamedTuple):
    """What is summed: `words` modulo 2^32, and for a weighted leaf `values` in floating point.

    The values of a weighted leaf are finite. Its words hold each shard's floor, its least finite
    value, and two bits per element that mark NaN and the infinities.
    """

    words: Any
    values: Any = None


def value_dtype(dtype: Any, exact: bool) -> np.dtype | None:
    """The type in which a leaf is weighted, or None if it is carried exactly."""
    return None if exact or str(dtype) not in _WEIGHTED else np.dtype(_WEIGHTED[str(dtype)])


def symbol_counts(shape: tuple[int, ...], dtype: Any, exact: bool) -> Symbols:
    """The numbers of words and, if it is weighted, of values for one shard of this shape."""
    if (real := value_dtype(dtype, exact)) is None:
        return Symbols(num_words(shape, dtype))
    size = math.prod(shape) * dtype.itemsize // real.itemsize
    return Symbols(num_words((), real) + -(-size // 16), size)


def lift(shard: Any, exact: bool) -> Symbols:
    """The symbols of `shard`."""
    if value_dtype(shard.dtype, exact) is None:
        return Symbols(to_words(shard))
    xp, values = namespace(shard), to_real(shard.reshape(-1))
    finite = xp.isfinite(values)
    odd, high, low = (x.astype(np.uint8) for x in (~finite, values == np.inf, values == -np.inf))
    strips = xp.split(pad_to(odd + high + 2 * low, 16), 16)  # 1 is NaN, 2 is inf, 3 is -inf.
    packed = sum(strip.astype(np.uint32) << 2 * i for i, strip in enumerate(strips))
    floor = floor_words(xp.where(finite, values, np.inf).min(initial=np.inf, keepdims=True))
    return Symbols(xp.hstack([floor, packed]), finite_part(values))


def lower(symbols: Symbols, shape: tuple[int, ...], dtype: Any) -> Any:
    """Undo `lift`, for a shard of the given shape. Padding is ignored.

    No value falls below its shard's floor, so rounding cannot make a variance negative.
    """
    words, values = symbols
    if values is None:
        return from_words(words, shape, dtype)
    xp, real = namespace(values), values.dtype
    count, size = symbol_counts(shape, dtype, exact=False)
    packed = words[num_words((), real) : count]
    marks = xp.hstack([(packed >> 2 * i & 3).astype(np.uint8) for i in range(16)])[:size]
    values = xp.clip(values[:size], from_words(words, (), real), np.finfo(real).max)
    for mark, special in enumerate((np.nan, np.inf, -np.inf), start=1):
        values = xp.where(marks == mark, special, values)
    return from_real(values, dtype).reshape(shape)


def to_real(array: Any) -> Any:
    """A real array as it is; a complex one with its imaginary parts after the real ones."""
    return namespace(array).hstack([array.real, array.imag]) if array.dtype.kind == "c" else array


def from_real(array: Any, dtype: Any) -> Any:
    """Undo `to_real`. Arithmetic with `1j` would spread a NaN to the other part."""
    if dtype.kind != "c":
        return array
    pair = (xp := namespace(array)).split(array, 2, axis=-1)
    return lax.complex(*pair) if xp is jnp else np.stack(pair, axis=-1).view(dtype)[..., 0]


def floor_words(floor: Any) -> Any:
    """A floor as words. Either zero could have been the least, and both must give the same."""
    return to_words(namespace(floor).where(floor == 0, 0, floor))


def finite_part(values: Any, keep: Any = True) -> Any:
    """`values` with zeros for NaN and the infinities, and wherever `keep` is false."""
    xp = namespace(values)
    return xp.where(xp.isfinite(values) & keep, values, 0)


def pad_to(vector: Any, multiple: int) -> Any:
    """`vector` with zeros after it, up to a multiple."""
    extra = -len(vector) % multiple
    return namespace(vector).pad(vector, (0, extra)) if extra else vector


def matmul(matrix: Any, array: Any) -> Any:
    """`matrix @ array` in the type of `array`, at full precision on any back end."""
    if isinstance(array, np.ndarray):
        return np.asarray(matrix, array.dtype) @ array
    return jnp.matmul(jnp.asarray(matrix, array.dtype), array, precision=lax.Precision.HIGHEST)
