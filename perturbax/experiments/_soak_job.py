"""The soak test's hold on its job: starting, freezing and killing it, cold or in place."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence

import msgspec
import psutil

from perturbax.experiments import _soak_worker
from perturbax.experiments._soak_worker import Life
from perturbax.experiments.promises import SoakError
from perturbax.launch.processes import forked, running, send


class Job:
    """The processes that one start by the scheduler made. In place, they serve many lives."""

    def __init__(self, life: Life, hosts: list[str], *, in_place: bool, spares: int = 0) -> None:
        """The last `spares` of the `hosts` start without a rank."""
        self.hosts, self._stack, log = hosts, contextlib.ExitStack(), life.folder / "ranks.log"
        self._gate = life.folder / f"job-{life.number}" if in_place else None
        if self._gate:
            launch = forked(log, _soak_worker.write_in_place, self._gate)
        else:
            launch = forked(log, _soak_worker.write, life)
        self._size = len(hosts) - spares
        job = running(launch, hosts, life.number, sizes=(self._size,) * bool(spares))
        self.ranks, _ = self._stack.enter_context(job)
        self._workers: dict[int, psutil.Process] = {}  # At the last accident, by their keepers.
        self._dead: Sequence[int] = ()
        self.go_on(life)

    def go_on(self, life: Life) -> None:
        """Replace the ranks that were killed whole, and let the keepers' new children begin."""
        for rank in self._dead:
            self.ranks.replace(rank, life.number)
        if self._gate:
            draft = self._gate.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(life, enc_hook=str))
            draft.replace(self._gate)

    def seated(self, patience: float) -> list[int]:
        """The processes that have ranks."""
        deadline = time.monotonic() + patience
        while self._size < len(self.hosts):
            if len(children := self._children()) == self._size:
                return list(children)
            if time.monotonic() > deadline:
                raise SoakError(f"Hang: the keepers filled no seats in {patience:g} s")
            time.sleep(0.01)
        return list(range(self._size))

    def kill(self, victims: Sequence[int], *, only_children: bool) -> None:
        self._note_workers()
        self._dead = () if only_children else victims
        for victim in victims:
            if only_children:
                self._workers[victim].kill()
            else:
                send(self.ranks[victim], signal.SIGKILL)

    def await_keepers(self, patience: float) -> None:
        """Wait until each keeper has ended its child, as it must after a `kill`."""
        deadline = time.monotonic() + patience
        while any(map(_is_alive, self._workers.values())):
            if time.monotonic() > deadline:
                raise SoakError(f"Hang: a child outlived another rank's death by {patience:g} s")
            time.sleep(0.01)
        self.ranks.end(self._dead)

    def interrupt(self, victims: Sequence[int], number: int, patience: float) -> list[int]:
        """Send a signal, and return the ranks' exit statuses once all have ended by themselves."""
        for victim in victims:
            os.kill(self.ranks[victim].pid, number)
        deadline = time.monotonic() + patience
        while None in (statuses := [rank.poll() for rank in self.ranks]):
            if time.monotonic() > deadline:
                raise SoakError(
                    f"Hang: a rank outlived {signal.strsignal(number)} by {patience:g} s"
                )
            time.sleep(0.01)
        return [status or 0 for status in statuses]

    def freeze(self) -> None:
        self._note_workers()
        for rank in self.ranks:
            os.killpg(rank.pid, signal.SIGSTOP)

    def wake(self) -> None:
        for rank in self.ranks:
            os.killpg(rank.pid, signal.SIGCONT)

    def has_failed(self) -> bool:
        """Since it was frozen."""
        return not all(map(_is_alive, self._workers.values()))

    def close(self) -> None:
        self._stack.close()

    def _note_workers(self) -> None:
        if self._gate:
            self._gate.unlink()
            self._workers = self._children()
        else:
            self._workers = {n: psutil.Process(rank.pid) for n, rank in enumerate(self.ranks)}

    def _children(self) -> dict[int, psutil.Process]:
        keepers = enumerate(psutil.Process(rank.pid) for rank in self.ranks)
        return {n: child for n, keeper in keepers for child in keeper.children()}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
