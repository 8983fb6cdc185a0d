"""A save with something due: wait for room, capture once, agree, and hand the capture out."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from msgspec import Struct, structs

from perturbax.errors import InputError, PeerError, StorageError, SupersededError
from perturbax.formats import Capture, Stamp, digest
from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import PyTree
from perturbax.runtime._arrays import Arrays, Translator
from perturbax.runtime._capture import Capturer, Order, StateLayout
from perturbax.runtime._checks import check_alive, check_not_empty, refuse_nan
from perturbax.runtime._finite import NanSearch, find_on_host
from perturbax.runtime._given import Flat, Given
from perturbax.runtime._job import Job
from perturbax.runtime._level import Level
from perturbax.runtime._per_host import check_alike, list_per_host
from perturbax.runtime._replicas import Replicas
from perturbax.runtime._schedule import Due

# Until the devices' search for NaN is compiled, the host searches a capture of up to this size
# itself. A larger one would take it longer than the compiler needs.
_MOST_SEARCHED_ON_HOST = 2**31


class _Status(Struct, array_like=True):
    doing: str
    failure: str | None = None  # Of an earlier write.
    lack_of_room: str | None = None
    can_search: bool = False  # Whether its devices are ready to search for NaN.
    per_host: str | None = None  # With a state: a digest of its `PerHost` shapes and dtypes.
    has_news: bool = False  # Whether the metrics that it adds are others than the step has.
    can_compare: bool | None = None  # With replicas: whether its devices are to compute checksums.
    has_nan: bool = False  # In a replicated leaf, where it may be one bad device's doing.


class _Verdict(Struct, array_like=True):
    failure: str | None = None
    lack_of_room: str | None = None
    can_search: bool = False
    epoch: str | None = None  # If the directory has just been claimed.
    per_host_differs: bool = False
    has_news: bool = False
    can_compare: bool | None = None  # None unless the replicas are to be compared now.
    has_nan: bool = False


class Latest(NamedTuple):
    """The newest capture."""

    due: Due
    layout: StateLayout
    capture: Capture
    strings: dict[str, str]  # Those of the state, which are not saved.


class _Prepared:
    """What is worked out once for each layout."""

    def __init__(
        self, layout: StateLayout, search: NanSearch | None, replicas: Replicas | None
    ) -> None:
        self.layout, self.search, self.replicas = layout, search, replicas
        # All ranks must launch the same programs, so they start to use the devices together.
        self.on_devices = layout.schema.nbytes > _MOST_SEARCHED_ON_HOST * layout.schema.num_ranks
        self.orders: dict[tuple[bool, ...], Order] = {}
        per_host = list_per_host(layout.leaves)
        self.per_host = digest(repr(per_host).encode()) if per_host else ""


class Saver:
    """All ranks make the same calls in the same order."""

    def __init__(self, job: Job, capturer: Capturer | None = None) -> None:
        self._job, self._capturer = job, capturer or Capturer()
        self._compiler = ThreadPoolExecutor(1, "perturbax-compiler")
        self._translator = Translator(job.peers.size)
        self._prepared: _Prepared | None = None
        self._serials = itertools.count(1)
        self._superseded: SupersededError | None = None
        self.latest: Latest | None = None

    @property
    def has_failed(self) -> bool:
        return any(level.background.error for level in self._job.levels)

    def save(self, due: Due, state: PyTree, flat: Flat, given: Given) -> None:
        """Return once `state`, which flattens to `flat`, may be donated."""
        if self._superseded:
            raise self._superseded
        job, made = self._job, []

        def work() -> _Status:
            arrays = self._translator.translate(state, flat)
            prepared = self._prepare(arrays)
            latest, with_nan = self._capture(prepared, due, arrays, given)
            made.extend([latest, prepared, arrays, with_nan])
            return _Status(
                f"is saving step {due.step}{', in full' * latest.due.full}",
                self._failure(),
                job.snapshots.lack_of_room() if job.snapshots and latest.due.snapshot else None,
                bool(prepared.search and prepared.search.is_compiled),
                prepared.per_host,
                can_compare=prepared.replicas and prepared.replicas.checksums.prefers_devices,
                has_nan=bool(with_nan),
            )

        verdict = self._agree(due.step, work, in_full=lambda: made[0].due.full)
        self._raise_failure(verdict)
        latest, prepared, arrays, with_nan = made
        tree, epoch = arrays.tree, verdict.epoch
        if verdict.per_host_differs:
            check_alike(job.peers, latest.layout.leaves)
        if verdict.can_compare is not None:
            tree = self._compare(verdict, latest, arrays, with_nan)
            if not job.durable.writer:  # Only now is it certain that something will be saved.
                epoch = job.peers.lead("claim the directory", lambda: job.claim(due.step), str)
        if job.snapshots and latest.due.snapshot:
            job.snapshots.note_room(verdict.lack_of_room)
            latest = latest._replace(due=latest.due._replace(snapshot=not verdict.lack_of_room))
        if epoch:
            job.start_writing(epoch)
        prepared.on_devices |= verdict.can_search
        self.latest, serial = latest, next(self._serials)
        for level in job.levels:
            level.save(latest.due, latest.layout, latest.capture, serial, tree)

    def has_saved_in_full(self, step: int) -> bool:
        """Whether the last save was a full checkpoint of `step`. It may still be being written."""
        due = self.latest and self.latest.due
        return bool(due and due.full and due.step == step and self._job.durable.has_chain)

    def add_metrics(self, measured: str) -> bool:
        """Give that checkpoint these metrics. Returns whether it had others."""
        if self._superseded:
            raise self._superseded
        assert self.latest is not None
        step, capture = self.latest.due.step, self.latest.capture
        doing, has_news = f"is adding metrics to step {step}", measured != capture.stamp.measured
        verdict = self._agree(step, lambda: _Status(doing, self._failure(), has_news=has_news))
        self._raise_failure(verdict)
        if verdict.has_news:
            stamp = structs.replace(capture.stamp, measured=measured)
            self.latest = self.latest._replace(capture=dataclasses.replace(capture, stamp=stamp))
            self._job.durable.add_metrics(step, measured)
        return verdict.has_news

    def object_to(self, step: int) -> None:
        """Join a save that other ranks wait in, though this one has passed it. All then raise."""
        self._agree(step, lambda: _Status(f"passed step {step} with nothing to save"))

    def save_latest_in_full(self) -> None:
        """Make a full checkpoint of the newest capture. It needs no device."""
        assert self.latest is not None
        due, layout, capture, _ = self.latest
        due = due._replace(full=True, patch=False, follows=due.step - 1, counts=False)
        self._job.durable.save_full(due, layout, capture, next(self._serials))

    def wait(self) -> None:
        """Return once all is written, or raise the first error."""
        errors = [level.take_error() for level in self._job.levels]
        if isinstance(errors[0], SupersededError):
            self._superseded = errors[0]
        if error := next(filter(None, errors), None):
            raise error

    def drain(self, *, but_raise: Level | None = None) -> None:
        """As `wait`, for a job that is being ended. Errors have been logged, and are dropped.

        Args:
            but_raise: A level whose error is raised all the same.
        """
        for level in self._job.levels:
            error = level.take_error()
            if isinstance(error, SupersededError):
                self._superseded = error
            if error and level is but_raise:
                raise error

    def settle(self) -> None:
        """Return once all ranks are here, and have used up their captures."""
        self._job.peers.together("settle", lambda: [level.settle() for level in self._job.levels])

    def free_memory(self) -> None:
        """Before a recovery. If that fails, saving goes on with a new chain."""
        self._job.durable.end_chain()
        self._capturer.release()
        self.latest = None

    def resign(self) -> None:
        """After a recovery: the next save claims the directory anew."""
        self._job.durable.writer = self._superseded = None

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        for level in self._job.levels:
            level.close()
        self.free_memory()

    def _failure(self) -> str | None:
        errors = (level.background.error for level in self._job.levels)
        return next((str(error) for error in errors if error), None)

    def _raise_failure(self, verdict: _Verdict) -> None:
        if verdict.failure:
            self.wait()
            raise PeerError(verdict.failure)

    def _capture(
        self, prepared: _Prepared, due: Due, arrays: Arrays, given: Given
    ) -> tuple[Latest, list[int]]:
        """Also returns the replicated leaves that have NaN."""
        job, layout, values, text = self._job, prepared.layout, arrays.values, given.extra()
        check_alive(layout.leaves, values)
        for level in job.levels:
            due = level.prepare(due, layout, arrays.tree)
        self.latest = None  # So that its memory can be used again.
        pieces, with_nan = self._copy(prepared, due, values)
        tally = job.account.saving(due, layout.schema.nbytes / layout.schema.num_ranks)
        stamp = Stamp(due.step, time.time(), job.ever_approximate, given.measured, tally)
        capture = Capture(layout.schema, pieces, stamp, text)
        return Latest(due, layout, capture, arrays.strings), with_nan

    def _compare(
        self, verdict: _Verdict, latest: Latest, arrays: Arrays, with_nan: list[int]
    ) -> PyTree:
        """Compare the replicas and mend the capture. Returns the state for the levels."""
        assert self._prepared and self._prepared.replicas
        job, search, step = self._job, self._prepared.search, latest.due.step
        mending = self._prepared.replicas.compare(
            step, arrays.values, latest.capture.pieces, on_devices=bool(verdict.can_compare)
        )

        if search and (verdict.has_nan or mending.leaves):
            suspects = sorted({*with_nan, *mending.leaves}.intersection(search.floats))
            job.peers.together(
                "search its replicas for NaN",
                lambda: refuse_nan(step, arrays.leaves, list(filter(mending.has_nan, suspects))),
            )
        if mending.leaves and job.durable.reads_devices:
            return latest.layout.treedef.unflatten(mending.on_devices())
        return arrays.tree

    def _copy(
        self, prepared: _Prepared, due: Due, values: list[Any]
    ) -> tuple[list[Pieces], list[int]]:
        """The shards that the levels need, and the replicated leaves with NaN. Other NaN raises."""
        layout, search, on_devices = prepared.layout, prepared.search, prepared.on_devices
        on_host = [] if search is None else search.on_host if on_devices else search.floats
        key = due.full, due.patch, due.snapshot, on_devices
        if key not in prepared.orders:
            needed = [level.shards(due, layout) for level in self._job.levels if due.anything]
            prepared.orders[key] = layout.order(itertools.chain(*needed, layout.held(on_host)))
        finish = search.start_on_devices(values) if search and on_devices else list
        pieces = self._capturer.copy(layout, prepared.orders[key], values)
        with_nan = sorted(finish() + find_on_host(pieces, on_host))
        if not (prepared.replicas and prepared.replicas.leaves.issuperset(with_nan)):
            refuse_nan(due.step, layout.leaves, with_nan)
        return pieces, with_nan

    def _prepare(self, arrays: Arrays) -> _Prepared:
        leaves, old = arrays.leaves, self._prepared
        if old is None or old.layout.leaves != leaves:
            check_not_empty(leaves)
            treedef = jax.tree.structure(arrays.tree)
            peers, allow_nan = self._job.peers, self._job.settings.allow_nan
            layout = StateLayout.of(treedef, leaves, peers.rank, peers.size)
            search = None if allow_nan else NanSearch(leaves, self._compiler)
            replicas = Replicas.if_any(self._job, layout, self._compiler)
            old = self._prepared = _Prepared(layout, search, replicas)
        return old

    def _agree(
        self, step: int, work: Callable[[], _Status], in_full: Callable[[], bool] = bool
    ) -> _Verdict:
        job = self._job

        def judge(statuses: list[_Status]) -> _Verdict:
            for rank, status in enumerate(statuses):
                if status.failure:
                    return _Verdict(failure=f"A write failed on rank {rank}: {status.failure}")
            if len(kinds := {status.per_host for status in statuses}) > 1 and None not in kinds:
                return _Verdict(per_host_differs=True)
            for rank, status in enumerate(statuses):
                if status.doing != statuses[0].doing:
                    raise PeerError(
                        f"Rank 0 {statuses[0].doing}, but rank {rank} {status.doing}. Call `save` "
                        "with the same step and `force` on every rank, and `metrics` on all or "
                        "none."
                    )
            lack = next(filter(None, (status.lack_of_room for status in statuses)), None)
            if lack and job.durable.writer is None and job.seen is None:  # Nothing is at stake yet.
                raise StorageError(lack)
            with_nan = any(status.has_nan for status in statuses)
            can_compare = self._plan_comparison(statuses, is_needed=with_nan or in_full())
            epoch = None if job.durable.writer or can_compare is not None else job.claim(step)
            can_search = all(status.can_search for status in statuses)
            has_news = statuses[0].has_news
            return _Verdict(None, lack, can_search, epoch, False, has_news, can_compare, with_nan)

        return job.peers.agree("reach the next save", work, judge, (_Status, _Verdict))

    def _plan_comparison(self, statuses: list[_Status], *, is_needed: bool) -> bool | None:
        """On rank 0: None to leave the replicas unread, or else whether the devices read them."""
        ready = {status.can_compare for status in statuses}
        if None in ready and len(ready) > 1:
            raise InputError(
                "Some ranks' states have replicated leaves, and others' do not. Pass the same "
                "state, with the same shardings, on every rank."
            )
        replicas = None if None in ready else self._prepared and self._prepared.replicas
        return all(ready) if replicas and (is_needed or replicas.is_due()) else None
