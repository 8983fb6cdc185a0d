"""Turn SIGTERM into one step at which all ranks stop."""

import itertools
import signal
import threading
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

# JAX agrees on a count, which must rise by one a call for the life of the process; steps need not.
_calls = itertools.count()


class Preemption:
    """Listens from its creation until `close`."""

    def __init__(self) -> None:
        self._noticed = False
        self._previous: Any = None
        # `jax.distributed.initialize` has taken the signal, and tells every rank of it.
        self._shared = jax.distributed.is_initialized() and jax.config.jax_enable_preemption_service  # type: ignore
        if jax.process_count() == 1 and not self._shared and _on_main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._notice)

    def reached(self) -> bool:
        """Whether to stop at this step. Call it once in each `save`."""
        if self._shared and not self._noticed:
            self._noticed = multihost_utils.reached_preemption_sync_point(next(_calls))
        return self._noticed

    def close(self) -> None:
        ours = signal.getsignal(signal.SIGTERM) == self._notice
        if ours and self._previous is not None and _on_main_thread():
            signal.signal(signal.SIGTERM, self._previous)

    def _notice(self, number: int, frame: FrameType | None) -> None:
        self._noticed = True
        if callable(self._previous):
            self._previous(number, frame)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
