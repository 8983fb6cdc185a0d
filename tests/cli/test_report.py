"""The log of incidents, and the commands `report` and `rewind`."""

import os
import re
import signal

import healing_worker
import numpy as np
import pytest
from healing_worker import train, undisturbed
from runs import Killed
from typer.testing import CliRunner

import perturbax as px
from perturbax.catalog import Journal, _journal
from perturbax.cli._app import app
from perturbax.formats import Incident, LogEntry, Tally, Trace
from perturbax.recovery import Account
from perturbax.storage import open_store


def call(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    if result.exception:
        raise result.exception
    return result.output


def job(folder, last, kind=Killed, then=lambda manager: None, **options):
    with kind(folder, full_every=10, **options) as manager:
        state, report = manager.restore(np.zeros(512, np.float32))
        for step in range(report.step + 1, last + 1):
            manager.save(step, state := np.full(512, step, np.float32), metrics={"loss": 1 / step})
        then(manager)
        del state


def test_deaths_errors_damage_and_rollbacks_are_listed_and_clean_ends_are_not(tmp_path):
    job(tmp_path, 25)
    with pytest.raises(ZeroDivisionError):
        job(tmp_path, 33, px.Manager, lambda _: 1 / 0)
    job(tmp_path, 40, px.Manager)
    job(tmp_path, 50, px.Manager)
    next((tmp_path / "50").rglob("ocdbt.process_0/*/d/0")).write_bytes(b"")
    with pytest.warns(px.DamageWarning):
        job(tmp_path, 50, px.Manager)
    with pytest.warns(match="rolls the run back"), px.Manager(tmp_path) as manager:
        manager.save(21, manager.restore(np.zeros(512, np.float32), step=20)[0])
    found = px.incidents(tmp_path)
    assert [x.kind for x in found] == ["death", "death", "damaged file", "rollback"]
    assert found[0].is_estimate and found[0].step - found[0].steps_lost == 20
    assert (found[1].step, found[1].steps_lost, found[1].source) == (33, 0, "full")
    assert "ZeroDivisionError" in found[1].cause and "cut short" in found[2].cause
    assert (found[3].step, found[3].steps_lost) == (50, 30)
    assert [x.time for x in found] == sorted(x.time for x in found)


def test_a_preemption_is_listed_at_once_and_gets_its_cost_later(tmp_path):
    def notice(manager):
        os.kill(os.getpid(), signal.SIGTERM)
        manager.save(16, np.zeros(512, np.float32))

    job(tmp_path, 15, px.Manager, notice)
    (before,) = px.incidents(tmp_path)
    job(tmp_path, 20, px.Manager)
    (after,) = px.incidents(tmp_path)
    assert (before.kind, before.step, before.source) == ("preemption", 16, None)
    assert (after.time, after.source, after.steps_lost) == (before.time, "full", 0)


def test_the_cost_of_an_approximate_recovery_is_the_lag_of_the_metric(tmp_path):
    options = {
        "watch": "loss",
        "policy": px.checkpoint.delta(2),
        "patch_every": 5,
        "full_every": 999,
    }
    for last, lag in (100, 0), (200, 12):
        with Killed(tmp_path, **options) as manager:
            _, report = manager.restore(np.zeros(512, np.float32))
            for step in range(report.step + 1, last + 1):
                metrics = {"loss": 10 - (step - lag) / 128}
                manager.save(
                    step, np.full(512, step, np.float32), metrics=metrics, force=step == 200
                )
    (death,) = px.incidents(tmp_path)
    # The mean of 8 values is back at that of steps 93 to 100 when the eighth is of step 100.
    assert (death.is_exact, death.iteration_cost) == (False, 12)
    assert "iteration cost: 12 steps" in call("report", tmp_path)


def test_the_log_is_bounded_and_passes_over_a_torn_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(_journal, "_MOST_ENTRIES", 5)
    for step in range(12):
        Journal(open_store(tmp_path)).log(LogEntry(Incident(time=0, step=step, kind="death")))
    max((tmp_path / "incidents").iterdir()).write_bytes(b"torn")
    assert [x.step for x in px.incidents(tmp_path)] == [7, 8, 9, 10]


def test_time_that_two_rollbacks_lose_counts_once(tmp_path):
    for since, seconds in (100, 10), (90, 40), (200, 5):
        incident = Incident(time=0, step=0, kind="rollback", seconds_lost=seconds)
        Journal(open_store(tmp_path)).log(LogEntry(incident, "closes", since))
    assert [x.seconds_lost for x in px.incidents(tmp_path)] == [10, 30, 5]


def test_a_trace_is_bounded_and_keeps_spikes():
    trace = Trace("loss")
    for step in range(1000):
        trace.add(step, step, {333: 9.0, 777: float("nan")}.get(step, 1.0), most=64)
    assert 32 <= len(trace.points) <= 64
    assert [point[1:] for point in trace.points if point[2] != 1] == [(333, 9.0), (777, None)]


def test_goodput_and_the_hosts_that_fail_most():
    hosts = [("a",), ("b",), ("b", "c")]
    found = [Incident(time=0, step=0, kind="death", hosts=x, seconds_lost=2) for x in hosts]
    account = Account("", [], found, (), Tally(up=90, saving=5, repeating=10, restarting=10), None)
    assert account.goodput == 0.75 and account.hosts == [("b", 2, 4), ("a", 1, 2), ("c", 1, 2)]


def test_the_page_stands_alone_and_keeps_text_as_text(tmp_path):
    run, name = tmp_path / "<b>run", "$\\loss<script>--"
    with pytest.raises(RuntimeError), px.Manager(run, watch=name) as manager:
        for step in range(50):
            manager.save(step, np.ones(3), metrics={name: 1.0})
        raise RuntimeError("<img src=x>\x1b[31m [bold]")
    printed = call("report", run, "--html", page := tmp_path / "page.html")
    assert "<img src=x>\\x1b[31m [bold]" in printed and "Goodput" in printed
    text = page.read_text()
    assert "<svg" in text and "&lt;img src=x&gt;" in text
    assert not re.search(r'<(script|img|b>|link)|href="[^#]', text)


def test_rewinding_by_hand(tmp_path):
    train(tmp_path, 100, lambda _: 0.0, full_every=10)
    assert "step 40" in call("rewind", tmp_path, "--to", 47, "--skip", "50-59", "--skip", "70")
    state, (report,) = train(tmp_path, 100, lambda _: 0.0, full_every=10)
    assert report.step == 40
    assert state.tobytes() == undisturbed(100, [*range(50, 60), 70]).tobytes()
    assert train(tmp_path, 100, lambda _: 0.0)[1][0].step == 100
    call("rewind", tmp_path, "--to", 40, "--clear-skips")
    assert train(tmp_path, 100, lambda _: 0.0)[0].tobytes() == undisturbed(100).tobytes()


@pytest.mark.parametrize("when", [0, 20])
def test_a_job_that_runs_on_neither_undoes_a_rewind_nor_deletes_its_step(tmp_path, when):
    job(tmp_path, 20, px.Manager)
    with px.Manager(tmp_path, full_every=10, keep=1 if when == 0 else 4) as manager:
        state, _ = manager.restore(np.zeros(512, np.float32))
        for step in range(21, 101):
            if step == 21 + when:
                manager.wait()
                call("rewind", tmp_path, "--to", 15)
            manager.save(step, state)
    assert px.load(tmp_path)[1].step == 10


def test_rewinding_lets_a_job_that_gave_up_go_on(tmp_path):
    with pytest.raises(SystemExit):
        train(tmp_path, 999, lambda step: np.nan if step > 90 else 0.0, full_every=10)
    call("rewind", tmp_path, "--to", 90, "--clear-skips")
    assert train(tmp_path, 200, lambda _: 0.0)[0].tobytes() == undisturbed(200).tobytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rewind", "run", "--to", "0"], "no sound step at or before 0. It has: 1"),
        (["rewind", "run", "--to", "5", "--skip", "9-3"], "the first and the last step"),
        (["rewind", "nothing", "--to", "5"], "no run"),
        (["report", "nothing"], "Nothing was saved"),
        (["report", "run", "--html", "train.py"], "ends in .html"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    with px.Manager("run") as manager:
        manager.save(1, healing_worker.first())
    with pytest.raises(px.InputError, match=message):
        call(*words)
