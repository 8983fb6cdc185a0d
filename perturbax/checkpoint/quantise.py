"""Code the change of each tile, so that no value comes back far larger than it is.

An optimizer divides one leaf by another, and nothing tells us which. So every value keeps a bound
of its own, whatever leaf it is in:

- In a tile with a negative value, each comes back with its sign, at most 4/3 of its size, or as 0.
- In any other tile, each comes back within a factor of 5/4, and 0 stays 0.

A value gets one byte, and most bytes are near `KEEP`, so that they compress to about `bits` bits.
A byte is a number of steps from the old value, or names a value outright: zero, or the tile's
highest or lowest. In a *ratio* tile, which is non-negative, steps are added to bit patterns, that
is, nearly to logarithms, and further bytes name the rungs of a ladder that hangs from the highest
value. In other tiles they are added to values, and a step that ends near zero ends on it.

Encoding may round differently on each back end. Decoding may not, because the writer's reference
and every later replay must stay equal: it uses integer arithmetic, and float products that are
exact, so that a fused multiply-add gives the same bits as a multiply and an add.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.checkpoint._fusion import per_value, specialised
from perturbax.checkpoint._numbers import Numbers

_MAX_WIDTH = 256  # The most values that share a step.

# A byte is its level plus `KEEP`, so that the levels from -8 to 7 differ in the low four bits only.
KEEP = 8
_ZERO, _LOW, _HIGH = -127, -126, 126
_MOST_STEPS, _MOST_RATIO_STEPS = 125, 62
_NUM_RUNGS = 2 * (_MOST_STEPS - _MOST_RATIO_STEPS)  # Half an octave apart.
_MOST_GROWTH = 4 / 3

# The step is this many mean changes, which gives a normal variable an entropy of `bits`,
_MEANS_PER_STEP = {1: 2.0, 2: 1.36, 4: 0.33, 8: 0.0}
# unless the largest change would then take more steps than this.
_REACH = {1: 3.0, 2: 7.0, 4: 28.0, 8: 115.0}
# With one bit, a change of less than three quarters of a step is not worth one.
_DEAD_ZONE = {1: 0.25, 2: 0.0, 4: 0.0, 8: 0.0}


class Coded(NamedTuple):
    """The change of `[num_tiles, width]` values. All but `codes` have one item for each tile."""

    codes: Any  # uint8[num_tiles, width]
    step: Any  # uint16: the top bits of a float, with the sign set in a ratio tile.
    low: Any  # Bit patterns, of the float type that the tile is worked on in.
    high: Any

    def take(self, tiles: Any) -> "Coded":
        """The change of some tiles: views, if they are given as a slice."""
        return Coded(self.codes[tiles], self.step[tiles], self.low[tiles], self.high[tiles])


def can_quantise(dtype: Any) -> bool:
    """Whether `dtype` is a signed float type of at least a byte."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return False
    return jnp.finfo(dtype).bits >= 8 and float(jnp.finfo(dtype).min) < 0


def fold(blocks: Any) -> Any:
    """`[num_blocks, width]` with each block cut into equal *tiles* of at most `_MAX_WIDTH`."""
    count, width = blocks.shape
    num_tiles, tile = tiles_of(width)
    if padding := num_tiles * tile - width:
        pad = np.pad if isinstance(blocks, np.ndarray) else jnp.pad
        blocks = pad(blocks, ((0, 0), (0, padding)))
    return blocks.reshape(count * num_tiles, tile)


