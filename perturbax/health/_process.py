"""All that ties the engines of a process to it: SIGTERM, forks, and the interpreter's exit.

A process has one handler for SIGTERM. It tells each engine, and then calls the handlers that were
there before: JAX's, on which Orbax relies, and the script's. Python runs it only once the main
thread is back from C, so a thread also hears the signal, through the wakeup descriptor. That thread
ends the process if the loop does not.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import logging
import math
import os
import selectors
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import jax
from msgspec import Struct

from perturbax.errors import STOPPED_STATUS
from perturbax.health._watchdog import flush_streams

_log = logging.getLogger("perturbax")
_LEAST_PATIENCE, _NUM_STEPS = 20.0, 3  # For the loop's next call after a notice.
_LOOK = 0.1  # Seconds between looks at that.


class Death(Struct, frozen=True):
    """What ended an earlier start of this job."""

    time: float
    cause: str
    hosts: tuple[str, ...] = ()
    step: int = -1  # The last that was passed to `save`, if that is known.


class Watched(Protocol):
    """An engine."""

    step_seconds: float  # Between its last calls.

    @property
    def idle_seconds(self) -> float:
        """Since its last call was over; 0 during one."""
        ...

    def notice(self) -> None:
        """Hear of SIGTERM. It is called from a signal handler, so it takes no lock."""
        ...

    def end_for_exit(self, *, is_clean: bool) -> None:
        """Begin to save the last step."""
        ...

    def wait_for_end(self, *, only_if_dropped: bool = False) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class _Handler:
    """Ours. Each knows what it replaced, since a script may take it out and put it back."""

    previous: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        process.handle(self.previous, number, frame)


class _Process:
    def __init__(self) -> None:
        self._is_hooked = False
        self.deaths: list[Death] = []  # Since the last save, as a keeper or a supervisor saw them.
        self.explain_notice: Callable[[], str] = str  # Says why, if a keeper has sent it.
        self._forget()

    def _forget(self) -> None:
        self.engines: list[Watched] = []
        self.is_noticed = False
        self._num_handled = self._num_sent = 0  # Signals, to the handler and to the descriptor.
        self._jax_handler: Callable[[int], None] | None = None
        self._seen: Any = None  # The handler that was in place at the last look.
        self._pipe: tuple[int, int] | None = None
        self._watcher: threading.Thread | None = None
        self._lock = threading.RLock()

    @property
    def script_decides(self) -> bool:
        """Whether the script handles SIGTERM, and so chooses when to exit."""
        return _script_handler() != signal.SIG_DFL

    def add(self, engine: Watched) -> None:
        with self._lock:
            self.engines = [*self.engines, engine]
            self._hook()
            if self._pipe is None:
                self._pipe = os.pipe()
                os.set_blocking(self._pipe[1], False)
            if self._watcher is None:
                self._watcher = threading.Thread(
                    target=self._watch, name="perturbax-signals", daemon=True
                )
                self._watcher.start()
        self._seen = None
        if _on_main_thread():
            self.listen()
        if self.is_noticed:
            engine.notice()

    def remove(self, engine: Watched, *, has_stopped: bool) -> None:
        """The last to go gives the signal back. A notice is over if the script was told to stop."""
        with self._lock:
            self.engines = [other for other in self.engines if other is not engine]
            self.is_noticed &= not (has_stopped or self.script_decides)
            self._wake()
        if not self.engines and _on_main_thread() and self._pipe:
            if (other := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                signal.set_wakeup_fd(other)
            if not self._jax_handler:
                signal.signal(signal.SIGTERM, _script_handler())

    def listen(self) -> None:
        """Put our handler in front of whichever is there now. Each call of an engine does so."""
        if (current := signal.getsignal(signal.SIGTERM)) is self._seen and current is not None:
            return
        if _on_main_thread():
            self._hook()
            if not isinstance(current, _Handler):
                if not callable(current):
                    self.find_jax_handler()
                signal.signal(signal.SIGTERM, _Handler(_script_handler()))
            if self._pipe and (other := signal.set_wakeup_fd(self._pipe[1])) != -1:
                signal.set_wakeup_fd(other)  # An event loop needs it.
        elif not isinstance(current, _Handler):
            warnings.warn(
                "SIGTERM will not make this Manager save and stop: Python lets only the main "
                "thread listen for it. Make its first call there.",
                stacklevel=5,
            )
        self._seen = signal.getsignal(signal.SIGTERM)

    def hear(self) -> None:
        """Take in a notice, of this process or of another rank."""
        self.is_noticed = True
        for engine in self.engines:
            engine.notice()
        self._wake()

    def end_all(self, *, is_clean: bool) -> None:
        """Save the last step of every engine that is still open."""
        engines = self.engines
        for engine in engines:
            engine.end_for_exit(is_clean=is_clean)
        for engine in engines:
            engine.wait_for_end()

    def handle(self, previous: Any, number: int, frame: FrameType | None) -> None:
        self._num_handled += 1
        if self._jax_handler:
            self._jax_handler(number)
        if self.engines or (self._jax_handler and not callable(previous)):
            self.hear()
        elif not callable(previous):  # The last engine was closed on another thread.
            signal.signal(number, previous)
            signal.raise_signal(number)
        if callable(previous):
            previous(number, frame)

    def find_jax_handler(self) -> None:
        """Python's `signal` does not know of a handler that C++ has set, but its C API does."""
        if self._jax_handler or not (jax.distributed.is_initialized() and _on_main_thread()):
            return
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
        if (address := get(signal.SIGTERM) or 0) <= signal.SIG_IGN:
            return
        signal.signal(signal.SIGTERM, _Handler(_script_handler()))
        if address != get(signal.SIGTERM):  # Or else it was Python's own.
            self._jax_handler = ctypes.PYFUNCTYPE(None, ctypes.c_int)(address)

    def _wake(self) -> None:
        if self._pipe:
            with contextlib.suppress(BlockingIOError):
                os.write(self._pipe[1], b"\0")

    def _watch(self) -> None:
        assert self._pipe is not None
        reader, heard_at = self._pipe[0], math.inf
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while True:
                is_ready = selector.select(_LOOK if self.is_noticed else None)
                if is_ready and (count := os.read(reader, 4096).count(signal.SIGTERM)):
                    self._num_sent += count
                    if self._num_sent > self._num_handled and self.engines:
                        self.hear()
                with self._lock:
                    if not (self.engines or self.is_noticed):
                        self._watcher = None
                        return
                heard_at = min(heard_at, time.monotonic()) if self.is_noticed else math.inf
                if not self.script_decides and self._is_overdue(time.monotonic() - heard_at):
                    self._exit()

    def _is_overdue(self, seconds: float) -> bool:
        """Whether the loop has made no call for too long, a notice having come `seconds` ago."""
        return seconds >= _LEAST_PATIENCE and all(
            min(seconds, x.idle_seconds) >= max(_LEAST_PATIENCE, _NUM_STEPS * x.step_seconds)
            for x in self.engines
        )

    def _exit(self) -> None:
        try:
            _log.warning(
                "No step has come since SIGTERM, so this process saves its last and exits."
            )
            self.end_all(is_clean=False)
            flushing = threading.Thread(
                target=flush_streams, daemon=True
            )  # The loop may hold a lock.
            flushing.start()
            flushing.join(1.0)
            if jax.distributed.is_initialized() and jax.process_index() == 0:
                time.sleep(1.0)  # Once the coordinator is gone, JAX aborts all others.
        finally:
            os._exit(STOPPED_STATUS)

    def _hook(self) -> None:
        if self._is_hooked:
            return
        self._is_hooked, masks = True, threading.local()

        def block() -> None:
            masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

        def in_child() -> None:
            """Let SIGTERM end a child, such as a data worker, even one that has just begun."""
            signal.signal(signal.SIGTERM, _script_handler())
            if self._pipe:
                if (other := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                    signal.set_wakeup_fd(other)
                for end in self._pipe:
                    os.close(end)
            self._forget()
            unblock()

        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
        # Registered after JAX's, so it runs while the devices and the coordinator are there.
        atexit.register(lambda: self.end_all(is_clean=not hasattr(sys, "last_value")))


process = _Process()


def wait_for_dropped() -> None:
    """Return once the Managers that were dropped without `close` have saved their last steps."""
    for engine in process.engines:
        engine.wait_for_end(only_if_dropped=True)


def _script_handler() -> Any:
    """The handler that would be in place without ours."""
    current = signal.getsignal(signal.SIGTERM)
    return (current.previous if isinstance(current, _Handler) else current) or signal.SIG_DFL


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
