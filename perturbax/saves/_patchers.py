"""Making a rank's part of each patch: on the host, from a capture, or else on the devices."""

import abc
import functools
import itertools
import logging
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from perturbax.checkpoint import Patch, Policy
from perturbax.checkpoint.batches import Job
from perturbax.checkpoint.block_map import BlockMap, Pool, Settings, map_blocks
from perturbax.checkpoint.host import HostPolicy, Keep
from perturbax.checkpoint.policy import PolicyState, settings_of, update_blocks
from perturbax.checkpoint.rows import row_size, split_rows
from perturbax.checkpoint.runs import RowChanges
from perturbax.checkpoint.sites import Site
from perturbax.checkpoint.unchanged import Differ, Digests
from perturbax.formats import (
    Capture,
    Coding,
    Holders,
    Schema,
    Shares,
    StoredBlockMap,
    StoredGroup,
    StoredPool,
    distinct_replicas,
    is_host_local,
)
from perturbax.layout.boxes import Box, as_bytes, contains
from perturbax.layout.leaves import PyTree
from perturbax.layout.shards import grid_on_mesh
from perturbax.saves._packing import Contents, Packing, Shard
from perturbax.threads import num_cores, on_all_cores

_log = logging.getLogger("perturbax")
# The patches that wait behind a full checkpoint take at most this share of a rank's state.
_WAITING_SHARE, _MOST_WAITING = 0.5, 64
_WORKING_MEMORY = 40 * 2**20  # For the programs, and again for each core.


class Patcher(abc.ABC):
    """Runs a policy for states of one schema.

    `start` and `update` are called while the loop waits. They return the rest of their work, which
    is done in the background, in order.
    """

    reads_captures = True  # Whether it works from captures of all that this rank saves.
    _part_held = 0.3  # Of the leaves that are cut into blocks: a patch of `delta`, at its largest.

    def __init__(self, contents: Contents, rank: int) -> None:
        self.blocks, self.coding = contents.blocks, contents.coding
        self.most_waiting = 1  # Patches that may wait in memory behind a full checkpoint.
        self._contents, self._rank, self._packing = contents, rank, Packing(contents, rank)
        self._differs: dict[Shard, Differ] = {}
        self._digests: dict[Shard, Digests] = {}
        self._largest = 1

    def boxes(self, *, starting: bool) -> Iterator[tuple[int, Box]]:
        """The leaf and box of each that the capture for `start`, or else `update`, must have."""
        leaves = self._contents.schema.leaves
        yield from ((i, leaves[i].box(n)) for i, n in self._contents.whole(self._rank))
        if self.reads_captures or (starting and not self.coding.bits):
            yield from ((site.leaf, site.box) for site in self._packing.sites if self._holds(site))

    @property
    def memory(self) -> int:
        """The most bytes that it holds on the host, with one patch."""
        leaves = self._contents.schema.leaves
        whole = sum(leaves[i].shard_nbytes for i, _ in self._packing.large)
        cut = sum(x.rows.count * x.rows.width * x.rows.dtype.itemsize for x in self._packing.sites)
        return 2 * whole + int(cut * self._part_held) + _WORKING_MEMORY * (1 + num_cores())

    @abc.abstractmethod
    def start(self, state: PyTree) -> Callable[[Capture], None]:
        """Begin a chain at `state`."""

    @abc.abstractmethod
    def update(self, state: PyTree) -> Callable[[Capture], list[np.ndarray]]:
        """Make the bytes of the next patch. They share no memory with the capture."""

    def _remember(self, capture: Capture) -> None:
        """Note what is saved, so that patches can leave out what still is."""

        def jobs() -> Iterator[Job]:
            for shard in self._packing.large:
                values = capture.shard(*shard)
                if shard not in self._differs:
                    self._differs[shard] = Differ(values.nbytes, values.dtype)
                differ, data = self._differs[shard], as_bytes(values)
                yield from (functools.partial(differ.remember, data, x) for x in differ.rows.pieces)
            for site in () if self.coding.bits else self._packing.sites:
                self._digests[site.key] = digests = Digests(site.rows.count)
                if self._holds(site):
                    blocks = site.cut(capture.read(site.leaf, site.box))
                    for piece in site.rows.pieces:
                        yield functools.partial(digests.remember, blocks, piece)

        on_all_cores(jobs())

    def _pack(self, find: Callable[[Keep], None], capture: Capture) -> list[np.ndarray]:
        """The part's bytes. `find` passes on the changes to the sites, a piece at a time."""
        runs = {site.key: [b""] * len(site.rows.runs) for site in self._packing.sites}
        runs |= {shard: [b""] * len(x.rows.runs) for shard, x in self._differs.items()}

        def keep(site: Site, piece: slice, changes: RowChanges) -> None:
            if self._digests:
                changes = self._digests[site.key].changed(piece, changes)
            runs[site.key][site.rows.runs_of(piece)] = site.rows.pack(piece, changes)

        def compare(shard: Shard, data: np.ndarray, piece: slice) -> None:
            rows, changes = self._differs[shard].rows, self._differs[shard].changes(data, piece)
            runs[shard][rows.runs_of(piece)] = rows.pack(piece, changes)

        def comparisons() -> Iterator[Job]:
            for shard, differ in self._differs.items():
                data = as_bytes(capture.shard(*shard))
                yield from (functools.partial(compare, shard, data, x) for x in differ.rows.pieces)

        on_all_cores(comparisons())
        find(keep)
        small = (capture.shard(*shard).tobytes() for shard in self._packing.small)
        pieces = self._packing.pack(small, runs)
        self._largest = max(self._largest, sum(map(len, pieces)))
        room = _WAITING_SHARE * capture.schema.share
        self.most_waiting = min(int(room / self._largest), _MOST_WAITING)
        return pieces

    def _holds(self, site: Site) -> bool:
        """Whether a capture can have the site."""
        return True


