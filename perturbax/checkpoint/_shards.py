"""Running a function of blocks on every shard of a group.

An array with one part for each cell has the parts one after another on axis 0.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from perturbax.layout.blocks import Blocks, Cells
from perturbax.layout.leaves import Leaf, key_data, like_keys, weaken

Arrays = Sequence[jax.Array]


def specs(cells: Cells) -> tuple[jax.P, jax.P]:
    """The specs of an array with a part for each cell, and of one with a part for each outer."""
    return jax.P(cells.axes or None), jax.P(cells.outer or None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def zeros(cells: Cells, length: int, dtype: Any, outer: bool) -> jax.Array:
    """`length` zeros for each cell, or for each outer."""
    return cells.map(lambda: jnp.zeros(length, dtype), (), specs(cells)[outer])()


def on_blocks(
    blocks: Blocks, body: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any
) -> Callable[..., Any]:
    """`body(blocks, *rest)` in every cell, as a function of the group's first few leaves."""

    def on_shards(shards: Arrays, *rest: Any) -> Any:
        pairs = zip(blocks.members, shards, strict=False)
        return body([member.cut(x, blocks.count) for member, x in pairs], *rest)

    def run(leaves: Arrays, *rest: Any) -> Any:
        placed = blocks.place([key_data(x) for x in leaves])
        own = tuple(member.partition for member in blocks.members[: len(placed)])
        return blocks.cells.map(on_shards, (own, *in_specs), out_specs)(placed, *rest)

    return run


def rewriting(
    blocks: Blocks,
    body: Callable[..., Any],
    in_specs: Sequence[Any],
    leaves: tuple[Leaf, ...],
    traced: bool,
) -> Callable[..., Any]:
    """A program `(leaves, *rest) -> (leaves, more)` from `body(blocks, *rest) -> (blocks, more)`.

    The results are like `leaves`, and `more` has a part for each cell.
    """

    def join(arrays: Arrays, *rest: Any) -> Any:
        arrays, more = body(arrays, *rest)
        joined = (member.join(x) for member, x in zip(blocks.members, arrays, strict=True))
        return [weaken(x) if leaf.weak else x for leaf, x in zip(leaves, joined, strict=True)], more

    out_specs = [member.partition for member in blocks.members], specs(blocks.cells)[0]
    run = on_blocks(blocks, join, in_specs, out_specs)
    shardings = [
        None if leaf.mesh is None else NamedSharding(leaf.mesh, leaf.sharding.spec)  # type: ignore
        for leaf in leaves
    ]
    # `out_shardings` fails under `vmap` on explicit axes, where types carry the sharding anyway.
    by_type = traced and blocks.cells.mesh is not None and not blocks.cells.mesh.auto_axes

    def restore(*args: Any) -> Any:
        arrays, more = run(*args)
        arrays = [like_keys(x, leaf.dtype) for leaf, x in zip(leaves, arrays, strict=True)]
        if by_type:
            pairs = zip(arrays, shardings, strict=True)
            arrays = [x if s is None else jax.sharding.reshard(x, s) for x, s in pairs]
        return arrays, more

    return jax.jit(restore) if by_type else jax.jit(restore, out_shardings=(shardings, None))


def without_paths(leaves: Sequence[Leaf]) -> tuple[Leaf, ...]:
    """So that like groups share a program."""
    return tuple(dataclasses.replace(leaf, path="") for leaf in leaves)
