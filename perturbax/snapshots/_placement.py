"""Which rank keeps which shard and which checksum of a snapshot. Pure bookkeeping.

A shard that more hosts hold than may die is kept, as it is, by one more than that. Any other is
kept once and *coded*. Hosts form groups, and a *team* is one rank from each host of a group. Each
of its `n` ranks cuts its coded bytes into `n - m` segments, and `codes.stripes` rotates `m`
checksums over them, so a host's death costs every stripe exactly one piece.

All of it is worked out for one rank at a time, from a rule that is as small for any size of job.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from perturbax import codes
from perturbax.codes.stripes import Piece, Stripe, Stripes, group_members
from perturbax.formats import PlacementRule, Schema, Table

_ALIGNMENT = 16
_SLICES_PER_RANK, _LEAST_SLICE, _MOST_SLICE = 256, 2**18, 2**23
Shard = tuple[int, int]  # A leaf's index, and the number of one of its shards.
_Kind = tuple[int, int]  # A leaf's holders and turn.


class SizedStripe(NamedTuple):
    """A stripe of a team. Data piece `j` is segment `j` of its rank.

    A host with fewer ranks than others of its group lends one, written `~rank`, whose data in that
    team are zeros.
    """

    stripe: Stripe
    code: codes.Code
    length: int  # Bytes in each piece.

    def pieces(self) -> tuple[Piece, ...]:
        return self.stripe.data + self.stripe.checksums


class Checksum(NamedTuple):
    """A piece that a rank keeps."""

    sized: SizedStripe
    piece: Piece
    offset: int  # In the body of its file.


class Loss(NamedTuple):
    """What is gone with some ranks' files."""

    needs_decoding: bool
    lost_bytes: int  # That cannot be decoded either.


def rank_of(piece: Piece) -> int:
    return max(piece.host, ~piece.host)


def group_of(hosts: Table, num_groups: int, rank: int) -> list[list[int]]:
    """The ranks on each host of `rank`'s group.

    Groups are strided, so that neighbours, which tend to fail together, are in different ones.
    """
    numbers = hosts.values
    index, num_hosts = int(numbers[rank]) % num_groups, int(numbers.max()) + 1
    members = group_members(index, num_groups, num_hosts, strided=True)
    return [np.flatnonzero(numbers == host).tolist() for host in members]


