"""The one narrow way by which ranks reach each other's decisions, and JAX's service behind it."""

import collections
import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import orbax.checkpoint as ocp

from perturbax.errors import PeerError

_MOST_NAMED = 8
_LONGEST_WAIT = 2**31 - 1  # Milliseconds, which is 24 days. More would overflow.
# Keys outlive a Manager, so the rounds of a channel are counted for the life of the process.
_rounds: dict[str, itertools.count] = collections.defaultdict(itertools.count)


class Coordinator(Protocol):
    """Carries small messages. It uses no device, so any thread may call it.

    A test can stand in for thousands of ranks by implementing this.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def decide(
        self,
        channel: str,
        purpose: str,
        report: bytes,
        judge: Callable[[list[bytes]], bytes],
        timeout: float,
    ) -> bytes:
        """Give every rank's `report` to `judge` on rank 0, and its answer to all.

        Ranks make the same calls on a `channel` in the same order, from one thread at a time.

        Raises:
            PeerError: A rank did not come to `purpose` within `timeout` seconds.
        """
        ...

    def put(self, key: str, value: bytes) -> None:
        """Leave a note that any rank can read."""
        ...

    def get(self, key: str) -> bytes | None:
        """The note under `key`, if there is one by now."""
        ...

    def wait(self, key: str) -> None:
        """Return once there is a note under `key`, however long that takes. It does not poll."""
        ...

    def delete(self, key: str) -> None: ...


class JaxCoordinator:
    """The key-value store and barriers of `jax.distributed`.

    A round costs each rank three requests, and rank 0 five, at any size of job.
    """

    def __init__(self) -> None:
        # After a timeout, ranks no longer know which round the others are in.
        self._broken: dict[str, PeerError] = {}

    @property
    def rank(self) -> int:
        return jax.process_index()

    @property
    def size(self) -> int:
        return jax.process_count()

    def decide(
        self,
        channel: str,
        purpose: str,
        report: bytes,
        judge: Callable[[list[bytes]], bytes],
        timeout: float,
    ) -> bytes:
        if error := self._broken.get(channel):
            raise PeerError(f"This Manager cannot go on after an earlier failure. {error}")
        try:
            return self._run_round(channel, purpose, report, judge, timeout)
        except PeerError as error:
            self._broken[channel] = error
            raise

    def _run_round(
        self,
        channel: str,
        purpose: str,
        report: bytes,
        judge: Callable[[list[bytes]], bytes],
        timeout: float,
    ) -> bytes:
        client, number = self._client, next(_rounds[channel])
        folder = f"perturbax/{channel}/{number}"
        milliseconds = max(int(min(1000 * timeout, _LONGEST_WAIT)), 1)
        try:
            client.key_value_set_bytes(f"{folder}/reports/{self.rank}", report)
            client.wait_at_barrier(f"perturbax/{channel}", milliseconds)
        except jax.errors.JaxRuntimeError as error:
            raise _late(self._absent(folder), purpose, timeout) from error
        try:
            if self.rank:
                return client.blocking_key_value_get_bytes(f"{folder}/answer", milliseconds)
            reports = self._reports(folder)
            if len(reports) < self.size:
                raise _late(self._absent(folder), purpose, timeout)
            answer = judge([reports[rank] for rank in range(self.size)])
            client.key_value_set_bytes(f"{folder}/answer", answer)
            client.key_value_delete(f"perturbax/{channel}/{number - 1}/")  # All have read it.
            return answer
        except jax.errors.JaxRuntimeError as error:
            raise _late([0], purpose, timeout) from error

    def put(self, key: str, value: bytes) -> None:
        try:
            self._client.key_value_set_bytes(f"perturbax/{key}", value, allow_overwrite=True)
        except jax.errors.JaxRuntimeError as error:
            raise PeerError(f"The job's coordinator does not answer: {error}") from error

    def get(self, key: str) -> bytes | None:
        try:
            return self._client.key_value_try_get_bytes(f"perturbax/{key}")
        except jax.errors.JaxRuntimeError:
            return None

    def wait(self, key: str) -> None:
        while True:
            try:
                self._client.blocking_key_value_get_bytes(f"perturbax/{key}", _LONGEST_WAIT)
                return
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise PeerError(f"The job's coordinator does not answer: {error}") from error

    def delete(self, key: str) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._client.key_value_delete(f"perturbax/{key}")

    @property
    def _client(self) -> Any:
        return ocp.multihost.get_jax_distributed_client()

    def _reports(self, folder: str) -> dict[int, bytes]:
        found = self._client.key_value_dir_get_bytes(f"{folder}/reports")
        return {int(key.rpartition("/")[2]): value for key, value in found}

    def _absent(self, folder: str) -> list[int]:
        try:
            return sorted(set(range(self.size)) - set(self._reports(folder)))
        except jax.errors.JaxRuntimeError:
            return []


def _late(ranks: list[int], purpose: str, timeout: float) -> PeerError:
    who = " and ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED]) or "another rank"
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return PeerError(
        f"Waited up to {timeout:g} s for {who}{more} to {purpose}: it has stalled or died. "
        "Restart the job, or raise `timeout` if it is only slow."
    )
