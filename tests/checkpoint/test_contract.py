"""What every policy promises."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from padding import bloated
from states import assert_same_bits, assert_same_types, make_mesh, normal, put, small, zoo

import perturbax as px
from perturbax.checkpoint import apply, delta, lossless, priority, random, round_robin

POLICIES = {
    "priority": priority(1 / 4),
    "priority-global-copy": priority(1 / 4, scope="global", reference="copy"),
    "priority-rows": priority(1 / 4, blocks="row"),
    "round-robin": round_robin(1 / 4),
    "random": random(1 / 4),
    "delta": delta(2),
    "lossless": lossless(),
    "delta-fraction-offloaded": delta(4, fraction=1 / 4, offload=True),
}
every_policy = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)


@every_policy
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_jit_matches_eager_traces_once_and_gathers_nothing(policy, kind):
    mesh = make_mesh(kind=kind)
    traces = []

    def step(carry, saved, state):
        traces.append(None)
        carry, patch = policy.update(carry, state)
        return carry, apply(saved, patch)

    jitted = jax.jit(step)
    eager = fast = policy.init(small(0, mesh)), small(0, mesh)
    for i in 1, 2, 3:
        eager, fast = step(*eager, small(i, mesh)), jitted(*fast, small(i, mesh))
        assert_same_bits(fast[1], eager[1])
        assert_same_types(eager[1], small(i, mesh))
        assert_same_types(fast[1], small(i, mesh))
    assert len(traces) == 3 + 1
    assert not np.array_equal(fast[1]["w"], small(0)["w"])
    program = jitted.lower(*fast, small(0, mesh)).compile().as_text()
    # Global ranking gathers one count from each device.
    assert set(re.findall(r"= (\S+?)\{\S* all-gather", program)) <= {"s32[8]"}


@every_policy
def test_vmap_and_scan_match_a_loop(policy):
    def run(states):
        def step(both, state):
            carry, patch = policy.update(both[0], state)
            return (carry, apply(both[1], patch)), None

        return jax.lax.scan(step, (policy.init(states[0]), states[0]), states[1:])[0][1]

    if policy is POLICIES["delta-fraction-offloaded"]:
        policy = delta(4, fraction=1 / 4)
    runs = jnp.asarray(normal(0, 2, 3, 8, 256))
    for states, batched in zip(runs, jax.jit(jax.vmap(run))(runs), strict=True):
        carry, saved = policy.init(states[0]), states[0]
        for state in states[1:]:
            carry, patch = policy.update(carry, state)
            saved = apply(saved, patch)
        assert_same_bits(batched, saved)


@pytest.mark.parametrize(
    ("policy", "kind"),
    [
        (priority(1 / 2), "explicit"),
        (priority(1 / 2, reference="copy", blocks="row"), "auto"),
        (round_robin(1 / 2, blocks="leaf"), "explicit"),
    ],
)
def test_two_halves_save_every_kind_of_leaf_exactly(policy, kind):
    mesh = make_mesh(kind=kind)
    saved, state = zoo(0, mesh), zoo(1, mesh)
    carry = policy.init(saved)
    for _ in range(2):
        carry, patch = policy.update(carry, state)
        saved = apply(saved, patch)
    assert_same_bits(saved, state)
    assert_same_types(saved, state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("policy", ["delta", "priority", "round-robin"])
def test_a_tpu_would_not_pad_any_large_array(policy, dtype):
    policy, w = POLICIES[policy], jax.ShapeDtypeStruct((8192, 1024), dtype)
    state = {"params": w, "mu": w, "nu": w, "other": w}
    carry = jax.eval_shape(policy.init, state)
    assert bloated(policy.update, carry, state) == []
    assert bloated(apply, state, jax.eval_shape(policy.update, carry, state)[1]) == []


def test_delta_is_applied_in_place_to_a_donated_state():
    policy, state = delta(2), jax.ShapeDtypeStruct((1024, 1024), "float32")
    _, patch = jax.eval_shape(policy.update, jax.eval_shape(policy.init, state), state)
    program = jax.jit(apply, donate_argnums=0).lower(state, patch).compile()
    assert program.memory_analysis().temp_size_in_bytes < state.size // 8


def test_a_distance_that_will_not_be_used_gives_a_warning():
    with pytest.warns(UserWarning, match="`distance` is not used"):
        delta(2, distance=print)


def test_vmap_on_an_explicit_mesh():
    policy, runs = round_robin(1), put(normal(0, 2, 64, 64), make_mesh(kind="explicit"), None, "x")
    run = jax.vmap(lambda w: apply(0 * w, policy.update(policy.init(0 * w), w)[1]))
    assert_same_bits(jax.jit(run)(runs), runs)


def test_carry_and_patch_outlive_the_state():
    policy, state = delta(8), small(1)
    carry = policy.init(first := small(0))
    jax.tree.map(lambda x: x.delete(), first)
    _, patch = policy.update(carry, state)
    jax.tree.map(lambda x: x.delete(), state)
    saved = apply(small(0), patch)
    assert saved["step"] == 1
    np.testing.assert_allclose(saved["w"], small(1)["w"], atol=1e-3)


@pytest.mark.parametrize("policy", [round_robin(1), priority(1), delta(8)])
def test_a_leaf_of_several_chunks(policy):
    old, new = normal(0, 301, 1001), normal(1, 301, 1001)
    _, patch = policy.update(policy.init(old), new)
    np.testing.assert_allclose(apply(old, patch), new, atol=0.08)


def test_offloaded_references_are_in_host_memory():
    policy, mesh = delta(2, offload=True), make_mesh()
    carry, _ = policy.update(policy.init(small(0, mesh)), small(1, mesh), donate=True)
    on_device = [x for x in jax.tree.leaves(carry) if x.sharding.memory_kind != "pinned_host"]
    assert sum(x.nbytes for x in on_device) <= 4 * mesh.size


def test_init_under_jit_on_auto_axes_needs_shardings():
    policy, w = priority(1 / 2), put(normal(0, 64, 64), make_mesh(), "x")
    with pytest.raises(px.InputError, match="outside jit, or pass it `shardings=`"):
        jax.jit(policy.init)(w)
    carry = jax.jit(lambda x: policy.init(x, shardings=w.sharding))(w)
    assert_same_bits(apply(w, policy.update(carry, w)[1]), w)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priority(0), "above 0 and at most 1"),
        (lambda: random(8), "above 0 and at most 1"),
        (lambda: round_robin("1/8"), "above 0 and at most 1"),
        (lambda: delta(3), "one of 1, 2, 4, 8"),
        (lambda: priority(0.5, scope="host"), "'device', 'global'"),
        (lambda: priority(0.5, blocks="rows"), "'tile', 'row', 'leaf'"),
        (lambda: priority(0.5, blocks=lambda *_: "col").init(small(0)), r"'col' for state\['w'\]"),
        (lambda: priority(0.5, distance=print), "reference='copy'"),
        (lambda: delta(2, exact=True), "a function of a path and a leaf"),
        (lambda: delta(2).init({"name": "run"}), r"state\['name'\] is a str"),
        (lambda: delta(2).update(delta(2).init(small(0)), {}), "0 leaves"),
        (
            lambda: delta(2).update(delta(2).init(small(0)), small(0) | {"w": np.ones(3)}),
            r"state\['w'\] is float32\[3\]",
        ),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(px.InputError, match=message):
        make()
