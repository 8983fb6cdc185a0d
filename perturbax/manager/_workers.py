"""The levels' jobs. Each runs straight through, and waits for no other job of its rank."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perturbax.catalog import RemovedError, Writer
from perturbax.errors import StorageError
from perturbax.formats import Capture, Coding, Generation, Stamp
from perturbax.health import process
from perturbax.layout.boxes import Box, Pieces, contains
from perturbax.manager._job import JobContext
from perturbax.saves import ChainReader
from perturbax.schedule import Amend, Failed, Finished, Plan, Work

_log = logging.getLogger("perturbax")
_LEVELS = {"encode": "patch", "patch": "patch", "full": "full", "snapshot": "snapshot"}


class _Encoded(NamedTuple):
    """A rank's part of a patch, which shares no memory with the capture."""

    stamp: Stamp
    extra: str
    coding: Coding
    pieces: Sequence[np.ndarray] | Exception  # Its write tells all ranks of a failure.


class Workers:
    """`run` may be called by one thread for each worker at a time."""

    def __init__(self, job: JobContext) -> None:
        self._job, self._policy_peers = job, job.peers.fork("policy")
        self._policy_error: Exception | None = None  # After one, its references are of no state.
        self._has_noted_notice = False

    def run(self, work: Work) -> Finished | Failed:
        start, metrics, step = time.perf_counter(), self._job.metrics, work.name.step
        if self._job.peers.rank == 0 and work.kind in ("full", "patch", "amend"):
            self._keep_chronicle(work)
        try:
            result = getattr(self, f"_{work.kind}")(work)
        except _ChainLostError as error:
            _log.warning("The next save will be a full checkpoint: %s", error)
            return Failed(work.worker)
        except Exception as error:
            metrics.failed(_LEVELS[work.worker], step, error)  # The script may never hear of it.
            return Failed(work.worker, error)
        seconds = time.perf_counter() - start
        if work.kind == "encode":
            return Finished(work.worker, seconds, 0, result, work.payload.patcher.most_waiting)
        if work.kind in ("full", "patch", "snapshot"):
            metrics.wrote(work.kind, step, result, seconds)
        return Finished(work.worker, seconds, result or 0)

    @property
    def _writer(self) -> Writer:
        assert self._job.writer is not None
        return self._job.writer

    def _keep_chronicle(self, work: Work) -> None:
        verdict, chronicle = work.verdict, self._job.chronicle
        chronicle.flush(with_trace=work.kind != "patch")
        cause = verdict.tally.cause if isinstance(verdict, Plan) else verdict and verdict.cause
        if cause == "notice" and not self._has_noted_notice:
            self._has_noted_notice = True
            why = process.explain_notice() or "The job was sent SIGTERM."
            chronicle.note("preemption", work.name.step, why, ends_job=True)

    def _rebase(self, work: Work) -> None:
        try:
            work.payload.run_policy(work.payload.capture)
            self._policy_error = None
        except Exception as error:  # The patch that follows raises it.
            self._policy_error = error

    def _resume(self, work: Work) -> None:
        job, taken = self._job, work.payload
        resumed, job.resumed, schema = job.resumed, None, taken.capture.schema
        assert resumed is not None

        def set_references() -> None:
            pieces, boxes = resumed.pieces, sorted(set(taken.patcher.boxes(starting=True)))
            if not (pieces and resumed.schema == schema and _covers(pieces, boxes)):
                wanted: list[list[Box]] = [[] for _ in schema.leaves]
                for i, box in boxes:
                    wanted[i].append(box)
                pieces = ChainReader(job.catalog.store, resumed.tail.route).read(wanted)
            stamp = Stamp(work.name.step, 0.0, False)
            taken.patcher.start(None)(Capture(schema, pieces, stamp, "null"))

        try:
            self._policy_peers.together("read the chain that it goes on with", set_references)
        except (OSError, StorageError) as error:
            raise _ChainLostError(error) from error
        self._policy_error = None

    def _encode(self, work: Work) -> _Encoded:
        capture = work.payload.capture
        try:
            pieces = self._policy_error or work.payload.run_policy(capture)
        except Exception as error:
            pieces = self._policy_error = error
        return _Encoded(capture.stamp, capture.extra, work.payload.patcher.coding, pieces)

    def _patch(self, work: Work) -> int:
        (stamp, extra, coding, pieces), plan = work.payload, work.verdict
        assert isinstance(plan, Plan) and plan.parent and work.root

        def body() -> Sequence[np.ndarray]:
            if isinstance(pieces, Exception):
                raise pieces
            return pieces

        place = {"root": work.root, "parent": plan.parent, "follows": plan.follows}
        try:
            return self._writer.write_patch(work.name, stamp, extra, body, coding=coding, **place)
        except RemovedError as error:
            raise _ChainLostError(error) from error

    def _full(self, work: Work) -> int:
        taken, plan = work.payload, work.verdict
        assert isinstance(plan, Plan) and plan.reason
        return self._writer.write_full(
            work.name,
            taken.capture,
            taken.outline,
            items=taken.items,
            blocks=taken.patcher and taken.patcher.blocks,
            follows=plan.follows,
            reason=plan.reason,
            is_final=plan.is_final,
        )

    def _amend(self, work: Work) -> None:
        news = work.verdict
        assert isinstance(news, Amend)
        self._writer.amend(
            work.name, metrics=news.metrics, cause=news.cause, is_final=news.is_final
        )

    def _clean(self, work: Work) -> None:
        self._writer.clean_up(work.name, work.spared)

    def _snapshot(self, work: Work) -> int:
        taken, snapshots = work.payload, self._job.snapshots
        assert snapshots is not None
        generation = taken.generation or Generation(work.name.epoch, work.name.serial)
        durable = taken.durable if taken.generation else self._writer.last
        return snapshots.taker.take(taken.placement, taken.capture, generation, durable)

    def _discard(self, work: Work) -> None:
        assert self._job.snapshots is not None
        try:
            self._job.snapshots.taker.discard(work.name.epoch)
        except (OSError, StorageError) as error:
            _log.warning("Could not remove the snapshots of the finished job: %s", error)


def _covers(pieces: Sequence[Pieces], boxes: Sequence[tuple[int, Box]]) -> bool:
    return all(any(contains(outer, box) for outer in pieces[i]) for i, box in boxes)


class _ChainLostError(Exception):
    """No patch can go on the chain, for a reason that is no failure of this job's writing."""
