"""A whole `restore`: recover the values, build the state, and protect it again."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable

import jax

from perturbax.durable import Origin
from perturbax.errors import InputError, StorageError
from perturbax.formats import Capture, Generation
from perturbax.layout.leaves import PyTree, describe, is_abstract
from perturbax.runtime._capture import StateLayout
from perturbax.runtime._checks import describe_state
from perturbax.runtime._decision import Decision, RestoreRequest
from perturbax.runtime._job import Job
from perturbax.runtime._patching import Heritage
from perturbax.runtime._recovery import Recovery
from perturbax.runtime._report import Report
from perturbax.runtime._template import Filling, on_devices
from perturbax.snapshots import Stocktaker


@dataclasses.dataclass(frozen=True)
class Restored:
    state: PyTree
    report: Report
    decision: Decision


def restore(
    job: Job, request: RestoreRequest, template: PyTree, init: Callable[[], PyTree] | None
) -> Restored:
    template = on_devices(template)
    peers, treedef = job.peers, jax.tree.structure(template)
    layout = StateLayout.of(treedef, describe_state(template), peers.rank, peers.size)
    filling = Filling(template, layout.leaves, layout.boxes(), request.allow, init)
    recovery = Recovery(peers, Origin(job.catalog), request, filling)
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
        tail = decision.tail if filling.match.is_whole else None
        may_snapshot_again = decision.ticket is not None and peers.size > 1 and decision.exact
        may_extend_chain = decision.ticket is None and tail is not None
        state = filling.build(peers, keep_pieces=may_snapshot_again or may_extend_chain)
        report = filling.explain(report)
    if (job.snapshots or tail) and (leaves := describe(state)) != layout.leaves:
        # Scalars come back as they were saved.
        layout = StateLayout.of(treedef, leaves, peers.rank, peers.size)
    if job.snapshots:
        if (lack := _protect(job, decision, filling, layout, state)) and is_fresh:
            raise StorageError(lack)
        job.snapshots.note_room(lack)
    if is_fresh:
        state = init() if init else _check_concrete(template, job.catalog.where())
    job.seen, job.ever_approximate = recovery.seen, report.ever_approximate
    job.durable.heritage = tail and Heritage(
        tail, layout.schema, None if decision.ticket else filling.pieces
    )
    job.account.restored(decision, is_rollback=request.step is not None)
    return Restored(state, report, decision)


def _recover(job: Job, recovery: Recovery) -> Decision:
    epochs = recovery.look()
    if not job.snapshots:
        return recovery.run()
    with contextlib.closing(Stocktaker(job.snapshots.taker.folder, job.members, epochs)) as stock:
        try:
            return recovery.run((stock, job.snapshots.link))
        finally:
            job.snapshots.link.hang_up()


def _protect(
    job: Job, decision: Decision, filling: Filling, layout: StateLayout, state: PyTree
) -> str | None:
    """Go on with snapshots from a recovery. Returns why not, if a host has no room for them.

    A state that now has one copy too few is snapshotted again, in the background. The shards that
    were read serve as its capture. One that was cast, filled in, cut down or mixed from two steps
    is not what was saved, and must not pass for that.
    """
    level, ticket, peers = job.snapshots, decision.ticket, job.peers
    assert level is not None
    level.taker.begin_after(ticket and ticket.generation)
    placement = level.place(layout, state)

    def judge(lacks: list[str | None]) -> tuple[str | None, str]:
        return next(filter(None, lacks), None), secrets.token_hex(4)

    types = str | None, tuple[str | None, str]
    lack, tag = peers.agree("check its room for snapshots", level.lack_of_room, judge, types)
    if (
        ticket
        and level.tolerate
        and not lack
        and decision.exact
        and filling.match.is_whole
        and (ticket.servers.absent or ticket.rule != placement.rule)
    ):
        generation = Generation(*ticket.generation[:2], ticket.retake, tag)
        own = decision.extras_of(range(peers.rank, decision.num_ranks, peers.size))
        extras = (own[0], None) if decision.num_ranks == peers.size else ("null", own)
        capture = Capture(layout.schema, filling.pieces, decision.stamp, *extras)
        level.take(capture, generation, ticket.durable)
    return lack


def _check_concrete(template: PyTree, where: str) -> PyTree:
    if any(map(is_abstract, jax.tree.leaves(template))):
        raise InputError(
            f"Nothing was saved in {where}, and the template is abstract. Pass `init=`, a "
            "function that makes the first state."
        )
    return template
