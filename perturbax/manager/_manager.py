"""The Manager: a front on the engine, for a loop that calls it at every step."""

import contextlib
import functools
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.catalog import Keep
from perturbax.checkpoint import Policy
from perturbax.counts import whole_number
from perturbax.errors import DIVERGED_STATUS, DamageWarning, GivenUpError, InputError
from perturbax.faults import Detector
from perturbax.formats import Rename
from perturbax.health import OnMismatch
from perturbax.layout.leaves import PyTree
from perturbax.manager._engine import Engine, is_clean_exit, make_observers
from perturbax.manager._job import JobContext
from perturbax.manager._metrics import Metrics, log
from perturbax.manager._restore import restore
from perturbax.manager._settings import ManagerSettings
from perturbax.recovery import Report, RestoreRequest
from perturbax.schedule import Interval
from perturbax.state import (
    Translator,
    check_alike,
    check_flags,
    check_not_tied,
    check_not_traced,
    from_arrays,
    list_per_host,
    to_arrays,
)
from perturbax.storage import open_store


class Manager:
    """Protects a training run. Call `restore` first, then `save` after every step, on all ranks.

    Args:
        directory: Durable storage that all hosts share: a path, or a `gs://` or `s3://` URL.
        full_every: Steps between full checkpoints, which are ordinary Orbax ones; or a `timedelta`.
            Every interval that is left out is chosen, and kept up to date, from what saving costs
            and how often the run fails.
        policy: From `perturbax.checkpoint`. With it, patches are saved between full checkpoints,
            and recovery may be approximate.
        patch_every: Steps between patches, or a `timedelta`.
        keep: With "auto", the checkpoints that you asked for all stay, and at most six others.
            Otherwise it chooses among those that fell due, were forced or came first: the newest
            so many, None for all, or by a preservation policy of Orbax's, such as `BestN`.
        local_dir: A folder in each host's own memory or SSD, for snapshots.
        snapshot_every: Steps between snapshots, or a `timedelta`.
        tolerate: How many hosts may die at once with nothing lost.
        group_size: The most hosts that share checksums. Each group tolerates `tolerate` deaths.
        timeout: How long to wait for another rank before naming it in a `PeerError`: seconds, a
            `timedelta`, or text such as "10m".
        allow_nan: Save a state that holds NaN, instead of raising an error.
        mtbf: A first guess at the time between the job's failures: seconds, a `timedelta`, or
            text such as "6h". The run's own failures correct it.
        max_overhead: The share of wall time for which automatic saves may hold up the loop.
        hang_timeout: If neither `save` nor `should_save` is called for this long, the
            process prints its stacks and exits with `perturbax.errors.HANG_STATUS`. The first
            steps and the Manager's own work get ten times as long, plus `timeout`.
        on_replica_mismatch: What to do if copies that should be alike are not. "mend" saves a
            majority's with a warning, and raises a `ReplicaError` if there is none; "warn" then
            saves the commonest. "raise" always raises, and "ignore" leaves the devices unread.
        watch: The name of a metric that `save` is given, such as "loss". If it stays high or not
            finite, `save` raises a `DivergedError`. Or a `faults.Detector` for "loss", or a pair of
            a name and a detector.
        max_rollbacks: For one stretch of divergence. Then the job ends with
            `perturbax.errors.DIVERGED_STATUS`.
    """

    def __init__(
        self,
        directory: str | os.PathLike,
        *,
        full_every: Interval = None,
        policy: Policy | None = None,
        patch_every: Interval = None,
        keep: Keep = "auto",
        local_dir: str | os.PathLike | None = None,
        snapshot_every: Interval = None,
        tolerate: int = 1,
        group_size: int = 8,
        timeout: float | str | timedelta = 600.0,
        allow_nan: bool = False,
        mtbf: float | str | timedelta = "6h",
        max_overhead: float = 0.02,
        hang_timeout: float | str | timedelta | None = None,
        on_replica_mismatch: OnMismatch = "mend",
        watch: str | Detector | tuple[str, Detector] | None = None,
        max_rollbacks: int = 3,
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
            watch=watch,
            max_rollbacks=whole_number("max_rollbacks", max_rollbacks, 0),
        )
        self._settings, self._store, self._metrics = settings, open_store(directory), Metrics()
        self._engine: Engine | None = None  # From the first call on.
        self._restored: Report | None = None  # Until the next `save`.
        self._observers, self._is_closed = make_observers(), False
        self._last_steps = (-1, -1)  # The last two that the script named.
        self._stale_step: int | None = None  # The next of a loop that has not noticed a rollback.

    @property
    def should_stop(self) -> bool:
        """Whether a preemption notice came, and the last step passed to `save` is durable."""
        return self._engine is not None and self._engine.stopped_at is not None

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
        rename: Rename = None,
        allow_cast: bool = False,
        allow_missing: bool = False,
        allow_unused: bool = False,
    ) -> tuple[PyTree, Report]:
        """The newest state within reach, and where it came from. Nothing durable changes.

        After a `DivergedError` it is the newest exact one from before the trouble. Once
        `max_rollbacks` are used up, it exits with `perturbax.errors.DIVERGED_STATUS` instead.

        Args:
            template: A state like the saved one, of arrays or `ShapeDtypeStruct`s. The result has
                its shardings, which need not be the saved ones. Its functions, strings and other
                constants come back as they are.
            exact: Rule out approximate recovery.
            step: Restore this step. Later ones are set aside once the next save is committed.
            init: Makes the first state if nothing was ever saved. The default is `template`.
            rename: As for `load`. A leaf that was saved only under its new name is read from that,
                so the script can restart as it is.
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
        check_not_tied(template)
        engine, settings = self._join(), self._settings
        every = settings.patch_every if isinstance(settings.patch_every, int) else None
        request = RestoreRequest(
            step,
            exact,
            bool(settings.policy),
            every,
            *allowed,
            is_lossless=settings.is_lossless,
            rename=rename,
            max_rollbacks=settings.max_rollbacks,
        )
        peers, first = engine.job.peers, functools.cache(init or (lambda: template))
        has_diverged = engine.job.healer.error is not None
        with engine.exclusively():
            start, arrays = time.perf_counter(), Translator(peers.size).translate(template)
            if list_per_host(arrays.leaves):
                check_alike(peers, arrays.leaves)
            engine.forget_captures()
            make = init and (lambda: to_arrays(first(), peers.size))
            with _exiting_if_given_up(engine.job, is_chosen=step is not None):
                state, report, decision, event = restore(engine.job, request, arrays.tree, make)
            engine.restart(event, chosen=report.step if step is None else None)
        self._restored, (previous, last) = report, self._last_steps
        is_rollback = has_diverged and report.step <= previous < last
        self._stale_step = 2 * last - previous if is_rollback else None
        if report.source == "fresh":
            state = first()
            if decision.is_healing and init is None:
                _check_not_diverged(state)
        elif arrays.tree is not template:
            state = from_arrays(template, state)
        engine.advice.returned(state)
        engine.advice.restored(arrays, allow_cast=request.allow_cast)
        engine.watchdog.restart(report.step)
        seconds, damage = time.perf_counter() - start, decision.damage
        self._metrics.found(decision.last_steps)
        self._metrics.restored(report, seconds, len(damage), aloud=peers.rank == 0)
        if damage:
            message = f"Restored step {report.step} in spite of damage: {'; '.join(damage)}."
            warnings.warn(message, DamageWarning, stacklevel=2)
        for caution in decision.cautions:
            warnings.warn(caution, stacklevel=2)
        return state, report

    def skips(self, step: int) -> bool:
        """Whether this step's batch is to be passed over, because training diverged near it twice.

        It is the same on all ranks, and changes only in `restore`.

        Args:
            step: The number that `save` would be given after this batch.
        """
        engine, step = self._join(), self._follow(step)
        if is_skipped := engine.job.healer.skips(step):
            engine.watchdog.reached(step)
        return is_skipped

    def should_save(self, step: int) -> bool:
        """Whether `save` has anything to do at `step`, so that a loop can skip building the state.

        A preemption notice makes it true. So that one is heard, call this or `save` at every step,
        on every rank. Further calls with the same step only show `hang_timeout` that the rank is
        alive, and ranks may make different numbers of them.

        Args:
            step: The number of steps done, as for `save`.
        """
        return self._join().should_save(self._follow(step))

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
        on a preemption notice. Once that is saved, a call with a later step exits with status 75.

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
            DivergedError: On all ranks, for NaN in the state or for `watch`. Nothing is saved.
            StorageError: An earlier write failed. With several ranks, all raise it together.
            ReplicaError: On all ranks, as `on_replica_mismatch` says. Nothing is saved.
        """
        step = self._follow(step)
        if self._restored and self._restored.step == step:
            extra = self._restored.extra if extra is None else extra
            self._join().advice.saving_restored_step(step, state)
        ticket = self._join().save(step, state, extra=extra, force=force, metrics=metrics)
        self._restored = None
        return ticket is not None

    def wait(self) -> None:
        """Return once all that was saved is written, or raise the error that prevented it."""
        if self._engine and not self._is_closed:
            self._engine.wait()

    def close(self) -> None:
        """Save the last step in full, and release threads and memory. Closing twice is harmless."""
        self._close(sys.exc_info()[1], may_raise=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None = None, *_: object) -> None:
        self._close(error)

    def _join(self) -> Engine:
        if self._is_closed:
            raise InputError("This Manager is closed. Use it inside its `with` block.")
        if self._engine is None:
            self._engine = Engine(
                self, self._settings, self._store, self._metrics, observers=self._observers
            )
        return self._engine

    def _follow(self, step: int) -> int:
        """Check the step that the loop has reached."""
        step, stale, self._stale_step = whole_number("step", step, 0), self._stale_step, None
        if step == stale and self._restored:
            raise InputError(
                f"`restore` went back to step {self._restored.step}, but the loop has gone on with "
                f"step {step}, so the steps between would be left out. Catch `DivergedError` "
                "outside the loop, and begin that anew at `report.step + 1`."
            )
        if step != self._last_steps[1]:
            self._last_steps = self._last_steps[1], step
        return step

    def _close(self, error: BaseException | None, *, may_raise: bool = False) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if self._engine:
            self._engine.close(is_clean=is_clean_exit(error), may_raise=may_raise)
            if error and not (is_clean_exit(error) or was_closed):
                self._engine.note_error(error)


def _check_not_diverged(template: PyTree) -> None:
    floats = (x for x in jax.tree.leaves(template) if isinstance(x, jax.Array | np.ndarray))
    if any(jnp.issubdtype(x.dtype, jnp.inexact) and jnp.isnan(x).any() for x in floats):
        raise InputError(
            "Nothing sound was saved, so the run starts afresh, but the template holds NaN. Pass "
            "`restore` the first state and not the one that has diverged, or pass `init=`."
        )


@contextlib.contextmanager
def _exiting_if_given_up(job: JobContext, *, is_chosen: bool) -> Iterator[None]:
    """With a plain exit, which a loop that catches `DivergedError` lets through."""
    if isinstance(job.healer.error, GivenUpError) and not is_chosen:
        sys.exit(DIVERGED_STATUS)
    try:
        yield
    except GivenUpError as error:
        log.log(logging.DEBUG if job.peers.rank else logging.ERROR, "%s", error)
        raise SystemExit(DIVERGED_STATUS) from None
