"""What goes into a Manager comes back, from every source and on any mesh."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState
from runs import Killed
from states import assert_same_bits, assert_same_types, make_mesh, normal, put, small, zoo

from perturbax.checkpoint import apply, delta, priority, round_robin


def abstract(state):
    def describe(x):
        if not (isinstance(x, jax.Array) and x.committed):
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    return jax.tree.map(describe, state)


def replayed(policy, states):
    """The running checkpoint by the pure transforms, with no storage involved."""
    carry, saved = policy.init(states[0]), states[0]
    for state in states[1:]:
        carry, patch = policy.update(carry, state)
        saved = apply(saved, patch)
    return saved


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize("source", ["full", "local"])
def test_every_kind_of_leaf_comes_back_as_it_was(tmp_path, kind, in_context, source):
    mesh = make_mesh(kind=kind)
    state, template = zoo(1, mesh), abstract(zoo(0, mesh))
    options = {"full_every": 5, "local_dir": tmp_path / "local" if source == "local" else None}
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        with Killed(tmp_path / "run", **options) as manager:
            manager.save(1, state, extra={"position": 7})
        restored, report = Killed(tmp_path / "run", **options).restore(template)
    assert (report.step, report.source, report.exact) == (1, source, True)
    assert (report.extra, report.extras) == ({"position": 7}, ({"position": 7},))
    assert_same_bits(restored, state)
    assert_same_types(restored, state)


@pytest.mark.parametrize(
    "policy", [priority(1 / 2), delta(2, offload=True)], ids=["priority", "delta"]
)
def test_patches_replay_to_the_same_bits_on_any_mesh(tmp_path, policy):
    states = [zoo(step, make_mesh(kind="explicit")) for step in range(4)]
    manager = lambda: Killed(tmp_path, full_every=100, policy=policy, patch_every=1)  # noqa: E731
    with manager() as writer:
        for step, state in enumerate(states):
            writer.save(step, state)
    expected = replayed(policy, states)
    for mesh in make_mesh(), make_mesh((2, 2), "explicit"), None:
        template = zoo(9, mesh)
        restored, report = manager().restore(template)
        assert (report.step, report.source, report.exact) == (3, "patches", False)
        assert_same_bits(restored, expected)
        assert_same_types(restored, template)


@pytest.mark.parametrize(
    "policy",
    [
        priority(1 / 4, scope="global", reference="copy", blocks="row"),
        round_robin(1 / 2, blocks="leaf"),
        delta(1, fraction=1 / 2, blocks="row"),
        delta(4, offload=True),
        delta(2, fraction=1 / 3, blocks="row", offload=True),
        priority(1 / 3, offload=True),
        priority(1 / 2, scope="global", reference="copy", blocks="row", offload=True),
    ],
)
def test_stored_patches_match_the_pure_replay(tmp_path, policy):
    states = [small(step, make_mesh()) for step in range(4)]
    with Killed(tmp_path, full_every=100, policy=policy, patch_every=1) as manager:
        for step, state in enumerate(states):
            manager.save(step, state)
        assert_same_bits(manager.restore(small(0))[0], replayed(policy, states))


def test_plain_orbax_restores_a_full_checkpoint(tmp_path):
    state = zoo(1, make_mesh())
    with Killed(tmp_path, full_every=5) as manager:
        manager.save(5, state)
    state["empty"] = None  # Orbax has no way to hold it.
    state["numpy"] = tuple(map(np.asarray, state["numpy"]))  # Its templates take no NumPy scalars.
    with ocp.CheckpointManager(tmp_path) as plain:
        assert plain.latest_step() == 5
        assert_same_bits(plain.restore(5, args=ocp.args.StandardRestore(state)), state)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("devices", [[0, 1, 2, 3, 4, 5, 6, 7], [3, 1, 2, 0]])
def test_plain_orbax_needs_no_template_even_for_shards_of_several_chunks(tmp_path, devices):
    mesh = jax.sharding.Mesh(np.array(jax.devices())[devices].reshape(-1, 2), ("x", "y"))
    state = {"w": put(normal(0, 6, 1024, 512), mesh, None, "x"), "rest": [np.arange(3), {}, 7]}
    state["key"] = jax.random.key(1)
    with Killed(tmp_path, full_every=5) as manager:
        manager.save(5, state)
        assert_same_bits(manager.restore(state)[0], state)
    with ocp.CheckpointManager(tmp_path) as plain:
        restored = plain.restore(5, args=ocp.args.StandardRestore())
    assert_same_bits(restored, state)
    assert restored["w"].sharding == state["w"].sharding


@pytest.mark.parametrize(
    "state",
    [
        {"a.b": np.ones(3), "a": {"b": np.zeros(3)}},
        {"a/b": np.ones(2), "": np.zeros(1), "..": np.ones(1), "é ñ": np.arange(3)},
        np.arange(5.0),
    ],
    ids=["dotted", "odd names", "bare array"],
)
def test_trees_that_orbax_alone_mishandles(tmp_path, state):
    with Killed(tmp_path, full_every=5) as manager:
        manager.save(1, state)
        assert_same_bits(manager.restore(jax.tree.map(np.empty_like, state))[0], state)


OPTIMIZERS = {
    "masked": optax.masked(optax.adam(1e-2), {"kernel": True, "bias": False}),
    "multi-steps": optax.MultiSteps(optax.adam(1e-2), 2),
    "hyperparams": optax.inject_hyperparams(optax.adamw)(1e-2),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=16),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_linen_run_goes_on_with_the_same_draws_and_no_retrace(tmp_path, optimizer):
    model, x, traces = linen.Dense(32), normal(0, 8, 32), []

    def fresh():
        params = model.init(jax.random.key(0), x)["params"]
        return TrainState.create(apply_fn=None, params=params, tx=optimizer), jax.random.key(1)

    @jax.jit
    def step(state):
        traces.append(None)
        train, (key, draw) = state[0], jax.random.split(state[1])
        dropped = jnp.where(jax.random.bernoulli(draw, 0.5, x.shape), x, 0)
        grads = jax.grad(lambda p: jnp.sum(model.apply({"params": p}, dropped) ** 2))(train.params)
        return train.apply_gradients(grads=grads), key

    options = {"full_every": 100, "policy": priority(1), "patch_every": 1}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        with Killed(tmp_path, **options) as manager:
            state, _ = manager.restore(fresh())
            for i in range(1, 5):
                manager.save(i, state := step(state))
        num_traces = len(traces)
        restored, report = Killed(tmp_path, **options).restore(fresh())
        assert report.step == restored[0].step == 4
        assert_same_bits(step(restored), step(state))
    assert len(traces) == num_traces


def test_an_nnx_state_is_saved_as_it_was_at_the_call(tmp_path, nnx):
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    with Killed(tmp_path, full_every=5) as manager:
        manager.save(1, nnx.state(model))
        model.kernel[...] += 1
        nnx.update(model, manager.restore(nnx.state(model))[0])
    np.testing.assert_array_equal(model.kernel[...], before)


@pytest.mark.parametrize("local", [False, True])
def test_the_state_may_be_donated_or_overwritten_at_once(tmp_path, local):
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    mesh = make_mesh()
    state = {"w": put(np.zeros((256, 256), np.float32), mesh, "x"), "host": np.zeros(4)}
    options = {"full_every": 4, "policy": priority(1), "local_dir": tmp_path if local else None}
    options |= {"patch_every": 1, "keep": 9}
    with Killed(tmp_path / "run", **options) as manager:
        for step in range(7):
            manager.save(step, state)
            state["w"] = bump(state["w"])
            state["host"] += 1
        for step in 4, 6:
            restored, _ = manager.restore(state, step=step)
            assert all(np.all(x == step) for x in restored.values())
            # Replicas must not share memory with each other.
            assert all(np.all(s.data == step + 1) for s in bump(restored["w"]).addressable_shards)


def test_a_change_of_sharding_starts_a_new_chain(tmp_path):
    with Killed(tmp_path, full_every=100, policy=delta(2), patch_every=1) as manager:
        manager.save(1, small(1))
        manager.save(2, small(2, make_mesh()))
        restored, report = manager.restore(small(0))
    assert report.source == "full"
    assert_same_bits(restored, small(2))
