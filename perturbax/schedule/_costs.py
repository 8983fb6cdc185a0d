"""What saving and failing have cost a run, and the automatic intervals that follow from that."""

import functools
import math
import statistics
from datetime import timedelta

from msgspec.structs import replace

from perturbax.bounds.pace import Measured, Pace, PatchCosts, choose_pace
from perturbax.formats import Tally
from perturbax.schedule._run import Captured, Finished, Level, Mark, Plan, Run, Samples, Work

_NUM_SAMPLES = 3  # Their lower median counts, so one slow save changes nothing.
_RESOLUTION = 1.2  # By this factor a measurement must change to make another plan.
# Assumed until they have been measured: seconds, and bytes a second.
_LATENCY, _COPY_RATE, _WORK_RATE, _QUICK_STEP = 0.002, 2e9, 3e8, 0.01
_USUAL_OUTAGES, _USUAL_RESTART = 0.25, 60.0
_DAY = 86400
_STEPS_PUT_OFF = 5


# Measuring.


def note_progress(run: Run, progress: Mark | None) -> Run:
    """Time the steps between two calls of the loop."""
    before = run.progress
    if progress is None or (before and progress.step == before.step):
        return run
    run = replace(run, progress=progress)
    if before is None or progress.step < before.step:
        return run
    return _measure(run, {"step": (progress.time - before.time) / (progress.step - before.step)})


def note_save(run: Run, plan: Plan, captured: Captured, now: float) -> Run:
    """Take in a save's pause, and start its levels' intervals anew."""
    mark, found = Mark(plan.step, now), {"bytes": float(captured.size)}
    if not run.is_first:  # That one compiles, and copies to new memory.
        found["pause"] = captured.seconds
    last = dict.fromkeys(run.rules.intervals, mark) if run.is_first else dict(run.last)
    if run.is_first and not plan.reason:
        last["full"] = run.last["full"]
    for level in plan.levels:
        if not run.is_first:
            found[f"{level}/gap"] = now - last[level].time
        last[level] = mark
    if plan.reason and "patch" in last:  # Its time follows once the checkpoint is committed.
        last["patch"] = last["patch"]._replace(step=plan.step)
    tally = replace(run.tally, saving=run.tally.saving + captured.seconds)
    if run.began is None and run.restored_at is not None:
        tally = replace(tally, restarting=tally.restarting + now - run.restored_at)
    began = now if run.began is None else run.began
    return _measure(replace(run, last=last, tally=tally, began=began), found)


def note_write(run: Run, work: Work, finished: Finished) -> Run:
    if work.kind == "encode":
        return _measure(run, {"encode": finished.seconds})
    if work.kind not in ("full", "patch", "snapshot"):
        return run
    if work.kind == "full" and "patch" in run.last:
        time = max(run.last["patch"].time, run.last["full"].time)
        run = replace(run, last=run.last | {"patch": run.last["patch"]._replace(time=time)})
    return _measure(run, {work.kind: finished.seconds, f"{work.kind}/bytes": finished.size})


def put_off(run: Run, now: float) -> Run:
    """For a few steps, so that the loop does not wait for its devices at each."""
    return replace(
        run,
        not_before=now
        + _STEPS_PUT_OFF * _usual(run, "step", math.inf if "step" in run.costs else _QUICK_STEP),
    )


def inherit_costs(costs: Samples, tally: Tally) -> Samples:
    """Start from what an earlier job of the run measured. That may be of one slow save."""
    return {key: (value,) for key, value in tally.costs.items()} | costs


def _measure(run: Run, found: dict[str, float]) -> Run:
    samples = {key: (*run.costs.get(key, ()), x)[-_NUM_SAMPLES:] for key, x in found.items()}
    return replace(run, costs=run.costs | samples)


def _usual(run: Run, key: str, guess: float) -> float:
    """A lone measurement may be of a stall or of compiling, so it can only lower the `guess`."""
    samples = run.costs.get(key, ())
    return statistics.median_low(samples if len(samples) > 1 else (*samples, guess))


# The run's account.


def tally_at(run: Run, now: float) -> Tally:
    """What a save records of the run's time."""
    up = run.tally.up + (0.0 if run.began is None else now - run.began)
    costs = {key: float(f"{statistics.median_low(x):.3g}") for key, x in run.costs.items()}
    return replace(run.tally, up=up, costs=costs)


def count_failure(tally: Tally, *, seconds: float, level: Level, num_silent: int) -> Tally:
    """Add the stop that led to a recovery. When it struck is not known, only what is likely.

    Args:
        tally: That of the save which is restored. Its job has failed if that merely fell due.
        seconds: Since that save.
        level: What it is read from.
        num_silent: The jobs since then, which left nothing of use.
    """
    if tally.cause == "forced":
        return tally
    if tally.cause == "notice":
        failures = tally.failures + num_silent
        return replace(tally, restarting=tally.restarting + seconds, failures=failures)
    gaps = (tally.costs.get(f"{x}/gap") for x in ([level] if level != "full" else ["patch", level]))
    repeated = min(next(filter(None, gaps), 0.0) / 2 + tally.costs.get(level, 0.0), seconds)
    was_covered = "snapshot/gap" in tally.costs
    return replace(
        tally,
        up=tally.up + repeated,
        restarting=tally.restarting + seconds - repeated,
        repeating=tally.repeating + repeated,
        failures=tally.failures + 1 + num_silent,
        covered=tally.covered + was_covered,
        outages=tally.outages + (was_covered and level != "snapshot"),
    )


