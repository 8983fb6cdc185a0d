"""Take what is to be written off the devices, so that the caller may donate the state."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from perturbax.checkpoint._policy import Policy, PolicyState, offloads, stream
from perturbax.checkpoint.block_map import BlockMap
from perturbax.layout.leaves import HOST_MEMORY, Leaf, PyTree, key_data, like_keys
from perturbax.storage._schema import is_host_local


@dataclasses.dataclass(frozen=True)
class StagedPatch:
    """A patch that can be read without starting a device program, and so on any thread."""

    block_map: BlockMap
    chosen: Sequence[jax.Array | None]
    rows: Callable[[int, int], list[np.ndarray]]  # Of a pool's cell that this process owns.
    exact: Sequence[Any]


def stage(leaves: Sequence[Leaf], values: Sequence[Any]) -> list[Any]:
    """A copy of these leaves in host memory."""
    staged = [_stage(leaf, x) for leaf, x in zip(leaves, values, strict=True)]
    return jax.block_until_ready(staged)


def stage_patch(
    policy: Policy, carry: PolicyState, state: PyTree
) -> tuple[PolicyState, StagedPatch]:
    """The next carry and patch. If the policy offloads, the patch leaves a chunk at a time."""
    block_map = carry.block_map
    if not offloads(policy):
        carry, patch = policy.update(carry, state, donate=True)

        def rows(p: int, cell: int) -> list[np.ndarray]:
            count = block_map.pools[p].cells.count
            return [part(patch.packed[p], cell, count)[: part(patch.used[p], cell, count)[0]]]

        return carry, StagedPatch(block_map, patch.chosen, rows, patch.whole)

    taken = collections.defaultdict(list)

    def take(p: int, pieces: Sequence[jax.Array], used: jax.Array) -> None:
        for shard in (shard for shard in used.addressable_shards if shard.replica_id == 0):
            cell, left = shard.index[0].start or 0, int(np.asarray(shard.data)[0])
            for piece in pieces:
                if left > 0:
                    taken[p, cell].append(part(piece, cell, len(used))[:left].copy())
                    left -= len(taken[p, cell][-1])

    carry, chosen = stream(policy, carry, state, take)
    values = jax.tree.leaves(state)
    exact = stage(
        [block_map.leaves[i] for i in block_map.whole], [values[i] for i in block_map.whole]
    )
    return carry, StagedPatch(block_map, chosen, lambda p, cell: taken[p, cell], exact)


def part(x: jax.Array, n: int, count: int) -> np.ndarray:
    """The `n`-th of the `count` equal parts of `x`, each of which is a shard."""
    start = n * (x.shape[0] // count)
    return np.asarray(
        next(s.data for s in x.addressable_shards if (s.index[0].start or 0) == start)
    )


def _stage(leaf: Leaf, x: Any) -> Any:
    if leaf.kind != "jax":
        return x if type(x) in (int, float, bool) else np.array(x)
    if 0 in leaf.shape:
        return np.zeros(leaf.shape)
    data = key_data(x)
    if is_host_local(leaf):  # Orbax refuses such arrays in a job of several processes.
        return np.array(data)
    host = data.sharding.with_memory_kind(HOST_MEMORY)
    return like_keys(jax.device_put(data, host, may_alias=False), x.dtype)
