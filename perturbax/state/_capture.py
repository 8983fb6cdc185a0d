"""The one copy that a save makes: this rank's share, from wherever it is into host memory."""

import collections
import dataclasses
import functools
import gc
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from perturbax.formats import Schema, Shares, is_host_local, share_out
from perturbax.layout.boxes import (
    Box,
    Pieces,
    aligned,
    allocate,
    as_bytes,
    assemble,
    box_shape,
    clip,
    contains,
    within,
)
from perturbax.layout.leaves import HOST_MEMORY, Leaf, key_data
from perturbax.layout.shards import grid_of
from perturbax.threads import on_all_cores

_JOB_BYTES = 2**23  # What one core copies at a time.
_MOST_SLICED = 2**27  # Bytes of slices that an accelerator holds while they travel to the host.


class Source(NamedTuple):
    """A box to capture, and where it is."""

    box: Box
    shard: Box  # The one that has it. What the box has beyond that is padding.
    device: Any  # None for a leaf that each process has whole.


Order = Sequence[Sequence[Source]]  # For each leaf.


@dataclasses.dataclass(frozen=True, eq=False)
class StateLayout:
    """All that stays the same from one state of a run to the next, as one rank sees it."""

    treedef: Any
    leaves: tuple[Leaf, ...]
    held: Schema  # As the devices hold the state.
    rank: int

    @classmethod
    def of(cls, treedef: Any, leaves: tuple[Leaf, ...], rank: int, num_ranks: int) -> Self:
        return cls(treedef, leaves, Schema.of(leaves, rank, num_ranks, treedef), rank)

    @functools.cached_property
    def shares(self) -> Shares:
        return share_out(self.held)

    @property
    def schema(self) -> Schema:
        """As the state is saved."""
        return self.shares.schema

    @functools.cached_property
    def host_local(self) -> frozenset[int]:
        """The leaves that each process has whole, and that are no global arrays."""
        size, pairs = self.held.num_ranks, enumerate(self.leaves)
        local = functools.cache(lambda leaf: is_host_local(leaf, self.rank, size))
        return frozenset(i for i, leaf in pairs if local(dataclasses.replace(leaf, path="")))

    def boxes(self) -> list[list[Box]]:
        """For each leaf, where the shards lie that this rank's devices hold."""
        pairs = enumerate(self.held.leaves)
        return [list(map(leaf.box, self.held.held_by(i, self.rank))) for i, leaf in pairs]

    def own_share(self, pieces: Sequence[Pieces]) -> list[Pieces]:
        """What this rank saves, given the values of its `boxes`. It keeps no others alive."""
        share = []
        for i, (leaf, found) in enumerate(zip(self.schema.leaves, pieces, strict=True)):
            boxes = map(leaf.box, self.schema.held_by(i, self.rank) if found else ())
            share.append({x: assemble(x, found, leaf.numbers, leaf.data_shape) for x in boxes})
        return share

    def order(self, boxes: Iterable[tuple[int, Box]]) -> Order:
        """How to capture these boxes of these leaves.

        The devices that have a shard take turns, so that all links to the host are used.
        """
        wanted, loads = [set() for _ in self.leaves], collections.Counter()
        for i, box in boxes:
            leaf = self.held.leaves[i]
            shards = leaf.touching([box])
            wanted[i].update(map(leaf.box, shards) if len(shards) > 1 else [box])
        order: list[list[Source]] = [[] for _ in self.leaves]
        for i, (leaf, some) in enumerate(zip(self.held.leaves, wanted, strict=True)):
            grid = None if i in self.host_local else grid_of(self.leaves[i])
            own = self.held.held_by(i, self.rank)
            for box in sorted(some):
                if any(outer != box and contains(outer, box) for outer in some):
                    continue
                n = next((n for n in leaf.touching([box]) if n in own), own[0])
                devices = grid.devices[n, grid.ranks[n] == self.rank] if grid else [None]
                device = min(devices, key=loads.__getitem__)
                loads[device] += math.prod(box_shape(box)) * leaf.numbers.itemsize
                order[i].append(Source(box, leaf.box(n), device))
        return order


