"""Find the optimizer leaves that mirror each parameter."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence

import jax

from perturbax.errors import InputError
from perturbax.layout.leaves import Leaf, PyTree

Ties = Mapping[str, str | None] | Callable[[str], str | None]
_Keys = tuple[str, ...]

_OPTIMIZER = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]er|adam)(_.*|state)?|mu|nu|trace|momentum|velocity|moments|ema(_.*)?"
)
_TOP_LEVEL_OPTIMIZER = {"m", "v"}  # Deeper down, these are more often the names of layers.
_MODEL = {"params", "model"}
_SECOND_MOMENT = {"mu": "nu", "m": "v"}


@dataclasses.dataclass(frozen=True)
class TieInfo:
    """Relations between leaves, by their index in the flattened state."""

    leaders: dict[int, int]  # Follower to leader.
    summaries: frozenset[int]  # Factored statistics of a parameter, which no block can carry.
    squares: dict[int, int]  # Adam's first moment to its second.


def find_ties(state: PyTree, leaves: Sequence[Leaf], ties: Ties | None = None) -> TieInfo:
    """Tie each optimizer leaf to the parameter whose path ends most like its own.

    A mapping in `ties` corrects the ties found; a function replaces them.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    keys = [tuple(jax.tree_util.keystr((k,), simple=True) for k in path) for path in paths]
    nodes = jax.tree.leaves_with_path(state, is_leaf=_is_optax_state)
    roots = {path for path, node in nodes if _is_optax_state(node)}
    followers = {
        i
        for i, path in enumerate(paths)
        if _named_like_optimizer(keys[i]) or any(path[:n] in roots for n in range(len(path)))
    }
    by_ending = collections.defaultdict(list)
    for i in sorted(set(range(len(leaves))) - followers):
        for n in range(len(keys[i]) + 1):
            by_ending[keys[i][n:]].append(i)

    leaders, summaries = {}, set()
    for i in sorted(i for i in followers if leaves[i].shape):
        endings = (keys[i][n:] for n in range(len(keys[i]) + 1))
        ending = next((ending for ending in endings if ending in by_ending), ())
        candidates = by_ending.get(ending, [])
        if alike := [j for j in candidates if leaves[j].shape == leaves[i].shape]:
            leaders[i] = max(alike, key=lambda j: _closeness(leaves[i], leaves[j]))
        elif ending and any(_is_summary(leaves[i], leaves[j]) for j in candidates):
            summaries.add(i)
    if ties is not None:
        leaders = _override(leaders, leaves, ties)
    return TieInfo(leaders, frozenset(summaries - {*leaders, *leaders.values()}), _pair(keys))


def _is_optax_state(node: object) -> bool:
    # Lookahead's pair of parameters is an Optax type too, but not a state.
    return type(node).__module__.startswith("optax") and type(node).__name__.endswith("State")


def _named_like_optimizer(keys: _Keys) -> bool:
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


def _pair(keys: Sequence[_Keys]) -> dict[int, int]:
    index = {path: i for i, path in enumerate(keys)}
    return {
        i: index[other]
        for i, path in enumerate(keys)
        for n, key in enumerate(path)
        if key in _SECOND_MOMENT
        if (other := (*path[:n], _SECOND_MOMENT[key], *path[n + 1 :])) in index
    }


def _override(found: dict[int, int], leaves: Sequence[Leaf], ties: Ties) -> dict[int, int]:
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
    return leaders
