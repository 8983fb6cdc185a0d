"""Saving what can still be saved when a Manager closes after a notice that no `save` acted on."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Literal

from perturbax.errors import PerturbaxError
from perturbax.runtime._job import Job
from perturbax.runtime._saver import Saver

_log = logging.getLogger("perturbax")
_PATIENCE = 15.0  # Seconds to wait for the other ranks, which may be gone.
_Way = Literal["state", "capture", "nothing"]


def rescue(job: Job, saver: Saver, step: int | None, save_state: Callable[[], None]) -> None:
    """Write the last state in full if all ranks have that `step`, or else the newest capture.

    Failures are logged, since the script is already on its way out.
    """
    latest = (
        saver.latest if saver.latest and job.durable.can_save_in_full(saver.latest.due) else None
    )
    report = step, latest and latest.due.step

    def judge(reports: list[tuple[int | None, int | None]]) -> _Way:
        states, captures = map(set, zip(*reports, strict=True))
        if len(states) == 1 and None not in states:
            return "state"
        return "capture" if len(captures) == 1 and None not in captures else "nothing"

    peers = dataclasses.replace(job.peers.fork("rescue"), timeout=min(job.peers.timeout, _PATIENCE))
    try:
        way = peers.agree("save before it ends", lambda: report, judge, (tuple[Any, Any], _Way))
        saver.drain()
        if way == "state":
            save_state()
        elif way == "capture" and latest and not job.durable.has_in_full(latest.due.step):
            saver.save_latest_in_full()
        saver.wait()
        if last := job.durable.writer and job.durable.writer.last:
            _log.warning("Closing after a preemption notice, with step %d saved.", last.step)
    except PerturbaxError as error:
        _log.error("Could not save after the preemption notice: %s", error)
