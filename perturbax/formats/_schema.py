"""A state without its values or devices: its leaves, their shards, and the ranks that hold them."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from msgspec import Struct

from perturbax.formats._fields import Count, NumRanks, Positive, Shape, Sizes, TypeName, require
from perturbax.formats._paths import HiddenKeys, find_hidden_keys
from perturbax.formats._table import Table
from perturbax.layout.boxes import Box, box_shape
from perturbax.layout.leaves import Leaf
from perturbax.layout.shards import grid_of

_MOST_COUNTED = 4096  # Values in a leaf that counts as a counter.


class Holders(Struct, frozen=True, array_like=True, dict=True):
    """The ranks that hold each shard: a row of `table` for each, with an entry for each replica."""

    num_shards: Positive
    table: Table

    def __post_init__(self) -> None:
        require(self.table.size % self.num_shards == 0, "its shards and their ranks differ")

    @classmethod
    def of(cls, ranks: np.ndarray) -> Self:
        return cls(len(ranks), Table.of(ranks))

    @property
    def rows(self) -> np.ndarray:
        return self.table.values.reshape(self.num_shards, -1)

    def ranks(self, shard: int) -> np.ndarray:
        """The different ranks that hold `shard`, that of its first replica first."""
        row = self.rows[shard]
        if len(row) > 1 and shard not in self._ranks:
            self._ranks[shard] = row[np.sort(np.unique(row, return_index=True)[1])]
        return self._ranks[shard] if len(row) > 1 else row

    def held_by(self, rank: int) -> list[int]:
        """The shards of which `rank` has a replica."""
        if rank not in self._held:
            self._held[rank] = np.flatnonzero((self.rows == rank).any(axis=1)).tolist()
        return self._held[rank]

    def led_by(self, rank: int) -> list[int]:
        """The shards of which `rank` has the first replica."""
        return [shard for shard in self.held_by(rank) if self.rows[shard, 0] == rank]

    @functools.cached_property
    def _ranks(self) -> dict[int, np.ndarray]:
        return {}

    @functools.cached_property
    def _held(self) -> dict[int, list[int]]:
        return {}


class StoredLeaf(Struct, frozen=True, array_like=True):
    """One leaf. Typed keys are stored as their data, which has another shape and type."""

    path: str
    shape: Shape
    dtype: str
    kind: Literal["jax", "numpy", "python"]
    weak: bool
    data_shape: Shape
    data_dtype: TypeName
    grid: Sizes  # Shards along each dimension of the data.
    holders: Count = 0  # An index into `Schema.holders`.
    # What the shards cover, if that is more than `data_shape`: slices are padded to be equal.
    padded_shape: Shape = ()

    def __post_init__(self) -> None:
        shapes = self.shape, self.data_shape, self.padded_shape or self.data_shape
        _check_leaf(*shapes, self.dtype, self.data_dtype, self.grid)

    @classmethod
    def of(cls, leaf: Leaf, grid: tuple[int, ...] = (), holders: int = 0) -> Self:
        data_shape, dtype, data_dtype = _describe_data(leaf.shape, leaf.dtype)
        grid += (1,) * (len(data_shape) - len(grid))
        kind = "numpy" if leaf.is_per_host else leaf.kind  # A number on each rank is an array.
        fields = leaf.path, leaf.shape, dtype, kind, leaf.weak
        return cls(*fields, data_shape, data_dtype, grid, holders)

    @property
    def numbers(self) -> np.dtype:
        return _dtype(self.data_dtype)

    @property
    def num_shards(self) -> int:
        """An empty leaf has none."""
        return 0 if 0 in self.data_shape else math.prod(self.grid)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return _shard_shape(self.padded_shape or self.data_shape, self.grid)

    @property
    def nbytes(self) -> int:
        return math.prod(self.data_shape) * self.numbers.itemsize

    @property
    def shard_nbytes(self) -> int:
        return math.prod(self.shard_shape) * self.numbers.itemsize

    @property
    def is_counter(self) -> bool:
        """Steps, schedules and keys: even a partial recovery must get them from the same step."""
        is_discrete = not self.shape or not jnp.issubdtype(self.numbers, jnp.inexact)
        return is_discrete and math.prod(self.data_shape) <= _MOST_COUNTED

    def box(self, shard: int) -> Box:
        """Where a shard lies. Shards are numbered in row-major order."""
        return _box(self.padded_shape or self.data_shape, self.grid, shard)

    def touching(self, boxes: Iterable[Box]) -> list[int]:
        """The shards that meet any of `boxes`."""
        shape = self.padded_shape or self.data_shape
        return sorted({n for box in boxes for n in _touching(shape, self.grid, box)})

    def view(self, data: np.ndarray) -> np.ndarray:
        """The bytes of a shard as its values."""
        return data.view(self.numbers).reshape(self.shard_shape)


class Schema(Struct, frozen=True, dict=True):
    """A state's leaves. Those that are split alike share their `Holders`."""

    num_ranks: NumRanks
    holders: tuple[Holders, ...]
    leaves: tuple[StoredLeaf, ...]
    hidden: HiddenKeys | None = None  # None if its writer did not look for any.

    def __post_init__(self) -> None:
        require(all(x.table.is_below(self.num_ranks) for x in self.holders), "a rank is unknown")
        for leaf in self.leaves:
            fits = self.holders[leaf.holders].num_shards == math.prod(leaf.grid)
            require(fits, "a leaf's shards and their ranks differ")

    @classmethod
    def of(cls, leaves: Sequence[Leaf], rank: int, num_ranks: int, treedef: Any = None) -> Self:
        """The schema of a state, as `rank` sees it. All ranks see the same."""
        everyone = Holders.of(np.arange(num_ranks)[None])
        numbers: dict[Holders, int] = {everyone: 0}
        by_sharding: dict[object, tuple[tuple[int, ...], int]] = {}
        stored = []
        for leaf in leaves:
            key = leaf.sharding, leaf.shape
            if key not in by_sharding:
                grid = None if is_host_local(leaf, rank, num_ranks) else grid_of(leaf)
                holders = Holders.of(grid.ranks) if grid else everyone
                number = numbers.setdefault(holders, len(numbers))
                by_sharding[key] = grid.counts if grid else (), number
            stored.append(StoredLeaf.of(leaf, *by_sharding[key]))
        hidden = None if treedef is None else find_hidden_keys(treedef, leaves)
        return cls(num_ranks, tuple(numbers), tuple(stored), hidden)

    @classmethod
    def whole(cls, leaves: Iterable[StoredLeaf]) -> Self:
        """The schema of leaves that are one shard each, and that one rank holds."""
        return cls(1, (Holders.of(np.zeros((1, 1), int)),), tuple(leaves))

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    @property
    def share(self) -> int:
        """The bytes that one rank saves, on average."""
        return self.nbytes // self.num_ranks

    def holders_of(self, i: int) -> Holders:
        return self.holders[self.leaves[i].holders]

    def held_by(self, i: int, rank: int) -> list[int]:
        """The shards of leaf `i` of which `rank` has a replica."""
        return self.holders_of(i).held_by(rank) if self.leaves[i].num_shards else []


