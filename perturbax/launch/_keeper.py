"""Restarts in place: the process that the scheduler started keeps forking the script's remainder.

Its life is a loop of three parts: meet the other keepers, watch a child until the job finishes or
fails, and end that child.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import psutil

from perturbax.errors import HANG_STATUS
from perturbax.launch._child import Child
from perturbax.launch._compile_cache import CompileCache
from perturbax.launch._drill import Drill
from perturbax.launch._fellows import Fellows, News
from perturbax.launch._schedulers import JOB_ID, Seat
from perturbax.launch._signals import Signals, exit_as
from perturbax.launch._wire import Clock, Done, Failure, Go, Ready, Tally
from perturbax.runtime import remember_claims

RESTART = "PERTURBAX_RESTART"
_MOST_REPEATS = 3
_PAUSE_SECONDS = 10.0  # Before the last try, so that a short outage is not taken for a bug.
_LONG_WAIT_SECONDS = 30.0  # After which a keeper says what it is waiting for.
_LAST_WORDS_SECONDS = 2.0  # For a child to end by itself, with its own report and status.
_NOTICE_SECONDS = 60.0  # For a child that was told to stop to finish saving, if a peer has failed.


class Keeper:
    """`seat` is None for a process that is alone, and `drill` unless under `perturbax run`."""

    def __init__(
        self, seat: Seat | None, restarts: int, patience: float, drill: Drill | None
    ) -> None:
        self._seat, self._limit, self._patience, self._drill = seat, restarts, patience, drill
        self._rank, self._clock = seat.rank if seat else 0, Clock()
        self._cache = CompileCache(seat, drill and drill.status)
        self._fellows = Fellows(seat, self._clock)
        self._spared = set(psutil.Process().children())
        self._signals = Signals()
        self._child: Child | None = None
        self._passed_on: set[signal.Signals] = set()  # To the current child.
        self._notice: signal.Signals | None = None  # A signal that means: do not restart.
        number = os.environ.get(RESTART, "")
        self._tally = Tally(int(number) if number.isdecimal() else 0)

    def run(self) -> int:
        """Return only in each new child, with the port of JAX's coordinator."""
        if self._drill:
            self._drill.file("keeper").touch()
        remember_claims()
        while True:
            go = self._meet()
            self._tally, self._passed_on = go.tally, set()
            child = self._child = Child(self._spared)
            if not child.pid:
                self._become_child(go)
                return go.port
            outcome = self._watch(child)
            if isinstance(outcome, Done):
                self._end(child)
                self._exit(0)
            self._recover(child, outcome)

    def _meet(self) -> Go:
        seat, start, is_quiet = self._seat, self._clock.now(), self._rank > 1
        size = seat.size if seat else 1
        self._fellows.get_ready(
            lambda: Ready(self._rank, size, self._tally, self._cache.contents())
        )
        while not isinstance(news := self._listen(), Go) or self._notice:
            if self._notice:
                self._exit(-self._notice)
            if self._fellows.is_duplicate:
                self._give_up(
                    f"A living process is already rank {self._rank} at {seat and seat.address}. "
                    f"Give each job a port and a {JOB_ID} of its own.",
                    1,
                )
            if (waited := self._clock.now() - start) > self._patience:
                self._give_up(
                    f"Rank {self._rank} waited {self._patience:g} s for {self._fellows.awaited}. "
                    "Pass `restarts` on every rank, have the scheduler replace one that dies, or "
                    "raise `rejoin_timeout`.",
                    1,
                )
            if waited > _LONG_WAIT_SECONDS and not is_quiet:
                is_quiet = True
                _say(f"Rank {self._rank} is still waiting for {self._fellows.awaited}.")
        if self._cache.is_wanted and not (news.shares_cache or news.tally.restarts or self._rank):
            _say(
                f"Restarts will compile again, because not all ranks can use {self._cache.folder}. "
                "Set JAX_COMPILATION_CACHE_DIR to a folder that all hosts share."
            )
        return news

    def _become_child(self, go: Go) -> None:
        self._fellows.close()
        os.environ[RESTART] = str(go.tally.number)
        if go.shares_cache:
            self._cache.use()
        self._signals.give_back()

    def _watch(self, child: Child) -> Failure | Done:
        """Wait for the job's outcome. All keepers learn the same one, unless the hub is lost."""
        has_told = False
        while not isinstance(news := self._listen(), Failure | Done):
            if not has_told and child.poll() is not None:
                self._fellows.tell(child.describe(self._rank) if child.status else Done())
                has_told = True
        return news

    def _recover(self, child: Child, failure: Failure) -> None:
        """End the child, and then this process too unless the job is to restart."""
        self._tally = tally = self._tally.after(failure)
        is_own, reason = failure.rank == self._rank and bool(child.status), None
        if failure.is_superseded:
            reason = "A restart would take the run from the newer job."
        elif tally.repeats >= _MOST_REPEATS:
            reason = f"That happened {tally.repeats} times in a row, so a restart would not help."
        elif tally.restarts > self._limit:
            reason = f"The limit of {self._limit} on restarts in place is reached."
        has_words = bool(reason) or failure.status == HANG_STATUS
        grace = _NOTICE_SECONDS if self._notice else _LAST_WORDS_SECONDS * has_words
        self._wait(lambda: child.poll() is not None, grace)
        status = child.poll()
        self._end(child)
        if status and status < 0 and -status in self._passed_on:
            self._exit(status)
        if self._notice:
            self._exit(-self._notice if status is None else status)
        if reason:
            status = status if is_own and status else failure.status
            self._give_up(f"Rank {failure.rank} {failure.cause}. {reason}", status)
        pause = _PAUSE_SECONDS * (tally.repeats == _MOST_REPEATS - 1)
        if self._rank == (1 if failure.rank == 0 and self._seat else 0):  # One that is alive.
            _say(
                f"Rank {failure.rank} {failure.cause}. "
                f"Restart {tally.restarts} of {self._limit}, in place."
                + f" It begins in {pause:g} s, since that has happened before."
                * bool(pause)
            )
        self._wait(lambda: bool(self._notice), pause)

    def _end(self, child: Child) -> None:
        child.send(signal.SIGKILL)
        if not self._wait(lambda: child.poll() is not None, self._patience):
            _say(f"Rank {self._rank} cannot end its child {child.pid}. Replace its host.")
            self._exit(1)
        child.end_descendants()
        self._child = None

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> bool:
        deadline = self._clock.now() + seconds
        while not is_over() and self._clock.now() < deadline:
            self._listen()
        return is_over()

    def _listen(self) -> News | None:
        """Wait briefly, and do all that must go on whatever the keeper is waiting for."""
        news = self._fellows.listen()
        child = self._child if self._child and self._child.poll() is None else None
        for number, is_key in self._signals.take():
            fatal = () if child else (signal.SIGHUP, signal.SIGQUIT)
            if number in (signal.SIGTERM, signal.SIGINT, *fatal):
                self._notice = number
            self._passed_on.add(number)
            if child and not is_key:
                child.send(number)
        if self._drill and not child:
            self._drill.beat()
        return news

    def _give_up(self, reason: str, status: int) -> NoReturn:
        _say(f"{reason} Giving up.")
        if self._drill:
            with contextlib.suppress(OSError):
                self._drill.file("gave-up").touch()
        self._exit(status)

    def _exit(self, status: int) -> NoReturn:
        self._fellows.part()
        self._cache.delete()
        exit_as(status)


def _say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Nobody may be reading.
        sys.stderr.write(f"perturbax: {line}\n")
        sys.stderr.flush()
