"""The one copy that a save makes: this rank's shards, from wherever they are into host memory."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from perturbax.formats import Schema, is_host_local
from perturbax.layout.boxes import Box, Pieces, aligned, allocate
from perturbax.layout.leaves import Leaf, key_data
from perturbax.layout.shards import grid_of

Shards = Iterable[tuple[int, int]]  # Each is a leaf's index and the number of one of its shards.
# For each leaf: the boxes to copy, each with a device that has it; None is the whole leaf.
Order = Sequence[Sequence[tuple[Box, Any]]]


@dataclasses.dataclass(frozen=True, eq=False)
class StateLayout:
    """All that stays the same from one state of a run to the next, as one rank sees it."""

    treedef: Any
    leaves: tuple[Leaf, ...]
    schema: Schema
    rank: int

    @classmethod
    def of(cls, treedef: Any, leaves: tuple[Leaf, ...], rank: int, num_ranks: int) -> Self:
        return cls(treedef, leaves, Schema.of(leaves, rank, num_ranks, treedef), rank)

    @functools.cached_property
    def host_local(self) -> frozenset[int]:
        """The leaves that each process has whole, and that are no global arrays."""
        size, pairs = self.schema.num_ranks, enumerate(self.leaves)
        local = functools.cache(lambda leaf: is_host_local(leaf, self.rank, size))
        return frozenset(i for i, leaf in pairs if local(dataclasses.replace(leaf, path="")))

    def held(self, leaves: Iterable[int] | None = None) -> Shards:
        """The shards of these leaves, or of all, that this rank has."""
        indices = range(len(self.leaves)) if leaves is None else leaves
        return ((i, n) for i in indices for n in self.schema.held_by(i, self.rank))

    def boxes(self) -> list[list[Box]]:
        """For each leaf, where this rank's shards lie."""
        pairs = enumerate(self.schema.leaves)
        return [list(map(leaf.box, self.schema.held_by(i, self.rank))) for i, leaf in pairs]

    def order(self, shards: Shards) -> Order:
        """How to capture these shards."""
        order: list[list[tuple[Box, Any]]] = [[] for _ in self.leaves]
        devices: dict[tuple[object, int], Any] = {}
        for i, n in sorted(set(shards)):
            leaf, device = self.leaves[i], None
            if i not in self.host_local:
                key = (leaf.sharding, leaf.shape), n
                if key not in devices and (grid := grid_of(leaf)):
                    devices[key] = grid.devices[n, np.argmax(grid.ranks[n] == self.rank)]
                device = devices[key]
            order[i].append((self.schema.leaves[i].box(n), device))
        return order


class Capturer:
    """Copies shards so that the caller may donate or overwrite the state.

    An accelerator's shard comes to the host in new memory. One that is in host memory already is
    copied into an arena, which is used again once nothing refers to the last capture: fresh pages
    take several times as long to fill.
    """

    def __init__(self) -> None:
        self._arena = np.empty(0, np.uint8)
        self._lease: Any = lambda: None

    def copy(self, layout: StateLayout, order: Order, values: Sequence[Any]) -> list[Pieces]:
        sources = [_select(*each) for each in zip(layout.leaves, values, order, strict=True)]
        borrowed = [
            bool(x) and is_in_host_memory(leaf)
            for leaf, x in zip(layout.leaves, sources, strict=True)
        ]
        size = 0
        for stored, shards, is_borrowed in zip(
            layout.schema.leaves, sources, borrowed, strict=True
        ):
            size += is_borrowed * len(shards) * aligned(stored.shard_nbytes)
            for shard in () if is_borrowed else shards:
                shard.copy_to_host_async()
        arena, offset, pieces = self._rent(size), 0, []
        for boxes, shards, is_borrowed in zip(order, sources, borrowed, strict=True):
            pieces.append(own := {})
            for (box, _), shard in zip(boxes, shards, strict=True):
                own[box] = found = np.asarray(shard)
                if is_borrowed:
                    own[box] = (
                        arena[offset : offset + found.nbytes].view(found.dtype).reshape(found.shape)
                    )
                    np.copyto(own[box], found)
                    offset += aligned(found.nbytes)
        return pieces

    def release(self) -> None:
        self._arena = np.empty(0, np.uint8)

    def _rent(self, size: int) -> np.ndarray:
        """Every view of the result keeps it alive, so its death shows that the arena is free."""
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
    return next(iter(leaf.sharding.addressable_devices)).platform == "cpu"


def _select(leaf: Leaf, x: Any, boxes: Sequence[tuple[Box, Any]]) -> list[Any]:
    if not boxes:
        return []
    if leaf.is_per_host:
        return [x.row()]
    data = key_data(x) if leaf.kind == "jax" else x
    if boxes[0][1] is None:
        return [data]
    assert isinstance(data, jax.Array)
    shards = {shard.device: shard.data for shard in data.addressable_shards}
    return [shards[device] for _, device in boxes]
