"""A whole `restore`: recover the values, build the state, and protect it again."""

import contextlib
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
from msgspec.structs import replace

from perturbax.catalog import Origin
from perturbax.errors import InputError, StorageError
from perturbax.formats import Capture, Generation, Name, Tally
from perturbax.health import Death, process
from perturbax.layout.leaves import PyTree, describe, is_abstract
from perturbax.manager._budget import RESERVE, Demand, find_shortage
from perturbax.manager._capturing import Taken
from perturbax.manager._job import JobContext, ResumedChain
from perturbax.memory import free_memory
from perturbax.recovery import (
    Decision,
    Recovery,
    Report,
    RestoreRequest,
    TemplateReader,
    on_devices,
)
from perturbax.schedule import Chain, Mark, Restored, Work, count_failure, count_rollback
from perturbax.snapshots import Stocktaker
from perturbax.state import StateLayout, describe_state


class Recovered(NamedTuple):
    state: PyTree
    report: Report
    decision: Decision
    event: Restored  # For the engine.


def restore(
    job: JobContext, request: RestoreRequest, template: PyTree, init: Callable[[], PyTree] | None
) -> Recovered:
    template = on_devices(template)
    peers, treedef = job.peers, jax.tree.structure(template)
    layout = StateLayout.of(treedef, describe_state(template), peers.rank, peers.size)
    reader = TemplateReader(template, layout.leaves, layout.boxes(), request.allow, init, peers)
    recovery = Recovery(peers, Origin(job.catalog), request, reader)
    with jax.set_mesh(None):
        decision = _recover(job, recovery)
    report, is_fresh = decision.report(peers.rank, peers.size), decision.source == "fresh"
    if report.extras and not decision.has_extra_for(peers.size):
        decision.cautions.append(
            f"Step {report.step} was saved by {len(report.extras)} ranks that each had their own "
            f"`extra`, and this job has {peers.size}. So `report.extra` is None: work out each "
            "rank's from `report.extras`."
        )

    state, tail = template, None
    if not is_fresh:
        tail = decision.tail if reader.match.is_whole else None
        may_snapshot_again = decision.ticket is not None and peers.size > 1 and decision.exact
        may_extend_chain = decision.ticket is None and tail is not None
        state = reader.build(peers, keep_pieces=may_snapshot_again or may_extend_chain)
        report = reader.explain(report)
    if (job.snapshots or tail) and (leaves := describe(state)) != layout.leaves:
        # Scalars come back as they were saved.
        layout = StateLayout.of(treedef, leaves, peers.rank, peers.size)
    event = restart_event(decision, is_rollback=request.step is not None)

    def note(seen: list[list[Death]]) -> None:
        deaths = max(seen, key=len)
        if deaths:  # Each keeper knows how far its own rank got.
            deaths[-1] = replace(deaths[-1], step=max(x[-1].step for x in seen if x))
        is_first = not job.has_restored and job.writer is None
        job.chronicle.recovered(decision, event, deaths, is_first=is_first)

    job.healer.start(decision, is_leader=peers.rank == 0)
    if job.snapshots:
        lack, retake = _protect(job, decision, reader, layout, state)
        if lack and is_fresh:
            raise StorageError(lack)
        if lack:
            decision.cautions.append(f"{lack} Until then, no snapshots are taken.")
        event = replace(event, lacks_room=bool(lack), retake=retake)
    if is_fresh:
        state = init() if init else _check_concrete(template, job.catalog.where())
    if tail:
        root, tip = tail.route.entries[0].name, tail.route.entries[-1].name
        event = replace(
            event, chain=Chain(root, tip, len(tail.route.entries) - 1, is_restored=True)
        )
        pieces = None if decision.ticket else layout.own_share(reader.pieces)
        job.resumed = ResumedChain(tail, layout.schema, pieces)
    job.seen, job.ever_approximate = recovery.seen, report.ever_approximate
    job.lacks_room = event.lacks_room
    peers.agree(
        "say what it saw of the last failure", lambda: process.deaths, note, (list[Death], None)
    )
    job.has_restored = True
    process.deaths.clear()
    return Recovered(state, report, decision, event)


