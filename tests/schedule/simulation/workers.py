"""One rank's meetings, captures and writes. Each is a process that returns its event."""

import dataclasses
import weakref

from msgspec.structs import replace
from schedule.simulation.promises import Saved, require
from schedule.simulation.scenario import State
from schedule.simulation.storage import Patch, Snapshot

from perturbax.errors import InputError, PeerError, StorageError
from perturbax.formats import Generation, Stamp
from perturbax.schedule import Captured, Failed, Finished, Refused


@dataclasses.dataclass
class Request:
    """The payload of a call."""

    state: State | None = None
    is_asked_for: bool = False
    is_abandoned: bool = False


@dataclasses.dataclass(eq=False)
class Capture:
    state: State
    stamp: Stamp
    is_whole: bool = True


class Workers:
    def __init__(self, job, rank):
        self._job, self._rank, self._scenario = job, rank, job.scenario
        self._captures = weakref.WeakSet()  # Those that anything still refers to.
        self.references = None  # The policy's.
        self.resumed = None  # The state at the end of the restored chain.
        self.fits_chain = False

    def capture(self, state, stamp, *, is_whole=True):
        self._captures.add(capture := Capture(state, stamp, is_whole))
        require(len(self._captures) <= 2, "At most two captures live", state)
        return capture

    def meet(self, meeting):
        job = self._job
        self.fits_chain &= not meeting.call.is_reshaped

        def judge(reports):
            statuses = [status for status, _ in reports]
            return job.core.decide(reports[0][1], statuses, job.kernel.now)

        status = replace(meeting.status, fits_chain=self.fits_chain)
        return (yield from job.agree(self._rank, "meetings", "meet", (status, meeting.run), judge))

    def take(self, order):
        job, plan, request = self._job, order.plan, order.call.payload
        start, is_on_host = job.kernel.now, self._scenario.is_on_host
        if order.reused:
            require(order.reused.is_whole, "No state is wrong", "a capture lacks shards")
            capture = order.reused
            saved = job.promised.saves.setdefault(
                (job.epoch, plan.serial), Saved(capture.state, plan, job.epoch, False)
            )
        else:
            is_whole = bool(plan.reason or plan.snapshot or is_on_host)
            stamp = Stamp(plan.step, start, False, order.call.metrics or "null", plan.tally)
            capture = self.capture(request.state, stamp, is_whole=is_whole)
            self.fits_chain &= not plan.reason
            yield self._scenario.latency()
            saved = yield from job.agree(
                self._rank,
                "meetings",
                ("copy", plan.serial),
                request,
                lambda requests: self._accept(plan, requests, order.call.kind, is_whole),
            )
            if isinstance(saved, int):  # Only the rank at fault has the error itself.
                return Refused(MemoryError() if saved == self._rank else PeerError("refused"))
            if saved is None:
                return Refused(InputError("refused"))
            self.fits_chain |= bool(plan.reason or plan.parent)
        require(capture.state.step == plan.step, "No state is wrong", capture.state, plan)
        if self._rank == 0:
            saved.time = job.kernel.now
        return Captured(
            epoch=saved.epoch,
            payload=capture,
            is_whole=capture.is_whole,
            overlaps=is_on_host and "patch" in self._scenario.intervals,
            lacks_room=job.calls.lacks_room,
            seconds=job.kernel.now - start,
            size=1e6,
        )

    def _accept(self, plan, requests, kind, is_whole):
        job, scenario, state = self._job, self._scenario, requests[0].state
        require(all(x.state is state for x in requests), "Ranks agree", requests)
        if kind != "end":
            job.last_capture = None
        if any(x.is_abandoned for x in requests):
            return None
        if job.strikes("refused capture"):
            return scenario.rng.choice([None, scenario.rng.randrange(scenario.size)])
        job.epoch = job.epoch or job.storage.claim()
        if plan.snapshot:
            job.calls.lacks_room = scenario.strikes("no room")
        fulls = [x for x in job.calls.saves if x.plan.reason]
        if plan.parent and fulls and plan.parent.serial != fulls[-1].plan.serial:
            scenario.counts["overtaking patch"] += not fulls[-1].is_committed
        saved = Saved(state, plan, job.epoch, requests[0].is_asked_for)
        job.promised.saves[saved.age] = saved
        job.calls.saves.append(saved)
        job.last_capture = state if is_whole else None
        return saved

    def run(self, work):
        job, scenario, start = self._job, self._scenario, self._job.kernel.now
        is_quick = work.kind in ("amend", "clean", "discard", "rebase")
        yield scenario.latency() if is_quick else scenario.seconds_for(work.worker)
        if work.kind == "rebase":
            self.references = work.payload.state
            return Finished(work.worker)
        if work.kind == "encode":
            patch = Patch(self.references, work.payload.state)
            self.references = patch.state
            payload = patch, work.payload.stamp
            return Finished(work.worker, job.kernel.now - start, 0, payload, scenario.most_waiting)

        def judge(works):
            scenario.counts[work.kind] += 1
            return getattr(self, f"_{work.kind}")(works)

        purpose = work.kind, work.name
        failure = yield from job.agree(self._rank, work.worker, purpose, work, judge)
        if failure:
            return Failed(work.worker, None if failure == "silent" else StorageError(failure))
        if work.kind == "resume":
            self.references, self.resumed = self.resumed, None
        return Finished(work.worker, job.kernel.now - start, 1000)

    # On rank 0, with all ranks' jobs. Each returns the failure, if there is one.

    def _resume(self, _works):
        return self._job.strikes("lost chain") and "silent"

    def _full(self, works):
        states = [work.payload.state for work in works]
        return self._commit(self._job.storage.commit_full, works[0], works[0].payload.stamp, states)

    def _patch(self, works):
        if self._job.strikes("lost chain"):
            return "silent"
        patches, stamp = [work.payload[0] for work in works], works[0].payload[1]
        return self._commit(self._job.storage.commit_patch, works[0], stamp, patches)

    def _commit(self, commit, work, stamp, parts):
        """A write may fail after its record has arrived."""
        job = self._job
        fails = job.strikes("failed write")
        if not fails or self._scenario.rng.random() < 0.2:
            commit(work.name, work.verdict, stamp, parts)
            job.promised.committed(work.name, job.kernel.now, is_told=not fails)
        return fails and f"{work.name} failed"

    def _amend(self, works):
        if self._job.strikes("failed write"):
            return "the record failed"
        return self._job.storage.amend(works[0].verdict)

    def _clean(self, works):
        job, now = self._job, self._job.kernel.now
        verdicts = job.core.judge_saves(job.storage.history, self._scenario.keep, now)
        job.storage.clean_up(works[0].spared, verdicts)
        job.promised.check(now)

    def _snapshot(self, works):
        job, (work, *_) = self._job, works
        if job.strikes("failed write"):
            return "the snapshot failed"
        if work.verdict:  # Or else it is of a restored state, and only mends its copies.
            states = [each.payload.state for each in works]
            snapshot = Snapshot(Generation(*work.name[:2]), work.payload.stamp, states)
            job.storage.snapshots = [*job.storage.snapshots[-1:], snapshot]
            job.promised.wrote(job.promised.saves[work.name[:2]], job.kernel.now)
        return None

    def _discard(self, _works):
        self._job.storage.snapshots = []
        self._job.promised.check(self._job.kernel.now)
