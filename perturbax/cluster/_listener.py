"""Serves ranges of the bytes that this rank offers, to the holders of the job's secret."""

import hmac
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import zmq

from perturbax.cluster._address import ADDRESS
from perturbax.errors import InputError

LARGEST_REPLY = 2**20
USER = b"perturbax"
_LARGEST_REQUEST = 512
# Silent connections, and their seconds. Linux caps these at net.core.somaxconn and about 8 hours.
_MOST_WAITING, _LONGEST_WAIT = 2**16 - 1, 24 * 3600
_DOORMAN = "inproc://zeromq.zap.01"  # Where ZeroMQ asks whether to admit a connection.


class Offer(NamedTuple):
    """Bytes on offer. `read(offset, out)` fills `out`."""

    size: int
    read: Callable[[int, np.ndarray], None]

    @classmethod
    def of(cls, data: np.ndarray) -> "Offer":
        return cls(len(data), lambda offset, out: np.copyto(out, data[offset : offset + len(out)]))


class Request(msgspec.Struct, array_like=True):
    key: str
    offset: Annotated[int, msgspec.Meta(ge=0)]
    size: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_REPLY)]


def _listen(address: str) -> socket.socket:
    """A listening socket whose connections wait in the kernel until they send something.

    ZeroMQ accepts connections without limit, and gives each a descriptor. A rank's own speak first.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listening = socket.create_server((address, 0), family=family, backlog=_MOST_WAITING)
    listening.setblocking(False)
    if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Only Linux has it.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _LONGEST_WAIT)
    return listening


class Listener:
    """A thread that answers each `Request` with a complaint, empty if all is well, and the bytes.

    Nothing that it receives is kept, so no client can change anything. A connection without the
    secret is refused in its handshake, and one that sends more than a request is dropped.
    """

    def __init__(self, address: str, secret: str, offers: Mapping[str, Offer]) -> None:
        self._secret, self._offers = secret.encode(), offers
        self._reply = np.empty(LARGEST_REPLY, np.uint8)
        self._context = zmq.Context()
        self._context.linger = 0
        try:
            doorman, server = self._context.socket(zmq.REP), self._context.socket(zmq.ROUTER)
            doorman.bind(_DOORMAN)
            server.plain_server, server.zap_domain = True, USER
            server.maxmsgsize, server.ipv6 = _LARGEST_REQUEST, ":" in address
            with _listen(address) as listening:
                server.use_fd = listening.fileno()
                server.bind(f"tcp://[{address}]:*" if ":" in address else f"tcp://{address}:*")
                listening.detach()  # ZeroMQ closes it.
        except (OSError, zmq.ZMQError) as error:
            self._context.destroy()
            raise InputError(
                f"Cannot listen on {address}: {error}. Set {ADDRESS} to an address of this host."
            ) from None
        self.endpoint = server.getsockopt_string(zmq.LAST_ENDPOINT)
        self._thread = threading.Thread(
            target=self._serve, args=(doorman, server), name="perturbax-listener", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._context.term()  # Wakes the thread, and waits until it has closed its sockets.
        self._thread.join()

    def _serve(self, doorman: zmq.Socket, server: zmq.Socket) -> None:
        with doorman, server:
            try:
                while True:
                    ready, _, _ = zmq.select([doorman, server], [], [])
                    if doorman in ready:
                        doorman.send_multipart(self._admit(doorman.recv_multipart()))
                    if server in ready:
                        client, *frames = server.recv_multipart()
                        # Not `copy=False`: all such sends of a process share one socket, which
                        # pyzmq sets up without a lock. Two listeners could hang there for good.
                        server.send_multipart([client, *self._answer(frames)])
            except zmq.ContextTerminated:
                return

    def _admit(self, frames: list[bytes]) -> list[bytes]:
        known = frames[5] == b"PLAIN" and hmac.compare_digest(frames[-1], self._secret)
        return [*frames[:2], b"200" if known else b"400", b"", b"", b""]

    def _answer(self, frames: list[bytes]) -> tuple[bytes, bytes | memoryview]:
        try:
            (frame,) = frames
            request = msgspec.msgpack.decode(frame, type=Request)
        except (ValueError, msgspec.DecodeError):
            return b"the request makes no sense", b""
        offer = self._offers.get(request.key)
        if offer is None or request.offset + request.size > offer.size:
            return b"it has no such bytes", b""
        try:
            offer.read(request.offset, out := self._reply[: request.size])
        except Exception as error:  # The one who asked reports it, and this thread goes on.
            return str(error).encode(errors="replace") or b"it failed", b""
        return b"", out.data
