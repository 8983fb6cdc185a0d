"""What a recovery tells the script."""

import dataclasses
from typing import Any, Literal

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
        missing: The paths of the leaves that were not saved, and kept the template's value.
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
        line = f"step {self.step} from {self.source} ({'exact' if self.exact else 'approximate'})"
        if self.lost_hosts:
            line += f"; lost {', '.join(self.lost_hosts)}"
        if self.source == "partial":
            line += f"; {self.lost_fraction:.0%} of the state is {self.stale_steps} steps stale"
        for what, paths in ("missing", self.missing), ("unused", self.unused), ("cast", self.cast):
            if paths:
                line += f"; {len(paths)} {'leaf' if len(paths) == 1 else 'leaves'} {what}"
        return line
