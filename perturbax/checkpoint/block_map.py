"""Decide, from shapes and shardings alone, how a state is cut up and packed."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from perturbax.checkpoint._choose import Kin, Ranking
from perturbax.checkpoint._exact import find_exact, find_torn
from perturbax.checkpoint.quantise import can_quantise
from perturbax.checkpoint.rows import row_size
from perturbax.counts import share
from perturbax.errors import InputError
from perturbax.layout.blocks import BlockKind, Blocks, Cells, Slicing, cut_blocks
from perturbax.layout.leaves import Leaf, PyTree, describe
from perturbax.layout.ties import Family, TieInfo, Ties, find_ties

Distance = Callable[[str, jax.Array, jax.Array], jax.Array]

# A loop's step takes this share of a device's values, within these bounds: few enough for
# temporaries to be a few percent of the state, and enough to repay the step.
_CHUNKS_PER_DEVICE = 64
_LEAST_CHUNK, _MOST_CHUNK = 2**17, 2**24


@dataclasses.dataclass(frozen=True)
class Settings:
    """A policy's arguments. The factories document them."""

    order: Literal["lossless", "all", "projection", "copy", "round_robin", "random"]
    fraction: float = 1.0
    bits: int | None = None
    scope: Literal["device", "global"] = "device"
    distance: Distance | None = None
    blocks: BlockKind | Callable[[str, Any], BlockKind] = "tile"
    ties: Ties | None = None
    exact_below: int = 256
    seed: int = 0
    offload: bool | None = None
    exact: Callable[[str, Any], bool] | None = None

    @property
    def is_ranked(self) -> bool:
        """Whether blocks are chosen by how far they have moved."""
        return self.order in ("projection", "copy")

    @property
    def projects_by(self) -> int | None:
        """The seed of the projections, if references are projections."""
        return self.seed if self.order == "projection" else None

    @property
    def draws_by(self) -> int | None:
        """The seed of the draws, if blocks are drawn."""
        return self.seed if self.order == "random" else None

    def remembered(self, group: "Group") -> tuple[int, ...]:
        """The leaves of `group` that have a reference."""
        return group.leaves if self.bits else group.leaves[: self.is_ranked]


@dataclasses.dataclass(frozen=True)
class Group:
    """A leader and its followers."""

    leaves: tuple[int, ...]  # Indices into the flattened state.
    blocks: Blocks
    chunk: int  # Blocks that are scored at a time.
    batch: int  # Chosen blocks that are copied at a time.


@dataclasses.dataclass(frozen=True)
class Pool:
    """The groups that share cells. Their blocks compete, and are packed into one array."""

    cells: Cells
    groups: tuple[Group, ...]
    ranking: Ranking

    def walk(self) -> Iterator[tuple[Group, int]]:
        """Each group, with the number that its first block has in the pool."""
        counts = (group.blocks.count for group in self.groups)
        return zip(self.groups, itertools.accumulate(counts, initial=0), strict=False)

    @functools.cached_property
    def capacity(self) -> int:
        """The words in a cell's packed array: the widest rows, and room for a last batch."""
        sizes = [(row_size(g.blocks.members), g.blocks.count, g.batch) for g in self.groups]
        total, left = 0, self.ranking.most_chosen
        for size, count, _ in sorted(sizes, reverse=True):
            total, left = total + min(left, count) * size, left - min(left, count)
        return total + max(size * batch for size, _, batch in sizes)


@dataclasses.dataclass(frozen=True)
class BlockMap:
    """The static part of a carry and of a patch."""

    leaves: tuple[Leaf, ...]
    pools: tuple[Pool, ...]
    whole: tuple[int, ...]  # The leaves that every patch brings up to date exactly.
    bits: int | None


