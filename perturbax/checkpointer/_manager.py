"""A Manager with what a `Checkpointer` needs besides: it goes on without a `restore`, says when a
save is written, and deletes on request."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils

from perturbax.durable import Origin, Store
from perturbax.durable.deletion import delete_plain, delete_step
from perturbax.errors import DamageWarning
from perturbax.layout.leaves import PyTree
from perturbax.runtime._advice import Advice
from perturbax.runtime._decision import Decision
from perturbax.runtime._job import Job
from perturbax.runtime._judge import Judge
from perturbax.runtime._load import load
from perturbax.runtime._manager import Manager
from perturbax.runtime._preemption import Notices
from perturbax.runtime._recovery import reading
from perturbax.runtime._schedule import Due
from perturbax.runtime.adapter._ledger import Ledger, Saved
from perturbax.runtime.adapter._response import Response, after
from perturbax.runtime.adapter._survey import request_for, survey

_log = logging.getLogger("perturbax")


class _Deaf(Notices):
    """Orbax's callers do not look at `should_stop`, so the Manager must not hear of notices."""

    def poll(self) -> bool:
        return False


class AdaptedManager(Manager):
    def __init__(self, directory: Any, **settings: Any) -> None:
        super().__init__(directory, **settings)
        self._notices, self._signals = _Deaf(), Notices()
        self._advice = Advice(ranks_by_metrics=False)  # Orbax drops such metrics without a word.
        self._newest: Decision | None = None  # As `resume` found it, until the next save.

    @property
    def job(self) -> Job:
        return self._join().job

    @property
    def store(self) -> Store:
        return self._store

    @property
    def is_inherited(self) -> bool:
        return self._is_inherited()

    def resume(self, *, probe: bool, first_counts: bool) -> Ledger:
        """Go on from the newest step, as after a `restore` of it.

        Args:
            first_counts: Whether a new run's first save counts as a checkpoint that fell due.
        """
        self.wait()
        job, saver, lookout = self._join()
        job.durable.overlaps = False  # A step that Orbax's policy drops must go at once.
        with lookout.quiet(), reading(self.store.root):
            newest, ledger, seen = survey(job, probe=probe)
            if not self._has_just_saved(newest):
                saver.free_memory()
                saver.resign()
                if job.snapshots:
                    job.snapshots.taker.begin_after(newest.ticket and newest.ticket.generation)
                job.seen, job.ever_approximate = seen, newest.stamp.ever_approximate
                is_new = newest.source == "fresh" and first_counts
                self._schedule.restart(None if is_new else newest.stamp.step, newest.reached)
        self._newest = newest
        if damage := "; ".join(newest.damage):
            message = f"The latest step is {newest.stamp.step}, in spite of damage: {damage}."
            warnings.warn(message, DamageWarning, stacklevel=4)
        for caution in newest.cautions:
            _log.warning("%s", caution)
        return ledger

    @contextlib.contextmanager
    def patient(self, *, restarts: bool = False) -> Iterator[None]:
        """Surrounds slow work that is no hang. If the loop then `restarts`, it may compile."""
        watchdog = self._join().lookout.watchdog
        with watchdog.patient():
            yield
            if restarts:
                watchdog.restart()

    def due(self, step: int) -> Due:
        return self._due(step)

    def pass_step(self, step: int, *, is_final: bool) -> None:
        """Nothing is saved at this step, so another rank that waits in a save is to be told."""
        self._join().lookout.passed(step, is_final=is_final)

    def is_preempted(self, step: int) -> bool:
        """Among several ranks it counts by steps, like Orbax: trainers ask JAX themselves too."""
        if not jax.distributed.is_initialized():
            return self._signals.poll()
        is_on = jax.config.jax_enable_preemption_service  # type: ignore
        return is_on and multihost_utils.reached_preemption_sync_point(step)

    def pass_signal_on(self) -> None:
        """Let SIGTERM do what it would have done under Orbax. By default it ends the process."""
        self._signals.close()
        self._signals = Notices()

    def begin(self, step: int, state: PyTree, obsolete: Sequence[str], **options: Any) -> Response:
        """`save`, and once that is committed, remove the `obsolete` folders of plain Orbax's."""
        self._given = self._restored = None  # A step that is saved again inherits nothing.
        schedule = copy.copy(self._schedule)
        if schedule.due(step).repeats:
            self._schedule.restart(step - 1, step)
        try:
            self.save(step, state, **options)
        except BaseException:
            self._schedule = schedule
            raise
        job, self._newest = self.job, None

        def tidy() -> None:
            try:
                for folder in obsolete if job.peers.rank == 0 else ():
                    delete_plain(self.store, folder)
            except OSError as error:
                _log.warning("Could not clean up %s: %s", self.store.root, error)

        durable, *others = (level.background for level in job.levels)
        return Response([after(durable, step, tidy), *(after(x, step) for x in others)])

    def find(self, step: int, *, is_tip: bool) -> Decision:
        """Where a step of ours is best read from. With snapshots, all ranks must ask alike."""
        self.wait()
        job, _, lookout = self._join()
        if self._newest is None and is_tip and job.snapshots:
            with lookout.quiet():
                self._newest = survey(job, probe=False).newest
        if self._newest and self._newest.stamp.step == step and not self._newest.plain:
            return self._newest
        return Judge(Origin(job.catalog), request_for(job, step)).decide(None)

    def read(self, found: Decision, template: PyTree, *, allow_unused: bool = True) -> PyTree:
        options = {"step": found.stamp.step, "allow_cast": True, "allow_unused": allow_unused}
        if found.ticket and template is not None:
            self.save_last_in_full()  # A recovery frees the capture that `close` would use.
            job, seen, has_written = self.job, self.job.seen, self.job.durable.writer is not None
            state, report = self.restore(template, **options)
            if not has_written:  # What another job has saved since the listing must stop this one.
                job.seen = seen
            self._schedule.restart(report.step, report.step)  # Anything later is damaged.
        else:
            state, report = load(self.store.root, template, exact=False, **options)
            self.job.ever_approximate |= report.ever_approximate
        if cast := report.cast:
            more = f" and {len(cast) - 3} more" * (len(cast) > 3)
            _log.warning("Cast %s%s to the dtypes that were asked for.", ", ".join(cast[:3]), more)
        return state

    def delete(self, saved: Saved, *, is_tip: bool = False, has_snapshots: bool = False) -> None:
        """Remove a step and what builds on it.

        Args:
            has_snapshots: Whether the snapshots are of it, or of what builds on it.
        """
        self.wait()
        job, _, lookout = self._join()

        def remove_snapshots() -> None:
            if job.snapshots and has_snapshots:
                job.snapshots.taker.folder.remove(lambda _: True)

        def remove(_: list[None]) -> None:
            if saved.is_plain:
                delete_plain(self.store, saved.folder)
            else:
                delete_step(job.catalog, saved.step, with_patches_before=is_tip)

        with lookout.quiet():
            job.peers.agree("delete a step", remove_snapshots, remove, (None, None))

    def save_last_in_full(self) -> None:
        """Make a checkpoint of the last patch or snapshot: a trainer takes `latest` to be one."""
        self.wait()
        job, saver, lookout = self._join()
        if saver.latest is None or job.durable.has_in_full(step := saver.latest.due.step):
            return
        if job.durable.can_save_in_full(saver.latest.due):
            with lookout.quiet():
                saver.save_latest_in_full()
            self.wait()
        else:
            _log.warning("Step %d is saved as a patch only. Pass force=True to end a run.", step)

    def _has_just_saved(self, newest: Decision) -> bool:
        ticket, route, writer = newest.ticket, newest.route, self.job.durable.writer
        epoch = ticket.generation.epoch if ticket else route and route.entries[-1].name.epoch
        return bool(writer and (writer.epoch, self._schedule.last) == (epoch, newest.stamp.step))

    def _close(self, *, is_failing: bool) -> None:
        try:
            super()._close(is_failing=is_failing)
        finally:
            self._signals.close()
