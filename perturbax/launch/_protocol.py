"""One keeper's side of the protocol: finding the job's hub, and voting on its members.

`Protocol.advance` takes an event and the time, and returns actions. The same events always give the
same actions, so whole jobs can be simulated.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

from perturbax.launch import _messages
from perturbax.launch._events import (
    Action,
    Close,
    Closed,
    Dial,
    Event,
    Opened,
    Received,
    Resign,
    Send,
    Settings,
    Tick,
)
from perturbax.launch._hub import CUT_OFF_SECONDS, Hub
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
    Rolls,
    Saved,
    Stop,
)

_ANSWER_SECONDS = 3.0  # After which the next address is tried.


class _Phase(enum.Enum):
    BETWEEN = "The keeper is ending its child."
    READY = "It waits for a `Go`."
    RUNNING = "It waits for the outcome of a start, with a child or as a spare."


@dataclass
class _Uplink:
    """The link to the hub that this keeper has joined, or is trying."""

    link: int
    address: str
    heard: float
    pinged: float
    is_open: bool = False
    beacon: Beacon | None = None


class Protocol:
    """`free_port` and `see_cache` supply what a keeper puts in an `Accept`."""

    def __init__(
        self,
        settings: Settings,
        now: float,
        free_port: Callable[[], int],
        see_cache: Callable[[], str],
    ) -> None:
        self._settings, self._free_port, self._see_cache = settings, free_port, see_cache
        self._actions: list[Action] = []
        self.hub = Hub(settings, self._actions, now)
        self._address = settings.first_address if settings.number == 0 else ""
        self._phase = _Phase.BETWEEN
        self._ready: Ready | None = None
        self._go: Go | None = None
        self._rolls = Rolls()
        self._since: int | None = None
        self._successors: tuple[str, ...] = ()
        self._uplink: _Uplink | None = None
        self._untried: list[str] = []
        self._lost: Beacon | None = None  # Of the hub, until another has adopted a roll.
        self._probes: dict[int, float] = {}  # When each link was dialed.
        self._last_link = 0
        self._dial_at = self._probe_at = self._searching_since = now
        self._taken_since = math.inf
        self._is_misfit = False  # A hub has refused its settings, which says more than a lost link.
        self.awaited = "the other ranks"
        self.is_duplicate = False  # A process with its number has outlasted any undetected death.

    @property
    def is_hub(self) -> bool:
        return self._uplink is not None and self._uplink.address == self._address

    def advance(self, event: Event, now: float) -> list[Action]:
        uplink = self._uplink
        match event:
            case Tick():
                self._tick(now)
            case Opened(link) if uplink and link == uplink.link:
                self._join(uplink, event.local_host)
            case Opened(link) if link in self._probes:
                self._actions.append(Send(link, self.hub.beacon))
            case Received(link, message) if uplink and link == uplink.link:
                uplink.heard = now
                self._hear(uplink, message, now)
            case Received(link, Beacon() as beacon):
                self._compare_hubs(link, beacon, now)
            case Received(link, message):
                self.hub.receive(link, message, now)
            case Closed(link, reason) if uplink and link == uplink.link:
                if (
                    reason
                    and uplink.address == self._settings.first_address
                    and not self._is_misfit
                ):
                    first = "process 0" if self._settings.sizes else "rank 0"
                    self.awaited = f"{first} at {uplink.address} ({reason})"
                self._lose(uplink, "is gone", now)
            case Closed(link):
                self._probes.pop(link, None)
                self.hub.drop(link, "is gone")
            case Ready():
                self._phase, self._ready = _Phase.READY, event
                self._tell(event)
            case Saved() | Failure() | Done() if self._phase is _Phase.RUNNING:
                self._tell(event)
            case Resign():
                self.hub.stop_ranks()
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _tick(self, now: float) -> None:
        if uplink := self._uplink:
            limit = _messages.SILENCE_SECONDS if uplink.beacon else _ANSWER_SECONDS
            if now - uplink.heard > limit:
                self._lose(uplink, f"has been silent for {limit:g} s", now)
                if uplink.beacon:
                    self._dial_at = now + CUT_OFF_SECONDS
            elif now - uplink.pinged >= PING_SECONDS:
                uplink.pinged = now
                self._tell(Ping())
        if not self._uplink and now >= self._dial_at:
            self._untried = self._untried or self._candidates()
            address = self._untried.pop(0)
            self._uplink = _Uplink(self._dial(address), address, now, now)
        if self.is_hub or len(self.hub) or self.hub.beacon.is_leading:
            self.hub.tick(now, self._address, is_leading=self.is_hub)
        self._probe(now)

    def _candidates(self) -> list[str]:
        """Where the hub may be. All members try the same order, and so meet at the same one."""
        addresses = [*self._successors, self._settings.first_address]
        if self._lost:
            addresses.append(self._lost.address)
        if self._address and len(self.hub):
            addresses.append(self._address)
        return list(dict.fromkeys(addresses))

    def _dial(self, address: str) -> int:
        self._last_link -= 1
        self._actions.append(Dial(self._last_link, None if address == self._address else address))
        return self._last_link

    def _join(self, uplink: _Uplink, local_host: str) -> None:
        own, uplink.is_open = self._settings, True
        # What reaches a hub over loopback is on that hub's host.
        host = local_host or uplink.address.rpartition(":")[0]
        self._address = self._address or f"{host}:{own.port}"
        lost = self._lost.number if self._lost else None
        known = self._rolls, self._since, lost
        self._tell(Join(own.number, own.count, own.sizes, own.host, self._address, *known))
        if self._phase is _Phase.READY and self._ready:
            self._tell(self._ready)

    def _hear(self, uplink: _Uplink, message: Message, now: float) -> None:
        is_running = self._phase is _Phase.RUNNING
        match message:
            case Beacon():
                uplink.beacon, self._is_misfit = message, False
                if message.is_leading:
                    self._taken_since, self.awaited = math.inf, message.awaited or self.awaited
                if not self.is_hub and len(self.hub):
                    self.hub.dismiss(uplink.address)
            case Redirect(address):
                self._move(uplink, address, now)
            case Refusal(reason, is_taken):
                self.awaited = f"a seat at {uplink.address}, but {reason}"
                self._is_misfit = not is_taken
                self._taken_since = min(self._taken_since, now) if is_taken else math.inf
                self.is_duplicate = now - self._taken_since > 1.2 * _messages.SILENCE_SECONDS
                self._untried = []
                self._lose(uplink, reason, now)
            case Propose(roll, rank):
                self._rolls = self._rolls.merged(Rolls(proposed=(roll,)))
                self._since = roll.serial if self._since is None else self._since
                port = self._free_port() if rank == 0 else 0
                self._tell(Accept(roll.serial, port, "" if rank is None else self._see_cache()))
            case Adopt(roll, successors):
                self._rolls = self._rolls.merged(Rolls(roll))
                self._successors, self._lost, self._taken_since = successors, None, math.inf
            case Go() if self._phase is _Phase.READY:
                self._phase, self._go = _Phase.RUNNING, message
                self._actions.append(message)
            case Stop() if is_running:
                self._actions.append(message)
            case Failure() | Done() if is_running:
                self._phase = _Phase.BETWEEN
                self._actions.append(message)

    def _lose(self, uplink: _Uplink, cause: str, now: float) -> None:
        self._actions.append(Close(uplink.link))
        self._uplink = None
        if beacon := uplink.beacon:
            self._lost = Beacon(uplink.address, beacon.number, beacon.host, False, False, 0)
            self._untried, self._searching_since, self._dial_at = [], now, now
            if self._phase is _Phase.RUNNING and self._go:
                self._phase = _Phase.BETWEEN
                self._actions.append(Failure(self._go.hub_rank, cause, host=beacon.host))
        elif not self._untried:
            # A quick replacement is met quickly, and a slow one costs the name server little.
            self._dial_at = now + min((now - self._searching_since) / 30, PING_SECONDS)

    def _move(self, uplink: _Uplink, address: str, now: float) -> None:
        self._actions.append(Close(uplink.link))
        self._uplink, self._dial_at = None, now
        self._untried = list(dict.fromkeys([address, *self._candidates()]))

    def _probe(self, now: float) -> None:
        """A hub without a quorum looks for others. One with a quorum looks for a new process 0."""
        for link in [x for x, dialed in self._probes.items() if now - dialed > _ANSWER_SECONDS]:
            del self._probes[link]
            self._actions.append(Close(link))
        if now < self._probe_at or not (self._settings.sizes and self.hub.beacon.is_leading):
            return
        self._probe_at, addresses = now + PING_SECONDS, self._candidates()
        if self.hub.beacon.has_quorum:
            addresses = [] if 0 in self.hub else [self._settings.first_address]
        for address in addresses:
            if address != self._address:
                self._probes[self._dial(address)] = now

    def _compare_hubs(self, link: int, other: Beacon, now: float) -> None:
        """Answer another hub's probe, or hear the answer to one. The lesser hub joins the other."""
        uplink, own = self._uplink, self.hub.beacon
        is_answer = self._probes.pop(link, None) is not None
        if not is_answer and uplink and uplink.beacon and uplink.beacon.is_leading:
            self._actions.append(Send(link, own if self.is_hub else uplink.beacon))
        self._actions.append(Close(link))
        may_move = self.is_hub and not own.has_quorum and self._phase is not _Phase.RUNNING
        is_other = other.is_leading and other.address != self._address
        if uplink and may_move and is_other and _standing(other) > _standing(own):
            self._move(uplink, other.address, now)

    def _tell(self, message: Message) -> None:
        if self._uplink and self._uplink.is_open:
            self._actions.append(Send(self._uplink.link, message))


def _standing(beacon: Beacon) -> tuple[bool, int, int]:
    return beacon.has_quorum, beacon.serial, -beacon.number
