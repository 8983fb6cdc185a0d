"""Saves that succeed, but will not do what the script seems to expect. Each is said once."""

import contextlib
import logging
import time
import warnings
from collections.abc import Mapping

import jax
import numpy as np

from perturbax.errors import InputError
from perturbax.formats import Allow, Schema, match_template
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.schedule import Interval, Level, Plan
from perturbax.state import Arrays, StateLayout

_log = logging.getLogger("perturbax")
_LEAST_PAUSES = 3  # And a second in all, before their share of the time is judged.


def _identify(state: PyTree) -> set[int]:
    return {id(x) for x in jax.tree.leaves(state) if isinstance(x, jax.Array | np.ndarray)}


class Advice:
    """Compares what is saved with the last template, and with what `keep` needs."""

    def __init__(self, *, ranks_by_metrics: bool) -> None:
        self._misses_metrics = ranks_by_metrics
        self._full_has_metrics = False
        self._template: tuple[Leaf, ...] = ()
        self._strings: dict[str, str] = {}
        self._checked: tuple[Leaf, ...] | None = None
        self._returned: set[int] = set()
        self._began: float | None = None
        self._pauses, self._paused, self._may_warn = 0, 0.0, True

    def restored(self, template: Arrays, *, allow_cast: bool) -> None:
        """Note the template, which a restart of the script will pass again."""
        self._template = () if allow_cast else template.leaves
        self._strings, self._checked = dict(template.strings), None

    def returned(self, state: PyTree) -> None:
        """Note what `restore` returns."""
        self._returned = _identify(state)

    def saving_restored_step(self, step: int, state: PyTree) -> None:
        if (
            self._returned
            and self._returned.isdisjoint(_identify(state))
            and not jax.process_index()
        ):
            _log.warning(
                "Step %d was just restored, and is saved with other arrays. If those have been "
                "trained, each restart will repeat a batch: pass `save` the number of steps done, "
                "which is `i + 1` in a loop that counts from 0.",
                step,
            )

    def saved(
        self, plan: Plan, layout: StateLayout, strings: Mapping[str, str], *, has_metrics: bool
    ) -> None:
        if plan.reason:
            self._full_has_metrics = has_metrics
        for path, text in strings.items():
            if self._strings.get(path, text) != text:
                _log.warning(
                    "state%s is %r, but strings are not saved: a restart takes the template's %r. "
                    "Pass it to `save` as `extra`.",
                    *(path, text, self._strings.pop(path)),
                )
        if layout.leaves is not self._checked:
            self._checked = layout.leaves
            self._check_dtypes(plan.step, layout.schema)

    def passed_over_metrics(self, step: int) -> None:
        """Note metrics at a step without a full checkpoint. That is fine if those get theirs."""
        if self._misses_metrics and not self._full_has_metrics:
            self._misses_metrics = False
            _log.warning(
                "Step %d has metrics but no full checkpoint, so `keep` cannot choose it. Pass "
                "force=True with them, or pass them at the multiples of `full_every`.",
                step,
            )

    def paused(self, seconds: float, intervals: Mapping[Level, Interval]) -> None:
        """Note a save. A process's first is no guide to the rest."""
        if not (given := [f"{level}_every={x}" for level, x in intervals.items() if x]):
            return
        now = time.monotonic()
        if self._began is None:
            self._began = now
            return
        self._pauses, self._paused = self._pauses + 1, self._paused + seconds
        share = self._paused / max(now - self._began, seconds, 1e-9)
        if self._pauses >= _LEAST_PAUSES and self._paused >= 1 and share > 0.1 and self._may_warn:
            self._may_warn = False
            _log.warning(
                "Saving has taken %.0f%% of this job's time, with %s. Save less often, or leave "
                "out all intervals, and they are chosen to take at most `max_overhead`.",
                *(100 * share, ", ".join(given)),
            )

    def _check_dtypes(self, step: int, schema: Schema) -> None:
        template, changes = self._template, []
        with contextlib.suppress(InputError):  # The script has changed more than dtypes.
            match = match_template(template, (), schema, Allow(True, True, True), "")
            saved = ((template[i], schema.leaves[match.sources[i] or 0]) for i in match.cast)
            changes = [f"state{old.path} is {new.dtype} but was {old.dtype}" for old, new in saved]
        if changes:
            self._template = ()
            more = f", and {len(changes) - 3} more leaves differ" if len(changes) > 3 else ""
            warnings.warn(
                f"Step {step} is saved with other dtypes than the template given to `restore`, so "
                f"a restart will refuse it: {'; '.join(changes[:3])}{more}. Give the first state "
                "the dtypes that a step returns, or pass allow_cast=True to `restore`.",
                stacklevel=6,
            )
