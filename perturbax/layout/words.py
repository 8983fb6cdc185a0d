"""Any array as 32-bit words and back, keeping every bit."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SQUARE = 128 * 128  # Words that fill a TPU's tiles whichever way they are turned.


def is_key(dtype: Any) -> bool:
    """Whether `dtype` is that of typed random keys."""
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def num_words(shape: tuple[int, ...], dtype: Any) -> int:
    """The length of `to_words` for an array. Types narrower than a byte take a byte.

    Args:
        shape: The array's shape.
        dtype: The array's dtype.
    """
    return -(-math.prod(shape) * _itemsize(dtype) // 4)


def to_words(x: Any) -> Any:
    """Flatten `x` to `uint32[num_words]`, padded with zeros.

    A NumPy array stays on the host, where 64-bit values are safe from JAX's narrowing. Flattening
    gathers a sharded array, so call this on one shard, under `shard_map`.

    Args:
        x: A JAX or NumPy array.
    """
    if isinstance(x, np.ndarray | np.generic):
        data = to_bits(x)
        return (np.pad(data, (0, -data.size % 4)) if data.size % 4 else data).view(np.uint32)
    return _regroup(to_bits(x), 32)


def from_words(words: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Rebuild the array that `to_words` flattened.

    Args:
        words: A vector of `uint32`. Words past the array's end are ignored.
        shape: The array's shape.
        dtype: The array's dtype.
    """
    return from_bits(words[: num_words(shape, dtype)], shape, dtype)


def to_bits(x: Any) -> Any:
    """`x` as a vector of unsigned integers: bytes in NumPy, else its own width, up to 32 bits."""
    if isinstance(x, np.ndarray | np.generic):
        return np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    x = (jax.random.key_data(x) if is_key(x.dtype) else x).reshape(-1)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        bits = _interleave([_unsigned(lax.real(x)), _unsigned(lax.imag(x))])
    else:
        bits = _unsigned(x)
    return _regroup(bits, min(8 * bits.dtype.itemsize, 32))


def from_bits(bits: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Undo `to_bits`, from a vector of unsigned integers of any width."""
    if is_key(dtype):
        return jax.random.wrap_key_data(bits.reshape(*shape, _itemsize(dtype) // 4), dtype=dtype)
    size, dtype = math.prod(shape), jnp.dtype(dtype)
    if isinstance(bits, np.ndarray):
        return bits.view(dtype)[:size].reshape(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        pairs = _deal(from_bits(bits, (2 * size,), jnp.finfo(dtype).dtype), 2)
        return lax.complex(*pairs).reshape(shape)
    x = _regroup(bits, 8 * dtype.itemsize)[:size].reshape(shape)
    if dtype == np.bool_:
        return x != 0
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def _unsigned(x: jax.Array) -> jax.Array:
    """The bits of each value as an unsigned integer of at least a byte."""
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}"))
    return x.astype(f"uint{8 * x.dtype.itemsize}")


def _regroup(bits: jax.Array, width: int) -> jax.Array:
    """The same bytes, least significant first, in integers of `width` bits.

    A bit cast would do this through an array with a last axis of 2 or 4, which a TPU pads to 128.
    """
    have, dtype = 8 * bits.dtype.itemsize, f"uint{width}"
    if have == width:
        return bits
    if (have, width) == (32, 8) and len(bits) >= _SQUARE:
        return lax.platform_dependent(bits, cpu=_to_bytes, default=_narrow)
    if have > width:
        return _narrow(bits, width)
    hands = _deal(jnp.pad(bits, (0, -len(bits) % (width // have))), width // have)
    shifted = (x.astype(dtype) << i * have for i, x in enumerate(hands))
    return functools.reduce(lax.bitwise_or, shifted)


def _narrow(bits: jax.Array, width: int = 8) -> jax.Array:
    shifts = range(0, 8 * bits.dtype.itemsize, width)
    return _interleave([(bits >> shift).astype(f"uint{width}") for shift in shifts])


def _to_bytes(words: jax.Array) -> jax.Array:
    """`_narrow` along a middle axis: ten times as quick on a CPU, but a further copy on a GPU."""
    columns = jnp.pad(words, (0, -len(words) % _SQUARE)).reshape(-1, 128).T
    spread = lax.broadcast_in_dim(columns, (128, 4, columns.shape[1]), (0, 2))
    spread >>= 8 * lax.broadcasted_iota(np.uint32, spread.shape, 1)
    return spread.astype(np.uint8).reshape(512, columns.shape[1]).T.reshape(-1)[: 4 * len(words)]


def _deal(x: jax.Array, count: int) -> list[jax.Array]:
    """`[x[0::count], x[1::count], ...]`"""
    return [lax.slice(x, [min(i, len(x))], [len(x)], [count]) for i in range(count)]


def _interleave(hands: list[jax.Array]) -> jax.Array:
    """Undo `_deal`."""
    gap, zero = len(hands) - 1, np.zeros((), hands[0].dtype)
    if not hands[0].size:
        return hands[0]
    spread = (lax.pad(x, zero, [(i, gap - i, gap)]) for i, x in enumerate(hands))
    return functools.reduce(lax.bitwise_or, spread)


def _itemsize(dtype: Any) -> int:
    return dtype.itemsize if is_key(dtype) else jnp.dtype(dtype).itemsize
