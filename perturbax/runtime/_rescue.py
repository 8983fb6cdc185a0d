"""Saving what can still be saved when a Manager closes after a notice that no `save` acted on."""

import dataclasses
import logging
import weakref
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from perturbax.errors import InputError, PerturbaxError
from perturbax.layout.leaves import PyTree
from perturbax.runtime._extra import encode_extra
from perturbax.runtime._job import Job
from perturbax.runtime._saver import Saver

_log = logging.getLogger("perturbax")
_PATIENCE = 15.0  # Seconds to wait for the other ranks, which may be gone.
_Way = Literal["state", "capture", "nothing"]


class Given:
    """The arguments of the last `save`. It keeps no array alive."""

    def __init__(self, step: int, state: PyTree, extra: Any) -> None:
        self.step, self.extra = step, None
        values, self._treedef = jax.tree.flatten(state)
        try:
            self._values = [x if isinstance(x, _IMMUTABLE) else weakref.ref(x) for x in values]
            self.extra = "null" if extra is None else encode_extra(extra)
        except (TypeError, InputError):  # The next `save` with something due says what is wrong.
            self._values = []

    def state(self) -> PyTree | None:
        """The state, if it is still alive and cannot have been changed in place."""
        values = [x() if isinstance(x, weakref.ref) else x for x in self._values]
        sound = (
            isinstance(x, _IMMUTABLE) or (isinstance(x, jax.Array) and not x.is_deleted())
            for x in values
        )
        return self._treedef.unflatten(values) if self.extra and all(sound) else None


_IMMUTABLE = int, float, complex, np.generic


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
