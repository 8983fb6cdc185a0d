import json

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from perturbax import InputError, faults

SOUND, SUSPECT, DIVERGED = faults.Health
DETECTOR = faults.detect_divergence()
STEPS = np.arange(1, 3001)


def curve(seed=0):
    """A language model's loss: from 10 towards 2, with a little noise."""
    return 2 + 8 / (1 + STEPS / 50) + 0.05 * np.random.default_rng(seed).standard_normal(len(STEPS))


def changed(first, last, value, seed=0):
    return np.where((first <= STEPS) & (last >= STEPS), value, curve(seed))


def verdicts(values, detector=DETECTOR, steps=STEPS):
    """The verdict at each step."""
    state, found = detector.init(), {}
    for step, value in zip(steps.tolist(), values, strict=True):
        state, found[step] = detector.update(state, step, value)
    return found


def final(values, detector=DETECTOR):
    return detector.update(detector.init(), STEPS, values)[1]


@pytest.mark.parametrize(
    ("value", "length"), [(np.nan, 20), (np.inf, 20), (-np.inf, 20), (7.0, 100), (1e300, 4)]
)
def test_lasting_trouble_is_suspect_at_once_and_then_diverged_for_good(value, length):
    last = 1999 + length
    found = verdicts(changed(2000, last, value))
    assert {found[step] for step in range(1, 2000)} == {(SOUND, -1)}
    assert {found[step] for step in range(2000, last)} == {(SUSPECT, 2000)}
    assert {found[step] for step in range(last, 3001)} == {(DIVERGED, 2000)}


def test_a_spike_that_comes_back_is_forgotten():
    values = changed(2000, 2059, 1e6)
    values[2499:] = 7
    found = verdicts(values)
    assert [found[2118], found[2119]] == [(SUSPECT, 2000), (SOUND, -1)]
    assert [found[2598], found[2599]] == [(SUSPECT, 2500), (DIVERGED, 2500)]


@pytest.mark.parametrize(
    ("spike", "rest", "verdict"),
    [(500, 1.3, (DIVERGED, 2000)), (500, 1.02, (SOUND, -1)), (9, 1.3, (SOUND, -1))],
)
def test_after_a_shock_the_loss_must_come_all_the_way_back(spike, rest, verdict):
    """A rise that new data could give may settle higher than it began."""
    values = changed(2000, 2004, spike) * np.where(STEPS > 2004, rest, 1)
    assert final(values) == verdict


def test_a_loss_that_collapses_after_a_shock_is_not_back():
    values = np.where((STEPS > 2000) & (STEPS <= 2050), 0.0, changed(2000, 3000, 500))
    assert final(values) == (DIVERGED, 2000)


def test_a_shock_that_is_over_makes_no_later_rise_an_alarm():
    found = verdicts(changed(2000, 2004, 500) * np.where(STEPS > 2100, 1.3, 1))
    assert {found[step] for step in range(2009, 3001)} == {(SOUND, -1)}


def test_low_values_among_high_ones_only_delay_the_verdict():
    values = np.where(STEPS % 4 == 3, curve(), changed(2000, 3000, 50.0))
    assert final(values) == (DIVERGED, 2000)


@pytest.mark.parametrize("growth", [1.003, 1.2])
def test_a_loss_that_grows_and_grows_diverges(growth):
    health, since = final(curve() * growth ** np.maximum(STEPS - 2000, 0))
    assert health == DIVERGED
    assert 2000 < since <= 2001 + np.log(3) / np.log(growth)  # Before the loss has tripled.


RNG = np.random.default_rng(1)
NO_ALARMS = {
    "a rise during warm-up": curve() + 3 * np.exp(-(((STEPS - 100) / 60) ** 2)),
    "a batch of one example": curve() * RNG.exponential(size=len(STEPS)) ** 2,
    "rare huge outliers": np.where(STEPS % 150 == 0, 1e4, curve()),
    "a shock while the loss falls fast": changed(60, 70, 1e4),
    "a restarted schedule": curve() + 0.6 * (1 - STEPS % 1000 / 1000),
    "harder data": changed(1500, 3000, curve() + 1),
    "a stretch of easy data": changed(1500, 1800, 0.1),
    "skipped steps": np.where((STEPS <= 16) | (RNG.random(len(STEPS)) < 0.03), np.inf, curve()),
    "no loss at first": changed(1, 500, 0.0),
    "a constant": np.ones(len(STEPS)),
    "noise about zero": RNG.standard_normal(len(STEPS)),
    "a negative loss": curve() - 5,
    "a loss that vanishes": 0.9**STEPS,
}


