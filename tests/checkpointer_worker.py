"""Scripts for the child processes of `test_checkpointer_levels`. They make their own assertions."""

import contextlib
import itertools
import shutil
import signal
import time

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp
from pair_worker import at, meet, own
from states import assert_same_bits

import perturbax as px
from perturbax.health import _process


class Position:
    """Stateful as Grain's iterators are: each process writes a file of its own."""

    def __init__(self, value=None):
        self.value, self.name = value, f"process_{jax.process_index()}"

    async def save(self, directory):
        async def write(text):
            (await directory.await_creation()).joinpath(self.name).write_text(text)

        return write(str(self.value))

    async def load(self, directory):
        async def read():
            self.value = int((directory / self.name).read_text())

        return read()


@contextlib.contextmanager
def crashing(checkpointer):
    """It ends as if its process were killed once all its writes are done."""
    with contextlib.suppress(ZeroDivisionError), checkpointer:
        yield checkpointer
        checkpointer.wait()
        checkpointer._run.engine.forget_captures()
        raise ZeroDivisionError


def terminated(folder):
    checkpointer = px.Checkpointer(folder, full_every=100)
    for step in range(100, 110):
        checkpointer.save_async(step, {"w": np.ones(3)})
        if step == 103:
            signal.raise_signal(signal.SIGTERM)


def silent(folder):
    _process._LEAST_PATIENCE = 0.2
    options = {"full_every": 100, "local_dir": folder / "local", "snapshot_every": 1}
    checkpointer = px.Checkpointer(folder / "run", **options)
    for step in 100, 101:
        checkpointer.save_async(step, {"w": np.ones(3)})
    signal.raise_signal(signal.SIGTERM)
    time.sleep(100)


def pair(folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    px.initialize()
    rank, options = jax.process_index(), {"full_every": 4, "keep": 3, "local_dir": folder / "local"}
    options["snapshot_every"] = 1

    def save(step, **more):
        items = {"state": at(step), "data": Position(10 * step + rank)}
        checkpointer.save_checkpointables_async(step, items, metrics={"n": step}, **more)

    def assert_holds(steps, step):
        found = [(each.step, each.metrics) for each in checkpointer.checkpoints]
        assert found == [(n, {"n": n}) for n in steps], found
        loaded = checkpointer.load_checkpointables(step, {"state": None, "data": Position()})
        assert_same_bits(own(loaded["state"]), own(at(step)))
        assert loaded["data"].value == 10 * step + rank

    with crashing(px.Checkpointer(folder / "run", **options)) as checkpointer:
        for step in range(4, 11):
            save(step)
    meet()
    if rank == 0:
        shutil.rmtree(folder / "local" / "host-0")
    meet()

    with px.Checkpointer(folder / "run", **options) as checkpointer:
        assert_holds([4, 8, 10], 10)
        save(6, force=True)
        checkpointer.delete(4)
        assert_holds([6, 8, 10], 6)
        save(11), save(12), save(13)
    with px.Checkpointer(folder / "run") as checkpointer:
        assert_holds([6, 8, 12, 13], 13)
    loaded = ocp.load_checkpointables(folder / "run" / "13", {"data": Position()})
    assert loaded["data"].value == 130 + rank

    # A trainer that asks JAX about preemption itself, as MaxText does, hears of it too. The notice
    # comes before the first checkpoint is due.
    never = ocp.training.save_decision_policies.FixedIntervalPolicy(10**6)
    with px.Checkpointer(folder / "preempted", save_decision_policy=never) as checkpointer:
        for step in itertools.count(1000):
            meet()
            is_saved = checkpointer.save(step, at(step))
            assert is_saved == multihost_utils.reached_preemption_sync_point(step)
            if is_saved:
                break
            if (step, rank) == (1001, 1):
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.05)
    assert px.history(folder / "preempted")[-1].step == step > 1001
