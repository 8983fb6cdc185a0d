"""A user's state as the tree of arrays that is saved, and back. Every leaf keeps its path.

Functions, strings and other constants become None, and come back from the template. A `jax.Ref`
becomes its array. A leaf in a `PerHost` becomes this rank's `OwnRow` of an array of all ranks'.
"""

import collections
import dataclasses
import functools
import inspect
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from perturbax.cluster import Peers
from perturbax.errors import InputError
from perturbax.layout.leaves import (
    PER_HOST,
    Leaf,
    OwnRow,
    PyTree,
    describe,
    describe_leaf,
    is_abstract,
)

_NUMBERS = jax.Array, jax.ShapeDtypeStruct, jax.Ref, np.ndarray, np.generic, int, float, complex
_CHANGING = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
_CHANGING += Iterator, bytearray, memoryview
_COLLECTIONS = list, tuple, set, frozenset, collections.deque
_MOST_SEARCHED = 10_000  # Objects inside one constant.
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Arrays:
    """A state, translated."""

    tree: PyTree
    values: list[Any]  # The leaves of `tree`,
    leaves: tuple[Leaf, ...]  # and their descriptions.
    strings: dict[str, str]  # The strings that were left out, by their paths.


class Translator:
    """Translates one state after another, and finds their paths only when the tree changes."""

    def __init__(self, num_ranks: int = 1) -> None:
        self._num_ranks = num_ranks
        self._treedef: Any = jax.tree.structure(None)
        self._places: list[tuple[str, bool]] = []  # Each leaf's path, and if it is in a PerHost.

    def translate(self, state: PyTree, flat: tuple[list[Any], Any] | None = None) -> Arrays:
        """`flat` is `jax.tree.flatten(state)`, if the caller has it."""
        given, treedef = flat or jax.tree.flatten(state)
        if not _is_same(treedef, self._treedef):
            self._treedef, self._places = treedef, list(_find_places(state))
        found, values, leaves, strings = [], [], [], {}
        for (path, is_own), x in zip(self._places, given, strict=True):
            if _is_constant(x):
                _check_constant(path, x)
                found.append(None)
                strings |= {path: x} if isinstance(x, str) else {}
                continue
            if isinstance(x, jax.Ref):
                with jax.set_mesh(None):  # It may be on other devices than the script's mesh.
                    x = x[...]
            if isinstance(x, np.ndarray) and not x.dtype.isnative:
                x = x.astype(x.dtype.newbyteorder("="))
            x = OwnRow.of(path, x, self._num_ranks) if is_own else x
            found.append(x)
            values.append(x)
            leaves.append(describe_leaf(path, x))
        is_plain = all(a is b for a, b in zip(found, given, strict=True))
        tree = state if is_plain else treedef.unflatten(found)
        return Arrays(tree, values, tuple(leaves), strings)


def to_arrays(state: PyTree, num_ranks: int = 1) -> PyTree:
    """`state` with nothing but arrays and numbers as leaves. It may be abstract."""
    return Translator(num_ranks).translate(state).tree


def from_arrays(template: PyTree, arrays: PyTree) -> PyTree:
    """Undo `to_arrays`, given the values for `to_arrays(template)`."""
    given, treedef = jax.tree.flatten(template)
    values = (x.value if isinstance(x, OwnRow) else x for x in jax.tree.leaves(arrays))

    def fill(x: Any) -> Any:
        if _is_constant(x):
            return x
        return jax.new_ref(next(values)) if isinstance(x, jax.Ref) else next(values)

    with jax.set_mesh(None):
        return treedef.unflatten(map(fill, given))


def _is_same(treedef: Any, other: Any) -> bool:
    try:
        return treedef == other
    except ValueError:  # A static field cannot be compared.
        return False


def _find_places(state: PyTree) -> Iterator[tuple[str, bool]]:
    name = jax.tree_util.keystr
    for path, node in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, PerHost)):
        if isinstance(node, PerHost):
            yield from ((name(path + inner), True) for inner, _ in jax.tree.leaves_with_path(node))
        else:
            yield name(path), False


def _is_constant(x: Any) -> bool:
    return isinstance(x, str | bytes) or not isinstance(x, _NUMBERS)


