"""Full checkpoints and patches as a level: the chain that is being added to, and its threads.

One thread runs the policy, and lets go of each capture at once. One writes the patches, and one the
full checkpoints.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

from perturbax.cluster import Peers
from perturbax.durable import Chain, Outline, Patcher, Store, Writer, make_patcher
from perturbax.formats import Capture, digest
from perturbax.layout.leaves import PyTree
from perturbax.runtime._background import Background, using_up
from perturbax.runtime._capture import Shards, StateLayout
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._patching import Heritage, Patching
from perturbax.runtime._schedule import Due
from perturbax.runtime._settings import ManagerSettings

# Under fixed intervals, a patch waits for a full checkpoint that takes less than so many seconds.
# Which chain it is on then does not depend on chance.
_QUICK = 1.0


class DurableLevel:
    """Implements `Level`."""

    def __init__(
        self, settings: ManagerSettings, peers: Peers, store: Store, metrics: Metrics
    ) -> None:
        self.background = Background("durable", metrics)
        self.writer: Writer | None = None  # Once this job has claimed the directory.
        self.heritage: Heritage | None = None  # From a recovery, until the next durable save.
        self.overlaps = True  # Whether a chain goes on while the next one's start is written.
        self._settings, self._costs = settings, metrics.costs
        self._chain: Chain | None = None  # The newest.
        self._prepared: tuple[StateLayout, Outline, Patcher | None] | None = None
        self._patching = Patching(peers, store)

    def prepare(self, due: Due, layout: StateLayout, state: PyTree) -> Due:
        if not (due.full or due.patch):
            if not self._patching.is_reading:
                self.settle()
            return due
        self.settle()
        if self._prepared is None or self._prepared[0] is not layout:
            self.background.wait()
            self.end_chain(but_heritage=True)  # Frees the old references first.
            policy = self._settings.policy
            patcher = policy and make_patcher(policy, state, layout.schema, layout.rank)
            self._prepared = layout, Outline(layout.treedef, layout.leaves), patcher
        if due.patch and not self._can_patch(layout):
            due = due._replace(full=True, patch=False)
        if due.full:  # Waiting before the copy is what bounds the memory.
            self.heritage = None
            self.background.wait()
        else:
            is_behind = self._chain and not self._patching.added_to(self._chain).is_settled.is_set()
            self.background.wait_for_room("patch", self._patcher.most_waiting if is_behind else 1)
        return due

    def shards(self, due: Due, layout: StateLayout) -> Shards:
        if self._settings.policy and (due.full or due.patch):
            yield from self._patcher.shards(starting=due.full)
        if due.patch:
            yield from layout.held(self._compared(layout, due))
        # With these, any capture can become a full checkpoint when the job is being ended.
        if self.can_save_in_full(due):
            yield from Writer.shards(layout.schema, layout.rank)
            yield from layout.held(layout.host_local)

    def save(
        self, due: Due, layout: StateLayout, capture: Capture, serial: int, state: PyTree
    ) -> None:
        if due.full:
            self._start_chain(due, layout, capture, serial, state)
        elif due.patch:
            self._add_patch(due, layout, capture, serial, state)

    def save_full(self, due: Due, layout: StateLayout, capture: Capture, serial: int) -> None:
        """Write `capture` as a full checkpoint that gets no patches."""
        self._chain = None
        if self._prepared and self._prepared[0] is layout:
            chain = Chain(*self._prepared[1:])
        else:
            chain = Chain(Outline(layout.treedef, layout.leaves), None)
        self._write_full(chain, due, layout, capture, serial)

    def add_metrics(self, step: int, measured: str) -> None:
        """To the full checkpoint of `step`, which is the last write that was started."""
        assert self.writer is not None
        self.background.submit(
            "full", step, functools.partial(self.writer.add_metrics, step, measured)
        )

    @property
    def has_chain(self) -> bool:
        """Whether the last full checkpoint and its patches are written, or may yet be."""
        return self._chain is not None

    @property
    def num_patches(self) -> int:
        """In the chain that the next patch would go on."""
        if self.heritage:
            return len(self.heritage.tail.route.entries) - 1
        return self._patching.added_to(self._chain).num_patches if self._chain else 0

    @property
    def reads_devices(self) -> bool:
        """Whether the policy reads the state where it is, and not the capture."""
        patcher = self._prepared and self._prepared[2]
        return bool(patcher and not patcher.reads_captures)

    def busy(self) -> set[str]:
        patching, writing, chain = self._patching, self.background.kinds, self._chain
        if isinstance(self._settings.patch_every, int) and not patching.is_reading:
            return writing & {"full"}  # The loop waits for such patches in any case.
        if patching.is_busy:
            return {"full", "patch"} | (set() if patching.is_reading else {"snapshot"})
        is_open = chain is not None and patching.added_to(chain).root is not None
        if "patch" in writing or (writing and not is_open):
            return {"full", "patch"}
        return {"full"} if writing else set()

    def can_save_in_full(self, due: Due) -> bool:
        """Whether the capture for `due` has all that a full checkpoint needs."""
        return due.full or due.snapshot or (due.patch and self._patcher.reads_captures)

    def has_in_full(self, step: int) -> bool:
        """Whether the newest commit is a full checkpoint of `step`."""
        last = self.writer and self.writer.last
        return bool(last and not last.is_patch and last.step == step)

    def settle(self) -> None:
        self._patching.settle()

    def take_error(self) -> Exception | None:
        self.settle()
        if error := self.background.take_error():
            self._chain = None
        return error

    def end_chain(self, *, but_heritage: bool = False) -> None:
        """Free the policy's references. The next patch that is due becomes a full checkpoint."""
        self._chain = self._prepared = None
        self.heritage = self.heritage if but_heritage else None
        self._patching.forget()

    def close(self) -> None:
        self.background.close()
        self._patching.close()

    @property
    def _patcher(self) -> Patcher:
        assert self._prepared is not None and self._prepared[2] is not None
        return self._prepared[2]

    def _can_patch(self, layout: StateLayout) -> bool:
        """The same on all ranks."""
        if self.heritage:
            patcher = self._patcher
            return patcher.reads_captures and self.heritage.tail.fits(layout.schema, patcher)
        return self._chain is not None and not self._chain.is_unreadable

    def _start_chain(
        self, due: Due, layout: StateLayout, capture: Capture, serial: int, state: PyTree
    ) -> None:
        assert self._prepared is not None
        old, self._chain = self._chain, (chain := Chain(*self._prepared[1:]))
        if chain.patcher:
            begin = using_up(capture, _deferring_errors(chain.patcher.start, state))
            # References on the devices have no room for a second chain's.
            goes_on = self.overlaps and chain.patcher.reads_captures
            if goes_on and old and old.tip and not (due.rolls_back or due.repeats):
                is_fixed = isinstance(self._settings.patch_every, int)
                waits = is_fixed and self._costs.get("full", 0.0) < _QUICK
                self._patching.start_later(old, chain, begin, _QUICK * waits)
            else:
                self._patching.start(begin)
        self._write_full(chain, due, layout, capture, serial)

    def _write_full(
        self, chain: Chain, due: Due, layout: StateLayout, capture: Capture, serial: int
    ) -> None:
        writer = self.writer
        assert writer is not None

        def write(capture: Capture) -> int:
            try:
                copies = _digests(capture, self._compared(layout, due))
                place = {"follows": due.follows, "counts": due.counts, "repeats": due.repeats}
                size = writer.write_full(chain, serial, capture, copies, **place)
            finally:
                chain.is_settled.set()
                old = self._patching.hand_over(chain)
            writer.clean_up(spared=old and old.root)
            return size

        self.background.submit("full", due.step, using_up(capture, write))

    def _add_patch(
        self, due: Due, layout: StateLayout, capture: Capture, serial: int, state: PyTree
    ) -> None:
        assert self._prepared is not None
        writer, heritage, self.heritage = self.writer, self.heritage, None
        if heritage:
            self._chain = Chain(*self._prepared[1:])
            self._patching.resume(self._chain, heritage, layout.schema, state)
        assert self._chain and writer
        update = _deferring_errors(self._patcher.update, state)
        compared, stamp, extra = self._compared(layout, due), capture.stamp, capture.extra
        chosen, made = self._patching.patch(
            self._chain, using_up(capture, lambda x: (update(x), _digests(x, compared)))
        )

        def write() -> int | None:
            return writer.write_patch(chosen(), serial, stamp, extra, made, follows=due.follows)

        self.background.submit("patch", due.step, write, after=chosen)

    def _compared(self, layout: StateLayout, due: Due) -> list[int]:
        """The leaves of which ranks must check that their own copies are equal."""
        if layout.schema.num_ranks == 1:
            return []
        leaves = (
            layout.host_local if due.full else layout.host_local & {*self._patcher.blocks.whole}
        )
        return [i for i in sorted(leaves) if layout.schema.leaves[i].num_shards]


def _deferring_errors(
    begin: Callable[[PyTree], Callable[[Capture], Any]], state: PyTree
) -> Callable[[Capture], Any]:
    """A policy on the devices may fail on one rank alone. The next write tells all ranks of it."""
    try:
        return begin(state)
    except Exception as error:
        failed: concurrent.futures.Future[Any] = concurrent.futures.Future()
        failed.set_exception(error)
        return lambda _: failed.result()


def _digests(capture: Capture, leaves: list[int]) -> dict[str, str]:
    return {capture.schema.leaves[i].path: digest(capture.shard(i, 0)) for i in leaves}
