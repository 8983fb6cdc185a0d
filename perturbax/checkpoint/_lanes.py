"""Lanes: the blocks of many leaves, laid end to end and cut into equal chunks.

The quantiser takes seconds to compile. It sees only blocks' widths and types, so it can serve all
leaves that agree in those with one program, whatever their shapes.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perturbax.checkpoint.codec import Codec
from perturbax.counts import even_size


class Span(NamedTuple):
    """Blocks that follow each other both in a group and in a chunk."""

    group: int
    start: int  # In the group.
    offset: int  # In the chunk.
    length: int


@dataclasses.dataclass(frozen=True)
class Lane:
    """Groups of `counts` blocks. `codec` takes a chunk as leaves with a block in each row."""

    codec: Codec
    counts: tuple[int, ...]

    @classmethod
    def of(cls, codecs: Sequence[Codec], most: int) -> "Lane":
        """The lane of these groups, which have one `kind`, in chunks of at most `most` blocks."""
        counts = tuple(codec.blocks.count for codec in codecs)
        return cls(_in_rows(codecs[0], even_size(sum(counts), most)), counts)

    @property
    def size(self) -> int:
        """Blocks in a chunk."""
        return self.codec.blocks.count

    def chunks(self) -> Iterator[list[Span]]:
        """The spans that fill each chunk. The last may be left short."""
        spans, offset = [], 0
        for group, count in enumerate(self.counts):
            start = 0
            while start < count:
                length = min(count - start, self.size - offset)
                spans.append(Span(group, start, offset, length))
                start, offset = start + length, offset + length
                if offset == self.size:
                    yield spans
                    spans, offset = [], 0
        if spans:
            yield spans


def kind(codec: Codec) -> Codec:
    """What the groups of one lane have in common."""
    return _in_rows(codec, 1)


def _in_rows(codec: Codec, count: int) -> Codec:
    blocks = codec.blocks
    members = tuple(
        dataclasses.replace(m, shape=(count, m.width), spec=(blocks.cells.axes, ()))
        for m in blocks.members
    )
    return Codec(dataclasses.replace(blocks, members=members, count=count), codec.bits)
