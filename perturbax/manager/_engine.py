"""The engine as the script's thread sees it. `Manager` and `Checkpointer` are fronts on this.

A call with nothing due only passes the `Gate`. Any other is posted to the `Owner`, and the script
waits for the reply. No state changes on the script's thread but by a single assignment, so an
interrupt or a signal handler can strike anywhere.
"""

import contextlib
import logging
import math
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from msgspec.structs import replace

from perturbax.catalog import looks_at_metrics
from perturbax.cluster import JaxCoordinator, host_name
from perturbax.errors import (
    DIVERGED_STATUS,
    STOPPED_STATUS,
    DivergedError,
    InputError,
    PeerError,
    PerturbaxError,
    ReplicaError,
    SupersededError,
)
from perturbax.health import Watchdog, process, wait_for_dropped
from perturbax.layout.leaves import PyTree
from perturbax.manager._advice import Advice
from perturbax.manager._capturing import PATIENCE, Request
from perturbax.manager._job import JobContext
from perturbax.manager._metrics import Metrics
from perturbax.manager._owner import Owner, Ticket
from perturbax.manager._settings import ManagerSettings
from perturbax.manager._summons import Departure, Standing, Summons
from perturbax.saves import Items
from perturbax.schedule import (
    Call,
    Gate,
    Mark,
    Noticed,
    Pass,
    Plan,
    Position,
    Released,
    Restored,
    Run,
    Summoned,
    describe_leaving,
)
from perturbax.state import SaveArguments, check_not_traced, wait_for_values
from perturbax.storage import Store
from perturbax.threads import Latch

_log = logging.getLogger("perturbax")
_LOOK = 0.1  # Seconds between looks at whether the engine still runs.
_STRAY, _MOST_STRAY = 1.0, 8.0  # Seconds in a meeting after which the others are summoned.
_LONGEST_DROP = 10.0  # For which a finalizer waits. Its thread may hold a lock that a worker needs.


class Progress(NamedTuple):
    """A call of `save` that is about to return."""

    step: int
    snapshots: Path | None  # This host's folder.
    settle: Callable[[], None]  # Returns once every rank is here, and all captures are used up.
    bad_hosts: tuple[str, ...] = ()  # Those that were named for a bad replica.


Observer = Callable[[Progress], None]
_observer_factories: list[Callable[[], Observer | None]] = []


def observe_saves(factory: Callable[[], Observer | None]) -> None:
    """Call `factory` for each new front, and what it returns after each of its saves."""
    _observer_factories.append(factory)


def make_observers() -> list[Observer]:
    return [observer for factory in _observer_factories if (observer := factory())]


