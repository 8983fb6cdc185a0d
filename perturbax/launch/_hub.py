"""The meeting place of a job's keepers. Messages and the time go in, and actions come out.

With `sizes` every keeper has a hub, and the one that a quorum has joined leads the job. It seats
the processes, passes the first `Failure` on to all, and says `Done` when all ranks are. It knows
nothing that the keepers could not tell its successor.

The members change in two phases. The hub proposes a roll, and adopts it once everyone on it has
accepted. So whoever is needed for a later majority knows of it, even if the hub dies in between.
"""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from perturbax.launch import _messages, _rules
from perturbax.launch._events import Action, Close, Send, Settings
from perturbax.launch._messages import (
    PING_SECONDS,
    Accept,
    Adopt,
    Beacon,
    Done,
    Failure,
    Go,
    Join,
    Message,
    Ping,
    Propose,
    Ready,
    Redirect,
    Refusal,
    Roll,
    Rolls,
    Saved,
    Stop,
)

# A keeper that is cut off notices that up to one ping later than the other side does.
CUT_OFF_SECONDS = 2 * PING_SECONDS
_GATHERING_SECONDS = 2.0  # For members that a new hub has not heard of, after the last arrival.
_MOST_NAMED = 8


@dataclass
class _Member:
    link: int
    join: Join
    since: int | None
    heard: float
    ready: Ready | None = None


@dataclass
class _Proposal:
    roll: Roll
    members: list[_Member]
    seats: list[int] | None  # None if the ranks are running, and only spares have come or gone.
    accepts: dict[int, Accept] = field(default_factory=dict)  # By number.


@dataclass
class _Run:
    """One start of the job, until it fails or is done."""

    go: Go  # As a spare gets it.
    ranks: dict[int, int]  # By number.
    unfinished: set[int]
    began: float
    has_saved: bool = False
    could_grow_since: float = math.inf
    is_hub_leaving: bool = False
    is_stopping: bool = False


