"""Reading a chain's patches a batch at a time, ahead of their replay."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from perturbax.errors import DamageError
from perturbax.saves._packing import Shard
from perturbax.saves._replay import Loaded, Replayer
from perturbax.saves._stored import Stored
from perturbax.storage import in_parallel

# A batch is this share of the values that it applies to. Two are in memory at a time.
_BATCH_SHARE, _LEAST_BATCH = 0.15, 2**23
_Batch = dict[Stored, Loaded]  # Patches of one coding, oldest first.


class Batches:
    """The first is read from the start, and each other while the one before is in use.

    Args:
        writers: The rank whose part of a patch has each shard or site that is wanted.
        replayed: Those of them that build on all patches, which have `size` bytes together.
    """

    def __init__(
        self,
        patches: Sequence[Stored],
        replayer: Callable[[Stored], Replayer],
        writers: dict[Shard, int],
        replayed: Collection[Shard],
        size: int,
        thread: Executor,
    ) -> None:
        self.last: dict[Shard, np.ndarray] = {}  # In the end: the others, from the last patch.
        self._waiting, self._replayer, self._writers = list(patches), replayer, writers
        self._ranks, self._thread = {writers[key] for key in replayed}, thread
        self._limit, self._count = max(_BATCH_SHARE * size, _LEAST_BATCH), 1
        self._next: Future[_Batch] | None = thread.submit(self._read)

    def __iter__(self) -> Iterator[_Batch]:
        while self._next:
            batch = self._next.result()
            self._next = self._thread.submit(self._read) if self._waiting else None
            yield batch

    def _read(self) -> _Batch:
        waiting, final = self._waiting, self._waiting[-1]
        patches = [waiting.pop(0)]
        coding = patches[0].entry.coding
        while waiting and len(patches) < self._count and waiting[0].entry.coding == coding:
            patches.append(waiting.pop(0))

        def load(item: tuple[Stored, int]) -> tuple[dict[Shard, Any], int]:
            (patch, rank), replayer = item, self._replayer(item[0])
            data = patch.read_patch(rank, replayer.most_bytes(rank))
            shards, pieces = _blaming(patch, rank, lambda: replayer.unpack(data, rank))
            if patch is final:
                self.last.update({k: x.copy() for k, x in shards.items() if k in self._writers})
            return pieces, len(data)

        def guard(patch: Stored, key: Shard, call: Callable[..., Any], *arguments: Any) -> Any:
            return _blaming(patch, self._writers[key], lambda: call(*arguments))

        batch, size = {x: Loaded({}, functools.partial(guard, x)) for x in patches}, 1
        everyone = set(self._writers.values())
        items = [(x, rank) for x in patches for rank in (everyone if x is final else self._ranks)]
        for (patch, _), (some, length) in zip(items, in_parallel(load, items, 16), strict=True):
            batch[patch].pieces.update(some)
            size += length
        # Patches differ in size, so a batch grows by steps.
        self._count = min(max(int(self._limit * len(batch) / size), 1), 8 * len(batch))
        return batch


def _blaming(patch: Stored, rank: int, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except DamageError as error:
        raise patch.fault(patch.patch_path(rank), f"makes no sense ({error})") from None
