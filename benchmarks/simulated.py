"""What one rank pays in a job of up to 4,096 hosts of 8 devices, with 1,000 leaves.

    python benchmarks/simulated.py [--hosts 64 4096] [--patches 2] [--only ranks|orbax|shapes]

Rank 0 and one ordinary rank run their real code against stand-ins for all others, and a bucket
that counts requests: see tests/simulated_job. Shards are 1 KiB at every size, so a rank holds about
7 MB and bookkeeping weighs far more than in real training. Bytes are keys and data, in and out,
without protocol overhead. Memory is tracemalloc's, which does not see XLA's or TensorStore's.

In rank 0's seconds, each request to the store or the coordinator takes 20 ms, bytes travel in no
time, and the stand-ins' own work is included. The tree of all ranks' keys, which a full checkpoint
has for Orbax, is measured apart. So are three large states: see tests/simulated_job/shapes.py.
"""

import argparse
import sys
import time
from pathlib import Path

import common

from perturbax.formats import DEFAULT_ITEM, Capture, Name, Stamp
from perturbax.saves import FullWriter, Outline, Written

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_job import Simulation, shapes
from simulated_job.state import State

LATENCY = 0.02
NAME = Name("000001-00000000", 1, "full", 0)
PACKS = [(DEFAULT_ITEM, 2**22)] * 2
WAYS = "store", "link", "coordinator"
ORDINARY = {
    "patch": "Patch, delta(2)",
    "snapshot": "Snapshot",
    "clean-up": "Clean-up",
    "survivor": "Recovery, survivor",
    "replacement": "Recovery, replacement",
    "full": "Full checkpoint",
    "restore": "Restore with patches",
}
FIRST = {
    "patch": "Patch",
    "snapshot": "Snapshot",
    "clean-up": "Clean-up",
    "first full": "First full checkpoint, without the tree",
    "full": "Later full checkpoint, without the tree",
    "choice": "Choosing a recovery",
    "recovery": "The rest of that recovery",
}


def megabytes(size, digits=2):
    return f"{size / 1e6:,.{digits}f}"


def simulate(num_hosts, num_patches):
    with Simulation(num_hosts, num_patches=num_patches, with_restore=True) as simulation:
        found = simulation.lead(), simulation.follow(), simulation.largest()
    with Simulation(num_hosts, num_patches=num_patches) as simulation:
        return *found, simulation.lead(LATENCY)


def show_simulations(sizes, num_patches):
    runs = {size: simulate(size, num_patches) for size in sizes}
    common.table(
        [
            "An ordinary rank",
            "Hosts",
            *(f"{way.title()}, kB" for way in WAYS),
            "Requests: " + " + ".join(WAYS),
            "Peak memory, MB",
            "Of that new, MB",
        ],
        (
            [
                label,
                f"{size:,}",
                *(f"{cost.bytes[way] / 1e3:,.1f}" for way in WAYS),
                " + ".join(f"{cost.requests[way]:,}" for way in WAYS),
                megabytes(cost.peak, 1),
                megabytes(cost.rise),
            ]
            for phase, label in ORDINARY.items()
            for size, (_, ordinary, _, _) in runs.items()
            for cost in [ordinary[phase]]
        ),
    )
    common.table(
        [
            "Rank 0",
            "Hosts",
            "Store, MB",
            "Coordinator, MB",
            "Requests",
            "In sequence",
            "Seconds",
            "CPU seconds",
        ],
        (
            [
                label,
                f"{size:,}",
                megabytes(cost.bytes["store"]),
                megabytes(cost.bytes["coordinator"]),
                f"{cost.requests['store'] + cost.requests['coordinator']:,}",
                cost.in_sequence,
                f"{timed[phase].seconds:.1f}",
                f"{timed[phase].cpu_seconds:.1f}",
            ]
            for phase, label in FIRST.items()
            for size, (first, _, _, timed) in runs.items()
            for cost in [first[phase]]
        ),
    )
    largest = [run[2] for run in runs.values()]
    common.table(
        ["The largest, kB", *(f"{size:,} hosts" for size in sizes)],
        ([kind, *(f"{x[kind] / 1e3:,.1f}" for x in largest)] for kind in sorted(largest[0])),
    )


def show_databases(sizes):
    """The tree of all shards' keys, which rank 0 builds for Orbax."""

    def row(size):
        layout = State(size).layout(0)
        schema, outline = layout.schema, Outline(layout.treedef, layout.leaves)
        capture = Capture(schema, (), Stamp(0, 0.0, False), "")
        writer, parts = (
            FullWriter(None, NAME, "", capture, outline),
            [Written(0, "", [], PACKS)] * size,
        )
        memory, start = common.PeakMemory(), time.perf_counter()
        files = writer._make_database(DEFAULT_ITEM, parts)
        seconds, keys = time.perf_counter() - start, sum(x.num_shards for x in schema.leaves)
        written = megabytes(sum(map(len, files.values())), 1)
        return f"{size:,}", f"{keys:,}", written, f"{seconds:.1f}", megabytes(memory.rise(), 0)

    common.table(["Orbax's tree: hosts", "Keys", "MB", "Seconds", "Memory, MB"], map(row, sizes))


def show_shapes():
    def row(name):
        x = shapes.measure(shapes.SHAPES[name])
        counts = (f"{n:,}" for n in (x.objects, x.writes, x.reads))
        seconds = f"{x.save_seconds:.1f}", f"{x.restore_seconds:.1f}"
        return (
            name,
            f"{x.most_written:.2f}",
            *counts,
            f"{x.bytes_read / x.size:.2f}",
            *seconds,
            x.failures,
        )

    header = [
        "State",
        "Most written, of a share",
        "Objects",
        "Writes",
        "Reads",
        "Read, of the state",
    ]
    common.table([*header, "Save, s", "Restore, s", "Failed"], map(row, shapes.SHAPES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[64, 4096])
    parser.add_argument("--patches", type=int, default=2, help="in a chain")
    parser.add_argument("--only", choices=["ranks", "orbax", "shapes"])
    args = parser.parse_args()
    common.start()
    if args.only in (None, "shapes"):
        show_shapes()
    if args.only in (None, "ranks"):
        show_simulations(args.hosts, args.patches)
    if args.only in (None, "orbax"):
        show_databases(args.hosts)


if __name__ == "__main__":
    main()
