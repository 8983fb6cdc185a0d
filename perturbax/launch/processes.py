"""Start the ranks of a job on this machine, and be sure to end them."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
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

from perturbax.cluster import HOST
from perturbax.errors import InputError
from perturbax.launch._worker import JOB, RESTART


class Rank(Protocol):
    """A process that leads its own process group, so that its children can be ended with it."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int | None: ...


Launcher = Callable[[Mapping[str, str]], Rank]  # Takes the rank's environment.


@dataclasses.dataclass(frozen=True, order=True)
class Kill:
    """A staged death: these ranks get SIGKILL after saving `step`, and lose their snapshots."""

    step: int
    ranks: tuple[int, ...]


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
    launch: Launcher, hosts: Sequence[str], restart: int, kill: Kill | None = None
) -> Iterator[tuple[list[Rank], Path]]:
    """A rank for each host, and the folder of their status files. Leaving kills all that live."""
    with tempfile.TemporaryDirectory(prefix="perturbax-run-") as status:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        job = {
            "size": len(hosts),
            "port": port,
            "status": status,
            "supervisor": os.getpid(),
            "kill_step": kill and kill.step,
            "kill_ranks": kill.ranks if kill else [],
        }
        ranks: list[Rank] = []
        try:
            for rank, host in enumerate(hosts):
                own = {JOB: json.dumps(job | {"rank": rank}), HOST: host, RESTART: str(restart)}
                ranks.append(launch({**os.environ, **own}))
            yield ranks, Path(status)
        finally:
            for each in ranks:
                send(each, signal.SIGKILL)  # It may not have made its group yet.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(each.pid, signal.SIGKILL)
            for each in ranks:
                each.wait()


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
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    jax.distributed.shutdown()
