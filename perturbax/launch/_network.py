"""Carries out the keepers' protocol on real sockets."""

import collections
import contextlib
import errno
import ipaddress
import itertools
import os
import resource
import selectors
import socket
import time
from collections.abc import Callable

from perturbax.cluster import host_name
from perturbax.errors import InputError
from perturbax.launch._events import (
    Close,
    Closed,
    Dial,
    Event,
    News,
    Opened,
    Received,
    Report,
    Send,
    Settings,
    Tick,
)
from perturbax.launch._messages import PING_SECONDS, Done, Failure, Go, Ready
from perturbax.launch._protocol import Protocol
from perturbax.launch._schedulers import Seat
from perturbax.launch._wire import Clock, Line, listen, listening_host, split_address

_POLL_SECONDS = 0.02
_PARTING_SECONDS = 3.0


class Network:
    """A keeper's tie to the others of its job. Only `listen` and `part` wait, and only briefly."""

    def __init__(
        self,
        seat: Seat,
        sizes: tuple[int, ...],
        founding_seconds: float,
        clock: Clock,
        see_cache: Callable[[], str],
    ) -> None:
        assert seat.address
        self._job, self._clock = seat.job, clock
        self._selector = selectors.DefaultSelector()
        self._lines: dict[int, Line] = {}  # By link.
        self._links, self._swept = itertools.count(1), clock.now()
        self._failed_dials: collections.Counter[str] = collections.Counter()  # By host.
        self._unproven: dict[int, str] = {}  # The host of each link that is being dialed.
        self._news: collections.deque[News] = collections.deque()
        self.interface = listening_host(seat.address, is_first=seat.rank == 0)
        self._server = self._open_server(seat) if sizes or seat.rank == 0 else None
        self._port = self._server.getsockname()[1] if self._server else 0
        job = seat.rank, seat.size, sizes, host_name(), seat.address
        settings = Settings(*job, self._port, founding_seconds)
        self._protocol = Protocol(settings, clock.now(), self._free_port, see_cache)

    @property
    def awaited(self) -> str:
        return self._protocol.awaited

    @property
    def is_duplicate(self) -> bool:
        return self._protocol.is_duplicate

    @property
    def is_running_hub(self) -> bool:
        """Whether ranks are training that would have to restart without this process."""
        return self._protocol.hub.is_running

    def tell(self, report: Report) -> None:
        self._advance(report)

    def listen(self) -> News | None:
        """The next thing that the hub has to say. If the hub is lost, that is a `Failure`."""
        if not self._news:
            self._exchange()
        return self._news.popleft() if self._news else None

    def part(self) -> bool:
        """Leave for good, and return whether this process was the last of its job.

        The hub leaves last, so that all have heard what it said, unless they mean to go on.
        """
        hub, deadline = self._protocol.hub, time.monotonic() + _PARTING_SECONDS
        while self._protocol.is_hub and len(hub) > 1 and not hub.has_ready_members:
            if time.monotonic() > deadline:
                break
            self._exchange()
        is_last = self._protocol.is_hub and len(hub) <= 1 and not hub.has_ready_members
        self.close()
        return is_last

    def close(self) -> None:
        """Close this process's descriptors. In a forked child, the parent's stay as they are."""
        self._selector.close()
        for each in filter(None, (self._server, *(line.socket for line in self._lines.values()))):
            each.close()

    def _open_server(self, seat: Seat) -> socket.socket:
        assert seat.address
        try:
            server = listen(self.interface, 0 if seat.rank else split_address(seat.address)[1])
        except OSError as error:
            raise InputError(
                f"Rank {seat.rank} cannot listen for the job at {seat.address}: {error.strerror}. "
                "End the job that still uses this port, or give JAX_COORDINATOR_ADDRESS another."
            ) from None
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 2 * seat.size + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
        server.setblocking(False)
        self._selector.register(server, selectors.EVENT_READ)
        return server

    def _free_port(self) -> int:
        with listen(self.interface, 0) as probe:
            return probe.getsockname()[1]

    def _exchange(self) -> None:
        for key, _ in self._selector.select(_POLL_SECONDS):
            if key.data is None:
                self._accept()
            elif key.data in self._lines:
                self._read(key.data, self._lines[key.data])
        if self._clock.now() - self._swept > PING_SECONDS:
            self._swept = self._clock.now()
            for link in [x for x, line in self._lines.items() if line.is_stale]:
                self._close(link)
                self._advance(Closed(link))
        self._advance(Tick())

    def _read(self, link: int, line: Line) -> None:
        messages = line.receive()
        if line.is_proven and self._unproven.pop(link, None):
            self._advance(Opened(link, _local_host(line.socket)))
        for message in messages:
            self._advance(Received(link, message))
        if line.is_broken:
            self._close(link)
            self._advance(Closed(link, line.problem))

    def _advance(self, event: Event) -> None:
        failures = []
        for action in self._protocol.advance(event, self._clock.now()):
            match action:
                case Send(link, message):
                    if link in self._lines:
                        self._lines[link].send(message)
                case Close(link):
                    self._close(link)
                case Dial(link, address):
                    try:
                        self._dial(link, address)
                    except OSError as error:
                        failures.append(Closed(link, error.strerror or str(error)))
                case _:
                    self._news.append(action)
        for failure in failures:
            self._advance(failure)

    def _accept(self) -> None:
        assert self._server
        with contextlib.suppress(OSError):
            while True:
                self._add(next(self._links), self._server.accept()[0])

    def _dial(self, link: int, address: str | None) -> None:
        """Begin to connect. After each failure, the next of a name's IP addresses is tried."""
        own = self.interface or "127.0.0.1", self._port
        host, port = split_address(address) if address else own
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, _, _, target = found[self._failed_dials[host] % len(found)]
        try:
            with contextlib.ExitStack() as stack:
                connection = stack.enter_context(socket.socket(family, kind))
                connection.setblocking(False)
                if (code := connection.connect_ex(target)) not in (0, errno.EINPROGRESS):
                    raise OSError(code, os.strerror(code))
                # With nothing listening, a local connection may be given that very port as its own.
                if connection.getsockname()[1] == port:
                    raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
                stack.pop_all()
        except OSError:
            self._failed_dials[host] += 1
            raise
        self._unproven[link] = host
        self._add(link, connection)

    def _add(self, link: int, connection: socket.socket) -> None:
        self._lines[link] = Line(connection, self._clock, self._job, dialed=link < 0)
        self._selector.register(connection, selectors.EVENT_READ, link)

    def _close(self, link: int) -> None:
        if host := self._unproven.pop(link, None):
            self._failed_dials[host] += 1
        if line := self._lines.pop(link, None):
            self._selector.unregister(line.socket)
            line.socket.close()


class NoNetwork:
    """For a keeper that is alone, and so hears its own reports answered."""

    awaited, interface, is_duplicate, is_running_hub = "", "", False, False

    def __init__(self, see_cache: Callable[[], str]) -> None:
        self._see_cache = see_cache
        self._news: News | None = None

    def tell(self, report: Report) -> None:
        if isinstance(report, Ready):
            self._news = Go(1, report.tally, 1, "", bool(self._see_cache()), 0, 0, keeps_rank=True)
        elif isinstance(report, Failure | Done):
            self._news = report

    def listen(self) -> News | None:
        news, self._news = self._news, None
        if news is None:
            time.sleep(_POLL_SECONDS)
        return news

    def part(self) -> bool:
        return True

    def close(self) -> None:
        pass


def _local_host(connection: socket.socket) -> str:
    address = ipaddress.ip_address(connection.getsockname()[0])
    if address.is_loopback:
        return ""
    return f"[{address}]" if address.version == 6 else str(address)
