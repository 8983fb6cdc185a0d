"""What a recovery is asked for, and what rank 0 decides that all ranks are to read."""

import dataclasses

from msgspec import Struct

from perturbax.durable import (
    Plain,
    Route,
    Tail,
)
from perturbax.formats import Allow, Counters, Generation, Name, PlacementRule, Stamp
from perturbax.runtime._extra import decode_extra
from perturbax.runtime._report import Report, Source
from perturbax.snapshots import Servers


@dataclasses.dataclass(frozen=True)
class RestoreRequest:
    """What `restore` or `load` was asked for."""

    step: int | None
    exact: bool
    has_policy: bool
    patch_every: int | None  # None if it is no fixed number of steps.
    allow_cast: bool = False
    allow_missing: bool = False
    allow_unused: bool = False
    is_load: bool = False  # Whether it only reads: then finding nothing is an error.
    is_lossless: bool = False  # Whether its policy, and not `exact`, rules out the approximate.

    @property
    def allow(self) -> Allow:
        return Allow(self.allow_cast, self.allow_missing, self.allow_unused)

    @property
    def approximate(self) -> bool:
        return self.has_policy and not (self.exact or self.is_lossless)


class Ticket(Struct):
    """What a rank needs in order to read one generation of snapshots."""

    generation: Generation
    rule: PlacementRule
    servers: Servers
    counters: Counters
    durable: Name | None
    retake: int  # The number that a new snapshot of the same state gets.


class Decision(Struct, kw_only=True):
    """What all ranks are to read, and what to report if that works."""

    source: Source
    stamp: Stamp
    exact: bool = True
    route: Route | None = None
    ticket: Ticket | None = None
    plain: Plain | None = None
    has_fallback: bool = False  # Whether a checkpoint of our own can stand in for the plain one.
    num_ranks: int = 0
    extras: tuple[str, ...] = ()  # As in a record.
    lost_hosts: tuple[str, ...] = ()
    lost_fraction: float = 0.0
    stale_steps: int = 0
    reached: int = -1  # The step that the run would have gone on from, had no `step` been given.
    last_steps: dict[str, int] = {}  # The newest of each level that is not set aside.
    tail: Tail | None = None  # The chain that the job may go on with.
    num_silent: int = 0  # The jobs since the one that saved, which left nothing of use.
    damage: list[str] = []
    cautions: list[str] = []

    @property
    def is_tainted(self) -> bool:
        """Whether this recovery or an earlier one of the run is approximate."""
        return self.stamp.ever_approximate or not self.exact

    def extras_of(self, ranks: range) -> tuple[str, ...]:
        """What these ranks of the job that saved had passed, as JSON."""
        return tuple(self.extras[rank % len(self.extras)] for rank in ranks)

    def has_extra_for(self, size: int) -> bool:
        """Whether it is clear which `extra` each rank of a job of this size is to get."""
        return self.num_ranks == size or len(set(self.extras)) == 1

    def report(self, rank: int, size: int) -> Report:
        extras = tuple(map(decode_extra, self.extras_of(range(self.num_ranks))))
        return Report(
            self.stamp.step,
            self.source,
            self.lost_hosts,
            self.lost_fraction,
            self.stale_steps,
            self.is_tainted,
            extra=extras[rank % len(extras)] if self.has_extra_for(size) else None,
            extras=extras,
            lossless=self.source == "patches" and self.exact,
        )
