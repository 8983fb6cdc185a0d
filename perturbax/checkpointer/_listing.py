"""The steps that a `Checkpointer` lists, and how it finds them without a template."""

import contextlib
import dataclasses
import datetime
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from perturbax.catalog import Catalog, History, Listing, Origin, find_fault
from perturbax.checkpointer._items import Contents
from perturbax.checkpointer._options import Policies
from perturbax.errors import DamageError
from perturbax.formats import Record, Stamp
from perturbax.manager import JobContext
from perturbax.recovery import Decision, Judge, RestoreRequest
from perturbax.saves import Fault, Plain, filenames, read_notes
from perturbax.snapshots import Stocktaker
from perturbax.storage import Store

_MOST_LOOKS = 100  # Each but the last has found one more damaged save.


class Step(Struct, frozen=True):
    """One that can be loaded. Orbax's policies take it for a `PolicyCheckpointInfo`."""

    step: int
    time: datetime.datetime
    metrics_json: str = "null"  # Python's JSON, which holds any number.
    folder: str = ""  # Of a full checkpoint, within the directory.
    has_record: bool = True  # If not, Orbax wrote it or it was copied in.
    is_plain: bool = False  # Whether Orbax wrote it.

    @classmethod
    def now(cls, step: int, metrics: Any = None) -> Self:
        return cls(step, datetime.datetime.now(datetime.UTC), json.dumps(metrics))

    @property
    def metrics(self) -> Any:
        return json.loads(self.metrics_json)

    def in_full(self) -> Self:
        return replace(self, folder=f"{self.step}/")


class Steps(Struct, frozen=True):
    """As in Orbax, they change when a save begins, so no answer depends on storage's speed."""

    checkpoints: tuple[Step, ...] = ()  # Those that were asked for, in the order of saving.
    tip: Step | None = None  # A later step that the engine has saved. No policy hears of it.
    dropped: frozenset[int] = frozenset()  # What the preservation policy has let go.

    @property
    def by_number(self) -> dict[int, Step]:
        """In ascending order."""
        found = [*self.checkpoints, self.tip] if self.tip else self.checkpoints
        return {each.step: each for each in sorted(found, key=lambda each: each.step)}

    def has_checkpoint(self, step: int) -> bool:
        return any(each.step == step for each in self.checkpoints)

    def has_checkpoint_after(self, step: int) -> bool:
        return any(each.step > step for each in self.checkpoints)

    def without(self, step: int) -> Self:
        checkpoints = tuple(each for each in self.checkpoints if each.step != step)
        tip = None if self.tip and self.tip.step == step else self.tip
        return replace(self, checkpoints=checkpoints, tip=tip)

    def adding(self, new: Step, policies: Policies, *, keeps_newest: bool) -> Self:
        """With one more checkpoint, and without those that are not preserved."""
        others = self.without(new.step)
        found = [*others.checkpoints, new]
        newest = max(each.step for each in found)
        marks = zip(found, policies.preserves(found), strict=True)
        kept = tuple(x for x, stays in marks if stays or (keeps_newest and x.step == newest))
        dropped = self.dropped.union(x.step for x in found).difference(x.step for x in kept)
        replaces_tip = new.step == newest and new in kept
        return type(self)(kept, None if replaces_tip else others.tip, dropped)


class Survey(NamedTuple):
    newest: Decision
    steps: Steps
    has_unasked: bool  # Whether one of the checkpoints was neither due nor forced.
    epochs: list[str]  # Of the jobs that have written to the directory.
    seen: Listing | None  # On rank 0.


def request_for(job: JobContext, step: int | None) -> RestoreRequest:
    """Unlike `restore`, it does not prefer an exact step to a slightly newer one."""
    return RestoreRequest(step, job.settings.is_lossless, job.settings.policy is not None, 0)


def survey(job: JobContext, *, probe: bool, keeps_all: bool) -> Survey:
    """Look at the directory and the snapshots, on all ranks.

    Args:
        probe: Read the newest save's files, and pass over it if they are damaged.
        keeps_all: Whether to list those of a Manager's checkpoints that a `keep` would remove.
    """
    peers, judges = job.peers, []

    def look() -> list[str]:
        judges.append(Judge(_Directory(job.catalog), request_for(job, None)))
        return sorted(judges[0].history.listing.epochs)

    epochs = peers.lead("look for checkpoints", look, list[str])
    with open_snapshots(job, epochs) as stock:

        def choose() -> Decision:
            found = stock and stock.take_stock()
            return peers.lead("find the latest step", lambda: judges[0].decide(found), Decision)

        newest = choose()
        for _ in range(_MOST_LOOKS if probe else 0):
            if _is_sound(job, judges, stock, newest):
                break
            newest = choose()

    def describe() -> tuple[Steps, bool]:
        history = judges[0].history
        fulls = [x for x in history.fulls if x.reason != "other"]
        others = (x for x in history.fulls if x.reason == "other")
        unasked = [x for x in others if keeps_all and _is_of_manager(job.catalog, x)]
        return _list(job.catalog.store, history, fulls + unasked, newest), bool(unasked)

    steps, has_unasked = peers.lead("list the checkpoints", describe, tuple[Steps, bool])
    return Survey(newest, steps, has_unasked, epochs, judges[0].history.listing if judges else None)


