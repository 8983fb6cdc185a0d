"""Loading parameters alone, beside Orbax's partial restore; and the memory that an export takes.

    python benchmarks/load.py [--megabytes 192] [--leaves 96] [--repeats 9]

Bytes are what the process asks the operating system for, so they need Linux. Files are in the
page cache. Each kind of export runs twice in a new process, and compiles only the first time.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import jax
import numpy as np
import orbax.checkpoint as ocp

import perturbax as px
from perturbax.recovery import export


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])


def partial_restore(folder, template):
    restore_args = ocp.checkpoint_utils.construct_restore_args(template)
    args = ocp.args.PyTreeRestore(template, restore_args=restore_args, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(folder, args=args)


def compare(loads, expected, repeats):
    """Rows of each way's bytes and seconds. They take turns, after a round that warms them up."""
    own, found = sum(x.nbytes for x in jax.tree.leaves(expected)), {name: [] for name in loads}
    for load in loads.values():
        jax.tree.map(np.testing.assert_array_equal, load(), expected)
    for _ in range(repeats):
        for name, load in loads.items():
            before = bytes_read()
            found[name].append((common.seconds(load), (bytes_read() - before) / own))
    for name, runs in found.items():
        times, shares = zip(*runs, strict=True)
        spread = f"{np.median(times):.3f} ({min(times):.3f} to {max(times):.3f})"
        yield name, f"{np.median(shares):.3f}", spread


def measure_export(run, out, kind, step):
    """The seconds and the rise in memory of an export, and of a second that compiles nothing."""
    jax.devices()

    def measure(name):
        memory = common.PeakMemory()
        return common.seconds(lambda: export(run, out / name, kind, step=step).where), memory.rise()

    return measure("first"), measure("second")


def exports(folder, size):
    for source, step in ("full checkpoint", 1), ("4 patches of delta(2)", 5):
        for kind in "orbax", "safetensors":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                arguments = folder / "run", folder / f"{kind}-{step}-out", kind, step
                runs = pool.submit(measure_export, *arguments).result()
            cells = (f"{x / 2**20:.0f} MiB ({x / size:.2f}) in {time:.1f} s" for time, x in runs)
            yield source, kind, *cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=192, help="of the state")
    parser.add_argument("--leaves", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=9)
    args, mesh = parser.parse_args(), common.start()
    state = common.make_adam_state(mesh, args.megabytes, args.leaves)
    template = {"params": common.adam_template(mesh, args.megabytes, args.leaves)["params"]}
    expected = {"params": jax.tree.map(np.array, state["params"])}
    size = sum(x.nbytes for x in jax.tree.leaves(state))
    with common.scratch() as folder:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "orbax", state)
        options = {"full_every": common.NEVER, "policy": px.checkpoint.delta(2), "patch_every": 1}
        with px.Manager(folder / "run", **options) as manager:
            for step in range(1, 7):  # The last is saved in full as the job ends.
                manager.save(step, state)
                state = common.advance(state, step)
                manager.wait()
        loads = {
            "px.load, of a run": lambda: px.load(folder / "run", template, step=1)[0],
            "Orbax, of that run's checkpoint": lambda: partial_restore(
                folder / "run/1/default", template
            ),
            "px.load, of Orbax's checkpoint": lambda: px.load(folder / "orbax", template)[0],
            "Orbax, of its own checkpoint": lambda: partial_restore(folder / "orbax", template),
        }
        print(f"The parameters are a third of {size / 2**20:.0f} MiB in {args.leaves} leaves.\n")
        header = ["Parameters alone", "Bytes read over their own", "Seconds: median (range)"]
        common.table(header, compare(loads, expected, args.repeats))
        header = ["Export from", "As", "Rise in memory (over the state)", "Again, compiled"]
        common.table(header, exports(folder, size))


if __name__ == "__main__":
    main()
