"""How well `delta` follows a state, and what it must never do to one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from states import assert_same_bits, normal

from perturbax.checkpoint import apply, delta

every_width = pytest.mark.parametrize("bits", [1, 2, 4, 8])


@functools.cache
def stepper(bits):
    def step(carry, saved, state):
        carry, patch = delta(bits).update(carry, state)
        return carry, apply(saved, patch)

    return jax.jit(step)


def follow(bits, states):
    """The running checkpoint after each of `states` but the first."""
    saved = jax.tree.map(jnp.asarray, states[0])
    carry, chain = delta(bits).init(saved), []
    for state in states[1:]:
        carry, saved = stepper(bits)(carry, saved, state)
        chain.append(jax.tree.map(np.asarray, saved))
    return chain


# The least mean squared error that any uniform quantiser has on a normal variable (Max, 1960).
@pytest.mark.parametrize(("bits", "least"), [(1, 0.3634), (2, 0.1188), (4, 0.01154), (8, 8.8e-5)])
def test_the_error_is_near_the_optimum_and_does_not_build_up(bits, least):
    walk = np.cumsum(normal(0, 60, 16, 256), axis=0)
    errors = [
        np.mean((saved - true) ** 2)
        for saved, true in zip(follow(bits, walk), walk[1:], strict=True)
    ]
    assert errors[0] < 1.5 * least
    assert max(errors) < 3.5 * least


@every_width
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_value_comes_back_much_larger_and_no_divisor_much_smaller(bits, dtype):
    """On values of all sizes, which have nothing to do with those before."""
    rng = np.random.default_rng(bits)

    def draw():
        spread = np.float32([0.01, 1, 3, 5] * 4)[:, None]
        x = np.exp(spread * rng.standard_normal((16, 256))) * (rng.random((16, 256)) < 0.9)
        x[8:] *= rng.choice([-1, 1], (8, 256))
        return x.astype(jnp.dtype(dtype))

    states = [draw() for _ in range(6)]
    for saved, true in zip(follow(bits, states), states[1:], strict=True):
        saved, true = saved.astype(float), true.astype(float)
        assert not saved[true == 0].any()
        ratios = np.divide(saved, true, out=np.ones_like(true), where=true != 0)
        assert ratios[:8].min() > 0.79 and ratios[:8].max() < 1.26
        assert ratios[8:].min() >= 0 and ratios[8:].max() < 1.34


@every_width
@pytest.mark.parametrize("values", [(0, 1), (-1, 1), (0, -np.inf), (0, -1e9), (0.5, 2), (-1, 0, 1)])
def test_a_mask_that_flips_is_exact(bits, values):
    old, new = np.random.default_rng(0).choice(np.float32(values), (2, 16, 256))
    assert_same_bits(follow(bits, [old, new])[0], new)


@every_width
@pytest.mark.parametrize("odd", [-np.inf, np.inf, np.nan])
def test_what_turns_finite_or_stops_being_so_is_exact(bits, odd):
    new = np.concatenate([normal(0, 8, 256), np.abs(normal(1, 8, 256))])
    old = np.where(normal(2, 16, 256) > 0, np.float32(odd), new)
    assert_same_bits(follow(bits, [old, new])[0], new)
    assert_same_bits(follow(bits, [new, old])[0], old)


@every_width
def test_what_stands_still_keeps_its_bits_and_the_rest_converges(bits):
    old, new = normal(0, 16, 256), normal(1, 16, 256)
    new[:2] = old[:2] = np.float32([-0.0, 1e-42, np.nan, np.inf] * 64)
    new[2:, :3] = old[2:, :3] = -np.inf
    last = follow(bits, [old] + [new] * 100)[-1]
    assert_same_bits(last[:2], old[:2])
    np.testing.assert_allclose(last, new, atol=1e-3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("odd", [0.0, 1e30, np.inf])
@pytest.mark.parametrize("signed", [False, True])
def test_one_odd_value_arrives_and_does_not_set_the_scale(bits, odd, signed):
    old = np.exp(normal(0, 16, 256)) * (np.sign(normal(2, 16, 256)) if signed else 1)
    old[:, 7] = 50
    new = old * np.exp(np.float32(0.01) * normal(1, 16, 256))
    new[:, 7] = odd
    (saved,) = follow(bits, [old, new])
    np.testing.assert_array_equal(saved[:, 7], new[:, 7])
    error, change = (np.delete(x, 7, axis=1) - np.delete(new, 7, axis=1) for x in (saved, old))
    assert np.linalg.norm(error) < 0.75 * np.linalg.norm(change)


@every_width
def test_a_block_that_turns_non_negative_is_replayed_so(bits):
    old = normal(0, 16, 256)
    new = np.where(normal(1, 16, 256) > 0, np.exp(10 * normal(2, 16, 256)), 0).astype(np.float32)
    for saved in follow(bits, [old, new, new, new]):
        assert np.all(saved >= 0) and np.all(np.isfinite(saved))


@every_width
def test_adam_with_sparse_gradients_from_step_zero(bits):
    adam, rng = optax.scale_by_adam(), np.random.default_rng(0)
    update, params = jax.jit(adam.update), np.zeros((128, 16), np.float32)
    states = [{"params": params, "opt": adam.init(params)}]
    sizes = np.exp(3 * rng.standard_normal((128, 1)))
    for _ in range(60):
        seen = (rng.random((128, 1)) < 0.05) & (np.arange(128)[:, None] % 4 > 0)
        grads = (seen * sizes * rng.standard_normal((128, 16))).astype(np.float32)
        with jax.numpy_dtype_promotion("standard"):
            step, opt = update(grads, states[-1]["opt"])
        states.append({"params": states[-1]["params"] - 0.01 * step, "opt": opt})
    most = 0.1 / np.sqrt(0.001 * (1 - 0.81 / 0.999))  # Cauchy-Schwarz, for Adam's default decays.
    chain = follow(bits, states)
    for saved in chain:
        mu, nu = saved["opt"].mu, saved["opt"].nu
        assert np.all(nu >= 0) and np.all(np.abs(mu) <= 1.2 * most * np.sqrt(nu))
        assert not mu[::4].any() and not nu[::4].any()
    true = np.asarray(states[-1]["opt"].nu)
    assert (
        np.median(np.abs(np.log2(chain[-1]["opt"].nu[true > 0] / true[true > 0] + 1e-30)))
        < 3 / bits
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float64"])
def test_replay_is_exact_arithmetic_in_every_float_type(dtype):
    """The sums are those of NumPy, which never fuses a multiply and an add."""
    with jax.enable_x64(dtype == "float64"):
        dtype = jnp.dtype(dtype)
        x = normal(0, 4, 256)
        old, new = (jnp.asarray((a * (x + np.sign(x))).astype(dtype)) for a in (1, 0.7))
        _, patch = delta(8).update(delta(8).init(old), new)
        saved = np.asarray(apply(old, patch))
    wide, whole = (np.float64, np.int64) if dtype.itemsize == 8 else (np.float32, np.int32)
    codes, step, *_ = map(np.asarray, patch.changes[0].coded)
    step = (step.astype(whole) << 8 * np.dtype(wide).itemsize - 16).view(wide)[:, None]
    levels = (codes - 8).view(np.int8)
    expected = np.asarray(old).astype(wide) + levels * step
    is_named = np.abs(levels) > 125
    assert is_named.mean() < 0.01
    expected[is_named] = np.asarray(new)[is_named]
    assert_same_bits(saved, expected.astype(dtype))
