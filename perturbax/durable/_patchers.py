"""Making a rank's part of each patch: on the host, from a capture, or else on the devices."""

import abc
import logging
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from perturbax.checkpoint import Patch, Policy
from perturbax.checkpoint.block_map import BlockMap, Pool, Settings, map_blocks
from perturbax.checkpoint.host import CellPatch, HostPolicy
from perturbax.checkpoint.policy import PolicyState, settings_of
from perturbax.durable._packing import pack, whole_shards
from perturbax.formats import (
    Capture,
    Coding,
    Holders,
    Schema,
    StoredBlockMap,
    StoredGroup,
    StoredPool,
    is_host_local,
)
from perturbax.layout.boxes import Box
from perturbax.layout.leaves import PyTree
from perturbax.layout.shards import grid_on_mesh

_log = logging.getLogger("perturbax")


class Patcher(abc.ABC):
    """Runs a policy for states of one schema.

    `start` and `update` are called while the loop waits. They return the rest of their work, which
    is done in the background, in order.
    """

    most_waiting: int  # Patches that may wait in memory behind a full checkpoint.
    reads_captures = True  # Whether it works from captures of all that this rank writes.

    def __init__(
        self, block_map: BlockMap, blocks: StoredBlockMap, schema: Schema, rank: int
    ) -> None:
        self.blocks, self.coding = blocks, Coding(block_map.bits, block_map.everything)  # type: ignore
        self.most_waiting = int(0.5 / block_map.patch_share)
        self._schema = schema
        self._cells = [pool.holders.led_by(rank) for pool in blocks.pools]
        self._whole = whole_shards(schema, blocks, rank)

    def shards(self) -> Iterator[tuple[int, int]]:
        """The leaf and shard of each that the captures must have."""
        yield from self._whole

    @abc.abstractmethod
    def start(self, state: PyTree) -> Callable[[Capture], None]:
        """Begin a chain at `state`."""

    @abc.abstractmethod
    def update(self, state: PyTree) -> Callable[[Capture], list[np.ndarray]]:
        """Make the bytes of the next patch. They share no memory with the capture."""

    def _pack(self, cells: Iterable[CellPatch], capture: Capture) -> list[np.ndarray]:
        return pack(cells, (capture.shard(*each) for each in self._whole))


class _OnHost(Patcher):
    def __init__(
        self,
        settings: Settings,
        block_map: BlockMap,
        blocks: StoredBlockMap,
        schema: Schema,
        rank: int,
    ) -> None:
        super().__init__(block_map, blocks, schema, rank)
        self._policy = HostPolicy(settings, block_map, self._cells)

    def shards(self) -> Iterator[tuple[int, int]]:
        yield from self._whole
        boxes: Iterable[tuple[int, Box]] = self._policy.boxes()
        yield from ((i, n) for i, box in boxes for n in self._schema.leaves[i].touching([box]))

    def start(self, state: PyTree) -> Callable[[Capture], None]:
        return lambda capture: self._policy.start(capture.read)

    def update(self, state: PyTree) -> Callable[[Capture], list[np.ndarray]]:
        return lambda capture: self._pack(self._policy.update(capture.read).values(), capture)


class _OnDevices(Patcher):
    reads_captures = False

    def __init__(
        self, policy: Policy, block_map: BlockMap, blocks: StoredBlockMap, schema: Schema, rank: int
    ) -> None:
        super().__init__(block_map, blocks, schema, rank)
        self._policy = policy
        self._carry: PolicyState | None = None

    def start(self, state: PyTree) -> Callable[[Capture], None]:
        self._carry = None  # Frees the old references before the new ones are made.
        self._carry = jax.block_until_ready(self._policy.init(state))
        return lambda _: None

    def update(self, state: PyTree) -> Callable[[Capture], list[np.ndarray]]:
        assert self._carry is not None
        # A program may read a NumPy leaf in place, so it must be done before the caller goes on.
        self._carry, patch = jax.block_until_ready(
            self._policy.update(self._carry, state, donate=True)
        )
        patches = [patch]  # The devices have their memory back once it is fetched.
        return lambda capture: self._pack(self._fetch(patches.pop()), capture)

    def _fetch(self, patch: Patch) -> Iterator[CellPatch]:
        for p, (pool, chosen) in enumerate(zip(self.blocks.pools, patch.chosen, strict=True)):
            count, num_outer = pool.cells.count, pool.cells.num_outer
            for cell in self._cells[p]:
                rows = _part(patch.packed[p], cell, count)[: _part(patch.used[p], cell, count)[0]]
                outer = cell * num_outer // count
                yield CellPatch(None if chosen is None else _part(chosen, outer, num_outer), [rows])


def make_patcher(policy: Policy, state: PyTree, schema: Schema, rank: int) -> Patcher:
    """A patcher for states like `state`, which may be abstract."""
    settings = settings_of(policy)
    block_map = map_blocks(settings, state)
    pools = tuple(_store_pool(pool, rank, schema.num_ranks) for pool in block_map.pools)
    rest = block_map, StoredBlockMap(pools, block_map.whole), schema, rank
    if settings.offload is False:
        return _OnDevices(policy, *rest)
    if schema.num_ranks > 1 and (reason := _why_ranks_must_talk(settings, *rest)):
        level = logging.DEBUG if rank else logging.WARNING
        _log.log(level, "The policy runs on the devices while the loop waits, because %s.", reason)
        return _OnDevices(policy, *rest)
    return _OnHost(settings, *rest)


def _store_pool(pool: Pool, rank: int, num_ranks: int) -> StoredPool:
    cells, ranks = pool.cells, np.zeros((pool.cells.count, 1), int)
    if isinstance(cells.mesh, Mesh):
        found = grid_on_mesh(cells.mesh, (cells.axes,)).ranks
        ranks = ranks if num_ranks > 1 and (found == rank).all() else found[:, :1]
    groups = tuple(map(StoredGroup.of, pool.groups))
    return StoredPool(cells.outer, cells.inner, cells.sizes, Holders.of(ranks), groups)


def _why_ranks_must_talk(
    settings: Settings, block_map: BlockMap, blocks: StoredBlockMap, schema: Schema, rank: int
) -> str | None:
    """What keeps a rank from making its part of a patch from its own shards, if anything does."""
    ranked = settings.order in ("projection", "copy")
    writers = [pool.holders.rows.reshape(pool.cells.num_outer, -1) for pool in blocks.pools]
    if ranked and settings.scope == "global" and any(x.any() for x in writers):
        return "scope='global' ranks the blocks of all hosts together"
    if ranked and any((x != x[:, :1]).any() for x in writers):
        return "its blocks reach over several hosts"
    for pool in block_map.pools:
        for group in pool.groups:
            for i, member in zip(group.leaves, group.blocks.members, strict=True):
                leaf = block_map.leaves[i]
                pairs = zip(leaf.spec, member.spec, strict=False)
                holds_cell = leaf.mesh == pool.cells.mesh and all(
                    a == b[: len(a)] for a, b in pairs
                )
                if not (leaf.mesh and holds_cell) and not is_host_local(
                    leaf, rank, schema.num_ranks
                ):
                    return f"state{leaf.path} is split otherwise than the leaves tied to it"
    return None


def _part(x: jax.Array, n: int, count: int) -> np.ndarray:
    """A copy of the `n`-th of the `count` equal parts of `x`, each of which is a shard."""
    start = n * (x.shape[0] // count)
    return np.array(next(s.data for s in x.addressable_shards if (s.index[0].start or 0) == start))
