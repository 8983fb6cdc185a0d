"""The due rule and the automatic intervals, for one rank on a fake clock, with the real planner."""

import dataclasses
import heapq
import itertools
import math
from datetime import timedelta

import numpy as np
import pytest

from perturbax.bounds.pace import PatchCosts
from perturbax.formats import Tally
from perturbax.schedule import (
    Call,
    Captured,
    Finished,
    Gate,
    Mark,
    Meet,
    Reply,
    Restored,
    Rules,
    Run,
    Summon,
    Summoned,
    Take,
    Tick,
    advance,
    decide,
    next_tick,
    note_progress,
)

FULL = {"full": None}
PATCHES = FULL | {"patch": None}
SNAPSHOTS = FULL | {"snapshot": None}


def seconds(count):
    return timedelta(seconds=count)


@dataclasses.dataclass
class Loop:
    """Calls `save` after every step. Each part of a save takes a known time."""

    intervals: dict
    step_time: float = 1.0
    pause: float = 0.1
    write: float = 30.0  # Of a full checkpoint. A patch takes 7% of that.
    snapshot_write: float = 0.02
    size: float = 1e6
    mtbf: float = 21600.0
    max_overhead: float = 0.02
    lacks_room: bool = False

    def __post_init__(self):
        patches = PatchCosts.of(2) if "patch" in self.intervals else None
        settings = {"mtbf": self.mtbf, "max_overhead": self.max_overhead, "patches": patches}
        self._run, self._gate = Run(rules=Rules(intervals=self.intervals, **settings)), Gate()
        self._events, self._order = [], itertools.count()
        self._progress = self._tick_at = None
        self.now = self.paused = 0.0
        self.step = self.num_meetings = 0
        self.saves = []  # Each one's time and plan.

    def train(self, duration):
        """Returns the times of each level's saves in that span."""
        end, first = self.now + duration, len(self.saves)
        while self.now < end:
            self._pass(self.now + self.step_time)
            self.step += 1
            self.save()
        saves = self.saves[first:]
        return {x: [time for time, plan in saves if x in plan.levels] for x in self.intervals}

    def save(self, *, force=False):
        gate, start, previous = self._gate, self.now, self._gate.step
        self._progress = Mark(self.step, start)
        gate.count(self.step, is_save=True)
        if force or gate.must_meet(is_save=True):
            gate.meet()
            gate.forget_summons(gate.met)
            self._run = note_progress(self._run, self._progress)
            self._post(Call(kind="save", step=self.step, previous=previous, force=force))
            while self._run.calls:
                self._pass(self._events[0][0])
            self.paused += self.now - start

    def restore(self, tally):
        self._post(Restored(step=self.step, full=Mark(self.step, 0.0), tally=tally))

    def steps(self, level):
        return [plan.step for _, plan in self.saves if level in plan.levels]

    def longest_chain(self, since=0.0):
        fulls = [n for n, (time, plan) in enumerate(self.saves) if plan.reason and time >= since]
        spans = (self.saves[a:b] for a, b in itertools.pairwise(fulls))
        return max(
            sum(bool(plan.parent) for _, plan in span) for span in [*spans, self.saves[fulls[-1] :]]
        )

    def _pass(self, until):
        while True:
            event_at = self._events[0][0] if self._events else math.inf
            tick_at = self._tick_at or math.inf
            if min(event_at, tick_at) > until:
                break
            self.now = min(event_at, tick_at)
            is_event = event_at <= tick_at
            self._post(heapq.heappop(self._events)[2] if is_event else Tick(self._progress))
        self.now = until

    def _post(self, event):
        self._run, jobs = advance(self._run, event, self.now)
        self._tick_at = next_tick(self._run, self.now)
        for job in jobs:
            if isinstance(job, Reply):
                self._gate.bounds = self._run.bounds
            else:
                delay, event = self._do(job)
                heapq.heappush(self._events, (self.now + delay, next(self._order), event))

    def _do(self, job):
        if isinstance(job, Summon):
            self._gate.summon(self._gate.position)
            return 0.0, Summoned()
        if isinstance(job, Meet):
            self.num_meetings += 1
            return 0.0, decide(job.run, [job.status], self.now)
        if isinstance(job, Take):
            self.saves.append((self.now, job.plan))
            found = {"seconds": self.pause, "size": self.size, "lacks_room": self.lacks_room}
            return self.pause, Captured(epoch="000001-00000000", payload="capture", **found)
        took, size = {
            "full": (self.write, self.size),
            "patch": (0.07 * self.write + 0.01, 0.07 * self.size),
            "encode": (0.01, 0),
            "snapshot": (self.snapshot_write, self.size),
        }.get(job.kind, (0.0, 0))
        return took, Finished(job.worker, took, int(size), "patch", most_waiting=8)


