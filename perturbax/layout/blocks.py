"""Cut tied leaves into blocks, shard by shard."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from perturbax.errors import InputError
from perturbax.layout.boxes import Box
from perturbax.layout.leaves import Axes, Leaf

BlockKind = Literal["tile", "row", "leaf"]
TILE = 256


class Slicing(NamedTuple):
    """How the replicas of a leaf's shards share them."""

    grid: tuple[int, ...]  # Shards along each dimension,
    parts: tuple[int, ...]  # and slices of a shard.
    shape: tuple[int, ...]  # Of a slice. The last ones may be padded.
    first: int  # The replica that takes the first slice. The following ones take the others.


@dataclasses.dataclass(frozen=True)
class Cells:
    """The shards of a mesh that hold different values; replicas count once.

    Cells that differ along `outer` hold different blocks. Those that differ along `inner` hold
    different parts of the same blocks.
    """

    mesh: Mesh | AbstractMesh | None
    outer: Axes
    inner: Axes
    sizes: tuple[int, ...]  # Of `outer`, then `inner`.
    # If cells are slices: the axes at the end of `outer` that no mesh has, and `Slicing.first`.
    sliced: Axes = ()
    first_replica: int = 0

    @property
    def axes(self) -> Axes:
        return self.outer + self.inner

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def num_outer(self) -> int:
        return math.prod(self.sizes[: len(self.outer)])

    def split(self, axes: Axes) -> int:
        return math.prod(self.sizes[self.axes.index(axis)] for axis in axes)

    def map(self, body: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """`body` run on every shard."""
        if self.mesh is None:
            return body
        return jax.shard_map(
            body, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


@dataclasses.dataclass(frozen=True)
class Member:
    """One leaf of a group, as one cell sees it. Typed keys appear as their data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    spec: tuple[Axes, ...]
    width: int  # Values in a block.

    @property
    def partition(self) -> jax.P:
        return jax.P(*(axes or None for axes in self.spec))

    def box(self, cells: Cells, cell: int) -> Box:
        """Where the part of this leaf that `cell` holds lies in the whole leaf."""
        return _cell_box(self.shape, self.spec, cells.axes, cells.sizes, cell)

    def cells_meeting(self, cells: Cells, box: Box) -> list[int]:
        """The cells whose part of this leaf meets `box`."""
        return _cells_meeting(self.shape, self.spec, cells, box)

    def cut(self, shard: Any, count: int) -> Any:
        """A shard as `[count, width]`, the last block padded with zeros."""
        flat = shard.reshape(-1)
        if padding := count * self.width - flat.size:
            flat = (np if isinstance(flat, np.ndarray) else jnp).pad(flat, (0, padding))
        return flat.reshape(count, self.width)

    def join(self, blocks: Any) -> Any:
        """Undo `cut`."""
        return blocks.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How a leader and its followers are cut. It holds no paths, so like layers compile once."""

    cells: Cells
    members: tuple[Member, ...]  # The leader first.
    count: int  # Blocks in a cell.

    @property
    def width(self) -> int:
        """Values in a block of every member."""
        return sum(member.width for member in self.members)

    def only(self, member: int) -> "Blocks":
        """Those of one member."""
        return Blocks(self.cells, (self.members[member],), self.count)

    def place(self, arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        """Shard the members alike, so that each block is whole in its cells. Call it under jit."""
        mesh = self.cells.mesh
        if mesh is None:
            return tuple(arrays)
        return tuple(
            x
            if jax.typeof(x).sharding.spec == member.partition
            else jax.device_put(x, NamedSharding(mesh, member.partition))
            for x, member in zip(arrays, self.members, strict=False)
        )


def cut_blocks(
    leaves: Sequence[Leaf],
    kind: BlockKind,
    others: Iterable[Leaf] = (),
    slicings: Mapping[str, Slicing] | None = None,
) -> Blocks:
    """Cut a leader and its followers, along the shards of whichever is split most finely.

    If one of the `others`, which have the leader's shape, splits those shards further, along its.
    If `slicings` has that leaf's path, along its slices, unless those would cut through blocks.
    """
    leader = leaves[0]
    if kind not in ("tile", "row", "leaf"):
        raise InputError(
            f"`blocks` is {kind!r} for state{leader.path}. Use 'tile', 'row' or 'leaf'."
        )
    shared = {"tile": None, "row": 1, "leaf": 0}[kind]  # How many dimensions must agree.
    for leaf in leaves:
        if leaf.shape[:shared] != leader.shape[:shared]:
            raise InputError(
                f"state{leaf.path} of shape {leaf.shape} cannot be tied to state{leader.path} of "
                f"shape {leader.shape} by {kind}. Untie them, or choose other `blocks`."
            )
    finest = max((leaf for leaf in leaves if leaf.shape == leader.shape), key=_fineness)
    finest = max((finest, *(leaf for leaf in others if _nests(leaf, finest))), key=_fineness)
    mesh, spec = finest.mesh, finest.spec
    names = mesh.axis_names if mesh is not None else ()
    outer = tuple(name for name in names if any(name in axes for axes in spec[:shared]))
    inner = tuple(name for name in names if name not in outer and any(name in a for a in spec))
    sizes = tuple(mesh.shape[name] for name in outer + inner) if mesh is not None else ()
    cells = Cells(mesh, outer, inner, sizes)

    shard = [n // cells.split(axes) for n, axes in zip(leader.shape, spec, strict=True)]
    slicing = slicings.get(finest.path) if slicings else None
    if slicing and _can_follow(slicing, cells, spec, shared):
        cells, spec, shard = *_slice_cells(cells, spec, slicing), list(slicing.shape)
    size = math.prod(shard)
    # A width that divides the shard spares a padded copy.
    tile = min(size, next((n for n in range(TILE, TILE // 2 - 1, -32) if size % n == 0), TILE))
    count = -(-size // tile) if kind == "tile" else math.prod(shard[:shared])
    members = []
    for leaf in leaves:
        own = spec if leaf.shape == leader.shape else spec[:shared]
        shape = (*shard[: len(own)], *leaf.data.shape[len(own) :])
        own += ((),) * (leaf.data.ndim - len(own))
        width = tile * math.prod(shape) // size if kind == "tile" else math.prod(shape) // count
        members.append(Member(shape, np.dtype(leaf.data.dtype), own, width))
    return Blocks(cells, tuple(members), count)


def _can_follow(slicing: Slicing, cells: Cells, spec: tuple[Axes, ...], shared: int | None) -> bool:
    is_of_cells = slicing.grid == tuple(map(cells.split, spec))
    return is_of_cells and math.prod(slicing.parts[:shared]) == math.prod(slicing.parts)


def _slice_cells(
    cells: Cells, spec: tuple[Axes, ...], slicing: Slicing
) -> tuple[Cells, tuple[Axes, ...]]:
    """With one more axis for each dimension that is sliced, and the `spec` that uses them."""
    cut = [d for d, parts in enumerate(slicing.parts) if parts > 1]
    names = {d: f"perturbax slice {n}" for n, d in enumerate(cut)}
    spec = tuple((*axes, names[d]) if d in names else axes for d, axes in enumerate(spec))
    end, new = len(cells.outer), tuple(names.values())
    sizes = (*cells.sizes[:end], *(slicing.parts[d] for d in cut), *cells.sizes[end:])
    return Cells(cells.mesh, cells.outer + new, cells.inner, sizes, new, slicing.first), spec


@functools.lru_cache(maxsize=2**14)
def _cell_box(
    shape: tuple[int, ...], spec: tuple[Axes, ...], names: Axes, sizes: tuple[int, ...], cell: int
) -> Box:
    place = dict(zip(names, np.unravel_index(cell, sizes), strict=True))
    box = []
    for size, axes in zip(shape, spec, strict=True):
        index = 0
        for axis in axes:
            index = index * sizes[names.index(axis)] + int(place[axis])
        box.append((index * size, (index + 1) * size))
    return tuple(box)


@functools.lru_cache(maxsize=2**14)
def _cells_meeting(
    shape: tuple[int, ...], spec: tuple[Axes, ...], cells: Cells, box: Box
) -> list[int]:
    used = [cells.axes.index(axis) for axes in spec for axis in axes]
    order = used + [n for n in range(len(cells.axes)) if n not in used]
    numbers = np.arange(cells.count).reshape(cells.sizes).transpose(order)
    spans = (slice(a // n, -(-b // n)) for (a, b), n in zip(box, shape, strict=True))
    return numbers.reshape(*map(cells.split, spec), -1)[*spans].ravel().tolist()


def _fineness(leaf: Leaf) -> tuple[bool, int]:
    mesh = leaf.mesh
    return bool(mesh), math.prod(mesh.shape[a] for axes in leaf.spec for a in axes) if mesh else 1


def _nests(fine: Leaf, coarse: Leaf) -> bool:
    pairs = zip(fine.spec, coarse.spec, strict=True)
    return fine.mesh == coarse.mesh and all(a[: len(b)] == b for a, b in pairs)
