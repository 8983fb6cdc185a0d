"""Encoding and decoding of one leaf, which has a row per data shard.

This module chooses among the three sets of kernels. Words go to `_numpy_kernels` or `_xla_kernels`,
whichever keeps the leaf where it is. Floating-point values are weighted by a plain matmul here,
except in large real JAX arrays, which go to `_value_kernels`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from perturbax.codes import _numpy_kernels, _value_kernels, _xla_kernels
from perturbax.codes._forms import is_traced, keep_weak_type, to_device_memory
from perturbax.codes._matrices import Matrices
from perturbax.codes._solvers import Plan
from perturbax.codes._symbols import Symbols, lift, lower, matmul, namespace
from perturbax.errors import InputError


def run(function: Callable[..., Any], matrices: Matrices, leaf: Any, *rest: Any) -> Any:
    """Call `function(matrices, leaf, *rest)` where the leaf is: in NumPy, or under `jit`.

    `function` must accept both kinds of array. It is compiled once for each code and shape.
    """
    if isinstance(leaf, np.ndarray) and not is_traced(rest):
        with np.errstate(all="ignore"):  # Lost shards hold garbage.
            return function(matrices, leaf, *jax.tree.map(np.asarray, rest))
    if isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise InputError(f"`jit` would narrow a NumPy {leaf.dtype} leaf. Call this outside `jit`.")
    return _jitted(function)(matrices, jax.tree.map(to_device_memory, leaf), *rest)


def encode_leaf(matrices: Matrices, leaf: Any) -> Symbols:
    """The checksums of one leaf, as arrays with a row per checksum."""
    if _is_large_and_real(matrices, leaf):
        return _value_kernels.encode(matrices, leaf.reshape(len(leaf), -1))
    words, values = _lift_lazily(matrices, leaf)
    sums = None if values is None else matmul(matrices.weights, values)
    return Symbols(encode_words(matrices, words), sums)


def decode_leaf(matrices: Matrices, leaf: Any, stored: Symbols, plan: Plan) -> Any:
    """One leaf, with the plan's targets rebuilt and the other rows untouched."""
    if _is_large_and_real(matrices, leaf):
        rows = leaf.reshape(len(leaf), -1)
        new = _value_kernels.decode(matrices, rows, stored, plan)
        return keep_weak_type(new.reshape(leaf.shape), leaf)
    words, values = _lift_lazily(matrices, leaf)
    words = decode_words(matrices, words, stored.words, plan)
    if _is_words(matrices, leaf):
        new = words.reshape(leaf.shape)
    elif values is None:
        new = lower(Symbols(words), leaf.shape[1:], leaf.dtype)
    else:
        values = decode_values(matrices, values, stored.values, plan)
        alive = plan.alive[: len(leaf)].reshape(-1, *[1] * (leaf.ndim - 1))
        new = lower(Symbols(words, values), leaf.shape[1:], leaf.dtype)
        new = namespace(leaf).where(alive, leaf, new)
    return keep_weak_type(new, leaf)


def encode_words(matrices: Matrices, words: Any) -> Any:
    """The checksums of `uint32[num_data, n]`: a row each, with `n` padded to whole parts."""
    return _kernels(words).encode(matrices.binary, words)


def decode_words(matrices: Matrices, words: Any, stored: Any, plan: Plan) -> Any:
    """`words` with the plan's targets rebuilt from `stored`, the result of `encode_words`."""
    return _kernels(words).decode(matrices.binary, words, stored, plan)


def decode_values(matrices: Matrices, values: Any, stored: Any, plan: Plan) -> Any:
    """`values` with the plan's targets rebuilt from `stored`, their weighted sums."""
    values, _, found = estimate_values(matrices, values, stored, plan)
    if not isinstance(values, np.ndarray):
        return values.at[plan.targets].set(found, mode="drop")
    real = plan.targets < matrices.num_data
    values[plan.targets[real]] = found[real]
    return values


def estimate_values(
    matrices: Matrices, values: Any, stored: Any, plan: Plan
) -> tuple[Any, Any, Any]:
    """The survivors with zeros for the lost, their syndromes, and a row for each target."""
    assert plan.values is not None
    xp, alive = namespace(values), plan.alive[:, None]
    values = xp.where(alive[: matrices.num_data], values, 0)  # Multiplying would let a NaN through.
    syndromes = xp.where(alive[matrices.num_data :], stored - matmul(matrices.weights, values), 0)
    found = matmul(plan.values.solve, syndromes) * plan.values.gain.astype(values.dtype)
    return values, syndromes, found


@functools.cache
def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def gathered(matrices: Matrices, *arrays: Any) -> Any:
        return function(matrices, *jax.tree.map(_gather, arrays))

    return jax.jit(gathered, static_argnums=0)


def _gather(array: jax.Array) -> jax.Array:
    """Replicate an array that is sharded over explicit axes, where slicing it would raise."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def _kernels(words: Any) -> Any:
    return _numpy_kernels if isinstance(words, np.ndarray) else _xla_kernels


def _is_words(matrices: Matrices, leaf: Any) -> bool:
    """Whether the XLA kernels can read this leaf as it is."""
    dtypes = ("uint32", "int32", "float32") if matrices.exact else ("uint32", "int32")
    return str(leaf.dtype) in dtypes and not isinstance(leaf, np.ndarray)


def _is_large_and_real(matrices: Matrices, leaf: Any) -> bool:
    """Whether the tuned kernels for weighted leaves apply."""
    large = not isinstance(leaf, np.ndarray) and leaf.size >= len(leaf) * _value_kernels.MIN_SIZE
    return large and not matrices.exact and str(leaf.dtype) in ("float32", "float64")


def _lift_lazily(matrices: Matrices, leaf: Any) -> Symbols:
    """`lift`, without the copy that a bit cast costs where the kernels need none."""
    if _is_words(matrices, leaf):
        return Symbols(leaf.reshape(len(leaf), leaf.size // len(leaf)))
    return lift(leaf, matrices.exact)