def gap(times):
    return np.median(np.diff(times))


def longest_gap(start, times, end):
    return np.diff([start, *times, end]).max()


# Intervals that are given.


def test_intervals_in_steps_fall_on_their_multiples():
    loop = Loop({"full": 12, "patch": 4, "snapshot": 3}, write=0.5)
    loop.step = 4
    loop.train(28)
    assert loop.step == 31
    assert loop.steps("full") == [5, 12, 24]
    assert loop.steps("patch") == [8, 16, 20, 28]
    assert loop.steps("snapshot") == [5, *range(6, 31, 3)]
    assert loop.num_meetings == len(loop.saves)


def test_a_multiple_that_the_loop_passes_over_falls_on_the_next_call():
    loop = Loop({"full": 10}, write=0.1)
    for loop.step in range(0, 50, 7):
        loop.save()
    assert loop.steps("full") == [0, 14, 21, 35, 42]


@pytest.mark.parametrize("step_time", [0.05, 1, 7])
def test_times_are_kept_whatever_a_step_takes(step_time):
    loop = Loop({"full": seconds(600), "patch": seconds(60)}, step_time, write=3)
    found = loop.train(3100)
    assert len(found["full"]) == 6
    assert all(600 <= x <= 600.2 + step_time for x in np.diff(found["full"]))
    durable = np.diff(sorted(itertools.chain(*found.values())))
    assert durable.max() <= 60.2 + step_time and np.median(durable) >= 60
    assert loop.num_meetings == len(loop.saves)


def test_a_forced_save_starts_the_time_anew():
    loop = Loop({"full": seconds(100)}, pause=0.0, write=1)
    loop.train(60)
    loop.save(force=True)
    loop.train(250)
    assert loop.steps("full") == [1, 60, 160, 260]


def test_the_loop_does_not_wait_for_storage_that_is_slower_than_a_time():
    loop = Loop({"full": seconds(5)}, write=30)
    found = loop.train(300)
    assert len(found["full"]) == 10 and longest_gap(0, found["full"], loop.now) < 31.2
    assert loop.paused == pytest.approx(0.1 * len(loop.saves))


@pytest.mark.parametrize("others", [1, seconds(0.01)], ids=["steps", "time"])
def test_levels_that_are_always_busy_do_not_keep_full_checkpoints_out(others):
    intervals = {"full": seconds(60), "patch": others, "snapshot": seconds(0.01)}
    loop = Loop(intervals, 0.3, write=20, snapshot_write=1.1)
    assert longest_gap(0, loop.train(400)["full"], loop.now) < 65


def test_snapshots_without_room_cost_no_meetings_and_go_on_once_there_is_room():
    loop = Loop({"full": seconds(100), "snapshot": seconds(2)}, write=1, lacks_room=True)
    loop.train(250)
    assert loop.num_meetings == len(loop.steps("full")) == 3
    loop.lacks_room = False
    loop.train(100)
    assert gap(loop.train(100)["snapshot"]) < 3.2


# No guess stops a job from saving.


@pytest.mark.parametrize("intervals", [{"full": seconds(20)}, FULL, PATCHES], ids=str)
@pytest.mark.parametrize("upset", ["jump", "quick steps", "long pause", "long write", "long step"])
def test_saving_goes_on_as_before(intervals, upset):
    loop = Loop(intervals, 0.5, pause=0.02, write=2, mtbf=600)
    loop.train(100)
    usual = gap(loop.train(100)["full"])
    if upset == "jump":
        loop.step += 10**9
    elif upset == "quick steps":
        loop.step_time = 0.0005
        loop.train(5)
    elif upset == "long step":
        loop.step_time = 300
        loop.train(1)
    else:
        loop.pause, loop.write = (40, 2) if upset == "long pause" else (0.02, 40)
        loop.save(force=True)
        loop.pause, loop.write = 0.02, 2
        loop.train(40)
    loop.step_time, start = 0.5, loop.now
    assert longest_gap(start, loop.train(200)["full"], loop.now) <= 2.5 * usual


def test_a_stall_in_the_very_first_save_does_not_end_the_saves():
    loop = Loop(FULL, pause=500, write=0.5, mtbf=600)
    loop.train(1)
    loop.pause, start = 0.001, loop.now
    assert longest_gap(start, loop.train(600)["full"], loop.now) < 30


