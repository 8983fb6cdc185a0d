"""A keeper's tie to the other keepers of its job."""

import contextlib
import select
import socket
import time
from collections.abc import Callable

from perturbax.launch._hub import Hub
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
    split_address,
)

_POLL_SECONDS = 0.02
_PARTING_SECONDS = 3.0

News = Go | Failure | Done


class Fellows:
    """Talks to the hub, and on rank 0 also serves it. Only `listen` waits, and only briefly.

    A keeper that is alone has no `seat`, and hears its own messages answered.
    """

    def __init__(self, seat: Seat | None, clock: Clock) -> None:
        self._seat, self._clock = seat, clock
        self._hub = Hub(seat, clock) if seat and seat.rank == 0 else None
        self._line: Line | None = None
        self._ready: Callable[[], Ready] | None = None  # Until its `Go`.
        self._news: list[News] = []
        self._pinged = self._retry_at = self._waiting_since = clock.now()
        self.awaited = ""  # What the last attempt to meet was waiting for.
        self._taken_since: float | None = None
        self.is_duplicate = (
            False  # Its seat's holder has outlasted the time in which a death shows.
        )

    def get_ready(self, ready: Callable[[], Ready]) -> None:
        """Ask for a `Go`. `ready` is called each time that a hub is reached."""
        self._ready, self._news, self._waiting_since = ready, [], self._clock.now()
        self.awaited = "the other ranks"
        if self._seat is None:
            self._hear(Go((own := ready()).tally, 0, bool(own.cache)))
        elif self._line:
            self._line.send(ready())

    def tell(self, message: Failure | Done) -> None:
        if self._seat is None:
            self._hear(message)
        elif self._line:
            self._line.send(message)

    def listen(self) -> News | None:
        """The next thing that the hub has to say. If the hub is lost, that is a `Failure`."""
        if not self._news:
            self._exchange()
        return self._news.pop(0) if self._news else None

    def part(self) -> None:
        """Leave for good. The hub leaves last, so that all have heard what it said."""
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._hub and self._hub.num_seated > 1 and time.monotonic() < deadline:
            self._exchange()
        self.close()

    def close(self) -> None:
        if self._line:
            self._line.socket.close()
        if self._hub:
            self._hub.close()

    def _exchange(self) -> None:
        if self._seat and self._ready and not self._line and self._clock.now() >= self._retry_at:
            self._connect(self._seat, self._ready)
        poll = select.poll()
        for each in filter(None, (self._hub, self._line and self._line.socket)):
            poll.register(each, select.POLLIN)
        poll.poll(1000 * _POLL_SECONDS)
        if self._hub:
            self._hub.serve()
        if not (line := self._line):
            return
        for message in line.receive():
            self._hear(message)
        if line.is_foreign:
            self.awaited = f"a seat at {self._seat and self._seat.address}, which another job uses"
        if line.is_broken or line.is_silent:
            line.socket.close()
            self._line = None
            if not self._ready:
                cause = (
                    "is gone" if line.is_broken else f"has been silent for {SILENCE_SECONDS:g} s"
                )
                self._news.append(Failure(0, cause))
        elif self._clock.now() - self._pinged > PING_SECONDS:
            self._pinged = self._clock.now()
            line.send(Ping())

    def _connect(self, seat: Seat, ready: Callable[[], Ready]) -> None:
        assert seat.address
        host, port = split_address(seat.address)
        host = (self._hub.host or "127.0.0.1") if self._hub else host
        # A quick replacement is met quickly, and a slow one costs the name server little.
        waited = self._clock.now() - self._waiting_since
        self._retry_at = self._clock.now() + min(waited / 30, PING_SECONDS)
        try:
            connection = socket.create_connection((host, port), 2 * PING_SECONDS)
        except OSError as error:
            self.awaited = f"rank 0 at {seat.address} ({error.strerror or error})"
            return
        with contextlib.suppress(OSError):
            # With nothing listening, a local connection may be given that very port as its own.
            if connection.getsockname() != connection.getpeername():
                self._line = Line(connection, self._clock, seat.job, dialed=True)
                self._line.send(ready())
                return
        connection.close()

    def _hear(self, message: Message) -> None:
        if isinstance(message, Refusal) and message.is_taken:
            if self._taken_since is None:
                self._taken_since = self._clock.now()
            self.is_duplicate = self._clock.now() - self._taken_since > 1.2 * SILENCE_SECONDS
        else:
            self._taken_since = None
        if isinstance(message, Ping):
            self.awaited = message.awaited or self.awaited
        elif isinstance(message, Refusal):
            self.awaited = f"a seat at {self._seat and self._seat.address}, but {message.reason}"
        elif isinstance(message, Go):
            self._ready = None
            self._news.append(message)
        elif not self._ready and not isinstance(message, Ready):
            self._news.append(message)
