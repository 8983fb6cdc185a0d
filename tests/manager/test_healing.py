"""Runs that notice NaN and spikes, go back, skip, and give up."""

import contextlib
import json
import math
import subprocess
import sys

import healing_worker
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from healing_worker import train, undisturbed
from jobs import deadline
from runs import Killed

import perturbax as px
from perturbax.catalog import inspect_directory
from perturbax.formats import Healing, Trouble
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor

HARMS = {"nan": math.nan, "spike": 1e4}


def always(harm, *steps):
    return lambda step: HARMS[harm] * 1.0 if step in steps else 0.0


def once(harm, at):
    waiting = {at}
    return lambda step: HARMS[harm] if step in waiting and not waiting.remove(step) else 0.0


def skipped(folder, last=2000):
    with Killed(folder, max_rollbacks=99) as manager:
        manager.restore(px.load(folder)[0])
        return [step for step in range(last) if manager.skips(step)]


@pytest.mark.parametrize("requeue", [False, True])
@pytest.mark.parametrize(("harm", "watch"), [("nan", None), ("nan", "loss"), ("spike", "loss")])
def test_a_passing_fault_is_replayed_to_the_same_bits(tmp_path, harm, watch, requeue):
    options = {"watch": watch, "policy": px.checkpoint.delta(2), "patch_every": 4, "full_every": 40}
    state, reports = train(tmp_path, 300, once(harm, 95), requeue=requeue, **options)
    assert state.tobytes() == undisturbed(300).tobytes()
    # A job that ends writes its newest capture in full, which is that of the last patch.
    back = 92 if requeue and harm == "nan" and watch else 80
    assert [(x.step, x.source) for x in reports] == [(0, "fresh"), (back, "full")]
    (incident,) = px.incidents(tmp_path)
    assert (incident.kind, incident.source) == ("rollback", "full") and incident.seconds_lost > 0
    assert incident.steps_lost == incident.step - back and 95 <= incident.step <= 200
    assert not skipped(tmp_path)


@pytest.mark.parametrize("requeue", [False, True])
@pytest.mark.parametrize(("harm", "watch"), [("nan", None), ("spike", "loss")])
def test_a_bad_batch_is_replayed_once_and_then_skipped(tmp_path, harm, watch, requeue):
    run = tmp_path / "run"
    state, reports = train(run, 300, always(harm, 95), requeue=requeue, watch=watch, full_every=20)
    assert [x.step for x in reports] == [0, 80, 60]
    window = skipped(run)
    assert window == list(range(window[0], window[-1] + 1)) and 95 in window and len(window) <= 42
    assert state.tobytes() == undisturbed(300, window).tobytes()
    assert [x.kind for x in px.incidents(run)] == ["rollback", "rollback", "skip"]
    px.fork(run, tmp_path / "fork", step=60)
    assert skipped(tmp_path / "fork") == window


def test_a_replay_finds_the_very_batch_that_makes_nan_between_rare_saves(tmp_path):
    train(tmp_path, 1000, always("nan", 700), full_every=500)
    assert skipped(tmp_path) == list(range(692, 733))


def test_the_window_grows_until_it_covers_a_bad_stretch(tmp_path):
    state, reports = train(tmp_path, 600, always("nan", *range(100, 200)), full_every=10)
    window = skipped(tmp_path)
    assert len(reports) == 4 and {*range(100, 200)} <= {*window}
    assert state.tobytes() == undisturbed(600, window).tobytes()


def test_troubles_far_apart_are_counted_apart(tmp_path):
    steps = range(100, 1000, 150)
    train(tmp_path, 1000, always("nan", *steps), full_every=10)
    assert skipped(tmp_path) == [x for step in steps for x in range(step - 8, step + 33)]


