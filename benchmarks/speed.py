"""Pause, save and restore beside Orbax and plain files, on an accelerator if JAX finds one.

    python benchmarks/speed.py [--megabytes 1024] [--leaves 64] [--rounds 5] [--replicated]

All contenders take turns, and have the same number of samples after one round that compiles. Every
restored state is checked, so this also tests the main paths on the hardware at hand. To compare
one core with two, run it under `taskset -c 0`.
"""

import argparse
import collections
import contextlib
import functools
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import common
import jax
import numpy as np
import orbax.checkpoint as ocp
from common import NEVER, advance, make_state, nudge

import perturbax as px

POLICIES = {"priority(1/8)": px.checkpoint.priority(1 / 8), "delta(2)": px.checkpoint.delta(2)}
PLAIN, UNCOMPRESSED = "Plain synced files", "Orbax, uncompressed"


def timed(samples, call, wait=lambda: None):
    """Add the seconds of the pause, until it is all over, and of the processor."""
    begin = time.process_time()
    pause = common.seconds(call)
    samples.append((pause, pause + common.seconds(wait), time.process_time() - begin))


def report(title, times, yardsticks):
    medians = {name: np.median(samples[1:], axis=0) for name, samples in times.items()}

    def row(name):
        walls, (pause, wall, processor) = [x[1] for x in times[name][1:]], medians[name]
        ratios = (f"{wall / medians[x][1]:.2f}" for x in yardsticks)
        cells = f"{wall:.3f}", f"{min(walls):.3f} to {max(walls):.3f}", *ratios, f"{processor:.3f}"
        return [name, *cells, *[f"{pause:.3f}"] * (title == "Save")]

    header = [title, "Median, s", "Range, s", *(f"Of {x}" for x in yardsticks), "Processor, s"]
    common.table(header + ["Pause, s"] * (title == "Save"), map(row, times))


def write_plain_files(state, folder):
    """A file for each leaf, from four threads. On a CPU nothing is copied first."""

    def write(name):
        with (folder / name).open("wb") as file:
            shards = (x for x in state[name].addressable_shards if x.replica_id == 0)
            file.writelines(np.asarray(x.data).data for x in shards)
            file.flush()
            os.fsync(file.fileno())

    folder.mkdir()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, state))


def orbax_manager(folder, compressed):
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handler = ocp.PyTreeCheckpointHandler(use_compression=compressed)
    for kind in ocp.args.PyTreeSave, ocp.args.PyTreeRestore:
        handlers.add(None, kind, handler)
    return ocp.CheckpointManager(folder, handler_registry=handlers)


def make_room(path):
    """Each contender writes to memory and blocks that its last checkpoint has just left."""
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def saves(state, rounds, longest, folder, orbax, managers):
    """Returns a sample of the state at each step."""
    times, samples = collections.defaultdict(list), {}
    for step in range(longest + 1):
        state = advance(state, step)
        samples[step] = np.array(state["layer0"][:64])
        is_timed = 1 <= step <= rounds + 1
        if is_timed:
            make_room(folder / PLAIN)
            timed(times[PLAIN], functools.partial(write_plain_files, state, folder / PLAIN))
            for name, plain in orbax.items():
                make_room(folder / name / str(step - 1))
                save = functools.partial(plain.save, step, args=ocp.args.PyTreeSave(state))
                timed(times[name], save, plain.wait_until_finished)
        for name, manager in managers.items():
            if is_timed and name not in POLICIES:
                make_room(folder / name / str(step - 1))
            if is_timed or name in POLICIES:
                save = functools.partial(manager.save, step, state)
                timed(times[name] if is_timed else [], save, manager.wait)
    report("Save", times, ["Orbax", UNCOMPRESSED, PLAIN])
    return state, samples


def restores(state, samples, rounds, lengths, orbax, managers):
    times, last = collections.defaultdict(list), rounds + 1
    args = ocp.args.PyTreeRestore(state, ocp.checkpoint_utils.construct_restore_args(state))
    calls = {
        name: (last, functools.partial(x.restore, last, args=args)) for name, x in orbax.items()
    }
    for name, manager in managers.items():
        for step in lengths if name in POLICIES else [last]:
            label = f"Full and {step} of {name}" if name in POLICIES else name
            calls[label] = step, lambda x=manager, step=step: x.restore(state, step=step)[0]
    for _ in range(rounds + 1):
        for name, (step, call) in calls.items():
            found = []
            timed(times[name], lambda call=call, found=found: found.append(call()) or found)
            error = np.abs(np.array(found[0]["layer0"][:64]) - samples[step]).mean()
            moved = np.abs(samples[0] - samples[step]).mean()
            assert error <= ("delta" in name) * moved / 2 + ("priority" in name) * moved, name
    report("Restore", times, ["Orbax"])


def idle_saves(state, folder):
    """`save` with nothing due, on a state that the devices are still computing."""
    with px.Manager(folder / "idle", full_every=NEVER) as manager:
        manager.save(0, state)
        manager.wait()
        leaf = next(iter(state.values()))
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda i, x: nudge(x, i), x))
        slow(leaf).block_until_ready()
        busy = state | {"layer0": slow(leaf)}
        times = [common.seconds(functools.partial(manager.save, n, busy)) for n in range(1, 1001)]
        waited = "no" if not busy["layer0"].is_ready() else "cannot tell: the device finished first"
    row = [f"{1e6 * np.median(times):.1f}", waited]
    common.table(["`save` with nothing due, median µs", "Waited for the device"], [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--leaves", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patches", type=int, nargs="+", default=[6, 48], help="to restore")
    parser.add_argument("--replicated", action="store_true", help="on all devices")
    args = parser.parse_args()
    state = make_state(mesh := common.start(), args.megabytes, args.leaves)
    if args.replicated:
        state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))
    with common.scratch() as folder, contextlib.ExitStack() as stack:
        enter, chains = stack.enter_context, {"full_every": NEVER, "patch_every": 1}
        orbax = {x: enter(orbax_manager(folder / x, x == "Orbax")) for x in ("Orbax", UNCOMPRESSED)}
        managers = {"Full": enter(common.Killed(folder / "Full", full_every=1, keep=None))}
        for n, (name, policy) in enumerate(POLICIES.items()):
            managers[name] = enter(common.Killed(folder / str(n), policy=policy, **chains))
        longest = max(*args.patches, args.rounds + 1)
        state, samples = saves(state, args.rounds, longest, folder, orbax, managers)
        restores(state, samples, args.rounds, args.patches, orbax, managers)
        idle_saves(state, folder)


if __name__ == "__main__":
    main()
