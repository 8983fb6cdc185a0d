"""The forked child in which a keeper's script goes on, seen from both sides."""

import contextlib
import ctypes
import io
import mmap
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

import psutil

from perturbax.cluster import host_name
from perturbax.errors import DivergedError, SupersededError
from perturbax.health import process
from perturbax.launch._forking import fork
from perturbax.launch._messages import Failure
from perturbax.manager import Progress

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36  # Options of Linux's prctl.
_STRAGGLER_SECONDS = 1.0


class _Notes(ctypes.Structure):
    """What a child and its keeper leave for each other, in memory that they share."""

    _fields_ = (
        ("step", ctypes.c_int64),  # Of its last `save`, or -1.
        ("error", ctypes.c_char * 400),  # An uncaught exception's type and text,
        ("place", ctypes.c_char * 400),  # and its type and line.
        ("is_superseded", ctypes.c_bool),
        ("has_diverged", ctypes.c_bool),
        ("bad_hosts", ctypes.c_char * 2048),  # Those named for a bad replica, each on a line.
        ("stop_cause", ctypes.c_char * 400),  # Why the keeper has sent SIGTERM, if it chose to.
    )


_own_notes: _Notes | None = None  # In a child.


def is_child() -> bool:
    return _own_notes is not None


def note_steps() -> Callable[[Progress], None] | None:
    """What follows a Manager's saves in a child."""
    if (notes := _own_notes) is None:
        return None

    def note(progress: Progress) -> None:
        notes.step = progress.step
        if hosts := progress.bad_hosts:
            lines = "".join(f"{host}\n" for host in hosts)
            notes.bad_hosts = lines.encode(errors="replace")[: _Notes.bad_hosts.size]

    return note


class Child:
    """Making one forks. As with `os.fork`, `pid` is 0 in the child itself."""

    def __init__(self, spared: set[psutil.Process]) -> None:
        """`spared` are the keeper's other descendants, which the script started before."""
        self._notes, self._spared = _Notes.from_buffer(mmap.mmap(-1, mmap.PAGESIZE)), spared
        self._notes.step = -1
        self.status: int | None = None  # As `subprocess` gives it.
        keeper, draws = os.getpid(), random.getstate()
        _prctl(_SET_CHILD_SUBREAPER, 1)  # So that a dead child's own children can still be found.
        self.pid = fork()
        if not self.pid:
            random.setstate(draws)  # Python seeds it anew in a child, which would undo `seed`.
            _begin(keeper, self._notes)

    @property
    def step(self) -> int:
        """Of its last `save`, or -1."""
        return self._notes.step

    @property
    def has_saved(self) -> bool:
        return self._notes.step >= 0

    @property
    def bad_hosts(self) -> tuple[str, ...]:
        return tuple(self._notes.bad_hosts.decode(errors="replace").split("\n")[:-1])

    def poll(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status

    def send(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)

    def stop(self, cause: str) -> None:
        self._notes.stop_cause = _field(cause)
        self.send(signal.SIGTERM)

    def end_descendants(self) -> None:
        """End what the child left, such as data workers, which may hold devices and memory."""
        # A resource tracker of `multiprocessing` ignores SIGTERM, and tidies up after the others.
        for end in psutil.Process.terminate, psutil.Process.kill:
            left = [x for x in psutil.Process().children(recursive=True) if not self._spares(x)]
            for each in left:
                with contextlib.suppress(psutil.Error):
                    end(each)
            if not psutil.wait_procs(left, _STRAGGLER_SECONDS)[1]:
                return

    def describe(self, rank: int | None) -> Failure:
        """Why it ended, if its `status` is not 0."""
        assert self.status
        notes, status = self._notes, self.status
        error, place = (x.decode(errors="replace") for x in (notes.error, notes.place))
        when = f" after step {notes.step}" if notes.step >= 0 else ""
        if status < 0:
            cause = f"died of signal {-status} ({signal.strsignal(-status)}){when}"
        else:
            cause = f"failed{when} with {error}" if error else f"exited with status {status}{when}"
        # An error's text may hold addresses or times, so its place and step are the witnesses.
        symptom = f"{status} {place}{when}"
        if status == -signal.SIGKILL or notes.has_diverged:  # `max_rollbacks` limits the latter.
            symptom = ""
        code = status if status > 0 else 128 - status
        # A rank aborts when it loses JAX's coordinator, which says nothing about its own host.
        is_hosts_fault = status < 0 and -status not in (signal.SIGABRT, signal.SIGTERM)
        host = host_name() if is_hosts_fault else ""
        return Failure(rank, cause, code, symptom, notes.is_superseded, host)

    def _spares(self, other: psutil.Process) -> bool:
        try:
            return bool(self._spared & {other, *other.parents()})
        except psutil.Error:
            return True


def _begin(keeper: int, notes: _Notes) -> None:
    global _own_notes
    _own_notes, report = notes, sys.excepthook
    process.explain_notice = lambda: notes.stop_cause.decode(errors="replace")
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != keeper:
        os._exit(1)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A buffer would be lost with a killed child.
        sys.stdout.reconfigure(line_buffering=True)

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        lines = [f"{x.filename}:{x.lineno}" for x in traceback.extract_tb(trace)[-1:]]
        text = "".join(str(error).splitlines()[:1]).rstrip(".")
        notes.error = _field(f"{kind.__name__}: {text}" if text else kind.__name__)
        notes.place = _field(" ".join([kind.__name__, *lines]))
        notes.is_superseded = isinstance(error, SupersededError)
        notes.has_diverged = isinstance(error, DivergedError)
        report(kind, error, trace)

    sys.excepthook = hook


def _field(text: str) -> bytes:
    return text.encode(errors="replace")[: _Notes.error.size]


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