def is_host_local(leaf: Leaf, rank: int, num_ranks: int) -> bool:
    """Whether each process has its own whole `leaf`, which must then be the same on all."""
    grid = grid_of(leaf)
    return grid is None or (num_ranks > 1 and bool((grid.ranks == rank).all()))


@functools.lru_cache(maxsize=4096)
def _describe_data(shape: tuple[int, ...], dtype: object) -> tuple[tuple[int, ...], str, str]:
    data = Leaf("", shape, dtype, "jax").data
    return data.shape, str(dtype), data.dtype.name


@functools.lru_cache(maxsize=4096)
def _check_leaf(
    shape: Shape, data_shape: Shape, padded: Shape, dtype: str, data_dtype: str, grid: Sizes
) -> None:
    numbers, tail = _dtype(data_dtype), data_shape[len(shape) :]
    require(
        (numbers.kind == "b" or jnp.issubdtype(numbers, jnp.number))
        and data_shape == shape + tail
        and (len(tail) == 1 and tail[0] <= 64 if dtype != data_dtype else not tail),
        "a leaf's type and data differ",
    )
    sides = zip(data_shape, padded, strict=True)
    require(all(n <= length <= 2 * n for n, length in sides), "a leaf's padding is amiss")
    empty, sides = 0 in data_shape, zip(padded, grid, strict=True)
    require(all(parts == 1 if empty else n % parts == 0 for n, parts in sides), "a grid is uneven")


_dtype = functools.lru_cache(maxsize=256)(jnp.dtype)


@functools.lru_cache(maxsize=4096)
def _shard_shape(shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, ...]:
    return box_shape(_box(shape, grid, 0))


@functools.lru_cache(maxsize=2**14)
def _box(shape: tuple[int, ...], grid: tuple[int, ...], shard: int) -> Box:
    sides = zip(np.unravel_index(shard, grid), shape, grid, strict=True)
    return tuple((int(i) * (n // parts), (int(i) + 1) * (n // parts)) for i, n, parts in sides)


@functools.lru_cache(maxsize=2**14)
def _touching(shape: tuple[int, ...], grid: tuple[int, ...], box: Box) -> list[int]:
    if 0 in shape:
        return []
    sides = [
        range(start // (n // parts), min(-(-stop // (n // parts)), parts))
        for (start, stop), n, parts in zip(box, shape, grid, strict=True)
    ]
    strides = [math.prod(grid[d + 1 :]) for d in range(len(grid))]
    return [sum(map(int.__mul__, place, strides)) for place in itertools.product(*sides)]
