"""Seeds of the simulation, and faults of earlier engines that it must find."""

import collections

import pytest
from msgspec.structs import replace
from schedule.simulation import BrokenPromiseError, Core, simulate
from schedule.simulation.scenario import FAULTS

from perturbax.catalog._retention import judge_saves
from perturbax.schedule import Captured, Decided, Failed, Noticed, Pass, Reply, advance, decide

SEEDS = range(600)


def test_no_seed_breaks_a_promise_though_every_fault_strikes():
    counts = collections.Counter()
    for seed in SEEDS:
        counts.update(simulate(seed))
    jobs = "full", "patch", "snapshot", "resume", "amend", "clean", "discard", "overtaking patch"
    assert min(counts[kind] for kind in (*FAULTS, *jobs)) >= 20, counts


@pytest.mark.parametrize("seed", [25199, 34739])
def test_ranks_that_leave_in_the_middle_of_a_rollback_do_not_mix_their_states(seed):
    assert simulate(seed)


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_replays_exactly(seed):
    first, second = [], []
    simulate(seed, trace=first.append)
    simulate(seed + 100)
    simulate(seed, trace=second.append)
    assert first and first == second


def interrupts_lose_the_write(run, event, now):
    """In every third save, Ctrl-C strikes between the policy's update and the queueing."""
    after, jobs = advance(run, event, now)
    if isinstance(event, Captured) and run.verdict.parent and run.serial % 3 == 2:
        chain = run.chain and replace(run.chain, is_restored=False)
        queue = tuple(x for x in after.queue if x.kind != "patch" or x.name.serial != after.serial)
        after = replace(after, chain=chain, queue=queue)
    return after, jobs


def meetings_are_set_in_steps(run, event, now):
    """Nobody is summoned for the clock. The next meeting is as far ahead as the last step went."""
    is_urgent = run.is_noticed or run.error or run.owed or isinstance(event, Noticed | Failed)
    if run.summons != "sent":
        run = replace(run, summons="none" if is_urgent else "agreed")
    run, jobs = advance(run, event, now)
    for job in jobs:
        if isinstance(job, Reply) and job.call.kind == "save" and run.bounds.end:
            ahead = max(job.call.step - job.call.previous, 1) if job.call.previous >= 0 else 1
            end = min(run.bounds.end, job.call.step + ahead)
            run = replace(run, bounds=run.bounds._replace(end=end))
    return run, jobs


def failures_are_not_tried_again(run, event, now):
    after, jobs = advance(run, event, now)
    return replace(after, owed=None) if isinstance(event, Failed) else after, jobs


def leaving_saves_nothing(run, statuses, now):
    is_ending = all(status.kind == "end" for status in statuses)
    return Decided(Pass()) if is_ending else decide(run, statuses, now)


def forced_steps_are_thinned(history, keep, now):
    return judge_saves(history, 2 if keep == "auto" else keep, now)


@pytest.mark.parametrize(
    ("core", "promise"),
    [
        (Core(advance=interrupts_lose_the_write), "No state is wrong"),
        (Core(advance=meetings_are_set_in_steps), "Saving never stops"),
        (Core(advance=failures_are_not_tried_again), "Saving never stops"),
        (Core(decide=leaving_saves_nothing), "Leaving saves the last step"),
        (Core(judge_saves=forced_steps_are_thinned), "No asked-for step is lost"),
    ],
    ids=["interrupt", "step jump", "failed checkpoint", "leaving", "milestone"],
)
def test_it_finds_a_fault_that_is_put_back(core, promise):
    with pytest.raises(BrokenPromiseError, match=promise):
        for seed in SEEDS:
            simulate(seed, core)
