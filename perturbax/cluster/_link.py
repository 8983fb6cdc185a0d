"""Bytes from host to host, over ZeroMQ. Each rank offers what it has, and fetches what it needs.

JAX's collectives cannot do this: one that a background thread starts can corrupt the sums of the
training step.
"""

import collections
import contextlib
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import zmq

from perturbax.cluster._address import ADDRESS, own_address
from perturbax.cluster._listener import LARGEST_REPLY, USER, Listener, Offer, Request
from perturbax.cluster._members import Members
from perturbax.errors import PeerError

_MOST_BYTES, _MOST_REQUESTS = 4 * LARGEST_REPLY, 64  # On their way at a time.
_MOST_CONNECTIONS = 128
_GREETING, _GREETING_SECONDS = "greeting", 10.0
_NEVER = 2**30  # Milliseconds. With -1, ZeroMQ may drop replies that have already arrived.
_BREAKS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class Fetch(NamedTuple):
    """Bytes to fetch: `len(out)` of what `rank` offers under `key`, from `offset` on."""

    rank: int
    key: str
    offset: int
    out: np.ndarray


class Link:
    """One rank's end. One thread at a time may use it. With one rank, it opens no socket."""

    def __init__(self, members: Members) -> None:
        self._members, self._peers = members, members.peers
        self._offers = {_GREETING: Offer.of(np.zeros(1, np.uint8))}
        self._listener: Listener | None = None
        self._context: zmq.Context | None = None
        self._connections: dict[int, _Connection] = {}

    def open(self, partners: Iterable[int]) -> None:
        """Start to listen, and make sure to reach these `partners`. All ranks call it."""
        if self._peers.size == 1 or self._listener:
            return
        greetings = [Fetch(rank, _GREETING, 0, np.empty(1, np.uint8)) for rank in partners]
        seconds = min(self._peers.timeout, _GREETING_SECONDS)
        try:
            self._peers.together("start listening", self._listen)
            self._peers.together("reach its group", lambda: self._greet(greetings, seconds))
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def offering(self, offers: dict[str, Offer]) -> Iterator[None]:
        """Let other ranks fetch these bytes, until the block is left."""
        self._offers |= offers
        try:
            yield
        finally:
            for key in offers:
                del self._offers[key]

    def fetch(self, parts: Iterable[Fetch], timeout: float | None = None) -> None:
        """Fill each part's `out`.

        Raises:
            PeerError: A rank went away, was silent for `timeout` seconds, or sent something else.
        """
        timeout = timeout or self._peers.timeout
        asked: collections.deque[tuple[_Connection, np.ndarray]] = collections.deque()

        def receive(leave: int) -> None:
            while len(asked) > leave or sum(len(out) for _, out in asked) >= _MOST_BYTES:
                connection, out = asked.popleft()
                connection.receive(out, timeout)

        try:
            for rank, key, offset, out in parts:
                if rank == self._peers.rank:
                    self._offers[key].read(offset, out)
                    continue
                if rank not in self._connections and len(self._connections) >= _MOST_CONNECTIONS:
                    receive(0)
                    self.hang_up()
                connection = self._connect(rank)
                for start in range(0, len(out), LARGEST_REPLY):
                    receive(_MOST_REQUESTS - 1)
                    piece = out[start : start + LARGEST_REPLY]
                    connection.ask(Request(key, offset + start, len(piece)))
                    asked.append((connection, piece))
            receive(0)
        except BaseException:
            self.hang_up()  # Or else a late reply would answer the next request.
            raise

    def hang_up(self) -> None:
        """Close the connections that this rank made. They are made again when needed."""
        _close_all(self._connections)

    def close(self) -> None:
        if self._context:
            self._end_context()
        if self._listener:
            self._listener.close()
        self._context = self._listener = None

    def _listen(self) -> None:
        address = own_address(self._members.coordinator)
        self._listener = Listener(address, self._members.secret, self._offers)
        self._peers.put(f"endpoint/{self._peers.rank}", self._listener.endpoint.encode())

    def _greet(self, greetings: list[Fetch], seconds: float) -> None:
        try:
            self.fetch(greetings, seconds)
        except PeerError as error:
            raise PeerError(
                f"{error} Hosts pass bytes to each other over TCP: allow such connections, "
                f"or set {ADDRESS} on each host to an address that the others reach."
            ) from None

    def _connect(self, rank: int) -> "_Connection":
        if rank not in self._connections:
            endpoint = self._peers.get(f"endpoint/{rank}")
            if endpoint is None:
                raise PeerError(f"The coordinator does not know where rank {rank} listens.")
            if self._context is None:
                self._context = zmq.Context()
                # Collected together with its sockets, a context would wait for them for good.
                self._end_context = weakref.finalize(self, _end, self._context, self._connections)
                self._end_context.atexit = False  # A background thread may still be using them.
            address, secret = endpoint.decode(), self._members.secret
            try:
                self._connections[rank] = _Connection(self._context, rank, address, secret)
            except zmq.ZMQError as error:
                raise PeerError(f"Cannot connect to rank {rank} at {address}: {error}.") from error
        return self._connections[rank]


def _close_all(connections: "dict[int, _Connection]") -> None:
    while connections:
        connections.popitem()[1].close()


def _end(context: zmq.Context, connections: "dict[int, _Connection]") -> None:
    _close_all(connections)
    context.destroy(linger=0)  # With the sockets of a connection that was only half made.


class _Connection:
    """To one other rank, whose replies come in the order of the requests."""

    def __init__(self, context: zmq.Context, rank: int, endpoint: str, secret: str) -> None:
        self._who = f"rank {rank} at {endpoint}"
        self._socket = socket = context.socket(zmq.DEALER)
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, LARGEST_REPLY, "[" in endpoint
        socket.plain_username, socket.plain_password = USER, secret.encode()
        socket.tcp_keepalive = 1  # Between snapshots it may be idle for long.
        # Each try to connect again adds an event, and a full queue of those blocks ZeroMQ's thread.
        socket.reconnect_ivl = _NEVER
        self._breaks = socket.get_monitor_socket(_BREAKS, f"inproc://{uuid.uuid4()}")
        socket.connect(endpoint)

    def ask(self, request: Request) -> None:
        with contextlib.suppress(zmq.Again):  # It has broken, which `receive` will find.
            self._socket.send(msgspec.msgpack.encode(request), zmq.DONTWAIT)

    def receive(self, out: np.ndarray, timeout: float) -> None:
        ready, _, _ = zmq.select([self._socket, self._breaks], [], [], min(timeout, _NEVER / 1000))
        if self._socket not in ready:
            problem = "the connection was refused or lost" if ready else f"{timeout:g} s went by"
            raise self._failure(problem)
        frames = self._socket.recv_multipart(copy=False)
        if len(frames) != 2 or len(frames[0]) or len(frames[1]) != len(out):
            complaint = frames[0].bytes[:300].decode(errors="replace")
            raise self._failure(complaint or f"its reply is not the {len(out):,} bytes asked for")
        out[:] = np.frombuffer(frames[1].buffer, np.uint8)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._breaks.close(0)
        self._socket.close()

    def _failure(self, problem: str) -> PeerError:
        return PeerError(f"Could not fetch from {self._who}: {problem}.")
