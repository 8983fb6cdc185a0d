"""A run of several jobs, each of all ranks from their start to their end or their death."""

import collections
import contextlib
from unittest import mock

from schedule.simulation.kernel import Kernel, Signal
from schedule.simulation.promises import CallPromises, StoragePromises, require
from schedule.simulation.rank import Rank
from schedule.simulation.scenario import Core, Restore, Save, Scenario, quick_pace
from schedule.simulation.storage import Storage

from perturbax.formats import Name, Tally
from perturbax.recovery._judge import chain_before, choose
from perturbax.schedule import Chain, Mark, Restored, Work, count_failure

_LONGEST_JOB = 500.0  # Seconds. One that takes longer is stuck.


def simulate(seed, core=None, *, trace=None):
    """Returns how often each fault struck and each job was done, or raises what went wrong.

    Args:
        trace: Is called with a line for each event that a rank's engine takes in.
    """
    scenario, now = Scenario(seed), 1.0
    storage = Storage(scenario)
    promised = StoragePromises(scenario, storage)
    with mock.patch("perturbax.schedule._costs._choose", quick_pace):
        try:
            for _ in range(scenario.rng.choice([1, 1, 2, 2, 3])):
                job = Job(scenario, core or Core(), storage, promised, now, trace)
                with contextlib.closing(job.kernel):
                    job.run()
                now = job.kernel.now + scenario.rng.choice([1.0, 30.0, 4000.0])
                if scenario.strikes("lost snapshots"):
                    storage.snapshots = []
                    promised.lost_snapshots()
        except Exception as error:
            error.add_note(f"Replay it: python benchmarks/engine.py --replay {seed}")
            raise
    return scenario.counts