@pytest.mark.parametrize("requeue", [False, True])
def test_what_no_skip_heals_ends_the_job_for_good(tmp_path, caplog, requeue):
    def run(**options):
        return train(tmp_path, 5000, always("nan", *range(90, 5000)), requeue=requeue, **options)

    for _ in range(2):
        with pytest.raises(SystemExit) as exit:
            run(full_every=10, keep=1)
        assert exit.value.code == px.errors.DIVERGED_STATUS
        assert sum(x.kind == "rollback" for x in px.incidents(tmp_path)) == 4
    assert "max_rollbacks=3 used up" in caplog.text and "perturbax rewind" in caplog.text
    assert np.isfinite(px.load(tmp_path)[0]).all()
    last_skip = [x for x in px.incidents(tmp_path) if x.kind == "skip"][-1]
    assert skipped(tmp_path) == list(range(last_skip.step, last_skip.step + last_skip.steps_lost))


def test_a_script_that_never_asks_is_told_and_does_not_loop(tmp_path, caplog):
    for _ in range(2):
        with pytest.raises(SystemExit):
            train(tmp_path, 200, always("nan", 50), asks=False, full_every=10)
        assert "if manager.skips(step): continue" in caplog.text
        caplog.clear()
    assert np.isfinite(train(tmp_path, 200, always("nan", 50), full_every=10)[0]).all()


def test_nan_at_the_first_step_and_at_the_last(tmp_path):
    state, reports = train(tmp_path / "a", 60, always("nan", 1))
    assert [x.source for x in reports] == ["fresh"] * 3
    assert state.tobytes() == undisturbed(60, range(34)).tobytes()
    state, _ = train(tmp_path / "b", 25, once("nan", 25), requeue=True, full_every=10)
    assert state.tobytes() == undisturbed(25).tobytes()


def test_a_script_that_goes_on_after_nan_without_a_rollback_keeps_its_work(tmp_path):
    with px.Manager(tmp_path, full_every=1) as manager:
        for step in range(1, 10):
            try:
                manager.save(step, np.full(3, np.nan if step in (3, 4, 5, 6, 7) else step))
            except px.DivergedError:
                assert 3 <= step <= 7
    assert px.load(tmp_path)[1].step == 9 and len(px.incidents(tmp_path)) == 1


@pytest.mark.parametrize(("stride", "asks"), [(1, True), (1, False), (5, False)])
def test_a_loop_that_goes_on_after_a_rollback_is_stopped(tmp_path, stride, asks):
    match = f"back to step 20, but the loop has gone on with step {30 + stride}"
    with pytest.raises(px.InputError, match=match), px.Manager(tmp_path, full_every=10) as manager:
        state, _ = manager.restore(np.zeros(2))
        for step in range(stride, 51, stride):
            if asks and manager.skips(step):
                continue
            try:
                manager.save(step, state := state + (math.nan if step == 30 else stride))
            except px.DivergedError:
                state, _ = manager.restore(np.zeros(2))
    state, report = px.load(tmp_path)
    assert (report.step, state.tolist()) == (20, [20, 20])


def test_bad_data_that_outlast_their_window_a_little_are_all_skipped(tmp_path):
    """They raise the loss for 110 steps, and too few for a verdict are after the window."""
    with px.Manager(tmp_path, watch="loss", full_every=10) as manager:
        for _ in range(4):
            with contextlib.suppress(px.DivergedError):
                for step in range(manager.restore(np.zeros(1))[1].step + 1, 501):
                    if not manager.skips(step):
                        loss = 8.0 if 100 <= step < 210 else 1.0
                        manager.save(step, np.zeros(1), metrics={"loss": loss})
    assert {*range(100, 210)} <= {*skipped(tmp_path)}


@pytest.mark.parametrize("last", [100, 101, 300])
def test_an_end_with_a_high_loss_is_logged_and_inspect_names_what_is_restored(
    tmp_path, caplog, last
):
    with px.Manager(tmp_path, watch="loss", full_every=20) as manager:
        for step in range(1, last + 1):
            with contextlib.suppress(px.DivergedError):
                manager.save(step, np.full(3, step), metrics={"loss": 1.0 if step < 70 else 9.0})
    assert "ends with its watched metric high since step 70" in caplog.text
    assert inspect_directory(tmp_path).exact_step == 60
    with Killed(tmp_path, watch="loss") as manager:
        assert manager.restore(np.zeros(3, int))[1].step == 60


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_loop_that_counts_from_0_is_warned(tmp_path, caplog, is_trained):
    with px.Manager(tmp_path) as manager:
        state, report = manager.restore({"w": jnp.zeros(2)})
        manager.save(report.step, {"w": state["w"] + 1} if is_trained else state)
    assert ("each restart will repeat a batch" in caplog.text) == is_trained


