"""The checkpoints that a `Checkpointer` lists, and what Orbax's policies make of them.

As in Orbax, the list changes when a save begins, so no answer depends on how fast storage is.
"""

import dataclasses
import datetime
import math
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct
from orbax.checkpoint import v1

from perturbax.counts import whole_number
from perturbax.errors import InputError

_NEVER = 2**62  # As `full_every`, where Orbax's policy says when.
_PATCHES_PER_CHAIN, _PATCH_EVERY = 48, 8  # The latter where no interval in steps is known.


class Saved(Struct, frozen=True):
    """A step that can be loaded. Orbax's policies take it for a `PolicyCheckpointInfo`."""

    step: int
    time: datetime.datetime
    metrics: Any = None
    folder: str = ""  # Of a full checkpoint, within the directory.
    is_plain: bool = False  # Whether plain Orbax wrote it.


class Ledger(Struct, frozen=True):
    listed: tuple[Saved, ...] = ()  # The checkpoints that were asked for, in the order of saving.
    tip: Saved | None = None  # A later step that the levels can recover.

    @property
    def by_step(self) -> dict[int, Saved]:
        """In ascending order."""
        found = [*self.listed, self.tip] if self.tip else self.listed
        return {saved.step: saved for saved in sorted(found, key=lambda saved: saved.step)}

    def find_listed(self, step: int) -> Saved | None:
        return next((saved for saved in self.listed if saved.step == step), None)

    def is_before_last_listed(self, step: int) -> bool:
        return any(saved.step > step for saved in self.listed)

    def without(self, step: int) -> Self:
        tip = None if self.tip and self.tip.step == step else self.tip
        return type(self)(tuple(saved for saved in self.listed if saved.step != step), tip)

    def adding(self, saved: Saved, policy: Any) -> Self:
        """With one more checkpoint, and without those that the preservation `policy` lets go."""
        listed = [*self.without(saved.step).listed, saved]
        context = v1.training.preservation_policies.PreservationContext()
        marks = zip(listed, policy.should_preserve(listed, context=context), strict=True)
        newest = max(each.step for each in listed)
        kept = tuple(each for each, stays in marks if stays or each.step == newest)
        return type(self)(kept, self.tip if saved.step < newest else None)


@dataclasses.dataclass
class KeepListed:
    """The Manager's `keep`: its clean-up removes the checkpoints that have left the ledger."""

    steps: frozenset[int] = frozenset()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        last = {each.step: each for each in checkpoints}  # Earlier ones were overwritten.
        return [each.step in self.steps and each is last[each.step] for each in checkpoints]


@dataclasses.dataclass(frozen=True)
class Rules:
    """A `Checkpointer`'s policies and a Manager's settings, with their defaults."""

    decision: Any  # None if `full_every` alone says when.
    preservation: Any
    settings: dict[str, Any]  # The Manager's, but for `keep`.

    @classmethod
    def of(cls, decision: Any, preservation: Any, given: dict[str, Any]) -> Self:
        saving, keeping = v1.training.save_decision_policies, v1.training.preservation_policies
        settings = dict(given)
        if "keep" in settings:
            if preservation is not None:
                raise InputError("Pass either `keep` or `preservation_policy`, not both.")
            preservation = keep = settings.pop("keep")
            if not hasattr(keep, "should_preserve"):
                preservation = keeping.LatestN(None if keep is None else whole_number("keep", keep))
        if decision is None and settings.get("full_every") is None:
            decision = saving.ContinuousCheckpointingPolicy()
        _check_policy("save_decision_policy", decision, "should_save")
        _check_policy("preservation_policy", preservation, "should_preserve")

        parts: list[Any] = getattr(decision, "policies", [decision])  # Of an `AnySavePolicy`.
        continuous = (x for x in parts if isinstance(x, saving.ContinuousCheckpointingPolicy))
        targets = [x.target_interval_steps for x in continuous if x.target_interval_steps]
        if len(targets) > 1:
            raise InputError("Give `target_interval_steps` to one policy at most.")
        if preservation is None and targets:
            both = [keeping.LatestN(2), keeping.EveryNSteps(targets[0])]
            preservation = keeping.AnyPreservationPolicy(both)
        if settings.get("full_every") is None:
            settings["full_every"] = _NEVER
            if settings.get("policy") is not None and settings.get("patch_every") is None:
                fixed = (x.interval for x in parts if isinstance(x, saving.FixedIntervalPolicy))
                interval = min(fixed, default=_PATCH_EVERY * _PATCHES_PER_CHAIN)
                settings["patch_every"] = math.ceil(interval / _PATCHES_PER_CHAIN)
        return cls(decision, preservation or keeping.PreserveAll(), settings)

    @property
    def has_levels(self) -> bool:
        """Whether anything is saved between full checkpoints."""
        return any(self.settings.get(name) is not None for name in ("policy", "local_dir"))

    @property
    def has_full_every(self) -> bool:
        return self.settings["full_every"] != _NEVER

    def wants(
        self, step: int, earlier: Sequence[Saved], writing: int | None, is_preempted: bool
    ) -> bool:
        """Whether the save decision policy asks for a checkpoint.

        Args:
            writing: The step of the checkpoint that is being written, if one is.
        """
        if self.decision is None:
            return False
        context = v1.training.save_decision_policies.DecisionContext(
            is_saving_in_progress=writing is not None,
            in_progress_step=writing,
            reached_preemption=is_preempted,
            multiprocessing_options=v1.options.MultiprocessingOptions().v0(),
            cancel_in_progress_save=lambda: None,  # The next save waits for it instead.
        )
        return bool(self.decision.should_save(Saved(step, now()), list(earlier), context=context))


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def at(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)


def _check_policy(name: str, policy: Any, method: str) -> None:
    if policy is not None and not callable(getattr(policy, method, None)):
        raise InputError(f"`{name}` is {policy!r}. Pass one of Orbax's, which have `{method}`.")
