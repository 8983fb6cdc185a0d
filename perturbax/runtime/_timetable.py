"""Rank 0's decision at a meeting: which levels are due by the clock, and when to meet again.

It reads no clock and talks to nobody.
"""

from collections.abc import Collection, Mapping
from datetime import timedelta

from msgspec import Struct

from perturbax.formats import Tally
from perturbax.runtime._settings import ManagerSettings
from perturbax.runtime._tuner import Tuner

_EARLY = 0.04  # A level is due this share of its interval before its time,
_ALONG = 0.25  # or this share, if it can share the capture of another.
_SAVED_UP = 4  # The most pauses' worth of `max_overhead` that can be put by.
_GROWTH = 3  # A guess at the step time is trusted for so many times the steps that it is from.
_QUICKEST_WRITE = 0.01


class Reading(Struct, array_like=True):
    """How saving is going on one rank, or on all."""

    busy: set[str]  # The levels that could not take a save without waiting.
    num_patches: int  # In the chain that the next would go on.
    paused: float  # Seconds so far, in meetings and the saves that they called for.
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


class Timetable:
    """For one job, from its first save on.

    Args:
        full_age: The seconds of training in the chain that the job may go on with.
    """

    def __init__(self, settings: ManagerSettings, tuner: Tuner, full_age: float = 0.0) -> None:
        self._settings, self._tuner, self._full_age = settings, tuner, full_age
        self._automatic = {level for level, x in settings.intervals.items() if x is None}
        self._last: dict[str, float] = {}  # When each level was last saved.
        self._mark: tuple[int, float, float] | None = None  # The last meeting's step, time, pauses.
        self._steps = self._seconds = 0.0  # Sums that fade, whose ratio is the step time.
        self._num_steps, self._credit = 0, 0.0

    def saved(self, levels: Collection[str], now: float) -> None:
        if not self._last:
            self._last = {"full": now - self._full_age, "patch": now, "snapshot": now}
        self._last |= dict.fromkeys(levels, now)

    def decide(self, step: int, now: float, seen: Reading, tally: Tally) -> Agenda:
        if not self._last:
            return self._open(step, now, seen, tally)
        step_time = self._measure(step, now, seen)
        every = {
            level: x.total_seconds()
            for level, x in self._settings.intervals.items()
            if isinstance(x, timedelta)
        }
        costs, most, pause, figures = seen.costs, None, 0.0, {}
        if self._automatic:
            # While the first is being written, all that is known is that it takes longer than this.
            writing = max(now - self._last["full"], _QUICKEST_WRITE) * ("full" in seen.busy)
            costs = {"full": writing or _QUICKEST_WRITE} | costs
            measured, pace = self._tuner.plan(step_time, costs, tally)
            every |= {level: x for level in self._automatic if (x := getattr(pace, level))}
            most, pause, figures = pace.most_patches, measured.pause, self._tuner.figures()
            self._credit = min(self._credit, _SAVED_UP * pause)
            if "full" in seen.costs:
                self._tuner.explain(step, tally)

        times = self._times(every, self._last, seen, most, now)
        levels = self._choose(times, every, seen.busy, now, step_time)
        last = self._last | dict.fromkeys(levels, now)
        if "full" in levels and costs.get("full", 0) < every.get("patch", 0):
            last["patch"] = self._last["patch"] = now  # It will be durable before a patch is due.
        after = Reading(seen.busy | levels, seen.num_patches + ("patch" in levels), 0.0, costs)
        times = self._times(every, last, after, most, now)
        for level in times:
            times[level] = max(times[level], self._free_at(level, after, last, now))
            if level in self._automatic:
                owed = pause * (1 + bool(levels)) - self._credit
                times[level] = max(times[level], now + owed / self._settings.max_overhead)
        wait = min(times.values()) - now
        ahead = min(round(wait / step_time), _GROWTH * self._num_steps)
        return Agenda(frozenset(levels), step + max(ahead, 1), wait, figures=figures)

    def _open(self, step: int, now: float, seen: Reading, tally: Tally) -> Agenda:
        """The first save is due in any case. The run's last job may have left its costs."""
        may_patch = True
        if "patch" in self._automatic and {"full", "step"} <= seen.costs.keys():
            pace = self._tuner.plan(max(seen.costs["step"], 1e-9), seen.costs, tally)[1]
            may_patch = pace.patch > 0 and seen.num_patches < pace.most_patches
        elif "patch" in self._automatic:
            may_patch = seen.num_patches == 0
        self._mark = step, now, seen.paused
        return Agenda(frozenset(), step + 1, may_patch=may_patch)

    def _measure(self, step: int, now: float, seen: Reading) -> float:
        """Take in the time since the last meeting, and return the seconds of a step."""
        assert self._mark is not None
        (before, then, paused), self._mark = self._mark, (step, now, seen.paused)
        elapsed, paused = now - then, seen.paused - paused
        self._credit += self._settings.max_overhead * elapsed - paused
        if step > before:
            fade = 0.5 * (self._num_steps > 1)  # The first span has the first save in it.
            self._steps = fade * self._steps + step - before
            self._seconds = fade * self._seconds + max(elapsed - paused, 0)
            self._num_steps += step - before
        return max(self._seconds / max(self._steps, 1), 1e-9)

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
        self,
        times: Mapping[str, float],
        every: Mapping[str, float],
        busy: set[str],
        now: float,
        step_time: float,
    ) -> set[str]:
        free = {
            x for x in times if x not in busy and (self._credit >= 0 or x not in self._automatic)
        }
        levels = {x for x in free if times[x] <= now + max(_EARLY * every[x], step_time / 2)}
        if levels:
            along = free & self._automatic
            levels |= {x for x in along if x == "snapshot" or times[x] <= now + _ALONG * every[x]}
        return levels - {"patch"} if "full" in levels else levels

    def _free_at(self, level: str, seen: Reading, last: Mapping[str, float], now: float) -> float:
        """When to look again at a level. The longer it is overdue, the less often."""
        if level not in seen.busy:
            return now
        # It waits for its own last save, or else for the newest, whose work is soon done.
        end = last[level] + seen.costs.get(level, 0)
        return max(end, now + (now - max(last.values())) / 8)
