"""Masks of what was lost, and choosing between two states by them."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from perturbax.errors import InputError
from perturbax.layout.boxes import box_shape, holders
from perturbax.layout.leaves import Leaf, PyTree, describe, key_data, like_keys, move
from perturbax.layout.ties import lost_together


def lost_devices(state: PyTree, devices: Iterable[Any]) -> PyTree:
    """Make masks, with one entry for each shard, of what a state loses when devices die.

    A shard that has a replica elsewhere is not lost, nor is a leaf on the host. But leaves that may
    be partners in an optimizer lose the same places, even if they are split differently.

    Args:
        state: A pytree of sharded arrays.
        devices: The dead devices, as objects or ids.
    """
    ids = {getattr(device, "id", device) for device in devices}
    if unknown := ids - {device.id for device in jax.devices()}:
        raise InputError(f"No device has the id {min(unknown)}. Pass items of `jax.devices()`.")
    return _lost(state, lambda device: device.id in ids)


def lost_hosts(state: PyTree, processes: Iterable[int]) -> PyTree:
    """Make the masks of `lost_devices` for all the devices of some processes.

    Args:
        state: A pytree of sharded arrays.
        processes: The indices of the dead processes.
    """
    indices = set(processes)
    if unknown := indices - set(range(jax.process_count())):
        raise InputError(
            f"There is no process {min(unknown)}: this job has {jax.process_count()}. To simulate "
            "the loss of a host in one process, pass its devices to `lost_devices`."
        )
    return _lost(state, lambda device: device.process_index in indices)


def _lost(state: PyTree, is_lost: Callable[[Any], bool]) -> PyTree:
    leaves = describe(state)
    masks = [shard_mask(leaf, is_lost) for leaf in leaves]
    masks = widen(masks, leaves, lost_together(state, leaves))
    return jax.tree.unflatten(jax.tree.structure(state), masks)


def widen(masks: Sequence[Any], leaves: Sequence[Leaf], sets: Iterable[list[int]]) -> list[Any]:
    """`masks`, which may be traced, such that the leaves of each set lose the same places.

    An old first moment with a new second one, or the reverse, makes Adam's next step explode.
    """
    masks = list(masks)
    for some in sets:
        own, shapes = [masks[i] for i in some], [leaves[i].shape for i in some]
        if len(set(shapes)) == 1:
            grid = tuple(map(int, np.lcm.reduce([mask.shape for mask in own])))
            union = functools.reduce(operator.or_, (_spread(mask, grid) for mask in own))
            own = [union] * len(some)
        elif len(set(map(_cuts, own, shapes))) == 1:  # As a matrix and its rows' means may be.
            union = functools.reduce(operator.or_, (mask.ravel() for mask in own))
            own = [union.reshape(mask.shape) for mask in own]
        else:
            union = functools.reduce(operator.or_, (mask.any() for mask in own))
            own = [mask | union.reshape((1,) * mask.ndim) for mask in own]
        for i, mask in zip(some, own, strict=True):
            masks[i] = mask
    return masks


def _cuts(mask: Any, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """The length of each axis that `mask` cuts, and into how many parts."""
    return tuple((n, parts) for n, parts in zip(shape, mask.shape, strict=True) if parts > 1)


def shard_mask(leaf: Leaf, is_lost: Callable[[Any], bool]) -> np.ndarray:
    """For each shard of one leaf, whether all the devices that hold it are lost."""
    if leaf.sharding is None or 0 in leaf.shape:
        return np.zeros((1,) * len(leaf.shape), bool)
    shards = holders(leaf.sharding, leaf.shape)
    size = box_shape(next(iter(shards)))
    mask = np.zeros([n // step for n, step in zip(leaf.shape, size, strict=True)], bool)
    for box, devices in shards.items():
        place = tuple(start // step for (start, _), step in zip(box, size, strict=True))
        mask[place] = all(map(is_lost, devices))
    return mask


def select(mask: PyTree, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Take values from `on_true` where `mask` is set, and the rest from `on_false`.

    Args:
        mask: A tree of boolean arrays, or a prefix of one. Each array covers the leading dimensions
            of its leaf, and cuts each into as many equal parts as it has entries there: shape `()`
            is the whole leaf, `(num_rows,)` its rows, and `(4, 2)` the shards of a 4 x 2 mesh.
        on_true: The pytree that gives the values where `mask` is true.
        on_false: A pytree of the same structure and shapes, which gives the others.
    """
    return jax.tree.map_with_path(
        _select_leaf, jax.tree.broadcast(mask, on_false), on_true, on_false
    )


def _select_leaf(path: Any, mask: Any, a: Any, b: Any) -> Any:
    name, shape, grid = f"state{jax.tree_util.keystr(path)}", np.shape(b), np.shape(mask)
    if np.shape(a) != shape:
        raise InputError(f"{name} has shapes {np.shape(a)} and {shape}. Pass two like states.")
    if (
        jnp.result_type(mask) != np.bool_
        or len(grid) > len(shape)
        or any(
            n % max(parts, 1) or (n and not parts) for parts, n in zip(grid, shape, strict=False)
        )
    ):
        raise InputError(
            f"A mask of {jnp.result_type(mask)}{list(grid)} does not fit {name} of shape {shape}. "
            "Pass booleans, with sizes that divide the leaf's leading dimensions."
        )
    if 0 in shape:
        return b
    if not any(isinstance(x, jax.Array) for x in (a, b)) and not isinstance(mask, Tracer):
        chosen = np.where(_spread(np.asarray(mask), shape), a, b)  # JAX would narrow 64 bits.
        return chosen if isinstance(b, np.ndarray) else type(b)(chosen)
    if isinstance(b, jax.Array) and not isinstance(b, Tracer):
        if describe(b)[0].offloaded:
            sharding = b.sharding
            a, b = move(a, to_host=False), move(b, to_host=False)
            return jax.device_put(_where(mask, a, b), sharding)
        if b.committed:  # On auto axes the compiler may shard the result otherwise.
            return jax.device_put(_where(mask, a, b), b.sharding)
    return _where(mask, a, b)


@jax.jit
def _where(mask: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    data = key_data(b)
    # A TPU would pad axes of length 1 to whole tiles, so they are left out until the end.
    axes = [axis for axis, parts in enumerate(mask.shape) if parts != 1]
    mask = _spread(mask.squeeze(), tuple(data.shape[axis] for axis in axes))
    # On an explicit mesh, `where` needs the mask sharded like the leaf.
    mask = jax.lax.broadcast_in_dim(mask, data.shape, axes) | jnp.zeros_like(data, bool)
    return like_keys(jnp.where(mask, key_data(a), data), b.dtype)


def _spread(mask: Any, shape: tuple[int, ...]) -> Any:
    """`mask` repeated so that it broadcasts to `shape`."""
    for axis in reversed(range(mask.ndim)):  # So that no large array has a short last axis.
        if (parts := mask.shape[axis]) not in (1, shape[axis]):
            mask = mask.repeat(shape[axis] // parts, axis)
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
