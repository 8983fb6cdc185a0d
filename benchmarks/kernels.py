"""Each kernel's speed as a fraction of the device's measured copy bandwidth.

    python benchmarks/kernels.py [--megabytes 256] [--only TEXT]

It runs on one device. A kernel's traffic is the least that it must read and write, and a copy's is
twice its size. Times are medians of 7 calls, taking turns, and include dispatching every leaf.
The copy writes into memory that it is given, and so does every kernel "in place".
Work on the host is timed on all cores and on one thread.
"""

import argparse
import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import codes as code_cases
import common
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from perturbax import codes
from perturbax.checkpoint import apply, delta, priority
from perturbax.checkpoint.block_map import map_blocks
from perturbax.checkpoint.host import HostPolicy
from perturbax.checkpoint.policy import settings_of
from perturbax.checkpoint.replay import Piece, replay_jobs
from perturbax.health._finite import FiniteCheck
from perturbax.layout.boxes import allocate
from perturbax.layout.leaves import describe
from perturbax.saves import boxes_to_write
from perturbax.state._capture import Capturer, StateLayout
from perturbax.threads import on_all_cores

DELTA = 2.25 / 32  # The least that a patch of delta(2) can take, in states.


def updating(policy, state, other):
    """A case that makes one patch a call on the device, of two states in turn."""
    box = [policy.init(state), other, state]

    def call():
        carry, patch = policy.update(box[0], box[1], donate=True)
        box[:] = carry, box[2], box[1]
        return carry, patch

    return call


def on_one_thread(jobs):
    for job in jobs:
        job()


def on_the_host(policy, state, other, run=on_all_cores):
    """The same, as a Manager does it by default, up to the compressed bytes."""
    settings = settings_of(policy)
    host = HostPolicy(settings, map_blocks(settings, state), [[0]], run)
    captures = itertools.cycle([list(map(np.asarray, jax.tree.leaves(x))) for x in (state, other)])
    reader = lambda values: lambda i, _: values[i]  # noqa: E731
    host.start(reader(next(captures)))

    def call():
        patch = []

        def keep(site, piece, changes):
            patch.append((site, piece, site.rows.pack(piece, changes)))

        host.update(reader(next(captures)), keep)
        return iter(patch)  # `block_until_ready` would walk through a list.

    return call


def replaying(policy, state, other, run=on_all_cores):
    """A case that replays one patch from its compressed bytes, as a restore does."""
    leaves, pieces = jax.tree.leaves(state), []
    arrays = [allocate(x.shape, x.dtype) for x in leaves]
    for array, leaf in zip(arrays, leaves, strict=True):
        array[:] = leaf
    for site, piece, runs in on_the_host(policy, state, other)():
        data = [np.frombuffer(run, np.uint8) for run in runs]
        unpack = functools.partial(site.rows.unpack, piece, data)
        pieces.append(Piece(site.rows, site.cut(arrays[site.leaf])[piece], [unpack]))
    return lambda: run(replay_jobs(pieces))


def cases(megabytes):
    """Each case's name, traffic in states, and call."""
    mesh = Mesh(np.array(jax.devices()[:1]), ("devices",))
    state = common.make_state(mesh, megabytes, 64)
    other = common.advance(common.make_state(mesh, megabytes, 64), 0)
    leaves, values = describe(state), jax.tree.leaves(state)
    shards = jnp.concatenate(values).reshape(8, -1)
    yield "Copy", 2, code_cases.in_place(lambda _, x: x + 1, shards + 1, shards)
    with ThreadPoolExecutor() as compiler:
        search = FiniteCheck(leaves, compiler)
    yield "Search for NaN", 1, lambda: search.start_on_devices(values)()
    yield "delta(2): a patch", 3 + DELTA, updating(delta(2), state, other)
    _, patch = delta(2).update(delta(2).init(state), other)
    yield "delta(2): `apply`", 2 + DELTA, lambda: apply(state, patch)
    saved = jax.tree.map(jnp.copy, state)
    yield (
        "delta(2): `apply` under `jit`, in place",
        2 + DELTA,
        code_cases.in_place(apply, saved, patch),
    )
    yield "priority(1/8): a patch", 1 + 2 / 8, updating(priority(1 / 8), state, other)
    by_copy = priority(1 / 8, reference="copy")
    yield "priority(1/8), by copy: a patch", 2 + 3 / 8, updating(by_copy, state, other)
    for name, code in ("exact", codes.exact(8, 2)), ("gaussian", codes.gaussian(8, 2)):
        checksums, plan = code.encode(shards), code.plan([1, 5])
        encode = functools.partial(lambda code, _, x: code.encode(x), code)
        yield f"{name} 8+2: encode", 1.25, code_cases.in_place(encode, code.encode(shards), shards)
        decode = code_cases.in_place(code.decode, shards + 0, checksums, plan)
        yield f"{name} 8+2: decode 2", 1.25, decode
    layout, capturer = StateLayout.of(jax.tree.structure(state), leaves, 0, 1), Capturer()
    order = layout.order(boxes_to_write(layout.schema, 0))
    yield "A capture", 2, lambda: len(capturer.copy(layout, order, values))
    yield "delta(2) on the host: a patch", 3 + DELTA, on_the_host(delta(2), state, other)
    yield "delta(2) on the host: its replay", 2 + DELTA, replaying(delta(2), state, other)
    alone = delta(2), state, other, on_one_thread
    yield "delta(2) on the host: a patch, one thread", 3 + DELTA, on_the_host(*alone)
    yield "delta(2) on the host: its replay, one thread", 2 + DELTA, replaying(*alone)
    eighth = priority(1 / 8), state, other
    yield "priority(1/8) on the host: a patch", 1 + 2 / 8, on_the_host(*eighth)
    yield "priority(1/8) on the host: its replay", 2 / 8, replaying(*eighth)


def wall_and_processor(call):
    begin = time.process_time()
    return common.seconds(call), time.process_time() - begin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--only", default="", help="time only the cases that contain this text")
    args = parser.parse_args()
    common.start()
    chosen = (x for x in cases(args.megabytes) if x[0] == "Copy" or args.only in x[0])
    names, traffic, calls = zip(*chosen, strict=True)
    rounds = [[wall_and_processor(call) for call in calls] for _ in range(8)]
    walls, processors = np.median(rounds[1:], axis=0).T
    speeds = np.array(traffic) * args.megabytes * 2**20 / walls
    columns = {
        f"{args.megabytes} MB in 64 leaves": names,
        "ms": [f"{1e3 * x:.0f}" for x in walls],
        "In copies": [f"{x:.1f}" for x in walls / walls[0]],
        "Processor, ms": [f"{1e3 * x:.0f}" for x in processors],
        "Of the copy's speed": [f"{x:.0%}" for x in speeds / speeds[0]],
    }
    common.table(list(columns), zip(*columns.values(), strict=True))


if __name__ == "__main__":
    main()
