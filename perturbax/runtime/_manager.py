"""The Manager: a thin front for the schedule, the saver and the recovery."""

import contextlib
import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Self

import jax

from perturbax.checkpoint import Policy
from perturbax.counts import whole_number
from perturbax.durable import Keep, looks_at_metrics, open_store
from perturbax.errors import DamageWarning, InputError
from perturbax.layout.leaves import PyTree
from perturbax.runtime._advice import Advice
from perturbax.runtime._arrays import Translator, from_arrays, to_arrays
from perturbax.runtime._checks import check_flags, check_not_traced, wait_for_values
from perturbax.runtime._decision import Decision, RestoreRequest
from perturbax.runtime._given import Flat, Given
from perturbax.runtime._job import Job
from perturbax.runtime._joined import Joined
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._observers import Progress, make_observers
from perturbax.runtime._pacer import Pacer
from perturbax.runtime._per_host import check_alike, list_per_host
from perturbax.runtime._preemption import Notices, postponing_handler
from perturbax.runtime._report import Report
from perturbax.runtime._restore import restore
from perturbax.runtime._schedule import Due, Schedule
from perturbax.runtime._settings import Interval, ManagerSettings, OnMismatch


class Manager:
    """Protects a training run. Call `restore` first, then `save` after every step, on all ranks.

    Args:
        directory: Durable storage that all hosts share: a path, or a `gs://` or `s3://` URL.
        full_every: Steps between full checkpoints, which are ordinary Orbax ones; or a `timedelta`.
            Without it, every interval that is not given is chosen, and kept up to date, from what
            saving costs and how often the run fails.
        policy: From `perturbax.checkpoint`. With it, patches are saved between full checkpoints,
            and recovery may be approximate.
        patch_every: Likewise for patches. With `full_every`, the default is a 48th of that.
        keep: How many of the full checkpoints that fell due to keep, each with its patches.
            Or None for all, or a preservation policy of Orbax's, such as `BestN`. Whatever it
            says, the newest state stays, and patches stay only for the newest checkpoints.
        local_dir: A folder in each host's own memory or SSD, for snapshots.
        snapshot_every: Likewise for snapshots. With `full_every`, the default is every step.
        tolerate: How many hosts may die at once with nothing lost.
        group_size: The most hosts that share checksums. Each group tolerates `tolerate` deaths.
        timeout: How long to wait for another rank before naming it in a `PeerError`: seconds, a
            `timedelta`, or text such as "10m".
        allow_nan: Save a state that holds NaN, instead of raising an error.
        mtbf: A first guess at the time between the job's failures: seconds, a `timedelta`, or
            text such as "6h". The run's own failures correct it.
        max_overhead: The share of wall time for which automatic saves may hold up the loop.
        hang_timeout: Likewise, the time without a call of `save` or `should_save` after
            which the process prints its stacks and exits with `perturbax.errors.HANG_STATUS`. The
            first steps and the Manager's own work get ten times as long, plus `timeout`.
        on_replica_mismatch: What to do if devices that should hold the same values do not: "warn"
            and save the majority's copy, "raise" a `ReplicaError`, or "ignore" and not even look.
    """

    def __init__(
        self,
        directory: str | os.PathLike,
        *,
        full_every: Interval = None,
        policy: Policy | None = None,
        patch_every: Interval = None,
        keep: Keep = 2,
        local_dir: str | os.PathLike | None = None,
        snapshot_every: Interval = None,
        tolerate: int = 1,
        group_size: int = 8,
        timeout: float | str | timedelta = 600.0,
        allow_nan: bool = False,
        mtbf: float | str | timedelta = "6h",
        max_overhead: float = 0.02,
        hang_timeout: float | str | timedelta | None = None,
        on_replica_mismatch: OnMismatch = "warn",
    ) -> None:
        settings = ManagerSettings(
            full_every=full_every,
            policy=policy,
            patch_every=patch_every,
            keep=keep,
            local_dir=None if local_dir is None else os.fspath(local_dir),
            snapshot_every=snapshot_every,
            tolerate=tolerate,
            group_size=group_size,
            timeout=timeout,
            allow_nan=allow_nan,
            mtbf=mtbf,
            max_overhead=max_overhead,
            hang_timeout=hang_timeout,
            on_replica_mismatch=on_replica_mismatch,
        )
        self._store, self._schedule = open_store(directory), Schedule(settings)
        self._metrics, self._notices, self._observers = Metrics(), Notices(), make_observers()
        self._joined: Joined | None = None
        self._pacer: Pacer | None = None  # Once joined, if any interval goes by the clock.
        self._given: Given | None = None
        self._restored: Report | None = None  # Until the next `save`.
        self._advice = Advice(ranks_by_metrics=looks_at_metrics(settings.keep))
        self._asked: int | None = None  # The step of a `should_save` since the last `save`.
        self._should_stop = self._closed = False
        self._pid = os.getpid()  # Of the process that used it last.
        self._callers: set[int] = set()  # The threads that are inside a call.

    @property
    def should_stop(self) -> bool:
        """Whether a preemption notice came, and the last step passed to `save` is durable."""
        return self._should_stop

    @property
    def metrics(self) -> dict[str, float]:
        """This rank's counts, bytes and seconds so far, under fixed keys such as "patch/bytes"."""
        return self._metrics.values.copy()

    def restore(
        self,
        template: PyTree,
        *,
        exact: bool = False,
        step: int | None = None,
        init: Callable[[], PyTree] | None = None,
        allow_cast: bool = False,
        allow_missing: bool = False,
        allow_unused: bool = False,
    ) -> tuple[PyTree, Report]:
        """The newest state within reach, and where it came from. Nothing durable changes.

        Args:
            template: A state like the saved one, of arrays or `ShapeDtypeStruct`s. The result has
                its shardings, which need not be the saved ones. Its functions, strings and other
                constants come back as they are.
            exact: Rule out approximate recovery.
            step: Restore this step. Later ones are set aside once the next save is committed.
            init: Makes the first state if nothing was ever saved. The default is `template`.
            allow_cast: Convert a leaf that was saved with another dtype than the template's.
            allow_missing: Let a leaf that was not saved keep the template's value.
            allow_unused: Pass over saved leaves that the template lacks.
        """
        step = None if step is None else whole_number("step", step, 0)
        exact, *allowed = check_flags(
            exact=exact,
            allow_cast=allow_cast,
            allow_missing=allow_missing,
            allow_unused=allow_unused,
        )
        if not (init is None or callable(init)):
            raise InputError("`init` is no function. Pass one that makes the first state.")
        check_not_traced(template)
        with self._calling("restore"):
            self.wait()
            start = time.perf_counter()
            job, saver, lookout = self._join()
            settings = job.settings
            every = settings.patch_every if isinstance(settings.patch_every, int) else None
            request = RestoreRequest(
                step,
                exact,
                bool(settings.policy),
                every,
                *allowed,
                is_lossless=settings.is_lossless,
            )
            arrays = Translator(job.peers.size).translate(template)
            first = functools.cache(init or (lambda: template))
            with lookout.quiet():
                if list_per_host(arrays.leaves):
                    check_alike(job.peers, arrays.leaves)
                saver.free_memory()
                make = init and (lambda: to_arrays(first(), job.peers.size))
                found = restore(job, request, arrays.tree, make)
                saver.resign()
            self._given = self._asked = None
            state, report, damage = found.state, found.report, found.decision.damage
            if report.source == "fresh":
                state = first()
            elif arrays.tree is not template:
                state = from_arrays(template, state)
            self._advice.restored(arrays, allow_cast=request.allow_cast)
            self._restart(job, report, found.decision)
            lookout.watchdog.restart(report.step)
            seconds = time.perf_counter() - start
            self._metrics.found(found.decision.last_steps)
            self._metrics.restored(report, seconds, len(damage), aloud=job.peers.rank == 0)
            if damage:
                message = f"Restored step {report.step} in spite of damage: {'; '.join(damage)}."
                warnings.warn(message, DamageWarning, stacklevel=2)
            for caution in found.decision.cautions:
                warnings.warn(caution, stacklevel=2)
            return state, report

    def should_save(self, step: int) -> bool:
        """Whether `save` has anything to do at `step`, so that a loop can skip building the state.

        A preemption notice makes it true. So that one is heard, call this or `save` at every step,
        on every rank. Further calls with the same step only show `hang_timeout` that the rank is
        alive, and ranks may make different numbers of them.

        Args:
            step: The number of steps done, as for `save`.
        """
        step = whole_number("step", step, 0)
        with self._calling("should_save"):
            lookout = self._join().lookout
            if is_new := step != self._asked and not (self._given and self._given.step == step):
                self._asked = step
            has_notice = self._notices.poll() if is_new else self._notices.has_heard()
            is_due = has_notice | self._due(step).anything
            if not is_due:
                lookout.passed(step, is_final=False)
            return is_due

    def save(
        self,
        step: int,
        state: PyTree,
        *,
        extra: Any = None,
        force: bool = False,
        metrics: Any = None,
    ) -> bool:
        """Save what is due at `step`, in the background. On return, `state` may be donated.

        The first call after `restore` always saves. A step before the last one is saved in full,
        and sets those after it aside. Calling it again with the same step costs nothing, and acts
        on a preemption notice.

        Args:
            step: The number of steps that `state` has been trained for.
            state: A pytree. Its arrays and numbers are saved.
            extra: This rank's JSON data and NumPy values, such as its input position: up to 1 MiB.
            force: Save a full checkpoint now.
            metrics: Numbers that describe this step, such as `{"loss": loss}`. They are stored
                with what is saved of this very step, and make nothing due. A second call with the
                step of a full checkpoint adds to its metrics, and does not write the state again.

        Returns:
            Whether anything is being saved.

        Raises:
            StorageError: An earlier write failed. With several ranks, all raise it together, at
                the next step that has something due.
            ReplicaError: On all ranks, as `on_replica_mismatch` says. Nothing is saved.
        """
        step = whole_number("step", step, 0)
        with self._calling("save"):
            job, saver, lookout = self._join()
            if extra is None and self._restored and self._restored.step == step:
                extra = self._restored.extra
            given = Given(step, flat := jax.tree.flatten(state), extra, metrics, self._given)
            asked, self._asked = self._asked == step, None  # Then the two calls count as one.
            if stopping := self._notices.has_heard() if asked else self._notices.poll():
                with lookout.quiet():
                    saver.drain()  # An earlier failure must not cost this step too.
            ending = stopping and not job.durable.has_in_full(step)
            due, reached = self._due(step, force=force, ending=ending), self._schedule.reached
            if is_saving := due.anything:
                due = self._save(due, state, flat, given)
            elif metrics is not None and saver.has_saved_in_full(step):
                given.measure()
                with lookout.talking(step):
                    is_saving = saver.add_metrics(given.measured)
            else:
                lookout.passed(step)
                given.extra()
                if job.peers.size == 1 and saver.has_failed:
                    saver.wait()
            self._schedule.saved(step, in_full=due.full)
            self._given, self._restored = given, None
            if due.rolls_back:
                warnings.warn(self._schedule.describe_rollback(due, reached), stacklevel=2)
            if stopping:
                with lookout.quiet():
                    saver.drain(but_raise=job.durable)
                self._notices.acted()
                self._should_stop = True
            for observer in self._observers:
                folder = job.snapshots.taker.folder.path if job.snapshots else None
                observer(Progress(step, folder, saver.settle))
            if is_saving and saver.latest:
                self._advice.saved(saver.latest)
            if metrics is not None and job.peers.rank == 0 and not saver.has_saved_in_full(step):
                self._advice.passed_over_metrics(step)
            return is_saving

    def wait(self) -> None:
        """Return once all that was saved is written, or raise the error that prevented it."""
        if self._joined:
            with postponing_handler(), self._joined.lookout.quiet():
                self._joined.saver.wait()

    def close(self) -> None:
        """Wait for the writes, and release threads and memory. Closing twice is harmless."""
        self._close(is_failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(is_failing=kind is not None)

    @contextlib.contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        if (caller := threading.get_ident()) in self._callers:
            raise InputError(
                f"`{name}` was called from within another call of this Manager, probably by a "
                f"signal handler. Let the handler set a flag, and call `{name}` from the loop."
            )
        with postponing_handler():
            try:
                self._callers.add(caller)
                yield
            finally:
                self._callers.discard(caller)

    def _restart(self, job: Job, report: Report, decision: Decision) -> None:
        """Schedule the saves that follow a recovery."""
        tail, is_fresh = job.durable.heritage and decision.tail, report.source == "fresh"
        self._restored = report
        self._schedule.restart(
            None if is_fresh else report.step,
            decision.reached,
            last_full=tail.full_step if tail else None,
            is_changed=bool(report.cast or report.missing or report.unused),
            is_hidden=bool(tail and tail.is_hidden),
        )
        if self._pacer:
            self._pacer.restart(max(decision.stamp.time - tail.full_time, 0) if tail else 0.0)

    def _due(self, step: int, *, force: bool = False, ending: bool = False) -> Due:
        """What is to be saved. At the steps that a pacer has named, the ranks meet to see."""
        lookout, schedule = self._join().lookout, self._schedule
        lookout.watchdog.reached(step)
        if self._pacer and self._pacer.is_due(step):
            lookout.passed(step, is_final=False)
            with lookout.quiet():
                agenda = self._pacer.meet(step)
            schedule.called = agenda.levels
            schedule.may_patch &= agenda.may_patch
        return schedule.due(step, force=force, ending=ending)

    def _save(self, due: Due, state: PyTree, flat: Flat, given: Given) -> Due:
        """Returns what had to be done."""
        (job, saver, lookout), start = self._join(), time.perf_counter()
        check_not_traced(flat[0])
        with lookout.watchdog.catching_up():
            wait_for_values(flat[0])  # They may never come, so the lookout must be free until then.
        ready = time.perf_counter()  # Until now the devices were training.
        given.measure()
        with lookout.talking(due.step), jax.set_mesh(None):
            saver.save(due, state, flat, given)
        assert saver.latest is not None
        due, now = saver.latest.due, time.perf_counter()
        self._metrics.paused(due.step, now - start)
        pause = self._pacer.saved(due, now - ready) if self._pacer else now - ready
        job.account.paused(pause)
        if job.peers.rank == 0:
            self._advice.paused(pause, job.settings.intervals)
        return due

    def _join(self) -> Joined:
        if self._closed:
            raise InputError("This Manager is closed. Use it inside its `with` block.")
        self._pid = os.getpid()
        if self._joined is None:
            settings = self._schedule.settings
            self._joined = joined = Joined.of(settings, self._store, self._metrics)
            self._pacer = Pacer(joined.job, self._metrics) if settings.goes_by_clock else None
            weakref.finalize(self, joined.lookout.watchdog.abandon)
        return self._joined

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, which lacks the threads and must not wait for them."""
        return os.getpid() != self._pid

    def _close(self, *, is_failing: bool) -> None:
        joined, self._closed = self._joined, True
        if joined is None or self._is_inherited():
            return
        job, saver, lookout = joined
        with postponing_handler(), contextlib.closing(lookout.watchdog), lookout.watchdog.patient():
            try:
                last = self._notices, self._schedule, self._given
                joined.leave(*last, has_stopped=self._should_stop, is_failing=is_failing)
                if not is_failing and job.settings.full_every is None and not job.peers.rank:
                    self._advice.ended(self._schedule.last, job.durable.writer)
            finally:
                saver.close()
                self._joined = self._given = self._pacer = None
                self._notices.close()
