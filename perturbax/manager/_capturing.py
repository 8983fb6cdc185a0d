"""The worker that serves a call: it meets the other ranks, and then takes the one capture."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from perturbax.catalog import claim_directory
from perturbax.cluster import Members
from perturbax.errors import DivergedError, InputError, PeerError, StorageError
from perturbax.formats import Capture, Generation, Name, Stamp, digest
from perturbax.health import (
    Digests,
    FiniteCheck,
    NotFinite,
    Replicas,
    describe_nan,
    find_disputed,
    search_on_host,
)
from perturbax.layout.boxes import Pieces, box_shape
from perturbax.layout.leaves import PyTree, key_data
from perturbax.manager._budget import RESERVE, Demand, find_shortage
from perturbax.manager._healing import Sighting, suspect_since
from perturbax.manager._job import JobContext
from perturbax.memory import free_memory
from perturbax.saves import Items, Outline, Patcher, boxes_to_write, make_patcher
from perturbax.schedule import (
    Call,
    Captured,
    Decided,
    Meet,
    Plan,
    Position,
    Rules,
    Status,
    Take,
    decide,
)
from perturbax.snapshots import Placement
from perturbax.state import (
    Arrays,
    Capturer,
    Order,
    SaveArguments,
    StateLayout,
    Translator,
    check_alike,
    check_alive,
    check_not_empty,
    wait_for_values,
)
from perturbax.threads import Threads

# Until the devices' search for NaN is compiled, the host searches a capture of up to this size
# itself. A larger one would take it longer than the compiler needs.
_MOST_SEARCHED_ON_HOST = 2**31
PATIENCE = 15.0  # Seconds for which a job that has failed waits for ranks that may be gone.


@dataclasses.dataclass
class Request:
    """The payload of a call: what the script has passed, and what it is to hear."""

    arguments: SaveArguments | None = None
    state: PyTree = None
    items: Items | None = None
    position: Position = (0, 0)
    metrics: str | None = None
    has_x64: bool = dataclasses.field(default_factory=lambda: jax.config.jax_enable_x64)  # type: ignore
    is_abandoned: bool = False  # Whether the script has stopped waiting, and may change the state.
    arrays: Arrays | None = None
    layout: StateLayout | None = None
    strings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Taken:
    """The payload of a capture: all that the levels need in order to write it."""

    capture: Capture
    outline: Outline | None = None
    items: Items | None = None
    patcher: Patcher | None = None
    run_policy: Callable[[Capture], Any] | None = None  # The rest of its `start` or `update`.
    placement: Placement | None = None
    generation: Generation | None = None  # If it is not named after its save,
    durable: Name | None = None  # and the commit that it then knows of.


class _Readiness(Struct, array_like=True):
    """Of one rank, or of all. They must launch the same programs, so they switch together."""

    can_search: bool = False
    can_compare: bool = False
    shapes: str | None = None  # A digest of what must be alike on all ranks.


_Report = tuple[Status, _Readiness, Demand, Sighting]
_Answer = tuple[Decided, _Readiness, str]  # With what the script is to hear of a shortage.


class _Findings(Struct, array_like=True):
    digests: Digests
    not_finite: NotFinite
    lack_of_room: str | None


class _Outcome(Struct, array_like=True):
    disputed: list[int]
    not_finite: NotFinite
    lack_of_room: str | None
    epoch: str | None  # If the directory has just been claimed.


class _Prepared:
    """What is worked out once for each layout."""

    def __init__(
        self, job: JobContext, members: Members, arrays: Arrays, compiler: Executor, rules: Rules
    ) -> None:
        peers, settings = job.peers, job.settings
        policy = settings.policy if "patch" in rules.intervals else None
        treedef, leaves = jax.tree.structure(arrays.tree), check_not_empty(arrays.leaves)
        self.layout = layout = StateLayout.of(treedef, leaves, peers.rank, peers.size)
        self.outline, schema = Outline(treedef, leaves), layout.schema
        self.search = FiniteCheck(leaves, compiler)
        self.replicas = Replicas(members, layout, settings.on_replica_mismatch, compiler)
        self.patcher = policy and make_patcher(
            policy, arrays.tree, layout.held, layout.shares, peers.rank
        )
        self.is_large = schema.share > _MOST_SEARCHED_ON_HOST
        self.orders: dict[tuple[Any, ...], Order] = {}
        alike = [(x.path, x.shape, x.dtype) for x in schema.leaves], sorted(self.replicas.leaves)
        self.shapes = digest(repr(alike).encode()) if peers.size > 1 else ""

    @functools.cached_property
    def capture_size(self) -> int:
        """With every level due."""
        schema, rank = self.layout.schema, self.layout.rank
        boxes = [
            (i, x.box(n)) for i, x in enumerate(schema.leaves) for n in schema.held_by(i, rank)
        ]
        boxes += self.patcher.boxes(starting=True) if self.patcher else ()
        pairs = zip(schema.leaves, self.layout.order(boxes), strict=True)
        return sum(
            math.prod(box_shape(x.box)) * leaf.numbers.itemsize for leaf, xs in pairs for x in xs
        )

    def readiness(self) -> _Readiness:
        can_search = self.is_large or self.search.is_compiled
        return _Readiness(can_search, self.replicas.checksums.prefers_devices, self.shapes)


class Capturing:
    """All ranks make the same calls in the same order. What one raises, all do."""

    def __init__(self, job: JobContext, capturer: Capturer | None = None) -> None:
        self._job, self._capturer = job, capturer or Capturer()
        self._peers = job.peers.fork("meetings")
        self._members = dataclasses.replace(job.members, peers=self._peers)
        self._compiler = Threads(1, "perturbax-compiler")
        self._translator = Translator(job.peers.size)
        self._prepared: _Prepared | None = None
        self._of_chain: _Prepared | None = None  # That of the last durable save.
        self._ready = _Readiness()
        # The last difference between replicas that the script was warned of, and that was logged.
        self._told = self._noted = ""
        self._shortages: list[str] = []  # That it has yet to be warned of.
        self._seen: Sequence[Sighting] = ()  # On rank 0, at the last meeting; and the step that
        self._saved: int | None = None  # had been saved by then; and that of the call before.
        self._previous = -1
        self.bad_hosts: tuple[str, ...] = ()

    def meet(self, meeting: Meet) -> Decided:
        call, peers = meeting.call, self._peers
        if call.kind == "end" and not call.is_clean:
            peers = dataclasses.replace(peers, timeout=min(peers.timeout, PATIENCE))

        def report() -> _Report:
            status = meeting.status
            if not self._look_at(call, meeting.run.rules):
                return replace(status, has_state=False), _Readiness(), Demand(), Sighting()
            assert self._prepared is not None
            prepared, values = self._prepared, call.payload.arrays.values

            def search() -> str:
                found = {} if self._job.settings.allow_nan else prepared.search.search_alone(values)
                return describe_nan(prepared.layout.leaves, found)

            seen = self._job.healer.look(call.step, search, is_ending=call.kind == "end")
            status = replace(
                status, fits_chain=self._fits_chain(), is_suspect=seen.since is not None
            )
            return status, prepared.readiness(), self._demand(meeting, prepared), seen

        def judge(reports: list[_Report]) -> _Answer:
            statuses, ready, demands, self._seen = zip(*reports, strict=True)
            self._saved, self._previous = meeting.run.step, call.previous
            if all(x.has_state for x in statuses):
                self._job.healer.suspect_since = suspect_since(self._seen)
            if len({(x.kind, x.step) for x in statuses}) == 1:
                self._judge_health(call.step)
            without, message = astuple(find_shortage(demands, self._members))
            shapes = {each.shapes for each in ready} - {None}
            able = all(x.can_search for x in ready), all(x.can_compare for x in ready)
            verdict = decide(meeting.run, statuses, time.monotonic(), without)
            return verdict, _Readiness(*able, None if len(shapes) > 1 else ""), message

        with _as_caller(call.payload), self._noting_divergence():
            answer = peers.agree("reach the next save", report, judge, (_Report, _Answer))
        decided, self._ready, shortage = answer
        self._shortages += filter(None, [shortage])
        if self._prepared and "patch" in decided.without:
            self._prepared.patcher = self._job.resumed = None
        return decided

    def take(self, order: Take) -> Captured:
        """Return once the state may be donated."""
        plan, start = order.plan, time.perf_counter()
        if order.reused:
            old: Taken = order.reused
            stamp = replace(old.capture.stamp, tally=plan.tally)
            taken = dataclasses.replace(old, capture=dataclasses.replace(old.capture, stamp=stamp))
            is_whole = True
        else:
            with _as_caller(order.call.payload), self._noting_divergence():
                taken = self._take(order.call, plan)
            patcher = taken.patcher
            is_whole = bool(plan.reason or plan.snapshot or (patcher and patcher.reads_captures))
        assert self._job.writer is not None
        schema = taken.capture.schema
        return Captured(
            epoch=self._job.writer.epoch,
            payload=taken,
            is_whole=is_whole,
            # References on the devices have no room for a second chain's.
            overlaps=bool(taken.patcher and taken.patcher.reads_captures),
            lacks_room=self._job.lacks_room,
            seconds=time.perf_counter() - start,
            size=schema.share,
        )

    def release(self) -> None:
        """Free the capture's memory and the policy's references."""
        self._capturer.release()
        self._prepared = self._of_chain = None

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        self.release()

    @contextlib.contextmanager
    def _noting_divergence(self) -> Iterator[None]:
        try:
            yield
        except DivergedError as error:
            self._job.healer.hear(type(error)(str(error)))
            raise

    def _judge_health(self, step: int, nan: str = "") -> None:
        """On rank 0."""
        seen = [*self._seen, Sighting(nan=nan)]
        self._job.healer.judge(step, seen, self._saved, self._previous, self._job.newest_writer)

    def _look_at(self, call: Call, rules: Rules) -> bool:
        """Prepare for the call's state. False if it has none, or none that a job could end with."""
        if call.kind == "object" or not call.has_state:
            return False
        request: Request = call.payload
        try:
            request.arrays = arrays = self._translator.translate(request.state)
            check_alive(arrays.leaves, arrays.values)
            if call.kind == "end":
                _wait_until_ready(
                    arrays.values, self._peers.timeout if call.is_clean else PATIENCE / 2
                )
                with contextlib.suppress(Exception):  # The state matters more than its metrics.
                    request.metrics = call.payload.arguments.fetch_metrics(is_ending=True)
            if self._prepared is None or self._prepared.layout.leaves != arrays.leaves:
                self._prepared = _Prepared(self._job, self._members, arrays, self._compiler, rules)
        except Exception as error:
            if call.kind != "end":
                raise
            request.warnings.append(str(error))
            return False
        return True

    def _demand(self, meeting: Meet, prepared: _Prepared) -> Demand:
        """All that a layout needs, before its first capture; later, only a second capture."""
        rules, layout, snapshots = meeting.run.rules, prepared.layout, self._job.snapshots
        may_overlap = rules.may_overlap and len(rules.intervals) > 1
        has_room = self._capturer.unused >= prepared.capture_size
        if prepared.orders and (has_room or not (may_overlap and meeting.run.queue)):
            return Demand()
        # Patches that wait behind a full checkpoint take up to half as much again.
        second = may_overlap * prepared.capture_size * (3 if prepared.patcher else 2) // 2
        if prepared.orders:
            return Demand(free_memory(), 0, {"overlap": RESERVE + second})
        demand = Demand(free_memory(), RESERVE, {"overlap": second})
        demand.capture += max(prepared.capture_size - self._capturer.unused, 0)
        if prepared.patcher:
            demand.extras["patch"] = prepared.patcher.memory
        if snapshots and "snapshot" in rules.intervals:
            placement = snapshots.place(layout, meeting.call.payload.arrays.tree)
            demand.extras["snapshot"] = snapshots.taker.memory(placement)
        return demand

    def _fits_chain(self) -> bool:
        prepared, resumed = self._prepared, self._job.resumed
        if not (resumed and prepared and prepared.patcher):
            return prepared is self._of_chain
        patcher = prepared.patcher
        return patcher.reads_captures and resumed.tail.fits(prepared.layout.schema, patcher)

    def _take(self, call: Call, plan: Plan) -> Taken:
        job, prepared, request = self._job, self._prepared, call.payload
        assert prepared is not None
        arrays, layout, patcher = request.arrays, prepared.layout, prepared.patcher
        if self._ready.shapes is None:
            self._explain_shapes(layout)
        request.warnings += self._shortages
        self._shortages = []
        if plan.reason:
            job.resumed = self._of_chain = None  # Frees the old references first.
        pieces, sums, placements = [], [], []

        def copy() -> _Findings:
            request.arguments.extra()
            if job.snapshots and plan.snapshot:
                placements.append(job.snapshots.place(layout, arrays.tree))
            found = self._copy(prepared, plan, arrays.values, placements, pieces)
            sums.extend(self._checksums(plan.step, prepared, arrays.values))
            if request.is_abandoned:
                raise InputError(f"The call that was to save step {plan.step} was interrupted.")
            lack = job.snapshots.lack_of_room(*placements) if job.snapshots and placements else None
            return _Findings(prepared.replicas.digests(sums), found, lack)

        judge = functools.partial(self._judge, plan.step, layout)
        outcome = self._peers.agree("copy its shards", copy, judge, (_Findings, _Outcome))
        state, not_finite, epoch = arrays.tree, outcome.not_finite, outcome.epoch
        if outcome.disputed:
            state, not_finite, epoch = self._settle_dispute(
                request, plan.step, outcome, sums, pieces
            )
        else:
            self._told = self._noted = ""
        if epoch:
            job.start_writing(epoch)
        if placements:
            self._note_room(outcome.lack_of_room, request)

        paths = tuple(layout.leaves[i].path for i in sorted(not_finite))
        fields = job.ever_approximate, request.metrics or "null", plan.tally, paths
        fields += job.healer.watch and job.healer.watch.describe(), plan.is_suspect
        fields += (job.healer.verdict,)
        capture = Capture(
            layout.schema, pieces, Stamp(plan.step, time.time(), *fields), request.arguments.extra()
        )
        run_policy = None
        if plan.reason or plan.parent:
            self._of_chain = prepared
            if patcher and call.kind != "end":
                run_policy = _deferring_errors(
                    patcher.start if plan.reason else patcher.update, state
                )
        request.layout, request.strings = layout, arrays.strings
        return Taken(capture, prepared.outline, request.items, patcher, run_policy, *placements)

    def _copy(
        self,
        prepared: _Prepared,
        plan: Plan,
        values: list[Any],
        placements: list[Placement],
        pieces: list[Pieces],
    ) -> NotFinite:
        """Put the shards that the levels need in `pieces`, and search the state meanwhile."""
        layout, search, patcher = prepared.layout, prepared.search, prepared.patcher
        on_devices = self._ready.can_search
        on_host = search.on_host if on_devices else search.floats
        if (key := (on_devices, *plan.levels)) not in prepared.orders:
            # Between them, the ranks search all that a full checkpoint would hold.
            searched, own = set(on_host), list(boxes_to_write(layout.schema, layout.rank))
            boxes = [(i, box) for i, box in own if i in searched]
            if patcher and (plan.reason or plan.parent):
                boxes += patcher.boxes(starting=bool(plan.reason))
            # With these, any capture can become a full checkpoint when the job ends.
            if plan.reason or plan.snapshot or (patcher and patcher.reads_captures):
                boxes += own
            if self._job.snapshots and placements:
                boxes += self._job.snapshots.taker.boxes(*placements)
            prepared.orders[key] = layout.order(boxes)
        finish = search.start_on_devices(values) if on_devices else dict
        pieces += self._capturer.copy(layout, prepared.orders[key], values)
        return finish() | search_on_host({i: pieces[i].values() for i in on_host})

    def _checksums(self, step: int, prepared: _Prepared, values: list[Any]) -> list[np.ndarray]:
        if not prepared.replicas.leaves:
            return []
        start = time.perf_counter()
        sums = prepared.replicas.checksums.compute(values, on_devices=self._ready.can_compare)
        self._job.metrics.compared(step, time.perf_counter() - start)
        return sums

    def _judge(self, step: int, layout: StateLayout, findings: list[_Findings]) -> _Outcome:
        job, not_finite = self._job, _combine([x.not_finite for x in findings])
        lack = next(filter(None, (x.lack_of_room for x in findings)), None)
        if lack and job.writer is None and job.seen is None:  # Nothing is at stake yet.
            raise StorageError(lack)
        disputed = find_disputed([x.digests for x in findings])
        if disputed and self._prepared:  # In a replica, NaN may be one bad device's doing.
            copies = self._prepared.replicas.leaves
            self._refuse_nan(step, layout, {i: x for i, x in not_finite.items() if i not in copies})
        return _Outcome(
            disputed, not_finite, lack, None if disputed else self._accept(step, layout, not_finite)
        )

    def _accept(self, step: int, layout: StateLayout, not_finite: NotFinite) -> str | None:
        """On rank 0. The directory is claimed only once it is certain that something is saved."""
        job = self._job
        self._refuse_nan(step, layout, not_finite)
        return None if job.writer else claim_directory(job.catalog, job.seen, step)

    def _refuse_nan(self, step: int, layout: StateLayout, not_finite: NotFinite) -> None:
        if not self._job.settings.allow_nan:
            self._judge_health(step, describe_nan(layout.leaves, not_finite))

    def _settle_dispute(
        self,
        request: Request,
        step: int,
        outcome: _Outcome,
        sums: list[np.ndarray],
        pieces: list[Pieces],
    ) -> tuple[PyTree, NotFinite, str | None]:
        """Mend `pieces`. Returns the state for the policy, and the rest as in an `_Outcome`."""
        job, prepared, arrays = self._job, self._prepared, request.arrays
        assert prepared and arrays
        replicas, layout = prepared.replicas, prepared.layout
        vote = replicas.vote(sums, outcome.disputed)
        self._job.metrics.disagreed(step, vote.account)
        if self._peers.rank == 0 and vote.account != self._noted and (job.writer or job.seen):
            self._noted = vote.account
            job.chronicle.note("bad replica", step, vote.account, vote.bad_hosts, ends_job=False)
        self.bad_hosts = tuple(sorted({*self.bad_hosts, *vote.bad_hosts}))
        for_devices = bool(prepared.patcher and not prepared.patcher.reads_captures)
        mending, warning = replicas.mend(
            step, vote, arrays.values, sums, pieces, for_devices=for_devices
        )
        suspects = mending.leaves.intersection(prepared.search.floats)

        def search() -> NotFinite:
            return search_on_host({i: mending.good_copies(i) for i in suspects})

        def judge(found: list[NotFinite]) -> tuple[NotFinite, str | None]:
            others = {i: x for i, x in outcome.not_finite.items() if i not in suspects}
            return (not_finite := _combine([others, *found])), self._accept(
                step, layout, not_finite
            )

        types = NotFinite, tuple[NotFinite, str | None]
        not_finite, epoch = self._peers.agree("search its replicas for NaN", search, judge, types)
        if vote.account != self._told:
            self._told = vote.account
            request.warnings.append(warning)
        state = layout.treedef.unflatten(mending.on_devices()) if for_devices else arrays.tree
        return state, not_finite, epoch

    def _note_room(self, lack: str | None, request: Request) -> None:
        if lack and not self._job.lacks_room:
            request.warnings.append(f"{lack} Until then, no snapshots are taken.")
        self._job.lacks_room = bool(lack)

    def _explain_shapes(self, layout: StateLayout) -> None:
        check_alike(self._peers, layout.leaves)
        raise InputError(
            "The ranks' states differ in their leaves, shapes, dtypes or replicas. Pass the same "
            "state, with the same shardings, on every rank."
        )


@contextlib.contextmanager
def _as_caller(request: Request) -> Iterator[None]:
    """JAX's settings belong to a thread, and a state's 64-bit leaves need the script's."""
    with jax.enable_x64(request.has_x64), jax.transfer_guard("allow"):
        yield


def _wait_until_ready(values: list[Any], seconds: float) -> None:
    """A step that another rank has left may never finish."""
    deadline = time.monotonic() + seconds
    for x in values:
        while isinstance(x, jax.Array) and not key_data(x).is_ready():
            if time.monotonic() > deadline:
                raise PeerError(f"The devices did not finish that step in {seconds:g} s.")
            time.sleep(0.001)
    wait_for_values(values)


def _combine(found: Sequence[NotFinite]) -> NotFinite:
    combined: NotFinite = {}
    for i, has_nan in (pair for each in found for pair in each.items()):
        combined[i] = has_nan or combined.get(i, False)
    return combined


def _deferring_errors(
    begin: Callable[[PyTree], Callable[[Capture], Any]], state: PyTree
) -> Callable[[Capture], Any]:
    """A policy on the devices may fail on one rank alone. The next write tells all ranks of it."""
    try:
        return begin(state)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return lambda _: failed.result()
