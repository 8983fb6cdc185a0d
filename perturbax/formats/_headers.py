"""What describes a snapshot. A header speaks of its own group, and of the job only by rules."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from perturbax.formats._capture import Stamp
from perturbax.formats._fields import Count, Positive, require
from perturbax.formats._records import Name
from perturbax.formats._schema import Schema
from perturbax.formats._table import Table

Counters = tuple[tuple[Count, Count, bytes], ...]  # Leaf, shard, and its bytes.


class Generation(NamedTuple):
    """The snapshots that all ranks took of one save. Later ones sort later."""

    epoch: str
    serial: Count
    retake: Count = 0  # How often a recovery has snapshotted this state again.
    tag: str = "0"  # Tells apart the retakes of recoveries that never saw each other's files.

    def __str__(self) -> str:
        return f"{self.epoch}.{self.serial}.{self.retake}-{self.tag}"


class PlacementRule(Struct, frozen=True):
    """All that is needed to work out which rank keeps which shard and which checksum."""

    schema: Schema
    # For each leaf, which of its replicas' turn it is. None for counters, which go in headers.
    turns: tuple[Annotated[int, Meta(ge=0, le=2**20)] | None, ...]
    hosts: Table  # The number of each rank's host, in order of appearance.
    tolerate: Count
    num_groups: Positive
    span: Positive  # Of every so many hosts that hold a shard, `tolerate + 1` keep it.
    slice_size: Count  # Segments are coded in slices of about this many bytes; 0 is whole.

    def __post_init__(self) -> None:
        size = self.schema.num_ranks
        require(len(self.turns) == len(self.schema.leaves), "its leaves and their turns differ")
        require(self.hosts.size == size and self.hosts.is_below(size), "a rank has no host")
        num_hosts = len(set(self.hosts.values.tolist()))
        require(self.hosts.is_below(num_hosts), "its hosts are not numbered in order")
        smallest = min(num_hosts // self.num_groups, self.span)
        require(self.tolerate < smallest, "its groups do not fit its hosts")


class GroupMember(Struct, frozen=True):
    """What the ranks of a group know of each other, so that it outlives any one of them."""

    rank: Count
    host: str
    extra: str
    # If a job of another size has snapshotted the state again: the extras of the ranks that had
    # saved it, from this rank's number on, one in every so many as there now are ranks.
    inherited: tuple[str, ...] | None = None


class SnapshotHeader(Struct, frozen=True, kw_only=True):
    """Starts a rank's file, in which its shards and then its checksums follow."""

    generation: Generation
    rank: Count
    stamp: Stamp
    durable: Name | None  # The last commit that its writer knew of.
    placement: PlacementRule
    members: tuple[GroupMember, ...]
    counters: Counters  # The shards of counters that the group holds.
    matrices: tuple[str, ...]  # For each checksum kept here, the code's matrix,
    segments: tuple[tuple[str, ...], ...]  # and a digest of each segment under it.
    digest: str  # Of what follows.
    directory: bytes = b""  # Of its run, so that what a run that is gone has left can be told.

    def __post_init__(self) -> None:
        schema, ranks = self.placement.schema, [member.rank for member in self.members]
        require(self.rank in ranks and max(ranks) < schema.num_ranks, "its group is amiss")
        require(len(self.matrices) == len(self.segments), "its checksums are amiss")
        for i, shard, data in self.counters:
            leaf = schema.leaves[i]
            fits = shard < leaf.num_shards and len(data) == leaf.shard_nbytes
            require(fits and self.placement.turns[i] is None, "a counter does not fit its leaf")
        found = {(i, shard) for i, shard, _ in self.counters}
        for i, turn in enumerate(self.placement.turns):
            own = schema.held_by(i, self.rank) if turn is None else []
            require(all((i, shard) in found for shard in own), "a counter is missing")
