"""Start the ranks of a job on this machine, and be sure to end them."""

import contextlib
import dataclasses
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import msgspec

from perturbax.cluster import HOST
from perturbax.errors import InputError
from perturbax.health import Death
from perturbax.launch._drill import JOB, Drill, Kill, stage
from perturbax.launch._keeper import RESTART


class Rank(Protocol):
    """A process that leads its own process group, so that its children can be ended with it."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int | None: ...


Launcher = Callable[[Mapping[str, str]], Rank]  # Takes the rank's environment.


class Ranks(list[Rank]):
    """The processes of a running job, by rank."""

    def __init__(self, start: Callable[[int, int], Rank]) -> None:
        self._start = start

    def add(self, restart: int) -> None:
        self.append(self._start(len(self), restart))

    def replace(self, rank: int, restart: int) -> None:
        """Start a new process for a rank that `end` has ended, as a scheduler would."""
        self[rank] = self._start(rank, restart)

    def end(self, ranks: Sequence[int]) -> None:
        """Kill these with all their children."""
        for each in (self[rank] for rank in ranks):
            send(each, signal.SIGKILL)  # It may not have made its group yet.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(each.pid, signal.SIGKILL)
        for rank in ranks:
            self[rank].wait()


def command(words: Sequence[str]) -> Launcher:
    """Each rank runs a program."""
    if shutil.which(words[0]) is None:
        raise InputError(f"{words[0]!r} is not a program. Try `-- python train.py`.")
    return lambda env: subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL, process_group=0)


def forked(log: Path, main: Callable[..., None], *arguments: Any) -> Launcher:
    """Each rank calls a module's function, and appends its output to `log`.

    Ranks are forked from a server that has imported JAX but not started it, which saves each of
    them seconds. JAX has by then read its environment variables: use `jax.config` in `main`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["perturbax", "optax", main.__module__])

    def launch(env: Mapping[str, str]) -> Rank:
        process = context.Process(target=_enter, args=(dict(env), log, main, arguments))
        process.start()
        return _Forked(process.pid or 0, process)

    return launch


@contextlib.contextmanager
def running(
    launch: Launcher,
    hosts: Sequence[str],
    restart: int,
    kill: Kill | None = None,
    *,
    in_place: int = 0,
    sizes: tuple[int, ...] = (),
    death: Death | None = None,
) -> Iterator[tuple[Ranks, Path]]:
    """A rank for each host, and the folder of their status files. Leaving kills all that live.

    Args:
        in_place: The `restarts` of a script that passes none to `px.initialize`.
        sizes: The `sizes` of a script that passes none.
        death: What ended the job before.
    """
    with tempfile.TemporaryDirectory(prefix="perturbax-run-", ignore_cleanup_errors=True) as status:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        job = secrets.token_hex(16)

        def start(rank: int, restart: int) -> Rank:
            drill = Drill(rank, len(hosts), port, job, status, os.getpid(), in_place, sizes, death)
            own = {JOB: msgspec.json.encode(drill).decode(), RESTART: str(restart)}
            return launch({**os.environ, **own, HOST: hosts[rank]})

        stage(Path(status), kill)
        ranks = Ranks(start)
        try:
            for _ in hosts:
                ranks.add(restart)
            yield ranks, Path(status)
        finally:
            ranks.end(range(len(ranks)))


def send(rank: Rank, number: signal.Signals) -> None:
    if rank.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank.pid, number)


@dataclasses.dataclass
class _Forked:
    pid: int
    process: Any

    def poll(self) -> int | None:
        return self.process.exitcode

    def wait(self) -> int | None:
        self.process.join()
        return self.poll()


def _enter(env: dict[str, str], log: Path, main: Callable[..., None], arguments: Any) -> None:
    """Do what a new interpreter would do around `main`."""
    os.setpgid(0, 0)
    os.environ.update(env)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        main(*arguments)
    except (Exception, KeyboardInterrupt) as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    jax.distributed.shutdown()
