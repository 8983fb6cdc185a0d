"""A patch as one array of bytes for each rank.

A rank's array has, for each cell that it owns of each pool, a bit for each block that says if it
was chosen (unless all always are) and the chosen blocks' rows; then its shards of the exact
leaves. Every part starts at a multiple of 8. The chain's full checkpoint records the index.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from perturbax.checkpoint.block_map import BlockMap
from perturbax.checkpoint.codec import Codec, unit
from perturbax.errors import DamageError
from perturbax.layout.blocks import Blocks, Cells, Member
from perturbax.layout.boxes import Box, holders
from perturbax.storage._schema import StoredLeaf, local_shards, ranks_holding
from perturbax.storage._seal import as_bytes
from perturbax.storage._staging import StagedPatch, part

_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class StoredGroup:
    leaves: tuple[int, ...]
    codec: Codec
    chunk: int


@dataclasses.dataclass(frozen=True)
class StoredPool:
    owners: list[int]  # The rank that writes each cell.
    groups: list[StoredGroup]


Rows = list[tuple[np.ndarray | None, np.ndarray]]  # For each group: chosen blocks (or all), rows.


@dataclasses.dataclass(frozen=True)
class Index:
    """A `BlockMap` without its devices: enough to replay its patches anywhere."""

    bits: int | None
    everything: bool
    pools: list[StoredPool]
    exact: dict[int, list[int]]  # For each exact leaf, the rank that writes each shard.

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Index":
        pools = []
        for pool in body["pools"]:
            cells = Cells(None, *(tuple(pool[key]) for key in ("outer", "inner", "sizes")))
            groups = []
            for group in pool["groups"]:
                members = tuple(
                    Member(tuple(shape), jnp.dtype(dtype), tuple(map(tuple, spec)), width)
                    for shape, dtype, spec, width in group["members"]
                )
                blocks = Blocks(cells, members, group["count"], tuple(group["squares"]))
                codec = Codec(blocks, body["bits"])
                groups.append(StoredGroup(tuple(group["leaves"]), codec, group["chunk"]))
            pools.append(StoredPool(pool["owners"], groups))
        return cls(body["bits"], body["everything"], pools, dict(body["exact"]))

    def most_bytes(self, leaves: Sequence[StoredLeaf]) -> int:
        """A bound on the size of a rank's array."""
        total = sum(leaves[i].nbytes() + _ALIGNMENT * len(x) for i, x in self.exact.items())
        for pool in self.pools:
            codecs = [group.codec for group in pool.groups]
            cell = sum(c.blocks.count * (1 + c.row_size * unit(self.bits).itemsize) for c in codecs)
            total += len(pool.owners) * (cell + 2 * _ALIGNMENT)
        return total

    def unpack(
        self, data: np.ndarray, rank: int, leaves: Sequence[StoredLeaf] = ()
    ) -> tuple[dict[tuple[int, int], Rows], dict[tuple[int, Box], np.ndarray]]:
        """Views of a rank's rows by pool and cell, and, given `leaves`, of its exact shards."""
        offset = 0

        def take(size: int) -> np.ndarray:
            nonlocal offset
            start, offset = offset, offset + size + -size % _ALIGNMENT
            if offset > len(data):
                raise DamageError("it is shorter than its index says")
            return data[start : start + size]

        cells, shards, dtype = {}, {}, unit(self.bits)
        for p, pool in enumerate(self.pools):
            counts = [group.codec.blocks.count for group in pool.groups]
            widths = [group.codec.row_size for group in pool.groups]
            for cell in _owned(pool.owners, rank):
                ids: list[Any] = [None] * len(counts)
                if not self.everything:
                    chosen = np.unpackbits(take(-(-sum(counts) // 8)), count=sum(counts)).view(bool)
                    ids = [mask.nonzero()[0] for mask in _split(chosen, counts)]
                taken = counts if self.everything else map(len, ids)
                sizes = [n * width for n, width in zip(taken, widths, strict=True)]
                rows = _split(take(sum(sizes) * dtype.itemsize).view(dtype), sizes)
                triples = zip(ids, rows, widths, strict=True)
                cells[p, cell] = [(some, x.reshape(-1, width)) for some, x, width in triples]
        for i, owners in self.exact.items() if leaves else ():
            boxes = leaves[i].boxes()
            for box in (boxes[n] for n in _owned(owners, rank)):
                shards[i, box] = leaves[i].view(take(leaves[i].nbytes(box)), box)
        return cells, shards


def index_json(block_map: BlockMap) -> dict[str, Any]:
    pools = [
        {
            "outer": pool.cells.outer,
            "inner": pool.cells.inner,
            "sizes": pool.cells.sizes,
            "owners": _owners(pool.cells),
            "groups": [
                {
                    "leaves": group.leaves,
                    "count": group.blocks.count,
                    "chunk": group.chunk,
                    "squares": group.blocks.squares,
                    "members": [
                        [m.shape, m.dtype.name, m.spec, m.width] for m in group.blocks.members
                    ],
                }
                for group in pool.groups
            ],
        }
        for pool in block_map.pools
    ]
    exact = [
        [i, [r[0] for r in ranks_holding(block_map.leaves[i]).values()]] for i in block_map.whole
    ]
    return {
        "bits": block_map.bits,
        "everything": block_map.everything,
        "pools": pools,
        "exact": exact,
    }


def pack(patch: StagedPatch, rank: int) -> np.ndarray:
    """This rank's array."""
    block_map, parts = patch.block_map, []
    for p, (pool, chosen) in enumerate(zip(block_map.pools, patch.chosen, strict=True)):
        count, num_outer = pool.cells.count, pool.cells.num_outer
        for cell in _owned(_owners(pool.cells), rank):
            if chosen is not None:
                parts.append([np.packbits(part(chosen, cell * num_outer // count, num_outer))])
            parts.append(patch.rows(p, cell))
    for i, x in zip(block_map.whole, patch.whole, strict=True):
        shards = local_shards(block_map.leaves[i], x)
        ranks = ranks_holding(block_map.leaves[i])
        parts += [[np.asarray(shards[box])] for box in ranks if ranks[box][0] == rank]
    flat = [np.zeros(0, np.uint8)]
    for pieces in parts:
        padding = -sum(x.nbytes for x in pieces) % _ALIGNMENT
        flat += [*map(as_bytes, pieces), np.zeros(padding, np.uint8)]
    return np.concatenate(flat)


def _owners(cells: Cells) -> list[int]:
    if cells.mesh is not None:
        sharding = NamedSharding(cells.mesh, jax.P(cells.axes or None))
        if not sharding.is_fully_addressable:
            found = holders(sharding, (cells.count,))
            return [found[box][0].process_index for box in sorted(found)]
    return [0] * cells.count


def _owned(owners: list[int], rank: int) -> list[int]:
    return [n for n, owner in enumerate(owners) if owner == rank]


def _split(x: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    ends = np.cumsum(sizes).tolist()
    return [x[end - size : end] for size, end in zip(sizes, ends, strict=True)]
