"""Checks of what a script hands to the Manager.

What may be wrong on one rank alone is returned and not raised, so that all ranks can raise it.
"""

import json
from typing import Any

import jax
from jax.core import Tracer

from perturbax.errors import InputError
from perturbax.layout.leaves import Leaf, PyTree, describe
from perturbax.runtime._finite import find_nan

_LARGEST_EXTRA = 2**20


def describe_state(state: PyTree) -> tuple[Leaf, ...]:
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(state)):
        raise InputError("A Manager cannot be used under jit. Call it between steps.")
    leaves = describe(state)
    if all(0 in leaf.shape for leaf in leaves):
        raise InputError("The state holds no values. Pass a pytree of arrays, like `nnx.state(m)`.")
    return leaves


def check_alive(leaves: tuple[Leaf, ...], values: list[Any]) -> None:
    for leaf, x in zip(leaves, values, strict=True):
        if leaf.kind == "jax" and (isinstance(x, jax.ShapeDtypeStruct) or x.is_deleted()):
            raise InputError(
                f"state{leaf.path} has no values: it is abstract, or was donated. Save the state "
                "that the step returned."
            )


def refuse_extra(extra: Any) -> str | None:
    """Why `extra` cannot be saved, if it cannot."""
    try:
        size = len(json.dumps(extra))
    except (TypeError, ValueError) as error:
        return f"`extra` must be JSON data: {error}. Put arrays in the state."
    if size > _LARGEST_EXTRA:
        return f"`extra` is {size:,} bytes of JSON, over the limit of 1 MiB. Put data in the state."
    return None


def refuse_nan(step: int, leaves: tuple[Leaf, ...], values: list[Any]) -> str | None:
    """Where this process's shards hold NaN, if anywhere."""
    if not (found := find_nan(leaves, values)):
        return None
    names = ", ".join(f"state{leaves[i].path}" for i in found[:3])
    more = f" and {len(found) - 3} more leaves" if len(found) > 3 else ""
    return (
        f"Step {step} has NaN in {names}{more}, so it was not saved and earlier checkpoints "
        "stay. Restore one, or pass allow_nan=True if NaN belongs in this state."
    )
