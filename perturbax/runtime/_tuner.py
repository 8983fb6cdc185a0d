"""Rank 0's choice of the automatic intervals, kept up to date with what the ranks measure."""

import logging
import math
from collections.abc import Mapping
from datetime import timedelta

from perturbax.bounds.pace import Measured, Pace, PatchCosts, choose_pace, show_time
from perturbax.checkpoint.policy import settings_of
from perturbax.formats import Tally
from perturbax.runtime._account import estimate_failures
from perturbax.runtime._settings import ManagerSettings

_log = logging.getLogger("perturbax")
_CHANGE, _NEWS = 1.2, 2.0  # By what factor a figure must change for a new plan; for a new log line.
# Assumed of a level until it has been timed: seconds, and bytes a second.
_LATENCY, _COPY_RATE, _WORK_RATE = 0.002, 2e9, 3e8
_LOSSLESS_SHARE = 0.05  # Low enough for patches to be tried.
_NAMES = {"full": "a full checkpoint", "patch": "a patch", "snapshot": "a snapshot"}


class Tuner:
    def __init__(self, settings: ManagerSettings) -> None:
        self._settings = settings
        self._patching = settings.policy and _expected_of(settings)
        self._plan: tuple[Measured, Pace] | None = None
        self._logged: Pace | None = None

    def plan(self, step: float, costs: Mapping[str, float], tally: Tally) -> tuple[Measured, Pace]:
        """`step` is the seconds that one takes, and `costs` has at least "full"."""
        settings, size = self._settings, costs.get("bytes", 0.0)
        share = self._patching.share if self._patching else 1.0
        if costs.get("full/bytes") and "patch/bytes" in costs:
            share = max(costs["patch/bytes"] / costs["full/bytes"], 1e-6)
        work = 10 * _LATENCY + size / _WORK_RATE
        measured = Measured(
            step,
            *estimate_failures(tally, settings.mtbf),
            size,
            pause=costs.get("pause", _LATENCY + size / _COPY_RATE),
            full_write=costs["full"],
            patch_write=costs.get("patch", share * costs["full"] + work),
            snapshot_write=costs.get("snapshot", work),
            patch_share=share,
        )
        if self._plan is None or _differ(measured, self._plan[0], _CHANGE):
            given = {
                f"{level}_every": x.total_seconds() if isinstance(x, timedelta) else x * step
                for level, x in settings.intervals.items()
                if x is not None
            }
            pace = choose_pace(
                measured,
                rounding=self._patching.rounding if self._patching else None,
                with_snapshots=settings.local_dir is not None,
                max_overhead=settings.max_overhead,
                **given,
            )
            self._plan = measured, pace
        return self._plan

    def figures(self) -> dict[str, float]:
        """The plan, as `metrics` shows it."""
        assert self._plan is not None
        m, pace = self._plan
        found = {f"{level}_every": round(getattr(pace, level) / m.step) for level in _NAMES}
        found |= {"mtbf": m.mtbf, "step_seconds": m.step, "pause_seconds": m.pause}
        found |= {"write_seconds": m.full_write, "overhead": pace.paused, "time_lost": pace.lost}
        return {f"plan/{key}": float(value) for key, value in found.items()}

    def explain(self, step: int, tally: Tally) -> None:
        """Log the plan, if it is much unlike the last one that was logged."""
        assert self._plan is not None
        m, pace = self._plan
        if self._logged and not _differ(pace[:3], self._logged[:3], _NEWS):
            return
        self._logged, figures = pace, self.figures()
        levels = self._settings.intervals
        saves = [
            f"{_NAMES[x]} every {show_time(every)} (steps: {figures[f'plan/{x}_every']:,.0f})"
            for x in levels
            if (every := getattr(pace, x))
        ]
        unused = " or ".join(_NAMES[x] for x in levels if not getattr(pace, x))
        line = (
            f"Saving {', '.join(saves)}{f'; {unused} would not pay' * bool(unused)}. A step takes "
            f"{show_time(m.step)}, a save pauses for {show_time(m.pause)}, a full checkpoint is "
            f"written in {show_time(m.full_write)}, and a failure is expected every "
            f"{show_time(m.mtbf)} ({tally.failures} so far). The run has lost "
            f"{show_time(tally.saving)} to saving, {show_time(tally.restarting)} to restarting and "
            f"{show_time(tally.repeating)} to repeating work."
        )
        fields = {key.removeprefix("plan/"): value for key, value in figures.items()}
        _log.info(line, extra={"perturbax": {"event": "plan", "step": step, **fields}})


def _expected_of(settings: ManagerSettings) -> PatchCosts:
    assert settings.policy is not None
    policy = settings_of(settings.policy)
    if settings.is_lossless:
        return PatchCosts(_LOSSLESS_SHARE, 0.0)
    share, rounding = PatchCosts.of(policy.bits) if policy.bits else (1.0, 0.0)
    # What a patch leaves out is older by half of a round through all blocks, or of a chain.
    return PatchCosts(share * policy.fraction, rounding + min((1 / policy.fraction - 1) / 2, 3))


def _differ(these: tuple[float, ...], those: tuple[float, ...], factor: float) -> bool:
    pairs = zip(these, those, strict=True)
    return not all(math.isclose(a, b, rel_tol=1 - 1 / factor) for a, b in pairs)
