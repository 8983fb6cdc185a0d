"""Where a patch's blocks lie: one *site* is one cell of one leaf."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perturbax.checkpoint import quantise
from perturbax.checkpoint.runs import Rows
from perturbax.layout.blocks import Blocks, Member
from perturbax.layout.boxes import Box


class Site(NamedTuple):
    """Its rows are blocks, or under `delta` the tiles that blocks are folded into."""

    leaf: int
    pool: int
    cell: int
    box: Box
    member: Member
    span: slice  # Its blocks among those of the pool's cell.
    is_folded: bool

    @property
    def key(self) -> tuple[int, int]:
        return self.leaf, self.cell

    @property
    def rows(self) -> Rows:
        member, count = self.member, self.span.stop - self.span.start
        return _rows(count, member.width, member.dtype, self.is_folded)

    def blocks(self, values: np.ndarray) -> np.ndarray:
        """The values of `box` with a block in each row: a view, unless they need padding."""
        return self.member.cut(values, self.span.stop - self.span.start)

    def cut(self, values: np.ndarray) -> np.ndarray:
        """The values of `box` as its rows: a view, unless they need padding."""
        return quantise.fold(self.blocks(values)) if self.is_folded else self.blocks(values)

    def join(self, rows: np.ndarray) -> np.ndarray:
        """Undo `cut`."""
        return self.member.join(
            quantise.unfold(rows, self.member.width) if self.is_folded else rows
        )


def sites_of(
    groups: Iterable[tuple[Sequence[int], Blocks]], pool: int, cell: int, bits: int | None
) -> Iterator[list[Site]]:
    """For the leaves and blocks of each of a pool's `groups`, its members' sites in one cell."""
    first = 0
    for leaves, blocks in groups:
        span = slice(first, first + blocks.count)
        yield [
            Site(i, pool, cell, member.box(blocks.cells, cell), member, span, bool(bits))
            for i, member in zip(leaves, blocks.members, strict=True)
        ]
        first = span.stop


@functools.lru_cache(maxsize=4096)
def _rows(count: int, width: int, dtype: np.dtype, is_folded: bool) -> Rows:
    num_tiles, width = quantise.tiles_of(width) if is_folded else (1, width)
    return Rows(count * num_tiles, width, dtype, is_folded and quantise.can_quantise(dtype))
