"""Taking stock: what is left of each generation, on whichever hosts the job now has."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from perturbax.cluster import Members
from perturbax.errors import DamageError
from perturbax.formats import Counters, Generation, GroupMember, Name, PlacementRule, Stamp
from perturbax.layout.leaves import is_per_host
from perturbax.snapshots._folder import HostFolder, SnapshotFile
from perturbax.snapshots._placement import Loss, Placement


class Servers(Struct, frozen=True):
    """Which rank of this job has the file of each rank of the job that wrote a generation."""

    absent: frozenset[int]
    moved: dict[int, int]  # All others have the rank that they had.

    def of(self, rank: int) -> int:
        return self.moved.get(rank, rank)


class _Found(Struct):
    files: list[tuple[Generation, int, int]]  # With its rank, and the size of its job.
    damage: list[str]
    foreign: list[Generation]


class _Description(Struct):
    """Of a generation, from one file of each group. Only the first has the part that all share."""

    generation: Generation
    members: tuple[GroupMember, ...]
    counters: Counters
    shared: tuple[Stamp, Name | None, PlacementRule] | None


@dataclasses.dataclass(frozen=True)
class Remains:
    """What is left of one generation. Ranks are those of the job that wrote it."""

    generation: Generation
    stamp: Stamp
    durable: Name | None  # The last commit that its writer knew of.
    placement: Placement
    servers: Servers
    members: dict[int, GroupMember]  # Those whose group has a file left.
    counters: Counters

    @functools.cached_property
    def loss(self) -> Loss:
        return self.placement.loss(self.servers.absent)

    @property
    def knows_every_rank(self) -> bool:
        """Whether every rank's `extra`, counters and `PerHost` leaves are left.

        A recovery needs them all from one step.
        """
        rule, absent = self.placement.rule, self.servers.absent
        pairs = zip(rule.schema.leaves, rule.turns, strict=True)
        own = (x.num_shards and is_per_host(x.path) for x, turn in pairs if turn is not None)
        if absent and any(own) and not all(self.placement.can_decode(x, absent) for x in absent):
            return False
        shards = (
            x.num_shards
            for x, turn in zip(rule.schema.leaves, rule.turns, strict=True)
            if turn is None
        )
        return (len(self.members), len(self.counters)) == (rule.schema.num_ranks, sum(shards))

    def extras(self) -> list[str]:
        """What each rank passed to `save`, as JSON."""
        members = [self.members[rank] for rank in range(len(self.members))]
        lists = [(x.extra,) if x.inherited is None else x.inherited for x in members]
        return [x for turn in itertools.zip_longest(*lists) for x in turn if x is not None]

    def lost_hosts(self, names: Sequence[str]) -> tuple[str, ...]:
        """Where a whole group is gone, only `names`, those of all hosts in order, can tell."""
        numbers = self.placement.rule.hosts.values
        found = (
            self.members[rank].host if rank in self.members else names[int(numbers[rank])]
            for rank in sorted(self.servers.absent)
            if rank in self.members or numbers[rank] < len(names)
        )
        return tuple(dict.fromkeys(found))


class Stock(NamedTuple):
    """What rank 0 knows. The other ranks get an empty one."""

    remains: list[Remains]  # Newest first.
    damage: list[str]
    foreign: set[Generation]  # Of writers that the durable directory does not know.


class Stocktaker:
    """The files that this rank serves during one recovery. All ranks make the same calls."""

    def __init__(self, folder: HostFolder, members: Members, epochs: Collection[str]) -> None:
        self.files: dict[Generation, dict[int, SnapshotFile]] = collections.defaultdict(dict)
        self._folder, self._members, self._epochs = folder, members, epochs
        self._damage: list[str] = []
        self._foreign: set[Generation] | None = None

    def take_stock(self) -> Stock:
        """Read the headers on every host. Bodies are checked only if they are used."""
        peers, damage, foreign, remains = self._members.peers, [], set(), []

        def find_servers(reports: list[_Found]) -> list[tuple[Generation, Servers]]:
            found: dict[Generation, tuple[int, dict[int, int]]] = {}
            for server, report in enumerate(reports):
                damage.extend(report.damage)
                foreign.update(report.foreign)
                for generation, rank, size in report.files:
                    found.setdefault(generation, (size, {}))[1][rank] = server
            return [
                (
                    g,
                    Servers(
                        frozenset(range(size) - at.keys()), {r: s for r, s in at.items() if r != s}
                    ),
                )
                for g, (size, at) in found.items()
            ]

        types = _Found, list[tuple[Generation, Servers]]
        servers = dict(peers.agree("list its snapshots", self._list, find_servers, types))

        def combine(reports: list[list[_Description]]) -> None:
            for generation in sorted(servers, reverse=True):
                some = [x for report in reports for x in report if x.generation == generation]
                stamp, durable, rule = next(x.shared for x in some if x.shared)
                members = {member.rank: member for x in some for member in x.members}
                counters = {(i, n): data for x in some for i, n, data in x.counters}
                listed = tuple((i, n, data) for (i, n), data in counters.items())
                parts = Placement(rule), servers[generation], members, listed
                remains.append(Remains(generation, stamp, durable, *parts))

        describe = functools.partial(self._describe, servers)
        peers.agree("describe its snapshots", describe, combine, (list[_Description], None))
        return Stock(remains, damage, foreign)

    def reject(self, generation: Generation, rank: int, problem: str) -> None:
        """Count a file as damaged from now on."""
        file = self.files[generation].pop(rank)
        file.file.close()
        self._damage.append(f"{file.path} {problem} on host {self._members.host}")

    def close(self) -> None:
        for files in self.files.values():
            for each in files.values():
                each.file.close()

    def _list(self) -> _Found:
        if self._foreign is None:
            self._foreign = self._open_files()
        files = [
            (generation, rank, file.header.placement.schema.num_ranks)
            for generation, some in self.files.items()
            for rank, file in some.items()
        ]
        return _Found(files, self._damage, list(self._foreign))

    def _open_files(self) -> set[Generation]:
        """The ranks of a host share out its files. Returns the foreign generations."""
        neighbours, foreign = self._members.neighbours, set()
        for generation, rank in self._folder.finished():
            reader = rank if rank in neighbours else neighbours[rank % len(neighbours)]
            if generation.epoch not in self._epochs:
                foreign.add(generation)
            elif reader == self._members.peers.rank:
                try:
                    file = self.files[generation][rank] = self._folder.open(generation, rank)
                except FileNotFoundError:  # A live writer has replaced it.
                    continue
                except (DamageError, OSError) as error:
                    self._damage.append(f"{error} on host {self._members.host}")
                    continue
                if not _fits(file):
                    self.reject(generation, rank, "is not as long as its header says")
        return foreign

    def _describe(self, servers: dict[Generation, Servers]) -> list[_Description]:
        descriptions = []
        for generation, files in self.files.items():
            for rank, file in files.items():
                header, absent = file.header, servers[generation].absent
                if all(member.rank >= rank or member.rank in absent for member in header.members):
                    is_first = all(other in absent for other in range(rank))
                    shared = (header.stamp, header.durable, header.placement) if is_first else None
                    descriptions.append(
                        _Description(generation, header.members, header.counters, shared)
                    )
        return descriptions


def _fits(file: SnapshotFile) -> bool:
    placement, rank = Placement(file.header.placement), file.header.rank
    widths = [each.sized.code.num_data for each in placement.checksums(rank)]
    found = list(map(len, file.header.segments))
    return (file.body.size, found) == (placement.body_size(rank), widths)