def map_blocks(
    settings: Settings,
    state: PyTree,
    shardings: PyTree = None,
    slicings: Mapping[str, Slicing] | None = None,
) -> BlockMap:
    """With `slicings`, its cells are slices, and only a policy on the host can use it."""
    leaves = describe(state, shardings)
    ties = find_ties(state, leaves, settings.ties)
    exact = find_exact(settings.order, settings.exact, state, leaves, ties)
    families = {i: x for x in ties.families * (settings.order != "all") for i in x.leaders}
    splits = functools.cache(lambda x: {leaves[i].sharding: leaves[i] for i in x.leaders}.values())
    cut = {}
    for members in _find_groups(settings, leaves, ties, exact):
        leader, family = leaves[members[0]], families.get(members[0])
        by = settings.blocks(leader.path, leader) if callable(settings.blocks) else settings.blocks
        cut[members] = cut_blocks(
            [leaves[i] for i in members], by, splits(family) if family else (), slicings
        )
    if families:
        places = {members[0]: _place(blocks) for members, blocks in cut.items()}
        torn = find_torn(leaves, ties, places, exact)
        cut = {members: blocks for members, blocks in cut.items() if members[0] not in torn}
    whole = sorted(set(range(len(leaves))).difference(*cut))
    return BlockMap(leaves, _pool(settings, cut, families), tuple(whole), settings.bits)


def _place(blocks: Blocks) -> tuple[Any, ...]:
    """Blocks of leaves of one shape are at the same places if this is the same."""
    return blocks.cells, blocks.members[0].spec, blocks.count


def _find_groups(
    settings: Settings, leaves: tuple[Leaf, ...], ties: TieInfo, exact: set[int]
) -> list[tuple[int, ...]]:
    fits = [
        i not in exact and _is_float(leaf) and _is_traceable(leaf) and bool(leaf.shape)
        for i, leaf in enumerate(leaves)
    ]
    heads = [i for i, x in enumerate(leaves) if fits[i] and x.data.size >= settings.exact_below]
    if settings.order == "all":  # Nothing goes stale, so nothing needs tying.
        return [(i,) for i in heads if can_quantise(leaves[i].dtype)]
    followers = collections.defaultdict(list)
    for i, leader in sorted(ties.leaders.items()):
        # Only the user ties what is not a float: it may be a counter, which must not go stale.
        if _is_traceable(leaves[i]) and (settings.ties or _is_float(leaves[i])):
            followers[leader].append(i)
    return [(i, *followers[i]) for i in heads if i not in ties.leaders]


def _pool(
    settings: Settings, cut: dict[tuple[int, ...], Blocks], families: dict[int, Family]
) -> tuple[Pool, ...]:
    values = sum(blocks.width * blocks.count for blocks in cut.values())
    chunk_values = min(max(values // _CHUNKS_PER_DEVICE, _LEAST_CHUNK), _MOST_CHUNK)
    runs = collections.defaultdict(lambda: collections.defaultdict(list))
    for members, blocks in cut.items():
        chunk = min(max(chunk_values // blocks.width, 1), blocks.count)
        key = families.get(members[0], members), *_place(blocks)
        group = Group(members, blocks, chunk, share(settings.fraction / 2, chunk))
        runs[blocks.cells][key].append(group)

    everywhere = sum(blocks.count * blocks.cells.num_outer for blocks in cut.values())
    pools = []
    for cells, kinds in runs.items():
        count, kin = 0, []
        for (family, *_, each), run in kinds.items():
            kin += [Kin(count, len(run), each, family.is_certain)] if len(run) > 1 else []
            count += len(run) * each
        quota = share(settings.fraction, everywhere if settings.scope == "global" else count)
        groups = tuple(itertools.chain(*kinds.values()))
        pools.append(Pool(cells, groups, Ranking(count, min(quota, count), tuple(kin))))
        if not settings.bits and pools[-1].capacity >= 2**31:
            raise InputError(
                "One device's part of a patch could exceed 2^31 words, the limit. Save a smaller "
                "fraction, rank per device, or shard the state over more devices."
            )
    return tuple(pools)


def _is_float(leaf: Leaf) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_traceable(leaf: Leaf) -> bool:
    """Whether there is anything in `leaf`, and jit would not narrow it."""
    if leaf.kind == "python" or leaf.is_per_host or 0 in leaf.shape:
        return False
    return leaf.kind == "jax" or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype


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