class Job:
    def __init__(self, scenario, core, storage, promised, now, trace):
        self.scenario, self.core, self.storage, self.promised = scenario, core, storage, promised
        self.kernel, self._trace, rng = Kernel(now), trace, scenario.rng
        self.calls = CallPromises(scenario, promised)
        self.leaves_on_error = rng.random() < 0.2
        self.summons = collections.defaultdict(Signal)  # The notes, by their number.
        self.epoch = None  # Once it has claimed the directory.
        self.last_capture = None  # Its state, if it could become a full checkpoint.
        self.num_under_way = self.num_ended = 0
        self._rounds = collections.defaultdict(dict)  # By channel: who has come, and with what.
        self._actions, self._length = [Restore(rng.random() < 0.15)], rng.randrange(2, 16)
        self._arrivals = collections.defaultdict(int)  # By the number of an action,
        self._all_arrived = collections.defaultdict(Signal)  # likewise.
        self._state = self._restored = scenario.new_state(0)
        self._donated = range(rng.choice([0, 0, 0, 1, scenario.size]))
        self._interrupted = set()
        self._faults_at_end = None
        self.ranks = [Rank(self, number) for number in range(scenario.size)]

    def run(self):
        kernel, scenario = self.kernel, self.scenario
        deadline, rng = kernel.now + _LONGEST_JOB, scenario.rng
        while self.num_ended < scenario.size and kernel.now < deadline and kernel.step():
            if not kernel.dead and scenario.strikes("death"):  # The others go on for a while.
                kernel.dead.add(rng.randrange(scenario.size))
                deadline = kernel.now + rng.choice([0.0, 3.0])
            if not kernel.dead and scenario.strikes("notice"):
                rng.choice(self.ranks).notice()
        if not kernel.dead:
            waiting = {channel: list(some) for channel, some in self._rounds.items() if some}
            require(self.num_ended == scenario.size, "Nobody is stuck", waiting)
            # A summons or a recovery may be left waiting for a rank that has gone.
            require(not waiting.keys() - {"summons", "script"}, "Ranks agree", waiting)
            self._check_end()

    @property
    def is_quiet(self):
        return not (self.num_under_way or self.kernel.dead)

    def note(self, rank, event, jobs):
        if self._trace:
            self._trace(f"{self.kernel.now:9.3f} rank {rank}: {event}")
            for job in jobs:
                self._trace(f"{'':18}-> {getattr(job, 'status', job)}")

    def agree(self, rank, channel, purpose, report, judge):
        """As `Peers.agree`. Each rank gets the answer at a time of its own."""
        self._rounds[channel][rank] = purpose, report, judge, (signal := Signal())
        if len(self._rounds[channel]) == self.scenario.size and 0 not in self.kernel.dead:
            self._judge(channel)
        answer = yield signal
        yield self.scenario.latency()
        return answer

    def _judge(self, channel):
        come = self._rounds.pop(channel)
        purposes, reports, judges, signals = zip(*(come[x] for x in sorted(come)), strict=True)
        require(len(set(purposes)) == 1, "Ranks agree", purposes)
        answer = judges[0](reports)
        for signal in signals:
            self.kernel.set(signal, answer)

    # The script, which is the same on all ranks.

    def action(self, number, passed):
        """None at the end. Training holds the ranks together, give or take the `drift`.

        Args:
            passed: The last state that the rank's `save` has accepted since a restore, if any.
        """
        self._arrivals[number] += 1
        if self._arrivals[number] == self.scenario.size:
            self.kernel.set(self._all_arrived[number])
        if number >= self._length:
            return None
        if number == len(self._actions):
            action = self.scenario.next_action(self._state, (passed or self._restored).step)
            self._actions.append(action)
            if isinstance(action, Save):
                self._state = action.state
        if number > self.scenario.drift:
            yield self._all_arrived[number - self.scenario.drift]
        return self._actions[number]

    def is_interrupted(self, rank):
        """Ctrl-C reaches one rank, or each at about the same time."""
        if not self._interrupted and self.scenario.strikes("interrupt"):
            self._interrupted = self.scenario.rng.choice([{rank}, set(range(self.scenario.size))])
        return rank in self._interrupted

    def abandon_capture(self, state):
        """The script has gone back to `state`, so the job must not end with an earlier call's."""
        if self.last_capture and self.last_capture.number < state.number:
            self.last_capture = None

    def has_donated(self, rank):
        return rank in self._donated

    def strikes(self, kind):
        """For the faults that may keep a job from saving its last step."""
        is_struck = self.scenario.strikes(kind)
        if is_struck and self._faults_at_end is not None:
            self._faults_at_end += 1
        return is_struck

    # Recovery.

    def recover(self, rank, number, action):
        """A rank's event, or None if the recovery fails."""
        found = yield from self.agree(
            rank.number, "script", number, None, lambda _: self._choose(number, action)
        )
        if found is None:
            return None
        fields, option, tail = found
        workers = rank.workers
        if tail:
            workers.resumed = self.storage.replay(tail)[rank.number]
            workers.fits_chain = self.scenario.is_on_host
        if option and option.remains and option.step % 2:  # As if a host had been lost.
            capture = workers.capture(self._state, option.remains.stamp)
            name = Name(option.age[0], 0, "full", option.step)
            return Restored(**fields, retake=Work("snapshot", name, payload=capture))
        return Restored(**fields)

    def _choose(self, number, action):
        scenario, storage, now = self.scenario, self.storage, self.kernel.now
        self.last_capture = None
        if number and scenario.strikes("failed restore"):
            return None
        self.epoch, self.calls.saves, self.calls.lacks_room = None, [], False
        self.promised.check(now)
        everything = storage.options()
        is_exact = scenario.rng.random() < 0.2
        options = [x for x in everything if not x.is_aside and (x.exact or not is_exact)]
        if not options:
            self._state = self._restored = scenario.new_state(0)
            return {"step": None}, None, ()
        every = scenario.intervals.get("patch")
        every = every if isinstance(every, int) else None
        step = scenario.rng.choice(options).step if action.goes_back else None
        option = choose(options, every, step)
        self._state = self._restored = self.promised.restored(option)

        stamp, tail = (option.remains or option.chain[-1]).stamp, ()
        tally = count_failure(stamp.tally or Tally(), seconds=1.0, level="full", num_silent=0)
        fulls = [x.stamp for x in storage.history.fulls if x.name.step <= option.step] or [stamp]
        fields = {"step": option.step, "tally": tally, "counts_as_lost": step is None}
        fields["reached"] = max(option.step, choose(options, every, None).step)
        fields["full"] = Mark(fulls[0].step, max(stamp.time - fulls[0].time, 0))
        if "patch" in scenario.intervals and step is None:
            tail = option.chain or chain_before(everything, option.step, option.age)
        if tail:
            fields["chain"] = Chain(tail[0].name, tail[-1].name, len(tail) - 1, is_restored=True)
        return fields, option, tail

    # The end.

    def begins_to_end(self):
        self._faults_at_end = self._faults_at_end or 0

    def _check_end(self):
        ends, promise = [rank.end for rank in self.ranks], "Leaving saves the last step"
        is_noticed = any(rank.is_noticed for rank in self.ranks)
        states = {end.payload.state if end.has_state else None for end in ends}
        state = states.pop() if len(states) == 1 else None
        # A rank that has begun to restore has given up its capture.
        capture = None if any(rank.is_restoring for rank in self.ranks) else self.last_capture
        if self._faults_at_end == 0 and (last := state or capture):
            require(last in self.promised.in_full, promise, last)
            if all(end.is_clean for end in ends) and not is_noticed:
                if self.scenario.num_kept is None:
                    self.promised.asked_for(last)
                require(not self.storage.snapshots, "A clean end frees the snapshots", last)
        for rank in () if is_noticed else self.ranks:  # With a notice, failures are only logged.
            self.calls.has_waited(rank.number, rank.last_reply.error or not rank.end.is_clean)