class _OnHost(Patcher):
    def __init__(
        self, settings: Settings, block_map: BlockMap, contents: Contents, rank: int
    ) -> None:
        super().__init__(contents, rank)
        cells = [pool.holders.led_by(rank) for pool in contents.blocks.pools]
        self._policy = HostPolicy(settings, block_map, cells, on_all_cores)
        has_copy = bool(settings.bits) or settings.order == "copy"
        self._part_held = has_copy + settings.fraction * (settings.bits or 30) / 30

    def start(self, state: PyTree) -> Callable[[Capture], None]:
        def begin(capture: Capture) -> None:
            self._policy.start(capture.read)
            self._remember(capture)

        return begin

    def update(self, state: PyTree) -> Callable[[Capture], list[np.ndarray]]:
        def make(capture: Capture) -> list[np.ndarray]:
            return self._pack(functools.partial(self._policy.update, capture.read), capture)

        return make


class _OnDevices(Patcher):
    reads_captures = False

    def __init__(self, policy: Policy, contents: Contents, held: Schema, rank: int) -> None:
        super().__init__(contents, rank)
        self._policy, self._held = policy, held
        self._carry: PolicyState | None = None

    def start(self, state: PyTree) -> Callable[[Capture], None]:
        self._carry = None  # Frees the old references before the new ones are made.
        self._carry = jax.block_until_ready(self._policy.init(state))
        return self._remember

    def update(self, state: PyTree) -> Callable[[Capture], list[np.ndarray]]:
        assert self._carry is not None
        # A program may read a NumPy leaf in place, so it must be done before the caller goes on.
        self._carry, patch = jax.block_until_ready(
            update_blocks(self._policy, self._carry, state, donate=True)
        )
        patches = [patch]  # The devices have their memory back once it is fetched.
        fetch = self._fetch_changes if self.coding.bits else self._fetch_rows

        def find(keep: Keep) -> None:
            on_all_cores(
                functools.partial(keep, site, piece, changes.within(piece))
                for site, changes in fetch(patches.pop())
                for piece in site.rows.pieces
            )

        return functools.partial(self._pack, find)

    def _holds(self, site: Site) -> bool:
        leaf, shards = self._held.leaves[site.leaf], self._held.held_by(site.leaf, self._rank)
        return any(contains(leaf.box(n), site.box) for n in shards)

    def _fetch_changes(self, patch: Patch) -> Iterator[tuple[Site, RowChanges]]:
        for site in self._packing.sites:
            count = self.blocks.pools[site.pool].cells.count
            own = functools.partial(_part, n=site.cell, count=count)
            coded, ids, rows = jax.tree.map(own, patch.changes[site.leaf])
            used, every = ids < site.rows.count, np.arange(site.rows.count)
            yield site, RowChanges(ids[used], rows[used], every, coded)

    def _fetch_rows(self, patch: Patch) -> Iterator[tuple[Site, RowChanges]]:
        for p, cell in self._contents.cells(self._rank):
            cells, packed = self.blocks.pools[p].cells, patch.packed[p]
            chosen = _part(packed.chosen, cell * cells.num_outer // cells.count, cells.num_outer)
            data = _part(packed.rows, cell, cells.count).view(np.uint8)
            for sites in self._contents.sites(p, cell):
                ids, members = chosen[sites[0].span].nonzero()[0], [x.member for x in sites]
                size = 4 * row_size(members)
                rows, data = data[: len(ids) * size].reshape(-1, size), data[len(ids) * size :]
                for site, blocks in zip(sites, split_rows(rows, members), strict=True):
                    yield site, RowChanges(ids, blocks)


def make_patcher(policy: Policy, state: PyTree, held: Schema, shares: Shares, rank: int) -> Patcher:
    """A patcher for states like `state`, which may be abstract, and is `held` so by the devices."""
    settings, size = settings_of(policy), held.num_ranks
    coding = Coding(settings.bits, settings.order == "all", settings.order == "lossless")  # type: ignore

    def describe(block_map: BlockMap) -> Contents:
        pools = tuple(_store_pool(pool, rank, size) for pool in block_map.pools)
        return Contents(shares.schema, StoredBlockMap(pools, block_map.whole), coding)

    contents = describe(block_map := map_blocks(settings, state))
    if settings.offload is False and block_map.pools:
        return _OnDevices(policy, contents, held, rank)
    rest = block_map, contents.blocks, held, rank
    if size > 1 and (reason := _why_ranks_must_talk(settings, *rest)):
        level = logging.DEBUG if rank else logging.WARNING
        _log.log(level, "The policy runs on the devices while the loop waits, because %s.", reason)
        return _OnDevices(policy, contents, held, rank)
    if shares.slicings and not (settings.is_ranked and settings.scope == "global"):
        contents = describe(block_map := map_blocks(settings, state, slicings=shares.slicings))
    return _OnHost(settings, block_map, contents, rank)


def _store_pool(pool: Pool, rank: int, num_ranks: int) -> StoredPool:
    cells, count = pool.cells, pool.cells.split(pool.cells.sliced)
    ranks = np.broadcast_to(np.arange(num_ranks), (cells.count // count, num_ranks))
    if isinstance(cells.mesh, Mesh):
        axes = tuple(axis for axis in cells.axes if axis not in cells.sliced)
        found = grid_on_mesh(cells.mesh, (axes,)).ranks
        ranks = ranks if num_ranks > 1 and (found == rank).all() else distinct_replicas(found)
    owners = ranks[:, cells.first_replica :][:, :count]
    owners = owners.reshape(cells.num_outer // count, -1, count).swapaxes(1, 2).reshape(-1, 1)
    groups = tuple(map(StoredGroup.of, pool.groups))
    return StoredPool(cells.outer, cells.inner, cells.sizes, Holders.of(owners), groups)


def _why_ranks_must_talk(
    settings: Settings, block_map: BlockMap, blocks: StoredBlockMap, schema: Schema, rank: int
) -> str | None:
    """What keeps a rank from making its part of a patch from its own shards, if anything does."""
    ranked = settings.is_ranked
    writers = [pool.holders.rows.reshape(pool.cells.num_outer, -1) for pool in blocks.pools]
    if ranked and settings.scope == "global" and any(x.any() for x in writers):
        return "scope='global' ranks the blocks of all hosts together"
    surveyed = (ranked or any(not kin.is_certain for kin in x.ranking.kin) for x in block_map.pools)
    if any((x != x[:, :1]).any() for x in itertools.compress(writers, surveyed)):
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
    """The `n`-th of the `count` equal parts of `x`, each of which is a shard."""
    start = n * (x.shape[0] // count)
    return np.asarray(
        next(s.data for s in x.addressable_shards if (s.index[0].start or 0) == start)
    )
