"""Optax states that no bound on single values makes safe, and which are therefore kept exactly."""

import jax

from perturbax.layout.leaves import PyTree

# Their updates subtract nearly equal values, which magnifies any rounding.
_FRAGILE = {
    "COCOBState",  # The parameters, from where its bets say that they should be.
    "LookaheadParams",  # The slow weights, from the fast.
    "MadgradState",  # The parameters, from a weighted sum of all gradients.
    "ScaleByLBFGSState",  # The last parameters and gradients, from these.
    "ScaleByOptimisticGradientState",  # The last update, from this one.
    "ScaleByRStdDevState",  # The square of the mean, from the mean square.
    "ScaleByRStdDevWithCountState",
}


def find_fragile(state: PyTree, leaders: dict[int, int]) -> set[int]:
    """The indices of those states' leaves, and of all that are tied to them."""
    found, start = set(), 0
    for node in jax.tree.leaves(state, is_leaf=_is_fragile):
        count = jax.tree.structure(node).num_leaves
        found.update(range(start, start + count) if _is_fragile(node) else ())
        start += count
    heads = {leaders.get(i, i) for i in found}
    return found | heads | {i for i, leader in leaders.items() if leader in heads}


def _is_fragile(node: object) -> bool:
    return type(node).__module__.startswith("optax") and type(node).__name__ in _FRAGILE
