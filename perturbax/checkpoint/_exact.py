"""Find the leaves to keep exactly, because it may not be safe to round them or let them age."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from perturbax.layout.blocks import TILE
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.layout.ties import TieInfo

# Optax states whose updates subtract nearly equal values, which magnifies any rounding.
_FRAGILE = {
    "COCOBState",  # The parameters, from where its bets say that they should be.
    "LookaheadParams",  # The slow weights, from the fast.
    "MadgradState",  # The parameters, from a weighted sum of all gradients.
    "ScaleByLBFGSState",  # The last parameters and gradients, from these.
    "ScaleByOptimisticGradientState",  # The last update, from this one.
    "ScaleByRStdDevState",  # The square of the mean, from the mean square.
    "ScaleByRStdDevWithCountState",
}


def find_exact(
    order: str,
    asked: Callable[[str, Any], bool] | None,
    state: PyTree,
    leaves: Sequence[Leaf],
    ties: TieInfo,
) -> set[int]:
    """Those that are known before any leaf is cut. `order` and `asked` are the policy's."""
    if order == "lossless":
        return set(range(len(leaves)))
    exact = _find_asked(asked, leaves) if asked else set()
    exact |= _find_fragile(state, ties.leaders) | ties.summaries
    if order == "all":  # Nothing ages, and a divisor is safe if it has its tiles to itself.
        unit = lambda leaf: TILE * (leaf.mesh.size if leaf.mesh else 1)  # noqa: E731
        mixed = {i for i, run in ties.stacked.items() if run % unit(leaves[i])}
        return exact | _explained(mixed - exact, leaves)
    exact |= _explained(set(ties.stacked).union(*ties.reduced) - exact, leaves)
    # A leaf that is always new needs partners that are.
    fresh = {ties.leaders.get(i, i) for i in exact}
    for family in ties.families:
        if family.is_certain and not fresh.isdisjoint(family.leaders):
            fresh.update(family.leaders)
    return exact | {i for i in range(len(leaves)) if ties.leaders.get(i, i) in fresh}


def find_torn(
    leaves: Sequence[Leaf], ties: TieInfo, places: Mapping[int, Any], exact: set[int]
) -> set[int]:
    """The leaders that may be partners but cannot be tied, as their blocks are at other `places`.

    A leader that is not cut into blocks has no place.
    """
    torn, leading = set(), set(ties.leaders.values())
    for family in ties.families:
        some = {i for i in family.leaders if i not in exact}
        if not family.is_certain:  # It takes three for a parameter and two moments.
            some = some - leading if len(some) > 2 else set()
        if len({places.get(i) for i in some}) > 1:
            torn |= some & places.keys()
    return _explained(torn, leaves)


def _find_asked(asked: Callable[[str, Any], bool], leaves: Sequence[Leaf]) -> set[int]:
    found = {i for i, x in enumerate(leaves) if asked(x.path, x)}
    if leaves and not found:
        _warn_once(
            "The policy's `exact` is true for no leaf, so it keeps nothing exactly. Its first "
            f"argument is a path as `jax.tree_util.keystr` writes it, such as {leaves[0].path!r}."
        )
    return found


def _explained(found: set[int], leaves: Sequence[Leaf]) -> set[int]:
    """`found`, with a word to the user if that may make patches much larger."""
    if found and 16 * sum(leaves[i].data.size for i in found) > sum(x.data.size for x in leaves):
        largest = leaves[max(sorted(found), key=lambda i: leaves[i].data.size)]
        _warn_once(
            f"Patches keep {len(found)} leaves exactly, such as state{largest.path}: they may be "
            "an optimizer's moments that are stacked, or shaped or split unlike each other. If "
            "they are not, name them in `ties=`."
        )
    return found


@functools.lru_cache(maxsize=64)  # Each chain maps its blocks anew.
def _warn_once(message: str) -> None:
    level = logging.DEBUG if jax.process_index() else logging.WARNING
    logging.getLogger("perturbax").log(level, message)


def _find_fragile(state: PyTree, leaders: dict[int, int]) -> set[int]:
    """The leaves of `_FRAGILE` states, and all that are tied to them."""
    found, start = set[int](), 0
    for node in jax.tree.leaves(state, is_leaf=_is_fragile):
        count = jax.tree.structure(node).num_leaves
        found.update(range(start, start + count) if _is_fragile(node) else ())
        start += count
    heads = {leaders.get(i, i) for i in found}
    return found | heads | {i for i, leader in leaders.items() if leader in heads}


def _is_fragile(node: object) -> bool:
    return type(node).__module__.startswith("optax") and type(node).__name__ in _FRAGILE
