"""The programs of `delta`, each for one leaf: code its change, and add that to a saved leaf."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from perturbax.checkpoint import quantise
from perturbax.checkpoint._fusion import find_set, per_value
from perturbax.checkpoint._shards import Arrays, on_blocks, rewriting, specs
from perturbax.layout.blocks import Blocks
from perturbax.layout.leaves import Leaf

# Shapes are static, so there is room for only this share of a shard's tiles to be exact.
_EXACT_SHARE, _LEAST_EXACT = 32, 16


class Change(NamedTuple):
    """What a patch does to the tiles of one leaf."""

    coded: quantise.Coded | None  # None for a type that cannot be quantised.
    ids: Any  # The tiles that are then replaced, followed by numbers that are out of range,
    rows: Any  # and their values.


@functools.lru_cache(maxsize=1024)
def coder(blocks: Blocks, bits: int, donate: bool) -> Callable[..., Any]:
    """`([leaf], reference, chosen, first) -> (reference, change)`; `chosen` is None for all."""
    (member,) = blocks.members

    def body(arrays: Arrays, old: jax.Array, chosen: jax.Array | None, first: jax.Array) -> Any:
        (new,) = arrays
        if chosen is not None:
            own = lax.dynamic_slice_in_dim(chosen, first, blocks.count)
            new = jnp.where(per_value(own, new), new, old)
        new, old = quantise.fold(new), quantise.fold(old)
        if quantise.can_quantise(member.dtype):
            coded, missed = quantise.encode(new, old, bits)
            room = min(max(len(new) // _EXACT_SHARE, _LEAST_EXACT), len(new))
        else:
            coded, missed, room = None, jnp.ones(len(new), bool), len(new)
        ids = find_set(jnp.cumsum(missed, dtype=jnp.int32), 0, room)
        change = Change(coded, ids, new.at[ids].get(mode="fill", fill_value=0))
        return quantise.unfold(_add(change, old), member.width), change

    each, outer = specs(blocks.cells)
    run = on_blocks(blocks, body, [each, outer, jax.P()], each)
    return jax.jit(run, donate_argnums=1 if donate else ())


@functools.lru_cache(maxsize=1024)
def adder(blocks: Blocks, leaves: tuple[Leaf, ...], traced: bool) -> Callable[..., Any]:
    """`([leaf], change) -> ([leaf], None)`"""

    def body(arrays: Arrays, change: Change) -> Any:
        old = quantise.fold(arrays[0])
        if traced:  # The caller may donate the leaf.
            old = lax.platform_dependent(change, old, cpu=_settle, default=lambda _, x: x)
        return [quantise.unfold(_add(change, old), blocks.width)], None

    return rewriting(blocks, body, [specs(blocks.cells)[0]], leaves, traced)


def _settle(change: Change, old: jax.Array) -> jax.Array:
    """`old` with a row written early, which changes nothing once `_add` has written it again.

    On CPU, XLA would fuse the leaf's reshape into the decoding, which could then not work in place
    and would take three times as long. It fuses nothing across a scatter.
    """
    return old.at[change.ids[:1]].set(change.rows[:1], mode="drop")


def _add(change: Change, old: jax.Array) -> jax.Array:
    new = old if change.coded is None else quantise.decode(change.coded, old)
    return new.at[change.ids].set(change.rows, mode="drop", indices_are_sorted=True)
