"""Reading boxes of the running checkpoint: a full checkpoint with its patches replayed."""

import collections
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perturbax.checkpoint.replay import Part, replay_jobs
from perturbax.durable import _places
from perturbax.durable._packing import Rows, Unpacker
from perturbax.durable._read_full import read_boxes, read_shards
from perturbax.durable._stored import Entry, Stored
from perturbax.durable.stores import Store, in_parallel
from perturbax.errors import DamageError
from perturbax.formats import FullIndex, Record, Wanted
from perturbax.layout.boxes import Box, Pieces, assemble

_NUM_THREADS = 4
# Patches are read and replayed in batches of this share of the values that they apply to.
_BATCH_SHARE, _LEAST_BATCH = 0.22, 2**23
_Cells = dict[tuple[int, int], list[Rows]]  # By pool and cell, for each group.


class Route(NamedTuple):
    """The way to a save: a full checkpoint, then the patches to replay on it."""

    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, store: Store, chain: Sequence[Record]) -> "Route":
        is_spare = _places.is_spare(store, chain[0].name)
        return cls(tuple(Entry(r.name, r.version, r.coding, is_spare) for r in chain))


class _Work(NamedTuple):
    """One cell of one group. A block is replayed with all that is tied to it."""

    pool: int
    cell: int
    group: int


