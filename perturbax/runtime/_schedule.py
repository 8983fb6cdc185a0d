"""What is due at each step. All ranks work it out alike, without a word."""

import dataclasses
from typing import NamedTuple

from perturbax.durable import patience
from perturbax.runtime._settings import ManagerSettings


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

    @property
    def anything(self) -> bool:
        return self.full or self.patch or self.snapshot


@dataclasses.dataclass
class Schedule:
    settings: ManagerSettings
    restored: int | None = None  # The step of the last `restore`, unless it found nothing.
    reached: int = -1  # The last step that the run is known to have got to.
    last: int | None = None  # The step of the last `save` since that `restore`.

    def restart(self, restored: int | None, reached: int) -> None:
        self.restored, self.reached, self.last = restored, reached, None

    def due(self, step: int, *, force: bool = False, ending: bool = False) -> Due:
        """A level is due when `step` reaches or passes a multiple of its interval.

        Args:
            force: The script wants a full checkpoint.
            ending: So does a preemption notice. Like a restart's, that one does not count.
        """
        settings, last = self.settings, self.last
        before = self.restored if last is None else last

        def passes(interval: int) -> bool:
            return before is None or step // interval > before // interval

        is_break = force or ending or last is None or step < last
        counts = force or passes(settings.full_every)
        full = is_break or counts
        patch = not full and settings.policy is not None and passes(settings.patch_every)
        snapshot = settings.local_dir is not None and (is_break or passes(settings.snapshot_every))
        follows = step - 1 if last is not None or before is None else min(step - 1, before)
        rolls_back = full and self.reached > (step if follows == step - 1 else follows)
        return Due(step, full, patch, snapshot, follows, counts, rolls_back, step == before)

    def describe_rollback(self, due: Due, reached: int) -> str:
        cause = f", since step {due.follows} was restored" if due.step > due.follows + 1 else ""
        return (
            f"Saving step {due.step} rolls the run back from step {reached}{cause}. What came "
            f"after step {due.follows} is set aside: `restore(..., step=)` still loads its "
            f"checkpoints and patches, until {patience(self.settings.keep)} more have fallen due."
        )

    def saved(self, step: int) -> None:
        self.last = self.reached = step
