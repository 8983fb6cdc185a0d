"""Turn SIGTERM into one step at which all ranks, and all open Managers, stop.

A process has one handler for it. Alone, that is ours, from the first `save` until the last Manager
closes. In a job of several processes it is JAX's, which tells every rank.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

_SPREADING = 1.5  # Seconds in which JAX, which looks once a second, tells all ranks of a notice.
_MOST_AHEAD = 32  # Calls by which the fastest rank, which sets the step, may be ahead of this one.


class _Process:
    """What all Managers of this process share."""

    def __init__(self) -> None:
        self.listeners: weakref.WeakSet[Notices] = weakref.WeakSet()
        self.num_notices = 0
        self.acted_on = 0  # The number of the last notice for which a Manager has saved.
        self.num_calls = 0  # JAX agrees on a count, which must rise by one a call; steps need not.
        self.previous: Any = signal.SIG_DFL  # The handler that ours has replaced, and calls.
        self.jax_handler: Callable[[int], None] | None = None
        self.seen: Any = None  # What Python took for the handler when JAX's was noted.
        self.is_in_manager = False  # Whether the main thread is inside a call of one.
        self.postponed: tuple[Any, int, FrameType | None] | None = None  # A handler and its call.
        self._is_handling = self._watches_forks = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_handling:  # The handler that we replaced calls the one that it replaced.
            return
        self._is_handling = True
        try:
            if self.jax_handler:
                self.jax_handler(number)
            else:
                self.num_notices += 1
            if callable(self.previous) and self.is_in_manager:
                self.postponed = self.previous, number, frame
            elif callable(self.previous):
                self.previous(number, frame)
            elif not (self.listeners or self.jax_handler):  # A Manager was dropped, not closed.
                signal.signal(number, self.previous)
                signal.raise_signal(number)
        finally:
            self._is_handling = False

    def run_postponed(self) -> None:
        if self.postponed and not (self.is_in_manager or self._is_handling):
            (handler, *arguments), self.postponed = self.postponed, None
            self._is_handling = True
            try:
                handler(*arguments)
            finally:
                self._is_handling = False

    def watch_forks(self) -> None:
        """Let SIGTERM end a forked child, such as a data worker, even one that has just begun."""
        if self._watches_forks:
            return
        self._watches_forks, masks = True, threading.local()

        def block() -> None:
            masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

        def in_child() -> None:
            current = signal.getsignal(signal.SIGTERM)
            current = self.previous if current == self.handle else current
            signal.signal(signal.SIGTERM, current or signal.SIG_DFL)
            self.listeners, self.jax_handler = weakref.WeakSet(), None
            self.is_in_manager, self.postponed = False, None
            unblock()

        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


_process = _Process()


def note_jax_handler() -> None:
    """Call it while JAX's handler is in place, so that it still runs if a script replaces it."""
    if _is_shared() and _process.jax_handler is None:
        # Python's `signal` does not know of a handler that C++ has set, but its C API does.
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
        if (address := get(signal.SIGTERM) or 0) > signal.SIG_IGN:
            _process.jax_handler = ctypes.PYFUNCTYPE(None, ctypes.c_int)(address)
            _process.seen = signal.getsignal(signal.SIGTERM)
        _process.watch_forks()


@contextlib.contextmanager
def postponing_handler() -> Iterator[None]:
    """The script's own handler may call a Manager, so it runs only once this block is left."""
    if not _on_main_thread():
        yield
        return
    before = _process.is_in_manager
    try:
        _process.is_in_manager = True
        yield
    finally:
        _process.is_in_manager = before
        _process.run_postponed()


class Notices:
    """One Manager's ear for notices that come after it was made."""

    def __init__(self) -> None:
        self._before, self._has_warned = _process.num_notices, False
        self._is_shared: bool | None = None  # Known once it listens.

    def poll(self) -> bool:
        """Whether to stop at this step. All ranks must call it equally often."""
        if self._is_shared is None:
            self._is_shared = _is_shared()
            _process.listeners.add(self)
            if not callable(signal.getsignal(signal.SIGTERM)):
                note_jax_handler()
        self._take_signal()
        if self._is_shared:
            _process.num_notices += _reached(_process.num_calls)
            _process.num_calls += 1
        return _process.num_notices > self._before

    def has_heard(self) -> bool:
        """What the last `poll` said, but for a notice that a lone process has had since."""
        return _process.num_notices > self._before

    def has_notice(self, *, is_failing: bool) -> bool:
        """Whether one has come, even if the step that the ranks agreed on is not yet reached.

        Args:
            is_failing: Whether the script has raised, maybe of a notice that is still going round.
        """
        if self._is_shared and _process.num_notices == self._before:
            time.sleep(_SPREADING * is_failing)
            _process.num_notices += any(
                _reached(_process.num_calls + n) for n in range(_MOST_AHEAD)
            )
        return self._is_shared is not None and _process.num_notices > self._before

    def acted(self) -> None:
        _process.acted_on = _process.num_notices

    def close(self) -> None:
        """The last to close gives the signal back, and passes on a notice that none acted on."""
        was_listening = self in _process.listeners
        _process.listeners.discard(self)
        if _process.listeners or not was_listening:
            return
        is_unanswered = _process.acted_on < _process.num_notices
        self.acted()
        if not _on_main_thread():
            return
        handler = signal.getsignal(signal.SIGTERM)
        if handler == _process.handle and not self._is_shared:
            signal.signal(signal.SIGTERM, handler := _process.previous)
        if is_unanswered and handler == signal.SIG_DFL:  # A handler of the script's has had it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _take_signal(self) -> None:
        """Put our handler in front of whichever is there now."""
        current = signal.getsignal(signal.SIGTERM)
        if self._has_warned or current == _process.handle:
            return
        if self._is_shared and (current == _process.seen or not callable(current)):
            return
        if self._is_shared and _process.jax_handler is None:
            problem = (
                "may have replaced JAX's. Call `px.initialize()` before you install your handler"
            )
            self._warn(f"this script's handler {problem}")
        elif not self._is_shared and jax.process_count() > 1:
            self._warn("JAX's preemption service is off. Set JAX_ENABLE_PREEMPTION_SERVICE=true")
        elif not _on_main_thread():
            self._warn("Python lets only the main thread listen for it. Call `save` there")
        else:
            _process.previous = signal.signal(signal.SIGTERM, _process.handle) or signal.SIG_DFL
            _process.watch_forks()

    def _warn(self, reason: str) -> None:
        self._has_warned = True
        warnings.warn(f"SIGTERM will not make this Manager save and stop: {reason}.", stacklevel=5)


def _is_shared() -> bool:
    return jax.distributed.is_initialized() and jax.config.jax_enable_preemption_service  # type: ignore


def _reached(call: int) -> bool:
    return jax.distributed.is_initialized() and multihost_utils.reached_preemption_sync_point(call)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
