"""What is due: each rank's status at a meeting, and rank 0's verdict on them all.

A level is due once its interval has passed since its last save that is committed or in flight.
Every rank can tell that of an interval in steps. For all others, rank 0 summons a meeting.
"""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from perturbax.errors import SupersededError
from perturbax.formats import Name, Reason
from perturbax.schedule._costs import intervals_in_seconds, most_patches, plan_figures, tally_at
from perturbax.schedule._run import (
    Amend,
    Bounds,
    Call,
    Chain,
    Decided,
    Extra,
    Interval,
    Level,
    Pass,
    Plan,
    Refuse,
    Run,
    Status,
    Verdict,
    Work,
)

_LONGEST_SLEEP = 1.0  # Seconds between rank 0's looks at how fast the loop is going.
_ALONG = 0.25  # An automatic level shares the capture of another if it is this nearly due.
_LEVEL_OF = {"encode": "patch", "patch": "patch", "full": "full", "snapshot": "snapshot"}


def is_in_flight(run: Run, name: Name) -> bool:
    """Whether this rank has yet to hear how the write of a save ends."""
    return any(x.name == name and x.kind in ("full", "patch", "resume") for x in run.queue)


def saved_in_full(run: Run) -> Name | None:
    """The last save, if it is a full checkpoint that is committed or in flight."""
    return None if run.full in run.failed else run.full


def goes_back(run: Run, call: Call) -> bool:
    return call.step < max(call.previous, run.step or 0)


def work_in_the_way(run: Run, level: Level) -> list[Work]:
    """What a capture for `level` waits for. A second one lives only beside one that storage holds.

    So patches overtake a full checkpoint, and snapshots overtake the reading of a restored chain.
    """
    if level == "full" or not run.rules.may_overlap:
        return list(run.queue)
    is_reading = level == "snapshot" and any(work.kind == "resume" for work in run.queue)
    workers = ("snapshot",) if is_reading else ("snapshot", "encode")
    found = [work for work in run.queue if work.worker in workers]
    if level == "patch":
        patches = [work for work in run.queue if work.kind == "patch"]
        is_behind = run.chain is not None and is_in_flight(run, run.chain.root)
        if len(patches) >= max(run.most_waiting if is_behind else 1, 1):
            found += patches
    return found


