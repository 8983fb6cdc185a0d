"""Find the leaves that must be of one age: a parameter and the optimizer leaves that mirror it.

Types and names are only hints, which spare work. Leaves of one shape that they do not fully explain
form a *family*, since any of them may be one of Adam's moments and any other its partner.
"""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer

from perturbax.errors import InputError
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.layout.lookalikes import Keys, Lookalikes

Ties = Mapping[str, str | None] | Callable[[str], str | None]

_OPTIMIZER = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]er|adam)(_.*|state)?|mu|nu|trace|momentum|velocity|moments|ema(_.*)?"
)
_TOP_LEVEL_OPTIMIZER = {"m", "v"}  # Deeper down, these are more often the names of layers.
_MODEL = {"params", "model"}


class Family(NamedTuple):
    """Leaders of one shape, among whose groups there may be partners."""

    leaders: tuple[int, ...]
    # Whether the state has an optimizer of this shape whose leaves could not be matched. If not,
    # they matter to each other only where one is not negative, as a divisor is.
    is_certain: bool


@dataclasses.dataclass(frozen=True)
class TieInfo:
    """Relations between leaves, by their index in the flattened state."""

    leaders: dict[int, int]  # Follower to leader.
    # Factored statistics of a parameter, which no block can carry, and their partners.
    summaries: frozenset[int]
    families: tuple[Family, ...]
    # Sets of some leaves of one shape, followed by smaller ones that may be their divisors.
    reduced: tuple[tuple[int, ...], ...]
    # Leaves that may hold both moments, and how many values of one lie in a row in each.
    stacked: dict[int, int]

    @property
    def kin(self) -> dict[int, int]:
        """`leaders` with each family as one group, for callers that cannot look at values."""
        first = {i: family.leaders[0] for family in self.families for i in family.leaders}
        return first | {i: first.get(leader, leader) for i, leader in self.leaders.items()}


def find_ties(state: PyTree, leaves: Sequence[Leaf], ties: Ties | None = None) -> TieInfo:
    """Tie each optimizer leaf to the parameter whose path ends most like its own.

    A mapping in `ties` corrects the ties found; a function replaces them.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    keys = [tuple(jax.tree_util.keystr((k,), simple=True) for k in path) for path in paths]
    nodes = jax.tree.leaves_with_path(state, is_leaf=_is_optax_state)
    roots = {path for path, node in nodes if _is_optax_state(node)}
    typed = {i for i, path in enumerate(paths) if any(path[:n] in roots for n in range(len(path)))}
    followers = typed | {i for i in range(len(paths)) if _named_like_optimizer(keys[i])}
    by_ending = collections.defaultdict(list)
    for i in sorted(set(range(len(leaves))) - followers):
        for n in range(len(keys[i]) + 1):
            by_ending[keys[i][n:]].append(i)

    leaders, summaries, guessed, summarised = {}, set(), set(), set()
    for i in sorted(i for i in followers if leaves[i].shape):
        endings = (keys[i][n:] for n in range(len(keys[i]) + 1))
        ending = next((ending for ending in endings if ending in by_ending), ())
        candidates = by_ending.get(ending, [])
        if alike := [j for j in candidates if leaves[j].shape == leaves[i].shape]:
            leaders[i] = max(alike, key=lambda j: _closeness(leaves[i], leaves[j]))
            # An index at the end of a hand-written path may count the moments, not the layers.
            if not ending or (i not in typed and all(map(str.isdigit, ending))):
                guessed.add(i)
        elif ending and (some := {j for j in candidates if _is_summary(leaves[i], leaves[j])}):
            summaries.add(i)
            summarised |= some if math.prod(leaves[i].shape) > 1 else set()
        else:
            guessed.add(i)
    summaries |= {i for i, leader in leaders.items() if leader in summarised}
    leaders = {i: leader for i, leader in leaders.items() if i not in summaries}
    given: set[int] = set()
    if ties is not None:
        leaders, given = _override(leaders, leaves, ties)
    summaries -= {*leaders, *leaders.values()}
    families = _find_families(leaves, leaders, summaries | given, guessed, typed)

    floats = (i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating))
    shapes = {i: (keys[i], leaves[i].shape) for i in floats if i not in typed}
    lookalikes = Lookalikes(shapes, guessed)
    lone = sorted(shapes.keys() - {*leaders, *leaders.values(), *given})
    # What an Optax state mirrors is a parameter, and so is whatever else mirrors that.
    params = {leader for i, leader in leaders.items() if i in typed}
    known = given | {i for i in shapes if leaders.get(i, i) in params}
    sets = ([i for i in some if i not in known] for some in lookalikes.reduced(lone))
    reduced = tuple(tuple(x) for x in sets if len({leaves[i].shape for i in x}) > 1)
    return TieInfo(leaders, frozenset(summaries), families, reduced, lookalikes.stacked(lone))


def lost_together(state: PyTree, leaves: Sequence[Leaf]) -> list[list[int]]:
    """Sets of leaves that may be each other's partners in an optimizer. They may overlap."""
    ties, values = find_ties(state, leaves), jax.tree.leaves(state)
    sets = collections.defaultdict(list)
    for follower, leader in ties.leaders.items():
        sets[leader].append(follower)
    for family in ties.families:
        lone = [i for i in family.leaders if i not in sets]
        if family.is_certain or not all(_has_negative(values[i]) for i in lone):
            sets[lone[0] if lone else family.leaders[0]] = lone + [
                i for leader in family.leaders for i in sets.pop(leader, ())
            ]
    found = [some for some in sets.values() if len(some) > 1]
    for some in ties.reduced:
        smaller = (i for i in some if leaves[i].shape != leaves[some[0]].shape)
        found += [] if all(_has_negative(values[i]) for i in smaller) else [list(some)]
    return found


