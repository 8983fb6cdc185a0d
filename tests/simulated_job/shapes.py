"""Full checkpoints of large states, without their values, and a bucket that throttles.

A few ranks run the real code that lays out, writes, reads and passes on a checkpoint. Their
requests then stand for those of all ranks in a simulation of the bucket's limits.
"""

import contextlib
import functools
import heapq
import math
import random
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from perturbax.formats import DEFAULT_ITEM, FORMAT, Capture, Name, Stamp
from perturbax.layout.boxes import box_shape
from perturbax.layout.leaves import describe
from perturbax.recovery._sharing import Sharing
from perturbax.saves import ChainReader, Entry, FullWriter, Outline, Route, _full, _read_full
from perturbax.state import StateLayout
from perturbax.storage import _bucket, _client
from simulated_job.state import Device

NAME = Name("000001-00000000", 1, "full", 0)
LATENCY, WRITES_A_SECOND, READS_A_SECOND = 0.02, 1000, 5000
FIXED = 110  # Requests of rank 0 for claims, records and Orbax's view, as if all were writes.


class Shape(NamedTuple):
    """A transformer with Adam's moments. Its norms are never split."""

    width: int
    layers: int
    shards: int
    replicas: int


SHAPES = {
    "16 GB, replicated on 256 ranks": Shape(2048, 18, 1, 256),
    "81 GB, 8 shards of 64 replicas": Shape(4096, 24, 8, 64),
    "941 GB, sharded over 1,024 ranks": Shape(8192, 72, 1024, 1),
}


def make_state(shape):
    d, size = shape.width, shape.shards * shape.replicas
    devices = np.reshape([Device(n, n) for n in range(size)], (shape.replicas, shape.shards))
    mesh = jax.sharding.Mesh(devices, ("data", "model"))

    def leaf(*sides, dtype=np.float32):
        spec = jax.P(None, "model") if len(sides) == 2 else jax.P()
        return jax.ShapeDtypeStruct(sides, dtype, sharding=jax.NamedSharding(mesh, spec))

    layer = [leaf(d, d)] * 4 + [leaf(d, 4 * d)] * 2 + [leaf(4 * d, d), leaf(d), leaf(d)]
    params = {"embedding": leaf(50257, d), "layers": [layer] * shape.layers}
    return {"params": params, "mu": params, "nu": params, "step": leaf(dtype=np.int32)}, devices


class Blank(Capture):
    def read(self, i, box):
        return np.empty(box_shape(box), self.schema.leaves[i].numbers)


class Bucket:
    """Keeps indices, and of packs only the sizes. A rank's part is written when it is read."""

    root, can_move = "gs://simulated/run", False

    def __init__(self, write_part):
        self.files, self.writes, self.reads, self._write_part = {}, {}, [], write_part

    def write(self, key, *parts, replace=True):
        self.writes[key] = sum(map(len, parts))
        self.files[key] = b"" if "/ocdbt." in key and "/d/" in key else b"".join(parts)

    def read(self, key, start=0, stop=None, *, limit=None):
        if key not in self.files:
            self._write_part(int(re.search(r"process_(\d+)", key)[1]))
        self.reads.append(len(self.files[key]))
        return self.files[key]

    def read_into(self, key, start, buffers):
        self.reads.append(size := sum(map(len, buffers)))
        return size


class Found(NamedTuple):
    """Of the whole job, if every rank did as much as the sampled rank that does most."""

    size: int
    num_ranks: int
    most_written: float  # By one rank, as a multiple of its share.
    objects: int
    writes: int
    reads: int
    bytes_read: int
    save_seconds: float
    restore_seconds: float
    failures: int


