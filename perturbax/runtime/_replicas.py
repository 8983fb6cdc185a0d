"""Compares the replicas of a state that is being saved, and acts on a difference.

A rank sends one digest for each shard that it holds of each family of leaves. Only where those
differ does it send a checksum for each leaf.
"""

import collections
import math
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, Self

import numpy as np

from perturbax.cluster import ADDRESS
from perturbax.errors import PeerError, ReplicaError
from perturbax.layout.boxes import Pieces
from perturbax.runtime._capture import StateLayout
from perturbax.runtime._checksums import Checksums, Family, find_families
from perturbax.runtime._job import Job
from perturbax.runtime._mending import Mending
from perturbax.runtime._vote import Ballot, Outcome, vote

_Digests = list[tuple[int, int, int]]  # Each with the number of its family and its shard.
_ADVICE = (
    "Restart from a checkpoint, without any device that is named again. If these replicas are "
    "meant to differ, shard the leaf or pass on_replica_mismatch='ignore'."
)


class Replicas:
    """For states of one layout. All ranks make the same calls, but for `is_due`."""

    def __init__(
        self, job: Job, layout: StateLayout, families: list[Family], compiler: Executor
    ) -> None:
        self._job, self._layout, self._families = job, layout, families
        self.leaves = {i for family in self._families for i in family.leaves}
        self.checksums = Checksums(layout, self._families, compiler)
        self._next = -math.inf  # When `max_overhead` next allows a comparison.
        self._account = ""  # Of the last difference that the user was warned of.

    @classmethod
    def if_any(cls, job: Job, layout: StateLayout, compiler: Executor) -> Self | None:
        """None if there is nothing to compare."""
        families = [] if job.settings.on_replica_mismatch == "ignore" else find_families(layout)
        return cls(job, layout, families, compiler) if families else None

    def is_due(self) -> bool:
        """On rank 0: whether to compare at a save that is no full checkpoint.

        With "raise" it always is. Otherwise the restart that follows the error could find a bad
        copy in an earlier snapshot, and give it to every replica.
        """
        return self._job.settings.on_replica_mismatch == "raise" or time.monotonic() >= self._next

    def compare(
        self, step: int, values: Sequence[Any], pieces: Sequence[Pieces], *, on_devices: bool
    ) -> Mending:
        """Leave the majority's copies in `pieces`, the captured shards of `values`.

        Raises:
            ReplicaError: On all ranks, if they differ and the settings say so.
        """
        job, start, sums = self._job, time.monotonic(), []
        self._next = -math.inf

        def digest() -> _Digests:
            sums.extend(self.checksums.compute(values, on_devices=on_devices))
            return [(x.family, x.shard, _digest(x.sums)) for x in self._ballots(sums)]

        types = _Digests, list[int]
        disputed = job.peers.agree("compare its replicas", digest, _find_disputed, types)
        outcome = self._vote(sums, disputed) if disputed else Outcome([], "", True)
        job.metrics.compared(step, time.monotonic() - start, outcome.account)
        mending = Mending(self._layout, values, self._families, sums, outcome.choices)
        if not outcome.choices:
            self._account = ""
        elif not self._act(step, outcome, mending, pieces):
            mending = Mending(self._layout, values, self._families, sums, [])
        if not (outcome.choices and outcome.has_majority):  # Else every save needs mending.
            self._next = start + (time.monotonic() - start) / job.settings.max_overhead
        return mending

    def _ballots(self, sums: Sequence[np.ndarray]) -> list[Ballot]:
        alike: dict[tuple[int, int, bytes], list[int]] = collections.defaultdict(list)
        for number, (family, table) in enumerate(zip(self._families, sums, strict=True)):
            for (shard, replica), row in zip(family.own, table, strict=True):
                alike[number, shard, row.tobytes()].append(replica)
        return [Ballot(number, n, replicas, row) for (number, n, row), replicas in alike.items()]

    def _vote(self, sums: Sequence[np.ndarray], disputed: list[int]) -> Outcome:
        members, own = self._job.members, [x for x in self._ballots(sums) if x.family in disputed]

        def judge(lists: list[list[Ballot]]) -> Outcome:
            ballots = (ballot for each in lists for ballot in each)
            return vote(ballots, self._families, self._layout.leaves, members.host_of)

        return members.peers.agree("vote on replicas", lambda: own, judge, (list[Ballot], Outcome))

    def _act(self, step: int, outcome: Outcome, mending: Mending, pieces: Sequence[Pieces]) -> bool:
        """Returns whether `pieces` are mended."""
        job, found = self._job, f"The replicas of step {step} disagree. {outcome.account}"
        if job.settings.on_replica_mismatch == "raise":
            raise ReplicaError(f"{found} Nothing was saved, and earlier saves stay. {_ADVICE}")
        is_mended, saved = True, "The majority's copy is saved"
        if not outcome.has_majority:
            saved = (
                "Where there is no majority, the copy that is named first is saved, though it may "
                "be the wrong one"
            )
        try:
            mending.mend(job.members, pieces, for_devices=job.durable.reads_devices)
        except PeerError as error:
            if outcome.has_majority:
                raise ReplicaError(
                    f"{found} Nothing was saved, because the good copy is on another host. {error} "
                    f"Allow TCP connections between the hosts, or set {ADDRESS} on each."
                ) from error
            is_mended, saved = False, "Any of the copies may be saved"
        if outcome.account != self._account:
            self._account = outcome.account
            warnings.warn(f"{found} {saved}. The live state is not mended. {_ADVICE}", stacklevel=7)
        return is_mended


def _digest(sums: bytes) -> int:
    """A polynomial in an odd number, so that it changes whenever just one of the sums does."""
    values = np.frombuffer(sums, np.uint64)
    return int(values @ np.full_like(values, 0x9E3779B97F4A7C15).cumprod())


def _find_disputed(reports: list[_Digests]) -> list[int]:
    """The families of which some shard has several digests."""
    seen: dict[tuple[int, int], int] = {}
    found = (x for report in reports for x in report)
    return sorted({family for family, n, x in found if seen.setdefault((family, n), x) != x})
