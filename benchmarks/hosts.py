"""Snapshots and recovery by checksums in a job of four processes, beside Orbax on the same state.

    python benchmarks/hosts.py [--megabytes 256] [--local-dir /dev/shm]

Before each recovery one rank's snapshots are deleted. The time includes protecting the state
again. Times are those of the slowest rank, and the first round, which compiles, is left out.
"""

import argparse
import collections
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

import perturbax as px

NUM_HOSTS, NUM_LEAVES, NUM_ROUNDS = 4, 64, 5


def rank_main(megabytes, durable, local):
    px.initialize()
    logging.disable(logging.WARNING)
    rank, times = jax.process_index(), collections.defaultdict(list)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("hosts",)), jax.P("hosts"))
    shard = megabytes * 2**8 // NUM_LEAVES // NUM_HOSTS, 1024
    rng = np.random.default_rng(rank)
    state = {
        f"layer{n}": jax.make_array_from_process_local_data(
            sharding, rng.standard_normal(shard, np.float32)
        )
        for n in range(NUM_LEAVES)
    }

    def timed(name, call, *args, **kwargs):
        multihost_utils.sync_global_devices(name)
        start = time.perf_counter()
        result = call(*args, **kwargs)
        jax.block_until_ready(result)
        times[name].append(multihost_utils.process_allgather(time.perf_counter() - start).max())
        return result

    with (
        ocp.CheckpointManager(durable / "orbax") as plain,
        px.Manager(durable / "ours", full_every=10**9, local_dir=local) as manager,
    ):
        manager.save(0, state)
        manager.wait()
        for step in range(1, NUM_ROUNDS + 2):
            timed(
                "Orbax: `save` holds up the loop",
                plain.save,
                step,
                args=ocp.args.StandardSave(state),
            )
            timed("Orbax: then, in the background", plain.wait_until_finished)
            timed("Snapshot: `save` holds up the loop", manager.save, step, state)
            timed("Snapshot: then, in the background", manager.wait)
        size = common.size_on_disk(local) / 2 / sum(x.nbytes for x in state.values())
        for turn in range(NUM_ROUNDS + 1):
            timed("Orbax: restore", plain.restore, step, args=ocp.args.StandardRestore(state))
            assert timed("Recovery, nothing lost", manager.restore, state)[1].source == "local"
            if rank == turn % NUM_HOSTS:
                shutil.rmtree(local / f"host-{rank}")
            assert timed("Recovery by checksums", manager.restore, state)[1].source == "checksums"
    if rank == 0:
        rows = [
            [name, f"{np.median(t[1:]):.2f}", f"{min(t[1:]):.2f} to {max(t[1:]):.2f}"]
            for name, t in times.items()
        ]
        common.table([f"{megabytes} MB, 4 hosts, tolerate=1", "Median, s", "Range, s"], rows)
        print(f"One generation is {size:.4f} of the state; the code alone needs {4 / 3:.4f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--local-dir", default="/dev/shm")
    parser.add_argument("--rank-of", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        rank_main(args.megabytes, *args.rank_of)
        return
    with common.scratch() as durable, tempfile.TemporaryDirectory(dir=args.local_dir) as local:
        run = [sys.executable, "-m", "perturbax", "run", "-n", str(NUM_HOSTS), "--mode", "abort"]
        script = [sys.executable, __file__, *sys.argv[1:], "--rank-of", str(durable), local]
        subprocess.run([*run, "--", *script], check=True)


if __name__ == "__main__":
    main()
