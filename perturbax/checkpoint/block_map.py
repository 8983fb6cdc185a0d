"""Decide, from shapes and shardings alone, how a state is cut up and packed."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from perturbax.checkpoint._lanes import Lane, kind
from perturbax.checkpoint._quantise import can_quantise
from perturbax.checkpoint.codec import Codec, unit
from perturbax.counts import even_size
from perturbax.errors import InputError
from perturbax.layout.blocks import BlockKind, Blocks, Cells, cut_blocks
from perturbax.layout.leaves import Leaf, PyTree, describe
from perturbax.layout.ties import TieInfo, Ties, find_ties

Distance = Callable[[str, jax.Array, jax.Array], jax.Array]

# A chunk is this share of a device's values, within these bounds: small enough for temporaries to
# be a few percent of the state, and large enough to repay a dispatch.
_CHUNKS_PER_DEVICE = 64
LEAST_CHUNK, _MOST_CHUNK = 2**17, 2**24


@dataclasses.dataclass(frozen=True)
class Settings:
    """A policy's arguments. The factories document them."""

    order: Literal["all", "projection", "copy", "round_robin", "random"]
    fraction: float = 1.0
    bits: int | None = None
    scope: Literal["device", "global"] = "device"
    distance: Distance | None = None
    blocks: BlockKind | Callable[[str, Any], BlockKind] = "tile"
    ties: Ties | None = None
    exact_below: int = 256
    seed: int = 0
    offload: bool | None = None


@dataclasses.dataclass(frozen=True)
class Group:
    """A leader and its followers."""

    leaves: tuple[int, ...]  # Indices into the flattened state.
    codec: Codec
    chunk: int  # Blocks worked on at a time.
    batch: int  # Chosen blocks copied at a time.

    @property
    def blocks(self) -> Blocks:
        return self.codec.blocks

    def chunks(self) -> Iterator[tuple[int, int]]:
        """The first block and the number of blocks of each chunk."""
        count = self.blocks.count
        return ((start, min(self.chunk, count - start)) for start in range(0, count, self.chunk))


@dataclasses.dataclass(frozen=True)
class Pool:
    """The groups that share cells. Their blocks compete, and are packed into one array."""

    cells: Cells
    groups: tuple[Group, ...]
    quota: int  # The most blocks that a cell can put in a patch.
    lanes: tuple[Lane, ...]  # The groups again, in order, if every patch has every block.

    @property
    def count(self) -> int:
        """Blocks in a cell."""
        return sum(group.blocks.count for group in self.groups)

    def walk(self) -> Iterator[tuple[Group, int]]:
        """Each group, with the number that its first block has in the pool."""
        first = 0
        for group in self.groups:
            yield group, first
            first += group.blocks.count

    def capacity(self) -> int:
        """The length of a cell's packed array: the widest blocks, and room for a last batch."""
        total, left = 0, self.quota
        for group in sorted(self.groups, key=lambda group: -group.codec.row_size):
            taken = min(left, group.blocks.count)
            total, left = total + taken * group.codec.row_size, left - taken
        batches = [group.batch * group.codec.row_size for group in self.groups]
        return total + max(batches + [lane.size * lane.codec.row_size for lane in self.lanes])


@dataclasses.dataclass(frozen=True)
class BlockMap:
    """The static part of a carry and of a patch."""

    leaves: tuple[Leaf, ...]
    pools: tuple[Pool, ...]
    whole: tuple[int, ...]  # The leaves that go whole into every patch.
    bits: int | None
    everything: bool  # Whether every patch has every block.

    @functools.cached_property
    def patch_share(self) -> float:
        """The most bytes that a patch takes in memory, over those of the state."""
        sizes = [leaf.data.size * leaf.data.dtype.itemsize for leaf in self.leaves]
        packed = sum(pool.capacity() * pool.cells.count for pool in self.pools)
        return (packed * unit(self.bits).itemsize + sum(sizes[i] for i in self.whole)) / sum(sizes)


def share(fraction: float, count: int) -> int:
    """`fraction` of `count`, rounded up, but not by a rounding error."""
    return math.ceil(fraction * count * (1 - 1e-12))


