"""The one thread that owns a `Run`. It blocks only on its inbox, and hands jobs to workers."""

import collections
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from perturbax.errors import PerturbaxError
from perturbax.manager._capturing import Capturing
from perturbax.manager._job import JobContext
from perturbax.manager._workers import Workers
from perturbax.schedule import (
    Call,
    Event,
    Failed,
    Gate,
    Job,
    Mark,
    Meet,
    Plan,
    Refused,
    Reply,
    Run,
    Summon,
    Take,
    Tick,
    Work,
    advance,
    next_tick,
    note_progress,
)
from perturbax.threads import Latch, Threads

_log = logging.getLogger("perturbax")
_WORKERS = "calls", "summons", "encode", "patch", "full", "snapshot"


class Ticket:
    """What the sender of a `Call` waits on."""

    def __init__(self) -> None:
        self.reply: Reply | None = None
        self.answered = Latch()
        self.written: Future[None] = Future()  # Done once all work for its save is.


class Owner:
    """Any thread may `post`, also from a signal handler or a finalizer, and may read `run`.

    Args:
        summon: Runs a `Summon`.
        progress: The loop's last call.
        on_end: Called once the call that ends the job is answered, and the workers have stopped.
    """

    def __init__(
        self,
        job: JobContext,
        gate: Gate,
        summon: Callable[[], None],
        progress: Callable[[], Mark | None],
        on_end: Callable[[], None],
    ) -> None:
        self.run = Run(rules=job.settings.rules(job.peers.rank, job.peers.size))
        self.capturing, self._workers = Capturing(job), Workers(job)
        self._job, self._gate = job, gate
        self._summon, self._progress, self._on_end = summon, progress, on_end
        self._inbox: queue.SimpleQueue[tuple[Event, Ticket | None]] = queue.SimpleQueue()
        self._threads = {name: Threads(1, f"perturbax-{name}") for name in _WORKERS}
        self._tickets: collections.deque[Ticket] = collections.deque()  # Of `run.calls`.
        self._unwritten: list[tuple[int, Future[None]]] = []  # By the serial of their save.
        self._is_ending = False

    def start(self) -> None:
        """All threads start now, since Python may refuse new ones by the time that the job ends."""
        for threads in self._threads.values():
            threads.submit(int)
        threading.Thread(target=self._serve, name="perturbax-engine", daemon=True).start()

    def post(self, event: Event, ticket: Ticket | None = None) -> None:
        """A `Call` needs a `ticket`."""
        self._inbox.put((event, ticket))

    def _serve(self) -> None:
        try:
            while not self._is_ending:
                self._take_next()
        except Exception:
            _log.exception("The engine has failed, so nothing more is saved.")
        finally:
            for threads in self._threads.values():
                threads.shutdown(wait=self._is_ending)
            self.run = replace(self.run, captured=None, chain=None, next_chain=None, calls=())
            self._note_written(PerturbaxError("The engine has stopped."))
            self.capturing.close()
            self._on_end()

    def _take_next(self) -> None:
        """A method of its own, so that no event or job outlives its turn."""
        now = time.monotonic()
        wake_at = next_tick(self.run, now)
        try:
            event, ticket = self._inbox.get(timeout=None if wake_at is None else wake_at - now)
        except queue.Empty:
            event, ticket = Tick(self._progress()), None
        if isinstance(event, Call) and ticket:
            self._tickets.append(ticket)
            if event.kind == "save":
                self.run = note_progress(self.run, self._progress())
            if event.kind == "end" and self._job.peers.size > 1:
                self._threads["summons"].submit(self._summon)
        self.run, jobs = advance(self.run, event, time.monotonic())
        error = event.error if isinstance(event, Failed) else None
        del event
        while jobs:
            self._start(jobs.pop(0))
        self._note_written(error)

    def _start(self, job: Job) -> None:
        match job:
            case Reply():
                self._reply(job)
            case Summon():
                self._threads["summons"].submit(self._summon)
            case Work():
                self._threads[job.worker].submit(self._work, [job])
            case _:
                self._threads["calls"].submit(self._work, [job])

    def _work(self, held: list[Meet | Take | Work]) -> None:
        """It lets go of the job, and so of its capture, before anyone hears that it is done."""
        self.post(self._run_job(held.pop()))

    def _run_job(self, job: Meet | Take | Work) -> Event:
        if isinstance(job, Work):
            return self._workers.run(job)
        try:
            return self.capturing.meet(job) if isinstance(job, Meet) else self.capturing.take(job)
        except Exception as error:
            if job.call.kind == "end":
                job.call.payload.warnings.append(str(error))
            # A traceback would keep the state and the capture alive, through the recovery too.
            return Refused(type(error)(*error.args) if isinstance(error, PerturbaxError) else error)

    def _reply(self, reply: Reply) -> None:
        ticket, metrics = self._tickets.popleft(), self._job.metrics
        self._gate.bounds = self.run.bounds
        if reply.call.kind == "save":
            self._gate.forget_summons(reply.call.payload.position)
        metrics.lost(self.run.tally)
        if isinstance(plan := reply.verdict, Plan) and plan.figures:
            metrics.planned(plan, aloud=self._job.peers.rank == 0)
        self._unwritten.append((self.run.serial, ticket.written))
        self._is_ending |= reply.call.kind == "end"
        ticket.reply = reply
        ticket.answered.open()

    def _note_written(self, error: Exception | None) -> None:
        """An `error` is also that of the saves behind the failed one, which may have needed it."""
        oldest = min((work.name.serial for work in self.run.queue), default=math.inf)
        while self._unwritten and (error or self._unwritten[0][0] < oldest):
            written = self._unwritten.pop(0)[1]
            if error:
                written.set_exception(error)
            else:
                written.set_result(None)