def test_a_state_under_suspicion_is_not_restored_and_pushes_out_nothing(tmp_path):
    options = {"watch": "loss", "keep": 1, "full_every": 10, "local_dir": tmp_path / "local"}
    with Killed(tmp_path / "run", snapshot_every=1, **options) as manager:
        for step in range(1, 101):
            manager.save(step, np.full(3, step), metrics={"loss": 9.0 if step >= 56 else 1.0})
    assert [x.step for x in px.history(tmp_path / "run")] == [40, 50, 100]
    assert px.load(tmp_path / "run")[1].step == 50
    with Killed(tmp_path / "run", **options) as manager:
        state, report = manager.restore(np.zeros(3, int))
        assert (report.step, report.source, state[0]) == (55, "local", 55)
        # The detector goes on as it was, and does not take the high loss for the usual one.
        with pytest.raises(px.DivergedError, match="since step 56"):
            for step in range(56, 200):
                manager.save(step, np.full(3, step), metrics={"loss": 9.0})
        assert step == 155


def test_spikes_that_come_back_and_skipped_steps_are_no_alarms(tmp_path):
    with px.Manager(tmp_path, watch="train.loss", full_every=50) as manager:
        for step in range(1, 501):
            loss = math.inf if step % 90 == 0 else 9.0 if 200 < step < 230 else 1 + 1 / step
            manager.save(step, np.full(3, step), metrics={"train": {"loss": jnp.float32(loss)}})
    assert px.load(tmp_path)[1].step == 500 and not px.incidents(tmp_path)


def test_watching_waits_for_no_device(tmp_path):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 400, lambda _, y: jnp.sin(y @ y), x).sum())
    slow(x := jnp.eye(400)).block_until_ready()
    with px.Manager(tmp_path, watch="loss", full_every=10**6) as manager:
        manager.save(1, np.ones(3), metrics={"loss": 1.0})
        loss = slow(x)
        for step in range(2, 100):
            manager.save(step, np.ones(3), metrics={"loss": loss})
        assert not loss.is_ready()


def test_a_detector_of_ones_own_keeps_its_state(tmp_path):
    def update(total, step, value):
        total = {"sum": total["sum"] + value}
        return total, (px.faults.Health.DIVERGED if total["sum"] > 15 else 0, step)

    watch = "errors", px.faults.Detector(lambda: {"sum": jnp.zeros(())}, update)
    for steps in range(1, 11), range(11, 16):
        with px.Manager(tmp_path, watch=watch, full_every=1) as manager:
            manager.restore(np.zeros(1))
            for step in steps:
                manager.save(step, np.zeros(1), metrics={"errors": 1})
    with px.Manager(tmp_path, watch=watch, full_every=1) as manager:
        manager.restore(np.zeros(1))
        with pytest.raises(px.DivergedError, match="'errors' has been out of bounds since step 16"):
            manager.save(16, np.zeros(1), metrics={"errors": 1})


@pytest.mark.parametrize(
    ("watch", "metrics", "message"),
    [
        ("los", {"loss": 1.0}, r"only \['loss'\]"),
        ("loss", None, "given none"),
        ("loss", {"loss": "low"}, "is no number"),
        (True, None, "`watch` is True"),
        (px.faults.detect_divergence, None, "Pass the name of one metric"),
    ],
)
def test_mistakes(tmp_path, watch, metrics, message):
    with pytest.raises(px.InputError, match=message), Killed(tmp_path, watch=watch) as manager:
        for step in range(20):
            manager.save(step, np.ones(1), metrics=metrics)


