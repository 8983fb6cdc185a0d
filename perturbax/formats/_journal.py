"""What a run remembers beside its states: incidents, skips, its last trouble, a watched metric."""

import dataclasses
import math
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from perturbax.formats._capture import Stamp
from perturbax.formats._fields import Count

Kind = Literal["death", "hang", "preemption", "bad replica", "damaged file", "rollback", "skip"]
Span = tuple[Count, Count]  # The first step and the last.

# Steps that the first window of skips takes before the trouble and after it. Each further one
# takes twice and four times as many.
_BEFORE, _AFTER = 8, 32
_NEAR = 100  # A state that a replay has failed from is tried again only if it is so much older.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Incident:
    """Something that went wrong in a run, and what it cost.

    Attributes:
        time: When it struck, in seconds since 1970.
        step: The step that the run had reached. Of a skip, the first that is passed over.
        kind: "death", "hang", "preemption", "bad replica", "damaged file", "rollback" or "skip".
        hosts: Those that failed or were to blame, as far as that is known.
        cause: In words; empty if it is not known.
        source: Where the run went on from, as in a `Report`. None if it needed no recovery, or
            has had none yet.
        steps_lost: Those that had to be done again, or that are skipped.
        seconds_lost: From the save that it went back to until the next, less what earlier
            incidents had lost of that time.
        is_estimate: Whether nothing witnessed a death, so that `time`, `step` and `steps_lost`
            are only what is likely.
        is_exact: Whether the recovery gave the very bits that were saved.
        iteration_cost: After an approximate recovery of a watched run: the steps that the metric
            took to come back to where it had been, or 0 if they were 8 or fewer. None until it has.
    """

    time: Annotated[float, Meta(ge=0, le=1e11)]
    step: Count
    kind: Kind
    hosts: tuple[str, ...] = ()
    cause: str = ""
    source: str | None = None
    steps_lost: Count = 0
    seconds_lost: float = 0.0
    is_estimate: bool = False
    is_exact: bool = True
    iteration_cost: Count | None = None


class LogEntry(Struct, frozen=True):
    """A job that sees its end coming *opens* an incident, and the one that recovers *closes* it."""

    incident: Incident
    role: Literal["whole", "opens", "closes"] = "whole"
    lost_since: float = 0.0  # When the `seconds_lost` began.


class Trouble(Struct, frozen=True, kw_only=True):
    """The verdict on a run's last stretch of divergence.

    Attributes:
        cause: In words.
        suspects: The steps whose batches may be to blame.
        back_to: The newest step that a recovery may take.
        tries: The rollbacks that the stretch has called for, this one included. 0 if it is by hand.
        is_vague: Whether it was found by a look that was not made after every step.
        is_mild: Whether the metric stayed within a few times its level, as it would on new data.
        window: The steps that are skipped for this stretch.
        token: What the saves of a job carry that has restored under this verdict.
        epoch: Of the newest writer at the time,
        noticed: and the step that it had reached, if it gave the verdict.
    """

    cause: str
    suspects: Span
    back_to: int
    tries: Count = 1
    is_vague: bool = False
    is_mild: bool = False
    window: Span | None = None
    token: str = ""
    epoch: str = ""
    noticed: Count | None = None

    @property
    def reach(self) -> int:
        """The last step at which trouble is this one again. Skips put off what the model causes."""
        first, last = self.suspects
        if self.window:
            return self.window[1] + first - self.window[0] + _AFTER
        return last + 2 * _BEFORE if self.tries else -1

    @property
    def surroundings(self) -> range:
        """Where to look after every step: from the last call before the trouble, or its window."""
        first, last = self.suspects
        start = self.window[0] - (last - first) if self.window else first
        return range(start - 1, self.reach + 1)

    def is_over_with(self, epoch: str, stamp: Stamp) -> bool:
        """Whether a save shows that the run has gone on: from a rollback, or by choice without."""
        if epoch == self.epoch:
            return self.noticed is not None and stamp.step >= self.noticed
        return epoch > self.epoch and stamp.verdict in (None, self.token)


class Healing(Struct, frozen=True):
    """What every job of a run must know in order not to run into old trouble."""

    skips: tuple[Span, ...] = ()  # In order, and apart.
    trouble: Trouble | None = None
    new_data: tuple[Count, ...] = ()  # The steps at which the detector starts afresh.

    def with_skip(self, span: Span) -> Self:
        merged: list[Span] = []
        for first, last in sorted([*self.skips, span]):
            if merged and first <= merged[-1][1] + 1:
                first, last = merged[-1][0], max(last, merged.pop()[1])
            merged.append((first, last))
        return replace(self, skips=tuple(merged))

    def after(self, new: Trouble, restored: int) -> Self:
        """With a new verdict. The first time the steps are replayed, and after that skipped.

        Args:
            restored: The step that the job which met it had started from.

        >>> trouble = Trouble(cause="NaN", suspects=(500, 500), back_to=499)
        >>> healing = Healing().after(trouble, 0)
        >>> healing.skips, healing.after(trouble, 450).skips
        ((), ((492, 532),))
        >>> healing.after(trouble, 450).trouble.back_to
        449
        """
        old, (first, last) = self.trouble, new.suspects
        if old is None or new.is_vague or first > old.reach:
            return replace(self, trouble=new)
        new = replace(new, tries=old.tries + 1)
        if old.window and old.is_mild and new.is_mild and last == old.window[1] + 1:
            return self._with_new_data(new, old.suspects[1], old.window)
        growth = 2 ** min(old.tries - 1, 12)
        first = min(first, old.suspects[0]) if old.window else first
        window = max(first - growth * _BEFORE, 0), last + growth**2 * _AFTER
        is_near = first - _NEAR <= restored <= old.back_to
        back_to = min(new.back_to, window[0] - 1, restored - 1 if is_near else last)
        fields = {"suspects": (first, last), "back_to": back_to, "window": window}
        return replace(self.with_skip(window), trouble=replace(new, **fields))

    def _with_new_data(self, new: Trouble, step: int, window: Span) -> Self:
        """A state that has seen none of the batches from `step` on does as badly on later ones."""
        parts = ([(a, min(b, window[0] - 1)), (max(a, window[1] + 1), b)] for a, b in self.skips)
        skips = tuple((a, b) for pair in parts for a, b in pair if a <= b)
        trouble = replace(new, suspects=(step, step), back_to=window[0] - 1)
        return replace(self, skips=skips, trouble=trouble, new_data=(*self.new_data, step))


class Trace(Struct):
    """A watched metric over wall time, rollbacks included, in a bounded number of points."""

    name: str
    # Each has a time, a step and the highest of `stride` values; None if one was not finite.
    points: list[tuple[float, Count, float | None]] = []
    stride: Annotated[int, Meta(ge=1)] = 1
    filled: Count = 0  # The values in the last point, unless it is full.
    costs: list[tuple[Count, Count]] = []  # Of approximate recoveries, each after its step.

    def add(self, time: float, step: int, value: float, most: int = 2000) -> None:
        point = round(time, 3), step, value if math.isfinite(value) else None
        self.points.append(_higher(self.points.pop(), point) if self.filled else point)
        self.filled = (self.filled + 1) % self.stride
        if not self.filled and len(self.points) >= most:
            self.points = list(map(_higher, self.points[::2], self.points[1::2]))
            self.stride *= 2


def _higher(a: tuple, b: tuple) -> tuple[float, int, float | None]:
    return a if a[2] is None or (b[2] is not None and a[2] > b[2]) else b