def count_rollback(tally: Tally, *, seconds: float) -> Tally:
    """Add the `seconds` since the save that a run goes back to, because it has diverged."""
    return replace(tally, up=tally.up + seconds, repeating=tally.repeating + seconds)


def estimate_failures(tally: Tally, guess: float) -> tuple[float, float, float]:
    """The mean time between failures, the time of a restart, and the share that are outages.

    The `guess` at the first weighs as much as one failure. It may be out by orders of magnitude, so
    failures that come sooner pull the estimate down geometrically.

    >>> [round(estimate_failures(Tally(up=60.0 * n, failures=n), 6000)[0]) for n in (0, 1, 3, 99)]
    [6000, 600, 190, 63]
    """
    count = tally.failures
    mtbf = (guess + tally.up) / (1 + count)
    if count:
        mtbf = min(mtbf, guess * (max(tally.up / count, 1.0) / guess) ** (count / (1 + count)))
    restart = tally.restarting / count if count else _USUAL_RESTART
    outages = (4 * _USUAL_OUTAGES + tally.outages) / (4 + tally.covered)
    return mtbf, min(restart, mtbf / 10), outages  # More is most likely a wait in a queue.


# The plan.


def intervals_in_seconds(run: Run) -> dict[Level, float]:
    """Those of the levels that go by the clock, and are in use."""
    found: dict[Level, float] = {}
    pace = _plan(run)[1] if None in run.rules.intervals.values() else None
    for level, interval in run.rules.intervals.items():
        if level == "full" and not run.rules.fulls_fall_due:
            continue
        if isinstance(interval, timedelta):
            found[level] = interval.total_seconds()
        elif interval is None and (seconds := getattr(pace, level)):
            found[level] = seconds
    return found


def most_patches(run: Run) -> int:
    """How many an automatic chain may get: none if they would not pay."""
    pace = _plan(run)[1]
    return pace.most_patches if pace.patch else 0


def plan_figures(run: Run) -> dict[str, float]:
    """The automatic intervals and what they rest on, as `metrics` shows them."""
    if None not in run.rules.intervals.values() or not {"full", "step"} <= run.costs.keys():
        return {}
    m, pace = _plan(run)
    found = {f"{x}_every": math.ceil(getattr(pace, x) / m.step - 1e-6) for x in run.rules.intervals}
    found |= {"mtbf": m.mtbf, "step_seconds": m.step, "pause_seconds": m.pause}
    found |= {"write_seconds": m.full_write, "overhead": pace.paused, "time_lost": pace.lost}
    patches = pace.patch and m.patch_share * (1 / pace.patch - 1 / pace.full)
    found["bytes_a_day"] = _DAY * m.size * run.rules.num_ranks * (1 / pace.full + patches)
    return {key: float(value) for key, value in found.items()}


def _plan(run: Run) -> tuple[Measured, Pace]:
    rules, size = run.rules, run.costs.get("bytes", (0.0,))[-1]
    share = rules.patches.share if rules.patches else 1.0
    if "patch/bytes" in run.costs and (whole := run.costs.get("full/bytes", (0,))[-1]):
        share = max(statistics.median_low(run.costs["patch/bytes"]) / whole, 1e-6)
    work = 10 * _LATENCY + size / _WORK_RATE
    full_write = _usual(run, "full", math.inf if "full" in run.costs else work)
    up = 0.0 if run.began is None else max(mark.time for mark in run.last.values()) - run.began
    step = _usual(run, "step", math.inf if "step" in run.costs else _QUICK_STEP)
    found = Measured(
        step,
        *estimate_failures(replace(run.tally, up=run.tally.up + up), rules.mtbf),
        size,
        pause=_usual(run, "pause", _LATENCY + size / _COPY_RATE),
        full_write=full_write,
        patch_write=_usual(run, "encode", work) + _usual(run, "patch", share * full_write),
        snapshot_write=_usual(run, "snapshot", work),
        patch_share=share,
    )
    measured, given = Measured(*map(_rounded, found)), {}
    for level, interval in rules.intervals.items():
        if isinstance(interval, timedelta):
            given[level] = interval.total_seconds()
        elif interval is not None:
            given[level] = interval * measured.step
    if not rules.fulls_fall_due and "full" not in given:
        given["full"] = _rounded(_usual(run, "full/gap", rules.mtbf))
    settings = (
        rules.patches,
        "snapshot" in rules.intervals,
        rules.max_overhead,
        rules.snapshots_wear,
    )
    return found, _choose(measured, *settings, tuple(given.items()))


def _rounded(x: float) -> float:
    return _RESOLUTION ** round(math.log(max(x, 1e-9), _RESOLUTION))


@functools.lru_cache(maxsize=1024)
def _choose(
    measured: Measured,
    patches: PatchCosts | None,
    with_snapshots: bool,
    max_overhead: float,
    snapshots_wear: bool,
    given: tuple[tuple[Level, float], ...],
) -> Pace:
    return choose_pace(
        measured,
        rounding=patches.rounding if patches else None,
        with_snapshots=with_snapshots,
        max_overhead=max_overhead,
        snapshots_wear=snapshots_wear,
        **{f"{level}_every": seconds for level, seconds in given},
    )
