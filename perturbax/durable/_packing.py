"""A rank's part of a patch, as bytes.

For each cell that the rank leads, pool by pool: a bit for each block that says if it was chosen
(unless all always are), then the chosen blocks' rows. Its shards of the whole leaves follow.
Every part starts at a multiple of 8.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from perturbax.checkpoint.codec import Codec, unit
from perturbax.checkpoint.host import CellPatch
from perturbax.errors import DamageError
from perturbax.formats import Coding, Schema, StoredBlockMap
from perturbax.layout.boxes import as_bytes

_ALIGNMENT = 8
Rows = tuple[
    np.ndarray | None, np.ndarray
]  # A group's chosen blocks (None is all), and their rows.


def whole_shards(schema: Schema, blocks: StoredBlockMap, rank: int) -> list[tuple[int, int]]:
    """The leaf and shard of each that `rank` puts whole into every patch."""
    filled = (i for i in blocks.whole if schema.leaves[i].num_shards)
    return [(i, shard) for i in filled for shard in schema.holders_of(i).led_by(rank)]


def pack(cells: Iterable[CellPatch], whole: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The bytes of a rank's cells and whole shards, in pieces. Those of `whole` are copies."""
    parts: list[Sequence[np.ndarray]] = []
    for chosen, rows in cells:
        parts += [rows] if chosen is None else [[np.packbits(chosen)], rows]
    parts += [[x.copy()] for x in whole]
    pieces = []
    for part in parts:
        padding = np.zeros(-sum(x.nbytes for x in part) % _ALIGNMENT, np.uint8)
        pieces += [as_bytes(x) for x in (*part, padding) if x.size]
    return pieces


@dataclasses.dataclass(frozen=True)
class Unpacker:
    """Takes apart the patches of one chain that have one coding."""

    schema: Schema
    blocks: StoredBlockMap
    coding: Coding

    @functools.cached_property
    def codecs(self) -> list[list[Codec]]:
        """For each pool, for each group."""
        bits = self.coding.bits
        return [[g.codec(pool.cells, bits) for g in pool.groups] for pool in self.blocks.pools]

    @functools.cached_property
    def _sizes(self) -> list[tuple[list[int], list[int]]]:
        """For each pool, each group's number of blocks and the length of its rows."""
        return [([c.blocks.count for c in x], [c.row_size for c in x]) for x in self.codecs]

    def most_bytes(self, rank: int) -> int:
        """A bound on the size of a rank's part."""
        shards = whole_shards(self.schema, self.blocks, rank)
        total = sum(self.schema.leaves[i].shard_nbytes + _ALIGNMENT for i, _ in shards)
        itemsize = unit(self.coding.bits).itemsize
        for pool, (counts, widths) in zip(self.blocks.pools, self._sizes, strict=True):
            cell = sum(n * (1 + width * itemsize) for n, width in zip(counts, widths, strict=True))
            total += len(pool.holders.led_by(rank)) * (cell + 2 * _ALIGNMENT)
        return total

    def unpack(
        self, data: np.ndarray, rank: int
    ) -> tuple[dict[tuple[int, int], list[Rows]], dict[tuple[int, int], np.ndarray]]:
        """Views of a rank's rows by pool and cell, and of its whole shards by leaf and shard."""
        offset, dtype = 0, unit(self.coding.bits)

        def take(size: int) -> np.ndarray:
            nonlocal offset
            start, offset = offset, offset + size + -size % _ALIGNMENT
            if offset > len(data):
                raise DamageError("it is shorter than its blocks")
            return data[start : start + size]

        cells = {}
        for p, (counts, widths) in enumerate(self._sizes):
            for cell in self.blocks.pools[p].holders.led_by(rank):
                ids, taken = [None] * len(counts), counts
                if not self.coding.everything:
                    chosen = np.unpackbits(take(-(-sum(counts) // 8)), count=sum(counts)).view(bool)
                    ids = [mask.nonzero()[0] for mask in _split(chosen, counts)]
                    taken = list(map(len, ids))
                sizes = [n * width for n, width in zip(taken, widths, strict=True)]
                rows = _split(take(sum(sizes) * dtype.itemsize).view(dtype), sizes)
                triples = zip(ids, rows, widths, strict=True)
                cells[p, cell] = [(some, x.reshape(-1, width)) for some, x, width in triples]
        leaves = self.schema.leaves
        shards = {
            (i, shard): leaves[i].view(take(leaves[i].shard_nbytes))
            for i, shard in whole_shards(self.schema, self.blocks, rank)
        }
        if offset != len(data):
            raise DamageError("it is longer than its blocks")
        return cells, shards


def _split(x: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    ends = itertools.accumulate(sizes)
    return [x[end - size : end] for size, end in zip(sizes, ends, strict=True)]
