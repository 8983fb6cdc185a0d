"""A patch, and replaying it on a saved state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import NamedSharding

from perturbax.checkpoint import _kernels
from perturbax.checkpoint.block_map import BlockMap, Group, check_state
from perturbax.checkpoint.codec import Arrays, Codec
from perturbax.layout.leaves import Leaf, PyTree, copy, like_keys, move, weaken
from perturbax.layout.lost import select


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patch:
    """What a policy saves of a state. Its fields are private."""

    # `chosen`, `packed` and `used` have an item for each pool.
    block_map: BlockMap = dataclasses.field(metadata={"static": True}, repr=False)
    chosen: tuple[jax.Array | None, ...]  # None when every block is.
    packed: tuple[jax.Array, ...]  # The chosen blocks' rows, in order, then padding.
    used: tuple[jax.Array, ...]  # How much of each cell's part of `packed` holds rows.
    whole: tuple[Any, ...]  # The leaves that `block_map.whole` lists.


def apply(saved: PyTree, patch: Patch) -> PyTree:
    """The running checkpoint `saved`, brought up to date with `patch`.

    Apply every patch of a chain, in order, starting from the state that `policy.init` was given.
    """
    block_map = patch.block_map
    values = check_state(block_map, saved)
    for i, x in zip(block_map.whole, patch.whole, strict=True):
        values[i] = copy(x)
    for pool, chosen, packed in zip(block_map.pools, patch.chosen, patch.packed, strict=True):
        used = _kernels.zeros(pool.cells, 1, np.int32, False)
        for group, first in pool.walk():
            leaves = [block_map.leaves[i] for i in group.leaves]
            # Without their paths, like groups share a program.
            kinds = tuple(dataclasses.replace(leaf, path="") for leaf in leaves)
            run = _applier(group.codec, group.batch, kinds, isinstance(packed, Tracer))
            arrays, used = run(
                fetch(block_map, group, values), packed, used, chosen, np.int32(first)
            )
            for i, leaf, x in zip(group.leaves, leaves, arrays, strict=True):
                if isinstance(values[i], np.ndarray) and not isinstance(x, Tracer):
                    x = np.array(x)
                values[i] = move(x, to_host=True) if leaf.offloaded else x  # type: ignore
    return jax.tree.unflatten(jax.tree.structure(saved), values)


def partial_restore(state: PyTree, saved: PyTree, lost: PyTree) -> PyTree:
    """`state`, with what was `lost` taken from the running checkpoint `saved`.

    `lost` holds masks as `layout.select` takes them: for whole leaves, rows or boxes, or those
    that `layout.lost_devices` and `layout.lost_hosts` return. Lost values may be anything, NaN
    included.

    >>> state, saved = {"w": jnp.array([1.0, jnp.nan])}, {"w": jnp.array([5.0, 6.0])}
    >>> partial_restore(state, saved, {"w": jnp.array([False, True])})["w"].tolist()
    [1.0, 6.0]
    """
    return select(lost, saved, state)


def fetch(block_map: BlockMap, group: Group, values: list[Any]) -> list[jax.Array]:
    """The leaves of a group, in device memory."""
    return [
        move(values[i], to_host=False) if block_map.leaves[i].offloaded else values[i]
        for i in group.leaves
    ]


@functools.lru_cache(maxsize=1024)
def _applier(
    codec: Codec, batch: int, leaves: tuple[Leaf, ...], traced: bool
) -> Callable[..., Any]:
    """`(leaves, packed, used, chosen, first) -> (leaves, used)`"""
    blocks, size = codec.blocks, codec.row_size

    def body(shards: Arrays, packed: jax.Array, used: jax.Array, chosen: Any, first: Any) -> Any:
        def step(ids: jax.Array, done: jax.Array, arrays: Arrays) -> Arrays:
            rows = lax.dynamic_slice(packed, used + done * size, (batch * size,))
            old = codec.fold([x.at[ids].get(mode="clip") for x in arrays])
            return _kernels.put(
                arrays, ids, codec.unfold(codec.decode(rows.reshape(-1, size), old))
            )

        mask = jnp.ones(blocks.count, bool)
        if chosen is not None:
            mask = lax.dynamic_slice_in_dim(chosen, first, blocks.count)
        total, arrays = _kernels.for_chosen(mask, batch, step, tuple(_kernels.cut(codec, shards)))
        joined = (member.join(x) for member, x in zip(blocks.members, arrays, strict=True))
        shards = [weaken(x) if leaf.weak else x for leaf, x in zip(leaves, joined, strict=True)]
        return shards, used + total * size

    each, outer = _kernels.specs(blocks.cells)
    out_specs = [member.partition for member in blocks.members], each
    run = _kernels.on_shards(codec, body, [each, each, outer, jax.P()], out_specs)
    shardings = [
        NamedSharding(leaf.mesh, leaf.sharding.spec)  # type: ignore
        if leaf.mesh is not None
        else None
        for leaf in leaves
    ]

    # `out_shardings` fails under `vmap` on explicit axes, where types carry the sharding anyway.
    by_type = traced and blocks.cells.mesh is not None and not blocks.cells.mesh.auto_axes

    def restore(*args: Any) -> Any:
        arrays, used = run(*args)
        arrays = [like_keys(x, leaf.dtype) for leaf, x in zip(leaves, arrays, strict=True)]
        if by_type:
            pairs = zip(arrays, shardings, strict=True)
            arrays = [x if s is None else jax.sharding.reshard(x, s) for x, s in pairs]
        return arrays, used

    return jax.jit(restore) if by_type else jax.jit(restore, out_shardings=(shardings, None))
