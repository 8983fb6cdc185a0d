"""`hang_timeout`: a thread that ends the process, with a report, once the loop has stopped.

The thread that keeps the time never talks to the coordinator, which may be frozen. A second one
does. If neither can run, `_hard_exit` takes over.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from perturbax.cluster import Members
from perturbax.errors import HANG_STATUS, PeerError
from perturbax.health._hang_report import Board, StuckAt, describe_step, format_stacks, place_of
from perturbax.health._hard_exit import STDERR, hard_exit

_THREAD = "perturbax-watchdog"
_FIRST_STEPS = 3  # Until so many are seen, the loop may be compiling: a second step often does too.
_SLOW = 10  # That, and the Manager's own work, may take so many `hang_timeout`s, plus `timeout`.
_MOST_QUEUED = 64  # Steps. JAX holds up a loop that is a few dozen programs ahead of its devices.
# In seconds:
_LEAST_FOR_WRITES, _MOST_FOR_WRITES = 10.0, 60.0
_FOR_SURVEY, _FOR_EACH_RANK = 5.0, 0.002
_LATENESS = 5.0  # How late this thread may be before it is taken to be locked out.
_LONGEST_TICK, _QUICK_TICK = 1.0, 0.05


class Watchdog:
    """Without a `hang_timeout`, it does nothing.

    Args:
        is_writing: Whether any write is in flight. It must not block.
    """

    def __init__(
        self,
        hang_timeout: float | None,
        timeout: float,
        members: Members,
        is_writing: Callable[[], bool],
        record: Callable[[int, str, Sequence[str]], None] = lambda *_: None,
    ) -> None:
        """`record` is given a hang's step, its cause, and the hosts to blame. It may block."""
        self._record = record
        self._timeout = hang_timeout or math.inf
        self._slow_timeout = _SLOW * self._timeout + timeout
        self._members, self._is_writing, self._pid = members, is_writing, os.getpid()
        self._tick = min(self._timeout / 8, _LONGEST_TICK)
        self._step, self._num_steps, self._depth = -1, 0, 0
        self._caught_up: tuple[int, float] | None = None  # At which of the steps, and when.
        self._pace, self._for_queue = self._timeout, 0.0  # Seconds for a step, and for the queue.
        self._caller = threading.current_thread()
        self._last = self._deadline = self._armed = math.inf
        self._stop, self._fired, self._surveyed = (threading.Event() for _ in range(3))
        self._lock = threading.RLock()  # So that it either fires or is called off.
        self._alarm: int | None = None  # Another rank that has given up.
        self._survey: str | None = None
        self._culprits: Sequence[str] = ()
        if hang_timeout is None:
            self._stop.set()
            return
        self._renew()
        for work in [self._watch, self._talk][: members.peers.size]:
            threading.Thread(target=work, name=_THREAD, daemon=True).start()

    def reached(self, step: int) -> None:
        """Note a sign of life from the loop."""
        self._step, self._num_steps = step, self._num_steps + (step != self._step)
        self._renew()

    def restart(self, step: int | None = None) -> None:
        """After a recovery, the loop may compile again."""
        self._step, self._num_steps = self._step if step is None else step, 0
        self._caught_up = None
        self._renew()

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """Surrounds the Manager's own work, which storage or another rank may hold up."""
        self._depth += 1
        self._renew()
        try:
            yield
        finally:
            self._depth -= 1
            self._renew()

    @contextlib.contextmanager
    def catching_up(self) -> Iterator[None]:
        """Surrounds a wait for the devices, which may have many steps still to do."""
        steps, since = self._caught_up or (0, None)
        steps = self._num_steps - steps
        self._for_queue = self._pace * min(steps - 1, _MOST_QUEUED) if steps > 1 else 0.0
        self._renew()
        try:
            yield
        finally:
            now = time.monotonic()
            if since and steps:
                self._pace = min((now - since) / steps, self._timeout)
            self._caught_up, self._for_queue = (self._num_steps, now), 0.0
            self._renew()

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._stop.set()
                hard_exit.set(self, None)

    def _renew(self) -> None:
        """Once it has fired, this never returns: a loop that wakes up must start nothing new."""
        if self._stop.is_set() or os.getpid() != self._pid:
            return
        with self._lock:
            is_slow = self._depth or self._num_steps < _FIRST_STEPS
            self._caller, self._last = threading.current_thread(), time.monotonic()
            usual = min(self._timeout + self._for_queue, self._slow_timeout)
            self._deadline = self._last + (self._slow_timeout if is_slow else usual)
            if abs(self._deadline - self._armed) > _LATENESS / 5:
                self._armed = self._deadline
                hard_exit.set(self, self._deadline + _LATENESS)

    def _watch(self) -> None:
        while not self._stop.wait(self._tick):
            # Once the script is over, Python still waits for the last writes.
            has_ended = self._caller is threading.main_thread() and not self._caller.is_alive()
            if has_ended:
                self.close()
            with self._lock:
                is_over = time.monotonic() > self._deadline or self._alarm is not None
                if is_over and not self._stop.is_set():
                    try:
                        self._report()
                    finally:
                        os._exit(HANG_STATUS)

    def _report(self) -> None:
        peers, now = self._members.peers, time.monotonic()
        patience = min(max(self._timeout, _LEAST_FOR_WRITES), _MOST_FOR_WRITES)
        for_survey = (_FOR_SURVEY + _FOR_EACH_RANK * peers.size) * (peers.size > 1)
        hard_exit.set(self, now + max(patience, for_survey) + 2 * _LATENESS)
        cause = f"hang_timeout={self._timeout:g}"
        cause = cause if self._alarm is None else f"rank {self._alarm} has given up"
        self._fired.set()
        self._say(
            f"hangs {describe_step(self._step)}, with no sign of life for "
            f"{now - self._last:.1f} s ({cause}). Its threads:\n{format_stacks(self._caller)}"
        )
        flushing = threading.Thread(
            target=flush_streams, daemon=True
        )  # The stuck one may hold a lock.
        flushing.start()
        if peers.size > 1:
            self._surveyed.wait(for_survey)
            unknown = "cannot tell where the others are: rank 0 is frozen, dead, or not stuck."
            self._say(f"has asked the others. {self._survey}" if self._survey else unknown)
        recording = threading.Thread(target=self._record_once, daemon=True)
        recording.start()
        while (self._is_writing() or recording.is_alive()) and time.monotonic() < now + patience:
            time.sleep(_QUICK_TICK)
        flushing.join(1.0)
        lost = f"gives up on its writes after {patience:g} s, and " if self._is_writing() else ""
        self._say(
            f"{lost}exits with status {HANG_STATUS}. Restart the job, or raise `hang_timeout` if "
            "it was only slow."
        )
        if peers.rank == 0 and peers.size > 1:
            time.sleep(_LONGEST_TICK)  # Once the coordinator is gone, JAX aborts all others.

    def _record_once(self) -> None:
        """Rank 0 does it, or rank 1 if that gives no answer."""
        members, place = self._members, place_of(self._caller)
        if members.peers.rank == int(members.peers.size > 1 and not self._survey):
            alone = f"Rank 0 gives no answer to rank 1, which is stuck in {place}."
            alone = alone if members.peers.rank else f"The loop is stuck in {place}."
            hosts = self._culprits if members.peers.size > 1 else [members.host]
            self._record(self._step, self._survey or alone, hosts)

    def _talk(self) -> None:
        """While the loop runs, this sends nothing."""
        board, posted = Board(self._members), None
        while not (self._stop.wait(self._tick) or self._fired.is_set()):
            is_stuck = time.monotonic() - self._last > self._timeout / 4
            position = self._position() if is_stuck else None
            with contextlib.suppress(PeerError):
                if position != posted:
                    board.post(posted := position)
                if is_stuck and not self._fired.is_set():
                    self._alarm = board.alarm()
        if self._fired.is_set():
            with contextlib.suppress(PeerError):
                self._survey = self._ask(board)
            self._surveyed.set()

    def _ask(self, board: Board) -> str:
        board.post(self._position())
        if self._alarm is None:
            board.raise_alarm()
        if self._members.peers.rank == 0:
            time.sleep(max(2 * self._tick, _LONGEST_TICK))  # For the others to hear the alarm.
            self._culprits = board.make_survey()
        while (survey := board.survey()) is None:
            time.sleep(min(self._tick, _LONGEST_TICK / 4))
        return survey

    def _position(self) -> StuckAt:
        return StuckAt(self._step, place_of(self._caller))

    def _say(self, text: str) -> None:
        """Not through `logging` or `sys.stderr`, whose locks the stuck thread may hold."""
        line = f"perturbax: Rank {self._members.peers.rank} on {self._members.host} {text}\n"
        data = line.encode(errors="replace")
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(STDERR, data) :]


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
