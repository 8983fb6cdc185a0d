"""Checks of what a script hands to the Manager."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from perturbax.errors import InputError
from perturbax.layout.leaves import Leaf, PyTree, describe, is_abstract


def check_not_traced(state: PyTree) -> None:
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(state)):
        raise InputError("A Manager cannot be used under jit. Call it between steps.")


def check_flags(**flags: Any) -> list[bool]:
    for name, flag in flags.items():
        if not isinstance(flag, int | np.bool_):
            raise InputError(f"`{name}` is {flag!r}. Pass True or False.")
    return list(map(bool, flags.values()))


def wait_for_values(values: list[Any]) -> None:
    """Return once the devices have computed these leaves."""
    jax.block_until_ready([x for x in values if isinstance(x, jax.Array) and not x.is_deleted()])


def describe_state(state: PyTree) -> tuple[Leaf, ...]:
    return check_not_empty(describe(state))


def check_not_empty(leaves: tuple[Leaf, ...]) -> tuple[Leaf, ...]:
    if all(0 in leaf.shape for leaf in leaves):
        raise InputError("The state holds no values. Pass a pytree of arrays, like `nnx.state(m)`.")
    return leaves


def check_alive(leaves: tuple[Leaf, ...], values: list[Any]) -> None:
    for leaf, x in zip(leaves, values, strict=True):
        if is_abstract(x):
            raise InputError(
                f"state{leaf.path} has no values: it is abstract, or was donated. Save the state "
                "that the step returned."
            )


def refuse_nan(step: int, leaves: tuple[Leaf, ...], found: list[int]) -> None:
    """Raise if NaN was `found` in any leaves."""
    if found:
        names = ", ".join(f"state{leaves[i].path}" for i in found[:3])
        more = f" and {len(found) - 3} more leaves" if len(found) > 3 else ""
        raise InputError(
            f"Step {step} has NaN in {names}{more}, so it was not saved and earlier checkpoints "
            "stay. Restore one, or pass allow_nan=True if NaN belongs in this state."
        )
