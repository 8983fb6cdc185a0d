"""Random masks of rows, leaves and machines, in the form that `layout.select` takes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from perturbax import layout
from perturbax.errors import InputError
from perturbax.faults.base import PyTree, floats, is_float
from perturbax.layout.leaves import Leaf, describe
from perturbax.layout.lost import shard_mask, widen
from perturbax.layout.ties import Ties, find_ties, lost_together


def groups(state: PyTree, ties: Ties | None) -> list[list[int]]:
    """The leaves that are lost together, by index: a floating-point leader, then its followers."""
    floats(state)
    pairs = jax.tree.leaves_with_path(state)
    leaves = [
        Leaf(jax.tree_util.keystr(path), np.shape(x), jnp.result_type(x), "jax")
        for path, x in pairs
    ]
    leaders = find_ties(state, leaves, ties).leaders
    found = {i: [i] for i, (_, x) in enumerate(pairs) if is_float(x) and i not in leaders}
    for follower, leader in leaders.items():
        if leader in found and (ties or is_float(pairs[follower][1])):
            found[leader].append(follower)
    return list(found.values())


def spread(state: PyTree, members: list[list[int]], masks: Sequence[jax.Array]) -> PyTree:
    """A tree in which each group's leaves have its mask, and no other leaf is lost."""
    structure = jax.tree.structure(state)
    flat: list[Any] = [np.False_] * structure.num_leaves
    for group, mask in zip(members, masks, strict=True):
        for i in group:
            flat[i] = mask
    return jax.tree.unflatten(structure, flat)


def draw_rows(key: jax.Array, state: PyTree, fraction: ArrayLike, ties: Ties | None) -> PyTree:
    members, leaves = groups(state, ties), jax.tree.leaves(state)
    shapes = [leaves[group[0]].shape[:1] for group in members]  # A scalar is one row.
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    parts = jnp.split(_subset(key, int(ends[-1]), fraction), ends[:-1])
    return spread(state, members, [x.reshape(s) for x, s in zip(parts, shapes, strict=True)])


def draw_values(key: jax.Array, state: PyTree, fraction: ArrayLike, ties: Ties | None) -> PyTree:
    members, leaves = groups(state, ties), jax.tree.leaves(state)
    masks = [
        jax.random.uniform(jax.random.fold_in(key, i), leaves[i].shape) < fraction
        for i, *_ in members
    ]
    return spread(state, members, masks)


def draw_layers(
    key: jax.Array,
    state: PyTree,
    fraction: ArrayLike,
    ties: Ties | None,
    layer: Callable[[str], Hashable] | None,
) -> PyTree:
    members, pairs = groups(state, ties), jax.tree.leaves_with_path(state)
    paths = [jax.tree_util.keystr(pairs[group[0]][0]) for group in members]
    names = [layer(path) if layer else path for path in paths]
    number = {name: i for i, name in enumerate(dict.fromkeys(names))}
    lost = _subset(key, len(number), fraction)
    return spread(state, members, [lost[number[name]] for name in names])


def _subset(key: jax.Array, size: int, fraction: ArrayLike) -> jax.Array:
    """A mask with `fraction * size` entries set, rounded up or down so as to be right on average.

    For one key, a greater fraction gives a superset.
    """
    order, rounding = jax.random.split(key)
    share = jnp.asarray(fraction).astype(float) * size
    extra = jax.random.uniform(rounding) < share - jnp.floor(share)
    count = jnp.floor(share).astype(jnp.int32) + extra.astype(jnp.int32)
    return jax.random.permutation(order, jnp.arange(size, dtype=jnp.int32)) < count


def devices_of(template: PyTree) -> list[Any]:
    """The devices that hold any of `template`, in order of id."""
    leaves = jax.tree.leaves(template)
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise InputError(
            "`template` is being traced, which hides where it lives. Pass the state from outside "
            "jit, or ShapeDtypeStructs with shardings."
        )
    shardings = [s for x in leaves if (s := getattr(x, "sharding", None)) is not None]
    if not shardings:
        raise InputError("`template` has no array on any device. Pass the sharded state.")
    return sorted({d for s in shardings for d in s.device_set}, key=lambda device: device.id)


def machine_drawer(
    template: PyTree, machines: dict[int, list[Any]], lost: Any, noun: str
) -> Callable[[jax.Array], PyTree]:
    """A function from a key to what is lost with some `machines`, each a list of devices."""
    if isinstance(lost, int | float | np.number):
        if lost not in range(len(machines) + 1):
            raise InputError(f"Cannot lose {lost} of the state's {len(machines)} {noun}s.")
        if lost < len(machines):
            return _random_drawer(template, list(machines.values()), int(lost))
        lost = list(machines)
    names = [getattr(name, "id", name) for name in lost]
    if unknown := [name for name in names if name not in machines]:
        raise InputError(f"The state is on {noun}s {sorted(machines)}, not on {unknown[0]!r}.")
    masks = layout.lost_devices(template, [device for name in names for device in machines[name]])
    return lambda key: masks


def _random_drawer(
    template: PyTree, machines: list[list[Any]], count: int
) -> Callable[[jax.Array], PyTree]:
    leaves = describe(template)
    sets = lost_together(template, leaves)
    # A machine lacks the shards that are lost when it alone survives.
    alone = [lambda device, own=frozenset(own): device not in own for own in machines]
    lacks = [np.stack([shard_mask(leaf, is_lost) for is_lost in alone], -1) for leaf in leaves]

    def draw(key: jax.Array) -> PyTree:
        dead = jax.random.permutation(key, len(machines)) < count
        masks = [jnp.all(x | jnp.broadcast_to(dead, x.shape), axis=-1) for x in lacks]
        return jax.tree.unflatten(jax.tree.structure(template), widen(masks, leaves, sets))

    return draw
