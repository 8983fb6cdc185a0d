"""Code the change of each block in a few bits a value.

Encoding may round differently on each back end. Decoding may not, because the writer's reference
and every later replay must stay equal: it uses integer arithmetic, and float products that are
exact, so that a fused multiply-add gives the same bits as a multiply and an add.

Blocks come *folded*, as `[num_blocks, 8 // bits, length]`: the values that share a byte lie a
whole `length` apart, which is what lets compilers vectorise packing and unpacking.

A block is two header numbers and its codes. The first is the *anchor*, the exact new value of the
element that moved most. The second packs the scale, the limit on Adam's ratio and two flags:

- *ratio*: the new block is non-negative, and steps are added to bit patterns, that is, nearly to
  logarithms. Otherwise they are added to values.
- *dense*: the levels are the odd multiples of the scale. Otherwise they are the even ones, zero
  included, and the highest code means "take the anchor". That code carries outliers, infinities
  and values that fell to zero, none of which then sets the scale.

An *empty* element has nothing to step from: it is not finite, or not positive in a ratio block.
Code 0 leaves it empty, and the others count down from the anchor in fixed ratios.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.checkpoint._fusion import apart

MAX_WIDTH = 256  # The most values that share a scale. A power of two.

# The outermost level, in root-mean-square changes: a little above the optimum for a normal
# distribution, since real updates have heavier tails.
_DENSE_REACH = {1: 0.85, 2: 1.7, 4: 3.5, 8: 16.0}
_SPARSE_REACH = {1: 0.0, 2: 1.3, 4: 6.0, 8: 16.0}
_EMPTY_OCTAVES = {1: 0.0, 2: 3.0, 4: 1.0, 8: 0.125}  # Between two codes of an empty element.
_FIELD = 0x7FFF  # The scale and the limit keep the 15 bits below a number's sign.


@dataclasses.dataclass(frozen=True)
class _Numbers:
    """The float type that a leaf is worked on in, and the integer type of its bit patterns."""

    float: np.dtype
    int: np.dtype

    @classmethod
    def of(cls, dtype: Any) -> "_Numbers":
        width = 64 if jnp.dtype(dtype).itemsize == 8 else 32
        return cls(np.dtype(f"float{width}"), np.dtype(f"int{width}"))

    @property
    def octave(self) -> Any:
        """The pattern of the smallest normal number, and the step that doubles any number."""
        return 1 << np.finfo(self.float).nmant

    @property
    def drop(self) -> Any:
        """How many low bits a header field leaves out."""
        return 8 * self.int.itemsize - 16

    def constant(self, value: Any) -> Any:
        return np.array(value).astype(self.float).view(self.int).item()

    def pattern(self, x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x.astype(self.float), self.int)

    def value(self, pattern: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(pattern, self.float)

    def magnitude(self, pattern: jax.Array) -> jax.Array:
        return pattern & np.iinfo(self.int).max

    def finite(self, pattern: jax.Array) -> jax.Array:
        return self.magnitude(pattern) < self.constant(np.inf)

    def empty(self, pattern: jax.Array, ratio: jax.Array) -> jax.Array:
        lowest = jnp.where(ratio, self.octave, np.iinfo(self.int).min).astype(self.int)
        return ~self.finite(pattern) | (pattern < lowest)


class _Header(NamedTuple):
    """What all the codes of a block share. Each field is `[num_blocks, 1, 1]`."""

    anchor: jax.Array
    scale: jax.Array
    limit: jax.Array
    ratio: jax.Array
    dense: jax.Array

    @classmethod
    def read(cls, num: _Numbers, header: jax.Array) -> "_Header":
        fields = header[:, 1:]
        scale = num.value((fields >> 17 & _FIELD) << num.drop)
        return cls(header[:, :1], scale, fields >> 2 & _FIELD, fields & 2 == 2, fields & 1 == 1)


def can_quantise(dtype: Any) -> bool:
    """Whether `dtype` is a signed float type of at least a byte."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return False
    return jnp.finfo(dtype).bits >= 8 and float(jnp.finfo(dtype).min) < 0


