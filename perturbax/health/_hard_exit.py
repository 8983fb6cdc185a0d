"""Ends a hung process in which no Python thread can run, because the stuck one holds the GIL.

`faulthandler` prints the stacks from a thread of C. It can exit only with status 1, so on Linux a
POSIX timer ends the process a moment later, with `HANG_STATUS`. A process has one of each, which
all its Managers share.
"""

import ctypes
import faulthandler
import os
import sys
import threading
import time
from typing import Self

from perturbax.errors import HANG_STATUS

STDERR = 2
_PRINTING = 1.0  # Seconds for the stacks to be printed.
_LONGEST = 1e9  # Seconds that both timers can count.
_SIGEV_THREAD = 2


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`, with room to spare."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 64),
    )


class _ExitTimer:
    """When it runs out, the C library calls `_exit(HANG_STATUS)` on a thread of its own."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._library = libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")
        self._id = ctypes.c_void_p()
        event = _Event(HANG_STATUS, 0, _SIGEV_THREAD, ctypes.cast(libc._exit, ctypes.c_void_p))
        clock = time.CLOCK_MONOTONIC
        if self._library.timer_create(clock, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError("No timer is left.")

    @classmethod
    def if_possible(cls) -> Self | None:
        try:
            return cls() if sys.platform == "linux" else None
        except (OSError, AttributeError):
            return None

    def set(self, seconds: float) -> None:
        """Zero stops it."""
        once = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        self._library.timer_settime(self._id, 0, once, None)


class _HardExit:
    def __init__(self) -> None:
        self._watches_forks = False
        self._forget()

    def set(self, owner: object, deadline: float | None) -> None:
        """End the process at `deadline`, by `time.monotonic`. None takes the owner's back."""
        with self._lock:
            if deadline is not None:
                self._deadlines[owner] = deadline
            elif self._deadlines.pop(owner, None) is None:
                return
            if not self._watches_forks:
                self._watches_forks = True
                os.register_at_fork(
                    before=self._pause, after_in_parent=self._resume, after_in_child=self._forget
                )
            self._arm()

    def _arm(self) -> None:
        self._timer = timer = self._timer or _ExitTimer.if_possible()
        if self._deadlines:
            seconds = min(max(min(self._deadlines.values()) - time.monotonic(), 0.001), _LONGEST)
            if timer:
                timer.set(seconds + _PRINTING)
            faulthandler.dump_traceback_later(seconds, file=STDERR, exit=timer is None)
        else:
            if timer:
                timer.set(0)
            faulthandler.cancel_dump_traceback_later()

    def _pause(self) -> None:
        """At its exit, a child would wait for ever for `faulthandler`'s thread, which it lacks."""
        self._lock.acquire()
        if self._deadlines:
            faulthandler.cancel_dump_traceback_later()

    def _resume(self) -> None:
        try:
            if self._deadlines:
                self._arm()
        finally:
            self._lock.release()

    def _forget(self) -> None:
        """A forked child, such as a data worker, inherits no timer and no deadline."""
        self._lock = threading.RLock()
        self._deadlines: dict[object, float] = {}
        self._timer: _ExitTimer | None = None


hard_exit = _HardExit()
