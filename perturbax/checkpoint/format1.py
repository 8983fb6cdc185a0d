"""Replay the rows of a format 1 patch, to the bits that its writer got. Nothing writes them now.

A row is one block of each member of a group. Under `delta`, a member's block is cut into tiles,
each of two header numbers and its codes. The first is the *anchor*, the new value of the element
that moved most. The second packs the scale, a limit on Adam's ratio, and two flags:

- *ratio*: steps are added to bit patterns. Otherwise they are added to values.
- *dense*: the levels are the odd multiples of the scale. Otherwise they are the even ones, and the
  highest code means "take the anchor".

An *empty* element is not finite, or not positive in a ratio tile. Code 0 leaves it empty, and the
others count down from the anchor. The values that share a byte lie equally far apart in the tile.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.checkpoint._numbers import Numbers
from perturbax.checkpoint.batches import Task, batch_jobs, batch_length
from perturbax.checkpoint.quantise import can_quantise
from perturbax.checkpoint.rows import split_rows
from perturbax.checkpoint.runs import spans
from perturbax.layout.blocks import Member
from perturbax.layout.words import num_words

_MAX_WIDTH = 256
_EMPTY_OCTAVES = {1: 0.0, 2: 3.0, 4: 1.0, 8: 0.125}  # Between two codes of an empty element.
_FIELD = 0x7FFF  # The scale and the limit keep the 15 bits below a number's sign.


@dataclasses.dataclass(frozen=True)
class RowCodec:
    """The rows of one group."""

    members: tuple[Member, ...]
    squares: tuple[int | None, ...]  # For Adam's first moment, which member is its second.
    bits: int | None

    @property
    def sizes(self) -> list[int]:
        """The bytes of each member in a row."""
        return [self._size(member) for member in self.members]

    def replay(self, blocks: Sequence[np.ndarray], ids: np.ndarray, rows: np.ndarray) -> None:
        """Update each member's `blocks` with `rows` of bytes, for the blocks `ids`."""
        parts = np.split(rows, np.cumsum(self.sizes)[:-1], axis=1)
        for i in sorted(range(len(blocks)), key=lambda i: self.squares[i] is not None):
            member, j = self.members[i], self.squares[i]
            if not (self.bits and can_quantise(member.dtype)):
                blocks[i][ids] = split_rows(parts[i], [member])[0]
                continue
            sources = [blocks[i]] if j is None else [blocks[i], blocks[j]]
            length = batch_length(len(rows), member.width)
            tasks = (
                Task(
                    [parts[i][span], *(x[ids[span]] for x in sources)],
                    functools.partial(blocks[i].__setitem__, ids[span]),
                )
                for span in spans(len(rows), length)
            )
            for job in batch_jobs(_decoder(self.bits), tasks, length):
                job()

    def _size(self, member: Member) -> int:
        if not (self.bits and can_quantise(member.dtype)):
            return 4 * num_words((member.width,), member.dtype)
        count, width = _tiles(member.width, self.bits)
        return count * (2 * Numbers.of(member.dtype).int.itemsize + width * self.bits // 8)


def _tiles(width: int, bits: int) -> tuple[int, int]:
    """Into how many tiles a block is cut, and their width, which fills whole bytes."""
    count, per_byte = -(-width // _MAX_WIDTH), 8 // bits
    return count, -(-width // (count * per_byte)) * per_byte


@functools.cache
def _decoder(bits: int) -> Callable[..., list[jax.Array]]:
    def decode(coded: jax.Array, old: jax.Array, squares: jax.Array | None = None) -> list:
        (length, width), num = old.shape, Numbers.of(old.dtype)
        count, tile = _tiles(width, bits)

        def fold(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, ((0, 0), (0, count * tile - width)))
            return x.reshape(length * count, 8 // bits, -1)

        coded, split = coded.reshape(length * count, -1), 2 * num.int.itemsize
        header = lax.bitcast_convert_type(coded[:, :split].reshape(len(coded), 2, 1, -1), num.int)
        squares = None if squares is None else fold(squares)
        new = _decode(num, header, coded[:, split:], fold(old), bits, squares)
        return [new.reshape(length, -1)[:, :width]]

    return jax.jit(decode)


def _decode(
    num: Numbers,
    header: jax.Array,
    packed: jax.Array,
    old: jax.Array,
    bits: int,
    squares: jax.Array | None,
) -> jax.Array:
    anchor, fields = header[:, :1], header[:, 1:]
    scale, limit = num.value((fields >> 17 & _FIELD) << num.drop), fields >> 2 & _FIELD
    ratio, dense = fields & 2 == 2, fields & 1 == 1
    top = 2**bits - 1
    codes = packed[:, None].astype(num.int)
    codes = codes >> bits * lax.broadcasted_iota(num.int, old.shape, 1) & top
    levels = 2 * codes - (top - 1 + dense.astype(num.int))

    start = num.pattern(old)
    most = float(jnp.finfo(old.dtype).max)
    added = jnp.clip(num.value(start) + levels.astype(num.float) * scale, -most, most)
    stride = jnp.where(ratio, scale, 0).astype(num.int)
    scaled = start + jnp.minimum(levels * stride, num.constant(most) - start)
    result = jnp.where(ratio, jnp.maximum(scaled, num.octave), num.pattern(added))
    result = jnp.where((levels == 0) | (scale == 0), start, result)
    result = jnp.where(codes == jnp.where(dense, -1, top).astype(num.int), anchor, result)

    lowest = jnp.where(ratio, num.octave, np.iinfo(num.int).min).astype(num.int)
    is_empty = ~num.finite(start) | (start < lowest)
    rung = jnp.where(ratio, int(_EMPTY_OCTAVES[bits] * num.octave), 0).astype(num.int)
    filled = anchor - (top - codes) * rung
    negative = (start > num.constant(-0.0)) & (start <= num.constant(-np.inf))
    stays = jnp.where(ratio & negative, 0, start)
    result = jnp.where(is_empty, jnp.where(codes == 0, stays, filled), result)
    if squares is not None:
        result = _apply_limit(num, result, num.pattern(squares), limit)
    if old.dtype == num.float:
        return num.value(result)
    # Widening and narrowing again may flush a denormal or change a NaN.
    return jnp.where(result == start, old, num.value(result).astype(old.dtype))


def _apply_limit(
    num: Numbers, moment: jax.Array, squares: jax.Array, field: jax.Array
) -> jax.Array:
    """Clip the first moment, so that rounding errors never enlarge Adam's step."""
    squares, size = num.magnitude(squares), num.magnitude(moment)
    limit = jnp.where(squares < num.octave, 0, (squares >> 1) + (field << num.drop))
    return jnp.where((field > 0) & (size > limit), moment - size + limit, moment)
