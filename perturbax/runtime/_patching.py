"""The policy's thread: which chain its references belong to, and the patches made from them."""

import concurrent.futures
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from perturbax.cluster import Peers
from perturbax.durable import Chain, ChainReader, Store, Tail
from perturbax.errors import StorageError
from perturbax.formats import Capture, Schema, Stamp
from perturbax.layout.boxes import Box, Pieces

_log = logging.getLogger("perturbax")
_T = TypeVar("_T")


class Heritage(NamedTuple):
    """What a recovery leaves, so that the next patch can go on with the chain that it found."""

    tail: Tail
    schema: Schema  # Of the state that was restored.
    pieces: Sequence[Pieces] | None  # This rank's shards at the chain's end, if it has read them.


@dataclasses.dataclass
class _Handover:
    """Patches go on the `old` chain until the `new` one's full checkpoint is committed."""

    old: Chain
    new: Chain
    start: Callable[[], None] | None  # Moves the references to the new chain.
    deadline: float  # Until then, a patch would sooner wait for the new chain.
    is_over: bool = False  # Whether all ranks know that it is.
    was_needed: bool = False


class Patching:
    """All ranks make the same calls in the same order. Only `hand_over` and `settle` wait."""

    def __init__(self, peers: Peers, store: Store) -> None:
        self._peers, self._store = peers.fork("policy"), store
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "perturbax-policy")
        self._newest: concurrent.futures.Future[Any] | None = None
        self._reading: concurrent.futures.Future[None] | None = None
        self._handover: _Handover | None = None
        self._error: Exception | None = None  # After one, the references are of no known state.

    @property
    def is_busy(self) -> bool:
        return bool(self._newest and not self._newest.done())

    @property
    def is_reading(self) -> bool:
        """Whether it is fetching a chain from storage, which may take as long as a restore."""
        return bool(self._reading and not self._reading.done())

    def added_to(self, newest: Chain) -> Chain:
        """The chain that a patch would go on now, as far as this rank knows."""
        handover = self._handover
        return handover.old if handover and not newest.is_settled.is_set() else newest

    def start(self, begin: Callable[[], None]) -> None:
        """Move the references to a new chain, whose patches will wait for its full checkpoint."""
        self._handover, self._newest = None, self._thread.submit(self._begin, begin)

    def start_later(self, old: Chain, new: Chain, begin: Callable[[], None], wait: float) -> None:
        """As `start`, but only at `hand_over`. For `wait` seconds, patches wait for that."""
        self._handover = _Handover(old, new, begin, time.monotonic() + wait)

    def hand_over(self, new: Chain) -> Chain | None:
        """Once `new` is settled: returns the old chain, if a patch has gone on it meanwhile."""
        if (handover := self._handover) is None or handover.new is not new:
            return None
        self._thread.submit(self._switch, handover).result()
        return handover.old if handover.was_needed else None

    def resume(self, chain: Chain, heritage: Heritage, schema: Schema, state: Any) -> None:
        """Move the references to the end of a stored chain, or else give that up."""
        assert chain.patcher is not None
        patcher, entries = chain.patcher, heritage.tail.route.entries
        route, begin = heritage.tail.route, patcher.start(state)
        must_read = heritage.pieces is None or heritage.schema != schema
        held = [] if must_read else [heritage.pieces]  # Let go of as soon as they are used.
        wanted: list[list[Box]] = [[] for _ in schema.leaves]
        for i, n in sorted(set(patcher.shards(starting=True))):
            wanted[i].append(schema.leaves[i].box(n))

        def work() -> None:
            pieces = ChainReader(self._store, route).read(wanted) if must_read else held.pop()
            begin(Capture(schema, pieces or (), Stamp(entries[-1].name.step, 0.0, False), "null"))

        def run() -> None:
            self._error = None
            try:
                self._peers.together("read the chain that it goes on with", work)
                chain.root, chain.tip = entries[0].name, entries[-1].name
            except (OSError, StorageError) as error:
                chain.is_unreadable = True
                _log.warning("The next patch will be a full checkpoint: %s", error)
            except Exception as error:  # The patch that follows raises it.
                self._error = error
            finally:
                chain.is_settled.set()

        self._handover, chain.num_patches = None, len(entries) - 1
        self._newest = self._thread.submit(run)
        self._reading = self._newest if must_read else None

    def patch(
        self, newest: Chain, make: Callable[[], _T]
    ) -> tuple[Callable[[], Chain], Callable[[], _T]]:
        """Returns what waits for the chain that the patch is of, and what waits for the patch."""
        handover, chosen = self._handover, concurrent.futures.Future[Chain]()

        def update() -> list[_T]:
            """One job, so that the references cannot move between the choice and the patch."""
            try:
                chosen.set_result(chain := self._choose(handover) if handover else newest)
            except Exception as error:
                self._error = error
                chosen.set_exception(error)
                raise
            if self._error:
                raise self._error
            if chain.is_settled.is_set() and not chain.root:
                return []
            try:
                return [make()]
            except Exception as error:
                self._error = error
                raise

        def wait_for_chain() -> Chain:
            (chain := chosen.result()).is_settled.wait()
            if self._error and not chain.root:
                raise self._error
            return chain

        self._newest = made = self._thread.submit(update)
        return wait_for_chain, lambda: made.result().pop()

    def settle(self) -> None:
        if self._newest:
            concurrent.futures.wait([self._newest])

    def forget(self) -> None:
        self._newest = self._reading = self._handover = None

    def close(self) -> None:
        self._thread.shutdown()

    def _choose(self, handover: _Handover) -> Chain:
        """Ranks hear of a commit at different moments. Once any has, all will."""
        is_settled = handover.new.is_settled
        if not handover.is_over:
            is_settled.wait(max(handover.deadline - time.monotonic(), 0))
            purpose = "choose the chain for a patch"
            handover.is_over = self._peers.agree(purpose, is_settled.is_set, any, (bool, bool))
        if not handover.is_over:
            handover.was_needed = True
            return handover.old
        is_settled.wait()
        self._switch(handover)
        return handover.new

    def _switch(self, handover: _Handover) -> None:
        start, handover.start = handover.start, None
        if start:
            self._begin(start)

    def _begin(self, start: Callable[[], None]) -> None:
        """Set the references anew. An error is kept for the patches that follow."""
        try:
            start()
            self._error = None
        except Exception as error:
            self._error = error