@pytest.mark.parametrize("name", NO_ALARMS)
def test_no_alarm(name):
    assert final(NO_ALARMS[name]).health != DIVERGED


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_scale_of_the_loss_does_not_matter(scale):
    assert final(scale * changed(2000, 3000, 7.0)) == (DIVERGED, 2000)


def test_patience_counts_values_and_since_is_a_step():
    found = verdicts(changed(2000, 3000, 7.0), faults.detect_divergence(patience=3), 10 * STEPS)
    assert [found[20_010], found[20_020]] == [(SUSPECT, 20_000), (DIVERGED, 20_000)]


@pytest.mark.parametrize(
    ("rise", "progress", "health"), [(0.1, 0.05, DIVERGED), (0.5, 0.05, SOUND), (0.1, 0.2, SOUND)]
)
def test_a_rise_must_exceed_both_shares(rise, progress, health):
    values = np.select([STEPS <= 20, STEPS < 2900], [10.0, 2.0], 2.8)  # 0.4 of 2, and 0.1 of 8.
    assert final(values, faults.detect_divergence(rise=rise, progress=progress)).health == health


@hypothesis.given(
    values=st.lists(st.floats() | st.floats(0, 4), max_size=60), cut=st.integers(0, 60)
)
def test_a_state_survives_strict_json_and_batches_change_nothing(values, cut):
    steps, single = range(len(values)), DETECTOR.init()
    for step, value in zip(steps, values, strict=True):
        single, _ = DETECTOR.update(single, step, value)
    first, _ = DETECTOR.update(DETECTOR.init(), steps[:cut], values[:cut])
    stored = json.loads(json.dumps(first, allow_nan=False))
    assert DETECTOR.update(stored, steps[cut:], values[cut:])[0] == single


def test_the_host_uses_no_device():
    with jax.transfer_guard("disallow_explicit"):
        state, _ = DETECTOR.update(DETECTOR.init(), STEPS, curve().astype(jnp.bfloat16))
    assert {type(x) for x in state} == {int, float}


@pytest.mark.parametrize(("dtype", "x64"), [("float32", False), ("float16", False), (float, True)])
def test_scan_and_vmap_agree_with_the_host_which_can_go_on_from_them(dtype, x64):
    runs = [curve(), changed(900, 930, 8.0), changed(40, 3000, np.nan), changed(2950, 3000, 8.0)]
    runs = np.array(runs, dtype)

    def scanned(values):
        return jax.lax.scan(
            lambda state, x: DETECTOR.update(state, *x), DETECTOR.init(), (STEPS, values)
        )

    with jax.enable_x64(x64):
        states, found = jax.jit(jax.vmap(scanned))(runs)
        batched = jax.jit(jax.vmap(DETECTOR.update, (None, None, 0)))(DETECTOR.init(), STEPS, runs)
        states, found, batched = jax.device_get([states, found, batched])
    assert batched[1].health.tolist() == [SOUND, SOUND, DIVERGED, SUSPECT]
    np.testing.assert_allclose(batched[0], states, rtol=1e-4)
    for i, values in enumerate(runs):
        np.testing.assert_array_equal(np.array(found)[:, i].T, list(verdicts(values).values()))
    last = jax.tree.map(lambda x: x[-1], states)
    assert DETECTOR.update(last, range(3001, 3050), [8.0] * 49)[1] == (DIVERGED, 2950)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: faults.detect_divergence(patience=0), "`patience` is 0"),
        (lambda: faults.detect_divergence(rise=-1), "`rise` is -1"),
        (lambda: DETECTOR.update(DETECTOR.init(), 1, [1.0, 2.0]), r"\(2,\)\. Pass one step"),
        (lambda: DETECTOR.update(DETECTOR.init(), 2.5, 1), "`step` is of type float64"),
        (lambda: DETECTOR.update(DETECTOR.init(), 1, None), "`value` of object"),
        (lambda: DETECTOR.update([0, 1], 1, 1.0), "has 2 items, not 8"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_damage_that_one_batch_in_ten_meets_is_found():
    """Each wild value adds 25 and the nine after it take 9, so the sixth reaches 105."""
    detector = faults.detect_divergence()
    values = [2.0] * 500 + ([1e20] + [2.0] * 9) * 5
    state, verdict = detector.update(detector.init(), range(550), values)
    assert verdict == (faults.Health.SUSPECT, 500)
    assert detector.update(state, 550, 1e20)[1] == (faults.Health.DIVERGED, 500)
