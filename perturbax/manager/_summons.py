"""How one rank gets all others to a meeting, though they say nothing at an ordinary step.

A thread on each rank waits for a note from any rank. They then tell each other where their loops
are, which `Gate` turns into a call to meet at. So no rank guesses how long a step takes, and one
whose loop is stuck in a collective can still answer.
"""

import threading
import time
from typing import NamedTuple, Protocol

from msgspec import Struct

from perturbax.cluster import Peers
from perturbax.errors import PeerError
from perturbax.schedule import Gate, Position

_GRACE = 5.0  # Seconds for which a rank that is behind may stand still, once another has failed.
_LOOK = 0.005


class Departure(NamedTuple):
    """A rank that is ending."""

    position: Position
    rank: int
    is_clean: bool


class Standing(Struct, frozen=True, array_like=True):
    """Of one rank; or of all together, where `position` is the furthest."""

    position: Position
    is_noticed: bool = False
    waits_at: Position | None = None  # In a meeting that the others may not know of.
    leaving: Departure | None = None


class Summoner(Protocol):
    """An engine."""

    gate: Gate
    is_exclusive: bool  # Whether the script is in a recovery.

    def standing(self) -> Standing: ...

    def summoned(self, standing: Standing) -> None:
        """Take in where all ranks are. Its loop is held meanwhile."""
        ...

    def begin_end(self, *, is_clean: bool) -> None: ...


class Summons:
    """With one rank, it starts no thread."""

    def __init__(self, peers: Peers, engine: Summoner) -> None:
        self._peers, self._engine = peers.fork("summons"), engine
        self._number = 0  # Of the next summons.
        self.hold: threading.Event | None = None  # While it is there, the loop must wait for it.
        self.error: PeerError | None = None
        self._thread = threading.Thread(target=self._listen, name="perturbax-summons", daemon=True)

    def start(self) -> None:
        if self._peers.size > 1:
            self._thread.start()

    def send(self) -> None:
        """Have the ranks meet. They hear of all that this rank's `standing` says by now."""
        if self._peers.size == 1:
            self._engine.summoned(self._engine.standing())
            return
        try:
            self._peers.put(str(self._number), b"")
        except PeerError as error:
            self._fail(error)

    def join(self, seconds: float) -> None:
        """The thread ends with the summons of a rank that is leaving."""
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _listen(self) -> None:
        try:
            while (leaving := self._answer().leaving) is None:
                pass
        except PeerError as error:
            self._fail(error)
            return
        position, _, is_clean = leaving
        engine, gate, seen, since = self._engine, self._engine.gate, None, 0.0
        while (gate.done < position or engine.is_exclusive) and engine.standing().leaving is None:
            if seen != gate.done:
                seen, since = gate.done, time.monotonic()
            if time.monotonic() - since > (self._peers.timeout if is_clean else _GRACE):
                break
            time.sleep(_LOOK)
        self._engine.begin_end(is_clean=is_clean)

    def _answer(self) -> Standing:
        peers, number = self._peers, self._number
        peers.wait(str(number))
        self._number, self.hold = number + 1, (hold := threading.Event())
        try:
            types = Standing, Standing
            standing = peers.agree("answer a summons", self._engine.standing, _combine, types)
            self._engine.summoned(standing)
        except PeerError as error:
            self.error = error
            raise
        finally:
            self.hold = None
            hold.set()
        if peers.rank == 0:
            peers.delete(str(number))
        return standing

    def _fail(self, error: PeerError) -> None:
        self.error = error
        self._engine.summoned(self._engine.standing())  # So that nothing waits for an answer.


def _combine(standings: list[Standing]) -> Standing:
    return Standing(
        max(each.position for each in standings),
        any(each.is_noticed for each in standings),
        min((each.waits_at for each in standings if each.waits_at), default=None),
        min((each.leaving for each in standings if each.leaving), default=None),
    )
