"""Weighted sums of large real leaves in XLA.

The results are those of the plain path in `_leaves`. The work on NaN and infinities is skipped
when there are none, and decoding writes only the lost rows.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.codes import _xla_kernels
from perturbax.codes._matrices import Matrices
from perturbax.codes._solvers import Plan
from perturbax.codes._symbols import (
    Symbols,
    finite_part,
    floor_words,
    floors_of,
    lower,
    matmul,
    plain_side_words,
    side_words,
    symbol_counts,
)
from perturbax.layout import num_words

MIN_SIZE = 2**14  # Below this many values per shard, the plain path is as quick.


def encode(matrices: Matrices, values: jax.Array) -> Symbols:
    """The checksums of `values`, which is `[num_data, n]`."""
    matrix, binary, num_parts = matrices.weights, matrices.binary, matrices.num_parts
    sums = matmul(matrix, values)
    clean = jnp.isfinite(sums.sum())  # Every shard has a weight in some checksum.
    width = -(-symbol_counts(values.shape[1:], values.dtype, exact=False)[0] // num_parts)

    def without_marks() -> jax.Array:
        floors = binary[:, ::num_parts] @ floor_words(values)  # They open each shard's first part.
        return jnp.pad(floors, ((0, 0), (0, width - floors.shape[1]))).reshape(len(matrix), -1)

    words = lax.cond(clean, without_marks, lambda: _xla_kernels.encode(binary, side_words(values)))
    return Symbols(words, _unless(clean, lambda _: matmul(matrix, finite_part(values)), sums))


def decode(matrices: Matrices, values: jax.Array, stored: Symbols, plan: Plan) -> jax.Array:
    """`values` with the plan's targets rebuilt, in place if it was donated."""
    assert plan.values is not None
    (num_data, width), dtype = values.shape, values.dtype
    alive, weights = plan.alive, matrices.weights.astype(dtype)
    clean = (jnp.isfinite(values.sum(axis=1)) | ~alive[:num_data]).all()
    words = lax.cond(clean, plain_side_words, side_words, values)
    targets = jnp.minimum(plan.targets, num_data - 1)
    words = _xla_kernels.decode(matrices.binary, words, stored.words, plan)[targets]
    floors, ceiling = floors_of(words, dtype)[:, 0], jnp.finfo(dtype).max
    solve, gain = plan.values.solve.astype(dtype), plan.values.gain.astype(dtype)
    num_targets = (plan.targets < num_data).sum()

    def rebuild(values: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        def read(array: jax.Array, row: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(array[row], start, size, allow_negative_indices=False)

        rows = [jnp.where(alive[i], finite_part(read(values, i)), 0) for i in range(num_data)]
        syndromes = [
            jnp.where(alive[num_data + j], read(stored.values, j) - _dot(row, rows), 0)
            for j, row in enumerate(weights)
        ]

        def write(i: jax.Array, values: jax.Array) -> jax.Array:
            found = jnp.clip(_dot(solve[i], syndromes) * gain, floors[i], ceiling)
            at = jnp.asarray(targets[i], int), jnp.asarray(start, int)
            return lax.dynamic_update_slice(values, found[None], at, allow_negative_indices=False)

        return lax.fori_loop(0, num_targets, write, values)

    # Lost rows are never read, so the last chunk can move back and redo some columns.
    size = min(_xla_kernels.chunk_size(), width)
    values = lax.fori_loop(
        0,
        -(-width // size),
        lambda chunk, values: rebuild(values, jnp.minimum(chunk * size, width - size), size),
        values,
    )

    def restore_non_finite(values: jax.Array) -> jax.Array:
        rows = lower(Symbols(words, values[targets]), (width,), dtype)
        return values.at[plan.targets].set(rows, mode="drop")

    marks = words[:, num_words((), dtype) : symbol_counts((width,), dtype, exact=False)[0]]
    return _unless(jnp.count_nonzero(marks) == 0, restore_non_finite, values)


def _unless(skip: jax.Array, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`, or `x` at no cost.

    A `cond` alone would copy `x`, and XLA would hoist the work out of a loop alone.
    """

    def step(i: jax.Array, x: jax.Array) -> jax.Array:
        return lax.cond(i == 0, function, lambda x: x, x)

    return lax.fori_loop(0, (~skip).astype(jnp.int32), step, x)


def _dot(weights: np.ndarray | jax.Array, rows: list[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, (weights[i] * row for i, row in enumerate(rows)))
