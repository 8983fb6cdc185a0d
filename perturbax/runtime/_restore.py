"""A whole `restore`: recover the values, build the state, and protect it again."""

import dataclasses
from collections.abc import Callable

import jax

from perturbax.errors import InputError, StorageError
from perturbax.layout.leaves import PyTree, describe
from perturbax.runtime._build import build
from perturbax.runtime._capture import StateLayout
from perturbax.runtime._checks import describe_state
from perturbax.runtime._decision import Decision, RestoreRequest
from perturbax.runtime._extra import decode_extra
from perturbax.runtime._job import Job
from perturbax.runtime._recovery import Recovered, Recovery
from perturbax.runtime._report import Report


@dataclasses.dataclass(frozen=True)
class Restored:
    state: PyTree
    report: Report
    decision: Decision


def restore(
    job: Job, request: RestoreRequest, template: PyTree, init: Callable[[], PyTree] | None
) -> Restored:
    peers, treedef = job.peers, jax.tree.structure(template)
    layout = StateLayout.of(treedef, describe_state(template), peers.rank, peers.size)
    with jax.set_mesh(None):
        recovery = Recovery(job, request, layout, template)
        recovered = recovery.run()
        decision, is_fresh = recovered.decision, recovered.decision.source == "fresh"
        report = _report(decision, peers.rank, peers.size)
        state = template if is_fresh else _build(recovered, layout, template, job)
    if job.snapshots:
        if (leaves := describe(state)) != layout.leaves:  # Scalars come back as they were saved.
            layout = StateLayout.of(treedef, leaves, peers.rank, peers.size)
        if (lack := recovery.protect(recovered, layout, state)) and is_fresh:
            raise StorageError(lack)
        job.snapshots.note_room(lack)
    if is_fresh:
        state = init() if init else _check_concrete(template, job.catalog.where())
    job.seen, job.ever_approximate = recovered.seen, report.ever_approximate
    return Restored(state, report, decision)


def _build(recovered: Recovered, layout: StateLayout, template: PyTree, job: Job) -> PyTree:
    may_snapshot, values = recovered.decision.ticket and job.peers.size > 1, []
    parts = jax.tree.leaves(template), layout.leaves, recovered.leaves, recovered.pieces
    for x, leaf, stored, pieces in zip(*parts, strict=True):
        values.append(build(x, leaf, stored, pieces))
        if not may_snapshot:
            pieces.clear()
    return layout.treedef.unflatten(values)


def _report(decision: Decision, rank: int, size: int) -> Report:
    extras = tuple(map(decode_extra, decision.extras_of(range(decision.num_ranks))))
    return Report(
        decision.stamp.step,
        decision.source,
        decision.lost_hosts,
        decision.lost_fraction,
        decision.stale_steps,
        decision.is_tainted,
        extra=extras[rank] if len(extras) == size else None,
        extras=extras,
        lossless=decision.source == "patches" and decision.exact,
    )


def _check_concrete(template: PyTree, where: str) -> PyTree:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(template)):
        raise InputError(
            f"Nothing was saved in {where}, and the template is abstract. Pass `init=`, a "
            "function that makes the first state."
        )
    return template
