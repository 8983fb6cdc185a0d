"""Turning saved values into leaves like a template's: their types, places and layouts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import NamedSharding

from perturbax.errors import InputError
from perturbax.formats import StoredLeaf
from perturbax.layout.boxes import Pieces, allocate, box_of
from perturbax.layout.leaves import Leaf, OwnRow, like_keys, move, weaken
from perturbax.layout.words import is_key

_RUN = 2**18  # Values that are cast and checked at a time, so that the check takes little memory.


def build(template: Any, leaf: Leaf, stored: StoredLeaf, pieces: Pieces) -> Any:
    """The stored values and weak type, in the place and the device layout that `template` has.

    `pieces` are this rank's shards of it. A CPU device takes their memory without a copy, and
    never writes to it.

    A Python scalar in the template stands for whatever scalar was saved, so that the first step
    after a restore sees the types that every other step sees.
    """
    return lay_out(_place(template, leaf, stored, pieces), template)


def lay_out(x: Any, template: Any) -> Any:
    """`x` with the order of dimensions in device memory that `template` has, if it has one."""
    if not (isinstance(x, jax.Array) and getattr(template, "committed", True)) or is_key(x.dtype):
        return x
    layout = getattr(getattr(template, "format", None), "layout", None)
    if layout is None or layout == x.format.layout:  # type: ignore
        return x
    return jax.device_put(x, Format(layout, x.sharding))


def _place(template: Any, leaf: Leaf, stored: StoredLeaf, pieces: Pieces) -> Any:
    shape, dtype = stored.data_shape, stored.numbers
    first = (
        next(iter(pieces.values())) if pieces else np.empty((0,) * (0 not in shape) + shape, dtype)
    )
    if isinstance(template, OwnRow):
        return template.filled(first)
    kind = stored.kind if "python" in (leaf.kind, stored.kind) else leaf.kind
    if leaf.kind == "python" and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        kind = "python"  # Without x64, JAX would wrap or round it on its way to the device.
    if kind != "jax":
        x = np.array(first)
        return x.item() if kind == "python" else x if isinstance(template, np.ndarray) else x[()]

    sharding = leaf.sharding
    if sharding is None or not getattr(template, "committed", True):
        # It stays free to follow the other arguments of a jitted step to their devices.
        x = jax.device_put(first)
        return _weaken(x) if stored.weak else like_keys(x, leaf.dtype)
    if stored.weak:
        sharding = sharding.with_memory_kind("device")
    if first.shape == shape and sharding.is_fully_addressable:
        x = jax.device_put(first, sharding)
    else:
        shard = lambda index: pieces[box_of(index or (), shape)] if pieces else first[index]  # noqa: E731
        x = jax.make_array_from_callback(shape, sharding, shard, dtype)
    if stored.weak:
        x = (_weakener(sharding) if isinstance(sharding, NamedSharding) else _weaken)(x)
        return move(x, to_host=True) if leaf.offloaded else x
    if stored.dtype == stored.data_dtype:
        return x
    return jax.device_put(like_keys(x, leaf.dtype), sharding)


_weaken = jax.jit(weaken)


@functools.lru_cache(maxsize=64)
def _weakener(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    spec = sharding.spec
    run = jax.shard_map(weaken, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(run, out_shardings=sharding)


def cast_values(values: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    """`values` as `dtype`. It is an error if one overflows, or if an integer would differ."""
    if values.dtype == dtype:
        return values
    out = allocate(values.shape, dtype)
    source, target = values.reshape(-1), out.reshape(-1)
    rounds, is_complex = jnp.issubdtype(dtype, jnp.inexact), dtype.kind == "c"
    with np.errstate(all="ignore"):
        for start in range(0, source.size, _RUN):
            old, new = _widen(source[start : start + _RUN]), target[start : start + _RUN]
            new[...] = old if is_complex else np.real(old)
            back = _widen(new)
            wrong = back != old
            if rounds:
                wrong &= (np.isfinite(back) != np.isfinite(old)) | (np.isnan(back) != np.isnan(old))
                if old.dtype.kind == "c" and not is_complex:
                    wrong |= np.imag(old) != 0
            if wrong.any():
                raise InputError(
                    f"state{path} holds {old[wrong][0]}, which {dtype} cannot. Keep its type, "
                    f"{values.dtype}, and convert it yourself."
                )
    return out


def _widen(x: np.ndarray) -> np.ndarray:
    """The same numbers in a type of NumPy's own: JAX's narrow ones do not all mix."""
    return x if x.dtype.isbuiltin == 1 else x.astype(np.float32)
