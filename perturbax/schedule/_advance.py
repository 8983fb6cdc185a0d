"""`advance`: all that a rank does about an event.

A call that may save goes through these phases:

    idle -> meeting -> room -> capturing -> finishing -> idle

Rank 0's verdict ends the meeting, and holds every choice that ranks share. A capture then waits
for room, which is what bounds memory. Only a job that stops or ends waits in "finishing" for its
writes.
"""

from typing import Any

from msgspec.structs import replace

from perturbax.errors import PeerError, SupersededError
from perturbax.formats import Name
from perturbax.schedule._costs import inherit_costs, note_progress, note_save, note_write, put_off
from perturbax.schedule._due import (
    bounds_of,
    give_up,
    goes_back,
    is_in_flight,
    saved_in_full,
    status_of,
    wants_meeting,
    work_in_the_way,
)
from perturbax.schedule._run import (
    Amend,
    Bounds,
    Call,
    Captured,
    Chain,
    Decided,
    Event,
    Failed,
    Finished,
    Job,
    Level,
    Mark,
    Meet,
    Noticed,
    Pass,
    Plan,
    Refuse,
    Refused,
    Released,
    Reply,
    Restored,
    Run,
    Summon,
    Summoned,
    Take,
    Tick,
    Verdict,
    Work,
)


def advance(run: Run, event: Event, now: float) -> tuple[Run, list[Job]]:
    """The run after `event`, and the jobs to start. `now` is in seconds, on a steady clock."""
    jobs: list[Job] = []
    run = _hand_over(_take_in(run, event, now, jobs))
    while (served := _serve_call(run, now, jobs)) is not run:
        run = _hand_over(served)
    run = _start_work(run, jobs)
    return _summon(run, now, jobs), jobs


def _take_in(run: Run, event: Event, now: float, jobs: list[Job]) -> Run:
    match event:
        case Call():
            return replace(run, calls=(*run.calls, event))
        case Tick():
            return note_progress(run, event.progress)
        case Noticed():
            return replace(run, is_noticed=True)
        case Summoned():
            return replace(run, summons="agreed")
        case Decided():
            run = replace(run, is_stopping=run.is_stopping or event.is_noticed)
            if isinstance(event.verdict, Pass) and event.verdict.is_put_off:
                run = put_off(run, now)
            return _follow_verdict(give_up(run, event.without), event.verdict)
        case Captured():
            return _start_save(run, event, now)
        case Refused():
            return _give_up_call(run, event.error, jobs)
        case Finished():
            return _finish_work(run, event)
        case Failed():
            return _fail_work(run, event)
        case Released() | Restored() if any(call.kind == "end" for call in run.calls):
            return run  # Another rank has left, and this one has begun to follow.
        case Released():
            return replace(run, captured=None, chain=None)
        case Restored():
            return _restart(run, event, now)


# Calls.


def _serve_call(run: Run, now: float, jobs: list[Job]) -> Run:
    """Take the first call one phase further. Returns `run` itself if that has to wait."""
    if not run.calls:
        return run
    call, verdict = run.calls[0], run.verdict
    if run.phase == "room":
        assert isinstance(verdict, Plan)
        if any(work_in_the_way(run, level) for level in verdict.levels):
            return run
        jobs.append(Take(call, verdict, run.captured if verdict.reuses_capture else None))
        # The newest capture's memory is used again, unless the job may have to end with it.
        is_needed = call.kind == "end" and not saved_in_full(run)
        return replace(run, phase="capturing", captured=run.captured if is_needed else None)
    if run.phase == "finishing":
        return _finish_call(run, jobs)
    if run.phase != "idle":
        return run
    if call.kind == "sync":
        return _reply(run, jobs)
    if call.kind == "settle":
        return run if work_in_the_way(run, "snapshot") else _reply(run, jobs)
    if call.kind == "wait":
        if run.queue or _needs_summons(run, now) or run.summons == "sent":
            return run
        return _reply(_without_error(run), jobs, error=run.error)
    if call.kind == "end" and run.queue:
        return run
    run = replace(run, phase="meeting", summons="sent" if run.summons == "sent" else "none")
    jobs.append(Meet(call, status_of(run, call), run))
    return run


def _follow_verdict(run: Run, verdict: Verdict) -> Run:
    call = run.calls[0]
    run = replace(run, verdict=verdict, phase="finishing")
    match verdict:
        case Plan():
            return replace(run, phase="room")
        case Amend():
            work = [Work("amend", verdict.name, verdict, needs=verdict.name)]
            if verdict.metrics is not None:  # `keep` may now choose otherwise.
                work.append(Work("clean", verdict.name, needs=verdict.name))
            if verdict.is_final and "snapshot" in run.rules.intervals:
                work.append(Work("discard", verdict.name, needs=verdict.name))
            return replace(_add(run, *work), metrics=verdict.metrics or run.metrics)
        case Refuse(cause="leaving") if call.kind == "end":
            return replace(run, phase="idle")
    return run


