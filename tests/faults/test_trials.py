import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

from perturbax import InputError, checkpoint, faults

KEY = jax.random.key(0)


def run(injector, step=lambda key, x: 0.9 * x, state=None, **options):
    options = {
        "loss": jnp.linalg.norm,
        "target": 0.01,
        "max_steps": 200,
        "num_trials": 20,
    } | options
    state = jnp.full(4, 0.5, jnp.float32) if state is None else state
    return faults.run_trials(KEY, state, step, injector, **options)


def noisy(key, x):
    return 0.9 * x + 2e-3 * (jax.random.uniform(key, x.shape) - 0.5)


def test_a_known_setback_is_measured_and_its_size_recorded():
    trials = run(faults.inject(lambda key, x: x / 0.9**5, faults.at_step(10)))
    np.testing.assert_allclose(trials.fault_free_steps, np.log(0.01) / np.log(0.9), atol=0.02)
    np.testing.assert_allclose(trials.costs, 5, atol=1e-3)
    expected = np.zeros(200)
    expected[10] = 0.9**5 - 0.9**10
    np.testing.assert_allclose(trials.norms[0], expected, rtol=1e-5)
    assert (trials.num_faults == 1).all()


def test_partners_share_their_noise_and_trials_do_not():
    trials = run(faults.inject(lambda key, x: x + 1, faults.at_step(150)), noisy)
    assert not trials.costs.any()
    assert not trials.num_faults.any()
    assert len(set(trials.steps)) == 20


def test_batches_change_nothing_and_the_interval_is_students():
    injector = faults.inject(lambda key, x: x + 0.1 * jax.random.uniform(key), faults.geometric(10))
    whole, batched = run(injector, noisy), run(injector, noisy, batch_size=7)
    np.testing.assert_allclose(batched.steps, whole.steps, rtol=1e-5)
    interval = scipy.stats.ttest_1samp(whole.costs, 0).confidence_interval()
    assert (whole.cost.low, whole.cost.high) == pytest.approx(interval)


@pytest.mark.parametrize("probability", [0.02, 1])
def test_faulty_runs_that_never_converge_leave_only_a_lower_bound(probability):
    when = faults.with_probability(probability)
    trials = run(faults.inject(faults.lose_blocks(0.25, fill=np.nan), when))
    broken, cost = trials.num_faults > 0, trials.cost
    assert broken.any()
    assert broken.all() == (probability == 1)
    np.testing.assert_array_equal(np.isinf(trials.costs), broken)
    assert np.isnan([cost.mean, cost.low, cost.high]).all()
    assert cost.at_least == pytest.approx(broken.mean() * (200 - trials.fault_free_steps[0]))
    assert str(cost) == (
        f"unknown, but at least {cost.at_least:.2f} steps: "
        f"{broken.sum()} of 20 trials never converged"
    )


@pytest.mark.parametrize(("max_steps", "factor"), [(10, 2.0), (10, 0.0), (44, 1.0)])
def test_no_cost_is_known_if_a_fault_free_run_never_converges(max_steps, factor):
    injector = faults.inject(lambda key, x: factor * x, faults.at_step(3))
    trials = run(injector, noisy, max_steps=max_steps)
    stopped, cost = np.isinf(trials.fault_free_steps), trials.cost
    assert stopped.any()
    assert stopped.all() == (max_steps == 10)
    assert np.isnan([cost.mean, cost.low, cost.high, cost.at_least]).all()
    assert str(cost).startswith(f"unknown: {stopped.sum()} of 20 trials never converged, some even")


def test_the_step_of_a_crash_and_the_steps_between_saves_can_be_swept():
    def progress(crash_at, every):
        injector = faults.crash(faults.at_step(crash_at), every=every)

        def step(both, done):
            return injector.update(KEY, done, both[0], both[1] + 1)[:2], None

        start = jnp.zeros(())
        return jax.lax.scan(step, (injector.init(start), start), jnp.arange(1, 21))[0][1]

    crash_at, every = (x.ravel() for x in np.meshgrid(np.arange(1, 21), [1, 3, 8]))
    np.testing.assert_array_equal(jax.vmap(progress)(crash_at, every), 20 - crash_at % every)


