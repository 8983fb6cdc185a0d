"""Rank 0's decision at a meeting: which levels are due by the clock, and when to meet again.

It reads no clock and talks to nobody.
"""

from collections.abc import Collection, Mapping
from datetime import timedelta
from math import inf

from msgspec import Struct

from perturbax.formats import Tally
from perturbax.runtime._budget import Budget
from perturbax.runtime._settings import ManagerSettings
from perturbax.runtime._tuner import Tuner

_EARLY = 0.04  # A level is due this share of its interval before its time,
_ALONG = 0.25  # or this share, if it can share the capture of another.
_GROWTH = 3  # A guess at the step time is trusted for so many times the steps that it is from.
_TRUSTED = 8  # The steps that an earlier job's step time counts for.
_QUICKEST_WRITE = 0.01


class Reading(Struct, array_like=True):
    """How saving is going on one rank, or on all."""

    busy: set[str]  # The levels that could not take a save without waiting.
    num_patches: int  # In the chain that the next would go on.
    paused: float  # Seconds in the last meeting, and in the automatic save that it called for.
    costs: dict[str, float]

    @classmethod
    def of_all(cls, readings: list["Reading"]) -> "Reading":
        """A write ends with the slowest rank. The rank that pauses least waited for no other."""
        costs = {}
        for key in readings[0].costs:
            values = [each.costs[key] for each in readings if key in each.costs]
            costs[key] = min(values) if key == "pause" else max(values)
        busy = set().union(*(each.busy for each in readings))
        return cls(busy, readings[0].num_patches, min(each.paused for each in readings), costs)


class Agenda(Struct, array_like=True):
    """What a meeting has decided."""

    levels: frozenset[str]  # Those to save at this step.
    next_step: int  # Of the next meeting.
    wait: float = 0.0  # The seconds that it is meant to be away.
    may_patch: bool = True  # Whether the first save may go on with a restored chain.
    figures: dict[str, float] = {}  # Of the plan.


class _StepTime:
    """The seconds that a step takes, from the spans between meetings. Older ones fade."""

    def __init__(self, step: int, now: float, inherited: float | None) -> None:
        self._step, self._time = step, now
        self.num_steps = _TRUSTED if inherited else 0  # That it is known from.
        self._steps, self._seconds = float(self.num_steps), self.num_steps * (inherited or 0.0)

    @property
    def seconds(self) -> float:
        return max(self._seconds / max(self._steps, 1), 1e-9)

    def note(self, step: int, now: float, paused: float) -> float:
        """Returns the length of the span that ends now."""
        steps, elapsed, self._step, self._time = step - self._step, now - self._time, step, now
        if steps > 0:
            fade = 0.5 * (self.num_steps > 1)  # A first span is mostly the first save.
            self._steps = fade * self._steps + steps
            self._seconds = fade * self._seconds + max(elapsed - paused, 0)
            self.num_steps += steps
        return elapsed

    def steps_in(self, seconds: float) -> int:
        return max(min(round(seconds / self.seconds), _GROWTH * self.num_steps), 1)


