"""A thread that speaks for this rank while its main thread is stuck, most likely in a collective.

Ranks say nothing at a step where nothing is due. So if one alone saves there, or leaves, the others
go on into a training step that needs it, and would never hear. A rank that has waited raises an
alarm instead, and one that has stopped calling `save` looks for alarms.
"""

import atexit
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

from perturbax.cluster import Peers
from perturbax.errors import PeerError
from perturbax.runtime._watchdog import Watchdog

_SECONDS = 1.0  # Between looks, in a job of up to this many ranks; more look less often.
_RANKS = 512
_WAITING, _LEAVING = "waiting", "leaving"  # The keys of the two alarms.
_GRACE = 4.0  # Seconds in which this rank may yet leave too, and bring its newer state along.


class Lookout:
    """With one rank, it starts no thread.

    Args:
        object_to: Joins the save that others wait in, given this rank's step, and so raises.
        rescue: Joins the last save of a rank that is leaving.
        watchdog: Is told of each step, and of when the main thread works for the Manager.
    """

    def __init__(
        self,
        peers: Peers,
        object_to: Callable[[int], None],
        rescue: Callable[[], None],
        watchdog: Watchdog,
    ) -> None:
        self.watchdog = watchdog
        self._peers, self._object_to, self._rescue = peers, object_to, rescue
        self._turn, self._stop = threading.RLock(), threading.Event()
        self._step, self._num_calls, self._last_joined = 0, 0, 0
        self._open: int | None = None
        self._error: PeerError | None = None
        self._thread = threading.Thread(target=self._watch, name="perturbax-lookout", daemon=True)
        self._is_talking = self.has_rescued = False
        self._heard_at: float | None = None  # When it first saw that a rank is leaving.
        if peers.size > 1:
            self._thread.start()
            atexit.register(self.close)  # Before JAX takes the coordinator away.

    def passed(self, step: int, *, is_final: bool = True) -> None:
        """Note a step with nothing due. Unless that `is_final`, a `save` of it may follow."""
        self._count(step)
        self._open = None if is_final else step
        self._raise_error()

    @contextlib.contextmanager
    def talking(self, step: int) -> Iterator[None]:
        """Surrounds a call of `save` in which the main thread speaks for itself."""
        with self.quiet():
            self._raise_error()
            self._count(step)
            self._last_joined, self._open, self._is_talking = self._num_calls, None, True
            try:
                yield
            finally:
                self._is_talking = False

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Surrounds the main thread's other work with the levels, which this thread then leaves."""
        with self.watchdog.patient(), self._turn:
            yield

    def take_leave(self) -> None:
        """Meet the others briefly at `close`. One that is saving alone then hears why at once."""
        peers = dataclasses.replace(self._peers, timeout=min(self._peers.timeout, _GRACE))
        with contextlib.suppress(PeerError):
            peers.together("close its Manager")

    def announce_leaving(self) -> None:
        if self._peers.size > 1:
            with contextlib.suppress(PeerError):
                self._peers.put(_LEAVING, b"yes")

    def is_any_leaving(self) -> bool:
        return self._peers.size > 1 and self._peers.get(_LEAVING) is not None

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
            atexit.unregister(self.close)

    def _count(self, step: int) -> None:
        """`should_save` and a `save` of its step count as one call, as on ranks that make one."""
        self._step, self._num_calls = step, self._num_calls + (self._open != step)
        self.watchdog.reached(step)

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error
        if self.has_rescued:
            raise PeerError(
                "Another rank has left the job after a preemption notice, and the newest state "
                "that all had was saved. Restart the job."
            )

    def _watch(self) -> None:
        seen, announced = -1, -1
        while not self._stop.wait(_SECONDS * min(max(self._peers.size / _RANKS, 1), 3)):
            is_stuck, seen = seen == self._num_calls, self._num_calls
            if not is_stuck:
                continue
            if self._turn.acquire(blocking=False):
                try:
                    self._answer()
                finally:
                    self._turn.release()
            elif self._is_talking and announced != seen:
                announced = seen
                with contextlib.suppress(PeerError):
                    self._peers.put(_WAITING, str(seen).encode())

    def _answer(self) -> None:
        if not self.has_rescued and self.is_any_leaving():
            self._heard_at = self._heard_at or time.monotonic()
            if time.monotonic() - self._heard_at >= _GRACE:
                self.has_rescued = True
                self._rescue()
        elif self._last_joined < (alarm := int(self._peers.get(_WAITING) or 0)) <= self._num_calls:
            self._last_joined = alarm
            try:
                self._object_to(self._step)
            except PeerError as error:
                self._error = error
