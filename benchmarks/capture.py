"""The pause, the host memory and the recovery of a Manager, beside Orbax on the same state.

    python benchmarks/capture.py [--megabytes 1024] [--ranks 1 4] [--only pause memory ...]

The state is parameters of six shapes with Adam's moments, in 63 leaves, split over one device a
rank. Times are the slowest rank's. Each contender's memory and first saves are measured in a new
job, and memory is the rise in the ranks' peak resident sizes, summed, in states.
"""

import argparse
import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import common
import jax
import numpy as np
import orbax.checkpoint as ocp
from common import NEVER
from jax.experimental import multihost_utils

import perturbax as px
from perturbax.experiments.results import size_on_disk

NUM_LEAVES, NUM_ROUNDS = 63, 3
DELTA = {"policy": px.checkpoint.delta(2), "patch_every": 1}
LEVELS = {
    "Full": {"full_every": 1},
    "Patch": DELTA,
    "Snapshot": {"local_dir": True},
    "Patch and snapshot": DELTA | {"local_dir": True},
    "Full, new chain and snapshot": DELTA | {"full_every": 1, "local_dir": True},
}


class Plain:
    """Orbax's default `CheckpointManager`, called like ours."""

    def __init__(self, folder):
        self.manager = ocp.CheckpointManager(
            folder, options=ocp.CheckpointManagerOptions(max_to_keep=2)
        )
        self.wait, self.close = self.manager.wait_until_finished, self.manager.close

    def save(self, step, state):
        self.manager.save(step, args=ocp.args.StandardSave(state))

    def restore(self, template):
        args = ocp.args.StandardRestore(template)
        return self.manager.restore(self.manager.latest_step(), args=args), None


def open_manager(name, durable, local):
    if name == "Orbax":
        return contextlib.closing(Plain(durable / name))
    options = {"full_every": NEVER} | LEVELS[name]
    options["local_dir"] = local / name if "local_dir" in options else None
    return common.Killed(durable / name, **options)


def show(*cells):
    if jax.process_index() == 0:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def plain_copy(state):
    return [np.array(shard.data) for x in jax.tree.leaves(state) for shard in x.addressable_shards]


def pauses(megabytes, durable, local):
    state = common.make_adam_state(common.join_on_cpu(), megabytes, NUM_LEAVES)
    bar = np.median([common.slowest(lambda: len(plain_copy(state))) for _ in range(5)])
    show(jax.process_count(), "A plain copy", f"{bar:.3f}", "", "")
    for name in "Orbax", *LEVELS:
        with open_manager(name, durable, local) as manager:
            paused, behind = [], []
            for step in range(NUM_ROUNDS + 2):
                state = common.advance(state, step)
                paused.append(common.slowest(functools.partial(manager.save, step, state)))
                behind.append(common.slowest(manager.wait))
        pause, rest = np.median(paused[2:]), np.median(behind[2:])
        bar = max(pause, bar) if name == "Orbax" else bar
        show(jax.process_count(), name, f"{pause:.3f}", f"{pause / bar:.2f}", f"{rest:.2f}")
        if jax.process_index() == 0:
            for folder in durable, local:
                shutil.rmtree(folder / name, ignore_errors=True)


def rise(memory, state):
    total = multihost_utils.process_allgather(np.float32(memory.rise())).sum()
    return total / sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


def saving(name, megabytes, durable, local):
    """Four saves that each wait for the one before; then a full one, and two right behind it."""
    state = common.make_adam_state(common.join_on_cpu(), megabytes, NUM_LEAVES)
    common.slowest()
    memory, paused = common.PeakMemory(), []
    with open_manager(name, durable, local) as manager:
        for step in range(4):
            state = common.advance(state, step)
            paused.append(common.slowest(functools.partial(manager.save, step, state)))
            manager.wait()
        spaced = rise(memory, state)
        size = size_on_disk(local / name) / 2 / sum(x.nbytes for x in jax.tree.leaves(state))
        manager.save(4, state, **{"force": True} if name != "Orbax" else {})
        for step in 5, 6:
            manager.save(step, state := common.advance(state, step))
    extra = sum(paused[:2]) - 2 * np.median(paused[2:])
    cells = (
        f"{extra:.2f}",
        f"{spaced:.2f}",
        f"{rise(memory, state):.2f}",
        f"{size:.3f}" if size else "",
    )
    show(jax.process_count(), name, *cells)


def restoring(name, is_lost, megabytes, durable, local):
    """In a new job, from what `saving` left."""
    mesh, rank = common.join_on_cpu(), jax.process_index()
    template = common.adam_template(mesh, megabytes, NUM_LEAVES)
    times, peaks, sources = [], [], []

    def restore():
        state, report = manager.restore(template)
        sources.append(report.source if report else "Orbax")
        return state

    with open_manager(name, durable, local) as manager:
        for turn in range(NUM_ROUNDS + 1):
            if is_lost and rank == turn % mesh.size:
                shutil.rmtree(local / name / f"host-{rank}")
            common.slowest()
            memory = common.PeakMemory()
            times.append(common.slowest(restore))
            manager.wait()
            peaks.append(rise(memory, template))
    (source,) = set(sources)
    show(mesh.size, source, f"{times[0]:.2f}", f"{np.median(times[1:]):.2f}", f"{peaks[0]:.2f}")


def many_leaves(megabytes, durable, local):
    mesh = common.join_on_cpu()
    for name in "Orbax", "Full":
        medians = []
        for count in 1000, 10_000:
            state = common.make_state(mesh, max(megabytes // 4, 160), count)
            with open_manager(name, durable / str(count), local) as manager:
                manager.save(0, state)
                manager.wait()
                restore = lambda: manager.restore(state)[0]  # noqa: B023, E731
                medians.append(
                    np.median([common.slowest(restore) for _ in range(1 if name == "Orbax" else 5)])
                )
        show(mesh.size, name, *(f"{x:.2f}" for x in medians), f"{medians[1] / medians[0]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--only", nargs="+", default=["pause", "memory", "leaves"])
    parser.add_argument("--local-dir", default="/dev/shm")
    args = parser.parse_args()

    @contextlib.contextmanager
    def folders():
        with common.scratch() as durable, tempfile.TemporaryDirectory(dir=args.local_dir) as local:
            yield args.megabytes, durable, Path(local)

    def heading(*names):
        print(f"\n| Ranks | {' | '.join(names)} |\n|{'---|' * (1 + len(names))}", flush=True)

    if "pause" in args.only:
        heading(
            "", "Pause, s", "Of the larger of Orbax's and the copy", "Then in the background, s"
        )
        for size in args.ranks:
            with folders() as common_arguments:
                common.run_ranks(size, pauses, *common_arguments)
    for size in args.ranks if "memory" in args.only else ():
        with folders() as common_arguments:
            names = "Orbax", "Full", "Patch", "Snapshot"
            heading("", "Extra pause in the first two, s", "Memory", "Back to back", "A generation")
            for name in names:
                common.run_ranks(size, saving, name, *common_arguments)
            heading("Source", "First restore, s", "Later ones, s", "Memory")
            for case in [(name, False) for name in names] + [("Snapshot", True)] * (size > 1):
                common.run_ranks(size, restoring, *case, *common_arguments)
    if "leaves" in args.only:
        heading("", "Restore of 1,000 leaves, s", "Of 10,000", "Ratio")
        for size in args.ranks:
            with folders() as common_arguments:
                common.run_ranks(size, many_leaves, *common_arguments)


if __name__ == "__main__":
    main()
