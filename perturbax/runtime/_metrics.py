"""A Manager's running totals, and the log lines that go with them."""

import logging
import typing
from collections.abc import Mapping
from typing import Any

from perturbax.runtime._costs import Costs
from perturbax.runtime._report import Report, Source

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
        keys += ["plan/mtbf", "plan/overhead", "plan/time_lost"]
        keys += [f"replicas/{what}" for what in ("count", "seconds", "mismatches")]
        self.costs = Costs()
        steps = [f"{kind}/step" for kind in (*_WRITES, "restore", "replicas")]
        self.values: dict[str, float] = {key: -1 if key in steps else 0 for key in keys + steps}

    def paused(self, step: int, seconds: float) -> None:
        self._add("save", count=1, seconds=seconds)
        event = _event("save", step, seconds=seconds)
        log.debug("Saving step %d held up the loop for %.3f s.", step, seconds, extra=event)

    def met(self, seconds: float) -> None:
        """Note the time that ranks took to agree on what is due."""
        self._add("save", seconds=seconds)

    def compared(self, step: int, seconds: float, mismatch: str) -> None:
        """Note a comparison of replicas, and the account of what differs, if anything does."""
        self._add("replicas", count=1, seconds=seconds, mismatches=int(bool(mismatch)))
        self.values["replicas/step"] = step
        if mismatch:
            event = _event("replicas", step, mismatch=mismatch)
            log.info("The replicas of step %d disagree. %s", step, mismatch, extra=event)

    def wrote(self, kind: str, step: int, size: int, seconds: float, beside: float = 0) -> None:
        """`beside` is the bytes of other writes that shared the storage with it."""
        self.costs.add(kind, seconds * (size + 1) / (size + 1 + beside))
        self.costs.add(f"{kind}/bytes", size)
        self._add(kind, count=1, bytes=size, seconds=seconds)
        self.values[f"{kind}/step"] = step
        level = logging.INFO if kind == "full" else logging.DEBUG
        line = f"Wrote a {_WRITES[kind]} of step {step}: {size:,} bytes in {seconds:.3f} s."
        log.log(level, line, extra=_event(kind, step, bytes=size, seconds=seconds))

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
