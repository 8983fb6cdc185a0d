"""Snapshots and recovery by checksums in a job of four processes, beside Orbax on the same state.

    python benchmarks/hosts.py [--megabytes 256] [--local-dir /dev/shm]

Before each recovery one rank's snapshots are deleted. The time includes protecting the state
again. Times are those of the slowest rank, and the first round, which compiles, is left out.
"""

import argparse
import collections
import functools
import shutil
import tempfile
from pathlib import Path

import common
import jax
import numpy as np
import orbax.checkpoint as ocp

import perturbax as px
from perturbax.experiments.results import size_on_disk

NUM_HOSTS, NUM_LEAVES, NUM_ROUNDS = 4, 64, 5


def rank_main(megabytes, durable, local):
    state = common.make_state(common.join_on_cpu(), megabytes, NUM_LEAVES)
    rank, times = jax.process_index(), collections.defaultdict(list)

    def timed(name, call, *args, **kwargs):
        times[name].append(common.slowest(functools.partial(call, *args, **kwargs)))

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
        size = size_on_disk(local) / 2 / sum(x.nbytes for x in state.values())
        for turn in range(NUM_ROUNDS + 1):
            timed("Orbax: restore", plain.restore, step, args=ocp.args.StandardRestore(state))
            timed("Recovery, nothing lost", manager.restore, state)
            if rank == turn % NUM_HOSTS:
                shutil.rmtree(local / f"host-{rank}")
            timed("Recovery by checksums", manager.restore, state)
        assert manager.metrics["restore/local"] == manager.metrics["restore/checksums"] == turn + 1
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
    args = parser.parse_args()
    with common.scratch() as durable, tempfile.TemporaryDirectory(dir=args.local_dir) as local:
        common.run_ranks(NUM_HOSTS, rank_main, args.megabytes, durable, Path(local))


if __name__ == "__main__":
    main()
