"""The meeting place of a job's keepers, which rank 0's keeper serves at the coordinator's address.

The hub only relays: it says `Go` when all are ready, passes the first `Failure` on to all, and says
`Done` when all are. It remembers nothing that its replacement would need.
"""

import contextlib
import resource
import selectors

from perturbax.errors import InputError
from perturbax.launch._schedulers import Seat
from perturbax.launch._wire import (
    PING_SECONDS,
    SILENCE_SECONDS,
    Clock,
    Done,
    Failure,
    Go,
    Line,
    Message,
    Ping,
    Ready,
    Refusal,
    listen,
    listening_host,
    split_address,
)

_MOST_NAMED = 8


class Hub:
    """Call `serve` often. It never waits."""

    def __init__(self, seat: Seat, clock: Clock) -> None:
        assert seat.address
        self._seat, self._clock = seat, clock
        self.host, self.port = listening_host(seat.address), split_address(seat.address)[1]
        try:
            self._server = listen(self.host, self.port)
        except OSError as error:
            raise InputError(
                f"Rank 0 cannot listen at {seat.address}: {error.strerror}. End the job that still "
                "uses this port, or give JAX_COORDINATOR_ADDRESS another."
            ) from None
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 2 * seat.size + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
        self._server.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._ranks: dict[Line, int | None] = {}  # None until it has a seat.
        self._seats: dict[int, Line] = {}
        self._ready: dict[int, Ready] = {}
        self._unfinished: set[int] = set()  # Empty between a failure and the next `Go`.
        self._awaited, self._swept = "", clock.now()

    def fileno(self) -> int:
        """It is readable when `serve` has work."""
        return self._selector.fileno()  # type: ignore

    @property
    def num_seated(self) -> int:
        return len(self._seats)

    def serve(self) -> None:
        for key, _ in self._selector.select(0):
            if (line := key.data) is None:
                self._accept()
                continue
            for message in line.receive():
                self._handle(line, message)
            if line.is_broken:
                self._drop(line, "is gone")
        if self._clock.now() - self._swept > PING_SECONDS / 4:
            self._swept, self._awaited = self._clock.now(), self._describe_absent()
            for line in [x for x in self._ranks if x.is_silent]:
                self._drop(line, f"has been silent for {SILENCE_SECONDS:g} s")

    def close(self) -> None:
        """Close this process's descriptors. In a forked child, the parent's stay as they are."""
        for each in self._selector, self._server, *(line.socket for line in self._ranks):
            each.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line = Line(self._server.accept()[0], self._clock, self._seat.job, dialed=False)
                self._selector.register(line.socket, selectors.EVENT_READ, line)
                self._ranks[line] = None

    def _handle(self, line: Line, message: Message) -> None:
        rank = self._ranks[line]
        if isinstance(message, Ready):
            self._admit(line, message)
        elif rank is None:
            line.is_broken = True
        elif isinstance(message, Ping):
            line.send(Ping(self._awaited))
        elif isinstance(message, Failure):
            self._fail(message)
        elif isinstance(message, Done) and rank in self._unfinished:
            self._unfinished.remove(rank)
            if not self._unfinished:
                self._tell_all(Done())

    def _admit(self, line: Line, ready: Ready) -> None:
        seat = self._seat
        if ready.size != seat.size or not 0 <= ready.rank < seat.size:
            reason = f"it belongs to a job of {seat.size} ranks"
        elif self._seats.get(ready.rank, line) is not line:
            line.send(Refusal(f"another process is rank {ready.rank}", is_taken=True))
            line.is_broken = True
            return
        elif self._ranks[line] not in (None, ready.rank) or self._unfinished:
            reason = "the job is running"
        else:
            self._ranks[line], self._seats[ready.rank] = ready.rank, line
            self._ready[ready.rank] = ready
            if len(self._ready) == seat.size:
                self._start()
            return
        line.send(Refusal(reason))
        line.is_broken = True

    def _start(self) -> None:
        everyone, self._ready = self._ready.values(), {}
        # Survivors know more than a replacement, whose scheduler may count starts of its own.
        tally = max((x.tally for x in everyone), key=lambda x: (x.restarts, x.number))
        with listen(self.host, 0) as probe:
            port = probe.getsockname()[1]
        self._unfinished = set(self._seats)
        caches = {x.cache for x in everyone}
        self._tell_all(Go(tally, port, len(caches) == 1 and all(caches)))

    def _fail(self, failure: Failure) -> None:
        if self._unfinished:
            self._unfinished = set()
            self._tell_all(failure)

    def _drop(self, line: Line, cause: str) -> None:
        self._selector.unregister(line.socket)
        line.socket.close()
        if (rank := self._ranks.pop(line)) is not None:
            del self._seats[rank]
            self._ready.pop(rank, None)
            self._fail(Failure(rank, cause))

    def _tell_all(self, message: Message) -> None:
        for line in self._seats.values():
            line.send(message)

    def _describe_absent(self) -> str:
        if self._unfinished:
            return ""
        absent = [rank for rank in range(self._seat.size) if rank not in self._ready]
        more = [f"{len(absent) - _MOST_NAMED} more"] * (len(absent) > _MOST_NAMED)
        return " and ".join([*(f"rank {rank}" for rank in absent[:_MOST_NAMED]), *more])
