"""The run's time lost and its failures, carried from each job to the next in every save."""

import time

from msgspec import structs

from perturbax.formats import Tally
from perturbax.runtime._decision import Decision
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._schedule import Due

_USUAL_OUTAGES, _USUAL_RESTART = 0.25, 60.0  # Until the run has had failures of its own.


class Account:
    """Each rank keeps its own, and they hardly differ."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._before = metrics, Tally()
        self._paused = 0.0  # Since then.
        self._began: float | None = None  # At the first save since a recovery.
        self._restored_at: float | None = None  # If the time until that save is lost.
        self._last: dict[str, float] = {}  # When each of "durable" and "snapshot" was saved.

    def restored(self, decision: Decision, *, is_rollback: bool) -> None:
        """Count the failure that led here. When it struck is not known, only what is likely."""
        stamp, metrics = decision.stamp, self._metrics
        tally, self._began, self._restored_at = stamp.tally or Tally("forced"), None, None
        self._paused, self._last = 0.0, {}
        metrics.costs.inherit(tally.costs)
        has_failed = tally.cause == "due" and not is_rollback
        if has_failed or (tally.cause == "notice" and not is_rollback):
            gap, costs = max(time.time() - stamp.time, 0), tally.costs
            level = "snapshot" if decision.ticket else "durable"
            write = {"full": "full", "patches": "patch"}.get(decision.source, "snapshot")
            likely = costs.get(f"{level}/gap", 0) / 2 + costs.get(write, 0)
            repeated = min(likely, gap) * has_failed
            was_covered = has_failed and "snapshot/gap" in costs
            tally = structs.replace(
                tally,
                up=tally.up + repeated,
                restarting=tally.restarting + gap - repeated,
                repeating=tally.repeating + repeated,
                failures=tally.failures + has_failed + decision.num_silent,
                covered=tally.covered + was_covered,
                outages=tally.outages + (was_covered and decision.route is not None),
            )
            self._restored_at = time.monotonic()
        self._before = tally
        self._publish()

    def saving(self, due: Due, size: float) -> Tally:
        """Note a save of `size` bytes a rank, and return what it is to record."""
        now = time.monotonic()
        self._metrics.costs.add("bytes", size)
        if self._began is None:
            self._began, waited = now, now - (self._restored_at or now)
            self._before = structs.replace(
                self._before, restarting=self._before.restarting + waited
            )
        for level in ["durable"] * (due.full or due.patch) + ["snapshot"] * due.snapshot:
            if level in self._last:
                self._metrics.costs.add(f"{level}/gap", now - self._last[level])
            self._last[level] = now
        return structs.replace(self.so_far(), cause=due.cause, costs=self._metrics.costs.all())

    def paused(self, seconds: float) -> None:
        """Note how long a save has held up the loop, once the devices had computed its state."""
        self._paused += seconds
        self._metrics.costs.add("pause", seconds)
        self._publish()

    def so_far(self) -> Tally:
        before, now = self._before, time.monotonic()
        up = before.up + now - (self._began or now)
        saving = before.saving + self._paused
        rest = {key: round(getattr(before, key), 3) for key in ("restarting", "repeating")}
        return structs.replace(before, up=round(up, 3), saving=round(saving, 6), **rest)

    def _publish(self) -> None:
        tally, keys = self.so_far(), ("saving", "restarting", "repeating", "failures")
        self._metrics.values.update({f"lost/{key}": getattr(tally, key) for key in keys})


def estimate_failures(tally: Tally, guess: float) -> tuple[float, float, float]:
    """The mean time between failures, the time of a restart, and the share that are outages.

    The `guess` at the first weighs as much as one failure. It may be out by orders of magnitude, so
    failures that come sooner pull the estimate down geometrically.

    >>> [round(estimate_failures(Tally(up=60.0 * n, failures=n), 6000)[0]) for n in (0, 1, 3, 99)]
    [6000, 600, 190, 63]
    """
    count = tally.failures
    mtbf = (guess + tally.up) / (1 + count)
    if count:
        mtbf = min(mtbf, guess * (max(tally.up / count, 1.0) / guess) ** (count / (1 + count)))
    restart = tally.restarting / count if count else _USUAL_RESTART
    outages = (4 * _USUAL_OUTAGES + tally.outages) / (4 + tally.covered)
    return mtbf, min(restart, mtbf / 10), outages  # More is most likely a wait in a queue.
