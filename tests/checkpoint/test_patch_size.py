"""`Patch.stored_size`, against the files that a Manager writes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from typer.testing import CliRunner

import perturbax as px
from perturbax import checkpoint
from perturbax.cli._app import app

NUM_VALUES = 256 * 512


def make_states(*, sharded=False):
    """Two states, in which `w` moves and `frozen` does not."""
    w, change, frozen = np.random.default_rng(0).standard_normal((3, 256, 512), np.float32)
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    place = NamedSharding(mesh, jax.P("x", "y")) if sharded else None
    return [
        {
            "w": jax.device_put(w + np.float32(0.01 * step) * change, place),
            "frozen": jax.device_put(frozen, place),
            "key": jax.random.key(step),
            "step": step,
            "empty": jnp.zeros(0),
        }
        for step in (0, 1)
    ]


def size(policy, old, new):
    return policy.update(policy.init(old), new)[1].stored_size(old)


@pytest.mark.parametrize(
    ("policy", "sharded"),
    [
        (checkpoint.delta(2), False),
        (checkpoint.delta(4, fraction=0.25), True),
        (checkpoint.lossless(), True),
        (checkpoint.priority(0.125, blocks="row"), True),
        (checkpoint.round_robin(0.75), False),
    ],
)
def test_it_is_the_size_of_a_managers_patch_without_headers(tmp_path, policy, sharded):
    states = make_states(sharded=sharded)
    with px.Manager(tmp_path, full_every=100, policy=policy, patch_every=1) as manager:
        for step, state in enumerate(states, 100):
            manager.save(step, state)
            manager.wait()
        output = CliRunner().invoke(app, ["inspect", str(tmp_path), "--json"]).output
    (chain,) = json.loads(output)["chains"]
    found = size(policy, *states)
    assert chain["num_patches"] == 1
    assert found > 20_000
    assert found == pytest.approx(chain["patch_bytes"], rel=0.01, abs=2000)


@pytest.mark.parametrize("bits", [2, 4])
def test_delta_takes_about_its_bits_for_each_value_that_moves(bits):
    found = size(checkpoint.delta(bits), *make_states())
    assert 8 * found / NUM_VALUES == pytest.approx(bits + 1 / 4, abs=0.3)


@pytest.mark.parametrize(
    "policy", [checkpoint.delta(2), checkpoint.lossless(), checkpoint.round_robin(0.75)]
)
def test_a_state_that_has_not_changed_takes_nothing(policy):
    state = make_states()[0]
    assert size(policy, state, state) == 0


def test_errors():
    policy, state = checkpoint.lossless(), jnp.ones(4)
    patch = policy.update(policy.init(state), state)[1]
    with pytest.raises(px.InputError, match="outside `jit`"):
        jax.jit(checkpoint.Patch.stored_size)(patch, state)
    with pytest.raises(px.InputError, match="has 2 leaves"):
        patch.stored_size([state, state])
