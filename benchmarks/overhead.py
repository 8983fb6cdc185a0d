"""What automatic saves cost a job that keeps its core busy, timed beside one with no checkpoints.

    python benchmarks/overhead.py [--megabytes 128] [--minutes 10] [--local-dir /dev/shm]

Two processes run the same steps at the same time, each on one core, so background work counts in
full. They swap cores every few seconds, in case one core is slower. One has a Manager with
`delta(2)`, a `local_dir` and the default `mtbf`. Its time runs until `close` has returned.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import common
import jax
import jax.numpy as jnp

import perturbax as px

SWAP = 5  # Seconds.


@jax.jit
def work(x):
    return jax.lax.fori_loop(0, 1000, lambda _, x: jnp.tanh(x @ x), x)


def train(folder, local, megabytes, minutes, start, core):
    os.sched_setaffinity(0, [core])
    mesh = common.join_on_cpu()
    state, x = common.make_adam_state(mesh, megabytes, 63), jnp.full((256, 256), 0.01)
    work(x).block_until_ready()
    manager = local and px.Manager(folder / "run", policy=px.checkpoint.delta(2), local_dir=local)
    start.wait()
    begin, step = time.perf_counter(), 0
    with manager or contextlib.nullcontext():
        state = manager.restore(state)[0] if manager else state
        while time.perf_counter() < begin + 60 * minutes:
            work(x).block_until_ready()
            state, step = common.advance(state, step), step + 1
            if manager:
                manager.save(step, state)
    found = {"steps": step, "seconds": time.perf_counter() - begin}
    (folder / f"{bool(manager)}.json").write_text(
        json.dumps(found | (manager.metrics if manager else {}))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=128)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--local-dir", default="/dev/shm")
    args = parser.parse_args()
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))[:2]
    with common.scratch() as folder, tempfile.TemporaryDirectory(dir=args.local_dir) as local:
        shared = args.megabytes, args.minutes, (start := context.Barrier(3))
        jobs = [
            context.Process(target=train, args=(folder, own, *shared, core))
            for own, core in zip((None, local), cores, strict=True)
        ]
        for job in jobs:
            job.start()
        start.wait(600)
        while any(job.is_alive() for job in jobs):
            time.sleep(SWAP)
            cores.reverse()
            for job, core in zip(jobs, cores, strict=True):
                for thread in Path(f"/proc/{job.pid}/task").glob("*"):
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(int(thread.name), [core])
        plain, ours = (json.loads((folder / f"{x}.json").read_text()) for x in (False, True))
    step, slowed = (x["seconds"] / x["steps"] for x in (plain, ours))
    counts = ", ".join(str(ours[f"{level}/count"]) for level in ("full", "patch", "snapshot"))
    header = ["Step, s", "With saves", "Overhead", "In `save`", "Fulls, patches, snapshots"]
    shares = slowed / step - 1, ours["save/seconds"] / ours["seconds"]
    common.table(header, [[f"{step:.4f}", f"{slowed:.4f}", *(f"{x:.2%}" for x in shares), counts]])


if __name__ == "__main__":
    main()
