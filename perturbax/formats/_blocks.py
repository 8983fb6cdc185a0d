"""How a chain's patches cut the state into blocks, and how one patch codes them."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import jax.numpy as jnp
from msgspec import Meta, Struct

from perturbax.checkpoint.block_map import Group
from perturbax.formats._fields import Axes, Count, Positive, Sizes, TypeName, require
from perturbax.formats._schema import Holders, Schema, StoredLeaf
from perturbax.layout.blocks import Blocks, Cells, Member


class Coding(Struct, frozen=True):
    """How a patch's rows are coded. Each patch says so itself, so those of a chain may differ."""

    bits: Literal[1, 2, 4, 8] | None  # None: the blocks' own bytes.
    everything: bool  # Whether the policy takes every block. In format 1, it then has no mask.
    lossless: bool = False  # Whether it has every block that changed, exactly.

    def __post_init__(self) -> None:
        require(bool(self.bits) or not self.everything, "its coding is of no policy")


class StoredGroup(Struct, frozen=True, omit_defaults=True):
    """A leader and its followers, as `layout.blocks.Blocks` describes them."""

    leaves: Annotated[tuple[Count, ...], Meta(min_length=1)]
    count: Positive
    members: tuple[tuple[Sizes, TypeName, tuple[Axes, ...], Positive], ...]
    squares: tuple[Count | None, ...] = ()  # In format 1: for Adam's first moment, its second.

    @classmethod
    def of(cls, group: Group) -> Self:
        blocks = group.blocks
        members = tuple((m.shape, m.dtype.name, m.spec, m.width) for m in blocks.members)
        return cls(group.leaves, blocks.count, members)

    def blocks(self, cells: Cells) -> Blocks:
        members = tuple(Member(shape, jnp.dtype(t), spec, n) for shape, t, spec, n in self.members)
        return Blocks(cells, members, self.count)

    def check(self, sizes: dict[str, int], leaves: Sequence[StoredLeaf]) -> None:
        used = [sorted(axis for axes in spec for axis in axes) for _, _, spec, _ in self.members]
        require(sorted(sizes) in used, "its blocks fit no cells")
        squares = self.squares or (None,) * len(self.leaves)
        for i, (shape, dtype, spec, width), j in zip(
            self.leaves, self.members, squares, strict=True
        ):
            sides = zip(shape, spec, strict=True)
            whole = tuple(n * math.prod(sizes[axis] for axis in axes) for n, axes in sides)
            require(
                dtype == leaves[i].data_dtype
                and all(n <= m <= 2 * n for n, m in zip(leaves[i].data_shape, whole, strict=True))
                and width <= math.prod(shape)
                and self.count == -(-math.prod(shape) // width)
                and (j is None or (self.members[j][0] == shape and self.squares[j] is None)),
                "its blocks do not fit their leaf",
            )


class StoredPool(Struct, frozen=True):
    """The groups that share cells. A cell is written by the first of its holders."""

    outer: Axes
    inner: Axes
    sizes: Sizes
    holders: Holders
    groups: Annotated[tuple[StoredGroup, ...], Meta(min_length=1)]

    @property
    def cells(self) -> Cells:
        return Cells(None, self.outer, self.inner, self.sizes)


class StoredBlockMap(Struct, frozen=True):
    """A `BlockMap` without its devices: enough to replay its patches anywhere."""

    pools: tuple[StoredPool, ...]
    whole: tuple[
        Count, ...
    ]  # Leaves that every patch has exactly, from each shard's first replica.

    def check(self, schema: Schema) -> None:
        listed = [i for pool in self.pools for group in pool.groups for i in group.leaves]
        once = sorted([*listed, *self.whole]) == list(range(len(schema.leaves)))
        require(once, "its blocks do not list each leaf once")
        for pool in self.pools:
            sizes = dict(zip(pool.outer + pool.inner, pool.sizes, strict=True))
            require(len(sizes) == len(pool.sizes), "its cells repeat an axis")
            require(
                pool.holders.num_shards == pool.cells.count
                and pool.holders.table.is_below(schema.num_ranks),
                "a cell has no rank",
            )
            for group in pool.groups:
                group.check(sizes, schema.leaves)
