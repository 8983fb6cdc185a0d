"""Reading boxes of the running checkpoint: a full checkpoint with its patches replayed."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from perturbax.checkpoint.sites import Site
from perturbax.durable import _places
from perturbax.durable._packing import Contents, Shard
from perturbax.durable._read_full import read_boxes
from perturbax.durable._replay import Format1, Format2, Loaded, Replayer
from perturbax.durable._stored import Entry, Stored
from perturbax.durable.stores import Store, in_parallel
from perturbax.errors import DamageError
from perturbax.formats import FullIndex, Record, Wanted
from perturbax.layout.boxes import Box, Pieces, assemble

_NUM_THREADS = 4
# Patches are read and replayed in batches of this share of the values that they apply to.
_BATCH_SHARE, _LEAST_BATCH = 0.22, 2**23


class Route(NamedTuple):
    """The way to a save: a full checkpoint, then the patches to replay on it."""

    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, store: Store, chain: Sequence[Record]) -> "Route":
        is_spare = _places.is_spare(store, chain[0].name)
        return cls(tuple(Entry(r.name, r.version, r.coding, is_spare) for r in chain))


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
        replayer, schema = self._replayer(self._patches[0]), self.index.schema
        stored, groups = replayer.contents.blocks, self._find_sites(wanted)
        sites = [site for sites in groups for site in sites]
        whole = [(i, n) for i in stored.whole for n in schema.leaves[i].touching(wanted[i])]
        boxes = {x: schema.leaves[x[0]].box(x[1]) for x in whole if replayer.builds_on_all(x[0])}
        arrays, joins = self._read_base(boxes | {site.key: site.box for site in sites}), {}
        for site in sites:
            arrays[site.key], joins[site.key] = replayer.cut(site, arrays[site.key])
        writers = {(i, n): int(schema.holders_of(i).rows[n, 0]) for i, n in whole}
        writers |= {x.key: int(stored.pools[x.pool].holders.rows[x.cell, 0]) for x in sites}
        arrays |= self._replay(groups, arrays, writers)
        pieces: list[Pieces] = [{} for _ in schema.leaves]
        for i, n in whole:
            pieces[i][schema.leaves[i].box(n)] = arrays[i, n]
        for site in sites:
            pieces[site.leaf][site.box] = joins[site.key](arrays.pop(site.key))
        return pieces

    def _find_sites(self, wanted: Wanted) -> list[list[Site]]:
        """For each cell of each group, the sites that must be replayed."""
        replayer, found = self._replayer(self._patches[0]), []
        for p, groups in enumerate(replayer.contents.groups):
            for g, (leaves, blocks) in enumerate(groups):
                members = collections.defaultdict(set)
                for i, member in zip(leaves, blocks.members, strict=True):
                    for box in wanted[i]:
                        for cell in member.cells_meeting(blocks.cells, box):
                            members[cell].add(i)
                for cell, own in sorted(members.items()):
                    sites = replayer.contents.sites(p, cell)[g]
                    found.append(replayer.needed(sites, [x for x in sites if x.leaf in own]))
        return found

    def _read_base(self, boxes: dict[Shard, Box]) -> dict[Shard, np.ndarray]:
        """These boxes at the full checkpoint, each in memory of its own."""
        leaves = self.index.schema.leaves
        needed: list[list[Box]] = [[] for _ in leaves]
        for (i, _), box in boxes.items():
            needed[i].append(box)
        base, left = read_boxes(self._full, self.index, needed), list(map(len, needed))
        uses, found = list(map(collections.Counter, needed)), {}
        for (i, n), box in boxes.items():
            x = assemble(box, base[i], leaves[i].numbers)
            found[i, n] = x.copy() if uses[i][box] > 1 else x
            left[i] -= 1
            if not left[i]:
                base[i].clear()
        return found

    def _replay(
        self, groups: list[list[Site]], arrays: dict[Shard, np.ndarray], writers: dict[Shard, int]
    ) -> dict[Shard, np.ndarray]:
        """Bring `arrays` up to date, and return the other shards that `writers` lists."""
        ranks, last = {writers[key] for key in arrays}, {}

        def load(item: tuple[Stored, int]) -> tuple[dict[Shard, Any], int]:
            (patch, rank), replayer = item, self._replayer(item[0])
            data = patch.read_patch(rank, replayer.most_bytes(rank))
            shards, pieces = _blaming(patch, rank, lambda: replayer.unpack(data, rank))
            if patch is self._patches[-1]:
                last.update({key: x.copy() for key, x in shards.items() if key in writers})
            return pieces, len(data)

        def guard(patch: Stored, key: Shard, call: Callable[[], Any]) -> Any:
            return _blaming(patch, writers[key], call)

        limit = max(_BATCH_SHARE * sum(x.nbytes for x in arrays.values()), _LEAST_BATCH)
        waiting, count = list(self._patches), 1
        while waiting:
            batch = {
                x: Loaded({}, functools.partial(guard, x)) for x in _take_alike(waiting, count)
            }
            items = [
                (patch, rank)
                for patch in batch
                for rank in (set(writers.values()) if patch is self._patches[-1] else ranks)
            ]
            size = 1
            for (patch, _), (some, length) in zip(items, in_parallel(load, items, 16), strict=True):
                batch[patch].pieces.update(some)
                size += length
            jobs = self._replayer(next(iter(batch))).jobs(groups, arrays, list(batch.values()))
            in_parallel(operator.call, jobs, _NUM_THREADS)
            # Patches differ in size, so a batch grows by steps.
            count = min(max(int(limit * len(batch) / size), 1), 8 * len(batch))
            batch = some = None  # type: ignore
        return last

    def _replayer(self, patch: Stored) -> Replayer:
        is_old = patch.entry.version == 1
        coding = self._full.format1_full.coding if is_old else patch.entry.coding
        if coding not in self._replayers:
            if coding is None or self.index.blocks is None:
                raise patch.fault(patch.patch_path(0), "follows a checkpoint that has no policy")
            contents = Contents(self.index.schema, self.index.blocks, coding)
            self._replayers[coding] = (Format1 if is_old else Format2)(contents)
        return self._replayers[coding]

    @functools.cached_property
    def _replayers(self) -> dict[object, Replayer]:
        return {}


def _blaming(patch: Stored, rank: int, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except DamageError as error:
        raise patch.fault(patch.patch_path(rank), f"makes no sense ({error})") from None


def _take_alike(patches: list[Stored], most: int) -> list[Stored]:
    """Take up to `most` patches from the front of the list, all of one coding."""
    batch = [patches.pop(0)]
    while patches and len(batch) < most and patches[0].entry.coding == batch[0].entry.coding:
        batch.append(patches.pop(0))
    return batch
