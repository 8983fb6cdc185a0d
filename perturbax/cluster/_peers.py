"""Agreement: each rank does its part, rank 0 judges the results, and all go on or all raise."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import msgspec
from msgspec import msgpack

from perturbax import errors
from perturbax.cluster._coordinator import Coordinator
from perturbax.errors import PeerError, PerturbaxError

_Report = TypeVar("_Report")
_Answer = TypeVar("_Answer")


class _Failure(msgspec.Struct, array_like=True):
    rank: int | None  # None if the fault is not one rank's.
    kind: str
    message: str


class _Message(msgspec.Struct, array_like=True):
    purpose: str
    failure: _Failure | None
    body: bytes


@dataclasses.dataclass(frozen=True)
class Peers:
    """One thread's channel to the other ranks. With one rank, nothing here waits or sends."""

    coordinator: Coordinator
    channel: str
    timeout: float

    @property
    def rank(self) -> int:
        return self.coordinator.rank

    @property
    def size(self) -> int:
        return self.coordinator.size

    def fork(self, name: str) -> Self:
        """Another channel, for another thread."""
        return dataclasses.replace(self, channel=f"{self.channel}.{name}")

    def agree(
        self,
        purpose: str,
        work: Callable[[], _Report],
        judge: Callable[[list[_Report]], _Answer],
        types: tuple[Any, Any],
    ) -> _Answer:
        """Run `work` on every rank, then `judge` on rank 0 with all results; return its answer.

        If either raises anywhere, it raises on every rank.

        Args:
            purpose: What the ranks are doing, to complete "Waited for rank 3 to ...".
            types: Those of a result and of the answer, as msgspec takes them.
        """
        if self.size == 1:
            return judge([work()])
        raised: list[Exception] = []

        def attempt(call: Callable[[], Any], rank: int | None) -> bytes:
            try:
                return msgpack.encode(_Message(purpose, None, msgpack.encode(call())))
            except Exception as error:
                raised.append(error)
                failure = _Failure(rank, _kind_of(error), str(error))
                return msgpack.encode(_Message(purpose, failure, b""))

        def decide(encoded: list[bytes]) -> bytes:
            messages = [msgpack.decode(each, type=_Message) for each in encoded]
            failure = _first_failure(messages)
            if failure:
                return msgpack.encode(_Message(purpose, failure, b""))
            decoder = msgpack.Decoder(types[0])
            return attempt(lambda: judge([decoder.decode(m.body) for m in messages]), None)

        report = attempt(work, self.rank)
        encoded = self.coordinator.decide(self.channel, purpose, report, decide, self.timeout)
        answer = msgpack.decode(encoded, type=_Message)
        if answer.failure:
            del raised[1:]  # Or the error and this frame would keep each other alive.
            raise raised.pop() if raised else _as_error(answer.failure, purpose)
        return msgpack.decode(answer.body, type=types[1])

    def together(self, purpose: str, work: Callable[[], object] = lambda: None) -> None:
        """Run `work` on every rank, and return once all have done so."""
        self.agree(purpose, lambda: (work(), None)[1], lambda _: None, (None, None))

    def lead(self, purpose: str, decide: Callable[[], _Answer], kind: Any = None) -> _Answer:
        """Once all ranks are here, run `decide` on rank 0, and return its answer on all."""
        return self.agree(purpose, lambda: None, lambda _: decide(), (None, kind))

    def put(self, key: str, value: bytes) -> None:
        self.coordinator.put(f"{self.channel}/notes/{key}", value)

    def get(self, key: str) -> bytes | None:
        return self.coordinator.get(f"{self.channel}/notes/{key}")

    def wait(self, key: str) -> None:
        self.coordinator.wait(f"{self.channel}/notes/{key}")

    def delete(self, key: str) -> None:
        self.coordinator.delete(f"{self.channel}/notes/{key}")


def _first_failure(messages: list[_Message]) -> _Failure | None:
    for rank, message in enumerate(messages):
        if message.purpose != messages[0].purpose:
            text = (
                f"Rank 0 came to {messages[0].purpose}, but rank {rank} to {message.purpose}. "
                "Make the same calls of the Manager on every rank, in the same order."
            )
            return _Failure(None, PeerError.__name__, text)
    return next((message.failure for message in messages if message.failure), None)


def _kind_of(error: Exception) -> str:
    """The name of the class that the other ranks raise."""
    if isinstance(error, OSError):
        return errors.StorageError.__name__
    public = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return next(public, type(error)).__name__


def _as_error(failure: _Failure, purpose: str) -> Exception:
    kind = getattr(errors, failure.kind, None)
    if not (isinstance(kind, type) and issubclass(kind, PerturbaxError)):
        cause = f"{failure.kind}: {failure.message}"
        return PeerError(f"Rank {failure.rank or 0} failed to {purpose}. Its error is {cause}")
    where = "" if failure.rank is None else f" (This happened on rank {failure.rank}.)"
    return kind(failure.message + where)
