"""The connections that carry the keepers' messages.

These are plain sockets, served without threads, because a process that forks must have no thread
that holds a lock, and because a connection that closes is the quickest news of a death.
"""

import contextlib
import hmac
import ipaddress
import os
import secrets
import socket
import time

import msgspec

from perturbax.launch._messages import PING_SECONDS, SILENCE_SECONDS, Message

_LONGEST_MESSAGE, _LONGEST_PROOF = 2**20, 2**8
_decoder = msgspec.json.Decoder(Message)


class Clock:
    """Counts the seconds that this process was awake, so that its own pause makes nobody late."""

    def __init__(self) -> None:
        self._last, self._awake = time.monotonic(), 0.0

    def now(self) -> float:
        previous, self._last = self._last, time.monotonic()
        self._awake += min(self._last - previous, 2 * PING_SECONDS)
        return self._awake


class Line:
    """One end of a connection. Whatever goes wrong with it only sets `is_broken`.

    Each end sends a random nonce, the one that accepted first. Every later line is signed with the
    job's id, both nonces, its direction and its number. So the id is never sent, and a recorded
    line is of no use. The first signed line is empty: it is the proof.
    """

    def __init__(self, connection: socket.socket, clock: Clock, job: str, *, dialed: bool) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.is_broken = connection, False
        self.problem = ""  # Why it is broken, unless the other end has just closed it.
        self._clock, self._heard, self._rest = clock, clock.now(), b""
        self._job, self._dialed = os.fsencode(job), dialed
        self._nonce, self._key = secrets.token_hex(16).encode(), b""
        self._unsent, self._num_sent, self._num_received = [b""], 0, 0
        if not dialed:
            self._write(self._nonce)

    @property
    def is_proven(self) -> bool:
        return self._num_received > 0

    @property
    def is_stale(self) -> bool:
        """Whether it has been quiet for longer than any keeper's, or has not proved to be one."""
        limit = 2 * SILENCE_SECONDS if self.is_proven else SILENCE_SECONDS
        return self._clock.now() - self._heard > limit

    def send(self, message: Message) -> None:
        self._unsent.append(msgspec.json.encode(message))
        self._flush()

    def receive(self) -> list[Message]:
        """The messages that have come, without waiting."""
        try:
            data = self.socket.recv(2**16)
            *lines, self._rest = (self._rest + data).split(b"\n")
            messages = [_decoder.decode(text) for text in map(self._open, lines) if text]
        except BlockingIOError:
            return []
        except OSError as error:
            self.is_broken, self.problem = True, error.strerror or ""
            return []
        except (ValueError, RecursionError, msgspec.DecodeError):
            self.is_broken, self.problem = True, "which another job uses"
            return []
        longest = _LONGEST_MESSAGE if self.is_proven else _LONGEST_PROOF
        self.is_broken |= not data or len(self._rest) > longest
        self._heard = self._clock.now() if messages else self._heard
        return messages

    def _open(self, line: bytes) -> bytes:
        """The text of a line, which is empty for a nonce and a proof."""
        if not self._key:
            nonces = (self._nonce, line) if self._dialed else (line, self._nonce)
            self._key = hmac.digest(self._job, b"\n".join(nonces), "sha256")
            if self._dialed:
                self._write(self._nonce)
            self._flush()
            return b""
        signature, _, text = line.partition(b" ")
        expected = self._sign(text, self._num_received, by_dialer=not self._dialed)
        if not hmac.compare_digest(signature, expected):
            raise ValueError("The signature is not this job's.")
        self._num_received += 1
        return text

    def _flush(self) -> None:
        while self._key and self._unsent:
            text = self._unsent.pop(0)
            self._write(self._sign(text, self._num_sent, by_dialer=self._dialed) + b" " + text)
            self._num_sent += 1

    def _sign(self, text: bytes, number: int, *, by_dialer: bool) -> bytes:
        return (
            hmac.digest(self._key, b"%d %d %s" % (by_dialer, number, text), "sha256").hex().encode()
        )

    def _write(self, line: bytes) -> None:
        try:
            self.socket.sendall(line + b"\n")
        except OSError:
            with contextlib.suppress(OSError):  # Then `receive` finds it broken.
                self.socket.shutdown(socket.SHUT_RDWR)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def listening_host(address: str, *, is_first: bool) -> str:
    """Where a keeper listens in a job that meets at `address`. Empty for all interfaces, as JAX."""
    if is_first and (chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")):
        host = split_address(chosen)[0]
        return "" if host == "::" else host
    host = split_address(address)[0]
    with contextlib.suppress(ValueError):
        return host if ipaddress.ip_address(host).is_loopback else ""
    return "127.0.0.1" if host == "localhost" else ""


def listen(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def await_listener(host: str, port: int) -> None:
    """Return once something listens there, or after so long that a further second is nothing."""
    deadline, pause = time.monotonic() + SILENCE_SECONDS, 0.01
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), PING_SECONDS):
            return
        time.sleep(pause := min(1.3 * pause, PING_SECONDS))