def num_bytes(width: int, dtype: Any, bits: int) -> int:
    """The size of one coded block of `width` values."""
    return 2 * _Numbers.of(dtype).int.itemsize + -(-width * bits // 8)


def encode(new: jax.Array, old: jax.Array, bits: int, squares: jax.Array | None) -> jax.Array:
    """Code `new - old`, both folded, as `uint8[num_blocks, num_bytes]`.

    `squares` is the new second moment if this leaf is Adam's first, else None.
    """
    num = _Numbers.of(new.dtype)
    header = apart(lambda: _find_header(num, new, old, bits, squares))
    codes = apart(lambda: _find_codes(num, new, old, bits, _Header.read(num, header)))
    packed = apart(lambda: sum(codes[:, j] << j * bits for j in range(8 // bits)))
    header = lax.bitcast_convert_type(header, jnp.uint8).reshape(len(new), -1)
    return apart(lambda: jnp.concatenate([header, packed], axis=1))


def decode(coded: jax.Array, old: jax.Array, bits: int, squares: jax.Array | None) -> jax.Array:
    """Add the coded change to `old`. `squares` is the second moment, already decoded."""
    num = _Numbers.of(old.dtype)
    split = 2 * num.int.itemsize
    header = lax.bitcast_convert_type(coded[:, :split].reshape(len(old), 2, 1, -1), num.int)
    run = functools.partial(_decode, num, coded[:, split:], old, bits, squares)
    # Most leaves have no ratio block, and without that arithmetic the loop is twice as fast.
    return lax.cond(
        jnp.any(_Header.read(num, header).ratio),
        lambda: run(_Header.read(num, header)),
        lambda: run(_Header.read(num, header)._replace(ratio=jnp.zeros((1, 1, 1), bool))),
    )


def _decode(
    num: _Numbers,
    packed: jax.Array,
    old: jax.Array,
    bits: int,
    squares: jax.Array | None,
    header: _Header,
) -> jax.Array:
    anchor, scale, limit, ratio, dense = header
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

    rung = jnp.where(ratio, int(_EMPTY_OCTAVES[bits] * num.octave), 0).astype(num.int)
    filled = anchor - (top - codes) * rung
    negative = (start > num.constant(-0.0)) & (start <= num.constant(-np.inf))
    stays = jnp.where(ratio & negative, 0, start)
    result = jnp.where(num.empty(start, ratio), jnp.where(codes == 0, stays, filled), result)
    if squares is not None:
        result = _apply_limit(num, result, num.pattern(squares), limit)
    if old.dtype == num.float:
        return num.value(result)
    # Widening and narrowing again may flush a denormal or change a NaN.
    return jnp.where(result == start, old, num.value(result).astype(old.dtype))


def _compare(
    num: _Numbers, new: jax.Array, old: jax.Array, ratio: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The change of each element, and whether steps can make it."""
    target, start = num.pattern(new), num.pattern(old)
    in_patterns = (num.magnitude(target) - jnp.maximum(start, 0)).astype(num.float)
    change = jnp.where(ratio, in_patterns, num.value(target) - num.value(start))
    change = jnp.where(target == start, 0, change)
    return change, ~num.empty(start, ratio) & ~num.empty(target, ratio) & jnp.isfinite(change)


def _find_header(
    num: _Numbers, new: jax.Array, old: jax.Array, bits: int, squares: jax.Array | None
) -> jax.Array:
    ratio = jnp.min(new.astype(num.float), axis=(1, 2), keepdims=True) >= 0
    limit = 0
    if squares is not None:
        limit = _find_limit(num, num.pattern(new), num.pattern(squares))
        ratio = jnp.zeros_like(ratio)
    change, regular = _compare(num, new, old, ratio)

    # With each element's place in its lowest bits, a plain maximum finds the anchor.
    places = lax.broadcasted_iota(num.int, new.shape, 1) * new.shape[2]
    places += lax.broadcasted_iota(num.int, new.shape, 2)
    size = jnp.minimum(num.magnitude(num.pattern(change)), num.constant(np.inf) - 1)
    largest = _max(num.value(size & -MAX_WIDTH | places))
    place = num.pattern(largest) & MAX_WIDTH - 1
    anchor = jnp.take_along_axis(new.reshape(len(new), 1, -1), place, axis=2, mode="clip")

    rest = jnp.where(regular & (places != place), jnp.abs(change), 0)
    scale, dense = _find_scale(rest, largest, bits)
    # Sums with so small a step could be denormal, which back ends treat differently.
    least = jnp.where(ratio, 1.0, np.finfo(num.float).tiny * 8 * num.octave).astype(num.float)
    scale = num.pattern(jnp.where(scale > 0, jnp.maximum(scale, least), 0)) >> num.drop
    fields = scale << 17 | limit << 2 | ratio.astype(num.int) << 1 | dense.astype(num.int)
    return jnp.concatenate([num.pattern(anchor), fields], axis=1)


def _find_scale(rest: jax.Array, largest: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Each block's scale, and whether it is dense, from the sizes of all changes but the anchor."""
    others = max(rest[0].size - 1, 1)
    if bits == 1:  # Without dense levels one bit moves only the anchor, so they are the rule.
        total = _sum(rest)
        dense = largest < 4 * total / others**0.5
        return jnp.where(dense, jnp.minimum(total / others, _max(rest)), 0), dense
    count, second = _sum(jnp.sign(rest)), _max(rest)
    rms = jnp.sqrt(_sum(rest * rest) / jnp.maximum(count, 1))
    rms = jnp.where((rms > 0) & jnp.isfinite(rms), rms, second / 2)  # The squares left the range.
    dense = (count == others) & (largest < 5 * rms)
    reach = jnp.where(dense, _DENSE_REACH[bits], _SPARSE_REACH[bits]) * rms
    reach = jnp.minimum(reach, jnp.where(dense, largest, second))
    return reach / jnp.where(dense, 2**bits - 1, 2**bits - 2).astype(rest.dtype), dense


def _find_codes(
    num: _Numbers, new: jax.Array, old: jax.Array, bits: int, header: _Header
) -> jax.Array:
    anchor, scale, _, ratio, dense = header
    top = 2**bits - 1
    target = num.pattern(new)
    change, regular = _compare(num, new, old, ratio)
    offset = jnp.where(dense, top, top - 1).astype(num.float)
    steps = jnp.where(regular, change, 0) * jnp.where(scale > 0, 0.5 / scale, 0)
    codes = jnp.floor(jnp.clip(steps + (offset + 1) / 2, 0, offset))

    gap = jnp.abs(_compare(num, new, num.value(anchor), ratio)[0])
    nearer = (target == anchor) | (gap < jnp.abs(change - (2 * codes - offset) * scale))
    codes = jnp.where(~dense & nearer & (change != 0), top, codes)

    rungs = jnp.floor(gap * (1 / (_EMPTY_OCTAVES[bits] * num.octave or np.inf)))
    rungs = jnp.where(ratio & (target < anchor), rungs, 0)
    fills = (target == anchor) | (~num.empty(target, ratio) & ~num.empty(anchor, ratio))
    filled = jnp.where(fills & (change != 0), jnp.maximum(top - rungs, 1), 0)
    codes = jnp.where(num.empty(num.pattern(old), ratio), filled, codes)
    # Adding 2^23 leaves a small integer in the low bits, faster than a saturating conversion.
    return num.pattern(codes + num.octave).astype(jnp.uint8)


def _find_limit(num: _Numbers, moment: jax.Array, squares: jax.Array) -> jax.Array:
    """The largest `|moment| / sqrt(squares)` of each block, as a header field; 0 is no limit.

    Halving a bit pattern is a square root, to within 6%.
    """
    margin = num.magnitude(moment) - (num.magnitude(squares) >> 1)
    field = jnp.maximum((margin >> num.drop) + 1, 1).astype(num.float)
    field = _max(field).astype(num.int)
    # Adam's ratio is of order one. A huge one means that these leaves are something else.
    return jnp.where(field << num.drop < num.constant(2.0**20) - num.constant(1) // 2, field, 0)


def _apply_limit(
    num: _Numbers, moment: jax.Array, squares: jax.Array, field: jax.Array
) -> jax.Array:
    """Clip the first moment, so that rounding errors never enlarge Adam's step."""
    squares, size = num.magnitude(squares), num.magnitude(moment)
    limit = jnp.where(squares < num.octave, 0, (squares >> 1) + (field << num.drop))
    return jnp.where((field > 0) & (size > limit), moment - size + limit, moment)


def _max(x: jax.Array) -> jax.Array:
    return jnp.max(x, axis=(1, 2), keepdims=True)


def _sum(x: jax.Array) -> jax.Array:
    return jnp.sum(x, axis=(1, 2), keepdims=True)