def test_a_stall_that_an_earlier_job_measured_does_not_end_the_saves():
    loop = Loop(FULL, pause=0.001, write=0.5, mtbf=600)
    loop.restore(Tally(costs={"pause": 500.0, "full": 0.5, "step": 1.0}))
    assert longest_gap(0, loop.train(600)["full"], loop.now) < 30


# Automatic intervals.


@pytest.mark.parametrize(("pause", "mtbf"), [(1.0, 3600), (5.0, 21600), (0.5, 7200)])
def test_full_checkpoints_alone_lose_what_youngs_interval_does(pause, mtbf):
    loop = Loop(FULL, pause=pause, mtbf=mtbf)
    loop.train(mtbf / 40)
    every = gap(loop.train(mtbf / 8)["full"])
    lost, least = pause / every + every / (2 * mtbf), math.sqrt(2 * pause / mtbf)
    assert least <= lost <= least + 0.001


@pytest.mark.parametrize("most", [0.005, 0.02])
@pytest.mark.parametrize("intervals", [FULL, PATCHES, PATCHES | SNAPSHOTS], ids=len)
def test_it_keeps_within_the_overhead_that_is_allowed(intervals, most):
    loop = Loop(intervals, 0.1, pause=0.2, write=2.0, mtbf=60, max_overhead=most)
    loop.train(20)
    start, paused = loop.now, loop.paused
    loop.train(3 / most)
    assert most / 2 < (loop.paused - paused) / (loop.now - start) <= most * 1.15


@pytest.mark.parametrize("write", [0.2, 8, 100])
@pytest.mark.parametrize("mtbf", [60, 21600])
def test_chains_stay_short_and_few_meetings_are_idle(mtbf, write):
    loop = Loop(PATCHES, 0.2, pause=0.01, write=write, mtbf=mtbf)
    loop.train(10 * write + 200)
    assert loop.longest_chain() <= 6
    assert loop.num_meetings <= 1.5 * len(loop.saves) + 4


@pytest.mark.parametrize("size", [1e8, 1e9, 1e10])
def test_bytes_are_written_only_where_they_gain_more_than_their_price(size):
    """Young's interval, with five seconds for each gigabyte in the place of the pause."""
    loop = Loop({"full": None}, pause=0.01, write=size / 1e9, size=size, mtbf=21600)
    young = math.sqrt(2 * 5e-9 * size * loop.mtbf)
    found = loop.train(5 * young)
    assert 0.9 * young <= gap(found["full"]) <= 2 * young
    figures = loop.saves[-1][1].figures
    assert figures["bytes_a_day"] == pytest.approx(size * 86400 / gap(found["full"]), rel=0.25)


def test_patches_spare_the_bytes_of_full_checkpoints_even_on_fast_storage():
    loop = Loop(PATCHES, pause=0.1, write=1, size=1e9, mtbf=3600)
    found = loop.train(3000)
    assert loop.longest_chain() <= 6 and len(found["patch"]) > 3 * len(found["full"])


def test_it_follows_storage_that_turns_slow_and_fast_again():
    loop = Loop(PATCHES, 0.2, pause=0.01, mtbf=60)
    for write in 0.3, 8.0, 0.3:
        loop.write = write
        loop.train(60)
        found = loop.train(60)
        if write < 1:  # Patches would not pay.
            # A save is priced at 0.01 s, and it has not failed yet.
            young = math.sqrt(2 * (loop.pause + 0.01) * (loop.mtbf + loop.now))
            assert not found["patch"] and gap(found["full"]) < 2 * young
        else:
            assert write <= gap(found["full"]) < 3 * write and gap(found["patch"]) < write / 2


def test_two_slow_first_captures_do_not_put_off_the_next_save():
    loop = Loop(SNAPSHOTS, pause=5.0, write=120, mtbf=60)
    while len(loop.saves) < 2:
        loop.train(1)
    loop.pause = 0.01
    assert len(loop.train(60)["snapshot"]) > 20  # At 2% of the time, 5 s would allow one in 250 s.


def test_snapshots_are_taken_where_they_pay():
    found = Loop(SNAPSHOTS, write=120, mtbf=3600).train(2000)
    assert gap(found["snapshot"]) < gap(found["full"]) / 2
    assert len(Loop(SNAPSHOTS, write=0.2, mtbf=3600).train(2000)["snapshot"]) <= 3
