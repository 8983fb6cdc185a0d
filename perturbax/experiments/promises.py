"""What the soak test's job has said is safe, and so what every restore must come back with."""

import dataclasses
from collections.abc import Collection
from typing import Any

from perturbax.errors import PerturbaxError
from perturbax.experiments._soak_worker import FULL_EVERY, KEEP, PATCH_EVERY

Event = dict[str, Any]


class SoakError(PerturbaxError):
    """A promise was broken."""


@dataclasses.dataclass
class Promises:
    tolerate: int
    full: int = 0  # The last step with a full checkpoint,
    durable: int = 0  # with that or a patch,
    snapshot: int | None = None  # and with a snapshot on every host.
    wiped: set[str] = dataclasses.field(default_factory=set)  # Since that snapshot.
    last_due: int | None = None  # The last full checkpoint that was not a restart's.
    has_rolled_back: bool = False  # Since that one.
    committed_by: int = -1  # The last life to commit. What earlier ones did after that is void.
    went_on_from: int = -1  # If that life has added patches alone: the step that it restored.
    restored: int = 0
    reader_saw_one: bool = False

    def note(self, event: Event) -> None:
        """Take in an event of the job's current life, or of the reader."""
        if "read" in event:
            _check_state(event, event["read"])
            if self.reader_saw_one and event["source"] == "fresh":
                raise SoakError("Lost commit: a reader of the live run was told that it is fresh")
            self.reader_saw_one = event["source"] != "fresh"
        elif "restored" in event:
            self._check(event)
            self.restored = event["restored"]
            self.durable = min(self.durable, self.restored)  # The rest is about to be abandoned.
        elif "rolled_back" in event:
            _check_state(event, step := event["rolled_back"])
            self.restored, self.full, self.durable, self.snapshot = step, step, step, None
            self.has_rolled_back = True
        elif "saved" in event:
            self._note_save(event)

    def check_kept(self, steps: Collection[int]) -> None:
        """No run of crashes and no rollback takes away the last checkpoint that fell due.

        Only `KEEP` more of them do, whose commits the job may have died too soon to report.
        One that makes up for an interrupted checkpoint lies later in the same interval.
        """
        if self.last_due is None or self.last_due in steps:
            return
        intervals, own = {step // FULL_EVERY for step in steps}, self.last_due // FULL_EVERY
        if sum(each > own or self.has_rolled_back for each in intervals) < KEEP:
            raise SoakError(f"Lost commit: the full checkpoint of step {self.last_due} is gone")

    def _note_save(self, event: Event) -> None:
        self.full = max(self.full, event["full"])
        self.durable = max(self.durable, event["full"], event["patch"])
        if event["patch"] >= 0:
            self.committed_by, self.went_on_from = event["life"], self.restored
        if event["full"] >= 0:
            self.committed_by, self.went_on_from = event["life"], -1
            if event["full"] % FULL_EVERY == 0 and event["full"] == self.full:
                self.last_due, self.has_rolled_back = self.full, False
        if event["saved"] - 1 > self.restored:  # A `save` returns once the one before is whole.
            self.snapshot, self.wiped = max(self.snapshot or 0, event["saved"] - 1), set()

    def _check(self, event: Event) -> None:
        step, exact = event["restored"], event["exact"]
        found = _check_state(event, step)
        if step < max(self.full, self.durable - PATCH_EVERY * exact):
            raise SoakError(f"Lost commit: step {self.durable} was durable, but {found} came back")
        if event["saved_by"] < self.committed_by and step > self.went_on_from:
            raise SoakError(f"Wrong state: {found} had been abandoned")
        if len(self.wiped) > self.tolerate:
            self.snapshot = None
        elif self.snapshot and not (exact and step >= self.snapshot):
            raise SoakError(f"Lost snapshot: step {self.snapshot} had one, but {found} came back")


def _check_state(event: Event, step: int) -> str:
    found = f"step {step} from {event['source']}"
    if event["wrong"]:
        raise SoakError(f"Wrong state: {', '.join(event['wrong'])} of {found}")
    if event["damage"]:
        raise SoakError(f"An accident left damage behind, found on restoring {found}")
    return found
