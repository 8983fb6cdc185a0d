"""Keeping the form of a leaf, which is everything about it but its values.

A leaf may be a Python number, a NumPy array or a JAX array, and the last has a weak or strong type,
a sharding and a kind of memory. Coding sees only its bits. The functions here note the rest on the
way in and give it back on the way out, so that a decoded leaf can stand in for the original.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from perturbax.errors import InputError
from perturbax.layout import from_words
from perturbax.layout.leaves import key_data, move, weaken


class Form(NamedTuple):
    """All of a leaf but its values and its devices."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    kind: type  # `jax.Array`, `numpy.ndarray`, or the type of a scalar.


def form_of(name: str, leaf: Any) -> Form:
    """The form of an array or a number. Any other leaf raises an error that calls it `name`."""
    array = as_array(name, leaf)
    kind = next((kind for kind in (jax.Array, np.ndarray) if isinstance(leaf, kind)), type(leaf))
    return Form(array.shape, array.dtype, getattr(leaf, "weak_type", False), kind)


def to_host(leaf: Any) -> np.ndarray:
    """The bits of a leaf in NumPy, which has no type for random keys."""
    return np.asarray(key_data(leaf) if isinstance(leaf, jax.Array) else leaf)


def from_host(words: np.ndarray, form: Form) -> Any:
    """The leaf of this form that has these words."""
    array = from_words(words, form.shape, form.dtype)
    if form.kind is jax.Array:
        array = jnp.asarray(array)
        weak = form.weak_type and jnp.result_type(np.zeros((), form.dtype).item()) == form.dtype
        return weaken(array) if weak else array
    return array.copy() if form.kind is np.ndarray else form.kind(array[()])


def as_array(name: str, leaf: Any) -> Any:
    """`leaf` as an array of JAX or NumPy. Python's numbers go to NumPy, which keeps 64 bits."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(leaf)
        if not array.dtype.hasobject:
            return array
    raise InputError(
        f"{name} is a {type(leaf).__name__} that does not fit an array of numbers. "
        "Convert it, or leave it out."
    )


def describe(array: Any) -> str:
    """The dtype and shape of an array, such as `float32[8, 3]`; for anything else, its type."""
    if not hasattr(array, "dtype"):
        return type(array).__name__
    return f"{array.dtype}{list(array.shape)}"


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` has no value yet."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def place_like(new: Any, old: Any) -> Any:
    """Give a decoded leaf the sharding and the kind of memory that it came with."""
    if isinstance(old, Tracer):
        kind = jax.typeof(old)
        new = jax.sharding.reshard(new, kind.sharding) if any(kind.sharding.spec) else new
        in_place = kind.memory_space == jax.typeof(new).memory_space
        return new if in_place else jax.device_put(new, kind.memory_space)
    if not isinstance(old, jax.Array) or is_traced(new):
        return new
    moved = old.committed or new.sharding != old.sharding
    return jax.device_put(new, old.sharding) if moved else new


def keep_weak_type(new: jax.Array, old: Any) -> jax.Array:
    """Make `new` weakly typed if `old` is, so that the caller's step does not trace again."""
    if not getattr(old, "weak_type", False):
        return new
    return jnp.zeros_like(old, shape=new.shape).at[...].set(new)


def to_device_memory(array: Any) -> Any:
    """Bring an array out of pinned host memory, where nothing can be computed."""
    if isinstance(array, Tracer):
        on_host = jax.typeof(array).memory_space == jax.memory.Space.Host
    else:
        on_host = isinstance(array, jax.Array) and array.sharding.memory_kind != "device"
    return move(array, to_host=False) if on_host else array
