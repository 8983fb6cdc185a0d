"""What a directory holds and what is wrong with it, without a template or a device."""

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from perturbax.catalog import _places
from perturbax.catalog._catalog import Catalog
from perturbax.catalog._history import History
from perturbax.catalog._origin import Origin, check_not_misplaced, find_origin, route_to
from perturbax.catalog._retention import judge_saves
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Name, Record
from perturbax.saves import (
    BadFileError,
    Fault,
    Plain,
    Route,
    Stored,
    filenames,
    open_plain,
    open_save,
    read_notes,
)
from perturbax.storage import Store, in_parallel

_MOST_READ = 2**30  # Of a larger part of a full checkpoint, only the sizes of files are checked.


@dataclasses.dataclass(frozen=True)
class Save:
    """A full checkpoint or a patch, whose step `load` and `restore` can be asked for.

    Attributes:
        step: The step that was passed to `save`.
        kind: "full" or "patch".
        exact: Whether it restores the very bits that were saved.
        time: When it was saved, in seconds since 1970; None if that was not recorded.
        metrics: Those that were passed to `save` with it.
        bytes: The size of its own files. For plain Orbax in a bucket, that of its arrays.
        ever_approximate: Whether the run had been through an approximate recovery by then.
        aside: Whether a rollback has set it aside.
        plain: Whether another program wrote it.
        reason: Why it is still there, or is about to go.
    """

    step: int
    kind: Literal["full", "patch"]
    exact: bool
    time: float | None
    metrics: Any
    bytes: int
    ever_approximate: bool = False
    aside: bool = False
    plain: bool = False
    reason: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class ChainInfo:
    step: int
    intact: bool
    num_leaves: int
    state_bytes: int
    full_bytes: int
    num_patches: int
    patch_bytes: int
    reaches: int | None  # The last step that the chain restores, up to its first damage.
    ever_approximate: bool
    reaches_exactly: int | None  # As `reaches`, with patches that keep every bit and no others.


@dataclasses.dataclass(frozen=True)
class DirectoryInfo:
    chains: list[ChainInfo]  # Newest first.
    exact_step: int | None
    approximate_step: int | None  # If patches reach further than that.
    damage: list[str]
    plain_steps: list[int]  # Checkpoints that plain Orbax wrote. They have no digests to check.
    aside_steps: list[int]  # What rollbacks have set aside. These are not checked either.
    runs_below: list[str]  # If it holds nothing itself: its folders that hold a run.
    saves: list[Save]  # As `history` gives them, with those that are set aside.
    damaged_steps: list[int]  # Those that damage puts out of reach.


def inspect_directory(directory: str | os.PathLike, *, quick: bool = False) -> DirectoryInfo:
    """Check every byte; or, if `quick`, the metadata and the sizes of the rest."""
    try:
        origin = find_origin(directory)
        store = origin.catalog.store
        if store.can_move and not os.path.isdir(store.root):
            raise InputError(f"{store.root} is not a directory. Pass the one given to `Manager`.")
        history = origin.history()
        damage = list(history.damage)
        longest = {c[0].name: c for name, c in history.chains.items() if name not in history.aside}
        routes = [longest[x.name] for x in history.fulls] + [(x,) for x in history.copies.values()]
        pairs = [(route, _inspect(origin, history, route, quick, damage)) for route in routes]
        below = [] if history.fulls or damage or history.plain else check_not_misplaced(store)
        saves = list_saves(origin, history)
    except OSError as error:
        raise StorageError(f"Could not read {directory}: {error}.") from error
    # A chain goes on while the next one's full checkpoint is written, so it may reach further.
    chains = [chain for _, chain in pairs]
    if history.copies:
        chains.sort(key=lambda chain: -chain.step)
    exact = _choose_step(history, [(route, x.reaches_exactly) for route, x in pairs])
    further = _choose_step(history, [(route, x.reaches) for route, x in pairs])
    is_replay = (trouble := history.open_trouble) and trouble.tries  # That needs the very bits.
    further = None if further == exact or is_replay else further
    plain = [each.step for each in history.plain if each not in history.copies]
    aside = sorted({name.step for name in history.aside})
    lost = [
        record.name.step
        for route, chain in pairs
        for record in route
        if chain.reaches is None or record.name.step > chain.reaches
    ]
    return DirectoryInfo(chains, exact, further, damage, plain, aside, below, saves, sorted(lost))


def _choose_step(
    history: History, reaches: Iterable[tuple[Sequence[Record], int | None]]
) -> int | None:
    """The step that `restore` would take, of chains that are each intact up to some step."""
    intact = (
        x for chain, last in reaches for x in chain if last is not None and x.name.step <= last
    )
    steps = sorted(record.name.step for record in intact if not record.stamp.is_suspect)
    if trouble := history.open_trouble:
        steps = [step for step in steps if step <= trouble.back_to] or steps[:1]
    return max(steps, default=None)


