"""Faults that replace part of the state with older values, or with nothing.

An optimizer leaf is lost with the parameter that it mirrors, as a policy saves it; `ties` corrects
that as it does for a policy. `saved` is a state to recover from, such as a running checkpoint.
Without it, lost floats become `fill` and other lost numbers become 0.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from perturbax import checkpoint, layout
from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.faults import units
from perturbax.faults.base import Fault, PyTree, check_like, check_range, is_float
from perturbax.layout.ties import Ties
from perturbax.layout.words import is_key


def rollback(saved: PyTree) -> Fault:
    """Return the whole state, counters and keys too, to `saved`: the usual recovery."""
    _require("saved", saved)
    return _lose(lambda key, state: jnp.array(True), saved)


def reset(initial: PyTree, fraction: ArrayLike, *, ties: Ties | None = None) -> Fault:
    """Return each value to its `initial` one, independently, with probability `fraction`."""
    _require("initial", initial)
    check_range("fraction", fraction, 0, 1)
    return _lose(
        lambda key, state: units.draw_values(key, state, fraction, ties), initial, name="initial"
    )


def lose_blocks(
    fraction: ArrayLike,
    saved: PyTree = None,
    *,
    fill: float = 0.0,
    ties: Ties | None = None,
) -> Fault:
    """Lose a uniformly random `fraction` of all the state's rows, recovering them from `saved`.

    A row is one index of a leaf's first axis. The count is rounded up or down at random, so that
    each row is lost with probability exactly `fraction`. Without `saved`, lost floats become
    `fill`. An optimizer leaf is lost with its parameter, unless `ties` says otherwise.

    >>> state, saved = jnp.ones((4, 2)), jnp.zeros((4, 2))
    >>> float(lose_blocks(1 / 4, saved)(jax.random.key(0), state).sum())
    6.0
    """
    check_range("fraction", fraction, 0, 1)
    return _lose(lambda key, state: units.draw_rows(key, state, fraction, ties), saved, fill)


def lose_layers(
    fraction: ArrayLike,
    saved: PyTree = None,
    *,
    layer: Callable[[str], Hashable] | None = None,
    fill: float = 0.0,
    ties: Ties | None = None,
) -> Fault:
    """Lose a uniformly random `fraction` of the layers, recovering them from `saved`.

    `layer` maps a parameter's path to its layer's name; by default each parameter is a layer, so
    a weight and its bias are lost apart. For layers stacked in one array, use `lose_blocks`.
    """
    check_range("fraction", fraction, 0, 1)
    return _lose(
        lambda key, state: units.draw_layers(key, state, fraction, ties, layer), saved, fill
    )


def lose_devices(
    template: PyTree, devices: int | Sequence[Any], saved: PyTree = None, *, fill: float = 0.0
) -> Fault:
    """Lose the shards that only `devices` hold: that many drawn at random, or those listed.

    `template` tells where the state lives, which jit hides: pass the state from outside jit, or
    `ShapeDtypeStruct`s with shardings. Leaves that may be partners in an optimizer lose the same
    places, as with `layout.lost_devices`.
    """
    machines = {device.id: [device] for device in units.devices_of(template)}
    return _lose_machines(template, machines, devices, "device", saved, fill)


def lose_hosts(
    template: PyTree,
    hosts: int | Sequence[int],
    saved: PyTree = None,
    *,
    devices_per_host: int | None = None,
    fill: float = 0.0,
) -> Fault:
    """Lose the shards that only `hosts` hold: that many drawn at random, or those listed.

    A host is a process, with all its devices. With `devices_per_host`, each run of that many
    devices stands for a host, so that one process can simulate several. `template` is as for
    `lose_devices`.
    """
    if devices_per_host is not None:
        whole_number("devices_per_host", devices_per_host, 1)
    machines = collections.defaultdict(list)
    for i, device in enumerate(units.devices_of(template)):
        machines[i // devices_per_host if devices_per_host else device.process_index].append(device)
    return _lose_machines(template, dict(machines), hosts, "host", saved, fill)


def stale(history: PyTree, *, ties: Ties | None = None) -> Fault:
    """Read each parameter at a random age: its current value, or one from `history`.

    `history` is like the state, with a leading axis of earlier values. `staleness` keeps one.
    """

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        check_like("history", history, state, stacked=True)
        members = units.groups(state, ties)
        depth = len(jax.tree.leaves(history)[0])
        ages = jax.random.randint(key, (len(members),), 0, depth + 1)
        for i in range(depth):
            old = jax.tree.map(lambda x, i=i: x[i], history)
            state = layout.select(units.spread(state, members, list(ages == i)), old, state)
        return state

    return fault


def _require(name: str, state: PyTree) -> None:
    if state is None:
        raise InputError(f"`{name}` is None. Pass the state to return to.")


def _lose_machines(
    template: PyTree,
    machines: dict[int, list[Any]],
    lost: Any,
    noun: str,
    saved: PyTree,
    fill: float,
) -> Fault:
    draw = units.machine_drawer(template, machines, lost, noun)
    # Only shapes are kept: the template's buffers may be donated later.
    shapes = jax.eval_shape(lambda x: x, template)

    def masks(key: jax.Array, state: PyTree) -> PyTree:
        check_like("template", shapes, state)
        return draw(key)

    return _lose(masks, saved, fill)


def _lose(
    masks: Callable[[jax.Array, PyTree], PyTree],
    saved: PyTree,
    fill: float = 0.0,
    name: str = "saved",
) -> Fault:
    def blank(x: Any) -> Any:
        if not hasattr(x, "dtype") or is_key(x.dtype):
            return x
        return jnp.full_like(x, fill if is_float(x) else 0)

    def fault(key: jax.Array, state: PyTree) -> PyTree:
        source = jax.tree.map(blank, state) if saved is None else saved
        check_like(name, source, state)
        return checkpoint.partial_restore(state, source, masks(key, state))

    return fault
