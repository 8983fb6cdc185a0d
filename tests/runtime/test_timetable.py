"""Automatic intervals on a simulated clock: one job whose writes take known times."""

import dataclasses
import itertools
import math
from datetime import timedelta

import numpy as np
import pytest

import perturbax as px
from perturbax.formats import Tally
from perturbax.runtime._settings import ManagerSettings
from perturbax.runtime._timetable import Reading, Timetable
from perturbax.runtime._tuner import Tuner

DELTA = {"policy": px.checkpoint.delta(2)}


@dataclasses.dataclass
class Simulated:
    """`saves` has each one's time and levels, and `meetings` each one's time."""

    options: dict
    step_time: float = 1.0
    pause: float = 0.1
    write: float = 30.0
    meeting: float = 0.0

    def __post_init__(self):
        settings = ManagerSettings(**self.options)
        self.table, self.levels = Timetable(settings, Tuner(settings)), set(settings.intervals)
        self.now = self.paused = self.unreported = 0.0
        self.step = self.next = self.num_patches = self.longest = 0
        self.saves, self.meetings, self.costs, self.ends = [], [], {"bytes": 1e6}, {}

    def run(self, seconds):
        """Returns the times of each level's saves in that span."""
        start = self.now
        while self.now < start + seconds:
            ahead = max(self.next - self.step, 1)
            self.step, self.now = self.step + ahead, self.now + ahead * self.step_time
            self.meet()
        saves = [(time, levels) for time, levels in self.saves if time >= start]
        return {x: [time for time, levels in saves if x in levels] for x in self.levels}

    def meet(self):
        for level, (end, took) in list(self.ends.items()):
            if end <= self.now:
                self.costs[level] = took
                self.num_patches *= level != "full"
                del self.ends[level]
        busy = {*self.ends} | ({"full"} if "patch" in self.ends else set())
        busy |= {"patch"} if "full" not in self.costs else set()
        seen = Reading(busy, self.num_patches, self.unreported, dict(self.costs))
        self.now, self.unreported = self.now + self.meeting, self.meeting
        agenda = self.table.decide(self.step, self.now, seen, Tally())
        assert not agenda.levels & busy and agenda.next_step > self.step
        self.meetings.append(self.now)
        self.next = agenda.next_step
        if levels := agenda.levels if self.saves else self.levels - {"patch"}:
            self.table.saved(levels, self.now)
            self.saves.append((self.now, levels))
            self.now, self.paused = self.now + self.pause, self.paused + self.pause
            self.unreported += self.pause * (len(self.saves) > 1)
            self.costs["pause"] = self.pause + self.meeting
            took = {"full": self.write, "patch": 0.07 * self.write + 0.02, "snapshot": 0.02}
            self.ends |= {level: (self.now + took[level], took[level]) for level in levels}
            self.num_patches += "patch" in levels
            self.longest = max(self.longest, self.num_patches)


def gap(times):
    return np.median(np.diff(times))


@pytest.mark.parametrize(("pause", "mtbf"), [(1.0, 3600), (5.0, 21600), (0.5, 7200)])
def test_full_checkpoints_alone_lose_what_youngs_interval_does(pause, mtbf):
    every = gap(Simulated({"mtbf": mtbf}, pause=pause).run(10 * mtbf)["full"])
    lost, least = pause / every + every / (2 * mtbf), math.sqrt(2 * pause / mtbf)
    assert least <= lost <= least + 0.001


@pytest.mark.parametrize("most", [0.002, 0.02, 0.1])
@pytest.mark.parametrize("options", [{}, DELTA, DELTA | {"local_dir": "local"}], ids=len)
def test_it_keeps_within_the_overhead_that_is_allowed(options, most):
    job = Simulated(options | {"mtbf": 60, "max_overhead": most}, 0.1, pause=1.0, write=2.0)
    job.run(5000)
    assert most / 2 < (job.paused - job.pause) / job.now <= most * 1.1


@pytest.mark.parametrize("write", [0.2, 8, 30, 300])
@pytest.mark.parametrize("mtbf", [60, 600, 21600])
def test_chains_stay_short_and_few_meetings_are_idle(mtbf, write):
    job = Simulated(DELTA | {"mtbf": mtbf}, 0.2, pause=0.01, write=write)
    job.run(10 * write + 100)
    job.saves, job.meetings = job.saves[-1:], []
    job.run(50 * write + 2000)
    assert job.longest <= 6
    assert len(job.meetings) <= 1.5 * len(job.saves) + 4


@pytest.mark.parametrize(("write", "most"), [(4, 0), (20, 3), (2000, 6)])
def test_chains_are_shorter_where_decoding_is_slow_beside_storage(write, most):
    job = Simulated(DELTA | {"mtbf": 100 * write}, pause=0.01, write=write)
    job.costs["bytes"] = 1e9  # A patch is replayed in 1.4 s, and read in 7% of `write`.
    job.run(300 * write)
    assert bool(most) <= job.longest <= most


def test_it_follows_storage_that_turns_slow_and_fast_again():
    job = Simulated(DELTA | {"mtbf": 60}, 0.2, pause=0.01, write=0.3)
    for write in 0.3, 8.0, 0.3:
        job.write = write
        job.run(60)
        found = job.run(200)
        if write < 1:  # Patches would not pay.
            assert not found["patch"] and gap(found["full"]) < 2
        else:
            assert write <= gap(found["full"]) < 3 * write and gap(found["patch"]) < write / 2


def test_neither_a_stall_nor_dear_meetings_end_the_saves():
    job = Simulated({"mtbf": 600}, pause=0.001, write=0.5, meeting=0.005)
    job.run(3)
    job.unreported = 500.0
    assert np.diff([3, *job.run(3600)["full"], 3600]).max() < 30


def test_snapshots_are_taken_where_they_pay():
    options = {"mtbf": 3600, "local_dir": "local"}
    found = Simulated(options, write=120).run(20_000)
    assert gap(found["snapshot"]) < gap(found["full"]) / 2
    assert len(Simulated(options, write=0.2).run(20_000)["snapshot"]) <= 2


@pytest.mark.parametrize("step_time", [0.01, 1, 7])
def test_times_are_kept_whatever_a_step_takes(step_time):
    every = {"full_every": timedelta(minutes=10), "patch_every": timedelta(minutes=1)}
    job = Simulated(DELTA | every, step_time, write=3)
    found = job.run(6100)
    assert np.diff(found["full"]) == pytest.approx([600] * 10, abs=30)
    durable = np.diff(sorted(itertools.chain(*found.values())))
    assert durable.max() <= 61 + step_time and np.median(durable) == pytest.approx(60, abs=4)
    assert len(job.meetings) <= len(job.saves) + 20