def _finish_call(run: Run, jobs: list[Job]) -> Run:
    call, verdict = run.calls[0], run.verdict
    if isinstance(verdict, Refuse) and verdict.cause != "failure":
        return _reply(run, jobs, error=PeerError(verdict.message))
    if not (isinstance(verdict, Refuse) or run.is_stopping or call.kind == "end"):
        return _reply(run, jobs)
    if run.queue:
        return run
    error = run.error
    if isinstance(verdict, Refuse):
        run = _note_rollback(_without_error(run), call)
        return _reply(run, jobs, error=error or PeerError(verdict.message))
    if run.is_stopping and saved_in_full(run):  # Earlier failures have been logged.
        return _reply(_without_error(run), jobs, should_stop=True)
    return _reply(_without_error(run), jobs, error=error)


def _give_up_call(run: Run, error: Any, jobs: list[Job]) -> Run:
    call, plan = run.calls[0], run.verdict
    if isinstance(error, SupersededError):
        run = replace(run, error=error)
    elif call.kind == "end" and isinstance(plan, Plan) and not plan.reuses_capture:
        calls = replace(call, has_state=False), *run.calls[1:]  # The newest capture may do.
        return replace(run, calls=calls, phase="idle", verdict=None)
    return _reply(replace(run, verdict=None), jobs, error=error)


def _reply(run: Run, jobs: list[Job], error: Any = None, should_stop: bool = False) -> Run:
    call = run.calls[0]
    jobs.append(Reply(call, run.verdict, error, should_stop))
    if call.kind in ("save", "object"):
        # After an error, ranks differ in what they know has failed. So they meet at the next call.
        bounds = Bounds() if error or run.is_stopping else bounds_of(run, call.step)
        run = replace(run, bounds=bounds)
    calls = () if call.kind == "end" else run.calls[1:]  # No rank would come to a later meeting.
    return replace(run, calls=calls, phase="idle", verdict=None)


def _without_error(run: Run) -> Run:
    """A job that was superseded stays so, until it restores."""
    return run if isinstance(run.error, SupersededError) else replace(run, error=None)


# Saves.


def _start_save(run: Run, event: Captured, now: float) -> Run:
    plan, call = run.verdict, run.calls[0]
    assert isinstance(plan, Plan)
    name = Name(event.epoch, plan.serial, "patch" if plan.parent else "full", plan.step)
    is_first = run.is_first
    if not plan.reuses_capture:
        run = _note_rollback(run, call)
    run = replace(
        note_save(run, plan, event, now),
        phase="finishing",
        serial=plan.serial,
        step=plan.step,
        reached=plan.step,
        full=name if plan.reason else None,
        metrics=call.metrics,
        captured=event.payload if event.is_whole else None,
        is_first=False,
        lacks_room=event.lacks_room if plan.snapshot else run.lacks_room,
    )
    if plan.reason:
        run = _start_full(run, plan, name, event)
    elif plan.parent:
        run = _start_patch(run, plan, name, event.payload)
        if is_first:  # What the last job left unfinished need not wait for a full checkpoint.
            run = _add(run, Work("clean", name, needs=name))
    if plan.snapshot and not event.lacks_room:
        # A snapshot removes older ones, which a rollback must not until it is committed.
        needs = name if plan.rolled_back_from is not None else None
        run = _add(run, Work("snapshot", name, plan, event.payload, needs))
    if plan.is_final and "snapshot" in run.rules.intervals:
        run = _add(run, Work("discard", name, needs=name))
    return run


def _note_rollback(run: Run, call: Call) -> Run:
    """If the call goes back, nothing that was saved can be built on. Nothing is in flight then."""
    if not goes_back(run, call):
        return run
    follows = call.step - 1 if run.follows is None else min(call.step - 1, run.follows)
    return replace(run, follows=follows, full=None, chain=None, captured=None, is_first=True)


def _start_full(run: Run, plan: Plan, name: Name, event: Captured) -> Run:
    run = replace(run, failed=frozenset(), owed=None)  # It has waited for all earlier work.
    run = _add(run, Work("full", name, plan, event.payload), Work("clean", name, needs=name))
    if "patch" not in run.rules.intervals or run.calls[0].kind == "end":
        return replace(run, chain=None)
    chain = Chain(name, name, payload=event.payload)
    if event.overlaps and run.chain and not (run.chain.is_restored or plan.is_break):
        return replace(run, next_chain=chain)
    return _rebase(run, chain)


def _start_patch(run: Run, plan: Plan, name: Name, payload: Any) -> Run:
    chain = run.chain
    if chain is None:  # This rank has heard since the verdict that the parent has failed.
        return replace(run, failed=run.failed | {name})
    assert chain.tip == plan.parent
    if chain.is_restored:
        run = _add(run, Work("resume", chain.tip, payload=payload, root=chain.root))
    write = Work("patch", name, plan, needs=chain.tip, root=chain.root)
    run = _add(run, Work("encode", name, plan, payload), write)
    return replace(run, chain=Chain(chain.root, name, chain.length + 1))


