"""Save and restore times beside Orbax's default asynchronous save.

    python benchmarks/speed.py [--megabytes 256] [--leaves 64] [--rounds 7]

Saves are timed from the call until durable, taking turns, after one round that compiles.
"""

import argparse
import collections
import contextlib
import functools
import time

import common
import jax
import numpy as np
import orbax.checkpoint as ocp
from common import NEVER, advance, make_state, nudge

import perturbax as px

POLICIES = {"priority(1/8)": px.checkpoint.priority(1 / 8), "delta(2)": px.checkpoint.delta(2)}


def timed(times, name, *calls):
    begin = time.process_time()
    times[name].append((common.seconds(*calls), time.process_time() - begin))


def report(title, times):
    rows, orbax = [], np.median(times["Orbax"][1:], axis=0)
    for name, samples in times.items():
        walls = [wall for wall, _ in samples[1:]]
        wall, processor = np.median(samples[1:], axis=0)
        row = [
            name,
            f"{wall:.3f}",
            f"{min(walls):.3f} to {max(walls):.3f}",
            f"{wall / orbax[0]:.2f}",
        ]
        rows.append([*row, f"{processor:.3f}"])
    common.table([title, "Median, s", "Range, s", "Of Orbax's", "Processor, s"], rows)


def saves_and_restores(state, folder, rounds):
    times = collections.defaultdict(list)
    options = {name: {"policy": policy, "patch_every": 1} for name, policy in POLICIES.items()}
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(ocp.CheckpointManager(folder / "orbax"))
        full = stack.enter_context(px.Manager(folder / "full", full_every=1, keep=NEVER))
        chains = {
            name: stack.enter_context(px.Manager(folder / str(n), full_every=NEVER, **more))
            for n, (name, more) in enumerate(options.items())
        }
        for step in range(49):
            state = advance(state, step)
            log = times if 1 <= step <= rounds + 1 else collections.defaultdict(list)
            if log is times:
                save = lambda: plain.save(step, args=ocp.args.StandardSave(state))  # noqa: B023, E731
                timed(log, "Orbax", save, plain.wait_until_finished)
            for name, manager in (({"Full": full} if log is times else {}) | chains).items():
                timed(log, name, lambda: manager.save(step, state), manager.wait)  # noqa: B023
        report("Save", times)

        times = collections.defaultdict(list)
        for _ in range(rounds + 1):
            args = ocp.args.StandardRestore(state)
            timed(times, "Orbax", lambda: plain.restore(plain.latest_step(), args=args))  # noqa: B023
            timed(times, "Full", lambda: full.restore(state)[0])
            for name, manager in chains.items():
                for count in 6, 48:  # The most that automatic intervals and `full_every` give.
                    restore = functools.partial(manager.restore, state, step=count)
                    timed(times, f"Full and {count} of {name}", restore)
        report("Restore", times)
    return state


def idle_saves(state, folder):
    """`save` with nothing due, on a state that the devices are still computing."""
    with px.Manager(folder / "idle", full_every=NEVER) as manager:
        manager.save(0, state)
        manager.wait()
        leaf = next(iter(state.values()))
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 500, lambda i, x: nudge(x, i), x))
        slow(leaf).block_until_ready()
        busy = state | {"layer0": slow(leaf)}
        times = [common.seconds(functools.partial(manager.save, n, busy)) for n in range(1, 1001)]
        waited = "no" if not busy["layer0"].is_ready() else "cannot tell: the device finished first"
    row = [f"{1e6 * np.median(times):.1f}", waited]
    common.table(["`save` with nothing due, median µs", "Waited for the device"], [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--leaves", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    state = make_state(common.start(), args.megabytes, args.leaves)
    with common.scratch() as folder:
        state = saves_and_restores(state, folder, args.rounds)
        idle_saves(state, folder)


if __name__ == "__main__":
    main()
