"""One rank's engine, as `Engine`, `Owner` and `Summons` drive the core, and its script."""

import collections
import itertools

from schedule.simulation.kernel import Signal
from schedule.simulation.promises import require
from schedule.simulation.scenario import Restore, Wait
from schedule.simulation.workers import Request, Workers

from perturbax.schedule import (
    Call,
    Gate,
    Mark,
    Meet,
    Noticed,
    Refuse,
    Released,
    Reply,
    Run,
    Summon,
    Summoned,
    Take,
    Tick,
    next_tick,
    note_progress,
)

_GRACE, _LOOK = 5.0, 0.5  # Seconds for which a rank may finish its calls once another has left.


class _LeavingError(Exception):
    """The script leaves its `with` block."""


class Rank:
    def __init__(self, job, number):
        self._job, self._kernel, self._scenario = job, job.kernel, job.scenario
        self.number, self.workers = number, Workers(job, number)
        self._run, self._gate = Run(rules=job.scenario.rules(number)), Gate()
        self._tickets = collections.deque()
        self._working = set()
        self._alarm = None  # When the next `Tick` is due.
        self._progress = None
        self._state = None  # Of the last `save` that was not refused.
        self.is_noticed = self.is_restoring = False
        self._num_summons, self._hold = 0, None
        self._left = self._leaving = None  # Where any rank has left, and where this one has.
        self.end = None  # The call that ends it,
        self.last_reply = None  # and the reply to that.
        self._kernel.start(number, self._script())
        if job.scenario.size > 1:
            self._kernel.start(number, self._listen())

    # The script.

    def _script(self):
        try:
            for number in itertools.count():
                action = yield from self._job.action(number, self._state)
                if action is None:
                    break
                if isinstance(action, Wait):
                    if self.number in action.ranks:
                        yield from self._wait()
                elif isinstance(action, Restore):
                    yield from self._restore(number, action)
                elif (yield from self._step(number, action)):
                    break
        except _LeavingError:
            self._begin_end(is_clean=False)
        else:
            self._begin_end(is_clean=True)

    def _step(self, number, save):
        """Returns whether the script should stop."""
        job = self._job
        yield save.seconds + self._scenario.latency()
        for attempt in itertools.count():
            self._may_be_interrupted()
            key = number, attempt
            is_noticed = any(rank.is_noticed for rank in job.ranks)
            job.calls.begins(
                key, save, self._kernel.now, is_quiet=job.is_quiet, is_noticed=is_noticed
            )
            reply = None
            if not save.asks_first or (yield from self._should_save(save.state.step)):
                reply = yield from self._save(save)
            if reply and isinstance(reply.verdict, Refuse) and reply.verdict.cause == "leaving":
                raise _LeavingError
            if save.goes_back and reply and isinstance(reply.verdict, Refuse):
                job.abandon_capture(save.state)
            job.calls.returns(self.number, key, save, reply)
            self._may_be_interrupted()
            if reply and reply.error and job.leaves_on_error:
                raise _LeavingError
            # A call that is refused has not happened, so the engine knows of no rollback yet.
            if not (reply and reply.verdict is None and save.goes_back):
                return reply and reply.should_stop

    def _may_be_interrupted(self):
        if self._job.is_interrupted(self.number):
            raise _LeavingError

    # The engine's front.

    def _count(self, step, *, is_save):
        gate = self._gate
        if step != gate.step:
            self._progress = Mark(step, self._kernel.now)
        gate.count(step, is_save=is_save)
        if self._hold:
            yield self._hold
        if self._left and (gate.position[0] > self._left[0][0] or self.end):
            raise _LeavingError
        if self._scenario.rng.random() < 0.2:  # Other threads run meanwhile.
            yield self._scenario.latency()

    def _should_save(self, step):
        yield from self._count(step, is_save=False)
        self._gate.done = self._gate.position
        return self._gate.must_meet(is_save=False)

    def _save(self, save):
        gate, before, step = self._gate, self._state, save.state.step
        yield from self._count(step, is_save=True)
        previous, reply = before.step if before else -1, None
        adds_metrics = save.metrics is not None and step == gate.bounds.full_step
        is_unusual = save.force or adds_metrics or save.is_reshaped or step < previous
        try:
            self._may_be_interrupted()
            self._state = save.state
            if is_unusual or gate.must_meet(is_save=True):
                gate.offer(previous, self._run.step)
                request = Request(save.state, self._job.calls.is_asked_for(save))
                fields = {"force": save.force, "is_reshaped": save.is_reshaped, "payload": request}
                call = Call(
                    kind="save", step=step, previous=previous, metrics=save.metrics, **fields
                )
                reply = yield from self._call(call)
                if gate.hear(reply):
                    self._state = before
        finally:
            gate.done = gate.position
        return reply

    def _wait(self):
        reply = yield from self._call(Call(kind="wait"))
        self._job.calls.has_waited(self.number, reply.error)

    def _restore(self, number, action):
        yield from self._wait()
        self.is_restoring = True
        self._post(Released())
        yield from self._call(Call(kind="sync"))
        self.workers.references, self.workers.fits_chain = None, False
        restored = yield from self._job.recover(self, number, action)
        if restored:
            self._state = self._progress = None
            self._gate.is_doubtful = False
            self._post(restored)
            del restored  # It may hold a capture.
            yield from self._call(Call(kind="sync"))
        self.is_restoring = False

    def _call(self, call):
        if self.end:
            raise _LeavingError
        self._post(call, ticket := Signal())
        if call.kind == "save" and self._job.is_interrupted(self.number):  # Twice.
            yield 3 * self._scenario.latency()
            call.payload.is_abandoned = True
            raise _LeavingError
        return (yield ticket)

    def _begin_end(self, *, is_clean):
        if self.end is None:
            state = self._state
            has_state = state is not None and not self._job.has_donated(self.number)
            has_state &= not self._gate.is_doubtful
            fields = {"has_state": has_state, "is_clean": is_clean, "payload": Request(state)}
            self.end = Call(kind="end", step=state.step if state else -1, **fields)
            self._leaving = self._gate.position, self.number, is_clean
            self._job.begins_to_end()
            self._post(self.end, Signal())

    def notice(self):
        if not self.is_noticed:
            self.is_noticed = True
            self._post(Noticed())
            if self._scenario.size == 1:
                self._gate.summon_at_once()

    # The owner.

    def _post(self, event, ticket=None):
        if self.last_reply:
            return
        if ticket:
            self._tickets.append(ticket)
            if event.kind == "save":
                self._run = note_progress(self._run, self._progress)
            if event.kind == "end" and self._scenario.size > 1:
                self._start(Summon())
        now = self._kernel.now
        self._run, jobs = self._job.core.advance(self._run, event, now)
        self._job.note(self.number, event, jobs)
        for job in jobs:
            self._start(job)
        alarm, self._alarm = self._alarm, next_tick(self._run, now)
        if self._alarm not in (None, alarm):
            self._kernel.start(self.number, self._tick(self._alarm), self._alarm)

    def _tick(self, alarm):
        if alarm == self._alarm:
            self._post(Tick(self._progress))
        yield from ()

    def _start(self, job):
        if isinstance(job, Reply):
            self._gate.bounds = self._run.bounds
            if job.call.kind == "save":
                self._gate.forget_summons(self._gate.met)
            self._kernel.set(self._tickets.popleft(), job)
            if job.call.kind == "end":
                require(not self._working, "A job ends after its writes", self._working)
                self.last_reply = job
                self._job.num_ended += 1
            return
        self._job.num_under_way += 1
        if isinstance(job, Summon):
            self._kernel.start(self.number, self._send_summons())
            return
        if isinstance(job, Meet):
            worker, process = "calls", self.workers.meet(job)
        elif isinstance(job, Take):
            worker, process = "calls", self.workers.take(job)
        else:
            worker, process = job.worker, self.workers.run(job)
        require(worker not in self._working, "A worker has one job at a time", job)
        self._working.add(worker)
        self._kernel.start(self.number, self._work(worker, process))

    def _work(self, worker, process):
        event = yield from process
        self._working.remove(worker)
        self._job.num_under_way -= 1
        self._post(event)

    # The summons.

    def _send_summons(self):
        yield self._scenario.latency()
        if self._scenario.size == 1:
            self._post(Summoned())
            self._gate.summon(self._gate.position)
        elif not (note := self._job.summons[self._num_summons]).is_set:
            self._job.num_under_way += self._scenario.size
            self._kernel.set(note)
        self._job.num_under_way -= 1

    def _listen(self):
        gate, job = self._gate, self._job
        while self._left is None:
            yield job.summons[self._num_summons]
            yield self._scenario.latency()
            self._num_summons, self._hold = self._num_summons + 1, Signal()
            standing = gate.position, self.is_noticed, self._leaving
            answer = yield from job.agree(self.number, "summons", "answer", standing, _combine)
            furthest, is_noticed, leaving = answer
            if is_noticed:
                self.notice()
            self._post(Summoned())
            self._left = leaving
            gate.summon(furthest)
            self._kernel.set(self._hold)
            self._hold = None
            job.num_under_way -= 1
        position, _, is_clean = self._left
        deadline = float("inf") if is_clean else self._kernel.now + _GRACE
        while (gate.done < position or self.is_restoring) and not self.end:
            if self._kernel.now > deadline:
                break
            yield _LOOK
        self._begin_end(is_clean=is_clean)


def _combine(standings):
    positions, notices, leaving = zip(*standings, strict=True)
    return max(positions), any(notices), min(filter(None, leaving), default=None)
