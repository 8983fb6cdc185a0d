"""A rank's part of a patch, as bytes.

It is a table of sizes, then the pieces that it lists: all small whole shards as they are, the runs
of each larger one, and the runs of each site of the cells that the rank leads.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import zstandard

from perturbax.checkpoint.runs import Rows, decompress
from perturbax.checkpoint.sites import Site, sites_of
from perturbax.checkpoint.unchanged import rows_of_bytes
from perturbax.errors import DamageError
from perturbax.formats import Coding, Schema, StoredBlockMap
from perturbax.layout.blocks import Blocks

Shard = tuple[int, int]  # A leaf's index, and the number of one of its shards or cells.
# A whole shard of up to so many bytes is in every patch, so that a reader needs only the last one
# of the rank that writes the counters.
_SMALL = 1024


@dataclasses.dataclass(frozen=True)
class Contents:
    """What the patches of one chain that have one coding are made of."""

    schema: Schema
    blocks: StoredBlockMap
    coding: Coding
    _sites: dict[Shard, list[list[Site]]] = dataclasses.field(default_factory=dict, compare=False)

    @functools.cached_property
    def groups(self) -> list[list[tuple[tuple[int, ...], Blocks]]]:
        """For each pool, the leaves and blocks of each group."""
        return [[(x.leaves, x.blocks(p.cells)) for x in p.groups] for p in self.blocks.pools]

    def sites(self, pool: int, cell: int) -> list[list[Site]]:
        """For each of a pool's groups, its members' sites in one cell."""
        if (pool, cell) not in self._sites:
            self._sites[pool, cell] = [*sites_of(self.groups[pool], pool, cell, self.coding.bits)]
        return self._sites[pool, cell]

    def cells(self, rank: int) -> Iterator[tuple[int, int]]:
        """The pool and number of each cell that `rank` leads."""
        return ((p, n) for p, x in enumerate(self.blocks.pools) for n in x.holders.led_by(rank))

    def whole(self, rank: int) -> list[Shard]:
        """The shards of whole leaves that `rank` writes."""
        filled = (i for i in self.blocks.whole if self.schema.leaves[i].num_shards)
        return [(i, n) for i in filled for n in self.schema.holders_of(i).led_by(rank)]

    def is_small(self, leaf: int) -> bool:
        return self.schema.leaves[leaf].shard_nbytes <= _SMALL


class Packing:
    """The order of one rank's pieces."""

    def __init__(self, contents: Contents, rank: int) -> None:
        self._leaves, whole = contents.schema.leaves, contents.whole(rank)
        self.small = [shard for shard in whole if contents.is_small(shard[0])]
        self.large = [shard for shard in whole if not contents.is_small(shard[0])]
        self.sites = [x for c in contents.cells(rank) for xs in contents.sites(*c) for x in xs]
        self._rows: dict[Shard, Rows] = {
            (i, n): rows_of_bytes(self._leaves[i].shard_nbytes, self._leaves[i].numbers)
            for i, n in self.large
        }
        self._rows |= {site.key: site.rows for site in self.sites}
        self._small_sizes = [self._leaves[i].shard_nbytes for i, _ in self.small]
        self._count = sum(len(rows.runs) for rows in self._rows.values())

    @functools.cached_property
    def most_bytes(self) -> int:
        """A bound on the size of the part."""
        runs = sum(rows.most_bytes for rows in self._rows.values())
        return runs + sum(self._small_sizes) + 16 * self._count + 256

    def pack(self, small: Iterable[bytes], runs: dict[Shard, list[bytes]]) -> list[np.ndarray]:
        """The bytes of the part, in pieces."""
        pieces = [piece for key in self._rows for piece in runs[key]]
        table = zstandard.compress(np.array(list(map(len, pieces)), "<u8").tobytes())
        head = b"".join([len(table).to_bytes(8, "little"), table, *small])
        return [np.frombuffer(piece, np.uint8) for piece in (head, *pieces) if piece]

    def unpack(
        self, data: np.ndarray
    ) -> tuple[dict[Shard, np.ndarray], dict[Shard, list[np.ndarray]]]:
        """Undo `pack`: views of the small shards, and of the bytes of each run."""
        start = 8 + int.from_bytes(data[:8], "little")
        table = decompress(data[8:start], 8 * self._count)
        if len(table) != 8 * self._count:
            raise DamageError("its table does not fit its blocks")
        sizes = self._small_sizes + np.frombuffer(table, "<u8").tolist()
        if start + sum(sizes) != len(data):
            raise DamageError("it is not as long as its table says")
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=start))
        pieces = (data[a:b] for a, b in edges)
        small = {(i, n): self._leaves[i].view(next(pieces)) for i, n in self.small}
        return small, {key: [next(pieces) for _ in x.runs] for key, x in self._rows.items()}