def map_blocks(settings: Settings, state: PyTree, shardings: PyTree = None) -> BlockMap:
    leaves = describe(state, shardings)
    ties = find_ties(state, leaves, settings.ties)
    followers = collections.defaultdict(list)
    for follower, leader in sorted(ties.leaders.items()):
        # Only the user ties what is not a float: it may be a counter, which must not go stale.
        if _is_traceable(leaves[follower]) and (settings.ties or _is_float(leaves[follower])):
            followers[leader].append(follower)

    cut: dict[tuple[int, ...], Blocks] = {}
    for i, leaf in enumerate(leaves):
        if (
            i in ties.leaders
            or i in ties.summaries
            or not (_is_float(leaf) and _is_traceable(leaf))
        ):
            continue
        if leaf.shape and math.prod(leaf.shape) >= settings.exact_below:
            members = (i, *followers[i])
            by = settings.blocks(leaf.path, leaf) if callable(settings.blocks) else settings.blocks
            squares = tuple(_find_squares(j, members, leaves, ties) for j in members)
            cut[members] = cut_blocks([leaves[j] for j in members], by, squares)

    blocked = {i for members in cut for i in members}
    whole = tuple(i for i in range(len(leaves)) if i not in blocked)
    return BlockMap(leaves, _pool(settings, cut), whole, settings.bits, settings.order == "all")


def _pool(settings: Settings, cut: dict[tuple[int, ...], Blocks]) -> tuple[Pool, ...]:
    values = sum(blocks.width * blocks.count for blocks in cut.values())
    chunk_values = min(max(values // _CHUNKS_PER_DEVICE, LEAST_CHUNK), _MOST_CHUNK)
    everything = settings.order == "all"
    most = lambda blocks: max(chunk_values // blocks.width, 1)  # noqa: E731
    runs = collections.defaultdict(lambda: collections.defaultdict(list))
    for members, blocks in cut.items():
        codec, chunk = Codec(blocks, settings.bits), even_size(blocks.count, most(blocks))
        batch = chunk if everything else share(settings.fraction / 2, chunk)
        run = runs[blocks.cells][kind(codec) if everything else None]
        run.append(Group(members, codec, chunk, batch))

    everywhere = sum(blocks.count * blocks.cells.num_outer for blocks in cut.values())
    pools = []
    for cells, kinds in runs.items():
        groups = tuple(group for run in kinds.values() for group in run)
        lanes = tuple(
            Lane.of([group.codec for group in run], most(run[0].blocks))
            for run in kinds.values()
            if everything
        )
        count = sum(group.blocks.count for group in groups)
        quota = share(settings.fraction, everywhere if settings.scope == "global" else count)
        pools.append(Pool(cells, groups, min(quota, count), lanes))
        if pools[-1].capacity() >= 2**31:
            raise InputError(
                "One device's part of a patch could exceed 2^31 items, the limit. Save a smaller "
                "fraction or fewer bits, rank per device, or shard the state over more devices."
            )
    return tuple(pools)


def _is_float(leaf: Leaf) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_traceable(leaf: Leaf) -> bool:
    """Whether there is anything in `leaf`, and jit would not narrow it."""
    if leaf.kind == "python" or leaf.is_per_host or 0 in leaf.shape:
        return False
    return leaf.kind == "jax" or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype


def _find_squares(
    i: int, members: tuple[int, ...], leaves: tuple[Leaf, ...], ties: TieInfo
) -> int | None:
    j = ties.squares.get(i)
    if j is None or j not in members or j in ties.squares or leaves[i].shape != leaves[j].shape:
        return None
    a, b = leaves[i].dtype, leaves[j].dtype
    if not (_is_float(leaves[i]) and _is_float(leaves[j]) and can_quantise(a) and can_quantise(b)):
        return None
    return members.index(j) if (a.itemsize == 8) == (b.itemsize == 8) else None


def check_state(block_map: BlockMap, state: PyTree) -> list[Any]:
    """The leaves of `state`, which must be like the one that `block_map` was made for."""
    values = jax.tree.leaves(state)
    if len(values) != len(block_map.leaves):
        raise InputError(
            f"The state has {len(values)} leaves, but the policy was initialised with "
            f"{len(block_map.leaves)}. Call `init` again."
        )
    whole = set(block_map.whole)
    for i, (leaf, x) in enumerate(zip(block_map.leaves, values, strict=True)):
        if jnp.shape(x) != leaf.shape or (i not in whole and x.dtype != leaf.dtype):
            raise InputError(
                f"state{leaf.path} is {jnp.result_type(x)}{list(jnp.shape(x))}, but the policy was "
                f"initialised with {leaf.dtype}{list(leaf.shape)}. Call `init` again."
            )
    return values
