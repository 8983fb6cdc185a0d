"""Faults that change values in place. They leave all but floating-point arrays alone."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.faults.base import (
    Fault,
    PyTree,
    check_like,
    check_range,
    check_whole,
    difference,
    floats,
    norm_of,
    widen,
    with_floats,
)


def random(norm: ArrayLike) -> Fault:
    """Add normal noise, scaled so that its Euclidean norm over the whole state is `norm`.

    Args:
        norm: The size of the noise.

    >>> round(float(jnp.linalg.norm(random(3.0)(jax.random.key(0), jnp.zeros(10)))), 4)
    3.0
    """
    check_range("norm", norm, 0)

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        return with_floats(state, _add_noise(key, floats(state), norm))

    return fault


def adversarial(norm: ArrayLike, optimum: PyTree) -> Fault:
    """Move the state straight away from the optimum, which is the worst fault of its size.

    Args:
        norm: The Euclidean distance to move.
        optimum: A tree like the state. A state that equals it moves in an arbitrary direction.
    """
    check_range("norm", norm, 0)

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        check_like("optimum", optimum, state)
        away = difference(state, optimum)
        at_optimum = norm_of(away) == 0
        away = [jnp.where(at_optimum, 1, x) for x in away]
        return _move(state, away, norm_of(away), norm)

    return fault


def reduce_precision(mantissa_bits: int) -> Fault:
    """Round every floating-point value to the nearest one with a shorter mantissa.

    Each normal value changes by at most `2^-(mantissa_bits + 1)` of itself.

    Args:
        mantissa_bits: The stored bits to keep. bfloat16 has 7.
    """
    whole_number("mantissa_bits", mantissa_bits, 0)

    def rounded(x: jax.Array) -> jax.Array:
        if mantissa_bits >= jnp.finfo(x.dtype).nmant:
            return x
        x = widen(x)
        return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, mantissa_bits)

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        return with_floats(state, [rounded(jnp.asarray(x)) for x in floats(state)])

    return fault


def flip_bits(count: ArrayLike = 1, *, bits: Sequence[int] | None = None) -> Fault:
    """Flip one bit in each of `count` values, drawn uniformly and with replacement.

    Args:
        count: How many flips. Each takes a pass over the state.
        bits: The positions to draw from, 0 being the lowest of the mantissa. By default, all.
            The exponent of a float32 is `range(23, 31)`.
    """
    check_whole("count", count, 0)

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        leaves = [jnp.asarray(x) for x in floats(state)]
        width = min(jnp.finfo(x.dtype).bits for x in leaves)
        if bits is not None and not (len(bits) and all(0 <= bit < width for bit in bits)):
            raise InputError(
                f"`bits` is {bits!r}, but the state's narrowest float has bits 0 to {width - 1}. "
                "Choose among those, or confine the fault with `faults.on`."
            )
        sizes = np.array([x.size for x in leaves], float)

        def flip(i: jax.Array, leaves: list[jax.Array]) -> list[jax.Array]:
            which, where = jax.random.split(jax.random.fold_in(key, i))
            chosen = jax.random.categorical(which, jnp.log(sizes))
            return [_flip(where, x, chosen == j, bits) for j, x in enumerate(leaves)]

        return with_floats(state, lax.fori_loop(0, count, flip, leaves))

    return fault


def _flip(key: jax.Array, x: jax.Array, active: jax.Array, bits: Sequence[int] | None) -> jax.Array:
    width = jnp.finfo(x.dtype).bits
    words = lax.bitcast_convert_type(x, jnp.dtype(f"uint{width}"))
    *keys, last = jax.random.split(key, x.ndim + 1)
    # A mask, where an indexed update would gather a sharded leaf or be refused.
    hit = jnp.zeros_like(x, bool) | active
    for axis, (each, size) in enumerate(zip(keys, x.shape, strict=True)):
        along = jnp.arange(size) == jax.random.randint(each, (), 0, size)
        hit &= lax.broadcast_in_dim(along, x.shape, [axis])
    masks = np.array(
        [1 << int(bit) for bit in (range(width) if bits is None else bits)], words.dtype
    )
    flipped = words ^ jax.random.choice(last, masks)
    return lax.bitcast_convert_type(jnp.where(hit, flipped, words), x.dtype)


@jax.jit
def _add_noise(key: jax.Array, leaves: list[jax.Array], norm: ArrayLike) -> list[jax.Array]:
    keys = list(jax.random.split(key, len(leaves)))
    noise = [_normal(each, x) for each, x in zip(keys, leaves, strict=True)]
    # The noise of a narrow leaf is larger than the leaf. It is drawn again once its length is
    # known, and the barrier stops the compiler from keeping the first draw instead.
    keys, length = lax.optimization_barrier((keys, norm_of(noise)))
    for i, x in enumerate(leaves):
        if x.dtype != noise[i].dtype:
            noise[i] = _normal(keys[i], x)
    return _move([widen(x) for x in leaves], noise, length, norm)


def _normal(key: jax.Array, x: jax.Array) -> jax.Array:
    # On an explicit mesh each device then draws only its own shard.
    sharding = jax.typeof(x).sharding
    sharding = sharding if any(sharding.spec) else None
    return jax.random.normal(key, x.shape, widen(x).dtype, out_sharding=sharding)


def _move(state: PyTree, direction: list[jax.Array], length: jax.Array, norm: ArrayLike) -> PyTree:
    """Move `state` by `norm` along `direction`, whose own norm is `length`."""
    scale = jnp.asarray(norm).astype(float) / length
    pairs = zip(floats(state), direction, strict=True)
    return with_floats(state, [widen(x) + scale.astype(d.dtype) * d for x, d in pairs])