def bounds_of(run: Run, step: int) -> Bounds:
    """The steps at which no interval in steps is due, after a meeting at `step`."""
    if run.is_first:
        return Bounds()
    ends = [
        ((run.last[level].step if level == "full" else step) // every + 1) * every
        for level, every in _intervals_in_steps(run).items()
    ]
    return Bounds(step, min(ends, default=math.inf), run.full and run.full.step)


def wants_meeting(run: Run, now: float) -> bool:
    """Whether the ranks must be summoned, to meet at a call that would otherwise pass."""
    if run.bounds.end == 0:
        return False
    if run.is_noticed or run.error or (run.owed and run.rules.is_leader and now >= run.not_before):
        return True
    due = [x for x, time in _due_times(run).items() if time <= now] if run.rules.is_leader else []
    return bool(due) and not _busy_levels(run).issuperset(due)


def next_tick(run: Run, now: float) -> float | None:
    """When `advance` should next get a `Tick`, if no other event comes first."""
    intervals = run.rules.intervals
    if run.is_first or not run.rules.is_leader or len(_intervals_in_steps(run)) == len(intervals):
        return None
    return min([now + _LONGEST_SLEEP, *(x for x in _due_times(run).values() if x > now)])


def status_of(run: Run, call: Call) -> Status:
    chain = run.chain
    if run.next_chain and not is_in_flight(run, run.next_chain.root):
        chain = run.next_chain
    is_repeat = call.step == run.step and run.bounds.full_step == call.step
    return Status(
        kind=call.kind,
        step=call.step,
        force=call.force,
        goes_back=goes_back(run, call),
        is_reshaped=call.is_reshaped,
        adds_metrics=is_repeat and call.metrics is not None and not call.force,
        has_state=call.has_state and call.step >= 0,
        is_clean=call.is_clean,
        is_noticed=run.is_noticed,
        busy=_busy_levels(run),
        root=chain and chain.root,
        captured=None if run.captured is None else run.step,
        failure=None if run.error is None else str(run.error),
    )


def give_up(run: Run, without: tuple[Extra, ...]) -> Run:
    """Go on without these. What is in flight is finished."""
    rules = run.rules
    intervals: dict[Level, Interval] = {
        k: x for k, x in rules.intervals.items() if k not in without
    }
    rules = replace(rules, intervals=intervals, may_overlap=rules.may_overlap and not without)
    if "patch" in intervals:
        return replace(run, rules=rules)
    return replace(run, rules=replace(rules, patches=None), chain=None, next_chain=None)


def decide(
    run: Run, statuses: Sequence[Status], now: float, without: tuple[Extra, ...] = ()
) -> Decided:
    """Rank 0's verdict. `run` is its own, as it was when it came to the meeting."""
    run = give_up(run, without)
    is_noticed = run.is_stopping or any(status.is_noticed for status in statuses)
    if refusal := _find_refusal(run, statuses, is_noticed):
        return Decided(refusal, is_noticed, without)
    if statuses[0].kind == "end":
        return Decided(_decide_end(run, statuses, is_noticed, now), is_noticed, without)
    return Decided(_decide_save(run, statuses, is_noticed, now), is_noticed, without)


def _find_refusal(run: Run, statuses: Sequence[Status], is_noticed: bool) -> Refuse | None:
    leaving = [rank for rank, status in enumerate(statuses) if status.kind == "end"]
    if 0 < len(leaving) < len(statuses):
        return Refuse(describe_leaving(leaving[0]), "leaving")
    for rank, status in enumerate(statuses):
        if not leaving and _describe(status) != _describe(statuses[0]):
            return Refuse(
                f"Rank 0 {_describe(statuses[0])}, but rank {rank} {_describe(status)}. Call "
                "`save` with the same step and `force` on every rank, and `metrics` on all or "
                "none.",
                "mismatch",
            )
    # An earlier failure must not cost a job its last step too.
    if not (leaving or is_noticed) or isinstance(run.error, SupersededError):
        for rank, status in enumerate(statuses):
            if status.failure is not None:
                return Refuse(f"A write failed on rank {rank}: {status.failure}", "failure")
    return None


def describe_leaving(rank: int) -> str:
    return (
        f"Rank {rank} has left the job, so nothing after the last state that all ranks had can be "
        "saved. Restart the job."
    )


def _describe(status: Status) -> str:
    if status.kind == "object":
        return f"passed step {status.step} with nothing to save"
    if status.adds_metrics:
        return f"is adding metrics to step {status.step}"
    return f"is saving step {status.step}" + (", in full" if status.force else "")


def _decide_save(run: Run, statuses: Sequence[Status], is_noticed: bool, now: float) -> Verdict:
    call, step = run.calls[0], run.calls[0].step
    is_break = any(status.goes_back or status.is_reshaped for status in statuses)
    is_repeat = step == run.step and not (is_break or call.force)
    if is_repeat and (full := saved_in_full(run)):
        metrics = call.metrics if call.metrics != run.metrics else None
        if metrics is None and not is_noticed:
            return Pass()
        return Amend(name=full, metrics=metrics, cause="notice" if is_noticed else None)

    is_suspect = any(status.is_suspect for status in statuses)
    if is_suspect and not (call.force or is_break or is_noticed or _is_multiple(run, step)):
        return Pass(is_put_off=True)

    chain = run.chain
    if run.next_chain and any(status.root == run.next_chain.root for status in statuses):
        chain = run.next_chain  # Once any rank has heard of its commit, all will.
    can_patch = chain is not None and all(status.fits_chain for status in statuses)
    busy = frozenset().union(*(status.busy for status in statuses))
    due: set[Level] = set() if is_repeat or is_break else _due_levels(run, step, busy, now)
    if run.is_first and run.step is not None:
        # The first save after a restore is a quick patch, and a full checkpoint may follow it.
        can_patch &= step > run.step and chain is not None and _has_room_for_patch(run, chain)
        is_break |= not can_patch
        due = {"patch"} if can_patch else due

    reason = _reason_for_full(run, step, due, force=call.force)
    if is_break or is_noticed or ("patch" in due and not can_patch):
        reason = reason or "other"
    parent = chain.tip if chain and "patch" in due and not reason else None
    is_unplanned = run.is_first or is_break or reason not in (None, "interval", "automatic")
    snapshot = bool(reason) if run.lacks_room else is_unplanned or "snapshot" in due
    snapshot &= (
        "snapshot" in run.rules.intervals and not is_suspect
    )  # It would replace a sound one.
    if not (reason or parent or snapshot):
        return Pass()
    cause = "notice" if is_noticed else "forced" if call.force else "due"
    plan = _make_plan(run, step, reason, cause, now)
    is_break |= run.is_first or step == run.step or not all(x.fits_chain for x in statuses)
    return replace(plan, parent=parent, snapshot=snapshot, is_break=is_break, is_suspect=is_suspect)


def _decide_end(run: Run, statuses: Sequence[Status], is_noticed: bool, now: float) -> Verdict:
    """The last step in full, if all ranks have it; or else the newest capture."""
    steps = {status.step if status.has_state else None for status in statuses}
    captured = {status.captured for status in statuses}
    has_state = len(steps) == 1 and None not in steps
    step = statuses[0].step if has_state else run.step
    is_final = all(status.is_clean for status in statuses) and not is_noticed
    cause = "notice" if is_noticed else "forced" if is_final else None
    if (full := saved_in_full(run)) and full.step == step:
        return Amend(name=full, cause=cause, is_final=is_final) if cause else Pass()
    if step is None or not (has_state or captured == {step}):
        return Pass()
    reason = _reason_for_full(run, step, set(), force=False) or "other"
    plan = _make_plan(run, step, reason, cause or "due", now)
    plan = replace(plan, is_suspect=any(status.is_suspect for status in statuses))
    return replace(plan, reuses_capture=not has_state, is_final=is_final, is_break=True)


def _make_plan(run: Run, step: int, reason: Reason | None, cause: Any, now: float) -> Plan:
    follows = min(step - 1, run.step) if run.is_first and run.step is not None else step - 1
    reached = max(run.reached, run.calls[0].previous)
    abandons = reason and reached > (step if follows == step - 1 else follows)
    return Plan(
        serial=run.serial + 1,
        step=step,
        reason=reason,
        follows=follows,
        rolled_back_from=reached if abandons else None,
        tally=replace(tally_at(run, now), cause=cause),
        figures=plan_figures(run),
    )


def _reason_for_full(run: Run, step: int, due: set[Level], *, force: bool) -> Reason | None:
    if force:
        return "forced"
    by_steps = "full" in _intervals_in_steps(run)
    if _is_multiple(run, step):
        return "interval"
    if run.owed in ("forced", "interval"):  # It takes the place of one that was to be kept.
        return run.owed
    if "full" in due and run.rules.fulls_fall_due:
        return "interval" if by_steps and "full" in run.last else "automatic"
    return run.owed or ("other" if "full" in due else None)


def _due_levels(run: Run, step: int, busy: frozenset[Level], now: float) -> set[Level]:
    if not run.last:
        return {"full"}
    in_steps = _intervals_in_steps(run).items()
    due: set[Level] = {x for x, every in in_steps if step // every > run.last[x].step // every}
    times: dict[Level, float] = {x: t for x, t in _due_times(run).items() if x not in busy}
    due |= {level for level, time in times.items() if time <= now}
    for level, time in times.items() if due else ():
        is_near = time - now <= _ALONG * (time - run.last[level].time)
        if run.rules.intervals[level] is None and (is_near or level == "snapshot"):
            due.add(level)
    return due


def _due_times(run: Run) -> dict[Level, float]:
    """When each level falls due that goes by the clock."""
    if not run.last:
        return {}
    times: dict[Level, float] = {
        level: max(run.last[level].time + every, run.not_before)
        for level, every in intervals_in_seconds(run).items()
    }
    if run.lacks_room:
        times.pop("snapshot", None)
    if run.chain and "patch" in times and not _has_room_for_patch(run, run.chain):
        due = times.pop("patch")  # Only a new chain makes room.
        times["full"] = min(times["full"], due) if not run.next_chain else times["full"]
    return times


def _has_room_for_patch(run: Run, chain: Chain) -> bool:
    """A restore replays the whole chain, so one that is all automatic is kept short."""
    intervals = run.rules.intervals
    if intervals["patch"] is not None or intervals["full"] is not None:
        return True
    return not run.rules.fulls_fall_due or chain.length < most_patches(run)


def _busy_levels(run: Run) -> frozenset[Level]:
    """Those that go by the clock and are put off, so that the loop does not wait for storage."""
    in_steps, busy = _intervals_in_steps(run), set()
    for level in run.rules.intervals.keys() - in_steps:
        waits = work_in_the_way(run, level)
        if level == "patch":
            waits += [x for x in run.queue if run.chain and x.name == run.chain.root]
        # The loop waits for a level with an interval in steps in any case.
        if any(x.worker == "full" or _LEVEL_OF[x.worker] not in in_steps for x in waits):
            busy.add(level)
    return frozenset(busy)


def _intervals_in_steps(run: Run) -> dict[Level, int]:
    found: dict[Level, int] = {k: x for k, x in run.rules.intervals.items() if isinstance(x, int)}
    if not run.rules.fulls_fall_due:
        found.pop("full", None)
    return found


def _is_multiple(run: Run, step: int) -> bool:
    every = _intervals_in_steps(run).get("full")
    return every is not None and step % every == 0
