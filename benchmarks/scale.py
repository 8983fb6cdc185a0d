"""Time, peak memory and compilations as the state grows, beside Orbax.

    python benchmarks/scale.py [--case MEGABYTES LEAVES ...]

The state is parameters of six shapes and Adam's two moments. Each row runs in a new process. Saves
are timed from the call until written, and the later ones are the faster of two. Memory is the
process's peak resident size while saving, less that before the first save, in states.
"""

import argparse
import contextlib
import functools
import io

import common
import jax
import numpy as np
import orbax.checkpoint as ocp

import perturbax as px

CASES = (256, 63), (2560, 63), (256, 2001)


def prepare(megabytes, num_leaves):
    with contextlib.redirect_stdout(io.StringIO()):
        mesh = common.start()
    return common.make_adam_state(mesh, megabytes, num_leaves)


class Watch:
    """The peak memory and the compilations of this process, from now on."""

    def __init__(self, state):
        self.size, self.compiled = sum(x.nbytes for x in jax.tree.leaves(state)), 0
        self.peak = common.PeakMemory()
        jax.monitoring.register_event_duration_secs_listener(self.note)

    def note(self, event, *_, **__):
        self.compiled += event.endswith("backend_compile_duration")

    def memory(self):
        return f"{self.peak.rise() / self.size:.2f}"


def show(name, state, times, *rest):
    leaves = jax.tree.leaves(state)
    size = f"{sum(x.nbytes for x in leaves) / 2**20:,.0f} MB, {len(leaves):,} leaves"
    cells = [size, name, *("" if t is None else f"{t:.1f}" for t in times), *rest]
    print(f"| {' | '.join(map(str, cells))} |")


def orbax(megabytes, num_leaves):
    watch = Watch(state := prepare(megabytes, num_leaves))
    with common.scratch() as folder, ocp.CheckpointManager(folder) as plain:

        def save(step):
            args = ocp.args.StandardSave(state)
            return common.seconds(lambda: plain.save(step, args=args), plain.wait_until_finished)

        first, before = save(0), watch.compiled
        later = min(save(1), save(2))
        memory, again = watch.memory(), watch.compiled - before
        back = common.seconds(lambda: plain.restore(2, args=ocp.args.StandardRestore(state)))
    show("Orbax", state, [first, later, None, None, None, back], memory, again)


def plain_file(megabytes, num_leaves):
    """The least that a snapshot could do: write the state's bytes from memory to a new file."""
    state = prepare(megabytes, num_leaves)
    data = np.concatenate([np.ravel(x) for x in jax.tree.leaves(state)])
    with common.scratch() as folder:
        writes = [functools.partial((folder / str(n)).write_bytes, data.data) for n in range(3)]
        times = list(map(common.seconds, writes))
    show("A plain file", state, [None] * 4 + [min(times[1:]), None], "", "")


def ours(megabytes, num_leaves, name):
    watch = Watch(state := prepare(megabytes, num_leaves))
    policy = {"delta(2)": px.checkpoint.delta(2), "priority(1/8)": px.checkpoint.priority(1 / 8)}
    options = {"full_every": 100, "policy": policy[name], "patch_every": 10}
    with common.scratch() as folder:
        with common.Killed(folder / "run", **options) as manager:

            def save(step, manager=manager):
                nonlocal state
                state = common.advance(state, step)
                return common.seconds(lambda: manager.save(step, state), manager.wait)

            first, first_patch, before = save(0), save(10), watch.compiled
            full, patch = min(save(100), save(200)), min(save(210), save(220))
            memory, again = watch.memory(), watch.compiled - before
            back = common.seconds(lambda: manager.restore(state)[0])
            assert manager.metrics["restore/patches"] == 1
        with common.Killed(folder / "other", full_every=100, local_dir=folder / "local") as manager:
            save(0, manager)
            before = watch.compiled
            snapshot = min(save(1, manager), save(2, manager))
            again += watch.compiled - before
    show(name, state, [first, full, first_patch, patch, snapshot, back], memory, again)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", type=int, nargs=2, action="append")
    times = ["First save", "Full", "First patch", "Patch", "Snapshot", "Restore"]
    header = ["State", "", *(f"{name}, s" for name in times), "Memory", "Recompiled"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for case in parser.parse_args().case or CASES:
        common.run_ranks(1, orbax, *case)
        common.run_ranks(1, plain_file, *case)
        for name in "delta(2)", "priority(1/8)":
            common.run_ranks(1, ours, *case, name)


if __name__ == "__main__":
    main()
