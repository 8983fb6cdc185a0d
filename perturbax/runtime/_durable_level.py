"""Full checkpoints and patches as a level: the chain that is being added to, and its two threads.

One thread runs the policy, and lets go of each capture at once. The other writes, in order.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

from perturbax.checkpoint import Policy
from perturbax.durable import Chain, Outline, Patcher, Writer, make_patcher
from perturbax.formats import Capture, digest
from perturbax.layout.leaves import PyTree
from perturbax.runtime._background import Background, using_up
from perturbax.runtime._capture import Shards, StateLayout
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._schedule import Due


class DurableLevel:
    """Implements `Level`."""

    def __init__(self, policy: Policy | None, metrics: Metrics) -> None:
        self.background = Background("durable", metrics)
        self.writer: Writer | None = None  # Once this job has claimed the directory.
        self._policy, self._chain = policy, None
        self._prepared: tuple[StateLayout, Outline, Patcher | None] | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "perturbax-policy")
        self._computing: concurrent.futures.Future[Any] | None = None

    def prepare(self, due: Due, layout: StateLayout, state: PyTree) -> Due:
        self.settle()
        is_new = self._prepared is None or self._prepared[0] is not layout
        if due.patch and (is_new or self._chain is None):
            due = due._replace(full=True, patch=False)
        if due.full:  # Waiting before the copy is what bounds the memory.
            self.background.wait()
            if is_new:
                self._prepared = self._chain = None  # Frees the old references first.
                patcher = self._policy and make_patcher(
                    self._policy, state, layout.schema, layout.rank
                )
                self._prepared = layout, Outline(layout.treedef, layout.leaves), patcher
        elif due.patch:
            self.background.wait_for_room("patch", self._patcher.most_waiting)
        return due

    def shards(self, due: Due, layout: StateLayout) -> Shards:
        if self._policy and (due.full or due.patch):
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
        if not (due.full or due.patch):
            return
        chain = self._chain
        if due.full:
            chain = self.save_full(due, layout, capture, serial)
            if chain.patcher:
                start = _deferring_errors(chain.patcher.start, state)
                self._computing = self._thread.submit(using_up(capture, start))
        else:
            assert chain and self.writer
            update = _deferring_errors(self._patcher.update, state)
            make = self._make_patch(update, self._compared(layout, due))
            self._computing = made = self._thread.submit(using_up(capture, make))
            arguments = chain, serial, capture.stamp, capture.extra, lambda: made.result().pop()
            self.background.submit(
                "patch", due.step, functools.partial(self.writer.write_patch, *arguments)
            )
        self._chain = chain

    def save_full(self, due: Due, layout: StateLayout, capture: Capture, serial: int) -> Chain:
        """Write `capture` as the start of a new chain. Only `save` goes on to add patches."""
        writer, self._chain = self.writer, None
        assert writer is not None
        if self._prepared and self._prepared[0] is layout:
            chain = Chain(*self._prepared[1:])
        else:
            chain = Chain(Outline(layout.treedef, layout.leaves), None)

        def write(capture: Capture) -> int:
            copies = _digests(capture, self._compared(layout, due))
            place = {"follows": due.follows, "counts": due.counts, "repeats": due.repeats}
            return writer.write_full(chain, serial, capture, copies, **place)

        self.background.submit("full", due.step, using_up(capture, write))
        return chain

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

    def can_save_in_full(self, due: Due) -> bool:
        """Whether the capture for `due` has all that a full checkpoint needs."""
        return due.full or due.snapshot or (due.patch and self._patcher.reads_captures)

    def has_in_full(self, step: int) -> bool:
        """Whether the newest commit is a full checkpoint of `step`."""
        last = self.writer and self.writer.last
        return bool(last and not last.is_patch and last.step == step)

    def settle(self) -> None:
        if self._computing:
            concurrent.futures.wait([self._computing])

    def take_error(self) -> Exception | None:
        self.settle()
        if error := self.background.take_error():
            self._chain = None
        return error

    def end_chain(self) -> None:
        """Free the policy's references. The next patch that is due becomes a full checkpoint."""
        self._chain = self._prepared = self._computing = None

    def close(self) -> None:
        self.background.close()
        self._thread.shutdown()

    @property
    def _patcher(self) -> Patcher:
        assert self._prepared is not None and self._prepared[2] is not None
        return self._prepared[2]

    def _make_patch(
        self, update: Callable[[Capture], Any], compared: list[int]
    ) -> Callable[[Capture], Any]:
        before = [self._computing]

        def make(capture: Capture) -> Any:
            if previous := before.pop():
                previous.result()  # After a failure, the references are of no known state.
            return [(update(capture), _digests(capture, compared))]

        return make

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
