"""Any array as 32-bit words and back, keeping every bit."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def is_key(dtype: Any) -> bool:
    """Whether `dtype` is that of typed random keys."""
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def num_words(shape: tuple[int, ...], dtype: Any) -> int:
    """The length of `to_words` for such an array. Types narrower than a byte take a byte."""
    return -(-math.prod(shape) * _itemsize(dtype) // 4)


def to_words(x: Any) -> Any:
    """Flatten `x` to `uint32[num_words]`, padded with zeros.

    A NumPy array stays on the host, where 64-bit values are safe from JAX's narrowing. Flattening
    gathers a sharded array, so call this on one shard, under `shard_map`.
    """
    if isinstance(x, np.ndarray | np.generic):
        data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        return (np.pad(data, (0, -data.size % 4)) if data.size % 4 else data).view(np.uint32)
    if is_key(x.dtype):
        x = jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        x = jnp.stack([lax.real(x), lax.imag(x)], axis=-1)
    x = x.reshape(-1)
    if x.dtype == bool:
        x = x.astype(jnp.uint8)
    elif (width := jax.dtypes.itemsize_bits(x.dtype)) < 8:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{width}")).astype(jnp.uint8)
    if (per_word := 4 // x.dtype.itemsize) > 1:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{32 // per_word}"))
        x = jnp.pad(x, (0, -x.size % per_word)).reshape(-1, per_word)
    return lax.bitcast_convert_type(x, jnp.uint32).reshape(-1)


def from_words(words: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Undo `to_words`. Words past the array's end are ignored."""
    size = math.prod(shape)
    words = words[: num_words(shape, dtype)]
    if is_key(dtype):
        return jax.random.wrap_key_data(words.reshape(*shape, _itemsize(dtype) // 4), dtype=dtype)
    dtype = jnp.dtype(dtype)
    if isinstance(words, np.ndarray):
        return words.view(dtype)[:size].reshape(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        pairs = from_words(words, (*shape, 2), jnp.finfo(dtype).dtype)
        return lax.complex(pairs[..., 0], pairs[..., 1])
    if dtype.itemsize == 8:
        return lax.bitcast_convert_type(words.reshape(size, 2), dtype).reshape(shape)
    x = lax.bitcast_convert_type(words, jnp.dtype(f"uint{8 * dtype.itemsize}"))
    x = x.reshape(-1)[:size].reshape(shape)
    if dtype == np.bool_:
        return x != 0
    if (width := jax.dtypes.itemsize_bits(dtype)) < 8:
        x = x.astype(jnp.dtype(f"uint{width}"))
    return lax.bitcast_convert_type(x, dtype)


def _itemsize(dtype: Any) -> int:
    return dtype.itemsize if is_key(dtype) else jnp.dtype(dtype).itemsize
