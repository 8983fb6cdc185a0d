"""Intervals that go by the clock. Ranks' clocks differ, so they meet at steps agreed beforehand."""

import time

from perturbax.runtime._job import Job
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._schedule import Due
from perturbax.runtime._timetable import Agenda, Reading, Timetable
from perturbax.runtime._tuner import Tuner

_RETRY = 20  # After so many full checkpoints without it, a level's old costs are forgotten.


class Pacer:
    """All ranks make the same calls in the same order."""

    def __init__(self, job: Job, metrics: Metrics) -> None:
        self._job, self._metrics, self._tuner = job, metrics, Tuner(job.settings)
        self._unused = {"patch": 0, "snapshot": 0}
        self._paused, self._is_automatic = 0.0, False  # As in a `Reading`; whether its save is.
        self.restart(0.0)

    def restart(self, full_age: float) -> None:
        """After a recovery. `full_age` is as for a `Timetable`."""
        self._timetable = Timetable(self._job.settings, self._tuner, full_age)
        self._step, self._next, self._alarm = -1, 0, 0.0  # The last step, and the next meeting.
        self._meeting: float | None = None  # Its seconds, until its save is over.

    def is_due(self, step: int) -> bool:
        """Whether to meet, once a step. A lone process can go by its own clock too."""
        before, self._step = self._step, step
        is_late = self._job.peers.size == 1 and time.monotonic() >= self._alarm
        return step != before and (step >= self._next or step < before or is_late)

    def meet(self, step: int) -> Agenda:
        job, metrics, start = self._job, self._metrics, time.monotonic()

        def read() -> Reading:
            busy = set().union(*(level.busy() for level in job.levels))
            return Reading(busy, job.durable.num_patches, self._paused, metrics.costs.all())

        def judge(readings: list[Reading]) -> Agenda:
            seen = Reading.of_all(readings)
            return self._timetable.decide(step, time.monotonic(), seen, job.account.so_far())

        agenda = job.peers.agree(f"see what is due at step {step}", read, judge, (Reading, Agenda))
        metrics.values.update(agenda.figures)
        if agenda.figures:
            metrics.costs.add("step", agenda.figures["plan/step_seconds"])
        now = time.monotonic()
        self._next, self._alarm = agenda.next_step, now + agenda.wait
        self._meeting = now - start if agenda.levels else None
        self._paused = now - start
        self._is_automatic = any(job.settings.intervals[x] is None for x in agenda.levels)
        metrics.met(now - start)
        return agenda

    def saved(self, due: Due, pause: float) -> float:
        """Note any save. Returns its pause together with that of the meeting that called for it."""
        levels = [level for level in ("full", "patch", "snapshot") if getattr(due, level)]
        self._timetable.saved(levels, time.monotonic() - pause)
        for level, count in self._unused.items():
            self._unused[level] = 0 if level in levels else count + due.full
            if self._unused[level] == _RETRY:
                self._metrics.costs.forget(level, f"{level}/bytes", f"{level}/gap")
        meeting, self._meeting = self._meeting, None
        if meeting is None:
            return pause
        self._paused += pause * self._is_automatic
        return pause + meeting