class Engine:
    """Meets the other ranks, which must all make the same calls.

    Args:
        front: When that is dropped, the engine ends.
        ends_with_state: Whether to end with the last step that was passed to `save`, and not just
            with the last that was captured.
    """

    def __init__(
        self,
        front: object,
        settings: ManagerSettings,
        store: Store,
        metrics: Metrics,
        *,
        ends_with_state: bool = True,
        observers: list[Observer] | None = None,
    ) -> None:
        wait_for_dropped()
        settings.check_back_ends()
        self.job = job = JobContext.join(settings, store, JaxCoordinator(), host_name(), metrics)
        self.gate, self._pid, self._ends_with_state = Gate(), os.getpid(), ends_with_state
        self.advice = Advice(ranks_by_metrics=ends_with_state and looks_at_metrics(settings.keep))
        self.stopped_at: int | None = None  # The step that was saved for a notice.
        self.step_seconds = 0.0
        self._observers = make_observers() if observers is None else observers
        self._arguments: SaveArguments | None = None  # Of the last `save` that was not refused.
        self._progress: Mark | None = None
        self._idle_since, self._depth = time.monotonic(), 0
        self._is_noticed = self._is_dropped = self._is_released = self.is_exclusive = False
        self._has_x64, self._has_ended = False, Latch()
        self._waits_at: Position | None = None
        self._alarmed_after: Position | None = None  # The last meeting, when the watch last called.
        self._is_told = False  # Whether the script has had a `DivergedError` since its recovery.
        # The step that a recovery chose by itself. To go on from it needs no warning.
        self._chosen: float = math.inf
        self._departure: Departure | None = None  # The first of any rank.
        self._own_departure: Departure | None = None
        self._objection: Ticket | None = None
        self.is_superseded = False  # Whether the script has heard that it is.
        self._last_ticket = Ticket()
        self._unused_tickets = [self._last_ticket]  # Whoever takes it posts the call that ends.
        self._summons = Summons(job.peers, self)
        self._owner = Owner(job, self.gate, self._summons.send, lambda: self._progress, self._ended)
        self.watchdog = Watchdog(
            settings.hang_timeout, settings.timeout, job.members, self.is_writing, self._note_hang
        )
        self._owner.start()
        self._summons.start()
        self._finalizer = weakref.finalize(front, self._drop)
        self._finalizer.atexit = False  # `process` ends it, before JAX shuts down.
        process.add(self)

    # For the fronts.

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which lacks the threads and must not wait for them."""
        return os.getpid() != self._pid

    @property
    def run(self) -> Run:
        """What this rank knows just now. Others may know more, or less."""
        return self._owner.run

    def is_writing(self) -> bool:
        return bool(self._owner.run.queue) and not self.is_inherited

    def should_save(self, step: int) -> bool:
        self._count(step, is_save=False)
        must_meet = self.gate.must_meet(is_save=False) or self.job.healer.is_searching(step)
        self.gate.done = self.gate.position
        return must_meet

    def save(
        self,
        step: int,
        state: PyTree,
        *,
        extra: Any = None,
        force: bool = False,
        metrics: Any = None,
        items: Items | None = None,
    ) -> Ticket | None:
        """Save what is due. Returns the ticket of the save, unless nothing is being written.

        Args:
            items: How the state and other files make up the step. It is saved afresh: nothing is
                taken over from an earlier call with this step.
        """
        gate, before = self.gate, self._arguments
        values, treedef = jax.tree.flatten(state)
        arguments = SaveArguments(step, values, treedef, extra, metrics, None if items else before)
        self._count(step, is_save=True)
        try:
            adds_metrics = metrics is not None and step == gate.bounds.full_step
            previous = before.step if before else -1
            is_unusual = force or adds_metrics or arguments.is_reshaped or step < previous
            is_unusual |= self._is_in_doubt(step, arguments)
            ticket = None
            if is_unusual or gate.must_meet(is_save=True):
                request = Request(arguments, state, items, gate.position)
                call = Call(
                    kind="save", step=step, previous=previous, force=bool(force), payload=request
                )
                ticket = self._meet(replace(call, is_reshaped=arguments.is_reshaped), values)
            else:
                arguments.extra()
                self._arguments = arguments
        finally:
            gate.done = gate.position
        if metrics is not None and step != gate.bounds.full_step and self.job.peers.rank == 0:
            self.advice.passed_over_metrics(step)
        for observer in self._observers:
            folder = self.job.snapshots.taker.folder.path if self.job.snapshots else None
            observer(Progress(step, folder, self._settle, self._owner.capturing.bad_hosts))
        return ticket

    def wait(self) -> None:
        """Return once all is written, or raise the error that prevented it."""
        if self.is_inherited:
            return
        ticket = Ticket()
        with self._busy():
            self._owner.post(Call(kind="wait"), ticket)
            while not (ticket.answered.wait(_LOOK) or self._has_ended.is_open):
                pass
        self._raise(ticket)

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Surrounds a front's own work with the directory or `job.peers`. Nothing is in flight."""
        self._check_usable()
        if self._own_departure:
            raise self._ended_error()
        with contextlib.suppress(SupersededError):  # A recovery is how such a job goes on.
            self.wait()
        try:
            self.is_exclusive = True
            with self._busy():
                yield
        finally:
            self.is_exclusive = False

    def restart(self, restored: Restored, *, chosen: int | None = None) -> None:
        """Go on from a recovery, within `exclusively`. The next save claims the directory anew."""
        self._arguments = self._progress = self.job.writer = None
        self.is_superseded = self.gate.is_doubtful = self._is_told = False
        self._chosen = math.inf if chosen is None else chosen
        self._owner.post(restored)
        self._call(Call(kind="sync"))

    def forget_captures(self) -> None:
        """Free memory for a recovery. If that fails, saving goes on with a full checkpoint."""
        self._owner.post(Released())
        self._call(Call(kind="sync"))
        self._owner.capturing.release()
        self.job.resumed = None

    def close(self, *, is_clean: bool, may_raise: bool = False) -> None:
        """Save the last step, and release everything. A first interrupt is raised after that.

        Args:
            is_clean: Whether the script has come here without an error.
            may_raise: Whether to raise a failure even if it has not. Otherwise that is logged.
        """
        if self.is_inherited or self._is_released:
            return
        try:
            self.begin_end(is_clean=is_clean)
            with self._busy():
                self._has_ended.wait()
        except BaseException:
            self.end_for_exit(is_clean=is_clean)
            self._has_ended.wait()
            raise
        self._release()
        problem, error = self._outcome(is_clean=is_clean)
        if problem and is_clean and not error:
            warnings.warn(problem, stacklevel=4)
        elif problem:
            _log.warning("%s", problem)
        if error and (is_clean or may_raise):
            raise error
        has_failed = not is_clean or (self._departure and not self._departure.is_clean)
        if process.is_noticed and not (has_failed or process.engines):
            sys.exit(STOPPED_STATUS)  # The script has not heard of the notice.

    # For `process`.

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._depth else time.monotonic() - self._idle_since

    def notice(self) -> None:
        if not self._is_noticed:
            self._is_noticed = True
            self._owner.post(Noticed())
            if self.job.peers.size == 1:  # The very next call meets.
                self.gate.summon_at_once()

    def end_for_exit(self, *, is_clean: bool) -> None:
        self._is_dropped = True
        self.begin_end(is_clean=is_clean)
        if self._has_ended.is_open and not self._is_released:  # It had followed another rank.
            self._release_unattended()

    def wait_for_end(self, *, only_if_dropped: bool = False) -> None:
        if self._is_dropped or not only_if_dropped:
            self._has_ended.wait()

    # For `Summons`.

    def standing(self) -> Standing:
        return Standing(self.gate.position, self._is_noticed, self._waits_at, self._own_departure)

    def summoned(self, standing: Standing) -> None:
        gate, waits_at = self.gate, standing.waits_at
        if standing.is_noticed and not self._is_noticed:
            process.hear()
        self._owner.post(Summoned())
        self._departure = standing.leaving
        gate.summon(standing.position if self.job.peers.size > 1 else gate.position)
        if (
            waits_at
            and gate.met < waits_at
            and (waits_at <= gate.done or waits_at[0] < gate.position[0])
        ):
            gate.met, self._objection = waits_at, Ticket()
            self._owner.post(
                Call(kind="object", step=gate.step, payload=Request()), self._objection
            )

    def begin_end(self, *, is_clean: bool) -> None:
        """Unless that has begun. Any thread may call it, and it waits for nothing."""
        arguments = self._arguments if self._ends_with_state else None
        request = Request(arguments, arguments and arguments.state(), has_x64=self._has_x64)
        step = arguments.step if arguments else -1
        has_state = request.state is not None and not self.gate.is_doubtful
        call = Call(kind="end", step=step, has_state=has_state, is_clean=is_clean, payload=request)
        with contextlib.suppress(IndexError):
            ticket = self._unused_tickets.pop()
            self._own_departure = Departure(self.gate.position, self.job.peers.rank, is_clean)
            self._owner.post(call, ticket)

    # A call.

    def _count(self, step: int, *, is_save: bool) -> None:
        self._check_usable()
        gate, now = self.gate, time.monotonic()
        process.listen()
        stopped_at = self.stopped_at
        if is_save and stopped_at is not None and step > stopped_at and not process.script_decides:
            sys.exit(STOPPED_STATUS)
        if step != gate.step:
            if self._progress:
                self.step_seconds = max(now - self._progress.time, 0.9 * self.step_seconds)
            self._progress = Mark(step, now)
        if is_save or step != gate.step:  # Asking again saves nothing, so it holds off no exit.
            self._idle_since = now
        gate.count(step, is_save=is_save)
        self.watchdog.reached(step)
        if hold := self._summons.hold:
            hold.wait()
        if self._summons.error:
            raise self._summons.error
        if departure := self._departure:
            is_later = gate.position[0] > departure.position[0]
            if is_later or (is_save and self._own_departure):
                raise self._ended_error()
        if objection := self._objection:
            self._wait_for(objection)
            self._objection = None
            self._raise(objection)

    def _is_in_doubt(self, step: int, arguments: SaveArguments) -> bool:
        """Whether the run's health calls for a meeting now. Other ranks may have to be summoned."""
        healer = self.job.healer
        healer.check_asked(step)
        is_alarmed = bool(healer.watch and healer.watch.add(step, arguments.metrics))
        if is_alarmed and self.job.peers.size > 1 and self._alarmed_after != self.gate.met:
            self._alarmed_after = self.gate.met
            self._summons.send()
        return healer.is_searching(step) or (is_alarmed and self.job.peers.size == 1)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise InputError(
                "This Manager was in use when the process was forked, so only the parent can go on "
                "with it. Make a new one in the child."
            )
        if self.is_exclusive:
            raise InputError(
                "This Manager was called from within its own `restore`, probably by a signal "
                "handler. Let the handler set a flag, and make the call from the loop."
            )

    def _meet(self, call: Call, values: list[Any]) -> Ticket | None:
        request, before, start = call.payload, self._arguments, time.perf_counter()
        check_not_traced(values)
        self._has_x64 = request.has_x64
        with self._busy(self.watchdog.catching_up):
            wait_for_values(values)  # They may never come, and then this rank must count as stuck.
        ready = time.perf_counter()  # Until now the devices were training.
        request.metrics = request.arguments.fetch_metrics()
        call = replace(call, metrics=request.metrics)
        self.gate.offer(call.previous, self.run.step)
        self._arguments = request.arguments
        ticket = self._call(call)
        request.state = request.arrays = None
        if ticket.reply and self.gate.hear(ticket.reply):
            self._arguments = before
            if isinstance(ticket.reply.error, DivergedError):
                self._is_told = True
                self._arguments = None if self.job.healer.watch else before
        self._raise(ticket)
        reply = ticket.reply
        assert reply is not None
        if reply.should_stop:
            self.stopped_at = call.step
        if isinstance(plan := reply.verdict, Plan):
            self.job.metrics.paused(plan.step, (now := time.perf_counter()) - start)
            if plan.rolled_back_from is not None and plan.step <= self._chosen:
                request.warnings.append(_describe_rollback(plan))
            self._chosen = math.inf
            for message in request.warnings:
                warnings.warn(message, stacklevel=4)
            self.advice.saved(
                plan, request.layout, request.strings, has_metrics=call.metrics is not None
            )
            if self.job.peers.rank == 0:
                self.advice.paused(now - ready, self.job.settings.intervals)
        return None if isinstance(reply.verdict, Pass) else ticket

    def _call(self, call: Call) -> Ticket:
        """An interrupt is raised once the call is over. A second one gives the call up."""
        ticket, is_posted = Ticket(), False
        try:
            with self._busy():
                self._owner.post(call, ticket)
                is_posted = True
                self._wait_for(ticket, may_stray=call.kind == "save")
        except BaseException:
            try:
                if is_posted:
                    self._wait_for(ticket)
            finally:
                if call.payload:
                    call.payload.is_abandoned = True
            raise
        return ticket

    def _wait_for(self, ticket: Ticket, *, may_stray: bool = False) -> None:
        """If the ranks' calls differ, this one `may_stray` into a meeting that the others pass."""
        patience, since = _STRAY, time.monotonic()
        while not ticket.answered.wait(_LOOK):
            if self._has_ended.is_open and not ticket.answered.is_open:
                raise self._ended_error()
            is_overdue = may_stray and time.monotonic() - since > patience
            if is_overdue and self.run.phase == "meeting" and self.job.peers.size > 1:
                patience, since = min(2 * patience, _MOST_STRAY), time.monotonic()
                self._waits_at = self.gate.met
                self._summons.send()
        self._waits_at = None

    def _ended_error(self) -> PeerError:
        return PeerError(describe_leaving((self._departure or self.job.peers).rank))

    def _raise(self, ticket: Ticket) -> None:
        """It leaves no way from the traceback to the error: that would keep the state alive."""
        if ticket.reply is None or ticket.reply.error is None:
            return
        errors, ticket.reply = [ticket.reply.error], replace(ticket.reply, error=None)
        if isinstance(errors[0], SupersededError):  # The run keeps this one.
            self.is_superseded = True
            raise SupersededError(*errors.pop().args)
        raise errors.pop()

    @contextlib.contextmanager
    def _busy(self, watch: Callable[[], Any] | None = None) -> Iterator[None]:
        """Surrounds a wait that is no sign of a loop that has stopped."""
        depth = self._depth
        try:
            self._depth = depth + 1
            with (watch or self.watchdog.patient)():
                yield
        finally:
            self._idle_since, self._depth = time.monotonic(), depth

    def _settle(self) -> None:
        self._call(Call(kind="settle"))
        self.job.peers.together("settle")

    def _note_hang(self, step: int, cause: str, hosts: Sequence[str]) -> None:
        if self.job.writer or self.job.has_restored:
            self.job.chronicle.note("hang", step, cause, hosts, ends_job=True)

    # The end.

    def note_error(self, error: BaseException) -> None:
        """Once an `error` has ended the job. Of ranks that fail together, one tells."""
        is_first = self._departure is None or self._departure.rank == self.job.peers.rank
        is_own = not isinstance(error, DivergedError | PeerError | SupersededError)
        is_own &= getattr(error, "code", None) not in (DIVERGED_STATUS, STOPPED_STATUS)
        if (
            self.job.writer
            and is_first
            and is_own
            and not (process.is_noticed or self.is_inherited)
        ):
            cause = f"Rank {self.job.peers.rank} failed with {type(error).__name__}: {error}"
            self.job.chronicle.note(
                "death", self.gate.step, cause.removesuffix(": "), ends_job=True
            )

    def _drop(self) -> None:
        """A finalizer, which may run on any thread at any time."""
        if self.is_inherited or self._is_released:
            return
        self.end_for_exit(is_clean=sys.exc_info()[1] is None)
        if not threading.current_thread().name.startswith("perturbax"):
            self._has_ended.wait(_LONGEST_DROP)

    def _ended(self) -> None:
        """On the owner's thread, once the workers have stopped."""
        reply = self._last_ticket.reply
        self._summons.join(0.0 if reply is None or isinstance(reply.error, PeerError) else PATIENCE)
        if self.job.snapshots:
            self.job.snapshots.link.close()
        self.job.resumed = None
        if self._is_dropped:
            self._release_unattended()
        self._has_ended.open()

    def _release_unattended(self) -> None:
        for problem in filter(None, self._outcome()):
            _log.warning("%s", problem)
        self._release()

    def _release(self) -> None:
        self._is_released = True
        self._finalizer.detach()
        self.watchdog.close()
        process.remove(self, has_stopped=self.stopped_at is not None)

    def _outcome(self, *, is_clean: bool = False) -> tuple[str | None, Exception | None]:
        """What the script is to hear of the end: a warning, and an error that is news."""
        reply, arguments, writer = self._last_ticket.reply, self._arguments, self.job.writer
        self._arguments = None
        if reply is None:
            return None, PerturbaxError("The engine has failed. Its error is in the log.")
        request: Request = reply.call.payload
        request.state = request.arrays = request.arguments = None
        error = reply.error
        if isinstance(error, SupersededError):
            return None, None if self.is_superseded else error
        if self._ends_with_state and (verdict := self.job.healer.error) and not self._is_told:
            return None, verdict
        since = self.job.healer.suspect_since
        if since is not None and (is_clean or not self._is_told):
            _log.warning(
                "The job ends with its watched metric high since step %d, so `restore` goes back "
                "to before that.",
                since,
            )
        if self._is_told and self.run.step in (None, writer and writer.last and writer.last.step):
            return None, None if isinstance(error, InputError | PeerError) else error
        saved, step = writer and writer.last, arguments and arguments.step
        if arguments and not self._ends_with_state:
            step = self.run.step
        if step is None or (saved and saved.step == step and not saved.is_patch):
            # Nothing is lost if the others are gone.
            return " ".join(request.warnings) or None, None if isinstance(
                error, PeerError
            ) else error
        found = "nothing" if saved is None else f"step {saved.step}"
        found += " as a patch" if saved and saved.is_patch else ""
        why = " ".join(request.warnings) or (
            "By then its arrays were donated, dropped or open to change, or the ranks were at "
            "different steps. Call `save` right after each step, before anything that waits for "
            "the devices, and keep the last state until the Manager is closed; or pass force=True."
        )
        problem = f"The job ended at step {step}, but durable storage has {found}. {why}"
        return problem, None if isinstance(error, InputError | ReplicaError) else error


def _describe_rollback(plan: Plan) -> str:
    cause = f", since step {plan.follows} was restored" if plan.step > plan.follows + 1 else ""
    last = plan.follows if cause else plan.step
    return (
        f"Saving step {plan.step} rolls the run back from step {plan.rolled_back_from}{cause}. "
        f"What came after step {last} is set aside: `restore(..., step=)` still loads its "
        "checkpoints and patches, for an hour at least."
    )


def is_clean_exit(error: BaseException | None) -> bool:
    """Whether a block that is left by `error` has ended as the script meant it to."""
    if isinstance(error, SystemExit):
        return error.code in (0, None)
    return error is None or isinstance(error, GeneratorExit)
