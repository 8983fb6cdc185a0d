"""Reading shards of a full checkpoint, each checked against the digest taken when it was saved."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perturbax.durable import _chunks, _keys, _zarr
from perturbax.durable._stored import Stored
from perturbax.durable.stores import in_parallel
from perturbax.errors import StorageError
from perturbax.formats import FullIndex, digest
from perturbax.layout.boxes import Pieces, allocate, as_bytes


class _Wanted(NamedTuple):
    """A chunk in a pack, and the memory that it is read into."""

    offset: int
    digest: str
    out: np.ndarray


def read_shards(stored: Stored, index: FullIndex, shards: Sequence[Sequence[int]]) -> list[Pieces]:
    """These shards of each leaf. It reads only their bytes, and their writers' indices."""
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
            pieces[i][leaf.box(shard)] = values = allocate(leaf.shard_shape, leaf.numbers)
            for chunk, out in zip(found, as_bytes(values).reshape(len(found), -1), strict=True):
                packs[paths[chunk.pack]].append(_Wanted(chunk.offset, chunk.digest, out))

    def read(path: str) -> None:
        for run in _runs(packs[path]):
            stored.read_into(path, run[0].offset, [each.out for each in run])
            if any(digest(each.out) != each.digest for each in run):
                raise stored.fault(path, "does not match its digest")

    in_parallel(find, by_rank, width=8)
    in_parallel(read, packs, width=max(_chunks.num_in_flight(schema), 4))
    return pieces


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
