"""A job whose state is mostly replicated. It checks what each rank saves and reads."""

import collections
import logging
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather, sync_global_devices

import perturbax as px
from perturbax.state import Capturer
from perturbax.storage import Folder

# A prime number of rows, a prime vector, a stack that the ranks do not divide, and small ones.
SHAPES = {"table": (10007, 96), "vector": (400009,), "stack": (5, 128, 256), "bias": (300,)}
POLICIES = {
    "delta": px.checkpoint.delta(2),
    "priority": px.checkpoint.priority(1 / 2),
    "lossless": px.checkpoint.lossless(),
}


def values(step):
    def make(n, shape):
        start, speed = np.random.default_rng(n).standard_normal((2, *shape), np.float32)
        return start + np.float32(step / 100) * speed

    state = {name: make(n, shape) for n, (name, shape) in enumerate(SHAPES.items())}
    state["half"] = make(7, (1201, 256)).astype(jnp.bfloat16)
    state["columns"], state["host"] = make(8, (1009, 512)), make(9, (2003, 64))
    return state | {"step": np.int32(step)}


def place(state, columns=(None, "model")):
    """Each host has all of it: "columns" is split over its two devices, and "host" is NumPy's."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 2)), ("data", "model"))

    def put(name, x):
        sharding = jax.NamedSharding(mesh, jax.P(*columns * (name == "columns")))
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    return {name: x if name == "host" else put(name, x) for name, x in state.items()}


def check(state, step, tolerance=0.0):
    for name, expected in values(step).items():
        x = state[name]
        parts = [(..., x)] if name == "host" else [(s.index, s.data) for s in x.addressable_shards]
        for index, part in parts:
            error = np.abs(np.float32(part) - np.float32(np.asarray(expected)[index]))
            assert error.mean() <= tolerance, (name, error.mean())


def count(counts):
    """Patches that note the bytes which are captured and read."""
    copy, read, read_into = Capturer.copy, Folder.read, Folder.read_into

    def copying(*arguments):
        pieces = copy(*arguments)
        size = sum(x.nbytes for some in pieces for x in some.values())
        counts["captured"] = max(counts["captured"], size)
        return pieces

    def reading(call):
        def run(*arguments, **options):
            found = call(*arguments, **options)
            counts["read"] += found if isinstance(found, int) else len(found or b"")
            return found

        return run

    Capturer.copy, Folder.read, Folder.read_into = copying, reading(read), reading(read_into)


def main(folder, task):
    jax.config.update("jax_num_cpu_devices", 2)
    logging.getLogger("perturbax").setLevel(logging.ERROR)
    px.initialize()
    count(counts := collections.Counter())
    size = sum(x.nbytes for x in values(0).values())

    def everyone(x):
        return process_allgather(np.float32(x))

    def restore(manager, template, stored, **options):
        counts["read"] = 0
        state, report = manager.restore(template, **options)
        assert everyone(counts["read"]).sum() <= 1.2 * stored, everyone(counts["read"])
        return state, report

    if task == "resize":
        with px.Manager(folder / "lossless", policy=POLICIES["lossless"]) as manager:
            check(restore(manager, place(values(0)), size, step=1)[0], 1)
            check(restore(manager, place(values(0), (None, "data")), size, step=1)[0], 1)
            check(manager.restore(place(values(0)), step=3)[0], 3)
        counts["read"] = 0
        check(px.load(folder / "orbax", place(values(0)))[0], 1)
        assert everyone(counts["read"]).sum() < size / 10  # TensorStore reads the values.
        with mock.patch("perturbax.cluster.Link._greet", side_effect=px.PeerError("No way.")):
            check(px.load(folder / "lossless", place(values(0)), step=1)[0], 1)
        return

    for name, policy in POLICIES.items():
        options = {"policy": policy, "full_every": 99, "patch_every": 1}
        local = {"local_dir": folder / "local", "snapshot_every": 1} if name == "delta" else {}
        with px.Manager(folder / name, **options, **local) as manager:
            for step in 1, 2, 3:
                manager.save(step, place(values(step)))
                manager.wait()
            stored = 0
            for level in "full", "patch", *["snapshot"] * bool(local):
                written = everyone(manager.metrics[f"{level}/bytes"])
                assert written.max() <= 1.25 * written.mean(), (name, level, written)
                stored += written.sum() * (level != "snapshot")
            assert counts["captured"] <= 1.25 * size / jax.process_count(), counts
            if local:
                if jax.process_index() == 1:
                    shutil.rmtree(folder / "local" / "host-1")
                sync_global_devices("lost")
                state, report = manager.restore(place(values(0)))
                assert report.source == "checksums"
                check(state, 3)
                manager.wait()
                sync_global_devices("taken")
                shutil.rmtree(folder / "local" / f"host-{jax.process_index()}")
            # Without the patches, values would be off by 0.016 on average.
            tolerance = {"delta": 0.005, "priority": 0.01, "lossless": 0}[name]
            state, report = restore(manager, place(values(0)), stored)
            assert (report.step, report.source) == (3, "patches")
            check(state, 3, tolerance)
            manager.save(4, place(values(4)))  # The chain goes on.
            state, report = manager.restore(place(values(0)))
            assert report.step == 4 and manager.metrics["full/count"] == 1
            check(state, 4, tolerance)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
