"""Ranks that restart in place and do as they are told, with the test as their scheduler."""

import atexit
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import psutil

import perturbax as px
from perturbax.launch import _keeper, _messages, _wire
from perturbax.launch.processes import forked


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Job:
    def __init__(self, folder, size, before="", after="", **options):
        """`before` and `after` are code to run around `px.initialize(**options)`."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.size, self.started = folder, size, []
        self._launch = forked(folder / "log", main, folder, before, after, options)
        self.ranks, self.options = {}, options

    def start(self, *ranks, **env):
        for rank in ranks or range(self.size):
            seat = {
                "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{self.port}",
                "PERTURBAX_RANK": str(rank),
                "PERTURBAX_RANKS": str(self.size),
                "XDG_CACHE_HOME": str(self.folder / "cache"),
            }
            self.ranks[rank] = self._launch(seat | env)
            self.started.append(self.ranks[rank])
        return self

    def lives(self, restart):
        """What each rank's child noted once it had joined."""
        paths = [self.folder / f"life-{restart}-{rank}" for rank in range(self.size)]
        until(lambda: all(path.exists() for path in paths))
        return [json.loads(path.read_text()) for path in paths]

    def seats(self, restart, size):
        """In a job with `sizes`, what the children noted, by rank. Each must note its `rank`."""
        until(lambda: len(list(self.folder.glob(f"life-{restart}-*"))) >= size)
        lives = [json.loads(path.read_text()) for path in self.folder.glob(f"life-{restart}-*")]
        return sorted(lives, key=lambda life: life["rank"])

    def tell(self, restart, code):
        """Have the children of that restart run `code`, and then end."""
        (self.folder / "order").write_text(code)
        (self.folder / "order").rename(self.folder / f"order-{restart}")

    def statuses(self):
        until(lambda: all(x.poll() is not None for x in self.ranks.values()))
        return [x.poll() for x in self.ranks.values()]

    @property
    def output(self):
        return (self.folder / "log").read_text()

    def end(self):
        for each in self.started:
            if each.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(each.pid, signal.SIGKILL)
                    os.killpg(each.pid, signal.SIGKILL)
            each.wait()


def main(folder, before, after, options):
    rank, loaded_by = int(os.environ.get("PERTURBAX_RANK", 0)), os.getpid()
    jax.config.update("jax_platforms", "cpu")
    modules = atexit, jax, os, random, signal, subprocess, sys, time
    names = {x.__name__: x for x in modules} | {"np": np, "px": px, "wire": _wire}
    names["messages"] = _messages
    names |= {"rank": rank, "folder": folder, "note": (note := {})}
    _keeper._PAUSE_SECONDS, names["keeper"] = 0, _keeper
    exec(before, names)
    px.initialize(**options)
    names["restart"] = restart = int(os.environ["PERTURBAX_RESTART"])
    exec(after, names)
    note |= {"child": os.getpid(), "keeper": loaded_by, "number": rank}
    (folder / f"draft-{rank}").write_text(json.dumps(note))
    (folder / f"draft-{rank}").rename(folder / f"life-{restart}-{rank}")
    until((folder / f"order-{restart}").exists, 600)
    exec((folder / f"order-{restart}").read_text(), names)