def measure(shape):
    state, devices = make_state(shape)
    size, treedef = devices.size, jax.tree.structure(state)
    layout = StateLayout.of(treedef, describe(state), 0, size)
    schema, outline = layout.schema, Outline(treedef, layout.leaves)
    write_part = functools.cache(lambda rank: writer.write_part(rank))
    store = Bucket(write_part)
    writer = FullWriter(store, NAME, "0/", Blank(schema, (), Stamp(0, 0.0, False), ""), outline)
    sample = sorted({0, 1, size // 3, size // 2 + 1, size - 1})
    with contextlib.ExitStack() as stack:
        for module in _full, _read_full:
            stack.enter_context(mock.patch.object(module, "digest", lambda *_: "0" * 16))
        stack.enter_context(mock.patch("jax.devices", return_value=list(devices.flat)))
        stack.enter_context(mock.patch.object(FullWriter, "_check_shared"))
        written = max((write_part(rank) for rank in sample), key=lambda part: part.size)
        before = len(store.writes)
        writer.write_common(None, [written] * size)
        common, reads = len(store.writes) - before, []
        for rank in sample:
            store.reads.clear()
            reader = ChainReader(store, Route((Entry(NAME, FORMAT, None, ("0/",), DEFAULT_ITEM),)))
            sources = {i: i for i in range(len(schema.leaves))}
            sharing = Sharing(rank, layout.held, schema, reader.units(), sources)
            wanted = StateLayout(treedef, layout.leaves, layout.held, rank).boxes()
            for i in sharing.leaves:
                wanted[i] = sharing.to_read(i)
            reader.read(wanted)
            reads.append(list(store.reads))

    # Each list is one pack's requests: those in a tuple go side by side.
    packs = [_upload(pack_size) for _, pack_size in written.packs]
    saving, lost = throttle([*packs, [1]] * size, WRITES_A_SECOND)
    checking, more = throttle([[1] * -(-size // 64)] * 64, READS_A_SECOND)
    count, width = max(map(len, reads)), _read_full._REQUESTS_AT_A_TIME
    lanes = [[1] * len(range(n, count, width)) for n in range(min(width, count))]
    restoring, most = throttle(lanes * size, READS_A_SECOND)
    return Found(
        schema.nbytes,
        size,
        written.size / schema.share,
        objects=(len(packs) + 1) * size + common,
        writes=(sum(map(sum, packs)) + 1) * size + FIXED,
        reads=count * size,
        bytes_read=sum(map(sum, reads)) * size // len(reads),
        save_seconds=saving + checking + FIXED * LATENCY,
        restore_seconds=restoring,
        failures=lost + more + most,
    )


def _upload(size):
    parts = math.ceil(size / _bucket.PART_BYTES)
    return [1] if parts == 1 else [1, parts, 1]


def throttle(lanes, rate, seed=0):
    """The seconds until all is answered, and the requests for which the client gave up.

    A lane lists how many requests go at once, stage by stage. The bucket takes `rate` a second, of
    which a tenth may come at once, and refuses the others. They are repeated as the client does.
    """
    rng, first = random.Random(seed), _client._seconds("initial_delay")
    longest, stages = _client._seconds("max_delay"), [iter(lane) for lane in lanes]
    events, waiting, failures, now, free_at = [], [0] * len(lanes), 0, 0.0, 0.0

    def next_stage(lane, time):
        waiting[lane] = next(stages[lane], 0)
        for _ in range(waiting[lane]):
            heapq.heappush(events, (time, lane, 0, first))

    for lane in range(len(lanes)):
        next_stage(lane, 0.0)
    while events:
        now, lane, retries, delay = heapq.heappop(events)
        if free_at - now < 0.1:
            free_at, waiting[lane] = max(free_at, now) + 1 / rate, waiting[lane] - 1
            if not waiting[lane]:
                next_stage(lane, now + LATENCY)
        elif retries == _client.RETRIES["max_retries"]:
            failures += 1
        else:
            later = min(rng.uniform(first, delay * _client._GROWTH), longest)
            heapq.heappush(events, (now + LATENCY + delay, lane, retries + 1, later))
    return now + LATENCY, failures
