"""What patches cost on disk, and which of them are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from runs import Killed
from states import assert_same_bits, assert_same_types, make_mesh, normal, zoo

from perturbax.checkpoint import apply, delta, lossless, priority, random, round_robin

OFTEN = {"full_every": 99, "patch_every": 1}


def run(path, policy, states, **options):
    """The bytes of each patch over those of the state, and the last step as it is restored."""
    total, sizes = sum(x.nbytes for x in jax.tree.leaves(states[0])), [0]
    with Killed(path, policy=policy, **OFTEN, **options) as manager:
        for step, state in enumerate(states):
            manager.save(step, state)
            manager.wait()
            sizes += [manager.metrics["patch/bytes"]] * bool(step)
        return np.diff(sizes) / total, *manager.restore(states[0], step=len(states) - 1)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_patch_of_a_random_walk_has_about_its_bits(tmp_path, bits):
    walk = normal(1, 512, 256) + np.cumsum(normal(0, 5, 512, 256), axis=0) / 100
    sizes, _, _ = run(tmp_path, delta(bits), list(walk))
    assert np.all((0.85 * bits < 32 * sizes) & (32 * sizes < bits + 0.45))


@pytest.mark.parametrize(
    "policy",
    [delta(2), priority(1 / 2), round_robin(1, offload=False), random(1 / 2), lossless()],
    ids=["delta", "priority", "round-robin", "random", "lossless"],
)
def test_what_stands_still_costs_under_a_bit_a_block(tmp_path, policy):
    still = {"w": normal(0, 8192, 256), "codes": (99 * normal(1, 1024, 256)).astype(np.int8)}
    (alone,), _, _ = run(tmp_path / "alone", policy, [{"n": np.int32(n)} for n in (0, 1)])
    (both,), state, _ = run(tmp_path / "both", policy, [still | {"n": np.int32(n)} for n in (0, 1)])
    assert both * sum(x.nbytes for x in state.values()) - 4 * alone < (8192 + 1024) / 8
    assert_same_bits(state, still | {"n": np.int32(1)})


def test_with_most_weights_frozen_a_patch_is_under_a_hundredth(tmp_path):
    params = {"frozen": normal(0, 1900, 256), "trained": normal(1, 100, 256)}
    tx = optax.selective_transform(optax.adam(1e-3), freeze_mask={"frozen": True, "trained": False})
    states, update = [(params, tx.init(params))], jax.jit(tx.update)
    for n in range(80):
        with jax.numpy_dtype_promotion("standard"):
            grads = params | {"trained": normal(n, 100, 256)}
            step, slots = update(grads, states[-1][1])
        states.append((optax.apply_updates(states[-1][0], step), slots))
    assert run(tmp_path, delta(2), states[64::8])[0].max() < 0.01


@pytest.mark.parametrize("offload", [None, False])
def test_lossless_restores_every_bit_of_every_kind_of_leaf(tmp_path, offload):
    mesh, other = make_mesh(), make_mesh((2, 2))
    with Killed(tmp_path, policy=lossless(offload=offload), **OFTEN) as manager:
        for step in range(4):
            manager.save(step, zoo(step, mesh))
    # It needs no policy to read them.
    state, report = Killed(tmp_path, full_every=9).restore(zoo(0, other), exact=True)
    assert (report.step, report.source) == (3, "patches")
    assert report.exact and not report.ever_approximate
    assert_same_bits(state, zoo(3, other))
    assert_same_types(state, zoo(3, other))


@pytest.mark.parametrize("shape", [(3000, 100), (1001, 333)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex64"])
def test_a_lossless_patch_is_no_larger_than_what_changed(tmp_path, shape, dtype):
    rng = np.random.default_rng(0)
    noise = lambda: np.frombuffer(rng.bytes(8 * np.prod(shape)), np.uint8)  # noqa: E731
    states = [noise().view(jnp.dtype(dtype))[: np.prod(shape)].reshape(shape) for _ in range(3)]
    for n in 1, 2:
        is_new = (np.arange(shape[0]) // 10 % 20 == n) | (np.arange(shape[0]) == shape[0] - 1)
        states[n] = np.where(is_new[:, None], states[n], states[n - 1])
    sizes, state, _ = run(tmp_path, lossless(), states, allow_nan=True)
    assert sizes.max() < 1.1 * 0.051
    assert_same_bits(state, states[-1])


@pytest.mark.parametrize("make", [delta, priority, round_robin, random])
def test_any_leaf_can_be_kept_exactly(tmp_path, make):
    policy = make(1 if make is delta else 1 / 8, exact=lambda path, leaf: leaf.shape == (1024,))
    history = np.abs(normal(0, 1024))
    states = [{"amax": np.roll(history, n), "w": normal(n, 8, 256)} for n in range(3)]
    _, state, report = run(tmp_path, policy, states)
    assert_same_bits(state["amax"], states[2]["amax"])
    assert not report.exact and not np.array_equal(state["w"], states[2]["w"])
    saved = apply(states[0], policy.update(policy.init(states[0]), states[1])[1])
    assert_same_bits(saved["amax"], states[1]["amax"])


def test_any_number_of_infinities_can_turn_finite(tmp_path):
    best = normal(0, 512, 256)
    _, state, _ = run(tmp_path, delta(2), [np.full_like(best, -np.inf), best])
    assert_same_bits(state, best)


def test_a_lossless_manager_takes_no_approximate_state(tmp_path):
    run(tmp_path, delta(2), list(normal(0, 4, 8, 256)))
    with pytest.warns(UserWarning, match="though patches .* reach step 3"):
        _, report = Killed(tmp_path, policy=lossless(), **OFTEN).restore(normal(0, 8, 256))
    assert (report.step, report.source) == (0, "full")
