"""What one rank pays in a job of up to 4,096 hosts of 8 devices, with 1,000 leaves.

    python benchmarks/simulated.py [--hosts 64 512 4096] [--patches 2] [--joined 16 64 128]

Rank 0 and one ordinary rank run their real code against stand-ins for all others, and a bucket
that counts requests: see tests/simulated_job. Shards are 1 KiB at every size, so a rank holds about
7 MB and bookkeeping weighs far more than in real training. Bytes are keys and data, in and out,
without protocol overhead. Memory is tracemalloc's, which does not see XLA's or TensorStore's.

In rank 0's seconds, each request to the store or the coordinator takes 20 ms, bytes travel in no
time, and the stand-ins' own work is included. The stand-ins hand in no keys for a full checkpoint:
joining real ones, which is Orbax's own share, is measured apart, in a new process for each row.
"""

import argparse
import multiprocessing
import sys
import time
from pathlib import Path
from unittest import mock

import common
import msgspec
import tensorstore as ts

from perturbax.formats import DEFAULT_ITEM, Name
from perturbax.saves import Outline, _chunks, _ocdbt, _view, filenames

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_job import Simulation
from simulated_job.state import State

LATENCY = 0.02
NAME = Name("000001-00000000", 1, "full", 0)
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
    "first full": "First full checkpoint, without the join",
    "full": "Later full checkpoint, without the join",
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


def rank_keys(schema, names, rank):
    """What `rank` hands to rank 0: its true keys, here for values of one byte."""
    database, shapes = _ocdbt.RankDatabase(), _chunks.chunk_shapes(schema)
    database.pack(
        (f"{names[i]}/{key}", b"0")
        for i, shards in enumerate(_chunks.written_by(schema, rank))
        for shard in shards
        for key in _chunks.chunk_keys(schema.leaves[i], shard, shapes[i])
    )
    return database.keys()


def resident(field):
    (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if field in x)
    return 1024 * int(line.split()[1])


def join(path, num_ranks):
    """The number of keys, the bytes read and written, the seconds, and the memory."""
    ranks = dict(msgspec.msgpack.decode(path.read_bytes())[:num_ranks])
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start, cpu = resident("VmRSS"), time.perf_counter(), time.process_time()
    files = _ocdbt.join(ranks, {}, "d/")
    cost = time.perf_counter() - start, time.process_time() - cpu, resident("VmHWM") - before
    memory = _ocdbt._Memory()
    for key, data in files.items():
        memory.write(key, data)
    root = ts.ocdbt.dump(memory.files, context=memory.context).result()["versions"][-1]["root"]
    sizes = sum(map(len, ranks.values())), sum(map(len, files.values()))
    return root["statistics"]["num_keys"], *sizes, *cost


def show_joins(counts, num_hosts):
    """Joins the first ranks of the largest job."""
    layout = State(num_hosts).layout(0)
    schema, names = layout.schema, Outline(layout.treedef, layout.leaves).names

    def folder(rank):
        return filenames.rank_part(NAME, DEFAULT_ITEM, rank).removeprefix(f"{DEFAULT_ITEM}/")

    def row(label, keys, read, written, seconds, cpu, memory):
        sizes = megabytes(read, 1), megabytes(written, 1)
        return label, f"{keys:,.0f}", *sizes, f"{seconds:.1f}", f"{cpu:.1f}", megabytes(memory, 0)

    def rows(path):
        for count in counts:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = pool.apply(join, (path, count))
            yield row(f"{count:,}", *found)
        if count < num_hosts:
            scaled = (x * num_hosts / count for x in found)
            yield row(f"{num_hosts:,}, extrapolated in proportion", *scaled)

    with common.scratch() as scratch:
        keys = [(folder(rank), rank_keys(schema, names, rank)) for rank in range(max(counts))]
        (path := scratch / "keys").write_bytes(msgspec.msgpack.encode(keys))
        header = ["Orbax's own share: ranks joined", "Keys", "Read, MB", "Written, MB"]
        common.table([*header, "Seconds", "CPU seconds", "Resident memory, MB"], rows(path))


def show_metadata(sizes):
    """Orbax lists a mesh's devices for every leaf, unless they are in `jax.devices()`'s order."""

    def rows():
        for size in sizes:
            state = State(size)
            layout, cells = state.layout(0), []
            for devices in state.devices, state.devices[::-1]:
                _view._sharding_text.cache_clear()
                outline = Outline(layout.treedef, layout.leaves)
                with mock.patch("jax.devices", return_value=devices):
                    start = time.perf_counter()
                    files = outline.files(layout.schema, _chunks.chunk_shapes(layout.schema), {})
                    seconds = time.perf_counter() - start
                cells += [megabytes(sum(map(len, files.values()))), f"{seconds:.1f}"]
            yield f"{size:,}", *cells

    header = ["Orbax's own share: metadata for hosts", "Mesh in order, MB", "Seconds"]
    common.table([*header, "Mesh in another order, MB", "Seconds"], rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--patches", type=int, default=2, help="in a chain")
    parser.add_argument("--joined", type=int, nargs="+", default=[16, 64, 128], help="ranks")
    parser.add_argument("--only", choices=["ranks", "orbax"])
    args = parser.parse_args()
    common.start()
    if args.only != "orbax":
        show_simulations(args.hosts, args.patches)
    if args.only != "ranks":
        show_metadata(args.hosts)
        show_joins(sorted(args.joined), max(args.hosts))


if __name__ == "__main__":
    main()
