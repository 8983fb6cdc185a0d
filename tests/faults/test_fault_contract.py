"""What every fault and injector promises, whatever it does to the values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from perturbax import checkpoint, faults

KEYS = jax.random.split(jax.random.key(0))


def make_state(kind=None, offset=0):
    state = {
        "w": jnp.arange(32.0).reshape(8, 4) / 7 + offset,
        "b": (jnp.arange(4.0) + offset).astype(jnp.bfloat16),
        "count": jnp.array(3 + offset, jnp.int32),
        "key": jax.random.key(offset),
        "empty": jnp.zeros((0, 8)),
    }
    if kind is None:
        return state
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(kind,) * 2)
    specs = {"w": jax.P("x", "y"), "b": jax.P("x")}
    return {
        k: jax.device_put(x, NamedSharding(mesh, specs.get(k, jax.P()))) for k, x in state.items()
    }


FAULTS = {
    "random": lambda old: faults.random(2.0),
    "adversarial": lambda old: faults.adversarial(2.0, old),
    "reset": lambda old: faults.reset(old, 0.5),
    "reduce_precision": lambda old: faults.reduce_precision(2),
    "stale": lambda old: faults.stale(jax.tree.map(lambda x: jnp.stack([x] * 5), old)),
    "rollback": faults.rollback,
    "lose_blocks": lambda old: faults.lose_blocks(0.5, old),
    "lose_layers": lambda old: faults.lose_layers(0.5, fill=-1.0),
    "lose_devices": lambda old: faults.lose_devices(old, min(2, len(old["w"].devices())), old),
    "lose_hosts": lambda old: faults.lose_hosts(old, 1, old, devices_per_host=4),
    "flip_bits": lambda old: faults.flip_bits(3, bits=range(4, 7)),
    "chain": lambda old: faults.chain(faults.rollback(old), faults.reduce_precision(8)),
    "on": lambda old: faults.on(lambda state: state["w"], faults.reduce_precision(1)),
}


def numbers(state):
    state = {**state, "key": jax.random.key_data(state["key"])}
    return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(state)])


@functools.cache
def eager(name):
    """What the fault does with each of `KEYS`, on one device and outside jit."""
    fault = FAULTS[name](make_state())
    return [numbers(fault(key, make_state(offset=10))) for key in KEYS]


@pytest.mark.parametrize("name", FAULTS)
def test_eager_scan_and_vmap_agree_and_trace_once(name):
    state, fault = make_state(offset=10), FAULTS[name](make_state())
    traces = []

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def scanned(key, state):
        traces.append(key)
        return jax.lax.scan(lambda state, key: (fault(key, state), None), state, key[None])[0]

    for order in np.array([[0, 1], [1, 0]]):
        batch = scanned(KEYS[order], state)
        for place, i in enumerate(order):
            found = numbers(jax.tree.map(lambda x, place=place: x[place], batch))
            assert (found != numbers(state)).any()
            np.testing.assert_allclose(found, eager(name)[i], rtol=1e-5)
    assert len(traces) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", FAULTS)
def test_shardings_and_dtypes_survive(name, kind):
    state = make_state(kind, offset=10)
    damaged = jax.jit(FAULTS[name](make_state(kind)))(KEYS[0], state)
    for leaf in "w", "b", "count":
        assert damaged[leaf].dtype == state[leaf].dtype
        assert damaged[leaf].sharding.is_equivalent_to(state[leaf].sharding, state[leaf].ndim)
    if name not in ("lose_devices", "lose_hosts"):
        np.testing.assert_allclose(numbers(damaged), eager(name)[0], rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_eager_noise_keeps_the_sharding(kind):
    state = make_state(kind)
    damaged = faults.random(1.0)(KEYS[0], state)
    assert damaged["w"].sharding.is_equivalent_to(state["w"].sharding, 2)


INJECTORS = {
    "inject": faults.inject(faults.random(5.0), faults.at_step(9)),
    "crash": faults.crash(
        faults.at_step(9),
        every=2,
        policy=checkpoint.priority(
            0.25, scope="global", reference="copy", blocks="row", exact_below=0
        ),
        recover=lambda saved: faults.lose_blocks(0.5, saved),
    ),
    "staleness": faults.staleness(2),
}


@functools.cache
def costs(name, kind):
    return faults.run_trials(
        KEYS[0],
        {"w": make_state(kind)["w"]},
        lambda key, state: {"w": 0.9 * state["w"]},
        INJECTORS[name],
        loss=lambda state: jnp.sum(state["w"] ** 2),
        target=0.1,
        max_steps=99,
        num_trials=3,
    ).costs


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, AxisType.Explicit) for name in INJECTORS), ("crash", AxisType.Auto)],
)
def test_trials_run_on_a_sharded_state(name, kind):
    assert costs(name, kind).all()
    np.testing.assert_allclose(costs(name, kind), costs(name, None), atol=1e-3)
