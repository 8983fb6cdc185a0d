"""Leaves of many shapes share the quantiser's programs, and do not affect each other."""

import contextlib

import jax
import numpy as np
import pytest
from states import assert_same_bits, make_mesh, normal, put

import perturbax as px
from perturbax.checkpoint import apply, delta, priority

# In blocks on each of 2 devices, of which a run takes 1,024: spans of every kind, and padding.
HEIGHTS = 3, 1200, 7, 500, 41, 2


def uneven(step, mesh):
    def drift(n, *shape):
        return put(normal(n, *shape) + np.float32(0.01) * normal(step, *shape), mesh, "x")

    # In the tree, a leaf with narrower blocks lies between the others.
    return [drift(n, 2 * rows, 192 if rows == 7 else 256) for n, rows in enumerate(HEIGHTS)]


@contextlib.contextmanager
def compiling():
    names = []

    def note(event, _, fun_name="", **__):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_every_block_gets_its_own_change():
    mesh, policy = make_mesh((2, 1)), delta(2)
    old, new = uneven(1, mesh), uneven(2, mesh)
    _, patch = policy.update(policy.init(old), new)
    for actual, expected in zip(apply(old, patch), new, strict=True):
        # Changes have a deviation of 0.014, of which the best four levels leave 34%.
        errors = np.asarray(actual) - np.asarray(expected)
        assert np.sqrt(np.mean(errors**2, axis=1)).max() < 0.01


def test_chains_of_any_length_replay_with_one_program_for_each_width(tmp_path):
    mesh, policy, expected = make_mesh((2, 1)), delta(2), {}
    offloaded = delta(2, offload=True)
    with px.Manager(tmp_path, full_every=100, policy=offloaded, patch_every=1) as manager:
        manager.save(0, saved := uneven(0, mesh))
        carry = policy.init(saved)
        for step in range(1, 12):
            manager.save(step, state := uneven(step, mesh))
            carry, patch = policy.update(carry, state)
            saved = jax.block_until_ready(apply(saved, patch))
            expected |= {step: saved} if step in (2, 9, 11) else {}
        with compiling() as names:
            for step, state in expected.items():
                assert_same_bits(manager.restore(saved, step=step)[0], state)
    assert 1 <= names.count("jit(decode)") <= 2


@pytest.mark.parametrize(
    "policy", [delta(2), delta(2, fraction=1 / 4), priority(1 / 4)], ids=["all", "some", "exact"]
)
def test_pieces_that_move_in_every_way_replay_as_on_the_devices(tmp_path, policy):
    """A leaf of three pieces and a bit, in which runs move wholly, in a few rows or not at all."""

    def moved(x, step):
        rng, x = np.random.default_rng(step), x.copy()
        shares = np.roll([1, 1, 0, 0, 0.01, 0, 0.5], 2 * step).repeat(1024)[: len(x)]
        ids = np.flatnonzero(rng.random(len(x)) < shares)
        x[ids] += np.float32(0.01) * normal(step, len(ids), 256)
        return x

    saved = state = {"large": normal(0, 6200, 256), "small": normal(1, 40, 256)}
    carry = policy.init(saved)
    with px.Manager(tmp_path, full_every=9, policy=policy, patch_every=1) as manager:
        manager.save(0, state)
        for step in 1, 2, 3:
            state = {name: moved(x, step) for name, x in state.items()}
            state["large"][[1500, 6199], 3] = 0.5 if step == 2 else np.inf  # Such rows are exact.
            manager.save(step, state)
            carry, patch = policy.update(carry, state)
            saved = jax.block_until_ready(apply(saved, patch))
        assert_same_bits(manager.restore(state, step=3)[0], saved)


def test_a_manager_compiles_the_quantiser_once_for_each_width(tmp_path):
    state = lambda step: [normal(step, n, 160) for n in (3, 5, 9, 11, 13)]  # noqa: E731
    with (
        compiling() as names,
        px.Manager(tmp_path, full_every=9, policy=delta(4), patch_every=1) as manager,
    ):
        for step in range(3):
            manager.save(step, state(step))
    assert names.count("jit(code)") == 1
