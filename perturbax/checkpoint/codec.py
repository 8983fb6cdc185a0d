"""Blocks to the rows of a patch and back. A row holds one block of every member of a group."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.checkpoint import _quantise
from perturbax.layout.blocks import Blocks, Member
from perturbax.layout.words import from_words, num_words, to_words

Arrays = Sequence[jax.Array]


def unit(bits: int | None) -> np.dtype:
    """What rows are made of: words for exact blocks, bytes for quantised ones."""
    return np.dtype(np.uint32 if bits is None else np.uint8)


@dataclasses.dataclass(frozen=True)
class Codec:
    """Codes blocks exactly if `bits` is None, else their change in so many bits a value.

    `encode` and `decode` work on what `fold` makes of `[num_blocks, width]` arrays.
    """

    blocks: Blocks
    bits: int | None

    @functools.cached_property
    def row_size(self) -> int:
        return sum(map(self._size, self.blocks.members))

    def fold(self, arrays: Arrays) -> Arrays:
        return [self._fold(m, x) for m, x in zip(self.blocks.members, arrays, strict=True)]

    def unfold(self, arrays: Arrays) -> Arrays:
        return [
            x.reshape(len(x) // self._tiles(m)[0], -1)[:, : m.width] if self._lossy(m) else x
            for m, x in zip(self.blocks.members, arrays, strict=True)
        ]

    def encode(self, new: Arrays, old: Arrays) -> jax.Array:
        """`[num_blocks, row_size]`. Exact coding does not read `old`."""
        parts = []
        for i, member in enumerate(self.blocks.members):
            if self.bits and self._lossy(member):
                part = _quantise.encode(new[i], old[i], self.bits, self._squares(i, new))
            else:
                part = lax.bitcast_convert_type(jax.vmap(to_words)(new[i]), unit(self.bits))
            parts.append(part.reshape(-1, self._size(member)))
        return jnp.concatenate(parts, axis=1)

    def decode(self, rows: jax.Array, old: Arrays) -> Arrays:
        """The blocks after the patch. Exact coding does not read `old`."""
        members = self.blocks.members
        parts = jnp.split(rows, list(itertools.accumulate(map(self._size, members)))[:-1], axis=1)
        out: dict[int, jax.Array] = {}
        for i in sorted(range(len(members)), key=lambda i: self.blocks.squares[i] is not None):
            out[i] = self._decode(i, parts[i], old, self._squares(i, out))
        return [out[i] for i in range(len(members))]

    def _decode(self, i: int, part: jax.Array, old: Arrays, squares: jax.Array | None) -> jax.Array:
        member, bits = self.blocks.members[i], self.bits
        if bits and self._lossy(member):
            coded = part.reshape(len(old[i]), -1)
            return _quantise.decode(coded, old[i], bits, squares)
        if bits:
            part = lax.bitcast_convert_type(part.reshape(len(part), -1, 4), jnp.uint32)
        return jax.vmap(lambda words: from_words(words, (member.width,), member.dtype))(part)

    def _squares(self, i: int, arrays: Arrays | dict[int, jax.Array]) -> jax.Array | None:
        j = self.blocks.squares[i]
        return None if j is None else arrays[j]

    def _lossy(self, member: Member) -> bool:
        return self.bits is not None and _quantise.can_quantise(member.dtype)

    def _tiles(self, member: Member) -> tuple[int, int]:
        """Into how many parts with a scale each a block is cut, and their width in whole bytes."""
        count = -(-member.width // _quantise.MAX_WIDTH)
        per_byte = 8 // (self.bits or 8)
        return count, -(-member.width // (count * per_byte)) * per_byte

    def _fold(self, member: Member, x: jax.Array) -> jax.Array:
        if not (self.bits and self._lossy(member)):
            return x
        count, width = self._tiles(member)
        x = jnp.pad(x, ((0, 0), (0, count * width - member.width)))
        return x.reshape(len(x) * count, 8 // self.bits, -1)

    def _size(self, member: Member) -> int:
        if self.bits and self._lossy(member):
            count, width = self._tiles(member)
            return count * _quantise.num_bytes(width, member.dtype, self.bits)
        return num_words((member.width,), member.dtype) * 4 // unit(self.bits).itemsize
