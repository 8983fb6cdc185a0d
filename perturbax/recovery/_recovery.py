"""Recovery: rank 0 chooses a source, all read it, and it chooses again if any finds damage."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from perturbax.catalog import Listing, Origin
from perturbax.cluster import Link, Peers, host_name
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Schema, Wanted, pair_paths, path_of
from perturbax.layout.boxes import Pieces, assemble
from perturbax.memory import Need, describe_lack, free_memory
from perturbax.recovery._decision import Decision, RestoreRequest
from perturbax.recovery._judge import Judge
from perturbax.saves import BadFileError, ChainReader, Fault, Node, Units, open_plain
from perturbax.snapshots import Placement, Salvage, Stocktaker
from perturbax.state import cast_values

_MOST_FRUITLESS = 20  # Attempts in a row that a live writer spoils by removing what they read.
_T = TypeVar("_T")


class Saved(NamedTuple):
    """A saved state from any source, as one rank can read it."""

    decision: Decision
    where: str
    schema: Schema
    # For each leaf, pieces that cover its wanted boxes. Snapshots can be read only once.
    read: Callable[[Wanted], list[Pieces]]
    nodes: Callable[[], list[Node]] = list  # Its tree as Orbax knows it, if Orbax does.
    tied: Sequence[Sequence[int]] = ()  # Leaves of which none can be read without the others.
    other_items: Sequence[str] = ()  # The paths of the arrays that were saved beside `schema`'s.
    units: Callable[[], Units] | None = None  # Of a source in storage.

    @property
    def strings(self) -> tuple[str, ...]:
        """The paths of the strings that another program saved as leaves. None is ever read."""
        nodes = self.nodes() if self.decision.plain else []
        return tuple(path_of(node.keys) for node in nodes if node.kind == "string")

    def warn_of_strings(self) -> None:
        if strings := self.strings:
            paths = ", ".join(f"state{path}" for path in strings[:8])
            self.decision.cautions.append(
                f"Only numbers are read, so {len(strings)} of the leaves of {self.where} were left "
                f"out: {paths}. Load those with the program that wrote them."
            )


class _SpoiltError(Exception):
    """All ranks have found that the chosen snapshots are of no use."""


class Consumer(Protocol):
    """What the values are read for."""

    @property
    def memory(self) -> int:
        """The bytes that it will hold on this host, as far as is known."""
        ...

    def pair(self, saved: Sequence[str]) -> Sequence[int | None]:
        """For each leaf of its template, if it has one, which of `saved` it would read."""
        ...

    def consume(self, saved: Saved) -> None:
        """Read what it needs. After damage it is called again, with another state."""
        ...

    def finish(self, peers: Peers) -> bool:
        """Once all `peers` have consumed a state. False if all must consume it again."""
        ...


class WithoutTemplate:
    """The base of a `Consumer` that takes a state as it was saved."""

    memory = 0

    def pair(self, saved: Sequence[str]) -> Sequence[int | None]:
        return ()

    def finish(self, peers: Peers) -> bool:
        return True


@dataclasses.dataclass
class Recovery:
    """One search for a state that is intact. All of `peers` make the same calls."""

    peers: Peers
    origin: Origin
    request: RestoreRequest
    consumer: Consumer
    _judge: Judge = dataclasses.field(default=None, init=False)  # type: ignore  # On rank 0.

    @property
    def seen(self) -> Listing | None:
        """On rank 0: the directory as it was last found."""
        return self._judge and self._judge.history.listing

    def look(self) -> list[str]:
        """Look at the directory, before `run`. Returns the epochs of the jobs that wrote to it."""

        def look() -> list[str]:
            self._judge = Judge(self.origin, self.request)
            return sorted(self._judge.history.listing.epochs)

        return self._lead("look for checkpoints", look, list[str])

    def run(self, snapshots: tuple[Stocktaker, Link] | None = None) -> Decision:
        """Give the best state to the consumer, unless there is none, and say which it was."""
        fruitless, num_damaged = 0, 0
        while fruitless < _MOST_FRUITLESS:
            stock = snapshots and snapshots[0].take_stock()
            decide = lambda stock=stock: self._judge.decide(stock)  # noqa: E731
            decision = self._lead("choose what to restore", decide, Decision)
            if decision.source == "fresh":
                return decision
            self._check_memory()
            if self._read(decision, snapshots) and self.consumer.finish(self.peers):
                return decision
            fruitless = 0 if len(decision.damage) > num_damaged else fruitless + 1
            num_damaged = len(decision.damage)
        raise StorageError(
            f"The job that writes to {self.origin.catalog.where()} removes its checkpoints faster "
            "than they can be read. Raise its `keep`, or try again."
        )

    def _check_memory(self) -> None:
        def judge(reports: list[Need]) -> None:
            if lack := describe_lack(reports):
                raise StorageError(
                    f"Reading {self.origin.catalog.where()} {lack}. Give the job more memory, or "
                    "pass a template of `ShapeDtypeStruct`s, which takes none."
                )

        own, types = (host_name(), free_memory(), self.consumer.memory), (Need, None)
        self.peers.agree("check its memory", lambda: own, judge, types)

    def _read(self, decision: Decision, snapshots: tuple[Stocktaker, Link] | None) -> bool:
        """False if any rank met damage."""
        if decision.plain:
            return self._read_plain(decision)
        if not (decision.ticket and snapshots):
            return self._read_chain(decision, self.consumer.consume)
        ticket, (stock, link) = decision.ticket, snapshots
        parts = ticket.generation, Placement(ticket.rule), ticket.servers, ticket.counters
        schema, where = ticket.rule.schema, f"the snapshot of step {decision.stamp.step}"

        def read(wanted: Wanted) -> list[Pieces]:
            salvaged = Salvage(self.peers, link, stock, *parts).read(wanted)
            if salvaged is None:
                raise _SpoiltError
            fill = lambda older: _fill(schema, *salvaged, older, self.request.allow_cast)  # noqa: E731
            if decision.route and not self._read_chain(decision, fill):
                raise _SpoiltError
            return salvaged[0]

        try:
            self.consumer.consume(Saved(decision, where, schema, read))
        except _SpoiltError:
            return False
        return True

    def _read_chain(self, decision: Decision, consume: Callable[[Saved], None]) -> bool:
        def work() -> Fault | None:
            assert decision.route is not None
            reader = ChainReader(self.origin.catalog.store, decision.route)
            try:
                schema = reader.index.schema
                if self.peers.rank == 0 and not self.request.is_load:
                    reader.check_common_files()
                blocks = reader.index.blocks if len(decision.route.entries) > 1 else None
                tied = [x.leaves for pool in blocks.pools for x in pool.groups] if blocks else ()
                saved = Saved(decision, reader.where, schema, reader.read, reader.read_nodes, tied)
                consume(saved._replace(units=reader.units))
            except BadFileError as error:
                return error.fault
            return None

        def judge(faults: list[Fault | None]) -> bool:
            if some := [(rank, fault) for rank, fault in enumerate(faults) if fault]:
                self._judge.hear(some)
            return not some

        calls = self._guarded(work), self._guarded(judge)
        return self.peers.agree("read its shards", *calls, (Fault | None, bool))

    def _read_plain(self, decision: Decision) -> bool:
        plain = decision.plain
        assert plain is not None

        def work() -> None:
            reader = open_plain(self.origin.catalog.store, plain, self.consumer.pair)
            saved = Saved(decision, reader.where, reader.schema, reader.read, reader.nodes.copy)
            self.consumer.consume(
                saved._replace(other_items=reader.other_items, units=reader.units)
            )

        try:
            self.peers.together("read its shards", self._guarded(work))
        except (InputError, DamageError) as error:
            judge = lambda error=error: self._judge.pass_over(decision, error)  # noqa: E731
            if not self._lead("pass over Orbax's checkpoint", judge, bool):
                raise
            return False
        return True

    def _lead(self, purpose: str, decide: Callable[[], _T], kind: Any) -> _T:
        return self.peers.lead(purpose, self._guarded(decide), kind)

    def _guarded(self, call: Callable[..., _T]) -> Callable[..., _T]:
        return reading(self.origin.catalog.where())(call)


def _fill(schema: Schema, pieces: list[Pieces], lost: Wanted, older: Saved, may_cast: bool) -> None:
    """Add the `lost` boxes of a snapshot to its `pieces`, from an older state."""
    olds = older.schema.leaves
    sources = pair_paths([leaf.path for leaf in schema.leaves], [old.path for old in olds])
    pairs, wanted = [], [[] for _ in olds]
    for i, j in enumerate(sources):
        if not lost[i]:
            continue
        leaf = schema.leaves[i]
        fits = j is not None and olds[j].data_shape == leaf.data_shape
        fits = fits and older.schema.hidden in (None, schema.hidden)
        if j is None or not fits or (olds[j].dtype != leaf.dtype and not may_cast):
            raise InputError(
                f"Shards of state{leaf.path} are lost from the snapshots, and {older.where} is "
                "from before the state changed. Pass exact=True to restore one whole step."
            )
        pairs.append((i, j))
        wanted[j] = list(lost[i])
    found = older.read(wanted)
    for i, j in pairs:
        leaf = schema.leaves[i]
        for box in lost[i]:
            values = assemble(box, found[j], olds[j].numbers, leaf.data_shape)
            pieces[i][box] = cast_values(values, leaf.numbers, leaf.path)


@contextlib.contextmanager
def reading(where: object) -> Iterator[None]:
    """Explains a failure of storage."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not read {where}: {error}. No older state is taken in its place: try again "
            "once the cause is gone."
        ) from error