class Hub:
    def __init__(self, settings: Settings, actions: list[Action], now: float) -> None:
        """It appends to `actions`."""
        self._settings, self._actions, self._created = settings, actions, now
        self._sizes = settings.sizes or (settings.count,)
        self._members: dict[int, _Member] = {}  # By number.
        self._numbers: dict[int, int] = {}  # By link.
        self._rolls = Rolls()
        self._lost: set[int] = set()  # Since the last roll.
        self._proposal: _Proposal | None = None
        self._run: _Run | None = None
        self._start_seconds = math.inf  # The shortest time from a `Go` to the first save.
        self._arrived = self._not_before = self._swept = self._proposed = now
        self._has_news = False
        self._misfit = ""  # The last process that was refused for its settings.
        self.beacon = Beacon("", settings.number, settings.host, False, False, 0)

    def __contains__(self, number: int) -> bool:
        return number in self._members

    def __len__(self) -> int:
        return len(self._members)

    @property
    def is_running(self) -> bool:
        return self._run is not None

    @property
    def has_ready_members(self) -> bool:
        return any(member.ready for member in self._members.values())

    def receive(self, link: int, message: Message, now: float) -> None:
        if link not in self._numbers:
            if isinstance(message, Join):
                self._admit(link, message, now)
            return
        member, run = self._members[self._numbers[link]], self._run
        member.heard = now
        match message:
            case Ping():
                self._send(member, self.beacon)
            case Ready() if run:
                self._send(member, run.go)
            case Ready():
                member.ready, self._has_news = message, True
            case Accept():
                self._count_vote(member, message, now)
            case Saved() if run:
                run.has_saved = True
                self._start_seconds = min(self._start_seconds, now - run.began)
            case Failure() if run:
                is_planned = run.is_stopping and message.status in _rules.STOP_STATUSES
                self._end_run(replace(message, is_planned=is_planned))
            case Done() if run:
                run.unfinished.discard(member.join.number)
                # A script may exit with 0 when it is told to stop.
                stopped = Failure(0, "has stopped", _rules.STOPPED_STATUS, is_planned=True)
                if not run.unfinished:
                    self._end_run(stopped if run.is_stopping else Done())

    def drop(self, link: int, cause: str) -> None:
        if link not in self._numbers:
            return
        number = self._numbers.pop(link)
        member, self._has_news = self._members.pop(number), True
        self._lost.add(number)
        self._actions.append(Close(link))
        if self._proposal and number in self._proposal.roll:
            self._proposal = None
        if self._run and number in self._run.ranks:
            self._end_run(Failure(self._run.ranks[number], cause, host=member.join.host))

    def dismiss(self, address: str) -> None:
        """Send all who have come here to the hub that this keeper has joined."""
        for link in list(self._numbers):
            self._actions.append(Send(link, Redirect(address)))
            self.drop(link, "has left")
        self._lost.clear()

    def stop_ranks(self) -> None:
        if self._run:
            self._run.is_hub_leaving = True

    def tick(self, now: float, address: str, *, is_leading: bool) -> None:
        is_leading = is_leading and self._settings.number in self._members
        if now - self._swept >= PING_SECONDS / 4:
            self._swept, self._has_news = now, True
            silence = _messages.SILENCE_SECONDS
            for member in [x for x in self._members.values() if now - x.heard > silence]:
                self.drop(member.link, f"has been silent for {silence:g} s")
                self._not_before = now + CUT_OFF_SECONDS
        if not self._has_news and is_leading == self.beacon.is_leading:
            return
        self._has_news = False
        has_quorum = is_leading and _rules.has_quorum(
            self._rolls,
            {number: member.since for number, member in self._members.items()},
            self._settings.count,
            may_found=bool(self._settings.sizes)
            and now - self._created >= self._settings.founding_seconds,
        )
        if not has_quorum:
            self._proposal = None
        if self._run and not has_quorum:
            self._end_run(Failure(self._run.go.hub_rank, "has lost the majority of the processes"))
        elif self._run:
            self._keep_roll(now)
            self._consider_stopping(self._run, now)
        elif has_quorum:
            self._consider_starting(now)
        self.beacon = replace(
            self.beacon,
            address=address,
            is_leading=is_leading,
            has_quorum=has_quorum,
            serial=self._rolls.serial,
            awaited="" if self._run else self._describe_awaited(has_quorum),
        )

    def _admit(self, link: int, join: Join, now: float) -> None:
        own = self._settings
        if (join.count, join.sizes) != (own.count, own.sizes) or not 0 <= join.number < own.count:
            refusal = Refusal(f"the job there has {_describe_job(own)}")
            self._misfit = f" ({self._name(join.number)} has {_describe_job(join)})"
        elif join.number in self._members:
            refusal = Refusal(f"another process is {self._name(join.number)}", is_taken=True)
        else:
            self._members[join.number] = member = _Member(link, join, join.since, now)
            self._numbers[link], self._arrived, self._has_news = join.number, now, True
            self._rolls = self._rolls.merged(join.rolls)
            if join.lost is not None:
                self._lost.add(join.lost)
            self._send(member, self.beacon)
            return
        self._actions += [Send(link, refusal), Close(link)]

    def _consider_starting(self, now: float) -> None:
        size = _rules.largest_size(self._sizes, len(self._members))
        readies = {n: member.ready for n, member in self._members.items() if member.ready}
        if self._proposal or not size or len(readies) < len(self._members):
            return
        is_gathering = now - self._arrived < _GATHERING_SECONDS and self._expects_more()
        if is_gathering or now < self._not_before:
            return
        ranks = _last_ranks(readies)
        candidates = [_rules.Candidate(n, x.join.host, ranks[n]) for n, x in self._members.items()]
        strikes = _merge_tallies(readies).strikes
        last_size = max(readies.values(), key=lambda ready: ready.start).size
        self._propose(_rules.choose_seats(candidates, size, last_size, strikes), now)

    def _expects_more(self) -> bool:
        """Whether a member of the last roll is neither here nor known to be lost."""
        roll = self._rolls.adopted
        unheard = set(range(self._settings.count)) - self._members.keys() - self._lost
        return roll is not None and any(number in roll for number in unheard)

    def _keep_roll(self, now: float) -> None:
        """Spares that come and go change who counts for a majority."""
        roll = self._rolls.adopted
        if self._proposal or roll is None or now - self._proposed < PING_SECONDS:
            return
        has_newcomer = any(n not in roll or x.since is None for n, x in self._members.items())
        if has_newcomer or len(roll) != len(self._members):
            self._propose(None, now)

    def _consider_stopping(self, run: _Run, now: float) -> None:
        larger = _rules.largest_size(self._sizes, len(self._members))
        cause = "The spare that led the keepers was sent SIGTERM." * run.is_hub_leaving
        if larger > run.go.size:
            run.could_grow_since = min(run.could_grow_since, now)
            hosts = [x.join.host for n, x in self._members.items() if n not in run.ranks]
            strikes = sorted(run.go.tally.strikes.get(host, 0) for host in hosts)
            wait = _rules.seconds_before_growing(
                run.go.size, larger, self._start_seconds, strikes[larger - run.go.size - 1]
            )
            if not cause and now - run.could_grow_since >= wait:
                cause = f"The job stopped in order to grow from {run.go.size} to {larger} ranks."
        else:
            run.could_grow_since = math.inf
        is_whole = len(run.unfinished) == run.go.size
        if cause and run.has_saved and is_whole and not run.is_stopping:
            run.is_stopping = True
            first = next(number for number, rank in run.ranks.items() if rank == 0)
            self._send(self._members[first], Stop(cause))

    def _propose(self, seats: list[int] | None, now: float) -> None:
        serial = 1 + max((roll.serial for roll in self._rolls.all), default=0)
        roll = Roll.of(serial, self._members, self._settings.count)
        self._rolls, self._proposed = self._rolls.merged(Rolls(proposed=(roll,))), now
        self._proposal = _Proposal(roll, list(self._members.values()), seats)
        ranks = {number: rank for rank, number in enumerate(seats or ())}
        for number, member in self._members.items():
            member.since = serial if member.since is None else member.since
            self._send(member, Propose(roll, ranks.get(number)))

    def _count_vote(self, member: _Member, accept: Accept, now: float) -> None:
        proposal = self._proposal
        if not proposal or accept.serial != proposal.roll.serial:
            return
        proposal.accepts[member.join.number] = accept
        if len(proposal.accepts) < len(proposal.members):
            return
        self._rolls = self._rolls.merged(Rolls(proposal.roll))
        self._proposal, self._lost, self._has_news = None, set(), True
        # The loss of a hub costs a restart, so spares come last.
        seated = set(proposal.seats or (self._run.ranks if self._run else ()))
        joins = [x.join for x in proposal.members if x.join.number != self._settings.number]
        joins.sort(key=lambda join: (join.number not in seated, join.number))
        addresses = [join.address for join in joins] if self._settings.sizes else []
        adopt = Adopt(proposal.roll, _rules.choose_successors(addresses))
        for each in proposal.members:
            self._send(each, adopt)
        if proposal.seats:
            self._start(proposal, proposal.seats, now)

    def _start(self, proposal: _Proposal, seats: list[int], now: float) -> None:
        readies = {n: member.ready for n, member in self._members.items() if member.ready}
        ranks = {number: rank for rank, number in enumerate(seats)}
        last_ranks = _last_ranks(readies)
        caches = {proposal.accepts[number].cache for number in seats}
        host = self._members[seats[0]].join.address.rpartition(":")[0]
        go = Go(
            start=proposal.roll.serial,
            tally=_merge_tallies(readies),
            size=len(seats),
            coordinator=f"{host}:{proposal.accepts[seats[0]].port}",
            shares_cache=len(caches) == 1 and all(caches),
            hub_rank=ranks.get(self._settings.number),
        )
        self._run, self._misfit = _Run(go, ranks, set(ranks), now), ""
        for number in readies:
            member, rank = self._members[number], ranks.get(number)
            member.ready = None
            self._send(member, replace(go, rank=rank, keeps_rank=rank == last_ranks[number]))

    def _end_run(self, outcome: Failure | Done) -> None:
        self._run, self._has_news = None, True
        for member in self._members.values():
            self._send(member, outcome)

    def _describe_awaited(self, has_quorum: bool) -> str:
        members = self._members
        absent = [n for n in range(self._settings.count) if not (n in members and members[n].ready)]
        names = [self._name(number) for number in absent[:_MOST_NAMED]]
        if len(absent) > _MOST_NAMED:
            names.append(f"{len(absent) - _MOST_NAMED} more")
        if not self._settings.sizes or not absent:
            return " and ".join(names) + self._misfit * bool(absent)
        voters = "last members" if self._rolls.adopted else "processes"
        need = f"{min(self._sizes)} processes" if has_quorum else f"a majority of the {voters}"
        return f"{need}, lacking {' and '.join(names)}{self._misfit}"

    def _name(self, number: int) -> str:
        return f"process {number}" if self._settings.sizes else f"rank {number}"

    def _send(self, member: _Member, message: Message) -> None:
        self._actions.append(Send(member.link, message))


def _describe_job(job: Settings | Join) -> str:
    return f"{job.count} processes and " + (f"`sizes={job.sizes}`" if job.sizes else "no `sizes`")


def _last_ranks(readies: dict[int, Ready]) -> dict[int, int | None]:
    """Each process's rank in the newest start that any of them knows."""
    newest = max(ready.start for ready in readies.values())
    return {n: ready.rank if ready.start == newest else None for n, ready in readies.items()}


def _merge_tallies(readies: dict[int, Ready]) -> _messages.Tally:
    # Survivors know more than a replacement, whose scheduler may count starts of its own.
    best = max(readies.values(), key=lambda x: (x.start, x.tally.restarts, x.tally.number))
    bad_hosts = {host for ready in readies.values() for host in ready.bad_hosts}
    return _rules.count_bad_hosts(best.tally, sorted(bad_hosts))
