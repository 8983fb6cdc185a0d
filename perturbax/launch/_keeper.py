"""Restarts in place: the process that the scheduler started keeps forking the script's remainder.

Its life is a loop of three parts: meet the other keepers, watch a child until the job finishes or
fails, and end that child. A spare does the same without a child.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import psutil

from perturbax.catalog import remember_claims
from perturbax.errors import HANG_STATUS
from perturbax.health import Death, process
from perturbax.launch import _rules
from perturbax.launch._child import Child
from perturbax.launch._compile_cache import CompileCache
from perturbax.launch._drill import Drill
from perturbax.launch._events import News, Resign
from perturbax.launch._messages import Done, Failure, Go, Ready, Saved, Stop, Tally
from perturbax.launch._network import Network, NoNetwork
from perturbax.launch._reaper import Reaper
from perturbax.launch._schedulers import JOB_ID, Seat
from perturbax.launch._signals import Signals, exit_as
from perturbax.launch._wire import Clock

RESTART = "PERTURBAX_RESTART"
_PAUSE_SECONDS = 10.0  # Before the last try, so that a short outage is not taken for a bug.
_LONG_WAIT_SECONDS = 30.0  # After which a keeper says what it is waiting for.
_FOUNDING_SECONDS = 60.0  # After which the first start does without processes that are late.
_LAST_WORDS_SECONDS = 2.0  # For a child to end by itself, with its own report and status.
_NOTICE_SECONDS = 60.0  # For a child that was told to stop to finish saving, if a peer has failed.


class Keeper:
    """`seat` is the scheduler's, or None for a process that is alone.

    `sizes` is empty if all processes must take part, and `drill` None unless under `perturbax run`.
    """

    def __init__(
        self,
        seat: Seat | None,
        restarts: int,
        sizes: tuple[int, ...],
        patience: float,
        drill: Drill | None,
    ) -> None:
        self._seat, self._limit, self._sizes = seat, restarts, sizes
        self._patience, self._drill, self._clock = patience, drill, Clock()
        self._number = seat.rank if seat else 0
        self._name = f"Process {self._number}" if sizes else f"Rank {self._number}"
        self._cache = CompileCache(seat, drill and drill.status)
        founding = min(_FOUNDING_SECONDS, patience / 2)
        if seat:
            self._network = Network(seat, sizes, founding, self._clock, self._cache.contents)
        else:
            self._network = NoNetwork(self._cache.contents)
        self._reaper = Reaper()
        self._spared = set(psutil.Process().children())
        self._signals = Signals()
        self._child: Child | None = None
        self._passed_on: set[signal.Signals] = set()  # To the current child.
        self._notice: signal.Signals | None = None  # A signal that means: do not restart.

    @property
    def interface(self) -> str:
        """Where this process listens. Empty for everywhere."""
        return self._network.interface

    def run(self) -> Go:
        """Return only in each new child."""
        if self._drill:
            self._drill.file("keeper").touch()
            if self._sizes:
                self._drill.file("sizes").touch()
        number = os.environ.get(RESTART, "")
        ready = Ready(Tally(int(number) if number.isdecimal() else 0))
        remember_claims()
        while True:
            go, self._passed_on = self._meet(ready), set()
            if self._drill:
                self._drill.file("joined").touch()
            if not go.keeps_rank:  # Only rank 0 claims, and another may have been that meanwhile.
                remember_claims()
            child = self._child = None if go.rank is None else Child(self._spared)
            if child and not child.pid:
                self._become_child(go)
                return go
            outcome = self._watch(child, go) if child else self._stand_by()
            if isinstance(outcome, Done):
                self._end_child()
                self._exit(0)
            struck, tally = time.time(), self._recover(go, outcome)
            if child and child.has_saved:  # That child has put the earlier ones on record.
                process.deaths.clear()
            if not outcome.is_planned:
                hosts, step = (outcome.host,) * bool(outcome.host), child.step if child else -1
                process.deaths.append(Death(struck, str(outcome), hosts, step))
            bad_hosts = child.bad_hosts if child else ()
            ready = Ready(tally, go.start, go.rank, bad_hosts, go.size)

    def _meet(self, ready: Ready) -> Go:
        seat, start, is_quiet = self._seat, self._clock.now(), self._number > 1
        if self._notice:
            self._exit(-self._notice)
        self._network.tell(ready)
        while not isinstance(news := self._listen(), Go) or self._notice:
            if self._notice:
                self._exit(-self._notice)
            if seat and self._network.is_duplicate:
                self._give_up(
                    f"A living process is already {self._name.lower()} at {seat.address}. "
                    f"Give each job a port and a {JOB_ID} of its own.",
                    1,
                )
            if (waited := self._clock.now() - start) > self._patience:
                self._give_up(
                    f"{self._name} waited {self._patience:g} s for {self._network.awaited}. "
                    "Give every process the same job id and arguments, have the scheduler replace "
                    "one that dies, or raise `rejoin_timeout`.",
                    1,
                )
            if waited > _LONG_WAIT_SECONDS and not is_quiet:
                is_quiet = True
                _say(f"{self._name} is still waiting for {self._network.awaited}.")
        if news.rank == 0 and seat and self._sizes:
            _say(f"Training with {news.size} of {seat.size} processes.")
        if news.rank == 0 and self._cache.is_wanted and not (news.shares_cache or ready.start):
            _say(
                f"Restarts will compile again, because not all ranks can use {self._cache.folder}. "
                "Set JAX_COMPILATION_CACHE_DIR to a folder that all hosts share."
            )
        return news

    def _become_child(self, go: Go) -> None:
        self._network.close()
        self._reaper.mark_child()
        os.environ[RESTART] = str(go.tally.number)
        if go.shares_cache:
            self._cache.use()
        self._signals.give_back()

    def _watch(self, child: Child, go: Go) -> Failure | Done:
        """Wait for the job's outcome. All keepers learn the same one, unless the hub is lost."""
        has_told_end, must_tell_save = False, go.rank == 0
        while not isinstance(news := self._listen(), Failure | Done):
            if isinstance(news, Stop) and not self._notice:
                child.stop(news.cause)
                _say(news.cause)
            if must_tell_save and child.has_saved:
                self._network.tell(Saved())
                must_tell_save = False
            if not has_told_end and child.poll() is not None:
                self._network.tell(child.describe(go.rank) if child.status else Done())
                has_told_end = True
        return news

    def _stand_by(self) -> Failure | Done:
        """As a spare, wait for the job's outcome. SIGTERM ends it as it does a rank."""
        while not self._notice:
            if isinstance(news := self._listen(), Failure | Done) and not self._notice:
                return news
        if self._notice != signal.SIGTERM:
            self._exit(-self._notice)
        self._network.tell(Resign())
        deadline = self._clock.now() + _NOTICE_SECONDS
        while self._network.is_running_hub and self._clock.now() < deadline:
            self._listen()
        self._exit(_rules.STOPPED_STATUS)

    def _recover(self, go: Go, failure: Failure) -> Tally:
        """End the child, and then this process too unless the job is to restart."""
        child, tally = self._child, _rules.count_failure(go.tally, failure)
        reason = _rules.reason_to_end(tally, failure, self._limit)
        is_own, status = bool(child and child.status) and failure.rank == go.rank, None
        if child:
            has_words = reason or failure.is_planned or failure.status == HANG_STATUS
            grace = _LAST_WORDS_SECONDS if has_words else 0
            self._wait(lambda: child.poll() is not None, _NOTICE_SECONDS if self._notice else grace)
            status = child.poll()
            self._end_child()
        if status and status < 0 and -status in self._passed_on:
            self._exit(status)
        if self._notice:
            self._exit(-self._notice if status is None else status)
        if reason:
            self._give_up(f"{failure} {reason}", status if is_own and status else failure.status)
        if failure.is_planned:
            return tally
        line, pause = f"{failure} Restart {tally.restarts} of {self._limit}, in place.", 0
        if tally.repeats == _rules.MOST_REPEATS - 1 and (pause := _PAUSE_SECONDS):
            line += f" It begins in {pause:g} s, since that has happened before."
        if go.rank == (1 if failure.rank == 0 and go.size > 1 else 0):  # One that is alive.
            _say(line)
        self._wait(lambda: bool(self._notice), pause)
        return tally

    def _end_child(self) -> None:
        if (child := self._child) is None:
            return
        child.send(signal.SIGKILL)
        # With `sizes`, the others can go on as soon as this process has left.
        patience = min(self._patience, _NOTICE_SECONDS) if self._sizes else self._patience
        if not self._wait(lambda: child.poll() is not None, patience):
            _say(f"{self._name} cannot end its child {child.pid}. Replace its host.")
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
        news = self._network.listen()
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
        is_last = self._network.part()
        if is_last or (self._number == 0 and not self._sizes):
            self._cache.delete()
        exit_as(status)


def _say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Nobody may be reading.
        sys.stderr.write(f"perturbax: {line}\n")
        sys.stderr.flush()
