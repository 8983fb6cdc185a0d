"""Writing a job's incidents to the run's log. A failure to do so never stops the job."""

import collections
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from perturbax.catalog import Journal
from perturbax.formats import Incident, Kind, LogEntry, Tally, Trace
from perturbax.health import Death
from perturbax.recovery import Decision
from perturbax.schedule import Restored

_log = logging.getLogger("perturbax")
_TRACE_SECONDS = 10.0  # Between its writes, apart from those with a full checkpoint.


class Chronicle:
    """Any thread may use it."""

    def __init__(self, journal: Journal, trace: Callable[[], Trace | None]) -> None:
        self._journal, self._trace, self._traced_at = journal, trace, 0.0
        # What a recovery found. It changes nothing, so this waits for the job's first write.
        self._waiting: collections.deque[tuple[LogEntry, float | None]] = collections.deque()

    def note(
        self, kind: Kind, step: int, cause: str, hosts: Sequence[str] = (), *, ends_job: bool
    ) -> None:
        found = Incident(
            time=time.time(), step=max(step, 0), kind=kind, cause=cause, hosts=tuple(hosts)
        )
        self._attempt(self._journal.log, LogEntry(found, "opens" if ends_job else "whole"))

    def add(self, entries: Sequence[LogEntry]) -> None:
        """After all that is waiting."""
        self.flush(with_trace=True)
        for entry in entries:
            self._attempt(self._journal.log, entry)

    def recovered(
        self, decision: Decision, event: Restored, deaths: Sequence[Death], *, is_first: bool
    ) -> None:
        """On rank 0. `deaths` are those that keepers or a supervisor saw, oldest first.

        Args:
            is_first: Whether it is the job's first recovery, which follows another job's end.
        """
        stamp, now = decision.stamp, time.time()
        for death in deaths[:-1]:
            self._waiting.append((LogEntry(_describe_death(death, stamp.step)), None))
        for text in decision.damage:
            found = Incident(time=now, step=stamp.step, kind="damaged file", cause=text)
            self._waiting.append((LogEntry(replace(found, source=decision.source)), None))
        if (found := _explain(decision, event, deaths[-1:], is_first)) is not None:
            hosts = tuple(dict.fromkeys(found.hosts + decision.lost_hosts))
            found = replace(found, hosts=hosts, source=decision.source, is_exact=decision.exact)
            self._waiting.append((LogEntry(found, "closes"), stamp.time or found.time))

    def flush(self, *, with_trace: bool) -> None:
        """Before a write of this job's."""
        while self._waiting:
            try:
                entry, since = self._waiting.popleft()
            except IndexError:  # Another worker has taken it.
                break
            seconds = 0.0 if since is None else max(time.time() - since, 0.0)
            incident = replace(entry.incident, seconds_lost=round(seconds, 3))
            self._attempt(self._journal.log, LogEntry(incident, entry.role, since or 0.0))
        now = time.monotonic()
        if (with_trace or now - self._traced_at > _TRACE_SECONDS) and (trace := self._trace()):
            self._traced_at = now
            self._attempt(self._journal.write_trace, trace)

    def _attempt(self, write: Callable, value: object) -> None:
        try:
            write(value)
        except OSError as error:
            _log.warning("Could not add to the run's record of incidents: %s", error)


def _explain(
    decision: Decision, event: Restored, deaths: Sequence[Death], is_first: bool
) -> Incident | None:
    """What led to a recovery, if anything went wrong."""
    stamp, before = decision.stamp, decision.stamp.tally or Tally("forced")
    step, known = max(decision.reached, stamp.step), {"time": time.time(), "kind": "rollback"}
    if decision.is_healing or (decision.is_chosen and step > stamp.step):
        cause = "The script asked for an earlier step." * decision.is_chosen
        return Incident(**known, step=step, steps_lost=step - stamp.step, cause=cause)
    if not is_first or decision.has_ended:
        return None
    if deaths:
        found = _describe_death(deaths[0], step)
        return replace(found, steps_lost=found.step - stamp.step, is_estimate=deaths[0].step < 0)
    if before.cause == "notice":
        return Incident(time=stamp.time, step=stamp.step, kind="preemption")
    repeated = max(event.tally.repeating - before.repeating, 0.0)
    step = max(step, stamp.step + round(repeated / (before.costs.get("step") or float("inf"))))
    when = stamp.time + repeated if stamp.time else time.time()
    lost = {"steps_lost": step - stamp.step, "is_estimate": True}
    return Incident(time=when, step=step, kind="death", **lost)


def _describe_death(death: Death, least: int) -> Incident:
    step = max(death.step, least)
    return Incident(time=death.time, step=step, kind="death", hosts=death.hosts, cause=death.cause)
