"""The signals that a keeper gets in its child's stead."""

import os
import resource
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

_NAMES = "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"
_FROM_KERNEL = 0x80  # Linux's SI_KERNEL.


class Signals:
    """Holds signals back until `take` asks for them, which tells who sent each."""

    def __init__(self) -> None:
        numbers, main = [signal.Signals[name] for name in _NAMES], threading.get_ident()
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        # A library's thread may not block them, and so be the one that the kernel picks.
        self._handlers = {
            number: signal.signal(number, lambda number, _: signal.pthread_kill(main, number))
            for number in numbers
            if signal.getsignal(number) != signal.SIG_IGN
        }
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def take(self) -> Iterator[tuple[signal.Signals, bool]]:
        """Each signal that has come, and whether it is a key's, which the child gets by itself."""
        while info := signal.sigtimedwait(self._handlers, 0):
            number = signal.Signals(info.si_signo)
            is_key = info.si_code == _FROM_KERNEL and number in (signal.SIGINT, signal.SIGQUIT)
            yield number, is_key

    def give_back(self) -> None:
        """In the child: handle signals as the script had arranged."""
        for number, handler in (self._handlers | {signal.SIGCHLD: self._on_child}).items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def exit_as(status: int) -> NoReturn:
    """End at once, without `atexit` handlers. A negative status stands for that signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Or it would overwrite the child's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status if status >= 0 else 128 - status)  # A container's first process is immune.
