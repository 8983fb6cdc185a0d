"""Run a job's ranks on this machine, and restart them when one dies or hangs.

If the ranks restart in place, only those that died are replaced. Otherwise all are. With
`sizes`, the keepers choose the ranks, and a replacement joins them as a spare.
"""

import contextlib
import dataclasses
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from perturbax.errors import DIVERGED_STATUS, InputError
from perturbax.health import Death
from perturbax.launch._drill import Kill, stage, status_file
from perturbax.launch._rules import largest_size
from perturbax.launch.processes import Launcher, Ranks, running, send

Mode = Literal["rebuild", "shrink", "abort"]
_POLL_SECONDS = 0.05
_PARTING_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class _Failure:
    ranks: tuple[int, ...]  # The numbers of the processes.
    cause: str
    staged: bool = False
    final_status: int | None = None  # If the ranks' keepers have given up, or it has diverged.


@dataclasses.dataclass
class Supervisor:
    """Each rank is a host of its own, named `host-0`, `host-1` and so on."""

    launch: Launcher
    size: int
    say: Callable[[str], None]
    mode: Mode = "rebuild"
    max_restarts: int = 3
    hang_timeout: float = 30.0
    kills: Sequence[Kill] = ()
    tick: Callable[[], None] = lambda: None  # Called often while the job runs.
    in_place: bool = False  # Even if the script does not ask for it.
    sizes: tuple[int, ...] = ()  # For a script that passes none. They imply `in_place`.
    _signal: int | None = dataclasses.field(default=None, init=False)

    def run(self) -> int:
        """Run the job to its end, and return an exit status."""
        hosts, kills = [f"host-{n}" for n in range(self.size)], sorted(self.kills)
        self._check(kills)
        given_up: set[int] = set()  # Processes that a job with `sizes` does without.
        num_left = self.size
        with self._catching_signals(), contextlib.ExitStack() as job:
            workers, status = self._start(job, hosts, 0, kills)
            for restart in range(1, self.max_restarts + 2):
                failure = self._watch(workers, status, kills[0] if kills else None, given_up)
                if self._signal == signal.SIGINT:
                    return 128 + self._signal
                if failure is None:
                    for kill in kills if not self._signal else ():
                        self.say(f"The kill at step {kill.step} never came: no `save` reached it.")
                    return 0
                if self._signal or failure.final_status:
                    _let_end(workers, status)
                    return failure.final_status or 128 + (self._signal or 0)
                last_kill, kills = (kills or [Kill(-1, ())])[0], kills[failure.staged :]
                has_sizes = _has_sizes(status)
                is_in_place = has_sizes or (self.mode == "rebuild" and _has_keepers(status))
                workers.end(failure.ranks if is_in_place else range(len(workers)))
                _clear_away(status, failure, kills[0] if kills else None)
                noun = "process" if has_sizes else "rank"
                for rank in failure.ranks:
                    self.say(f"{noun.title()} {rank} ({hosts[rank]}) {failure.cause}.")
                names = tuple(hosts[rank] for rank in failure.ranks)
                who = f"{noun.title()} {failure.ranks[0]}"
                cause = f"{who if len(names) == 1 else 'Each of these hosts'} {failure.cause}."
                death = Death(time.time(), cause, names, last_kill.step if failure.staged else -1)
                if self.mode == "shrink" and has_sizes:
                    given_up.update(failure.ranks)
                elif self.mode == "shrink":
                    hosts = [host for rank, host in enumerate(hosts) if rank not in failure.ranks]
                num_left = len(hosts) - len(given_up)
                if self.mode == "abort" or not num_left or restart > self.max_restarts:
                    break
                count = f"Restart {restart} of {self.max_restarts}"
                if not is_in_place:
                    self.say(f"{count}, with {len(hosts)} rank{'s' * (len(hosts) != 1)}.")
                    job.close()
                    workers, status = self._start(job, hosts, restart, kills, death)
                elif self.mode == "rebuild":
                    replaced = " and ".join(f"{noun} {rank}" for rank in failure.ranks)
                    self.say(f"{count}, replacing {replaced}.")
                    for rank in failure.ranks:
                        workers.replace(rank, restart)
        reason = (
            "No host is left" if not num_left else f"The limit of {self.max_restarts} is reached"
        )
        self.say("Aborting." if self.mode == "abort" else f"{reason}: no more restarts.")
        return 1

    def _check(self, kills: list[Kill]) -> None:
        if self.in_place and not self.sizes and self.mode != "rebuild":
            raise InputError(
                "Ranks that restart in place need all hosts. Leave --mode out, or give --sizes."
            )
        if self.sizes and not (self.max_restarts and min(self.sizes) <= self.size):
            raise InputError(
                f"--sizes needs --max-restarts of at least 1, and -n of at least {min(self.sizes)}."
            )
        size = self.size
        for kill in kills:
            num_ranks = largest_size(self.sizes, size) if self.sizes else size
            if max(kill.ranks) >= num_ranks:
                raise InputError(
                    f"Rank {max(kill.ranks)} cannot be killed at step {kill.step}: the job then "
                    f"has {num_ranks} ranks, numbered from 0."
                )
            size -= len(kill.ranks) if self.mode == "shrink" else 0

    def _start(
        self,
        job: contextlib.ExitStack,
        hosts: list[str],
        restart: int,
        kills: list[Kill],
        death: Death | None = None,
    ) -> tuple[Ranks, Path]:
        kill = kills[0] if kills else None
        in_place = self.max_restarts if self.in_place or self.sizes else 0
        ranks = running(
            self.launch, hosts, restart, kill, in_place=in_place, sizes=self.sizes, death=death
        )
        return job.enter_context(ranks)

    def _watch(
        self, workers: Ranks, status: Path, kill: Kill | None, given_up: set[int]
    ) -> _Failure | None:
        beats: dict[int, tuple[int, float]] = {}  # The last beat of each rank, and when we saw it.
        notified = False
        while self._signal != signal.SIGINT:
            self.tick()
            codes = [worker.poll() for worker in workers]
            if kill and any(status.glob("*.killed")):
                victims = tuple(sorted(int(path.stem) for path in status.glob("*.victim")))
                return _Failure(victims, f"was killed after step {kill.step}, as staged", True)
            has_sizes = _has_sizes(status)
            if has_sizes and 0 in codes:  # A replacement that is still starting has come too late.
                _let_end(workers, status)
                break
            failed = {
                rank: code for rank, code in enumerate(codes) if code and rank not in given_up
            }
            # After a notice, the spares leave before the ranks have saved.
            if failed and not (has_sizes and notified and None in codes):
                for rank, code in failed.items():
                    if code == DIVERGED_STATUS or status_file(status, rank, "gave-up").exists():
                        return _Failure((rank,), "", final_status=code if code > 0 else 128 - code)
                return _blame(failed)
            if None not in codes:
                break
            if self._signal and not notified:
                notified = True
                for worker in workers:
                    send(worker, signal.SIGTERM)
            now = time.monotonic()
            for rank, code in enumerate(codes):
                if code is None and (beat := status_file(status, rank, "beat")).exists():
                    stamp = beat.stat().st_mtime_ns
                    if rank not in beats or beats[rank][0] != stamp:
                        beats[rank] = stamp, now
                    elif now - beats[rank][1] > self.hang_timeout:
                        return _Failure((rank,), f"hung: no heartbeat for {self.hang_timeout:g} s")
            time.sleep(_POLL_SECONDS)
        return None

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Ctrl-C ends the ranks at once. SIGTERM is passed on to them as a preemption notice."""

        def note(number: int, _: object) -> None:
            self._signal = number

        numbers = signal.SIGINT, signal.SIGTERM
        previous = [signal.signal(number, note) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous, strict=True):
                signal.signal(number, handler)


def _has_keepers(status: Path) -> bool:
    return any(status.glob("*.keeper"))


def _has_sizes(status: Path) -> bool:
    return any(status.glob("*.sizes"))


def _clear_away(status: Path, failure: _Failure, next_kill: Kill | None) -> None:
    """Remove what the failed processes left. New Managers wait until no `killed` is left."""
    stage(status, next_kill)
    for rank in failure.ranks:
        if failure.staged and (note := status_file(status, rank, "snapshots")).exists():
            shutil.rmtree(os.fsdecode(note.read_bytes()), ignore_errors=True)
    for kind in "beat", "joined", "snapshots", "victim", "killed":
        for rank in failure.ranks:
            status_file(status, rank, kind).unlink(missing_ok=True)


def _let_end(workers: Ranks, status: Path) -> None:
    """Keepers that are leaving do so by themselves, each with its last words."""
    deadline = time.monotonic() + _PARTING_SECONDS
    joined = [workers[int(path.stem)] for path in status.glob("*.joined")]
    while any(x.poll() is None for x in joined) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _blame(failed: dict[int, int]) -> _Failure:
    """Of ranks that ended together, the killed are the cause; their peers raise or abort."""
    if killed := tuple(rank for rank, code in failed.items() if code == -signal.SIGKILL):
        return _Failure(killed, "was killed by SIGKILL")
    rank, code = min(failed.items(), key=lambda item: item[1] == -signal.SIGABRT)
    how = f"exited with status {code}" if code > 0 else f"died of {signal.strsignal(-code)!r}"
    return _Failure((rank,), how)