def _hand_over(run: Run) -> Run:
    """Move to the next chain once it is committed, unless a patch may be planned on the old one."""
    chain, verdict = run.next_chain, run.verdict
    if chain is None or run.phase == "meeting":
        return run
    if run.phase in ("room", "capturing") and isinstance(verdict, Plan) and verdict.parent:
        return _rebase(run, chain) if verdict.parent == chain.root else run
    return run if is_in_flight(run, chain.root) else _rebase(run, chain)


def _rebase(run: Run, chain: Chain) -> Run:
    run = _add(run, Work("rebase", chain.root, payload=chain.payload))
    return replace(run, chain=replace(chain, payload=None), next_chain=None)


def _restart(run: Run, event: Restored, now: float) -> Run:
    last: dict[Level, Mark] = {}
    if event.step is not None:
        last = dict.fromkeys(run.rules.intervals, Mark(event.step, now))
    if event.full:
        last["full"] = Mark(event.full.step, now - event.full.time)
    return Run(
        rules=run.rules,
        serial=run.serial,
        step=event.step,
        reached=event.reached,
        last=last,
        chain=event.chain if "patch" in run.rules.intervals else None,
        follows=event.step,
        lacks_room=event.lacks_room,
        calls=run.calls,
        queue=(event.retake,) if event.retake else (),
        summons=run.summons,
        is_noticed=run.is_noticed,
        is_stopping=run.is_stopping,
        costs=inherit_costs(run.costs, event.tally),
        tally=event.tally,
        restored_at=now if event.counts_as_lost else None,
    )


# The workers' queue.


def _add(run: Run, *work: Work) -> Run:
    """Whatever needs a save that has failed is dropped, as on the ranks that hear of it later."""
    lost = {each.name for each in work if each.needs in run.failed and each.kind == "patch"}
    failed = run.failed | lost
    kept = (each for each in work if each.needs not in failed)
    return replace(run, queue=(*run.queue, *kept), failed=failed)


def _start_work(run: Run, jobs: list[Job]) -> Run:
    queue, taken = list(run.queue), set()
    for n, work in enumerate(queue):
        if work.worker not in taken and not work.is_started and _is_ready(run, work):
            queue[n] = replace(work, is_started=True)
            jobs.append(_complete(run, work))
        taken.add(work.worker)
    return replace(run, queue=tuple(queue))


def _is_ready(run: Run, work: Work) -> bool:
    if work.needs and is_in_flight(run, work.needs):
        return False
    return not (work.kind == "patch" and work.payload is None)


def _complete(run: Run, work: Work) -> Work:
    """Add what depends on how earlier work has ended."""
    if work.kind == "clean":
        roots = {x.root for x in (*run.queue, run.chain) if x and x.root}
        return replace(work, spared=tuple(sorted(roots)))
    plan = work.verdict
    if isinstance(plan, Plan) and run.follows is not None:
        return replace(work, verdict=replace(plan, follows=min(plan.follows, run.follows)))
    return work


def _take_out(run: Run, worker: str) -> tuple[Run, Work]:
    n = next(n for n, work in enumerate(run.queue) if work.worker == worker)
    return replace(run, queue=run.queue[:n] + run.queue[n + 1 :]), run.queue[n]


def _finish_work(run: Run, event: Finished) -> Run:
    run, work = _take_out(run, event.worker)
    if work.kind in ("full", "patch"):
        run = replace(run, follows=None)
    if work.kind != "encode":
        return note_write(run, work, event)
    queue = tuple(
        replace(x, payload=event.payload) if x.kind == "patch" and x.name == work.name else x
        for x in run.queue
    )
    return note_write(replace(run, queue=queue, most_waiting=event.most_waiting), work, event)


def _fail_work(run: Run, event: Failed) -> Run:
    run, work = _take_out(run, event.worker)
    if run.error is None or isinstance(event.error, SupersededError):
        run = replace(run, error=event.error)
    if work.kind not in ("full", "patch", "resume"):
        return run
    waiting, run = run.queue, replace(run, queue=(), failed=run.failed | {work.name})
    for each in waiting:
        run = _add(run, each)
    if run.chain and run.chain.root == (work.root or work.name):
        run = replace(run, chain=None)
    if run.next_chain and run.next_chain.root == work.name:
        run = replace(run, next_chain=None)
    if work.kind == "full" and isinstance(work.verdict, Plan):
        return replace(run, owed=work.verdict.reason)
    return replace(run, owed=run.owed or "other")


# Meetings that no step calls for.


def _summon(run: Run, now: float, jobs: list[Job]) -> Run:
    if run.phase != "idle" or not _needs_summons(run, now):
        return run
    jobs.append(Summon())
    return replace(run, summons="sent")


def _needs_summons(run: Run, now: float) -> bool:
    return run.summons == "none" and wants_meeting(run, now)
