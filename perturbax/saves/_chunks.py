"""How a full checkpoint's shards are cut into chunks, and where each chunk is written.

A rank's chunks of one item follow each other in one *stream*, which is cut into packs. All of this
follows from the schema, so rank 0 knows where every chunk is without being told.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from perturbax.formats import Schema, StoredLeaf
from perturbax.layout.boxes import Box

# A chunk is about this share of a rank's bytes, within bounds: it is the least that can be read.
_CHUNKS_PER_RANK, _LEAST_CHUNK, _MOST_CHUNK = 128, 2**20, 2**25
# A bucket allows few writes a second, so packs are large. A small stream still gets a few, which
# are written side by side.
_PACK, _FEW_PACKS, _LEAST_PACK = 2**28, 3, 2**22
_MOST_WRITERS = 16  # Replicas that share the writing of leaves which are not sliced.


def chunk_size(schema: Schema) -> int:
    return min(max(schema.share // _CHUNKS_PER_RANK, _LEAST_CHUNK), _MOST_CHUNK)


def chunk_shapes(schema: Schema) -> tuple[tuple[int, ...], ...]:
    most = chunk_size(schema)
    return tuple(
        _chunk_shape(x.shard_shape, x.grid, most // x.numbers.itemsize, _PACK // x.numbers.itemsize)
        for x in schema.leaves
    )


def chunk_boxes(leaf: StoredLeaf, shard: int, chunk: tuple[int, ...]) -> Iterator[Box]:
    """Where a shard's chunks lie, in the order of the stream. They may reach past the leaf."""
    sides = zip(leaf.box(shard), chunk, strict=True)
    return itertools.product(*([(at, at + n) for at in range(a, b, n)] for (a, b), n in sides))


def chunk_keys(leaf: StoredLeaf, chunk: tuple[int, ...]) -> np.ndarray:
    """Zarr's names for the chunks, as bytes: a row for each shard."""
    return _chunk_keys(leaf.grid, chunks_along(leaf, chunk))


def chunks_along(leaf: StoredLeaf, chunk: tuple[int, ...]) -> tuple[int, ...]:
    """How many chunks a shard has in each dimension."""
    return tuple(-(-n // size) for n, size in zip(leaf.shard_shape, chunk, strict=True))


def writer_of(schema: Schema, i: int, shard: int) -> int:
    """The rank that writes a shard of leaf `i`. Replicas take turns, leaf by leaf."""
    ranks = schema.holders_of(i).ranks(shard)
    return int(ranks[i % min(len(ranks), _MOST_WRITERS)])


def written_by(schema: Schema, rank: int) -> list[list[int]]:
    """For each leaf, the shards that `rank` writes."""
    return [
        [shard for shard in schema.held_by(i, rank) if writer_of(schema, i, shard) == rank]
        for i in range(len(schema.leaves))
    ]


def stream_order(schema: Schema, span: slice) -> list[int]:
    """The leaves that have values. Replicated ones go first, so that one request gets them all."""
    filled = (i for i in range(span.start, span.stop) if schema.leaves[i].num_shards)
    return sorted(filled, key=lambda i: schema.holders_of(i).rows.shape[1] == 1)


def cut_into_packs(sizes: Sequence[int], *, is_first_item: bool) -> list[range]:
    """Which chunks of a stream go into each pack."""
    total, starts = sum(sizes), np.cumsum([0, *sizes[:-1]])
    few = min(-(-total // _LEAST_PACK), _FEW_PACKS) if is_first_item else 1
    count = max(-(-total // _PACK), few)
    edges = np.searchsorted(starts, np.linspace(0, total, count, endpoint=False)).tolist()
    return [range(*pair) for pair in itertools.pairwise(sorted({*edges, len(sizes)}))]


def locate_chunks(
    schema: Schema, chunks: Sequence[tuple[int, ...]], span: slice
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each leaf of an item, its shards' writers, and its chunks' offsets in their streams."""
    ends, known = np.zeros(schema.num_ranks, np.int64), {}
    for i in stream_order(schema, span):
        leaf = schema.leaves[i]
        has_replicas = schema.holders_of(i).rows.shape[1] > 1
        if (key := (leaf.holders, i * has_replicas)) not in known:
            writers = schema.holders_of(i).rows[:, 0]
            if has_replicas:
                writers = np.array([writer_of(schema, i, n) for n in range(leaf.num_shards)])
            known[key] = writers, _count_earlier(writers)
        writers, earlier = known[key]
        count = math.prod(chunks_along(leaf, chunks[i]))
        size = math.prod(chunks[i]) * leaf.numbers.itemsize
        firsts = ends[writers] + earlier * count * size
        yield i, writers, firsts[:, None] + size * np.arange(count)
        ends += np.bincount(writers, minlength=len(ends)) * count * size


def _count_earlier(values: np.ndarray) -> np.ndarray:
    """For each value, how often it has come before."""
    order, counts = np.argsort(values, kind="stable"), np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


@functools.lru_cache(maxsize=64)
def _chunk_keys(grid: tuple[int, ...], counts: tuple[int, ...]) -> np.ndarray:
    keys = np.array([[b"" if grid else b"0"]])
    for axis, (parts, count) in enumerate(zip(grid, counts, strict=True)):
        texts = np.array([b"%s%d" % (b"." * bool(axis), n) for n in range(parts * count)])
        keys = np.strings.add(keys[:, None, :, None], texts.reshape(1, parts, 1, count))
        keys = keys.reshape(len(keys) * parts, -1)
    return keys


@functools.lru_cache(maxsize=4096)
def _chunk_shape(
    shard: tuple[int, ...], grid: tuple[int, ...], most: int, limit: int
) -> tuple[int, ...]:
    """Runs of at most `most` consecutive values.

    Zarr's chunks are all alike, so along a split dimension they must divide the shard. Where no
    divisor comes near, that dimension stays whole, and later ones are cut to keep within `limit`.
    """
    if 0 in shard or not shard:
        return (1,) * len(shard)
    length, rest = shard[0], shard[1:]
    if (row := math.prod(rest)) > most:
        return 1, *_chunk_shape(rest, grid[1:], most, limit)
    fewest = -(-length // (most // row))
    counts = range(fewest, min((4 if grid[0] == 1 else 64) * fewest, length) + 1)
    if count := next((n for n in counts if length % n == 0), None):
        return length // count, *rest
    if grid[0] == 1:
        return -(-length // fewest), *rest
    return length, *_chunk_shape(rest, grid[1:], *[max(limit // length, 1)] * 2)
