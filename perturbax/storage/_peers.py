"""Talking to the other processes of the job. With one process, nothing here waits or sends."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding

from perturbax.counts import even_size
from perturbax.errors import PeerError

_SHORT_MESSAGE = 2**10  # Most messages fit, and take one round.
_LARGEST_TRANSFER = 2**24  # The device memory that an exchange takes is twice this.
_AXIS = "process"


@dataclasses.dataclass(frozen=True)
class Peers:
    """The processes of this job. All must make the same calls in the same order."""

    name: str
    timeout: float

    @property
    def rank(self) -> int:
        return jax.process_index()

    @property
    def size(self) -> int:
        return jax.process_count()

    def barrier(self, purpose: str) -> None:
        """Wait for all. It uses no device, so it is safe on any thread, and it can time out."""
        if self.size == 1:
            return
        try:
            wait = ocp.multihost.get_barrier_sync_fn()
            wait(key=f"perturbax:{self.name}:{purpose}", timeout_ms=int(1000 * self.timeout))
        except jax.errors.JaxRuntimeError as error:
            late = re.search(r"timed out task names:\s*(.*?)(\n\n|$)", str(error), re.DOTALL)
            found = re.findall(r"(?:^|task:)(\d+)", late[1] if late else str(error), re.MULTILINE)
            ranks = sorted(set(map(int, found)))
            who = " and ".join(f"rank {rank}" for rank in ranks) or "another rank"
            raise PeerError(
                f"Waited up to {self.timeout:g} s for {who} to {purpose}: it has stalled or died. "
                "Restart the job, or raise `timeout` if it is only slow."
            ) from error

    def gather(self, value: Any, purpose: str) -> list[Any]:
        """Every rank's JSON `value`. Only for the caller's thread."""
        data = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(data)]
        self.barrier(purpose)  # A collective would hang without saying for whom.
        data = len(data).to_bytes(8, "little") + data
        rows = _all_gather(data[:_SHORT_MESSAGE], _SHORT_MESSAGE)
        ends = [8 + int.from_bytes(row[:8].tobytes(), "little") for row in rows]
        if max(ends) > _SHORT_MESSAGE:
            rows = _all_gather(data, _round_up(max(ends)))
        return [json.loads(row[8:end].tobytes()) for row, end in zip(rows, ends, strict=True)]

    def raise_any(self, kind: type[Exception], problem: str | None, purpose: str) -> None:
        """If any rank has a problem, all raise the first. Only for the caller's thread."""
        if first := next(filter(None, self.gather(problem, purpose)), None):
            raise kind(first)

    def exchange(
        self, messages: Sequence[tuple[int, int, int]], content: Callable[[int], np.ndarray]
    ) -> dict[int, np.ndarray]:
        """Pass bytes between ranks, and return those for this one, by the message's index.

        `messages`, the same on every rank, has the sender, receiver and length of each.
        `content(index)` is called for ours. Only for the caller's thread.
        """
        me, received = self.rank, {}
        routes: dict[tuple[int, int], list[int]] = {}
        for index, (a, b, _) in enumerate(messages):
            if a != b:
                routes.setdefault((a, b), []).append(index)
            elif a == me:
                received[index] = content(index)
        sizes = {pair: sum(messages[i][2] for i in indices) for pair, indices in routes.items()}
        for pairs in _rounds(list(routes)):
            out = next((routes[pair] for pair in pairs if pair[0] == me), [])
            into = next((routes[pair] for pair in pairs if pair[1] == me), [])
            parts = [content(index) for index in out] or [np.zeros(0, np.uint8)]
            data = parts[0] if len(parts) == 1 else np.concatenate(parts)
            buffer = np.empty(sum(messages[index][2] for index in into), np.uint8)
            longest = max(1, *(sizes[pair] for pair in pairs))
            length = _round_up(even_size(longest, _LARGEST_TRANSFER))
            for start in range(0, longest, length):
                place = buffer[start : start + length]
                row = _local(_permute(_spread(data[start : start + length], length), pairs))[0]
                place[:] = row[: len(place)]
            for index in into:
                received[index], buffer = np.split(buffer, [messages[index][2]])
        return received


def _rounds(pairs: list[tuple[int, int]]) -> list[tuple[tuple[int, int], ...]]:
    """Sort messages into rounds in which no rank sends twice or receives twice."""
    rounds: list[dict[int, int]] = []
    for a, b in sorted(pairs, key=lambda pair: ((pair[1] - pair[0]) % jax.process_count(), pair)):
        free = next((r for r in rounds if a not in r and b not in r.values()), None)
        if free is None:
            rounds.append(free := {})
        free[a] = b
    return [tuple(r.items()) for r in rounds]


def _round_up(n: int) -> int:
    """`n` rounded up by at most an eighth, so that few lengths are ever compiled for."""
    step = max(_SHORT_MESSAGE, 1 << max(n.bit_length() - 4, 0))
    return -(-n // step) * step


@functools.cache
def _mesh() -> Mesh:
    devices = [jax.local_devices(rank)[0] for rank in range(jax.process_count())]
    return Mesh(np.array(devices), (_AXIS,))


def _spread(data: bytes | np.ndarray, length: int) -> jax.Array:
    """An array of words with a row for each process, in which ours is `data`."""
    row = np.frombuffer(data, np.uint8)
    row = np.pad(row, (0, length - len(row))) if len(row) < length else row
    local = jax.device_put(row.view(np.uint32)[None], jax.local_devices()[0])
    shape, sharding = (jax.process_count(), length // 4), NamedSharding(_mesh(), jax.P(_AXIS))
    return jax.make_array_from_single_device_arrays(shape, sharding, [local])


def _local(x: jax.Array) -> np.ndarray:
    return np.asarray(x.addressable_data(0)).view(np.uint8)


def _all_gather(data: bytes, length: int) -> np.ndarray:
    return _local(_replicate(_spread(data, length)))


@jax.jit
def _replicate(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, NamedSharding(_mesh(), jax.P()))


@functools.partial(jax.jit, static_argnums=1)
def _permute(x: jax.Array, pairs: tuple[tuple[int, int], ...]) -> jax.Array:
    send = functools.partial(jax.lax.ppermute, axis_name=_AXIS, perm=pairs)
    return jax.shard_map(send, mesh=_mesh(), in_specs=jax.P(_AXIS), out_specs=jax.P(_AXIS))(x)