def _inspect(
    origin: Origin, history: History, chain: Sequence[Record], quick: bool, damage: list[str]
) -> ChainInfo:
    catalog = origin.catalog
    saves = [open_save(catalog.store, entry) for entry in route_to(history, chain).entries]
    found = [_find_damage(catalog, *pair, quick) for pair in zip(chain, saves, strict=True)]
    for record, lines in zip(chain, found, strict=True):
        is_copy = record.name not in history.records
        if lines and (is_copy or catalog.store.read(filenames.record(record.name), 0, 1)):
            damage += lines  # Or else a writer has just removed it.
    try:  # Only a copy of the step needs its label, so this puts nothing out of reach.
        _places.read_copy(catalog.store, saves[0].folders[0])
    except DamageError as error:
        damage.append(str(error))
    num_sound = next((n for n, lines in enumerate(found) if lines), len(chain))
    exact = list(itertools.takewhile(lambda record: record.exact, chain[:num_sound]))
    try:
        leaves = saves[0].full_index().schema.leaves
    except DamageError:
        leaves = ()
    return ChainInfo(
        step=chain[0].name.step,
        intact=num_sound > 0,
        num_leaves=len(leaves),
        state_bytes=sum(leaf.nbytes for leaf in leaves),
        full_bytes=chain[0].size,
        num_patches=len(chain) - 1,
        patch_bytes=sum(record.size for record in chain[1:]),
        reaches=chain[num_sound - 1].name.step if num_sound else None,
        ever_approximate=chain[0].stamp.ever_approximate,
        reaches_exactly=exact[-1].name.step if exact else None,
    )


def _find_damage(catalog: Catalog, record: Record, stored: Stored, quick: bool) -> list[str]:
    lines: list[str] = []

    def attempt(call: Callable[..., Any], items: Iterable[Any]) -> list[Any]:
        """The results of the calls that meet no damage."""

        def run(item: Any) -> Any:
            try:
                return call(item)
            except DamageError as error:
                lines.append(str(error))

        return [x for x in in_parallel(run, items, width=8) if x is not None]

    attempt(catalog.extras, [record])
    files = [file for some in attempt(lambda x: x.common_files(), [stored]) for file in some]
    attempt(functools.partial(stored.check, quick=quick), files)
    attempt(functools.partial(stored.check_part, quick=quick), range(record.num_ranks))
    return sorted(lines)


def list_saves(origin: Origin, history: History) -> list[Save]:
    """In the order of their steps, which is that of time for those that are not set aside."""
    store, reasons, fulls = origin.catalog.store, _explain(history), history.fulls
    ours = [
        Save(
            name.step,
            "patch" if name.is_patch else "full",
            all(record.exact for record in chain),
            chain[-1].stamp.time or None,
            {} if (metrics := chain[-1].stamp.metrics) is None else metrics,
            chain[-1].size,
            chain[-1].stamp.ever_approximate,
            name in history.aside,
            reason=reasons[name],
        )
        for name, chain in history.chains.items()
    ]

    def describe(plain: Plain) -> Save:
        is_aside = any(x.follows < plain.step and plain.step in x.plain_steps for x in fulls)
        (saved_at, metrics), size = read_notes(store, plain), _folder_size(store, plain)
        if record := history.copies.get(plain):
            saved_at, metrics = record.stamp.time or None, record.stamp.metrics
        fields = {"aside": is_aside, "plain": not record, "reason": "was not written by this run"}
        fields["ever_approximate"] = bool(record and record.stamp.ever_approximate)
        return Save(
            plain.step, "full", True, saved_at, {} if metrics is None else metrics, size, **fields
        )

    saves = in_parallel(describe, history.plain, width=16) + ours
    return sorted(saves, key=lambda save: (save.step, not save.aside))


def _explain(history: History) -> dict[Name, str]:
    """A job's `keep` is not stored, so what it has left is taken to be its choice."""
    verdicts = judge_saves(history, "auto", time.time())
    reasons = {n: x.reason if x.stays else f"{x.reason}, and is to go" for n, x in verdicts.items()}
    if any(record.has_keep for record in history.fulls[:1]):
        for name in history.chains:
            if name.is_patch and name not in history.aside and not verdicts[name].stays:
                reasons[name] = "was left by a job's `keep`"
    return reasons


def _folder_size(store: Store, plain: Plain) -> int:
    try:
        if plain.is_file or not store.can_move:  # A store's listing has no sizes.
            return open_plain(store, plain).schema.nbytes
        return sum(os.path.getsize(f"{store.root}/{key}") for key in store.files(plain.folder))
    except (DamageError, FileNotFoundError):  # Its writer is removing it.
        return 0


def find_fault(store: Store, route: Route, writers: range) -> Fault | None:
    """The first damage on `route`, in the files that these ranks wrote."""

    def check(stored: Stored) -> Fault | None:
        try:
            schema = None if stored.entry.name.is_patch else stored.full_index().schema
            quick = schema is not None and schema.nbytes > _MOST_READ * schema.num_ranks
            for file in stored.common_files() if 0 in writers else ():
                stored.check(file, quick=quick)
            for rank in writers:
                stored.check_part(rank, quick=quick)
        except BadFileError as error:
            return error.fault
        return None

    saves = [open_save(store, entry) for entry in route.entries]
    return next(filter(None, in_parallel(check, saves, width=4)), None)
