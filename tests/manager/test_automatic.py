"""A Manager that is given no intervals, or gives them as times, on a real clock."""

import itertools
import logging
import threading
import time
from datetime import timedelta

import pytest
from disks import PACK, before_writes
from runs import Killed
from states import assert_same_bits, small

import perturbax as px


def train(manager, first, is_done):
    """Steps of 2 ms until `is_done`. Returns the last."""
    deadline, step = time.monotonic() + 120, first
    while not is_done(step):
        assert time.monotonic() < deadline, manager.metrics
        time.sleep(0.002)
        step += 1
        manager.save(step, small(step), extra=step)
    return step


@pytest.mark.parametrize("level", ["full", "patch", "snapshot"])
def test_each_level_works_with_nothing_else(tmp_path, monkeypatch, caplog, level):
    options = {"mtbf": "20s", "max_overhead": 0.3}
    options |= {"patch": {"policy": px.checkpoint.delta(2)}}.get(level, {})
    options |= {"snapshot": {"local_dir": tmp_path / "local"}}.get(level, {})
    if level != "full":  # Or else they would not pay.
        before_writes(PACK, lambda: time.sleep(1), monkeypatch.setattr)
    with caplog.at_level(logging.INFO, "perturbax"), Killed(tmp_path / "run", **options) as job:
        keys, metrics = set(job.metrics), lambda: job.metrics
        train(job, 0, lambda _: metrics()[f"{level}/count"] >= 3 and metrics()["full/count"] >= 2)
    assert set(job.metrics) == keys and 20 <= job.metrics["plan/mtbf"] < 200
    assert job.metrics["plan/full_every"] >= 1 and job.metrics["lost/saving"] > 0
    line = next(x for x in caplog.records if getattr(x, "perturbax", {}).get("event") == "plan")
    assert "Saving a full checkpoint every" in line.message and "to repeating" in line.message
    state, report = Killed(tmp_path / "run", **options).restore(small(0), exact=True)
    assert report.step == report.extra > 1
    assert_same_bits(state, small(report.step))


def test_it_never_waits_for_storage(tmp_path, monkeypatch):
    go, options = threading.Event(), {"mtbf": "5s", "max_overhead": 0.5}
    with Killed(tmp_path, policy=px.checkpoint.lossless(), **options) as job:
        step = train(job, 0, lambda _: job.metrics["full/count"] >= 2)
        job.wait()
        before_writes("*", lambda: go.wait(100), monkeypatch.setattr)
        before = job.metrics
        step = train(job, step, lambda now: now > step + 500)
        assert job.metrics["save/count"] <= before["save/count"] + 2
        assert not go.is_set() and job.metrics["full/count"] == before["full/count"]
        go.set()
        train(job, step, lambda _: job.metrics["full/step"] > step)


def test_a_time_as_the_interval(tmp_path):
    start = time.time()
    with Killed(tmp_path, full_every=timedelta(seconds=0.3), keep=None) as job:
        train(job, 0, lambda _: job.metrics["full/count"] >= 4)
    times = [each.time for each in px.history(tmp_path)]
    assert all(when - start > 0.2 * number for number, when in enumerate(times))
    assert job.metrics["plan/full_every"] == 0


def test_a_given_interval_is_kept_beside_automatic_ones(tmp_path):
    with Killed(tmp_path / "run", local_dir=tmp_path / "local", snapshot_every=5) as job:
        saved = [step for step in range(1, 21) if job.save(step, small(step))]
    assert saved == [1, 5, 10, 15, 20]


def test_failures_and_time_lost_add_up_over_restarts(tmp_path, monkeypatch):
    clock = time.time

    def life(start, **ending):
        monkeypatch.setattr(time, "time", lambda: clock() + start)
        with Killed(tmp_path, mtbf="1d") as job:
            step = job.restore(small(0))[1].step
            for n in 1, 2:
                job.save(step + n, small(0), **ending)
        return job.metrics

    for count in range(4):
        metrics = life(1000 * count)
        assert metrics["lost/failures"] == count
        down = metrics["lost/restarting"] + metrics["lost/repeating"]
        assert down == pytest.approx(1000 * count, abs=100)
    assert metrics["plan/mtbf"] < 600  # They came within seconds.
    assert life(4000, force=True)["lost/failures"] == 4
    metrics = life(9000)  # The job before had ended as it meant to.
    assert (metrics["lost/failures"], round(metrics["lost/restarting"], -3)) == (4, 4000)


def test_fixed_intervals_that_take_much_time_get_one_warning(tmp_path, monkeypatch, caplog):
    before_writes(PACK, lambda: time.sleep(0.1), monkeypatch.setattr)
    with Killed(tmp_path, full_every=1) as job:
        for step in range(16):
            job.save(step, small(step))
    assert caplog.text.count("with full_every=1. Save less often") == 1


@pytest.mark.parametrize(
    "given",
    [
        {"policy": px.checkpoint.lossless(), "patch_every": 1},
        {"snapshot_every": 1},
        {"snapshot_every": timedelta(milliseconds=1)},
    ],
    ids=["patches", "snapshots", "snapshots by time"],
)
def test_a_level_that_never_rests_does_not_starve_the_full_checkpoints(tmp_path, given):
    local = {} if "policy" in given else {"local_dir": tmp_path / "local"}
    with Killed(tmp_path / "run", mtbf="3s", max_overhead=0.3, **given, **local) as job:
        step = train(job, 0, lambda _: job.metrics["full/count"] >= 4)
    assert job.metrics["full/step"] > step / 2


def test_what_is_due_stays_due_until_it_is_saved(tmp_path):
    with Killed(tmp_path, mtbf="5s", max_overhead=0.3) as job:
        for step in itertools.takewhile(lambda _: job.metrics["full/count"] < 3, range(30_000)):
            time.sleep(0.002)
            if job.should_save(step) and job.metrics["full/count"] == job.metrics["save/count"]:
                job.save(step + 1, small(step))
        assert job.metrics["full/count"] >= 3


def test_a_patch_long_after_its_full_checkpoint_is_restored(tmp_path):
    options = {"policy": px.checkpoint.delta(2)}
    with Killed(tmp_path, full_every=10**6, patch_every=5000, **options) as job:
        for step in 1, 5000:
            job.save(step, small(step))
    assert Killed(tmp_path, **options).restore(small(0))[1].step == 5000


def test_frequent_checkpoints_do_not_hurry_away_what_a_rollback_set_aside(tmp_path):
    with Killed(tmp_path, mtbf="5s", max_overhead=0.3) as job:
        job.save(10**6, small(7))
        with pytest.warns(UserWarning, match="rolls the run back"):
            job.save(1, small(1))
        train(job, 1, lambda _: job.metrics["full/count"] >= 6)
    assert len(px.history(tmp_path)) == 3  # The newest two, and the oldest.
    assert_same_bits(px.load(tmp_path, small(0), step=10**6)[0], small(7))
