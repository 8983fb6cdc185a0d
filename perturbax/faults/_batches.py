"""Faults of a batch: a pytree whose arrays have one example at each index of their first axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from perturbax import layout
from perturbax.errors import InputError
from perturbax.faults.base import Fault, PyTree, cast_like, check_range, is_float, widen


def nan_batch(fraction: ArrayLike = 1.0) -> Fault:
    """Turn every float of some of a batch's examples into NaN.

    Args:
        fraction: The probability with which each example is struck, independently.

    >>> batch = nan_batch()(jax.random.key(0), {"x": jnp.ones(2), "label": jnp.arange(2)})
    >>> batch["x"].tolist(), batch["label"].tolist()
    ([nan, nan], [0, 1])
    """
    check_range("fraction", fraction, 0, 1)

    def damage(x: Any) -> Any:
        return jnp.full_like(x, jnp.nan) if is_float(x) else x

    def fault(key: jax.Array, batch: PyTree) -> PyTree:
        if not any(is_float(x) and x.ndim for x in jax.tree.leaves(batch)):
            raise InputError(
                "The batch has no array of floats, so it cannot hold NaN. Add one, such as the "
                "examples' weights in the loss, or use `faults.poison_batch`."
            )
        return _damage_examples(key, batch, fraction, damage)

    return fault


def poison_batch(fraction: ArrayLike = 1.0, *, scale: ArrayLike = 100.0) -> Fault:
    """Make some of a batch's examples wrong, with values that a check for NaN lets through.

    Their floats are multiplied by `scale`, as by a mistake of units, up to their type's largest.
    Their integers become the greatest in the array: one label for all, or one token repeated.

    Args:
        fraction: The probability with which each example is struck, independently.
        scale: The factor for floats.

    >>> batch = poison_batch()(jax.random.key(0), {"x": jnp.ones(2), "label": jnp.arange(2)})
    >>> batch["x"].tolist(), batch["label"].tolist()
    ([100.0, 100.0], [1, 1])
    """
    check_range("fraction", fraction, 0, 1)
    check_range("scale", scale, 0)

    def damage(x: Any) -> Any:
        if is_float(x):
            wide, most = widen(x), float(jnp.finfo(jnp.result_type(x)).max)
            return cast_like(jnp.clip(wide * jnp.asarray(scale).astype(wide.dtype), -most, most), x)
        if jnp.issubdtype(x.dtype, jnp.integer):
            return jnp.zeros_like(x) + jnp.max(x)
        return x

    return lambda key, batch: _damage_examples(key, batch, fraction, damage)


def _damage_examples(
    key: jax.Array, batch: PyTree, fraction: ArrayLike, damage: Callable[[Any], Any]
) -> PyTree:
    """`batch`, with the same examples of each array taken from `damage(array)`."""
    leaves, structure = jax.tree.flatten(batch)
    arrays = {i: x for i, x in enumerate(leaves) if np.ndim(x) and np.size(x)}
    sizes = sorted({len(x) for x in arrays.values()})
    if len(sizes) != 1:
        raise InputError(
            f"The batch's arrays have first axes of lengths {sizes}. They must have one length, "
            "the number of examples. Confine the fault to such arrays with `faults.on`."
        )
    struck = jax.random.uniform(key, sizes) < jnp.asarray(fraction).astype(float)
    masks, damaged = dict.fromkeys(arrays, struck), jax.tree.map(damage, arrays)
    arrays = layout.select(masks, damaged, arrays)
    return jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
