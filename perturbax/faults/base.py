"""What a fault is, how faults combine, and the checks that they share."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from perturbax.counts import whole_number
from perturbax.errors import InputError

PyTree = Any


class Fault(Protocol):
    """A pure function `state = fault(key, state)` that damages a state.

    It keeps the state's structure, shapes, dtypes and shardings. Any such function will do.
    """

    def __call__(self, key: jax.Array, state: PyTree, /) -> PyTree: ...


def chain(*faults: Fault) -> Fault:
    """A fault that applies several faults one after another.

    Args:
        *faults: The faults, in order. Each gets its own key.
    """

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        for i, each in enumerate(faults):
            state = each(jax.random.fold_in(key, i), state)
        return state

    return fault


def on(part: Callable[[PyTree], PyTree], fault: Fault) -> Fault:
    """Confine a fault to a part of the state.

    Args:
        part: A function of the state that picks leaves or subtrees, and computes nothing.
        fault: The fault, which is given `part(state)` as its state.

    >>> from perturbax import faults
    >>> fault = on(lambda state: state["params"], faults.rollback(jnp.zeros(2)))
    >>> state = fault(jax.random.key(0), {"params": jnp.ones(2), "nu": jnp.ones(2)})
    >>> state["params"].tolist(), state["nu"].tolist()
    ([0.0, 0.0], [1.0, 1.0])
    """

    def confined(key: jax.Array, state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        places = part(jax.tree.unflatten(structure, range(len(leaves))))
        damaged = fault(key, jax.tree.map(leaves.__getitem__, places))
        for i, x in zip(jax.tree.leaves(places), jax.tree.leaves(damaged), strict=True):
            leaves[i] = x
        return jax.tree.unflatten(structure, leaves)

    return confined


def is_float(x: Any) -> bool:
    """Whether `x` is a real floating-point array with something in it: what faults perturb."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) and x.size > 0


def floats(state: PyTree) -> list[Any]:
    """The leaves that faults perturb."""
    if leaves := [x for x in jax.tree.leaves(state) if is_float(x)]:
        return leaves
    raise InputError("The state has no floating-point arrays, so this fault would do nothing.")


def with_floats(state: PyTree, values: list[jax.Array]) -> PyTree:
    """`state`, with `values` in place of `floats(state)`, each cast to its leaf's dtype."""
    new = iter(values)
    return jax.tree.map(lambda x: cast_like(next(new), x) if is_float(x) else x, state)


def cast_like(value: jax.Array, leaf: Any) -> jax.Array:
    return value.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))


def widen(x: Any) -> jax.Array:
    """`x` in at least 32 bits, where squares do not overflow."""
    x = jnp.asarray(x)
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def difference(a: PyTree, b: PyTree) -> list[jax.Array]:
    """`a - b` for each of their floats. Equal infinities, as in a mask, differ by nothing."""
    pairs = [(widen(x), widen(y)) for x, y in zip(floats(a), floats(b), strict=True)]
    return [jnp.where(x == y, 0, x - y) for x, y in pairs]


def norm_of(values: list[jax.Array]) -> jax.Array:
    """The Euclidean norm of all the values together."""
    return jnp.sqrt(sum(jnp.sum(x * x).astype(float) for x in values))


def euclidean(a: PyTree, b: PyTree) -> jax.Array:
    """The distance between two states, over their floats."""
    return norm_of(difference(a, b))


def check_like(name: str, other: PyTree, state: PyTree, *, stacked: bool = False) -> None:
    """Require `other` to have the state's leaves, after a leading axis if it is `stacked`."""

    def kinds(tree: PyTree, skip: int) -> list[str]:
        return [
            f"{jax.tree_util.keystr(path)} of {jnp.result_type(x)}{list(np.shape(x)[skip:])}"
            for path, x in jax.tree.leaves_with_path(tree)
        ]

    for found, wanted in itertools.zip_longest(kinds(other, stacked), kinds(state, 0)):
        if found != wanted:
            raise InputError(
                f"`{name}` must be like the state, but has {name + found if found else 'nothing'} "
                f"where that has {'state' + wanted if wanted else 'nothing'}."
            )


def check_range(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Require a number from `low` to `high`. A traced value cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf" or not low <= value <= high:
        wanted = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"`{name}` is {value!r}. Pass a number {wanted}.")


def check_whole(name: str, value: Any, least: int) -> None:
    """Require a whole number, at least `least`. Of a traced value, only the type can be checked."""
    if not isinstance(value, jax.core.Tracer):
        whole_number(name, value, least)
    elif value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise InputError(f"`{name}` is {value.dtype}{list(value.shape)}. Pass one whole number.")
