"""Each bound against runs of random contractions, in NumPy."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from perturbax import InputError, bounds, checkpoint, faults

seeds = st.integers(0, 2**31 - 1)
rates = st.floats(0.3, 0.98)


def unit(x):
    return x / np.linalg.norm(x)


def contraction(rng, rate, exact):
    """A map towards 0 that shrinks every point by exactly `rate`, or a nonlinear one by more."""
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    scales = rng.uniform(0.5, 1, 4)
    return lambda y: rate * turn @ (y if exact else np.tanh(scales * y))


def errors(f, rng, norms, steps, adversarial=False):
    y = unit(rng.normal(size=4))
    found = [1.0]
    for norm in np.pad(norms, (0, steps - len(norms))):
        if norm:
            y = y + norm * unit(y if adversarial else rng.normal(size=4))
        y = f(y)
        found.append(np.linalg.norm(y))
    return np.array(found)


def some_norms(rng):
    return rng.exponential(size=20) * (rng.random(20) < 0.3)


def settles(errors, target):
    return np.flatnonzero(errors > target).max() + 1


@given(seeds, rates, st.booleans())
def test_the_envelope_holds(seed, rate, exact):
    rng = np.random.default_rng(seed)
    norms = some_norms(rng)
    found = errors(contraction(rng, rate, exact), rng, norms, 20)
    assert (found <= bounds.error_envelope(rate, 1, norms) * (1 + 1e-9)).all()


@given(seeds, rates, st.booleans())
def test_the_cost_is_bounded_from_the_fault_free_bound(seed, rate, exact):
    rng = np.random.default_rng(seed)
    norms = some_norms(rng)
    steps = settles(errors(contraction(rng, rate, exact), rng, norms, 250), rate**30.5)
    assert steps <= math.ceil(30.5 + bounds.iteration_cost(rate, 1, norms))


@given(seeds, rates)
def test_adversarial_faults_attain_the_envelope_and_the_cost(seed, rate):
    rng = np.random.default_rng(seed)
    norms = some_norms(rng)
    found = errors(contraction(rng, rate, True), rng, norms, 20, adversarial=True)
    np.testing.assert_allclose(found, bounds.error_envelope(rate, 1, norms))
    lag = 20 - math.log(found[-1]) / math.log(rate)
    assert bounds.iteration_cost(rate, 1, norms) == pytest.approx(lag, abs=1e-9)
    size = np.sum(norms / rate ** np.arange(20))
    assert np.exp(bounds.log_discounted_size(rate, norms)) == pytest.approx(size)


@given(seeds, rates, st.floats(0.01, 0.99), st.booleans())
def test_a_fault_in_every_step(seed, rate, share, adversarial):
    rng = np.random.default_rng(seed)
    target = 0.01
    norm = share * target * (1 - rate) / rate
    found = errors(contraction(rng, rate, adversarial), rng, np.full(900, norm), 900, adversarial)
    allowed = math.log(target) / math.log(rate) + bounds.steady_iteration_cost(
        rate, 1, norm, target
    )
    assert settles(found, target) <= math.ceil(allowed + 1e-9)
    if adversarial:
        assert settles(found, target) >= allowed - 1e-9
        assert found[-1] == pytest.approx(bounds.error_floor(rate, norm), rel=1e-3)


def test_long_runs_do_not_overflow():
    norms = np.zeros((2, 100_001))
    norms[1, -1] = 8
    np.testing.assert_allclose(bounds.iteration_cost(0.5, 1, norms), [0, 100_003])
    np.testing.assert_allclose(bounds.error_envelope(0.5, 1, norms)[:, -1], [0, 4])
    assert bounds.iteration_cost(0.5, 1, []) == 0
    assert bounds.steady_iteration_cost(0.5, 0.1, 0.2, 1) == 0


@given(seeds, st.floats(0.1, 2))
def test_the_sgd_envelope_holds_for_sgd(seed, noise):
    rng = np.random.default_rng(seed)
    alphas, norms = 1 / np.arange(4, 64), some_norms(rng)
    envelope = bounds.sgd_error_envelope(alphas, 1, norms, noise=noise)
    y = np.ones(2000)
    for alpha, norm, allowed in zip(alphas, np.pad(norms, (0, 40)), envelope[1:], strict=True):
        y += norm * np.sign(y)
        y -= alpha * (y + noise * rng.choice([-1, 1], len(y)))
        assert np.sqrt(np.mean(y**2)) <= allowed


@given(seeds, st.floats(0, 2))
def test_the_sgd_envelope_is_attained(seed, noise):
    """By noise in a fresh direction at each step, with faults that point away."""
    alphas, norms = 1 / np.arange(2, 202), some_norms(np.random.default_rng(seed))

    def run(norms):
        y, found = np.ones(1), [1.0]
        for alpha, norm in zip(alphas, np.pad(norms, (0, 200 - len(norms))), strict=True):
            y = np.append(np.sqrt(1 - alpha) * (y + norm * unit(y)), alpha * noise)
            found.append(np.linalg.norm(y))
        return np.array(found)

    faulty = run(norms)
    np.testing.assert_allclose(bounds.sgd_error_envelope(alphas, 1, norms, noise=noise), faulty)
    target = min(1.1 * faulty[-1], 0.99)
    if target > faulty[-1]:
        cost = bounds.sgd_iteration_cost(alphas, 1, norms, target, noise=noise)
        assert cost == settles(faulty, target) - settles(run([]), target)


SUBSETS = np.array(list(itertools.product([False, True], repeat=6)))
restore_each = jax.jit(jax.vmap(checkpoint.partial_restore, (None, None, 0)))


@given(seeds, st.integers(0, 6))
def test_both_partial_recovery_theorems_over_every_subset(seed, count):
    state, saved = np.random.default_rng(seed).normal(size=(2, 6, 3)).astype(np.float32)
    norms = np.linalg.norm(np.asarray(restore_each(state, saved, SUBSETS)) - state, axis=(1, 2))
    full = np.linalg.norm(saved - state)
    assert norms.max() == pytest.approx(full, rel=1e-6)
    typical = np.sqrt(np.mean(norms[SUBSETS.sum(axis=1) == count] ** 2))
    assert typical == pytest.approx(bounds.partial_recovery_norm(full, count / 6), rel=1e-5)


def test_lose_blocks_draws_as_the_second_theorem_assumes():
    state = jnp.arange(1.0, 8.0)
    keys = jax.random.split(jax.random.key(0), 5000)
    lose_each = jax.jit(jax.vmap(faults.lose_blocks(0.3), (0, None)))
    moves = np.asarray(lose_each(keys, state)) - np.asarray(state)
    assert np.mean(np.sum(moves**2, axis=1)) == pytest.approx(0.3 * 140, rel=0.03)


@given(seeds, rates)
def test_offline_rates(seed, rate):
    rng = np.random.default_rng(seed)
    noisy = rate ** np.arange(300) * rng.uniform(0.9, 1.1, 300)
    assert bounds.estimate_rate(noisy) == pytest.approx(rate, rel=1e-3)
    found = errors(contraction(rng, rate, False), rng, [], 30)
    worst = bounds.estimate_rate([*found, 0, 0], worst=True)
    assert worst <= rate
    assert (found[1:] / found[:-1]).max() == pytest.approx(worst)


def test_the_online_rate_finds_the_slowest_mode_and_follows_a_change():
    tracker = bounds.rate_tracker(10)
    factors = jnp.repeat(jnp.array([[0.95, 0.5], [0.99, 0.5], [1, 1]]), 100, axis=0)

    def step(carry, factor):
        x, memory = carry
        memory, rate = tracker.update(memory, {"x": x * factor, "count": 1})
        return (x * factor, memory), rate

    start = jnp.ones(2)
    rates = jax.lax.scan(step, (start, tracker.init({"x": start, "count": 0})), factors)[1]
    assert np.isnan(rates[0])
    np.testing.assert_allclose(np.asarray(rates)[[99, 199, 220]], [0.95, 0.99, 0.99], atol=1e-3)


def test_dalys_run_time_matches_a_simulation():
    rng = np.random.default_rng(0)
    ups = rng.exponential(100, 400_000)
    work = 20 * (np.maximum(ups - 7, 0) // 25).sum()
    assert bounds.daly_run_time(work, 20, 5, 7, 100) == pytest.approx(ups.sum(), rel=0.01)


@given(st.floats(-8, 0.5))
def test_dalys_interval_is_the_optimum(exponent):
    dump = 10**exponent
    best = scipy.optimize.minimize_scalar(
        lambda x: bounds.daly_run_time(1, math.exp(x), dump, 0.1, 1),
        bounds=(-12, 1),
        options={"xatol": 1e-8},
    )
    assert bounds.daly_interval(dump, 1) == pytest.approx(math.exp(best.x), rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.iteration_cost(1.0, 1, [1]), "`rate` is 1.0, but the bounds hold only if"),
        (lambda: bounds.error_floor(np.nan, 1), "`rate` is nan"),
        (lambda: bounds.error_floor("fast", 1), "`rate` is 'fast'"),
        (lambda: jax.jit(lambda rate: bounds.error_floor(rate, 1))(0.5), "`rate` is"),
        (lambda: bounds.daly_interval(60, "3600"), "`mtbf` is '3600'"),
        (lambda: bounds.rate_tracker("50"), "`window` is '50'"),
        (lambda: bounds.iteration_cost(0.5, 0, [1]), "`initial_error` is 0"),
        (lambda: bounds.iteration_cost(0.5, 1, [0, -1]), r"`perturbation_norms\[1\]` is -1"),
        (lambda: bounds.iteration_cost(0.5, 1, 3.0), "one for each step"),
        (lambda: jax.jit(lambda x: bounds.iteration_cost(0.5, 1, x))(np.ones(2)), "outside jit"),
        (lambda: bounds.steady_iteration_cost(0.5, 9, 1, 1), "keep the error at 1"),
        (lambda: bounds.partial_recovery_norm(1, 2), "from 0 to 1"),
        (lambda: bounds.sgd_error_envelope([1.0], 1, [], noise=0), "between 0 and 1"),
        (lambda: bounds.sgd_error_envelope([0.5], 1, [1, 1], noise=0), "no longer than"),
        (lambda: bounds.sgd_iteration_cost([0.5], 1, [], 0.1, noise=0), "bound is still 0.7"),
        (lambda: bounds.estimate_rate([1, 2, 4]), "do not shrink: their fitted rate is 2"),
        (lambda: bounds.estimate_rate([3, 3, 3]), "do not shrink"),
        (lambda: bounds.estimate_rate([1, 0]), "two or more"),
        (lambda: bounds.rate_tracker(1), "above 1"),
        (lambda: bounds.rate_tracker().init(jnp.arange(2)), "no floating-point"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