def _has_negative(x: Any) -> bool:
    """False, too, if that cannot be seen."""
    return not isinstance(x, jax.ShapeDtypeStruct | Tracer) and bool((x.real < 0).any())


def _find_families(
    leaves: Sequence[Leaf],
    leaders: dict[int, int],
    left_out: set[int],
    guessed: set[int],
    typed: set[int],
) -> tuple[Family, ...]:
    by_shape = collections.defaultdict(list)
    for i, leaf in enumerate(leaves):
        if leaf.shape and i not in left_out and jnp.issubdtype(leaf.dtype, jnp.inexact):
            by_shape[leaf.shape].append(i)
    families, leading = [], set(leaders.values())
    for alike in by_shape.values():
        heads = tuple(i for i in alike if i not in leaders)
        has_lone = any(i not in leading for i in heads)
        # Optax keeps all moments in its own types. A hand-written partner may be anywhere.
        has_named = any(i in leaders and i not in typed for i in alike)
        is_certain = not guessed.isdisjoint(alike) or (has_lone and has_named)
        if len(heads) > 1 and (is_certain or has_lone):
            families.append(Family(heads, is_certain))
    return tuple(families)


def _is_optax_state(node: object) -> bool:
    # Lookahead's pair of parameters is an Optax type too, but not a state.
    return type(node).__module__.startswith("optax") and type(node).__name__.endswith("State")


def _named_like_optimizer(keys: Keys) -> bool:
    for key in keys:
        if key in _MODEL:
            break
        if _OPTIMIZER.fullmatch(key.lower()):
            return True
    return bool(keys) and keys[0] in _TOP_LEVEL_OPTIMIZER


def _closeness(follower: Leaf, leader: Leaf) -> tuple[int, bool, int]:
    """Prefer the model next to the optimizer, then what is named like one, then the shortest."""
    shared = len(os.path.commonprefix([follower.path, leader.path]))  # noqa: RUF071
    return shared, any(name in leader.path for name in _MODEL), -len(leader.path)


def _is_summary(follower: Leaf, leader: Leaf) -> bool:
    return len(follower.shape) < len(leader.shape) and (
        math.prod(follower.shape) < math.prod(leader.shape)
    )


def _override(
    found: dict[int, int], leaves: Sequence[Leaf], ties: Ties
) -> tuple[dict[int, int], set[int]]:
    """The leaders as `ties` has them, and the leaves of which it speaks."""
    index = {leaf.path: i for i, leaf in enumerate(leaves)}
    wanted = ties if isinstance(ties, Mapping) else {path: ties(path) for path in index}
    leaders = dict(found)
    for follower, leader in wanted.items():
        for path in follower, leader:
            if path is not None and path not in index:
                raise InputError(
                    f"`ties` names {path!r}, which is not a leaf of the state. Write paths as "
                    f"`jax.tree_util.keystr` does, such as {leaves[0].path!r}."
                )
        leaders.pop(index[follower], None)
        if leader is not None and leader != follower:
            leaders[index[follower]] = index[leader]
    for follower in leaders:  # The follower of a follower joins the same group.
        for _ in range(len(leaders)):
            if leaders[follower] not in leaders:
                break
            leaders[follower] = leaders[leaders[follower]]
        else:
            raise InputError(
                f"`ties` goes round in a circle from state{leaves[follower].path}. "
                "Give one leaf of the circle no leader."
            )
    return leaders, {index[path] for path in wanted}
