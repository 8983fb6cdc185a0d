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
    """Return the whole state, counters and keys too, to `saved`: the usual recovery.

    Args:
        saved: The state to return to.
    """
    _require("saved", saved)
    return _lose(lambda key, state: jnp.array(True), saved)


def reset(initial: PyTree, fraction: ArrayLike, *, ties: Ties | None = None) -> Fault:
    """Return a random share of the values to their initial ones.

    Args:
        initial: The state at the start of training.
        fraction: The probability with which each value is reset, independently.
        ties: Corrects which optimizer leaves go with which parameter, as in `checkpoint.Options`.
    """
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

    A row is one index of a leaf's first axis. An optimizer leaf is lost with its parameter.

    Args:
        fraction: The share of rows to lose. The count is rounded up or down at random, so that each
            row is lost with exactly this probability.
        saved: The state from which lost values are recovered, such as a running checkpoint.
        fill: What lost floats become if there is no `saved`. Other lost numbers become 0.
        ties: Corrects which optimizer leaves go with which parameter, as in `checkpoint.Options`.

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

    For layers that are stacked in one array, use `lose_blocks`.

    Args:
        fraction: The share of layers to lose.
        saved: The state from which lost values are recovered, such as a running checkpoint.
        layer: Maps a parameter's path to its layer's name. By default each parameter is a layer, so
            a weight and its bias are lost separately.
        fill: What lost floats become if there is no `saved`. Other lost numbers become 0.
        ties: Corrects which optimizer leaves go with which parameter, as in `checkpoint.Options`.
    """
    check_range("fraction", fraction, 0, 1)
    return _lose(
        lambda key, state: units.draw_layers(key, state, fraction, ties, layer), saved, fill
    )


def lose_devices(
    template: PyTree, devices: int | Sequence[Any], saved: PyTree = None, *, fill: float = 0.0
) -> Fault:
    """Lose the shards that have no replica outside some devices.

    Leaves that may be partners in an optimizer lose the same places, as with `layout.lost_devices`.

    Args:
        template: Says where the state lives, which `jit` hides. Pass the state from outside `jit`,
            or `ShapeDtypeStruct`s with shardings.
        devices: A list of devices or their ids, or a number of devices to draw at random.
        saved: The state from which lost values are recovered, such as a running checkpoint.
        fill: What lost floats become if there is no `saved`. Other lost numbers become 0.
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
    """Lose the shards that have no replica outside some hosts.

    Args:
        template: Says where the state lives, which `jit` hides. Pass the state from outside `jit`,
            or `ShapeDtypeStruct`s with shardings.
        hosts: A list of hosts' indices, or a number of hosts to draw at random.
        saved: The state from which lost values are recovered, such as a running checkpoint.
        devices_per_host: By default a host is a process, with all its devices. With this, each run
            of so many devices stands for a host, so that one process can simulate several.
        fill: What lost floats become if there is no `saved`. Other lost numbers become 0.
    """
    if devices_per_host is not None:
        whole_number("devices_per_host", devices_per_host, 1)
    machines = collections.defaultdict(list)
    for i, device in enumerate(units.devices_of(template)):
        machines[i // devices_per_host if devices_per_host else device.process_index].append(device)
    return _lose_machines(template, dict(machines), hosts, "host", saved, fill)


def stale(history: PyTree, *, ties: Ties | None = None) -> Fault:
    """Read each parameter at a random age: its current value, or one from `history`.

    Args:
        history: A tree like the state, with a leading axis of earlier values. `staleness` keeps
            one.
        ties: Corrects which optimizer leaves go with which parameter, as in `checkpoint.Options`.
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