def unfold(tiles: Any, width: int) -> Any:
    """Undo `fold`."""
    return tiles.reshape(len(tiles) // tiles_of(width)[0], -1)[:, :width]


@functools.lru_cache(maxsize=1024)
def tiles_of(width: int) -> tuple[int, int]:
    """Into how many tiles a block is folded, and their width."""
    count = -(-width // _MAX_WIDTH)
    exact = (n for n in range(count, 2 * count) if width % n == 0)  # It spares a padded copy.
    count = next(exact, count)
    return count, -(-width // count)


def what_is_read(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tile, whether decoding changes it, may read its `low`, and may read its `high`."""
    width = codes.shape[1]
    words = (codes ^ np.uint8(KEEP)).view(f"u{min(width & -width, 8)}")
    bits = np.bitwise_or.reduce(words, axis=1)
    low, high = np.zeros((2, len(codes)), bool)
    # Only a tile with a level outside -8 to 7 can have a byte that names a value.
    some = (bits & np.uint64(0xF0F0F0F0F0F0F0F0).astype(bits.dtype)).nonzero()[0]
    if len(some):
        rest = codes[some]
        is_far = rest - np.uint8(KEEP + _MOST_RATIO_STEPS + 1) < 255 - 2 * _MOST_RATIO_STEPS
        low[some] = (rest == (_LOW + KEEP) % 256).any(axis=1)
        high[some] = (is_far & (rest != (_ZERO + KEEP) % 256)).any(axis=1)
    return bits != 0, low, high


def encode(new: jax.Array, old: jax.Array, bits: int) -> tuple[Coded, jax.Array]:
    """The change from `old` to `new`, and which tiles had better be saved exactly.

    In those, a value that the header does not name is not finite, or was not.
    """
    num = Numbers.of(new.dtype)
    order = num.ordered(num.pattern(new))
    low, high = map(num.ordered, _reduce_tiles((lax.min, order), (lax.max, order)))
    is_positive = num.value(low) >= 0
    ratio = is_positive & num.finite(high)
    ends = low, high
    step, missed = specialised(ratio, lambda x: _find_step(num, new, old, *ends, x, bits))
    codes = specialised(ratio, lambda x: _find_codes(num, new, old, *ends, x, step, bits))
    # Such a tile gets no ladder, so its bound would be the weaker one.
    missed |= is_positive & ~ratio & (step > 0)
    field = (num.pattern(step) >> num.drop | ratio.astype(num.int) << 15).astype(jnp.uint16)
    return Coded(codes, field, low, high), missed


def decode(coded: Coded, old: jax.Array) -> jax.Array:
    """`old` with the change added."""
    num = Numbers.of(old.dtype)
    field, start = coded.step.astype(num.int), num.pattern(old)
    step, ratio = num.value((field & 0x7FFF) << num.drop), field > 0x7FFF
    header = step, jnp.where(ratio, step, 0).astype(num.int), ratio, coded.low, coded.high
    step, stride, ratio, low, high = (per_value(x, old) for x in header)
    levels = lax.bitcast_convert_type(coded.codes - np.uint8(KEEP), jnp.int8).astype(num.int)
    most, size = float(jnp.finfo(old.dtype).max), jnp.abs(levels)

    added = jnp.clip(num.value(start) + levels.astype(num.float) * step, -most, most)
    added = jnp.where(jnp.abs(added) <= step / 2, 0, num.pattern(added))
    rung = 2 * (size - _MOST_RATIO_STEPS) + (levels >> 31)
    scaled = jnp.where(rung > 0, high - rung * (num.octave // 2), start + levels * stride)
    result = jnp.where(ratio, jnp.clip(scaled, num.octave, num.constant(most)), added)
    named = jnp.where(levels == _HIGH, high, jnp.where(levels == _LOW, low, 0))
    result = jnp.where(size > _MOST_STEPS, named, result)
    return jnp.where(levels == 0, old, num.value(result).astype(old.dtype))


def _reduce_tiles(*reductions: tuple[Callable[..., jax.Array], jax.Array]) -> Sequence[jax.Array]:
    """Each array reduced along its tiles: by `lax.add`, or if of integers by `lax.min` or `max`.

    On CPU this is one vectorised loop, which also computes the arrays. Separate reductions would
    each be a pass over memory.
    """
    operations, arrays = zip(*reductions, strict=True)

    def start(operation: Callable[..., jax.Array], dtype: np.dtype) -> np.generic:
        if operation is lax.add:
            return dtype.type(0)
        return dtype.type(np.iinfo(dtype).max if operation is lax.min else np.iinfo(dtype).min)

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(operation(x, y) for operation, x, y in zip(operations, a, b, strict=True))

    return lax.reduce(arrays, tuple(start(op, x.dtype) for op, x in reductions), combine, (1,))


def _change(num: Numbers, target: jax.Array, start: jax.Array, ratio: jax.Array) -> jax.Array:
    in_patterns = (target - start).astype(num.float)
    return jnp.where(ratio, in_patterns, num.value(target) - num.value(start))


def _find_step(
    num: Numbers,
    new: jax.Array,
    old: jax.Array,
    low: jax.Array,
    high: jax.Array,
    ratio: jax.Array,
    bits: int,
) -> tuple[jax.Array, jax.Array]:
    """Each tile's step, and whether it has a value that no code can reach.

    Only what must be reached by steps counts, so no outlier, zero or infinity sets the step.
    """
    target, start, tiny = num.pattern(new), num.pattern(old), np.finfo(num.float).tiny
    largest = num.value(jnp.maximum(num.magnitude(low), num.magnitude(high)))
    most = jnp.fmin(max(2**bits, 4) * largest, np.finfo(num.float).max / _MAX_WIDTH / 4)
    low, high, most, by_ratio = (per_value(x, new) for x in (low, high, most, ratio))
    size = jnp.abs(_change(num, target, start, by_ratio))
    # What has moved further can use the ladder, or is far nearer to zero than to its old value.
    clipped = jnp.minimum(size, max(bits / 2, 1) * num.octave)
    size = jnp.where(by_ratio, clipped, jnp.where(size <= most, size, 0))
    size = jnp.where(by_ratio & (start < num.octave), 0, size)
    # A NaN is its tile's lowest or highest, and then no value is between them.
    is_between = (num.value(low) <= num.value(target)) & (num.value(target) <= num.value(high))
    size = jnp.where(num.finite(start) & num.finite(target) & is_between, size, -tiny)
    needs_none = (target == start) | (target == low) | (target == high) | num.is_zero(target)
    size = jnp.where(needs_none, 0, size)
    order = num.pattern(size)
    total, bottom, top = _reduce_tiles((lax.add, size), (lax.min, order), (lax.max, order))
    mean, top = total / new.shape[1], num.value(top)

    reach = jnp.where(ratio, min(_REACH[bits], 0.9 * _MOST_RATIO_STEPS), _REACH[bits])
    step = jnp.maximum(_MEANS_PER_STEP[bits] * mean, top / reach.astype(num.float))
    step = jnp.minimum(step, 1.2 * top)  # Or else equal changes would never be sent.
    # Sums with a smaller step could be denormal, which back ends treat differently.
    least = jnp.where(ratio, 1.0, tiny * 8 * num.octave).astype(num.float)
    step = jnp.where(top > 0, jnp.maximum(step, least), 0)
    step = num.pattern(jnp.where(ratio, jnp.minimum(step, num.octave / 2), step))
    # Four bits of fraction keep a multiple of the step exact.
    return num.value(step + num.octave // 32 & -(num.octave // 16)), bottom < 0


def _find_codes(
    num: Numbers,
    new: jax.Array,
    old: jax.Array,
    low: jax.Array,
    high: jax.Array,
    ratio: jax.Array,
    step: jax.Array,
    bits: int,
) -> jax.Array:
    target, start = num.pattern(new), num.pattern(old)
    header = low, high, ratio, step, 1 / jnp.where(ratio, jnp.floor(step), step)
    low, high, ratio, step, inverse = (per_value(x, new) for x in header)
    steps = _change(num, target, start, ratio) * inverse
    if _DEAD_ZONE[bits]:
        steps = jnp.where(ratio, steps, steps - _DEAD_ZONE[bits] * jnp.sign(steps))
    nearest = num.round(steps)
    reach = jnp.where(ratio, _MOST_RATIO_STEPS, _MOST_STEPS - 1).astype(num.float)
    in_reach, is_zero = jnp.abs(nearest) <= reach, num.is_zero(target)
    in_reach &= ~ratio | ((start >= num.octave) & ~is_zero)

    reached, bound = num.value(start) + nearest * step, _MOST_GROWTH * jnp.abs(num.value(target))
    too_large = jnp.abs(reached) > jnp.maximum(bound, step / 2)
    signed = num.whole(nearest) - jnp.where(too_large, num.sign(num.pattern(reached)), 0)
    # What takes no step keeps its bits, so it does not end on zero by itself.
    is_stale = (jnp.abs(num.value(start)) > bound) | (((start ^ target) < 0) & ~num.is_zero(start))
    signed = jnp.where((signed == 0) & is_stale, _ZERO, signed)

    rung = jnp.clip(high - target + num.octave // 4 >> num.mantissa - 1, 0, _NUM_RUNGS)
    ladder = (rung + 1 >> 1) + _MOST_RATIO_STEPS
    ladder = jnp.where(rung == 0, _HIGH, jnp.where(rung & 1 == 0, ladder, -ladder))
    far = jnp.where(target == low, _LOW, jnp.where(ratio, ladder, _ZERO))
    far = jnp.where(is_zero, _ZERO, jnp.where(target == high, _HIGH, far))
    levels = jnp.where(in_reach, jnp.where(ratio, num.whole(nearest), signed), far)
    return (jnp.where(target == start, 0, levels) + KEEP).astype(jnp.uint8)
