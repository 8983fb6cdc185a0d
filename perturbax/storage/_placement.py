"""Which process keeps which shard and which checksum in a snapshot. Pure bookkeeping.

A shard that more hosts hold than may die is kept, as it is, by one more than that. Any other is
kept once and coded. A *group* is `n` processes on different hosts. Each cuts its coded bytes into
`n - m` segments, and stripe `s` has checksums on members `s` to `s + m - 1` and one segment from
each of the others, so a host's death costs every stripe exactly one piece.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from perturbax import codes
from perturbax.layout.boxes import Box
from perturbax.layout.leaves import Leaf
from perturbax.storage._schema import StoredLeaf, ranks_holding

ALIGNMENT = 16
_MOST_COUNTERS = 4096  # Values in a leaf that every host keeps whole.
Shard = tuple[int, Box]  # A leaf's index, and a box of it.


@dataclasses.dataclass(frozen=True)
class Piece:
    """One piece of a stripe: a segment of a rank's coded bytes, or one of its checksums."""

    rank: int
    index: int  # Which of the rank's segments or checksums.
    blank: bool = False  # A host with fewer processes than others lends one, without its data.


@dataclasses.dataclass(frozen=True)
class Stripe:
    data: tuple[Piece, ...]
    checksums: tuple[Piece, ...]
    length: int  # Bytes in each piece.

    @property
    def code(self) -> codes.Code:
        return codes.exact(len(self.data), len(self.checksums))

    def lost(self, present: Collection[int]) -> list[int]:
        return [n for n, p in enumerate(self.data + self.checksums) if p.rank not in present]


