"""Recovery: rank 0 chooses a source, all read it, and it chooses again if any finds damage."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from perturbax.durable import BadFileError, ChainReader, Fault, Listing, leaf_names, read_plain
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Capture, Generation, StoredLeaf, check_template
from perturbax.layout.boxes import Box, Pieces, assemble
from perturbax.layout.leaves import PyTree
from perturbax.runtime._capture import StateLayout
from perturbax.runtime._decision import Decision, Judge, RestoreRequest
from perturbax.runtime._job import Job
from perturbax.snapshots import Placement, Salvage, Stocktaker

_MOST_FRUITLESS = 20  # Attempts in a row that a live writer spoils by removing what they read.
_T = TypeVar("_T")


@dataclasses.dataclass
class Recovered:
    decision: Decision
    leaves: Sequence[StoredLeaf] = ()
    pieces: Sequence[Pieces] = ()  # For each leaf, this rank's shards of the template.
    seen: Listing | None = None  # On rank 0: the directory as it was found.


class Recovery:
    """One call of `restore`, up to the values in host memory. All ranks make the same calls."""

    def __init__(
        self, job: Job, request: RestoreRequest, layout: StateLayout, template: PyTree
    ) -> None:
        self._job, self._request, self._layout, self._template = job, request, layout, template
        self._peers, self._wanted = job.peers, layout.boxes()
        self._judge: Judge = None  # type: ignore  # On rank 0, once it has looked.
        self._stock: Stocktaker | None = None

    def run(self) -> Recovered:
        job = self._job
        epochs = self._lead("look for checkpoints", self._look, list[str])
        with contextlib.ExitStack() as stack:
            if job.snapshots:
                self._stock = Stocktaker(job.snapshots.taker.folder, job.members, epochs)
                stack.callback(self._stock.close)
                stack.callback(job.snapshots.link.hang_up)
            recovered = self._choose_and_read()
        recovered.seen = self._judge and self._judge.history.listing
        for leaf, boxes, pieces in zip(
            recovered.leaves, self._wanted, recovered.pieces, strict=False
        ):
            own = {box: assemble(box, pieces, leaf.numbers) for box in boxes}
            pieces.clear()
            pieces |= own
        return recovered

    def protect(self, recovered: Recovered, layout: StateLayout, state: PyTree) -> str | None:
        """Go on with snapshots from a recovery. Returns why not, if a host has no room for them.

        A state that now has one copy too few is snapshotted again, in the background. The shards
        that were read serve as its capture.
        """
        level, ticket, decision = self._job.snapshots, recovered.decision.ticket, recovered.decision
        assert level is not None
        level.taker.begin_after(ticket and ticket.generation)
        placement = level.place(layout, state)

        def judge(lacks: list[str | None]) -> tuple[str | None, str]:
            return next(filter(None, lacks), None), secrets.token_hex(4)

        types = str | None, tuple[str | None, str]
        lack, tag = self._peers.agree(
            "check its room for snapshots", level.lack_of_room, judge, types
        )
        if (
            ticket
            and level.tolerate
            and not lack
            and (ticket.servers.absent or ticket.rule != placement.rule)
        ):
            stamp = msgspec.structs.replace(decision.stamp, ever_approximate=decision.is_tainted)
            generation = Generation(*ticket.generation[:2], ticket.retake, tag)
            rank, size = self._peers.rank, self._peers.size
            own = decision.extras_of(range(rank, decision.num_ranks, size))
            extras = (own[0], None) if decision.num_ranks == size else ("null", own)
            capture = Capture(layout.schema, recovered.pieces, stamp, *extras)
            level.take(capture, generation, ticket.durable)
        return lack

    def _look(self) -> list[str]:
        self._judge = Judge(self._job.catalog, self._request)
        return sorted(self._judge.history.listing.epochs)

    def _choose_and_read(self) -> Recovered:
        fruitless, num_damaged = 0, 0
        while fruitless < _MOST_FRUITLESS:
            stock = self._stock and self._stock.take_stock()
            decide = lambda stock=stock: self._judge.decide(stock)  # noqa: E731
            decision = self._lead("choose what to restore", decide, Decision)
            if decision.source == "fresh":
                return Recovered(decision)
            if recovered := (self._read_plain if decision.plain else self._read)(decision):
                return recovered
            fruitless = 0 if len(decision.damage) > num_damaged else fruitless + 1
            num_damaged = len(decision.damage)
        raise StorageError(
            f"The job that writes to {self._job.catalog.where()} removes its checkpoints faster "
            "than they can be read. Raise its `keep`, or try again."
        )

    def _read(self, decision: Decision) -> Recovered | None:
        """None if any rank met damage."""
        found, wanted = Recovered(decision, (), [{} for _ in self._wanted]), self._wanted
        if ticket := decision.ticket:
            assert self._job.snapshots and self._stock
            found.leaves = ticket.rule.schema.leaves
            source = f"the snapshot of step {decision.stamp.step}"
            check_template(self._layout.leaves, found.leaves, source)
            parts = ticket.generation, Placement(ticket.rule), ticket.servers, ticket.counters
            salvaged = Salvage(self._peers, self._job.snapshots.link, self._stock, *parts).read(
                wanted
            )
            if salvaged is None:
                return None
            found.pieces, wanted = salvaged
        if decision.route is None:
            return found

        def judge(faults: list[Fault | None]) -> bool:
            if some := [(rank, fault) for rank, fault in enumerate(faults) if fault]:
                self._judge.hear(some)
            return not some

        work = lambda: self._read_durable(found, wanted)  # noqa: E731
        types = Fault | None, bool
        is_sound = self._peers.agree(
            "read its shards", self._guarded(work), self._guarded(judge), types
        )
        return found if is_sound else None

    def _read_durable(self, found: Recovered, wanted: Sequence[Sequence[Box]]) -> Fault | None:
        """Add the `wanted` boxes to `found`."""
        assert found.decision.route is not None
        reader = ChainReader(self._job.catalog.store, found.decision.route)
        try:
            leaves = reader.index.schema.leaves
            if self._peers.rank == 0:
                reader.check_common_files()
            check_template(self._layout.leaves, leaves, reader.where)
            read = reader.read(wanted)
        except BadFileError as error:
            return error.fault
        if not found.leaves:
            found.leaves, found.pieces = leaves, read
            return None
        for leaf, boxes, pieces, source in zip(leaves, wanted, found.pieces, read, strict=True):
            pieces |= {box: assemble(box, source, leaf.numbers) for box in boxes}
        return None

    def _read_plain(self, decision: Decision) -> Recovered | None:
        plain, found = decision.plain, Recovered(decision)
        assert plain is not None

        def work() -> None:
            arguments = self._layout.leaves, leaf_names(self._template), self._wanted
            found.leaves, found.pieces = read_plain(self._job.catalog.store, plain, *arguments)

        try:
            self._peers.together("read its shards", self._guarded(work))
        except (InputError, DamageError) as error:
            if not decision.has_fallback:
                raise
            if self._judge:  # Unless it is damaged, it is of something else: exported weights, say.
                self._judge.pass_over(plain, str(error) if isinstance(error, DamageError) else None)
            return None
        return found

    def _lead(self, purpose: str, decide: Callable[[], _T], kind: Any) -> _T:
        return self._peers.lead(purpose, self._guarded(decide), kind)

    def _guarded(self, call: Callable[..., _T]) -> Callable[..., _T]:
        return _reading(self._job.catalog.where())(call)


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    """Explains a failure of storage."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not read {where}: {error}. No older state is taken in its place: try again "
            "once the cause is gone."
        ) from error
