"""The programs that rank blocks and copy the chosen ones, each for one group.

They loop over chunks, so that temporaries are small and a larger leaf compiles no slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from perturbax.checkpoint._choose import Survey
from perturbax.checkpoint._distance import project, signs, squared_distance
from perturbax.checkpoint._fusion import find_set, per_value
from perturbax.checkpoint._shards import Arrays, on_blocks, rewriting, specs
from perturbax.checkpoint.block_map import Distance
from perturbax.checkpoint.rows import from_rows, row_size, to_rows
from perturbax.layout.blocks import Blocks
from perturbax.layout.leaves import Leaf


@functools.lru_cache(maxsize=1024)
def rememberer(blocks: Blocks, chunk: int, seed: int | None) -> Callable[..., Any]:
    """`[leaf] -> reference`: its blocks, or with a `seed` their projections."""

    def body(arrays: Arrays) -> jax.Array:
        if seed is None:
            return jnp.copy(arrays[0])
        return _in_chunks(functools.partial(project, seed=seed), chunk, arrays[0])

    return jax.jit(on_blocks(blocks, body, [], specs(blocks.cells)[0]))


@functools.lru_cache(maxsize=4096)
def surveyor(
    blocks: Blocks, chunk: int, seed: int | None, distance: Distance | None, path: str, signed: bool
) -> Callable[..., Any]:
    """`([leader], reference, survey, first) -> survey`, with the group's part filled in."""

    def look(new: jax.Array, old: jax.Array | None) -> tuple[jax.Array | None, ...]:
        found = signs(new) if signed else (None, None)
        if old is None:
            return None, *found
        new = new if seed is None else project(new, seed)
        return distance(path, new, old) if distance else squared_distance(new, old), *found

    def body(arrays: Arrays, old: jax.Array | None, survey: Survey, first: jax.Array) -> Survey:
        def put(field: jax.Array, part: jax.Array | None) -> jax.Array:
            if part is None:
                return field
            total = lax.psum(part.astype(field.dtype), blocks.cells.inner)
            return lax.dynamic_update_slice_in_dim(field, total, first, 0)

        return Survey(*map(put, survey, _in_chunks(look, chunk, arrays[0], old)))

    each, outer = specs(blocks.cells)
    return jax.jit(on_blocks(blocks, body, [each, outer, jax.P()], outer), donate_argnums=2)


@functools.lru_cache(maxsize=1024)
def packer(blocks: Blocks, batch: int, seed: int | None, donate: bool) -> Callable[..., Any]:
    """`(leaves, references, packed, used, chosen, first) -> (references, packed, used)`

    Appends the rows of the group's chosen blocks to `packed`, of which `used` words are taken.
    """
    size = row_size(blocks.members)

    def body(arrays: Arrays, olds: Any, packed: Any, used: Any, chosen: Any, first: Any) -> Any:
        def step(ids: jax.Array, done: jax.Array, carry: Any) -> Any:
            olds, packed = carry
            new = [x.at[ids].get(mode="clip") for x in arrays]
            rows = jnp.where(per_value(ids < blocks.count, rows := to_rows(new)), rows, 0)
            packed = lax.dynamic_update_slice(packed, rows.reshape(-1), used + done * size)
            saved = new[0] if seed is None else project(new[0], seed)
            return _put(olds, ids, [saved] * len(olds)), packed

        mask = lax.dynamic_slice_in_dim(chosen, first, blocks.count)
        total, (olds, packed) = _for_chosen(mask, batch, step, (olds, packed))
        return olds, packed, used + total * size

    each, outer = specs(blocks.cells)
    run = on_blocks(blocks, body, [each, each, each, outer, jax.P()], each)
    return jax.jit(run, donate_argnums=(1, 2) if donate else (2,))


@functools.lru_cache(maxsize=1024)
def unpacker(
    blocks: Blocks, batch: int, leaves: tuple[Leaf, ...], traced: bool
) -> Callable[..., Any]:
    """`(leaves, packed, used, chosen, first) -> (leaves, used)`"""
    size = row_size(blocks.members)

    def body(arrays: Arrays, packed: jax.Array, used: jax.Array, chosen: Any, first: Any) -> Any:
        def step(ids: jax.Array, done: jax.Array, arrays: Arrays) -> Arrays:
            rows = lax.dynamic_slice(packed, used + done * size, (batch * size,))
            return _put(arrays, ids, from_rows(rows.reshape(-1, size), blocks.members))

        mask = lax.dynamic_slice_in_dim(chosen, first, blocks.count)
        total, arrays = _for_chosen(mask, batch, step, tuple(arrays))
        return arrays, used + total * size

    each, outer = specs(blocks.cells)
    return rewriting(blocks, body, [each, each, outer, jax.P()], leaves, traced)


def _in_chunks(function: Callable[..., Any], chunk: int, *arrays: Any) -> Any:
    """`function(*arrays)`, which works row by row, `chunk` rows at a time."""
    count = len(arrays[0])
    if chunk == count:
        return function(*arrays)

    def on_chunk(start: jax.Array) -> Any:
        return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, chunk), arrays))

    def step(n: jax.Array, results: Any) -> Any:
        start = jnp.minimum(n * chunk, count - chunk)  # The last chunk overlaps the one before.
        put = lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0)  # noqa: E731
        return jax.tree.map(put, results, on_chunk(start))

    shapes = jax.eval_shape(on_chunk, jnp.int32(0))
    blank = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), jnp.int32(-(-count // chunk)), step, blank)


def _for_chosen(
    mask: jax.Array, batch: int, step: Callable[..., Any], carry: Any
) -> tuple[jax.Array, Any]:
    """Fold `step(ids, num_done, carry)` over the set places of `mask`, `batch` at a time.

    The last batch is padded with ids that are out of range. The loop runs only as often as there
    are chosen blocks, so the work follows the patch's size though every shape is static.
    """
    place = jnp.cumsum(mask, dtype=jnp.int32)

    def body(i: jax.Array, carry: Any) -> Any:
        return step(find_set(place, i * batch, batch), i * batch, carry)

    return place[-1], lax.fori_loop(jnp.int32(0), (place[-1] + batch - 1) // batch, body, carry)


def _put(arrays: Arrays, ids: jax.Array, rows: Arrays) -> tuple[jax.Array, ...]:
    return tuple(x.at[ids].set(new, mode="drop") for x, new in zip(arrays, rows, strict=True))
