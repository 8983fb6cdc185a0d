"""Compares the replicas of a state that is being saved, and acts on a difference.

A rank sends one digest for each shard that it holds of each family of leaves. Only where those
differ does it send a checksum for each leaf.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, Literal

import jax
import numpy as np

from perturbax.cluster import ADDRESS, Fetch, Link, Members, Offer, coordinator_address
from perturbax.errors import InputError, PeerError, ReplicaError
from perturbax.health._checksums import Checksums, Family, find_families, own_copies
from perturbax.health._vote import Ballot, Choice, Outcome, vote
from perturbax.layout.boxes import Pieces, allocate, as_bytes, assemble, overlap
from perturbax.layout.words import is_key
from perturbax.state import StateLayout, to_host

Digests = list[tuple[int, int, int]]  # Each with the number of its family and its shard.
OnMismatch = Literal["mend", "warn", "raise", "ignore"]
_ADVICE = (
    "Restart from a checkpoint, without any device that is named again. If these replicas are "
    "meant to differ, shard the leaf, put it in a `PerHost`, or pass on_replica_mismatch='ignore'."
)


class _NotSharedError(ReplicaError, InputError):
    """A leaf that is no global array differs, most likely because each rank has its own."""


class Replicas:
    """For states of one layout. All ranks make the same calls."""

    def __init__(
        self, members: Members, layout: StateLayout, on_mismatch: OnMismatch, compiler: Executor
    ) -> None:
        self._members, self._layout, self._on_mismatch = members, layout, on_mismatch
        self._families = find_families(layout, with_devices=on_mismatch != "ignore")
        self.leaves = {i for family in self._families for i in family.leaves}
        self.checksums = Checksums(layout, self._families, compiler)

    def digests(self, sums: Sequence[np.ndarray]) -> Digests:
        """What rank 0 needs of this rank's checksums in order to `find_disputed`."""
        return [(x.family, x.shard, _digest(x.sums)) for x in self._ballots(sums)]

    def vote(self, sums: Sequence[np.ndarray], disputed: list[int]) -> Outcome:
        members, own = self._members, [x for x in self._ballots(sums) if x.family in disputed]

        def judge(lists: list[list[Ballot]]) -> Outcome:
            ballots = (ballot for each in lists for ballot in each)
            return vote(ballots, self._families, self._layout.leaves, members.host_of)

        return members.peers.agree("vote on replicas", lambda: own, judge, (list[Ballot], Outcome))

    def mend(
        self,
        step: int,
        outcome: Outcome,
        values: Sequence[Any],
        sums: Sequence[np.ndarray],
        pieces: Sequence[Pieces],
        *,
        for_devices: bool,
    ) -> tuple["Mending", str]:
        """Put the chosen copies in `pieces`, the captured shards of `values`. Also gives a warning.

        Raises:
            ReplicaError: On all ranks, if no copy may be chosen.
        """
        found = f"The replicas of step {step} disagree. {outcome.account}"
        refused = f"{found} Nothing was saved, and earlier saves stay."
        if self._layout.host_local.intersection(outcome.undecided):
            raise _NotSharedError(
                f"{refused} A leaf that is not a global array must be the same on all ranks. If "
                "each has its own, put it in a `PerHost`, or pass it to `save` as `extra`."
            )
        if self._on_mismatch == "raise" or (outcome.undecided and self._on_mismatch != "warn"):
            raise ReplicaError(f"{refused} {_ADVICE}")
        mending = Mending(self._layout, values, self._families, sums, outcome.choices)
        try:
            mending.mend(self._members, pieces, for_devices=for_devices)
        except PeerError as error:
            if outcome.undecided:
                unmended = Mending(self._layout, values, self._families, sums, [])
                return unmended, f"{found} Any of the copies may be saved. {_ADVICE}"
            raise ReplicaError(
                f"{found} Nothing was saved, because the good copy is on another host. {error} "
                f"Allow TCP connections between the hosts, or set {ADDRESS} on each."
            ) from error
        saved = "The majority's copy is saved"
        if outcome.undecided:
            saved = (
                "Where there is no majority, the copy that is named first is saved, though it may "
                "be the wrong one"
            )
        return mending, f"{found} {saved}. The live state is not mended. {_ADVICE}"

    def _ballots(self, sums: Sequence[np.ndarray]) -> list[Ballot]:
        alike: dict[tuple[int, int, bytes], list[int]] = collections.defaultdict(list)
        for number, (family, table) in enumerate(zip(self._families, sums, strict=True)):
            for (shard, replica), row in zip(family.own, table, strict=True):
                alike[number, shard, row.tobytes()].append(replica)
        return [Ballot(number, n, replicas, row) for (number, n, row), replicas in alike.items()]


def _digest(sums: bytes) -> int:
    """A polynomial in an odd number, so that it changes whenever just one of the sums does."""
    values = np.frombuffer(sums, np.uint64)
    return int(values @ np.full_like(values, 0x9E3779B97F4A7C15).cumprod())


def find_disputed(reports: list[Digests]) -> list[int]:
    """The families of which some shard has several digests."""
    seen: dict[tuple[int, int], int] = {}
    found = (x for report in reports for x in report)
    return sorted({family for family, n, x in found if seen.setdefault((family, n), x) != x})