class Timetable:
    """For one job, from its first save on.

    Args:
        full_age: The seconds of training since the newest full checkpoint, if the job may go on
            with a chain.
    """

    def __init__(self, settings: ManagerSettings, tuner: Tuner, full_age: float = 0.0) -> None:
        self._tuner, self._full_age, intervals = tuner, full_age, settings.intervals.items()
        self._automatic = {level for level, x in intervals if x is None}
        self._given = {
            level: x.total_seconds() for level, x in intervals if isinstance(x, timedelta)
        }
        self._budget, self._pace = Budget(settings.max_overhead), _StepTime(0, 0.0, None)
        self._last: dict[str, float] = {}  # When each level was last saved.
        self._blocked: dict[str, float] = {}  # Since when each has been due and busy.

    def saved(self, levels: Collection[str], now: float) -> None:
        if not self._last:
            self._last = {"full": now - self._full_age, "patch": now, "snapshot": now}
        self._last |= dict.fromkeys(levels, now)

    def decide(self, step: int, now: float, seen: Reading, tally: Tally) -> Agenda:
        if not self._last:
            return self._open(step, now, seen, tally)
        elapsed = self._pace.note(step, now, seen.paused)
        every, most, pause, figures = dict(self._given), None, 0.0, {}
        if self._automatic:
            # While the first is being written, all that is known is that it takes longer than this.
            writing = (now - self._last["full"]) * ("full" in seen.busy)
            costs = {"full": max(writing, _QUICKEST_WRITE)} | seen.costs
            measured, pace = self._tuner.plan(self._pace.seconds, costs, tally)
            every |= {level: x for level in self._automatic if (x := getattr(pace, level))}
            most, pause, figures = pace.most_patches, measured.pause, self._tuner.figures()
            self._budget.note(elapsed, seen.paused, pause)
            if "full" in seen.costs and self._pace.num_steps > _TRUSTED:
                self._tuner.explain(step, tally)

        times = self._times(every, self._last, seen, most, now)
        levels = self._choose(times, every, seen.busy, now)
        self._blocked = {
            x: self._blocked.get(x, now) for x in seen.busy if times.get(x, inf) <= now
        }
        if levels & self._automatic:
            self._budget.spend(now, pause)
        if "full" in levels and seen.costs.get("full", 0) < every.get("patch", 0):
            self._last["patch"] = now  # It will be durable before a patch is due.
        last = self._last | dict.fromkeys(levels, now)
        after = Reading(seen.busy | levels, seen.num_patches + ("patch" in levels), 0, seen.costs)
        times = self._times(every, last, after, most, now)
        wait = min(max(times[x], self._ready_at(x, after, last, now)) for x in times) - now
        return Agenda(frozenset(levels), step + self._pace.steps_in(wait), wait, figures=figures)

    def _open(self, step: int, now: float, seen: Reading, tally: Tally) -> Agenda:
        """The first save is due in any case. The run's last job may have left its costs."""
        self._pace = _StepTime(step, now, seen.costs.get("step"))
        may_patch, wait = "patch" not in self._automatic or not seen.num_patches, 0.0
        if self._automatic and {"full", "step"} <= seen.costs.keys():
            pace = self._tuner.plan(self._pace.seconds, seen.costs, tally)[1]
            wait = min(filter(None, [pace.full, pace.patch, pace.snapshot, *self._given.values()]))
            if "patch" in self._automatic:
                may_patch = pace.patch > 0 and seen.num_patches < pace.most_patches
        return Agenda(frozenset(), step + self._pace.steps_in(wait), wait, may_patch)

    def _times(
        self,
        every: Mapping[str, float],
        last: Mapping[str, float],
        seen: Reading,
        most: int | None,
        now: float,
    ) -> dict[str, float]:
        """When each level falls due. A chain gets no more than `most` automatic patches."""
        times = {level: last[level] + interval for level, interval in every.items()}
        if most is None or "patch" not in times or "patch" not in self._automatic:
            return times
        room, end = most - seen.num_patches, last["full"] + seen.costs.get("full", 0)
        if room <= 0:  # Only a new chain makes room, and a full checkpoint may be under way.
            due = times.pop("patch")
            times["full"] = min(times["full"], due) if "full" not in seen.busy else due
        elif end > now:  # Spread those that are left over the time until the new chain begins.
            times["patch"] = max(times["patch"], last["patch"] + (end - last["patch"]) / (room + 1))
        return times

    def _choose(
        self, times: Mapping[str, float], every: Mapping[str, float], busy: set[str], now: float
    ) -> set[str]:
        soon = {x: now + max(_EARLY * every[x], self._pace.seconds / 2) for x in times}
        free = times.keys() - busy
        free -= {x for x in free & self._automatic if soon[x] < self._budget.opens}
        if levels := {x for x in free if times[x] <= soon[x]}:
            along = (times.keys() - busy) & self._automatic
            levels |= {x for x in along if x == "snapshot" or times[x] <= now + _ALONG * every[x]}
        return levels - {"patch"} if "full" in levels else levels

    def _ready_at(self, level: str, seen: Reading, last: Mapping[str, float], now: float) -> float:
        """When a level may next be able to save. The longer it is held up, the later to look."""
        ready = self._budget.opens if level in self._automatic else now
        if level not in seen.busy:
            return ready
        again = now + (now - self._blocked.get(level, now)) / 2
        return max(ready, again, last[level] + seen.costs.get(level, 0))
