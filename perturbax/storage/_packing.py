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

from perturbax.checkpoint._codec import Codec, unit
from perturbax.checkpoint._patch import Patch
from perturbax.checkpoint._plan import Plan
from perturbax.layout._blocks import Blocks, Cells, Member
from perturbax.layout._boxes import Box, holders
from perturbax.storage._schema import StoredLeaf, local_shards, ranks_holding
from perturbax.storage._seal import as_bytes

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
    """A `Plan` without its devices: enough to replay its patches anywhere."""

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

    def unpack(
        self, data: np.ndarray, rank: int, leaves: Sequence[StoredLeaf] = ()
    ) -> tuple[dict[tuple[int, int], Rows], dict[tuple[int, Box], np.ndarray]]:
        """Views of a rank's rows by pool and cell, and, given `leaves`, of its exact shards."""
        offset = 0

        def take(size: int) -> np.ndarray:
            nonlocal offset
            start, offset = offset, offset + size + -size % _ALIGNMENT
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


def index_json(plan: Plan) -> dict[str, Any]:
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
        for pool in plan.pools
    ]
    exact = [[i, [r[0] for r in ranks_holding(plan.leaves[i]).values()]] for i in plan.exact]
    return {"bits": plan.bits, "everything": plan.everything, "pools": pools, "exact": exact}


def pack(patch: Patch, rank: int) -> np.ndarray:
    """This rank's array. It starts no device program, so a background thread may call it."""
    plan, parts = patch.plan, []
    arrays = zip(plan.pools, patch.chosen, patch.packed, patch.used, strict=True)
    for pool, chosen, packed, used in arrays:
        count, num_outer = pool.cells.count, pool.cells.num_outer
        for cell in _owned(_owners(pool.cells), rank):
            if chosen is not None:
                parts.append(np.packbits(_part(chosen, cell * num_outer // count, num_outer)))
            parts.append(_part(packed, cell, count)[: _part(used, cell, count)[0]])
    for i, x in zip(plan.exact, patch.exact, strict=True):
        shards = local_shards(plan.leaves[i], x)
        ranks = ranks_holding(plan.leaves[i])
        parts += [np.asarray(shards[box]) for box in ranks if ranks[box][0] == rank]
    padded = [(as_bytes(x), np.zeros(-x.nbytes % _ALIGNMENT, np.uint8)) for x in parts]
    return np.concatenate([np.zeros(0, np.uint8), *(x for pair in padded for x in pair)])


def _owners(cells: Cells) -> list[int]:
    if cells.mesh is not None:
        sharding = NamedSharding(cells.mesh, jax.P(cells.axes or None))
        if not sharding.is_fully_addressable:
            found = holders(sharding, (cells.count,))
            return [found[box][0].process_index for box in sorted(found)]
    return [0] * cells.count


def _owned(owners: list[int], rank: int) -> list[int]:
    return [n for n, owner in enumerate(owners) if owner == rank]


def _part(x: jax.Array, n: int, count: int) -> np.ndarray:
    """The `n`-th of the `count` equal parts of `x`, each of which is a shard."""
    start = n * (x.shape[0] // count)
    return np.asarray(
        next(s.data for s in x.addressable_shards if (s.index[0].start or 0) == start)
    )


def _split(x: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    ends = np.cumsum(sizes).tolist()
    return [x[end - size : end] for size, end in zip(sizes, ends, strict=True)]