def count_groups(num_hosts: int, tolerate: int, group_size: int) -> int:
    """Enough for none to have over `group_size` hosts, unless one could then not `tolerate`."""
    return min(-(-num_hosts // group_size), num_hosts // (tolerate + 1))


def make_rule(
    schema: Schema, leaders: Mapping[int, int], hosts: Table, tolerate: int, group_size: int
) -> PlacementRule:
    """Replicas take turns by the leader's index, which spreads the load and keeps ties together."""
    span = max(group_size, tolerate + 1)
    turns = tuple(
        None if leaf.is_counter else leaders.get(i, i) % span
        for i, leaf in enumerate(schema.leaves)
    )
    num_groups = count_groups(int(hosts.values.max()) + 1, tolerate, group_size)
    share = schema.share // _SLICES_PER_RANK
    slice_size = min(max(share, _LEAST_SLICE), _MOST_SLICE)
    return PlacementRule(schema, turns, hosts, tolerate, num_groups, span, slice_size)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A rank's file holds its coded shards, then those that it keeps as copies, then checksums."""

    rule: PlacementRule
    _known: dict = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def keepers(self, shard: Shard) -> np.ndarray:
        """The ranks that keep a shard: a row for each span of its holders. One alone codes it."""
        return self._keepers(self.kind(shard[0]), shard[1])

    def kind(self, i: int) -> _Kind:
        """Leaves of one kind have the same keepers, shard by shard."""
        holders = self.rule.schema.leaves[i].holders
        return holders, (self.rule.turns[i] or 0) * self._has_replicas[holders]

    def offsets(self, rank: int) -> dict[Shard, int]:
        """Where each shard that `rank` keeps starts in its file's body, in that order."""

        def lay_out() -> dict[Shard, int]:
            offsets, end = {}, 0
            for coded in True, False:
                kept = {kind: self._kept(rank, kind, coded) for kind in self._kinds}
                for i, (kind, size) in self._leaves.items():
                    for n in kept[kind]:
                        offsets[i, n], end = end, end + size
            return offsets

        return self._once(("offsets", rank), lay_out)

    def coded_size(self, rank: int) -> int:
        return self._size(rank, coded=True)

    def data_size(self, rank: int) -> int:
        return self.coded_size(rank) + self._size(rank, coded=False)

    def body_size(self, rank: int) -> int:
        return self.data_size(rank) + sum(each.sized.length for each in self.checksums(rank))

    def counters(self, rank: int) -> list[Shard]:
        """The shards of counters that `rank` holds."""
        counters = (i for i, turn in enumerate(self.rule.turns) if turn is None)
        return [(i, n) for i in counters for n in self.rule.schema.held_by(i, rank)]

    def group(self, rank: int) -> list[int]:
        """All ranks of `rank`'s group."""
        return sorted(other for ranks in self._group(rank) for other in ranks)

    def stripes(self, rank: int) -> list[SizedStripe]:
        """Those of all teams of `rank`'s group."""
        hosts = self._group(rank)
        return self._once(("stripes", hosts[0][0]), lambda: list(self._make_stripes(hosts)))

    def checksums(self, rank: int) -> list[Checksum]:
        """Those that `rank` keeps, in the order of its file."""
        found, offset = [], self.data_size(rank)
        for sized in self.stripes(rank):
            for piece in sized.stripe.checksums:
                if rank_of(piece) == rank:
                    found.append(Checksum(sized, piece, offset))
                    offset += sized.length
        return found

    def slices(self, sized: SizedStripe) -> Iterator[tuple[int, int]]:
        """The start and size of each run of a stripe's bytes that is coded on its own."""
        unit = 4 * sized.code.num_parts
        step = -(-self.rule.slice_size // unit) * unit or sized.length
        return ((start, min(step, sized.length - start)) for start in range(0, sized.length, step))

    def can_decode(self, rank: int, absent: Collection[int]) -> bool:
        """Whether the coded shards of an absent `rank` can be rebuilt."""
        (team,) = (team for team in _teams(self._group(rank)) if rank in team)
        return sum(max(other, ~other) in absent for other in team) <= self.rule.tolerate

    def loss(self, absent: Collection[int]) -> Loss:
        """What it means that the files of these ranks are gone."""
        needs_decoding, lost, present = False, set(), np.ones(self.rule.schema.num_ranks, bool)
        present[list(absent)] = False
        for rank in absent:
            decodable = self.can_decode(rank, absent)
            for kind in self._kinds:
                coded = self._kept(rank, kind, True)
                needs_decoding |= bool(coded) and decodable
                lost.update((kind, n) for n in coded if not decodable)
                copies = self._kept(rank, kind, False)
                lost.update((kind, n) for n in copies if not present[self._keepers(kind, n)].any())
        return Loss(needs_decoding, sum(self._kinds[kind][0] for kind, _ in lost))

    @functools.cached_property
    def _has_replicas(self) -> list[bool]:
        return [each.table.size > each.num_shards for each in self.rule.schema.holders]

    @functools.cached_property
    def _leaves(self) -> dict[int, tuple[_Kind, int]]:
        """The kind of each leaf that is kept in files' bodies, and the room that a shard takes."""
        return {
            i: (self.kind(i), _padded(leaf.shard_nbytes))
            for i, leaf in enumerate(self.rule.schema.leaves)
            if self.rule.turns[i] is not None and leaf.num_shards
        }

    @functools.cached_property
    def _kinds(self) -> dict[_Kind, np.ndarray]:
        """For each kind, the bytes in one shard of all its leaves, without and with padding."""
        sizes = collections.defaultdict(lambda: np.zeros(2, object))
        for i, (kind, padded) in self._leaves.items():
            sizes[kind] += self.rule.schema.leaves[i].shard_nbytes, padded
        return dict(sizes)

    def _size(self, rank: int, *, coded: bool) -> int:
        return sum(len(self._kept(rank, kind, coded)) * x[1] for kind, x in self._kinds.items())

    def _kept(self, rank: int, kind: _Kind, coded: bool) -> list[int]:
        def find() -> list[int]:
            held = self.rule.schema.holders[kind[0]].held_by(rank)
            pairs = ((n, self._keepers(kind, n)) for n in held)
            return [n for n, keepers in pairs if (keepers.size == 1) == coded and rank in keepers]

        return self._once(("kept", rank, kind, coded), find)

    def _keepers(self, kind: _Kind, shard: int) -> np.ndarray:
        (holders, turn), rule = kind, self.rule
        ranks = rule.schema.holders[holders].ranks(shard)
        if len(ranks) == 1:
            return ranks[None]

        def choose() -> np.ndarray:
            one_a_host = ranks[np.sort(np.unique(rule.hosts.values[ranks], return_index=True)[1])]
            count = len(one_a_host)
            num_spans = max(count // rule.span, 1)
            edges = np.arange(num_spans + 1)[:, None] * count // num_spans
            turns = turn + np.arange(rule.tolerate + 1 if count > rule.tolerate else 1)
            return one_a_host[edges[:-1] + turns % np.diff(edges, axis=0)]

        return self._once(("keepers", kind, shard), choose)

    def _group(self, rank: int) -> list[list[int]]:
        hosts, num_groups = self.rule.hosts, self.rule.num_groups
        key = "group", int(hosts.values[rank]) % num_groups
        return self._once(key, lambda: group_of(hosts, num_groups, rank))

    def _make_stripes(self, hosts: list[list[int]]) -> Iterator[SizedStripe]:
        m = self.rule.tolerate
        for team in _teams(hosts) if m else ():
            code = codes.exact(len(team) - m, m)
            unit = 4 * code.num_parts
            longest = max(self.coded_size(rank) for rank in team if rank >= 0)
            length = -(-longest // (code.num_data * unit)) * unit
            # Turned so that the first stripe's checksums are on the first ranks.
            stripes = Stripes(code, (tuple(team[m:] + team[:m]),), rotated=True).all
            yield from (SizedStripe(stripe, code, length) for stripe in stripes if length)

    def _once(self, key: object, compute: Callable):  # noqa: ANN202
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]


def _teams(hosts: list[list[int]]) -> Iterator[list[int]]:
    for n in range(max(map(len, hosts))):
        yield [ranks[n] if n < len(ranks) else ~ranks[n % len(ranks)] for ranks in hosts]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
