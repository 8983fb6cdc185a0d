"""What the manual promises, judged by what scripts passed and heard and by what storage holds.

Nothing here looks into a `Run`.
"""

import dataclasses
from datetime import timedelta

from schedule.simulation.scenario import LONGEST_AUTOMATIC, State

from perturbax.recovery._judge import choose
from perturbax.schedule import Plan

_HOUR = 3600.0


class BrokenPromiseError(AssertionError):
    pass


def require(holds, promise, *details):
    if not holds:
        raise BrokenPromiseError(f"{promise}: {', '.join(map(str, details))}")


@dataclasses.dataclass
class Saved:
    """A capture that all ranks have accepted."""

    state: State
    plan: Plan
    epoch: str
    is_asked_for: bool
    time: float = float("inf")  # When rank 0's engine heard of it.
    is_committed: bool = False  # As its ranks were told.

    @property
    def age(self):
        return self.epoch, self.plan.serial


class StoragePromises:
    """Those that hold across jobs."""

    def __init__(self, scenario, storage):
        self._scenario, self._storage = scenario, storage
        self.saves = {}  # By age.
        self.in_full = []  # The states that were committed so, oldest first.
        self._asked_for = {}  # Such states, each with its last place in that list.
        self._durable = self._newest = None  # Without snapshots, and with them.
        self._last_commit = {}  # Its name, by state.
        self._last_full = {}  # Its name, by epoch and step.
        self._abandoned_at = {}  # By name.
        self._exempt = set()  # Names that were replaced, or may or may not be abandoned.

    def committed(self, name, now, *, is_told):
        saved, history = self.saves[name[:2]], self._storage.history
        saved.is_committed, self._last_commit[saved.state] = is_told, name
        if not is_told:
            self._exempt.add(name)
        require(name in history.chains, "No committed step is lost", f"{name} has no parent")
        states = self._storage.replay(history.chains[name])
        require(set(states) == {saved.state}, "No state is wrong", name, states)
        if not name.is_patch:
            self._last_full[name.epoch, name.step] = name
            self.in_full.append(saved.state)
            if saved.is_asked_for or saved.state in self._asked_for:
                self.asked_for(saved.state)
        self._durable = max(saved, self._durable or saved, key=lambda x: x.age)
        self._check_lineage(now)
        self.wrote(saved, now)

    def asked_for(self, state):
        self._asked_for[state] = len(self.in_full)

    def wrote(self, saved, now):
        self._newest = max(saved, self._newest or saved, key=lambda x: x.age)
        self.check(now)

    def lost_snapshots(self):
        self._newest = self._durable

    def restored(self, option):
        """Returns the state."""
        state, states = self.saves[option.age[:2]].state, self._storage.read(option)
        require(set(states) == {state} and state.step == option.step, "No state is wrong", states)
        if option.remains:  # A snapshot does not say where its past left that of the directory.
            history = self._storage.history
            self._exempt |= {x for x in history.records if self._is_off(x, state)}
            self._exempt |= history.aside.keys()
            self._asked_for = {x: n for x, n in self._asked_for.items() if x in state.lineage()}
        return state

    def check(self, now):
        """After any change of storage."""
        if self._newest is None:
            return
        storage, promise = self._storage, "No committed step is lost"
        option = choose(storage.options(), 0, None)
        found = option and storage.read(option)
        require(found and set(found) == {self._newest.state}, promise, self._newest.state, found)
        held = {self._state_of(name) for name in storage.history.chains}
        for name, since in self._abandoned_at.items():
            is_replaced = (
                name.is_patch and self._last_full.get((name.epoch, name.step), name) > name
            )
            is_kept = now - since > _HOUR - 600 or self._state_of(name) in held or is_replaced
            require(is_kept, "What a rollback sets aside stays for an hour", name)
        fulls, most = (
            [x for x in storage.history.records if not x.is_patch],
            self._scenario.num_kept,
        )
        steps = {name.step for name in fulls}
        lineage = self._durable.state.lineage() if self._durable else []
        for state, place in self._asked_for.items():
            is_pushed_out = most is not None and (
                len(self.in_full) - place >= most or state not in lineage
            )
            require(state.step in steps or is_pushed_out, "No asked-for step is lost", state)

    def _check_lineage(self, now):
        history, newest = self._storage.history, self._durable.state
        for name in history.chains:
            if name in self._exempt:
                continue
            if self._is_off(name, newest):
                require(name in history.aside, "A rollback sets aside what it abandons", name)
                self._abandoned_at.setdefault(name, now)
            elif name in history.aside:
                is_replaced = self._last_commit[self._state_of(name)] > name
                require(is_replaced, "Only a rollback sets a step aside", name)
                self._exempt.add(name)

    def _state_of(self, name):
        return self.saves[name[:2]].state

    def _is_off(self, name, state):
        """Whether that save is no ancestor of `state`."""
        saved = self._state_of(name)
        while state.step > saved.step and state.past:
            (state,) = state.past
        return state is not saved


