"""What it costs to compare replicas, beside one plain pass over the same leaves.

    python benchmarks/replicas.py [--megabytes 256] [--leaves 32]

Every leaf is on every device, and `--megabytes` counts all copies. The plain pass is a jitted sum
of each leaf on each device. The comparison is what `manager.metrics["replicas/seconds"]` counts.
"""

import argparse
import time

import common
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

REPEATS = 7


def make_state(mesh, megabytes, num_leaves, dtype, columns=1024):
    """Leaves of four shapes."""
    unit = megabytes * 2**20 / mesh.size / num_leaves / 2.5 / columns / jnp.dtype(dtype).itemsize
    rng, everywhere = np.random.default_rng(0), NamedSharding(mesh, jax.P())
    shapes = [(max(round(unit * (1 + n % 4)), 1), columns) for n in range(num_leaves)]
    values = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    return [jax.jit(jnp.copy)(jax.device_put(x, everywhere)) for x in values]  # No shared memory.


def steady(state):
    """The least seconds of a plain pass, and of a comparison once its programs are compiled."""
    plain = jax.jit(lambda state: [jnp.sum(x) for x in state])
    passes, checks = [], []
    with common.scratch() as folder, common.Killed(folder, full_every=1) as manager:
        manager.save(0, state)
        while not manager._joined.saver._prepared.replicas.checksums.prefers_devices:
            time.sleep(0.1)
        for step in range(1, REPEATS + 1):
            manager.wait()
            passes.append(common.seconds(lambda: plain(state)))
            before = manager.metrics["replicas/seconds"]
            manager.save(step, state)
            checks.append(manager.metrics["replicas/seconds"] - before)
    return min(passes), min(checks)


def first_pause(state, mode):
    options = {"full_every": 1, "on_replica_mismatch": mode}
    with common.scratch() as folder, common.Killed(folder, **options) as manager:
        return common.seconds(lambda: manager.save(0, state))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--leaves", type=int, default=32)
    args, mesh = parser.parse_args(), common.start()
    if mesh.size == 1:
        print("Skipped: one device has no replicas.")
        return

    def row(dtype):
        def state(columns):  # Other shapes, so that nothing is compiled already.
            return make_state(mesh, args.megabytes, args.leaves, dtype, columns)

        plain, check = steady(state(1024))
        firsts = first_pause(state(1152), "ignore"), first_pause(state(1280), "warn")
        times = (f"{1000 * x:.1f} ms" for x in (plain, check))
        return dtype, *times, f"{check / plain:.1f}", *(f"{x:.2f} s" for x in firsts)

    header = "Type", "Plain pass", "Comparison", "Ratio", "First save, `ignore`", "First save"
    common.table(header, map(row, ["float32", "bfloat16"]))


if __name__ == "__main__":
    main()
