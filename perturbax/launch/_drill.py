"""A process's side of `perturbax run`: its seat, its heartbeat, and staged deaths."""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import msgspec

from perturbax.health import Death
from perturbax.launch._schedulers import Seat
from perturbax.manager import Progress

JOB = "PERTURBAX_JOB"  # A `Drill`, as JSON.
_HEARTBEAT_SECONDS = 0.25


class Kill(msgspec.Struct, frozen=True, order=True):
    """A staged death: these ranks get SIGKILL after saving `step`, and lose their snapshots."""

    step: int
    ranks: tuple[int, ...]


class Drill(msgspec.Struct):
    """What the supervisor tells a rank. All that changes later goes through files in `status`."""

    rank: int  # The number of the process.
    size: int
    port: int
    job: str  # Its id.
    status: str
    supervisor: int  # Its process id.
    restarts: int  # In place, for a script that asks for none.
    sizes: tuple[int, ...] = ()  # For a script that passes none.
    death: Death | None = None  # What ended the start before, if all ranks have started anew.

    @property
    def seat(self) -> Seat:
        return Seat(self.rank, self.size, f"127.0.0.1:{self.port}", None, self.job)

    def file(self, kind: str) -> Path:
        return status_file(self.status, self.rank, kind)

    def beat(self) -> None:
        try:
            self.file("beat").touch()
            os.kill(self.supervisor, 0)
        except (ProcessLookupError, FileNotFoundError):  # The supervisor is gone: leave no orphan.
            os._exit(1)

    def keep_beating(self) -> None:
        def loop() -> None:
            while True:
                self.beat()
                time.sleep(_HEARTBEAT_SECONDS)

        threading.Thread(target=loop, name="perturbax-heartbeat", daemon=True).start()


def find_drill() -> Drill | None:
    return msgspec.json.decode(os.environ[JOB], type=Drill) if JOB in os.environ else None


def status_file(folder: str | Path, rank: int, kind: str) -> Path:
    return Path(folder) / f"{rank}.{kind}"


def stage(status: Path, kill: Kill | None) -> None:
    """Name the next staged death. Each Manager reads it when it is made."""
    (status / "next").write_bytes(msgspec.json.encode(kill))
    (status / "next").replace(status / "kill")


def stage_deaths() -> Callable[[Progress], None] | None:
    """What follows a Manager's saves under `perturbax run --kill`, and ends the chosen ranks."""
    drill = find_drill()
    if drill is None:
        return None
    # With a spare, the job may be back before the supervisor has dealt with the last staged death.
    while any(Path(drill.status).glob("*.killed")):
        time.sleep(_HEARTBEAT_SECONDS / 10)
    kill = msgspec.json.decode(Path(drill.status, "kill").read_bytes(), type=Kill | None)
    if kill is None:
        return None
    is_over = False

    def after_save(progress: Progress) -> None:
        nonlocal is_over
        if is_over or progress.step < kill.step:
            return
        is_over = True
        if progress.snapshots:  # What the supervisor is to wipe.
            drill.file("snapshots").write_bytes(os.fsencode(progress.snapshots))
        if is_victim := jax.process_index() in kill.ranks:
            drill.file("victim").touch()  # With spares, the supervisor cannot know who has a rank.
        progress.settle()
        if is_victim:
            drill.file("killed").touch()
            os.killpg(0, signal.SIGKILL)  # The whole rank, with its keeper if it has one.

    return after_save
