"""Scripts that hang, or only seem to, for `test_hangs`."""

import ctypes
import datetime
import faulthandler
import gc
import os
import signal
import threading
import time

import jax
import numpy as np
from disks import PACK, before_writes
from jax.experimental import multihost_utils

import perturbax as px
from perturbax.health import _watchdog
from perturbax.manager import _engine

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


def start(folder, last, timeout=TIMEOUT):
    """A Manager that is past its first steps."""
    manager = px.Manager(folder / "run", full_every=1000, hang_timeout=timeout)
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
    with start(folder, 4, 3 * TIMEOUT) as manager:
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
    _watchdog._LATENESS = 1.0
    with start(folder, 3):
        ctypes.PyDLL(None).sleep(1000)


def the_first_step(folder, _):
    with px.Checkpointer(folder / "run", hang_timeout=0.1, timeout=1):
        load_batch()


def no_hang(folder, _):
    """Each slow thing takes longer than the timeout. They overlap, in Managers of their own."""
    _watchdog._LATENESS = 1.0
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


def leaving_a_fork(folder, _):
    fork_and_leave(px.Manager(folder / "run", full_every=1), px.Manager.save)


def leaving_a_fork_of_a_checkpointer(folder, _):
    fork_and_leave(px.Checkpointer(folder / "run"), px.Checkpointer.save_async)


def fork_and_leave(saver, save):
    """The child leaves the `with` block while the parent has a write in flight."""
    go = threading.Event()
    try:
        with saver:
            before_writes(PACK, go.wait)
            save(saver, 1, at(1))
            if (child := os.fork()) == 0:
                raise SystemExit
            assert os.waitpid(child, 0)[1] == 0
            go.set()
    except SystemExit:
        os._exit(0)


def collected_by_the_watchdog(folder, _):
    """The garbage collector may run on any thread, whatever lock that holds."""
    gc.disable()
    _watchdog._LATENESS = 1.0
    manager = start(folder, 3)
    manager.circle, stop = manager, manager._engine.watchdog._stop
    wait = stop._cond.wait
    del manager
    stop._cond.wait = lambda seconds: (gc.collect(), wait(seconds))[1]
    while not stop.is_set():
        time.sleep(0.05)


def running_ahead(folder, _):
    """The loop queues steps at once, and a save that is due waits for them all."""
    with start(folder, 6) as manager:
        _engine.wait_for_values = lambda _: time.sleep(1.5 * TIMEOUT)
        manager.save(7, at(7), force=True)
        print("caught up")
        manager.save(8, at(8), force=True)