class Capturer:
    """Copies boxes so that the caller may donate or overwrite the state.

    An accelerator's come to the host through pinned memory. Those that are in host memory already
    are copied into an arena, which is used again once nothing refers to the last capture: fresh
    pages take several times as long to fill.
    """

    def __init__(self) -> None:
        self._arena = np.empty(0, np.uint8)
        self._lease: Any = lambda: None

    def copy(self, layout: StateLayout, order: Order, values: Sequence[Any]) -> list[Pieces]:
        pieces: list[Pieces] = [{} for _ in order]
        near, far = [], []
        for i, (leaf, x, sources) in enumerate(zip(layout.leaves, values, order, strict=True)):
            found = zip(sources, _select(leaf, x, sources), strict=True)
            (near if is_in_host_memory(leaf) else far).extend((i, *pair) for pair in found)
        arriving = list(_send_to_host(far))

        stored = layout.held.leaves
        sizes = [math.prod(box_shape(x.box)) * stored[i].numbers.itemsize for i, x, _ in near]
        arena, offset, copies = self._rent(sum(map(aligned, sizes))), 0, []
        for (i, source, shard), size in zip(near, sizes, strict=True):
            room, found = arena[offset : offset + size], np.asarray(shard)
            pieces[i][source.box] = out = room.view(found.dtype).reshape(box_shape(source.box))
            if source.box != source.shard:
                inside = _inside(source)
                if inside != source.box:
                    room.fill(0)
                out, found = out[within(inside, source.box)], found[within(inside, source.shard)]
            copies.append((out, found))
            offset += aligned(size)
        on_all_cores(_copy_jobs(copies))

        for (i, source, _), part in zip(far, arriving, strict=True):
            found = {_inside(source): np.asarray(part)}
            pieces[i][source.box] = assemble(
                source.box, found, stored[i].numbers, stored[i].data_shape
            )
        return pieces

    @property
    def unused(self) -> int:
        """The bytes that it holds, and that the next capture can have."""
        return len(self._arena) * (self._lease() is None)

    def release(self) -> None:
        self._arena = np.empty(0, np.uint8)

    def _rent(self, size: int) -> np.ndarray:
        """Every view of the result keeps it alive, so its death shows that the arena is free."""
        if self._lease() is not None:
            gc.collect(
                0
            )  # JAX lets go of a program's NumPy arguments only then, or at a next call.
        if self._lease() is not None or len(self._arena) < size:
            self.release()
            self._arena = allocate((size,), np.uint8)
        lease = np.frombuffer(self._arena.data, np.uint8)
        self._lease = weakref.ref(lease)
        return lease


def is_in_host_memory(leaf: Leaf) -> bool:
    """Whether NumPy may get the very memory of the leaf, and not a copy."""
    if leaf.sharding is None or leaf.offloaded or leaf.is_per_host:
        return True
    return _is_cpu(next(iter(leaf.sharding.addressable_devices)))


def to_host(x: Any) -> np.ndarray:
    """The values of an array that this process has whole. Unlike `np.asarray`, it leaves no copy
    on one that lies on an accelerator."""
    if isinstance(x, jax.Array) and not _is_cpu(next(iter(x.devices()))):
        x = _copy_to_host(x)
    return np.asarray(x)


def _is_cpu(device: Any) -> bool:
    return device.platform == "cpu"


def _copy_to_host(x: jax.Array) -> jax.Array:
    """A new array, on its way to the host: through pinned memory, where its device has any."""
    device = next(iter(x.devices()))
    is_pinned = any(memory.kind == HOST_MEMORY for memory in device.addressable_memories())
    place = SingleDeviceSharding(device, memory_kind=HOST_MEMORY if is_pinned else None)
    return jax.device_put(x, place, may_alias=False)


def _send_to_host(parts: Sequence[tuple[int, Source, jax.Array]]) -> Iterator[jax.Array]:
    """Start each on its way. A slice is cut on its device first, which has room for only a few."""
    travelling = collections.defaultdict(collections.deque)
    for _, source, shard in parts:
        if (inside := _inside(source)) == source.shard:
            yield _copy_to_host(shard)
            continue
        queue = travelling[source.device]
        while queue and sum(x.nbytes for x in queue) > _MOST_SLICED:
            queue.popleft().block_until_ready()
        queue.append(_copy_to_host(_slice(shard, within(inside, source.shard))))
        yield queue[-1]


def _slice(shard: jax.Array, index: tuple[slice, ...]) -> jax.Array:
    return jax.lax.slice(shard, [side.start for side in index], [side.stop for side in index])


def _inside(source: Source) -> Box:
    """Its box without the padding."""
    return clip(source.box, tuple(stop for _, stop in source.shard))


def _copy_jobs(copies: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[Callable[[], None]]:
    """Jobs of like sizes that copy the second of each pair into the first."""

    def copy(some: list[tuple[np.ndarray, np.ndarray]]) -> None:
        for out, values in some:
            np.copyto(out, values)

    batch, size = [], 0
    for out, values in copies:
        pairs = [(out, values)]
        if out.nbytes > _JOB_BYTES and out.flags.c_contiguous and values.flags.c_contiguous:
            starts = range(0, out.nbytes, _JOB_BYTES)
            pairs = [tuple(as_bytes(x)[n : n + _JOB_BYTES] for x in pairs[0]) for n in starts]
        for pair in pairs:
            batch.append(pair)
            if (size := size + pair[0].nbytes) >= _JOB_BYTES:
                yield functools.partial(copy, batch)
                batch, size = [], 0
    yield functools.partial(copy, batch)


def _select(leaf: Leaf, x: Any, sources: Sequence[Source]) -> list[Any]:
    """The shard of each source."""
    if not sources:
        return []
    if leaf.is_per_host:
        return [x.row()]
    data = key_data(x) if leaf.kind == "jax" else x
    if sources[0].device is None:
        return [data] * len(sources)
    assert isinstance(data, jax.Array)
    shards = {shard.device: shard.data for shard in data.addressable_shards}
    return [shards[source.device] for source in sources]