class Mending:
    """One rank's part in one save. All ranks make the same calls.

    Args:
        sums: This rank's checksums of `values`, for each of the `families`.
    """

    def __init__(
        self,
        layout: StateLayout,
        values: Sequence[Any],
        families: Sequence[Family],
        sums: Sequence[np.ndarray],
        choices: Sequence[Choice],
    ) -> None:
        self._layout, self._values, self._choices = layout, values, choices
        self._good: dict[tuple[int, int], list[Any]] = {}  # This rank's devices, by leaf and shard.
        self._odd: dict[tuple[int, int], list[Any]] = {}
        self._copies: dict[tuple[int, int], np.ndarray] = {}  # The chosen ones, on the host.
        pairs = zip(families, sums, strict=True)
        places = {i: (x, table, n) for x, table in pairs for n, i in enumerate(x.leaves)}
        for choice in choices:
            family, table, column = places[choice.leaf]
            for row, own in enumerate(family.own):
                if own[0] == choice.shard:
                    side = self._good if int(table[row, column]) == choice.checksum else self._odd
                    side.setdefault((choice.leaf, own[0]), []).append(family.devices[own])

    @property
    def leaves(self) -> set[int]:
        return {choice.leaf for choice in self._choices}

    def mend(self, members: Members, pieces: Sequence[Pieces], *, for_devices: bool) -> None:
        """Replace the odd copies among the captured `pieces`.

        Args:
            for_devices: Whether `on_devices` will be called, which needs all chosen copies.
        """
        stored = self._layout.held.leaves
        spoilt = {
            (i, n): [box for box in pieces[i] if overlap(box, stored[i].box(n)) is not None]
            for i, n in self._odd
        }
        wanted = [shard for shard, boxes in spoilt.items() if for_devices or boxes]
        if any(choice.donors for choice in self._choices):
            self._exchange(members, {shard for shard in wanted if shard not in self._good})
        for i, n in wanted:
            good, leaf = {stored[i].box(n): self._copy(i, n)}, stored[i]
            for box in spoilt[i, n]:
                pieces[i][box] = assemble(box, good, leaf.numbers, leaf.data_shape)

    def on_devices(self) -> list[Any]:
        """The values, with new buffers in place of the odd ones, for a policy that runs there."""
        values = list(self._values)
        for i in sorted(self.leaves):
            if is_key(self._layout.leaves[i].dtype):  # Patches take keys from the capture.
                continue
            if i in self._layout.host_local:
                values[i] = self._like(values[i], i) if (i, 0) in self._odd else values[i]
                continue
            shards = own_copies(x := values[i], False)
            for n in self._layout.held.held_by(i, self._layout.rank):
                for device in self._odd.get((i, n), ()):
                    shards[device] = jax.device_put(self._copy(i, n), shards[device].sharding)
            # So that all ranks compile one program, none keeps a weak type.
            arrays = [jax.lax.convert_element_type(each, x.dtype) for each in shards.values()]
            values[i] = jax.make_array_from_single_device_arrays(x.shape, x.sharding, arrays)
        return values

    def good_copies(self, i: int) -> list[Any]:
        """This rank's copies of leaf `i`, but for the odd ones."""
        odd = {device for (leaf, _), some in self._odd.items() if leaf == i for device in some}
        return [x for device, x in self._own(i).items() if device not in odd]

    def _copy(self, i: int, n: int) -> np.ndarray:
        if (i, n) not in self._copies:
            self._copies[i, n] = self._blank(i)
            np.copyto(self._copies[i, n], to_host(self._own(i)[self._good[i, n][0]]))
        return self._copies[i, n]

    def _own(self, i: int) -> dict[Any, Any]:
        return own_copies(self._values[i], i in self._layout.host_local)

    def _like(self, x: Any, i: int) -> Any:
        copy = self._copy(i, 0)
        return jax.device_put(copy, x.sharding) if isinstance(x, jax.Array) else copy

    def _blank(self, i: int) -> np.ndarray:
        leaf = self._layout.held.leaves[i]
        return allocate(leaf.shard_shape, leaf.numbers)

    def _exchange(self, members: Members, lacking: set[tuple[int, int]]) -> None:
        """Host to host, so that the good bytes never pass through a device that is in doubt."""
        peers, offers, parts = members.peers.fork("replicas"), {}, []

        def prepare() -> None:
            for choice in self._choices:
                shard, donors = (choice.leaf, choice.shard), choice.donors
                if peers.rank in donors:
                    offers[str(shard)] = Offer.of(as_bytes(self._copy(*shard)))
                elif shard in lacking:
                    self._copies[shard] = out = self._blank(choice.leaf)
                    donor = donors[peers.rank % len(donors)]
                    parts.append(Fetch(donor, str(shard), 0, as_bytes(out)))

        def locate(_: list[None]) -> str:
            return members.coordinator or coordinator_address()

        address = peers.agree("offer a replica", prepare, locate, (None, str))
        link = Link(dataclasses.replace(members, peers=peers, coordinator=address))
        with contextlib.closing(link), link.offering(offers):
            link.open(())
            peers.together("fetch a replica", lambda: link.fetch(parts))
