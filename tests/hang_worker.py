"""Scripts that hang, or only seem to, for `test_hangs`."""

import ctypes
import datetime
import faulthandler
import os
import signal
import time

import jax
import numpy as np
from disks import PACK, before_writes
from jax.experimental import multihost_utils

import perturbax as px
from perturbax.runtime import _manager, _watchdog

TIMEOUT = 2.0


def main(script, folder):
    jax.config.update("jax_platforms", "cpu")
    px.initialize()
    globals()[script](folder, jax.process_index())


def at(step):
    return {"w": np.full(8, step)}


def load_batch():
    time.sleep(1000)


def wait_for(text, folder):
    while text not in (folder / "log").read_text():
        time.sleep(0.05)


def start(folder, last):
    """A Manager that is past its first steps."""
    manager = px.Manager(folder / "run", full_every=1000, hang_timeout=TIMEOUT)
    manager.restore(at(0))
    manager.save(1, at(1))
    manager.wait()
    for step in range(2, last + 1):
        manager.save(step, at(step))
    return manager


def a_collective(folder, rank):
    """Rank 2 gets no batch. Rank 0 waits for it in a collective, and rank 1 in the Manager."""
    _watchdog._FOR_SURVEY, _watchdog._LONGEST_TICK = 60.0, 2.0  # For a loaded machine.
    multihost_utils.sync_global_devices("a training step")
    with start(folder, 4) as manager:
        if rank == 2:
            load_batch()
        manager.save(5, at(5))
        if rank == 1:
            manager.save(6, at(6), force=True)
        multihost_utils.sync_global_devices("a training step")


def a_frozen_coordinator(folder, rank):
    _watchdog._LEAST_FOR_WRITES = _watchdog._FOR_SURVEY = 1.0
    manager = start(folder, 2)
    if rank == 0:
        before_writes(
            PACK, lambda: (wait_for("saved", folder), os.kill(os.getpid(), signal.SIGSTOP))
        )
    manager.save(3, at(3), force=True)
    if rank == 1:
        print("saved", flush=True)
        load_batch()
    manager.wait()


def a_slow_write(folder, _):
    _watchdog._LEAST_FOR_WRITES = 60.0
    with start(folder, 3) as manager:
        before_writes(PACK, lambda: wait_for("hangs", folder))
        manager.save(4, at(4), force=True)
        print("printed but not flushed")
        wait_for("hangs", folder)
        manager.save(5, at(5), force=True)


def the_gil(folder, _):
    _watchdog._BACKSTOP = 1.0
    with start(folder, 3):
        ctypes.PyDLL(None).sleep(1000)


def the_first_step(folder, _):
    with px.Checkpointer(folder / "run", hang_timeout=0.1, timeout=1):
        load_batch()


def no_hang(folder, _):
    """Each slow thing takes longer than the timeout. They overlap, in Managers of their own."""
    _watchdog._BACKSTOP = 1.0
    options = {"full_every": 1000, "hang_timeout": datetime.timedelta(seconds=TIMEOUT)}
    compiling = px.Manager(folder / "compiling", **options)
    compiling.restore(at(0))
    compiling.save(0, at(0))
    (closed := start(folder / "closed", 3)).close()
    start(folder / "dropped", 3)
    asking = start(folder / "asking", 3)
    if (worker := os.fork()) == 0:
        time.sleep(TIMEOUT + 2.5)
        faulthandler.cancel_dump_traceback_later()  # As Python does at its exit.
        os._exit(0)
    while not (found := os.waitpid(worker, os.WNOHANG))[0]:
        asking.should_save(4)
        time.sleep(0.05)
    before_writes(PACK, lambda: time.sleep(1.25 * TIMEOUT))
    asking.save(4, at(4), force=True)
    for manager in asking, compiling, closed:
        manager.close()
    assert found[1] == 0


def running_ahead(folder, _):
    """The loop queues steps at once, and a save that is due waits for them all."""
    with start(folder, 6) as manager:
        _manager.wait_for_values = lambda _: time.sleep(1.5 * TIMEOUT)
        manager.save(7, at(7), force=True)
        print("caught up")
        manager.save(8, at(8), force=True)
