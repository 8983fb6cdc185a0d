"""What is due at each step. All ranks work it out alike, from the step and their last meeting."""

import dataclasses
from typing import Literal, NamedTuple

from perturbax.durable import patience
from perturbax.runtime._settings import Interval, ManagerSettings


class Due(NamedTuple):
    """What one call of `save` is to do."""

    step: int
    full: bool
    patch: bool
    snapshot: bool
    follows: int  # The last step of the run so far that stays live.
    counts: bool  # Whether a full checkpoint counts towards `keep`: a restart's does not.
    rolls_back: bool = False  # Whether it abandons steps other than its own.
    repeats: bool = False  # Whether the step is the one that was last saved or restored.
    cause: Literal["due", "forced", "notice"] = "due"

    @property
    def anything(self) -> bool:
        return self.full or self.patch or self.snapshot


@dataclasses.dataclass
class Schedule:
    settings: ManagerSettings
    restored: int | None = None  # The step of the last `restore`, unless it found nothing.
    reached: int = -1  # The last step that the run is known to have got to.
    last: int | None = None  # The step of the last `save` since that `restore`.
    may_patch: bool = False  # Whether the first save may go on with the chain that was restored.
    is_changed: bool = False  # Whether what was restored is not what was saved.
    owes_full: bool = False  # Whether one that fell due before the restart was never finished.
    is_hidden: bool = False  # Whether the newest was committed, but never shown to plain Orbax.
    called: frozenset[str] = frozenset()  # What is due by the clock, until it is saved.

    def restart(
        self,
        restored: int | None,
        reached: int,
        *,
        last_full: int | None = None,
        is_changed: bool = False,
        is_hidden: bool = False,
    ) -> None:
        """`last_full` is the newest full checkpoint's step, if there is a chain to go on with."""
        self.restored, self.reached, self.last = restored, reached, None
        self.may_patch, self.is_changed = last_full is not None, is_changed
        self.owes_full = self.may_patch and _passes(self.settings.full_every, last_full, reached)
        self.is_hidden, self.called = is_hidden, frozenset()

    def due(self, step: int, *, force: bool = False, ending: bool = False) -> Due:
        """A level is due when `step` reaches or passes a multiple of its interval, or is `called`.

        Args:
            force: The script wants a full checkpoint.
            ending: So does a preemption notice. Like a restart's, that one does not count.
        """
        last, called = self.last, self.called
        before = self.restored if last is None else last
        levels = {
            level
            for level, interval in self.settings.intervals.items()
            if before is None or level in called or _passes(interval, before, step)
        }
        goes_on = last is None and self.may_patch and before is not None and step > before
        is_break = force or ending or (not goes_on if last is None else step < last)
        is_later = last is not None and step > last
        counts = force or (self.owes_full and is_later) or "full" in levels
        # A clean-up shows the hidden one. That has counted already, so this one must not.
        full = is_break or counts or (self.is_hidden and is_later)
        patch = not full and (goes_on or "patch" in levels)
        snapshot = self.settings.local_dir is not None
        snapshot &= is_break or goes_on or "snapshot" in levels
        follows = step - 1 if last is not None or before is None else min(step - 1, before)
        rolls_back = full and self.reached > (step if follows == step - 1 else follows)
        repeats = step == before and not (last is None and self.is_changed)
        cause = "notice" if ending else "forced" if force else "due"
        return Due(step, full, patch, snapshot, follows, counts, rolls_back, repeats, cause)

    def describe_rollback(self, due: Due, reached: int) -> str:
        cause = f", since step {due.follows} was restored" if due.step > due.follows + 1 else ""
        return (
            f"Saving step {due.step} rolls the run back from step {reached}{cause}. What came "
            f"after step {due.follows} is set aside: `restore(..., step=)` still loads its "
            f"checkpoints and patches, until {patience(self.settings.keep)} more have fallen due."
        )

    def saved(self, step: int, *, in_full: bool) -> None:
        self.last = self.reached = step
        self.owes_full &= not in_full
        self.is_hidden &= not in_full
        self.called = frozenset()


def _passes(interval: Interval, before: int | None, step: int) -> bool:
    return isinstance(interval, int) and step // interval > (before or 0) // interval
