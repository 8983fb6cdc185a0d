"""How a full checkpoint's shards are cut into chunks, and which rank writes each shard."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from perturbax.formats import Schema, StoredLeaf
from perturbax.layout.boxes import Box

Chunk = tuple[str, np.ndarray]  # Its key in the database, and its bytes.

# Chunks, and the packs that they go in, are about this share of a rank's bytes, within bounds:
# large enough to repay a request, and small enough that those on their way take little memory.
_PACKS_PER_RANK, _LEAST_PACK, _MOST_PACK = 128, 2**20, 2**25
_MOST_WRITERS = 16  # Replicas that share the writing. A reader needs the index of each.


def pack_size(schema: Schema) -> int:
    return min(max(schema.nbytes // schema.num_ranks // _PACKS_PER_RANK, _LEAST_PACK), _MOST_PACK)


def num_in_flight(schema: Schema) -> int:
    """How many packs a rank reads or writes at a time: about 3% of its bytes."""
    return min(max(schema.nbytes // schema.num_ranks // 32 // pack_size(schema), 2), 32)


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


def chunk_shapes(schema: Schema) -> tuple[tuple[int, ...], ...]:
    most = pack_size(schema)
    return tuple(_chunk_shape(x.shard_shape, most // x.numbers.itemsize) for x in schema.leaves)


def chunk_keys(leaf: StoredLeaf, shard: int, chunk: tuple[int, ...]) -> Iterator[str]:
    """Zarr's names for a shard's chunks, in the order of their bytes."""
    sides = (range(a // n, b // n) for (a, b), n in zip(leaf.box(shard), chunk, strict=True))
    return (".".join(map(str, place)) or "0" for place in itertools.product(*sides))


def chunk_boxes(leaf: StoredLeaf, shard: int, chunk: tuple[int, ...]) -> Iterator[Box]:
    """Where a shard's chunks lie, in the order of their bytes."""
    sides = zip(leaf.box(shard), chunk, strict=True)
    return itertools.product(*([(at, at + n) for at in range(a, b, n)] for (a, b), n in sides))


def in_packs(chunks: Iterable[Chunk], schema: Schema) -> Iterator[list[Chunk]]:
    """Consecutive chunks, as many at a time as go into one pack."""
    batch, size, most = [], 0, pack_size(schema)
    for key, data in chunks:
        if batch and size + len(data) > most:
            yield batch
            batch, size = [], 0
        batch.append((key, data))
        size += len(data)
    if batch:
        yield batch


@functools.lru_cache(maxsize=4096)
def _chunk_shape(shard: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Equal runs of consecutive values, of at most `most` unless no divisor comes near that."""
    if 0 in shard:
        return (1,) * len(shard)
    for axis, length in enumerate(shard):
        if (row := math.prod(shard[axis + 1 :])) <= most:
            fewest = -(-length * row // most)
            count = next(n for n in range(fewest, length + 1) if length % n == 0 or n > 64 * fewest)
            count = count if length % count == 0 else 1
            return (1,) * axis + (length // count, *shard[axis + 1 :])
    return shard