@pytest.mark.parametrize(("step", "cost"), [(7, 7), (16, 0), (19, 3)])
def test_a_full_rollback_costs_the_steps_since_the_checkpoint(step, cost):
    trials = run(faults.crash(faults.at_step(step), every=8), num_trials=2)
    np.testing.assert_allclose(trials.costs, cost, atol=1e-3)


def test_a_crash_recovers_from_the_policys_running_checkpoint():
    policy = checkpoint.round_robin(0.5, blocks="row", exact_below=0)
    injector = faults.crash(faults.at_step(5), every=2, policy=policy)
    carry, update = injector.init(jnp.zeros(4)), jax.jit(injector.update)
    for step in range(1, 6):
        carry, state, struck = update(KEY, step, carry, jnp.full(4, step, jnp.float32))
        assert struck == (step == 5)
    assert state.tolist() == [2, 2, 4, 4]


def test_staleness_adds_updates_from_old_values_to_the_true_state():
    injector = faults.staleness(2)
    state = jnp.ones(())
    carry, update = injector.init(state), jax.jit(injector.update)
    true, ages = [1.0, 1.0, 1.0], set()
    for step in range(1, 30):
        true.append(true[-1] - 0.1 * float(state))
        carry, state, _ = update(KEY, step, carry, 0.9 * state)
        gaps = np.abs(np.array(true[:-4:-1]) - float(state))
        assert gaps.min() < 1e-6
        ages.add(int(gaps.argmin()))
    assert ages == {0, 1, 2}


@jax.numpy_dtype_promotion("standard")  # For Adam.
def train(optimizer, steps):
    """The parameters after each number of steps, and the optimizer's last state."""

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jnp.sin(params), state, params)
        return optax.apply_updates(params, updates), state

    history = [jnp.arange(1.0, 5.0)]
    state = optimizer.init(history[0])
    for _ in range(steps):
        params, state = step(history[-1], state)
        history.append(params)
    return np.array(history), state


def test_a_wrapped_optimizer_is_the_same_until_its_fault():
    wrapped = faults.wrap_optimizer(
        optax.adam(0.1), faults.inject(faults.random(2.0), faults.at_step(4))
    )
    (faulty, state), (plain, _) = train(wrapped, 4), train(optax.adam(0.1), 4)
    np.testing.assert_allclose(faulty[:4], plain[:4], rtol=1e-7)
    assert np.linalg.norm(faulty[4] - plain[4]) == pytest.approx(2, rel=1e-5)
    assert state.num_faults == 1


def test_a_wrapped_optimizer_can_roll_its_moments_back():
    injector = faults.crash(faults.at_step(7), every=4)
    params, state = train(faults.wrap_optimizer(optax.adam(0.1), injector, with_state=True), 10)
    np.testing.assert_allclose(params[10], train(optax.adam(0.1), 7)[0][7], rtol=1e-5)
    assert (state.step, state.inner_state[0].count) == (10, 7)


NEVER = faults.inject(faults.random(1.0), faults.with_probability(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(faults.random(1.0)), r"faults.inject\(fault, schedule\)"),
        (lambda: run(NEVER, target=5.0), "starts at 1, which is not above the target"),
        (lambda: run(NEVER, loss=jnp.abs), "must return a scalar"),
        (lambda: run(NEVER, lambda key, x: (x, 0.0)), r"`step\(key, state\)` must be like"),
        (lambda: run(NEVER, num_trials=0), "`num_trials` is 0"),
        (
            lambda: jax.vmap(lambda k: run(faults.crash(faults.at_step(k), every=2)))(np.arange(2)),
            "cannot run under `jit` or `vmap`",
        ),
        (lambda: faults.crash(faults.at_step(1), every=0), "`every` is 0"),
        (lambda: faults.wrap_optimizer(optax.sgd(1), NEVER).update(0, 0), "state, params"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
