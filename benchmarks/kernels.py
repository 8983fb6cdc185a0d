"""Each kernel's speed as a fraction of the device's measured copy bandwidth.

    python benchmarks/kernels.py [--megabytes 256]

It runs on one device. A kernel's traffic is the least that it must read and write, and a copy's is
twice its size. Times are medians of 7 calls, taking turns, and include dispatching every leaf.
The copy writes into memory that it is given, and so does every kernel "in place".
"""

import argparse
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import codes as code_cases
import common
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from perturbax.runtime._capture import Capturer, StateLayout
from perturbax.runtime._finite import NanSearch

from perturbax import codes
from perturbax.checkpoint import apply, delta, priority
from perturbax.checkpoint.block_map import map_blocks
from perturbax.checkpoint.host import HostPolicy
from perturbax.checkpoint.policy import settings_of
from perturbax.layout.leaves import describe

DELTA = 2.25 / 32  # The least that a patch of delta(2) can take, in states.


def updating(policy, state, other):
    """A case that makes one patch a call on the device, of two states in turn."""
    box = [policy.init(state), other, state]

    def call():
        carry, patch = policy.update(box[0], box[1], donate=True)
        box[:] = carry, box[2], box[1]
        return carry, patch

    return call


def on_the_host(policy, state, other):
    """The same, as a Manager does it by default, up to the compressed bytes."""
    settings = settings_of(policy)
    host = HostPolicy(settings, map_blocks(settings, state), [[0]])
    captures = itertools.cycle([list(map(np.asarray, jax.tree.leaves(x))) for x in (state, other)])
    reader = lambda values: lambda i, _: values[i]  # noqa: E731
    host.start(reader(next(captures)))
    return lambda: [
        len(list(site.rows.pack(changes))) for site, changes in host.update(reader(next(captures)))
    ]


def cases(megabytes):
    """Each case's name, traffic in states, and call."""
    mesh = Mesh(np.array(jax.devices()[:1]), ("devices",))
    state = common.make_state(mesh, megabytes, 64)
    other = common.advance(common.make_state(mesh, megabytes, 64), 0)
    leaves, values = describe(state), jax.tree.leaves(state)
    shards = jnp.concatenate(values).reshape(8, -1)
    yield "Copy", 2, code_cases.in_place(lambda _, x: x + 1, shards + 1, shards)
    with ThreadPoolExecutor() as compiler:
        search = NanSearch(leaves, compiler)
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
    order = layout.order(layout.held())
    yield "A capture", 2, lambda: len(capturer.copy(layout, order, values))
    yield "delta(2) on the host: a patch", 3 + DELTA, on_the_host(delta(2), state, other)
    yield (
        "priority(1/8) on the host: a patch",
        1 + 2 / 8,
        on_the_host(priority(1 / 8), state, other),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    megabytes = parser.parse_args().megabytes
    common.start()
    names, traffic, calls = zip(*cases(megabytes), strict=True)
    times = np.median([[common.seconds(call) for call in calls] for _ in range(8)][1:], axis=0)
    speeds = np.array(traffic) * megabytes * 2**20 / times
    rows = (
        [name, f"{1e3 * time:.0f}", f"{speed / 1e9:.1f}", f"{speed / speeds[0]:.0%}"]
        for name, time, speed in zip(names, times, speeds, strict=True)
    )
    common.table([f"{megabytes} MB in 64 leaves", "ms", "GB/s", "Of the copy's"], rows)


if __name__ == "__main__":
    main()
