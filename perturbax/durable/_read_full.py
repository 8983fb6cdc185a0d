"""Reading shards of a full checkpoint, each checked against the digest taken when it was saved."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perturbax.durable import _chunks, _keys, _zarr
from perturbax.durable._stored import Stored
from perturbax.errors import StorageError
from perturbax.formats import FullIndex, StoredLeaf, Wanted, digest
from perturbax.layout.boxes import Box, Pieces, allocate, as_bytes, box_shape, overlap
from perturbax.storage import in_parallel


class _Wanted(NamedTuple):
    """A chunk in a pack, and the memory that it is read into."""

    offset: int
    digest: str
    out: np.ndarray


def read_boxes(stored: Stored, index: FullIndex, wanted: Wanted) -> list[Pieces]:
    """For each leaf, pieces that cover its `wanted` boxes. It reads the chunks that meet those."""
    pairs = zip(index.schema.leaves, wanted, strict=True)
    return read_shards(stored, index, [leaf.touching(boxes) for leaf, boxes in pairs], wanted)


def read_shards(
    stored: Stored, index: FullIndex, shards: Sequence[Sequence[int]], within: Wanted | None = None
) -> list[Pieces]:
    """These shards of each leaf, or as much of them as covers `within`.

    It reads only their bytes, and their writers' indices.
    """
    if stored.entry.version == 1:
        return _read_format1(stored, index, shards)
    schema = index.schema
    by_rank = collections.defaultdict(list)
    for i, some in enumerate(shards):
        for shard in some:
            by_rank[_chunks.writer_of(schema, i, shard)].append((i, shard))
    pieces: list[Pieces] = [{} for _ in schema.leaves]
    packs: dict[str, list[_Wanted]] = collections.defaultdict(list)

    def find(rank: int) -> None:
        own, part = stored.rank_index(rank), _keys.rank_part(index.name, rank)
        chunks = {(i, shard): some for i, shard, some in own.shards}
        paths = [part + pack.path for pack in own.packs]
        for i, shard in by_rank[rank]:
            leaf, found = schema.leaves[i], chunks.get((i, shard), ())
            if len(found) * math.prod(index.chunks[i]) != math.prod(leaf.shard_shape):
                raise stored.fault(part + "index", f"lacks chunks of state{leaf.path}")
            part_of = _some_chunks(leaf, shard, index.chunks[i], within[i]) if within else None
            for box, numbers in part_of or [(leaf.box(shard), range(len(found)))]:
                pieces[i][box] = values = allocate(box_shape(box), leaf.numbers)
                for n, out in zip(numbers, as_bytes(values).reshape(len(numbers), -1), strict=True):
                    packs[paths[found[n].pack]].append(
                        _Wanted(found[n].offset, found[n].digest, out)
                    )

    def read(path: str) -> None:
        for run in _runs(packs[path]):
            stored.read_into(path, run[0].offset, [each.out for each in run])
            if any(digest(each.out) != each.digest for each in run):
                raise stored.fault(path, "does not match its digest")

    in_parallel(find, by_rank, width=8)
    in_parallel(read, packs, width=max(_chunks.num_in_flight(schema), 4))
    return pieces


def _some_chunks(
    leaf: StoredLeaf, shard: int, chunk: tuple[int, ...], boxes: Sequence[Box]
) -> list[tuple[Box, Sequence[int]]] | None:
    """The box and the number of each of a shard's chunks that meets `boxes`; None if all do."""
    if (own := leaf.box(shard)) in boxes:
        return None
    near = [box for box in boxes if overlap(box, own) is not None]
    chunks = list(_chunks.chunk_boxes(leaf, shard, chunk))
    some = [(x, [n]) for n, x in enumerate(chunks) if any(overlap(x, box) for box in near)]
    return list(some) if len(some) < len(chunks) else None


def _runs(chunks: list[_Wanted]) -> list[list[_Wanted]]:
    """Chunks that follow each other in a pack are read with one request."""
    runs: list[list[_Wanted]] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.offset):
        if runs and runs[-1][-1].offset + len(runs[-1][-1].out) == chunk.offset:
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    return runs


def _read_format1(
    stored: Stored, index: FullIndex, shards: Sequence[Sequence[int]]
) -> list[Pieces]:
    old, leaves = stored.format1_full, index.schema.leaves
    boxes = {i: list(map(leaves[i].box, some)) for i, some in enumerate(shards) if some}
    pieces: list[Pieces] = [{} for _ in leaves]
    wrong = None
    try:
        names = [old.names[i] or "" for i in boxes]
        arrays = _zarr.open_arrays(stored.store, f"{stored.folders[0]}{_keys.ITEM}/", names)
        for i, found in zip(boxes, _zarr.read_boxes(arrays, list(boxes.values())), strict=True):
            for shard, box, x in zip(shards[i], boxes[i], found, strict=True):
                if digest(x) != old.digests[i][shard]:
                    wrong = leaves[i].path
                pieces[i][box] = x.view(leaves[i].numbers)
    except (ValueError, IndexError) as error:
        _find_bad_file(stored, index)
        raise StorageError(
            f"Could not read {stored.where()}, though its files are intact: {error}. Try again."
        ) from error
    if wrong is not None:
        _find_bad_file(stored, index)
        raise stored.fault("", f"has a state{wrong} that does not match its digest")
    return pieces


def _find_bad_file(stored: Stored, index: FullIndex) -> None:
    for file in index.files:
        stored.check(file, quick=False)
