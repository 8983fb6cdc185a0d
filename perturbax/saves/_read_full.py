"""Reading boxes of a full checkpoint: the chunks that meet them, and their writers' indices."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perturbax.formats import FullIndex, StoredLeaf, Wanted, digest
from perturbax.layout.boxes import Box, Pieces, allocate_box, as_bytes, clip, overlap, within
from perturbax.saves import _chunks
from perturbax.saves._format1 import StoredFormat1
from perturbax.saves._stored import Stored
from perturbax.storage import in_parallel

_CHUNKS_IN_REQUEST, _LARGEST_REQUEST, _REQUESTS_AT_A_TIME = 4, 2**25, 8


class _Chunk(NamedTuple):
    """One in a pack, and where its values go."""

    offset: int
    size: int
    digest: str
    leaf: StoredLeaf
    box: Box
    targets: list[tuple[Box, np.ndarray]]  # The wanted boxes that it meets, and their values.

    def place(self) -> np.ndarray | None:
        """Its bytes among those of its target, if it can be read straight there."""
        (outer, values), *others = self.targets
        if others or overlap(self.box, outer) != self.box:
            return None
        part = values[*within(self.box, outer), ...]
        return as_bytes(part) if part.flags.c_contiguous else None

    def hand_out(self, data: np.ndarray) -> None:
        values = data.view(self.leaf.numbers).reshape([b - a for a, b in self.box])
        for outer, target in self.targets:
            if (part := overlap(self.box, outer)) is not None:
                target[within(part, outer)] = values[within(part, self.box)]


def read_boxes(stored: Stored, index: FullIndex, wanted: Wanted) -> list[Pieces]:
    """For each leaf, pieces that cover its `wanted` boxes."""
    schema = index.schema
    if isinstance(stored, StoredFormat1):
        return stored.read_shards(list(map(StoredLeaf.touching, schema.leaves, wanted)))
    pieces: list[Pieces] = [
        {box: allocate_box(box, leaf.data_shape, leaf.numbers) for box in boxes}
        for leaf, boxes in zip(schema.leaves, wanted, strict=True)
    ]
    by_rank: dict[int, dict[tuple[int, int], list[tuple[Box, np.ndarray]]]] = {}
    for i, leaf in enumerate(schema.leaves):
        for target in pieces[i].items():
            for shard in leaf.touching(target[:1]):
                own = by_rank.setdefault(_chunks.writer_of(schema, i, shard), {})
                own.setdefault((i, shard), []).append(target)

    def plan(rank: int) -> list[tuple[str, list[_Chunk]]]:
        own, packs = stored.rank_index(rank), collections.defaultdict(list)
        listed = {(i, shard): some for i, shard, some in own.shards}
        for (i, shard), targets in by_rank[rank].items():
            leaf, shape, found = schema.leaves[i], index.chunks[i], listed.get((i, shard), ())
            if len(found) != math.prod(_chunks.chunks_along(leaf, shape)):
                raise stored.fault(
                    stored.rank_index_path(rank), f"lacks chunks of state{leaf.path}"
                )
            size = math.prod(shape) * leaf.numbers.itemsize
            for box, chunk in zip(_chunks.chunk_boxes(leaf, shard, shape), found, strict=True):
                inside = clip(box, leaf.data_shape)
                if met := [x for x in targets if overlap(inside, x[0]) is not None]:
                    packs[chunk.pack].append(
                        _Chunk(chunk.offset, size, chunk.digest, leaf, box, met)
                    )
        paths = [pack.path for pack in stored.packs(own)]
        most = min(_CHUNKS_IN_REQUEST * _chunks.chunk_size(schema), _LARGEST_REQUEST)
        return [(paths[n], run) for n, chunks in packs.items() for run in _runs(chunks, most)]

    requests = [x for some in in_parallel(plan, by_rank, _REQUESTS_AT_A_TIME) for x in some]
    in_parallel(functools.partial(_read_run, stored), requests, _REQUESTS_AT_A_TIME)
    return pieces


def _read_run(stored: Stored, request: tuple[str, Sequence[_Chunk]]) -> None:
    path, run = request
    places = [chunk.place() for chunk in run]
    outs = [
        np.empty(chunk.size, np.uint8) if place is None else place
        for chunk, place in zip(run, places, strict=True)
    ]
    stored.read_into(path, run[0].offset, outs)
    for chunk, place, out in zip(run, places, outs, strict=True):
        if digest(out) != chunk.digest:
            raise stored.fault(path, "does not match its digest")
        if place is None:
            chunk.hand_out(out)


def _runs(chunks: list[_Chunk], most: int) -> Iterator[list[_Chunk]]:
    """Chunks that follow each other in a pack are read with one request, up to `most` bytes."""
    run: list[_Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.offset):
        follows = run and run[-1].offset + run[-1].size == chunk.offset
        if run and not (follows and chunk.offset + chunk.size - run[0].offset <= most):
            yield run
            run = []
        run.append(chunk)
    yield run
