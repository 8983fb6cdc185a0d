"""Choose the blocks of a patch. Scores and choices are `[num_outer * count]`, one pool each."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from perturbax.errors import InputError
from perturbax.layout.blocks import Cells


@functools.partial(jax.jit, static_argnums=(0, 1))
def highest(cells: Cells, k: int, scores: jax.Array) -> jax.Array:
    """The top `k` of each cell."""
    spec = jax.P(cells.outer or None)
    return cells.map(lambda x: _top_k(k, [x], [()])[0], spec, spec)(scores)


@functools.partial(jax.jit, static_argnums=(0, 1))
def highest_overall(
    cells: tuple[Cells, ...], k: int, scores: Sequence[jax.Array]
) -> list[jax.Array]:
    """The top `k` of all cells of all pools. Only counts pass between devices."""
    meshes = {each.mesh: each for each in cells if each.mesh is not None}
    if len(meshes) > 1:
        raise InputError("scope='global' needs the state on one mesh. Use scope='device'.")
    specs = [jax.P(each.outer or None) for each in cells]
    body = lambda xs: _top_k(k, xs, [each.outer for each in cells])  # noqa: E731
    return next(iter(meshes.values()), cells[0]).map(body, (specs,), specs)(list(scores))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def in_turn(cells: Cells, count: int, k: int, cursor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `k` blocks from `cursor` on, and the next cursor."""

    def body(cursor: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (jnp.arange(count, dtype=cursor.dtype) - cursor) % count < k, (cursor + k) % count

    spec = jax.P(cells.outer or None)
    return cells.map(body, spec, (spec, spec))(cursor)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def at_random(
    cells: Cells, count: int, k: int, seed: int, cursor: jax.Array, outer: int = 0
) -> tuple[jax.Array, jax.Array]:
    """`k` blocks drawn without replacement, other ones in each cell, and the next cursor.

    `outer` says which cell to draw for, if `cells` has no mesh to say so.
    """

    def body(cursor: jax.Array) -> tuple[jax.Array, jax.Array]:
        key = jax.random.fold_in(jax.random.key(seed), cursor[0])
        key = jax.random.fold_in(key, lax.axis_index(cells.outer) if cells.outer else outer)
        return _top_k(k, [jax.random.uniform(key, (count,), jnp.float32)], [()])[0], cursor + 1

    spec = jax.P(cells.outer or None)
    return cells.map(body, spec, (spec, spec))(cursor)


def _top_k(k: int, scores: Sequence[jax.Array], axes: Sequence[tuple[str, ...]]) -> list[jax.Array]:
    """Masks of the `k` highest scores, with each array spread over its `axes`.

    It finds the k-th highest a bit at a time. That takes linear time, where `lax.top_k` sorts
    and would need all scores on one device. Equal scores go by position.
    """
    ranks = [_sortable(x) for x in scores]

    def total(masks: Sequence[jax.Array]) -> jax.Array:
        counts = (jnp.sum(mask, dtype=jnp.int32) for mask in masks)
        return functools.reduce(jnp.add, map(lax.psum, counts, axes))

    def next_bit(_: int, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        threshold, bit = found
        enough = total([x >= threshold | bit for x in ranks]) >= k
        return jnp.where(enough, threshold | bit, threshold), bit >> 1

    threshold, _ = lax.fori_loop(0, 32, next_bit, (jnp.uint32(0), jnp.uint32(2**31)))
    room = k - total([x > threshold for x in ranks])
    masks = []
    for x, over in zip(ranks, axes, strict=True):
        place = jnp.cumsum(x == threshold, dtype=jnp.int32)
        num_equal = place[-1]
        if over:
            counts = lax.all_gather(num_equal, over)
            earlier = jnp.arange(len(counts), dtype=jnp.int32) < lax.axis_index(over)
            place += jnp.sum(counts, where=earlier, dtype=jnp.int32)
            num_equal = jnp.sum(counts, dtype=jnp.int32)
        masks.append((x > threshold) | ((x == threshold) & (place <= room)))
        room -= num_equal
    return masks


def _sortable(scores: jax.Array) -> jax.Array:
    """Unsigned integers in the order of `scores`, with NaN last."""
    bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(scores), -jnp.inf, scores), jnp.uint32)
    return jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(2**31))