def test_passing_faults_between_rare_saves_are_each_replayed(tmp_path):
    first, second = once("nan", 150), once("nan", 250)
    state, _ = train(tmp_path, 400, lambda step: first(step) + second(step), full_every=100)
    assert state.tobytes() == undisturbed(400).tobytes()


def test_a_loop_that_saves_every_hundred_steps_heals_too(tmp_path):
    with px.Manager(tmp_path, full_every=500) as manager:
        for _ in range(3):
            state, report = manager.restore(np.zeros(1))
            with contextlib.suppress(px.DivergedError):
                for step in range(report.step + 100, 1201, 100):
                    if not manager.skips(step):
                        manager.save(step, state := state + (np.nan if step == 700 else 1))
    assert [x.steps_lost for x in px.incidents(tmp_path)[:2]] == [500, 200]
    assert px.load(tmp_path)[1].step == 1200 and skipped(tmp_path) == list(range(593, 733))


def test_trouble_right_after_a_fork_goes_back_to_it_and_not_to_nothing(tmp_path):
    train(tmp_path / "a", 300, lambda _: 0.0, watch="loss")
    px.fork(tmp_path / "a", tmp_path / "b")
    state, reports = train(tmp_path / "b", 340, once("nan", 301), watch="loss")
    assert [x.step for x in reports] == [300, 300]
    assert state.tobytes() == undisturbed(340).tobytes()


def test_new_data_that_double_the_loss_are_trained_on_in_the_end(tmp_path):
    with px.Manager(tmp_path, watch="loss", full_every=50, keep=1) as manager:
        for _ in range(4):
            state, report = manager.restore(np.zeros(1))
            with contextlib.suppress(px.DivergedError):
                for step in range(report.step + 1, 801):
                    if not manager.skips(step):
                        manager.save(step, state := state + 1, metrics={"loss": 1.0 + (step > 300)})
    assert state == 800 and not skipped(tmp_path)


def test_a_template_that_has_diverged_is_no_first_state(tmp_path):
    with px.Manager(tmp_path) as manager:
        state, _ = manager.restore(np.ones(3))
        with pytest.raises(px.DivergedError):
            manager.save(1, state := state * np.nan)
        with pytest.raises(px.InputError, match="the template holds NaN"):
            manager.restore(state)


def test_a_suspicion_lapses_if_the_metric_stops_coming(tmp_path):
    with Killed(tmp_path, watch="loss", full_every=50) as manager:
        for step in range(1, 301):
            metrics = {"loss": 9.0 if step == 45 else 1.0} if step <= 45 else None
            manager.save(step, np.ones(1), metrics=metrics)
    assert px.load(tmp_path)[1].step == 300


def test_windows_merge_and_grow():
    healing, spans = Healing(), []
    for _ in range(4):
        healing = healing.after(Trouble(cause="", suspects=(1000, 1000), back_to=999), 0)
        spans.append(healing.skips)
    assert spans == [(), ((992, 1032),), ((984, 1128),), ((968, 1512),)]
    assert Healing(((1, 2), (5, 9))).with_skip((3, 4)).skips == ((1, 9),)


def test_all_ranks_raise_at_one_step_and_restart_in_place(tmp_path):
    launch = forked(log := tmp_path / "log", healing_worker.main, tmp_path)
    assert Supervisor(launch, 2, print, in_place=True, tick=deadline(600)).run() == 0, (
        log.read_text()
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and len(first["raised"]) == 2
    assert first["state"] == undisturbed(400, first["skipped"]).tolist() and 95 in first["skipped"]
    assert [x.kind for x in px.incidents(tmp_path / "run")] == ["rollback", "rollback", "skip"]


def test_an_uncaught_last_verdict_exits_with_its_status(tmp_path):
    script = """
import sys, numpy as np, perturbax as px
with px.Manager(sys.argv[1], max_rollbacks=0) as manager:
    manager.restore(np.ones(1))
    manager.save(1, np.full(1, np.nan))
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == px.errors.DIVERGED_STATUS and "Step 1 has NaN" in done.stderr
