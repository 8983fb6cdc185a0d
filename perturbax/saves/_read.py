"""Reading boxes of the running checkpoint: a full checkpoint with its patches replayed."""

import collections
import functools
import json
import math
from typing import NamedTuple

import numpy as np

from perturbax.checkpoint.sites import Site
from perturbax.formats import FullIndex, Wanted
from perturbax.layout.boxes import Box, Pieces, assemble, box_shape
from perturbax.saves import filenames
from perturbax.saves._format1 import StoredFormat1, open_save
from perturbax.saves._packing import Contents, Shard
from perturbax.saves._plain import Node, parse_nodes
from perturbax.saves._read_full import read_boxes
from perturbax.saves._read_patches import Batches
from perturbax.saves._replay import Format1, Format2, Replayer
from perturbax.saves._stored import Entry, Stored, Units
from perturbax.storage import Store, in_parallel
from perturbax.threads import Threads, on_all_cores


class Route(NamedTuple):
    """The way to a save: a full checkpoint, then the patches to replay on it."""

    entries: tuple[Entry, ...]


class ChainReader:
    """One rank's reading of one route. Damage raises `BadFileError`."""

    def __init__(self, store: Store, route: Route) -> None:
        self._full, *self._patches = (open_save(store, entry) for entry in route.entries)
        self.where = self._full.where()

    @functools.cached_property
    def index(self) -> FullIndex:
        return self._full.full_index()

    def units(self) -> Units:
        """Patches are replayed on whole shards and cells."""
        index = self.index
        if not (self._patches and index.blocks):
            return Units(index.chunks)
        shapes = [leaf.shard_shape for leaf in index.schema.leaves]
        for group in (group for pool in index.blocks.pools for group in pool.groups):
            for i, (shape, *_) in zip(group.leaves, group.members, strict=True):
                shapes[i] = shape
        return Units(shapes, sum(patch.entry.size for patch in self._patches))

    def read_nodes(self) -> list[Node]:
        """The state's tree as Orbax knows it, if it is one item."""
        trees = [x for x in self.index.files if x.path.endswith(f"/{filenames.TREE}")]
        if len(trees) != 1:
            return []
        self._full.check(trees[0], quick=False)
        return parse_nodes(json.loads(self._full.read(trees[0].path)))

    def check_common_files(self) -> None:
        """Find damage in the files that are no rank's own, without reading the large ones."""
        files = [(self._full, file) for file in self.index.files]
        files += [(p, x) for p in self._patches for x in p.common_files()]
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
        boxes |= {site.key: site.box for site in sites}
        writers = {(i, n): int(schema.holders_of(i).rows[n, 0]) for i, n in whole}
        writers |= {x.key: int(stored.pools[x.pool].holders.rows[x.cell, 0]) for x in sites}
        with Threads(2, "perturbax-ahead") as ahead:
            size = sum(
                math.prod(box_shape(x)) * schema.leaves[i].numbers.itemsize
                for (i, _), x in boxes.items()
            )
            batches = Batches(self._patches, self._replayer, writers, set(boxes), size, ahead)
            compiled = ahead.submit(replayer.compile, sites)
            arrays, joins = self._read_base(boxes), {}
            for site in sites:
                arrays[site.key], joins[site.key] = replayer.cut(site, arrays[site.key])
            compiled.result()
            for batch in batches:
                jobs = self._replayer(next(iter(batch))).jobs(groups, arrays, [*batch.values()])
                on_all_cores(jobs)
                batch.clear()
        arrays |= batches.last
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
            x = assemble(box, base[i], leaves[i].numbers, leaves[i].data_shape)
            found[i, n] = x.copy() if uses[i][box] > 1 else x
            left[i] -= 1
            if not left[i]:
                base[i].clear()
        return found

    def _replayer(self, patch: Stored) -> Replayer:
        is_old = isinstance(patch, StoredFormat1)
        coding = patch.entry.coding
        if is_old and isinstance(self._full, StoredFormat1):
            coding = self._full.full.coding
        if coding not in self._replayers:
            if coding is None or self.index.blocks is None:
                raise patch.fault(patch.patch_path(0), "follows a checkpoint that has no policy")
            contents = Contents(self.index.schema, self.index.blocks, coding)
            self._replayers[coding] = (Format1 if is_old else Format2)(contents)
        return self._replayers[coding]

    @functools.cached_property
    def _replayers(self) -> dict[object, Replayer]:
        return {}