class CallPromises:
    """Those about one job's calls."""

    def __init__(self, scenario, stored):
        self._scenario, self._stored = scenario, stored
        self.saves = []  # Since the last restore.
        self.lacks_room = False
        self._owed = [[] for _ in range(scenario.size)]  # What each rank was to save in full.
        self._due = {}  # By the number of a call.
        self._outcomes = {}

    def is_asked_for(self, save):
        every = self._scenario.intervals["full"]
        is_in_steps = self._scenario.fulls_fall_due and isinstance(every, int)
        return save.force or (is_in_steps and save.state.step % every == 0)

    def begins(self, number, save, now, *, is_quiet, is_noticed):
        """Note what a call must save, as the first rank comes to it.

        Args:
            is_quiet: Whether no write, meeting or message is under way on any rank.
        """
        if number in self._due:
            return
        due = self._due[number] = set()
        if save.force or save.goes_back or save.is_reshaped:
            due.add("full")
        if not self.saves:
            due.add("patch")
        elif save.is_new_step:
            due |= {x for x in self._scenario.intervals if self._is_due(x, save, now, is_quiet)}
            if is_quiet and is_noticed:
                due.add("full")

    def returns(self, rank, number, save, reply):
        """`reply` is None if the call met nobody."""
        plan = reply.verdict if reply and isinstance(reply.verdict, Plan) else None
        outcome = reply and (type(reply.verdict), bool(reply.error), reply.should_stop)
        first = self._outcomes.setdefault(number, outcome)
        require(outcome == first, "Ranks agree", save, first, outcome)
        if reply and reply.error:
            self._owed[rank].clear()
            return
        levels = set(plan.levels if plan else ())
        if "full" in levels:
            levels.add("patch")
        require(levels >= self._due[number], "Saving never stops", save, self._due[number], levels)
        if reply and reply.should_stop:
            self._owed[rank] = [save.state]  # Earlier failures are only logged.
            self.has_waited(rank, None)
        elif self.is_asked_for(save) and (save.force or save.is_new_step):
            self._owed[rank].append(save.state)

    def has_waited(self, rank, error):
        """All that a rank was asked for is committed, unless it has heard of an error."""
        for state in () if error else self._owed[rank]:
            require(state in self._stored.in_full, "No asked-for step is lost", state)
        self._owed[rank].clear()

    def _is_due(self, level, save, now, is_quiet):
        """Whether its interval has passed since its last save that is committed or in flight."""
        scenario = self._scenario
        every = scenario.intervals[level]
        if level == "full" and not scenario.fulls_fall_due:
            return False
        if level == "snapshot" and self.lacks_room:
            return False
        covers = {"patch", "full"} if level == "patch" else {level}
        saves = [x for x in self.saves if x is self.saves[0] or covers.intersection(x.plan.levels)]
        if is_quiet and level != "snapshot":
            saves = [x for x in saves if x.is_committed]
        if not saves:
            return True
        if isinstance(every, int):
            return save.state.step // every > saves[-1].state.step // every
        if every is None and level == "full":
            every = timedelta(seconds=LONGEST_AUTOMATIC)
        return is_quiet and bool(every) and now - saves[-1].time > every.total_seconds() + 1e-6
