"""Orbax's policies and context, as a `Checkpointer` follows them."""

import contextvars
import dataclasses
import datetime
import os
from collections.abc import Sequence
from typing import Any, Self

from orbax.checkpoint import v1

from perturbax.errors import InputError
from perturbax.manager import ManagerSettings

_saving, _keeping = v1.training.save_decision_policies, v1.training.preservation_policies


@dataclasses.dataclass(frozen=True)
class Policies:
    """When a checkpoint is due, which ones stay, and what the engine does in between."""

    decision: Any
    preservation: Any  # None keeps all.
    settings: ManagerSettings
    keeps_newest: bool  # Whatever `preservation` says. Patches and `full_every` go on from it.

    @classmethod
    def of(cls, decision: Any, preservation: Any, given: dict[str, Any]) -> Self:
        """`given` are a Manager's settings. `full_every` and `keep` become policies."""
        _check_policy("save_decision_policy", decision, "should_save")
        _check_policy("preservation_policy", preservation, "should_preserve")
        if "keep" in given and preservation is not None:
            raise InputError("Pass either `keep` or `preservation_policy`, not both.")
        if given.get("local_dir") is not None:
            given = given | {"local_dir": os.fspath(given["local_dir"])}
        settings = ManagerSettings(**given, fulls_fall_due=False)

        parts = [] if decision is None else list(getattr(decision, "policies", [decision]))
        every = settings.full_every
        if every is not None:
            own = _policy_for(every)
            decision = own if decision is None else _saving.AnySavePolicy([decision, own])
        else:
            fixed = (x.interval for x in parts if isinstance(x, _saving.FixedIntervalPolicy))
            every = min(fixed, default=None)

        continuous = (x for x in parts if isinstance(x, _saving.ContinuousCheckpointingPolicy))
        targets = [x.target_interval_steps for x in continuous if x.target_interval_steps]
        if len(targets) > 1:
            raise InputError("At most one policy may have `target_interval_steps`.")
        if isinstance(settings.keep, int):
            preservation = _keeping.LatestN(settings.keep)
        elif settings.keep != "auto":
            preservation = settings.keep
        elif preservation is None and targets:
            both = [_keeping.LatestN(2), _keeping.EveryNSteps(targets[0])]
            preservation = _keeping.AnyPreservationPolicy(both)
        return cls(
            decision or _saving.ContinuousCheckpointingPolicy(),
            None if isinstance(preservation, _keeping.PreserveAll) else preservation,
            dataclasses.replace(settings, full_every=every),
            any(given.get(x) is not None for x in ("keep", "full_every", "policy", "local_dir")),
        )

    @property
    def has_levels(self) -> bool:
        """Whether anything is saved between checkpoints."""
        return len(self.settings.intervals) > 1

    def wants(
        self, step: Any, earlier: Sequence[Any], writing: int | None, is_preempted: bool
    ) -> bool:
        """Whether a checkpoint is due.

        Args:
            step: Like each of `earlier`, it has a `step` and a `time`.
            writing: The step of the checkpoint that is being written, if one is.
        """
        context = _saving.DecisionContext(
            is_saving_in_progress=writing is not None,
            in_progress_step=writing,
            reached_preemption=is_preempted,
            multiprocessing_options=v1.options.MultiprocessingOptions().v0(),
            cancel_in_progress_save=lambda: None,  # The next save waits for it instead.
        )
        return bool(self.decision.should_save(step, list(earlier), context=context))

    def preserves(self, checkpoints: Sequence[Any]) -> Sequence[bool]:
        if self.preservation is None:
            return [True] * len(checkpoints)
        context = _keeping.PreservationContext()
        return self.preservation.should_preserve(checkpoints, context=context)


@dataclasses.dataclass(frozen=True)
class _EverySteps:
    """Saves a run's first step, and then the first at or after each multiple of `interval`."""

    interval: int

    def should_save(self, step: Any, previous_steps: Sequence[Any], *, context: Any) -> bool:
        if not previous_steps:
            return True
        last = max(each.step for each in previous_steps)
        return step.step // self.interval > last // self.interval


def _policy_for(every: int | datetime.timedelta) -> Any:
    if isinstance(every, int):
        return _EverySteps(every)
    seconds: Any = every.total_seconds()
    return _saving.ContinuousCheckpointingPolicy(minimum_interval_secs=seconds)


def _check_policy(name: str, policy: Any, method: str) -> None:
    if policy is not None and not callable(getattr(policy, method, None)):
        raise InputError(f"`{name}` is {policy!r}. Pass one of Orbax's, which have `{method}`.")


def active_context(default: Any = None) -> Any:
    """A copy of the context of the innermost `with ocp.Context()` block, or else of `default`.

    Raises:
        NotImplementedError: It has an option that cannot be honoured.
    """
    return checked_context(_entered_context() or default)


def checked_context(given: Any) -> Any:
    """A copy. Options that change what is saved or loaded are refused; those for speed are moot."""
    context = v1.Context(given)
    if options := _unsupported_in(context):
        raise NotImplementedError(
            f"px.Checkpointer does not support the context's {', '.join(options)} for one call. "
            "Leave it at its default, or give the context to the constructor."
        )
    return context


def find_unsupported(context: Any, step_name_format: Any) -> str:
    """The names of a constructor's options that only Orbax's own class can follow, if any."""
    context = v1.Context(context or _entered_context())
    options = _unsupported_in(context)
    if not context.array.saving.use_ocdbt:
        options.append("`array.saving.use_ocdbt`")
    if step_name_format is not None and step_name_format.build_name(7) != "7":
        options.append("`step_name_format`")
    return ", ".join(options)


def _entered_context() -> Any:
    values = contextvars.copy_context().values()
    return next((value for value in values if isinstance(value, v1.Context)), None)


def _unsupported_in(context: Any) -> list[str]:
    saving, ranks = context.array.saving, context.multiprocessing
    is_set = {
        "array.saving.storage_options.dtype": saving.storage_options.dtype is not None,
        "array.saving.scoped_storage_options_creator": saving.scoped_storage_options_creator,
        "array.loading.enable_padding_and_truncation": (
            context.array.loading.enable_padding_and_truncation
        ),
        "multiprocessing.primary_host": ranks.primary_host != 0,
        "multiprocessing.active_processes": ranks.active_processes is not None,
        "deletion.gcs_deletion_options.todelete_full_path": (
            context.deletion.gcs_deletion_options.todelete_full_path
        ),
        "file.path_permission_mode": context.file.path_permission_mode is not None,
        "checkpoint_layout": context.checkpoint_layout.name not in ("ORBAX", "AUTO"),
    }
    return [f"`{name}`" for name, value in is_set.items() if value]
