"""What a recovery is asked for, what rank 0 decides, and what the script is told."""

import dataclasses
from typing import Any, Literal

from msgspec import Struct

from perturbax.catalog import Tail
from perturbax.formats import (
    Allow,
    Counters,
    Generation,
    Healing,
    Name,
    PlacementRule,
    Rename,
    Stamp,
)
from perturbax.saves import Plain, Route
from perturbax.snapshots import Servers
from perturbax.state import decode_extra

Source = Literal["local", "checksums", "partial", "patches", "full", "fresh"]


@dataclasses.dataclass(frozen=True)
class Report:
    """Where a restored state came from. All ranks get the same, but for `extra`.

    Attributes:
        step: The step that the state belongs to. Go on from here.
        source: "local" (snapshots), "checksums" (snapshots, some of them decoded), "partial"
            (snapshots, and the running checkpoint for the rest), "patches" (the running
            checkpoint), "full" (a full checkpoint) or "fresh" (nothing was ever saved).
        lost_hosts: The hosts whose snapshots are gone.
        lost_fraction: The share of the state's bytes that came from durable storage in a partial
            recovery.
        stale_steps: How many steps older than `step` that share is.
        ever_approximate: Whether this recovery or an earlier one of the run was approximate.
        extra: What this rank passed to `save`. If the job has changed size: what all ranks
            passed, or None if that differed. For plain Orbax: the JSON items, by their names.
        extras: What every rank passed, by the rank that it had.
        lossless: Whether the state came from patches that keep every bit.
        missing: The paths of the leaves that kept the template's value.
        unused: The paths of the leaves that were saved, and not read.
        cast: The paths of the leaves that were converted to the template's type.
    """

    step: int
    source: Source
    lost_hosts: tuple[str, ...] = ()
    lost_fraction: float = 0.0
    stale_steps: int = 0
    ever_approximate: bool = False
    extra: Any = None
    extras: tuple[Any, ...] = ()
    lossless: bool = False
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    cast: tuple[str, ...] = ()

    @property
    def exact(self) -> bool:
        """Whether the source had the very bits that were passed to `save`."""
        return self.lossless or self.source not in ("partial", "patches")

    def __str__(self) -> str:
        if self.source == "fresh":
            return "nothing, so the run starts afresh"
        line = f"step {self.step} from {self.source} ({'exact' if self.exact else 'approximate'})"
        if self.lost_hosts:
            line += f"; lost {', '.join(self.lost_hosts)}"
        if self.source == "partial":
            line += f"; {self.lost_fraction:.0%} of the state is {self.stale_steps} steps stale"
        for what, paths in ("missing", self.missing), ("unused", self.unused), ("cast", self.cast):
            if paths:
                line += f"; {len(paths)} {'leaf' if len(paths) == 1 else 'leaves'} {what}"
        return line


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
    rename: Rename = None
    is_copy: bool = False  # Whether even the items that cannot be read are taken along.
    max_rollbacks: int | None = None  # After more, a job refuses to go on.

    @property
    def allow(self) -> Allow:
        """A job that restores goes on to save its leaves' new names, and restarts as it began."""
        flags = self.allow_cast, self.allow_missing, self.allow_unused
        return Allow(*flags, self.rename, new_names=not self.is_load)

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
    last_full: tuple[int, float] | None = None  # The step and time of the newest full checkpoint.
    num_silent: int = 0  # The jobs since the one that saved, which left nothing of use.
    healing: Healing = Healing()
    is_healing: bool = False  # Whether it goes back for a verdict.
    is_chosen: bool = False  # Whether its step was asked for.
    has_ended: bool = True  # As in a `History`.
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