def _check_constant(path: str, constant: Any) -> None:
    """Refuse what only looks like one: a restart would silently take the template's values."""
    waiting, seen = collections.deque([constant]), {}
    while waiting and len(seen) < _MOST_SEARCHED:
        if id(x := waiting.popleft()) in seen or _is_code(x) or isinstance(x, np.generic):
            continue
        seen[id(x)] = x
        if isinstance(x, np.ndarray) and x.dtype.hasobject:  # Such as the devices of a mesh.
            waiting.extend(x.flat)
        elif isinstance(x, (jax.Ref, *_CHANGING)) or hasattr(type(x), "__array__"):
            inside = "" if x is constant else f" that holds a {type(x).__name__}"
            raise InputError(
                f"state{path} is a {type(constant).__name__}{inside}, which would not be saved. "
                "Register its class as a pytree, put its values in the state as NumPy or JAX "
                "arrays, or pass them to `save` as `extra`."
            )
        waiting.extend(_contents(x))


def _is_code(x: Any) -> bool:
    kinds = inspect.isroutine, inspect.isclass, inspect.ismodule
    is_wrapper = isinstance(x, functools.partial) or (callable(x) and hasattr(x, "__wrapped__"))
    return is_wrapper or any(is_kind(x) for is_kind in kinds)


def _contents(x: Any) -> Iterable[Any]:
    if isinstance(x, Mapping):
        return x.values()
    if isinstance(x, _COLLECTIONS):
        return x
    slots = (name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ()))
    return [*getattr(x, "__dict__", {}).values(), *(getattr(x, name, None) for name in slots)]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class PerHost(Generic[_T]):
    """Marks a part of the state that each rank has for itself, such as a replay buffer.

    Each rank gets its own values back, and no policy approximates them. They can be restored only
    by as many ranks as saved them.

    Attributes:
        value: A pytree of NumPy arrays, numbers, and JAX arrays on the rank's own devices, with
            the same shapes and dtypes on every rank.
    """

    value: _T

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, _T]], None]:
        """For JAX, to which it is a pytree."""
        return [(jax.tree_util.GetAttrKey(PER_HOST), self.value)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[_T]) -> Self:
        """For JAX."""
        return cls(*children)


def list_per_host(leaves: Sequence[Leaf]) -> dict[str, str]:
    """The type and shape of each `PerHost` leaf on this rank, by its path."""
    return {x.path: f"{x.dtype}{list(x.shape[1:])}" for x in leaves if x.is_per_host}


def check_alike(peers: Peers, leaves: Sequence[Leaf]) -> None:
    """Raise on all ranks, unless their `PerHost` leaves have the same shapes and dtypes."""

    def judge(lists: list[dict[str, str]]) -> None:
        for rank, own in enumerate(lists):
            for path in lists[0] | own:
                first, other = (x.get(path, "missing") for x in (lists[0], own))
                if first != other:
                    raise InputError(
                        f"state{path} is {first} on rank 0 but {other} on rank {rank}. What is in "
                        "a `PerHost` must have the same shapes and dtypes on every rank: pad it, "
                        "and keep its length beside it."
                    )

    own = list_per_host(leaves)
    peers.agree("compare its PerHost leaves", lambda: own, judge, (dict[str, str], None))


def check_not_traced(state: PyTree) -> None:
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(state)):
        raise InputError("A Manager cannot be used under jit. Call it between steps.")


def check_flags(**flags: Any) -> list[bool]:
    for name, flag in flags.items():
        if not isinstance(flag, int | np.bool_):
            raise InputError(f"`{name}` is {flag!r}. Pass True or False.")
    return list(map(bool, flags.values()))


def check_not_tied(template: PyTree) -> None:
    """Refuse NNX modules that share a variable: a pytree would come back with two."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    name, seen = jax.tree_util.keystr, {}
    for above, node in jax.tree.leaves_with_path(template, lambda x: isinstance(x, nnx.Pytree)):
        if not isinstance(node, nnx.Pytree):
            continue
        for path, x in jax.tree.leaves_with_path(node, lambda x: isinstance(x, nnx.Variable)):
            first = seen.setdefault(id(x), here := name(above + path))
            if isinstance(x, nnx.Variable) and first != here:
                raise InputError(
                    f"state{first} and state{here} are one variable, which would come back as two. "
                    "Save and restore `nnx.state(model)`, and pass the result to `nnx.update`."
                )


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