@contextlib.contextmanager
def open_snapshots(job: JobContext, epochs: Sequence[str]) -> Iterator[Stocktaker | None]:
    if job.snapshots is None:
        yield None
        return
    with contextlib.closing(Stocktaker(job.snapshots.taker.folder, job.members, epochs)) as stock:
        yield stock


class _Directory(Origin):
    """A run, with those steps of plain Orbax's that its own `Checkpointer` would list."""

    def history(self) -> History:
        history, store = super().history(), self.catalog.store
        numbered = [each for each in history.plain if each.is_numbered]
        # A Manager has no use for a step without a pytree, such as that of an iterator alone.
        known = {*history.folders.values(), *(each.folder for each in numbered)}
        for name in store.folders("", filenames.PARTS):
            if name.isascii() and name.isdigit() and (folder := f"{name}/") not in known:
                is_ours = store.read(folder + filenames.LABEL, 0, 1) is not None
                if not is_ours and read_notes(store, step := Plain(int(name), folder))[0]:
                    numbered.append(step)
        # Beside numbered steps, a folder such as "best_100" is the user's own.
        plain = sorted(numbered) if numbered or history.records else history.plain
        return dataclasses.replace(history, plain=plain)


def _is_sound(
    job: JobContext, judges: list[Judge], stock: Stocktaker | None, found: Decision
) -> bool:
    peers = job.peers

    def check() -> tuple[Fault | None, bool]:
        if found.ticket and stock:
            generation = found.ticket.generation
            damaged = [rank for rank, x in stock.files[generation].items() if not x.is_intact()]
            for rank in damaged:
                stock.reject(generation, rank, "does not match its digest")
            return None, not damaged
        writers = range(peers.rank, found.num_ranks, peers.size)
        fault = found.route and find_fault(job.catalog.store, found.route, writers)
        return fault or None, not fault

    def judge(reports: list[tuple[Fault | None, bool]]) -> bool:
        if faults := [(rank, fault) for rank, (fault, _) in enumerate(reports) if fault]:
            judges[0].hear(faults)
        return all(is_sound for _, is_sound in reports)

    return peers.agree("check the latest step", check, judge, (tuple[Fault | None, bool], bool))


def _list(store: Store, history: History, fulls: Sequence[Record], newest: Decision) -> Steps:
    if newest.source == "fresh":
        return Steps()

    def unrecorded(plain: Plain) -> Step:
        if record := history.copies.get(plain):
            return replace(_of_stamp(record.stamp, plain.folder), has_record=False)
        seconds, metrics = read_notes(store, plain)
        when, text = _at(seconds or 0), json.dumps(metrics)
        return Step(plain.step, when, text, plain.folder, has_record=False, is_plain=True)

    last = newest.stamp.step  # What lies beyond it is damaged, or was abandoned.
    found = {x.step: unrecorded(x) for x in history.plain if x.is_numbered}
    for record in sorted(fulls, key=lambda record: record.name):
        found[record.name.step] = _of_stamp(record.stamp, history.folders[record.name])
    checkpoints = tuple(found[step] for step in sorted(found) if step <= last)
    if last in found:
        return Steps(checkpoints)
    if prefixed := [x for x in history.plain if x.step == last]:  # No policy may remove it.
        return Steps(checkpoints, unrecorded(newest.plain or prefixed[-1]))
    folders = (history.folders[x.name] for x in history.fulls if x.name.step == last)
    return Steps(checkpoints, _of_stamp(newest.stamp, next(folders, "")))


def _is_of_manager(catalog: Catalog, record: Record) -> bool:
    try:
        return Contents.of(catalog.extras(record)[:1]) is None
    except DamageError:
        return True


def _of_stamp(stamp: Stamp, folder: str) -> Step:
    return Step(stamp.step, _at(stamp.time), json.dumps(stamp.metrics), folder)


def _at(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
