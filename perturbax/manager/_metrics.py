"""A Manager's running totals, and the log lines that go with them."""

import logging
import math
import typing
from collections.abc import Mapping
from typing import Any

from perturbax.bounds.pace import show_time
from perturbax.formats import Tally
from perturbax.recovery import Report, Source
from perturbax.schedule import Plan

log = logging.getLogger("perturbax")
_WRITES = {"full": "full checkpoint", "patch": "patch", "snapshot": "snapshot"}


class Metrics:
    """Each key is changed by one thread only, and none is ever added, so no lock is needed."""

    def __init__(self) -> None:
        keys = [f"{k}/{what}" for k in _WRITES for what in ("count", "bytes", "seconds", "errors")]
        keys += ["save/count", "save/seconds", "restore/seconds"]
        keys += ["restore/lost_hosts", "restore/damage", "restore/ever_approximate"]
        keys += [f"restore/{source}" for source in typing.get_args(Source)]
        keys += [f"lost/{what}" for what in ("saving", "restarting", "repeating", "failures")]
        keys += [f"plan/{kind}_every" for kind in _WRITES]
        keys += [f"plan/{what}_seconds" for what in ("step", "pause", "write")]
        keys += ["plan/mtbf", "plan/overhead", "plan/time_lost", "plan/bytes_a_day"]
        keys += [f"replicas/{what}" for what in ("count", "seconds", "mismatches")]
        self._logged: dict[str, float] = {}  # The intervals of the last plan that was logged.
        steps = [f"{kind}/step" for kind in (*_WRITES, "restore", "replicas")]
        self.values: dict[str, float] = {key: -1 if key in steps else 0 for key in keys + steps}

    def paused(self, step: int, seconds: float) -> None:
        self._add("save", count=1, seconds=seconds)
        event = _event("save", step, seconds=seconds)
        log.debug("Saving step %d held up the loop for %.3f s.", step, seconds, extra=event)

    def compared(self, step: int, seconds: float) -> None:
        self._add("replicas", count=1, seconds=seconds)
        self.values["replicas/step"] = step

    def disagreed(self, step: int, account: str) -> None:
        self._add("replicas", mismatches=1)
        event = _event("replicas", step, mismatch=account)
        log.info("The replicas of step %d disagree. %s", step, account, extra=event)

    def wrote(self, kind: str, step: int, size: int, seconds: float) -> None:
        self._add(kind, count=1, bytes=size, seconds=seconds)
        self.values[f"{kind}/step"] = step
        level = logging.INFO if kind == "full" else logging.DEBUG
        line = f"Wrote a {_WRITES[kind]} of step {step}: {size:,} bytes in {seconds:.3f} s."
        log.log(level, line, extra=_event(kind, step, bytes=size, seconds=seconds))

    def lost(self, tally: Tally) -> None:
        keys = "saving", "restarting", "repeating", "failures"
        self.values.update({f"lost/{key}": getattr(tally, key) for key in keys})

    def planned(self, plan: Plan, *, aloud: bool) -> None:
        """Note the automatic intervals, and log them if any has doubled or halved."""
        found, tally = plan.figures, plan.tally
        self.values.update({f"plan/{key}": value for key, value in found.items()})
        every = {x: found[f"{x}_every"] for x in _WRITES if f"{x}_every" in found}
        before = self._logged or dict.fromkeys(every, math.inf)
        if not aloud or all(math.isclose(x, before[k], rel_tol=0.5) for k, x in every.items()):
            return
        self._logged, step = every, found["step_seconds"]
        saves = [
            f"a {_WRITES[level]} every {show_time(steps * step)} (steps: {steps:,.0f})"
            for level, steps in every.items()
            if steps
        ]
        unused = " or ".join(f"a {_WRITES[level]}" for level, steps in every.items() if not steps)
        line = (
            f"Saving {', '.join(saves)}{unused and f'; {unused} would not pay'}. That writes "
            f"{found['bytes_a_day'] / 1e9:,.1f} GB a day to durable storage. A step takes "
            f"{show_time(step)}, a save pauses for {show_time(found['pause_seconds'])}, a full "
            f"checkpoint is written in {show_time(found['write_seconds'])}, and a failure is "
            f"expected every {show_time(found['mtbf'])} ({tally.failures} so far). The run has "
            f"lost {show_time(tally.saving)} to saving, {show_time(tally.restarting)} to "
            f"restarting and {show_time(tally.repeating)} to repeating work."
        )
        log.info(line, extra=_event("plan", plan.step, **found))

    def failed(self, kind: str, step: int, error: Exception) -> None:
        self._add(kind, errors=1)
        log.error("%s", error, extra=_event("error", step, kind=kind))

    def found(self, last_steps: Mapping[str, int]) -> None:
        """Note how far each level of the run had got. No write is going on."""
        self.values.update({f"{kind}/step": last_steps.get(kind, -1) for kind in _WRITES})

    def restored(self, report: Report, seconds: float, damage: int, *, aloud: bool) -> None:
        self._add("restore", seconds=seconds, lost_hosts=len(report.lost_hosts), damage=damage)
        self._add("restore", **{report.source: 1})
        self.values["restore/step"] = report.step
        self.values["restore/ever_approximate"] = int(report.ever_approximate)
        level = logging.INFO if report.exact and not report.lost_hosts else logging.WARNING
        fields = {"source": report.source, "lost_hosts": report.lost_hosts, "seconds": seconds}
        event = _event("restore", report.step, **fields)
        log.log(level if aloud else logging.DEBUG, "Restored %s.", report, extra=event)

    def _add(self, kind: str, **amounts: float) -> None:
        for what, amount in amounts.items():
            self.values[f"{kind}/{what}"] += amount


def _event(event: str, step: int, **fields: Any) -> dict[str, Any]:
    """Becomes the `perturbax` attribute of a log record."""
    return {"perturbax": {"event": event, "step": step, **fields}}
