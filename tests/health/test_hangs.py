"""`hang_timeout`, in real processes. They all run at once, since they mostly wait."""

import contextlib
import datetime
import re
import signal
import time

import hang_worker
import numpy as np
import pytest

import perturbax as px
from perturbax.errors import HANG_STATUS
from perturbax.health._hang_report import StuckAt, summarise
from perturbax.launch.processes import forked, running, send
from perturbax.manager._settings import ManagerSettings

SIZES = {
    "a_collective": 3,
    "a_frozen_coordinator": 2,
    "a_slow_write": 1,
    "the_gil": 1,
    "the_first_step": 1,
    "no_hang": 1,
    "leaving_a_fork": 1,
    "leaving_a_fork_of_a_checkpointer": 1,
    "collected_by_the_watchdog": 1,
    "running_ahead": 1,
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """For each script: its ranks' exit statuses, their output, and its folder."""
    with contextlib.ExitStack() as stack:
        jobs, end = {}, time.monotonic() + 200
        for script, size in SIZES.items():
            folder = tmp_path_factory.mktemp(script)
            launch = forked(folder / "log", hang_worker.main, script, folder)
            hosts = [f"host-{rank}" for rank in range(size)]
            jobs[script] = stack.enter_context(running(launch, hosts, 0))[0], folder
        frozen = jobs["a_frozen_coordinator"][0][0]
        waited_for = [rank for ranks, _ in jobs.values() for rank in ranks if rank is not frozen]
        while any(rank.poll() is None for rank in waited_for) and time.monotonic() < end:
            time.sleep(0.1)
        send(frozen, signal.SIGKILL)
        return {
            script: ([rank.poll() for rank in ranks], (folder / "log").read_text(), folder)
            for script, (ranks, folder) in jobs.items()
        }


def test_ranks_in_a_collective_or_a_save_report_and_name_the_one_behind(ended):
    statuses, log, _ = ended["a_collective"]
    assert statuses == [86] * 3 == [HANG_STATUS] * 3, log
    for rank, step in enumerate([5, 6, 4]):
        assert f"Rank {rank} on host-{rank} hangs after step {step}," in log
    assert log.count("behind first:\n  rank 2 on host-2: after step 4, in load_batch (") == 3, log
    assert "after step 6, in perturbax's `save`, from a_collective (hang_worker.py:" in log
    assert "in sync_global_devices" in log and "Thread perturbax-summons" in log
    assert re.search(r"Rank 1 on host-1 hangs .*\(rank [02] has given up\)", log)


def test_a_frozen_coordinator_holds_up_neither_the_report_nor_the_exit(ended):
    statuses, log, _ = ended["a_frozen_coordinator"]
    assert statuses[1] == HANG_STATUS, log
    assert "Rank 1 on host-1 cannot tell where the others are: rank 0 is frozen" in log
    assert "gives up on its writes" in log


def test_a_write_in_flight_is_finished_and_a_loop_that_wakes_up_starts_no_other(ended):
    statuses, log, folder = ended["a_slow_write"]
    assert statuses == [HANG_STATUS], log
    assert "hangs after step 4" in log and "printed but not flushed" in log
    state, report = px.load(folder / "run")
    assert report.step == 4 and (state["w"] == 4).all()


def test_it_fires_though_the_gil_is_never_released(ended):
    statuses, log, _ = ended["the_gil"]
    assert statuses == [HANG_STATUS] and "in the_gil" in log, log


def test_a_checkpointer_whose_first_step_never_ends_is_ended_too(ended):
    statuses, log, _ = ended["the_first_step"]
    assert statuses == [HANG_STATUS] and "hangs before its first step" in log, log
    assert float(re.findall(r"no sign of life for (\S+) s", log)[0]) >= 10 * 0.1 + 1


def test_what_is_only_slow_is_no_hang(ended):
    statuses, log, _ = ended["no_hang"]
    assert statuses == [0] and "hangs" not in log and "Timeout" not in log, log


@pytest.mark.parametrize("script", ["leaving_a_fork", "leaving_a_fork_of_a_checkpointer"])
def test_a_forked_child_does_not_wait_for_its_parents_writes(ended, script):
    statuses, log, folder = ended[script]
    assert statuses == [0], log
    assert px.load(folder / "run")[1].step == 1


def test_a_dropped_manager_may_be_collected_on_its_watchdogs_thread(ended):
    statuses, log, _ = ended["collected_by_the_watchdog"]
    assert statuses == [0], log


def test_a_save_may_wait_for_queued_steps_but_not_as_long_for_one(ended):
    statuses, log, _ = ended["running_ahead"]
    assert statuses == [HANG_STATUS] and "caught up" in log and "hangs after step 8" in log, log


def test_the_survey_of_a_large_job_is_short_and_has_the_odd_ranks_first():
    positions = [StuckAt(7, "step")] * 4096
    positions[9], positions[77], positions[4000] = StuckAt(7, "read"), None, StuckAt(6, "step")
    assert summarise(positions, lambda rank: f"n{rank // 8}").splitlines()[1:] == [
        "  rank 77 on n9: no answer (frozen, dead, or not stuck)",
        "  rank 4000 on n500: after step 6, in step",
        "  rank 9 on n1: after step 7, in read",
        "  rank 0 on n0, rank 1 on n0, rank 2 on n0, rank 3 on n0 and 4089 more: after step 7, in "
        "step",
    ]
    scattered = summarise([StuckAt(step, "step") for step in range(4096)], str)
    assert len(scattered) < 500 and scattered.endswith("4090 more, which are no further behind")


@pytest.mark.parametrize("bad", [0, -1, np.nan, True, "soon", datetime.timedelta(0)])
def test_a_bad_timeout_is_refused(tmp_path, bad):
    with pytest.raises(px.InputError, match="`hang_timeout` is "):
        px.Manager(tmp_path, hang_timeout=bad)


@pytest.mark.parametrize("time", [300, "5m", datetime.timedelta(minutes=5)])
def test_both_timeouts_take_any_form_of_time(time):
    settings = ManagerSettings(timeout=time, hang_timeout=time)
    assert (settings.timeout, settings.hang_timeout) == (300, 300)