@dataclasses.dataclass(frozen=True)
class Placement:
    hosts: list[str]  # Of each rank.
    tolerate: int
    groups: list[list[int]]  # Ranks; `~rank` where it is only lent.
    leaves: list[StoredLeaf]
    keepers: list[list[list[int]] | None]  # For each shard of each leaf. None: in every header.

    @classmethod
    def make(
        cls,
        leaves: Sequence[Leaf],
        leaders: dict[int, int],
        hosts: list[str],
        tolerate: int,
        group_size: int,
    ) -> "Placement":
        keepers = [
            None if _is_counter(leaf) else _keepers(leaf, hosts, tolerate, leaders.get(i, i))
            for i, leaf in enumerate(leaves)
        ]
        groups = _groups(hosts, tolerate, group_size) if tolerate else []
        return cls(hosts, tolerate, groups, [StoredLeaf.of(leaf) for leaf in leaves], keepers)

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Placement":
        leaves = [StoredLeaf.from_json(leaf) for leaf in body["leaves"]]
        return cls(body["hosts"], body["tolerate"], body["groups"], leaves, body["keepers"])

    def to_json(self) -> dict[str, Any]:
        body = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return body | {"leaves": [leaf.to_json() for leaf in self.leaves]}

    def shards(self) -> Iterator[tuple[Shard, list[int]]]:
        """Each shard that is not a counter's, and the ranks that keep it."""
        for i, (leaf, keepers) in enumerate(zip(self.leaves, self.keepers, strict=True)):
            if keepers is not None:
                yield from (((i, b), ranks) for b, ranks in zip(leaf.boxes(), keepers, strict=True))

    def nbytes(self, shard: Shard) -> int:
        return self.leaves[shard[0]].nbytes(shard[1])

    @functools.cached_property
    def _filled(self) -> tuple[list[dict[Shard, int]], list[int], list[int]]:
        offsets: list[dict[Shard, int]] = [{} for _ in self.hosts]
        ends, coded_ends = [0] * len(self.hosts), []
        for coded in True, False:
            for shard, ranks in self.shards():
                for rank in ranks if (len(ranks) == 1) == coded else ():
                    offsets[rank][shard] = ends[rank]
                    ends[rank] += -(-self.nbytes(shard) // ALIGNMENT) * ALIGNMENT
            coded_ends = coded_ends or ends.copy()
        return offsets, coded_ends, ends

    def offsets(self, rank: int) -> dict[Shard, int]:
        """Where each shard starts in a rank's data, in which the coded shards come first."""
        return self._filled[0][rank]

    def coded_size(self, rank: int) -> int:
        return self._filled[1][rank]

    def data_size(self, rank: int) -> int:
        return self._filled[2][rank]

    @functools.cached_property
    def stripes(self) -> list[Stripe]:
        stripes, m = [], self.tolerate
        num_held = [0] * len(self.hosts)
        for group in self.groups:
            n, ranks = len(group), [max(rank, ~rank) for rank in group]
            unit = 4 * codes.exact(n - m, m).num_parts
            longest = max(self.coded_size(rank) for rank in group if rank >= 0)
            length = -(-longest // ((n - m) * unit)) * unit
            for s in range(n if length else 0):
                at = [(s + shift) % n for shift in range(n)]
                checksums = tuple(Piece(ranks[j], num_held[ranks[j]]) for j in at[:m])
                for piece in checksums:
                    num_held[piece.rank] += 1
                data = tuple(Piece(ranks[j], i, group[j] < 0) for i, j in enumerate(at[m:]))
                stripes.append(Stripe(data, checksums, length))
        return stripes

    def held(self, rank: int) -> list[tuple[int, int]]:
        """The stripe and the row of each checksum that `rank` keeps, in the order it does."""
        return [
            (s, row)
            for s, stripe in enumerate(self.stripes)
            for row, piece in enumerate(stripe.checksums)
            if piece.rank == rank
        ]

    def file_size(self, rank: int) -> int:
        """The size of a rank's snapshot, less its header."""
        return self.data_size(rank) + sum(self.stripes[s].length for s, _ in self.held(rank))

    def decodable(self, present: Collection[int]) -> set[int]:
        """The absent ranks whose coded shards the `present` ones can rebuild."""
        return {
            rank
            for group in self.groups
            if sum(max(rank, ~rank) not in present for rank in group) <= self.tolerate
            for rank in group
            if rank >= 0 and rank not in present
        }

    def survey(self, present: Collection[int]) -> tuple[list[Shard], list[Shard]]:
        """With only the `present` ranks' snapshots: the shards to decode, and those lost."""
        decodable = self.decodable(present)
        to_decode, lost = [], []
        for shard, ranks in self.shards():
            if not any(rank in present for rank in ranks):
                (to_decode if len(ranks) == 1 and ranks[0] in decodable else lost).append(shard)
        return to_decode, lost


def _is_counter(leaf: Leaf) -> bool:
    """Steps, schedules and keys: even a partial recovery must get them from the same step."""
    exact = not leaf.shape or not jnp.issubdtype(leaf.dtype, jnp.inexact)
    return exact and math.prod(leaf.data.shape) <= _MOST_COUNTERS


def _keepers(leaf: Leaf, hosts: list[str], tolerate: int, turn: int) -> list[list[int]]:
    """Replicas take turns by the leader's index, which spreads the load and keeps ties together."""
    keepers = []
    for ranks in ranks_holding(leaf).values():
        start = turn % len(ranks)
        one_a_host: dict[str, int] = {}
        for rank in ranks[start:] + ranks[:start]:
            one_a_host.setdefault(hosts[rank], rank)
        keepers.append(
            list(one_a_host.values())[: tolerate + 1 if len(one_a_host) > tolerate else 1]
        )
    return keepers


def _groups(hosts: list[str], tolerate: int, size: int) -> list[list[int]]:
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    members = list(by_host.values())
    count = min(-(-len(members) // size), len(members) // (tolerate + 1))
    groups = []
    for first in range(count):
        # Strided, so that neighbours, which tend to fail together, are in different groups.
        some = members[first::count]
        for lane in range(max(map(len, some))):
            groups.append([r[lane] if lane < len(r) else ~r[lane % len(r)] for r in some])
    return groups
