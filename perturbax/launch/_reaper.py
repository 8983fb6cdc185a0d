"""A small process that ends what a keeper's children started, once that keeper is gone.

A keeper that is killed takes its child with it, but not the child's data workers, which then belong
to nobody. So each child carries a mark that all its descendants inherit, across `exec` and
`setsid` too: a random limit on file locks, which Linux has not enforced since 2.4.

This file also runs as a script, with nothing but the standard library.
"""

import contextlib
import os
import resource
import secrets
import signal
import subprocess
import sys
import time

_RLIMIT_LOCKS = 10  # From Linux's resource.h.
_PARTING_SECONDS = 1.0


class Reaper:
    """Make it before the keeper adopts orphans, so that it is no child of the keeper's."""

    def __init__(self) -> None:
        self._mark = 2**62 + secrets.randbits(61)
        lifeline, self._held = os.pipe()
        # A container's first process takes all others with it. A frozen program is no Python.
        if os.getpid() != 1 and sys.executable and not hasattr(sys, "frozen"):
            with contextlib.suppress(OSError):
                subprocess.run(
                    [sys.executable, "-I", "-S", __file__, str(self._mark)],
                    stdin=lifeline,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                    check=False,
                )
        os.close(lifeline)

    def mark_child(self) -> None:
        """Call it in each new child."""
        os.close(self._held)
        with contextlib.suppress(OSError, ValueError):
            hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
            resource.setrlimit(_RLIMIT_LOCKS, (self._mark, hard))


def _signal_marked(mark: int, number: signal.Signals) -> bool:
    """Returns whether there was any such process."""
    is_any = False
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                os.kill(pid, number)
                is_any = True
    return is_any


def _main(mark: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler may send it to every process.
    if os.fork():
        return
    os.read(0, 1)  # It returns when the keeper has ended.
    # A resource tracker of `multiprocessing` ignores SIGTERM, and tidies up after the others.
    if _signal_marked(mark, signal.SIGTERM):
        time.sleep(_PARTING_SECONDS)
        _signal_marked(mark, signal.SIGKILL)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