def restart_event(decision: Decision, *, is_rollback: bool) -> Restored:
    """What the engine needs in order to go on from `decision`, but for its chain and snapshots."""
    if decision.source == "fresh":
        return Restored(step=None)
    stamp, tally = decision.stamp, decision.stamp.tally or Tally("forced")
    is_lost, seconds = tally.cause != "forced" and not is_rollback, max(time.time() - stamp.time, 0)
    if decision.is_healing:
        is_lost, tally = True, count_rollback(tally, seconds=seconds * bool(stamp.time))
    elif is_lost:
        level = (
            "snapshot" if decision.ticket else "patch" if decision.source == "patches" else "full"
        )
        tally = count_failure(tally, seconds=seconds, level=level, num_silent=decision.num_silent)
    full_step, full_time = decision.last_full or (stamp.step, stamp.time)
    return Restored(
        step=stamp.step,
        reached=decision.reached,
        full=Mark(full_step, max(stamp.time - full_time, 0)),
        tally=tally,
        counts_as_lost=is_lost,
    )


def _recover(job: JobContext, recovery: Recovery) -> Decision:
    epochs = recovery.look()
    if not job.snapshots:
        return recovery.run()
    with contextlib.closing(Stocktaker(job.snapshots.taker.folder, job.members, epochs)) as stock:
        try:
            return recovery.run((stock, job.snapshots.link))
        finally:
            job.snapshots.link.hang_up()


def _protect(
    job: JobContext, decision: Decision, reader: TemplateReader, layout: StateLayout, state: PyTree
) -> tuple[str | None, Work | None]:
    """Go on with snapshots from a recovery. Returns why a host has no room, or else a job.

    A state that now has one copy too few is snapshotted again, in the background. The shards that
    were read serve as its capture. One that was cast, filled in, cut down or mixed from two steps
    is not what was saved, and must not pass for that.
    """
    snapshots, ticket, peers = job.snapshots, decision.ticket, job.peers
    assert snapshots is not None
    placement = snapshots.place(layout, state)

    def check() -> tuple[str | None, Demand]:
        snapshots.taker.begin_after(ticket and ticket.generation)
        needed = {"snapshot": RESERVE + layout.schema.share + snapshots.taker.memory(placement)}
        return snapshots.lack_of_room(placement), Demand(free_memory(), 0, needed)  # type: ignore

    def judge(found: list[tuple[str | None, Demand]]) -> tuple[str | None, bool, str]:
        lacks, demands = zip(*found, strict=True)
        is_short = bool(find_shortage(demands, job.members).without)
        return next(filter(None, lacks), None), is_short, secrets.token_hex(4)

    types = tuple[str | None, Demand], tuple[str | None, bool, str]
    lack, is_short, tag = peers.agree("check its room for snapshots", check, judge, types)
    is_as_saved = decision.exact and reader.match.is_whole
    if lack or is_short or not (ticket and snapshots.tolerate and is_as_saved):
        return lack, None
    if not ticket.servers.absent and ticket.rule == placement.rule:
        return None, None
    generation = Generation(*ticket.generation[:2], ticket.retake, tag)
    own = decision.extras_of(range(peers.rank, decision.num_ranks, peers.size))
    extras = (own[0], None) if decision.num_ranks == peers.size else ("null", own)
    capture = Capture(layout.schema, layout.own_share(reader.pieces), decision.stamp, *extras)
    taken = Taken(capture, placement=placement, generation=generation, durable=ticket.durable)
    return None, Work(
        "snapshot", Name(generation.epoch, 0, "full", decision.stamp.step), payload=taken
    )


def _check_concrete(template: PyTree, where: str) -> PyTree:
    if any(map(is_abstract, jax.tree.leaves(template))):
        raise InputError(
            f"Nothing was saved in {where}, and the template is abstract. Pass `init=`, a "
            "function that makes the first state."
        )
    return template