class ChainReader:
    """One rank's reading of one route. Damage raises `BadFileError`."""

    def __init__(self, store: Store, route: Route) -> None:
        self._full, *self._patches = (Stored(store, entry) for entry in route.entries)
        self.where = self._full.where()

    @functools.cached_property
    def index(self) -> FullIndex:
        return self._full.full_index()

    def check_common_files(self) -> None:
        """Find damage in the files that are no rank's own, without reading the large ones."""
        files = [(self._full, file) for file in self.index.files]
        files += [(p, x) for p in self._patches if p.entry.version == 1 for x in p.format1_files]
        in_parallel(lambda pair: pair[0].check(pair[1], quick=True), files)

    def read(self, wanted: Wanted) -> list[Pieces]:
        """For each leaf, verified pieces that cover its `wanted` boxes."""
        if not self._patches:
            return read_boxes(self._full, self.index, wanted)
        unpacker, work = self._unpacker(self._patches[0]), self._find_work(wanted)
        blocks = self._read_blocks(work)
        pieces = self._replay(work, blocks, wanted)
        for each, arrays in zip(work, blocks, strict=True):
            members = unpacker.codecs[each.pool][each.group].blocks.members
            for (i, box), member, x in zip(self._boxes(each), members, arrays, strict=True):
                pieces[i][box] = member.join(x)
        return pieces

    def _find_work(self, wanted: Wanted) -> list[_Work]:
        unpacker, work = self._unpacker(self._patches[0]), []
        for p, (pool, codecs) in enumerate(
            zip(unpacker.blocks.pools, unpacker.codecs, strict=True)
        ):
            for g, (group, codec) in enumerate(zip(pool.groups, codecs, strict=True)):
                cells = {
                    cell
                    for i, member in zip(group.leaves, codec.blocks.members, strict=True)
                    for box in wanted[i]
                    for cell in member.cells_meeting(codec.blocks.cells, box)
                }
                work += [_Work(p, cell, g) for cell in sorted(cells)]
        return work

    def _boxes(self, work: _Work) -> Iterator[tuple[int, Box]]:
        """Each member's leaf, and the box of it that the cell has."""
        unpacker = self._unpacker(self._patches[0])
        blocks = unpacker.codecs[work.pool][work.group].blocks
        leaves = unpacker.blocks.pools[work.pool].groups[work.group].leaves
        return zip(leaves, (m.box(blocks.cells, work.cell) for m in blocks.members), strict=True)

    def _read_blocks(self, work: list[_Work]) -> list[list[np.ndarray]]:
        """For each item of `work`, its members' blocks at the full checkpoint."""
        leaves, codecs = self.index.schema.leaves, self._unpacker(self._patches[0]).codecs
        needed: list[list[Box]] = [[] for _ in leaves]
        for each in work:
            for i, box in self._boxes(each):
                needed[i].append(box)
        shards = [leaf.touching(boxes) for leaf, boxes in zip(leaves, needed, strict=True)]
        base, uses = (
            read_shards(self._full, self.index, shards),
            list(map(collections.Counter, needed)),
        )
        left, found = list(map(len, needed)), []
        for each in work:
            blocks, arrays = codecs[each.pool][each.group].blocks, []
            for (i, box), member in zip(self._boxes(each), blocks.members, strict=True):
                x = assemble(box, base[i], leaves[i].numbers)
                # Replay works in place, so cells that have the same box must not share memory.
                arrays.append(member.cut(x.copy() if uses[i][box] > 1 else x, blocks.count))
                left[i] -= 1
                if not left[i]:
                    base[i].clear()
            found.append(arrays)
        return found

    def _replay(
        self, work: list[_Work], blocks: list[list[np.ndarray]], wanted: Wanted
    ) -> list[Pieces]:
        """Bring `blocks` up to date, and return the pieces of leaves that patches hold whole."""
        schema, stored = self.index.schema, self._unpacker(self._patches[0]).blocks
        ranks = {int(stored.pools[each.pool].holders.rows[each.cell, 0]) for each in work}
        whole = {(i, n) for i in stored.whole for n in schema.leaves[i].touching(wanted[i])}
        last_ranks = ranks | {int(schema.holders_of(i).rows[n, 0]) for i, n in whole}
        pieces: list[Pieces] = [{} for _ in schema.leaves]

        def load(item: tuple[Stored, int]) -> tuple[_Cells, int]:
            (patch, rank), unpacker = item, self._unpacker(item[0])
            data = patch.read_patch(rank, unpacker.most_bytes(rank))
            try:
                cells, shards = unpacker.unpack(data, rank)
            except DamageError as error:
                raise patch.fault(patch.patch_path(rank), f"makes no sense ({error})") from None
            for i, n in shards.keys() & whole if patch is self._patches[-1] else ():
                pieces[i][schema.leaves[i].box(n)] = shards[i, n].copy()
            return cells, len(data)

        limit = max(_BATCH_SHARE * sum(x.nbytes for xs in blocks for x in xs), _LEAST_BATCH)
        waiting, count = list(self._patches), 1
        while waiting:
            batch = _take_alike(waiting, count)
            items = [
                (p, r) for p in batch for r in (last_ranks if p is self._patches[-1] else ranks)
            ]
            cells: dict[Stored, _Cells] = {patch: {} for patch in batch}
            size = 1
            for (patch, _), (some, length) in zip(items, in_parallel(load, items, 16), strict=True):
                cells[patch] |= some
                size += length
            codecs = self._unpacker(batch[0]).codecs
            parts = [
                Part(codecs[p][g], arrays, rows)
                for (p, cell, g), arrays in zip(work, blocks, strict=True)
                for rows in [[cells[patch][p, cell][g] for patch in batch]]
            ]
            in_parallel(operator.call, replay_jobs(parts), _NUM_THREADS)
            count = max(int(limit * len(batch) / size), 1)
            parts = cells = some = None  # type: ignore
        return pieces

    def _unpacker(self, patch: Stored) -> Unpacker:
        coding = patch.entry.coding if patch.entry.version > 1 else self._full.format1_full.coding
        if coding not in self._unpackers:
            if coding is None or self.index.blocks is None:
                raise patch.fault(patch.patch_path(0), "follows a checkpoint that has no policy")
            self._unpackers[coding] = Unpacker(self.index.schema, self.index.blocks, coding)
        return self._unpackers[coding]

    @functools.cached_property
    def _unpackers(self) -> dict[object, Unpacker]:
        return {}


def _take_alike(patches: list[Stored], most: int) -> list[Stored]:
    """Take up to `most` patches from the front of the list, all of one coding."""
    batch = [patches.pop(0)]
    while patches and len(batch) < most and patches[0].entry.coding == batch[0].entry.coding:
        batch.append(patches.pop(0))
    return batch
