"""What a run's directory holds, as rank 0 finds it. Looking changes nothing."""

import dataclasses
import functools
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from perturbax.catalog import _places
from perturbax.catalog._catalog import Catalog, Listing
from perturbax.catalog._journal import Journal
from perturbax.errors import DamageError, StorageError
from perturbax.formats import Healing, Name, Record, Trouble
from perturbax.saves import Plain, filenames, list_plain
from perturbax.storage import Store, in_parallel, is_link

_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_MOST_LOOKS, _PAUSE = 12, 0.01  # The pause doubles, so a stale listing gets 20 s to catch up.


@dataclasses.dataclass(frozen=True)
class History:
    listing: Listing
    records: dict[Name, Record]  # Those that could be read, and were not removed by hand.
    _: dataclasses.KW_ONLY
    folders: dict[Name, str] = dataclasses.field(default_factory=dict)  # Of the full checkpoints.
    links: frozenset[Name] = frozenset()  # Those that lie behind one.
    removed: Sequence[Record] = ()  # Those whose folders are gone. What they set aside stays so.
    strays: Sequence[Name] = ()  # Saves that have files, but neither a record nor a marker.
    plain: Sequence[Plain] = ()  # The steps that another program wrote, or that were copied in.
    copies: dict[Plain, Record] = dataclasses.field(default_factory=dict)  # Those of the latter.
    damage: Sequence[str] = ()
    healing: Healing = dataclasses.field(default_factory=Healing)

    @functools.cached_property
    def aside(self) -> dict[Name, float]:
        """What rollbacks have abandoned, each with the time at which they did."""
        records = sorted([*self.records.values(), *self.removed], key=lambda record: record.name)
        aside = dict(pair for record in records for pair in record.aside)
        limit, since = float("inf"), 0.0
        for record in reversed(records):
            if record.name in aside:
                continue
            if record.name.step > limit:  # A patch abandoned it, or its writer woke up too late.
                aside[record.name] = since
            else:
                limit, since = record.follows, record.stamp.time
        for record in records:
            if record.parent and record.parent in aside:
                aside.setdefault(record.name, aside[record.parent])
        return {name: since for name, since in aside.items() if name in self.records}

    @functools.cached_property
    def chains(self) -> dict[Name, tuple[Record, ...]]:
        """For each save that can be reached: a full checkpoint, and the patches that lead to it."""
        chains: dict[Name, tuple[Record, ...]] = {}
        for name, record in self.records.items():
            if not name.is_patch:
                chains[name] = (record,)
            elif record.parent and record.parent in chains:
                chains[name] = (*chains[record.parent], record)
        return chains

    @functools.cached_property
    def open_trouble(self) -> Trouble | None:
        """The run's verdict, if no save shows that a job has gone on from it."""
        trouble, records = self.healing.trouble, (self.records[name] for name in self.chains)
        is_over = trouble and any(trouble.is_over_with(x.name.epoch, x.stamp) for x in records)
        return None if is_over else trouble

    @property
    def fulls(self) -> list[Record]:
        """The full checkpoints that are not set aside, newest first."""
        records = reversed(self.records.values())
        return [r for r in records if not r.name.is_patch and r.name not in self.aside]

    @property
    def has_ended(self) -> bool:
        """Whether the last job to write here is known to have ended cleanly, or there was none."""
        if not self.records:
            return not self.listing.epochs
        last = self.records[max(self.records)]
        is_end = last.is_final and (last.stamp.tally is None or last.stamp.tally.cause == "forced")
        # A job that begins by saving the last step again takes over its `is_final`.
        if last.name.serial == 1 and self.listing.last_claim > 1:
            is_end = False
        is_last = all(name <= last.name for name in self.listing.names("pending"))
        return is_end and is_last and last.name.epoch == max(self.listing.epochs)


class _Unlisted(NamedTuple):
    strays: list[Name]
    plain: list[Plain]
    copies: dict[Plain, Record]
    damage: list[str]


def read_history(catalog: Catalog) -> History:
    """Look until what is found holds together: a live writer may be changing it."""
    last = None
    for attempt in range(_MOST_LOOKS):
        history, is_whole = look(catalog, catalog.scan())
        if not history.records and filenames.BEACON not in history.listing.keys:
            is_whole &= catalog.store.read(filenames.BEACON) is None
        # A writer at work can look like damage, or like nothing at all, but not twice alike.
        settled = bool(history.records and not history.damage) or history.damage == last
        if is_whole and settled:
            return history
        last = history.damage
        time.sleep(_PAUSE * (2**attempt - 1) * (not is_whole))
    raise StorageError(
        f"What is listed in {catalog.where()} is not what is there. Either its listings are stale: "
        "mount it without that cache. Or its writer removes records at once: raise its `keep`."
    )


def look(
    catalog: Catalog,
    listing: Listing,
    *,
    thorough: bool = True,
    known: dict[Name, Record] | None = None,
    settled: Mapping[Name, str] | None = None,
) -> tuple[History, bool]:
    """The history by `listing`, and whether the newest full checkpoint in it was still there.

    Args:
        thorough: Also search the directory for what has no record.
        known: Records that need not be read again. New ones are added.
        settled: The folders of checkpoints that need not be looked for again.
    """
    known, settled, store = {} if known is None else known, settled or {}, catalog.store
    names, pending = listing.names(), set(listing.names("pending"))

    def read(name: Name) -> Record | DamageError | None:
        try:
            return catalog.read(name, listing)
        except DamageError as error:
            return error

    unknown = [name for name in names if name not in known]
    new = dict(zip(unknown, in_parallel(read, unknown), strict=True))
    found = {name: known.get(name) or new[name] for name in names}
    records = {name: x for name, x in found.items() if isinstance(x, Record)}
    known |= records
    damage = [str(x) for n, x in found.items() if isinstance(x, DamageError) and n not in pending]

    sought = [x for name, x in records.items() if not name.is_patch and name not in settled]
    folders = {name: folder for name, folder in settled.items() if name in records}
    places = in_parallel(
        functools.partial(_places.locate, store), sought, 1 if store.can_move else 64
    )
    removed = []
    for record, folder in zip(sought, places, strict=True):
        if folder is not None:
            folders[record.name] = folder
            continue
        del records[record.name]
        if store.read(filenames.record(record.name), 0, 1) is None:
            found[record.name] = None  # By a writer, and not by hand.
        else:
            removed.append(record)

    unlisted = _Unlisted([], [], {}, [])
    if thorough:
        unread = {name for name, x in found.items() if isinstance(x, DamageError)} - pending
        unlisted = _find_unlisted(catalog, {*names, *pending}, unread, set(folders.values()))
        if records and removed and not (folders or unlisted.plain):
            where = catalog.where(removed[-1].folder)
            damage.append(f"{where} is missing, and only patches are left")
    # What is missing from before the newest full checkpoint loses no work.
    newest = max(folders, default=Name("", 0, "full", 0))
    # Nor does what a writer left that woke after its successor had committed.
    last_epoch = max((name.epoch for name in records), default="")
    missing = {name for name in unlisted.strays if name > newest and name.epoch >= last_epoch}
    for name, record in records.items():
        if name.is_patch and name > newest and name not in pending and record.parent not in found:
            if record.parent:
                missing.add(record.parent)
            else:
                damage.append(
                    f"the record before {catalog.where(filenames.record(name))} is missing"
                )
    damage += [f"{catalog.where(filenames.record(name))} is missing" for name in sorted(missing)]
    healing = Healing()
    if filenames.HEALING in listing.keys:
        try:
            healing = Journal(store).healing()
        except DamageError as error:
            damage.append(f"{error}, so no batches are skipped")
    history = History(
        listing,
        records,
        folders=folders,
        links=frozenset(
            name
            for name, folder in folders.items()
            if _places.is_behind_link(store, folder, records[name].items)
        ),
        removed=removed,
        strays=unlisted.strays,
        plain=unlisted.plain,
        copies=unlisted.copies,
        damage=damage + unlisted.damage,
        healing=healing,
    )
    return history, all(x is not None for name, x in found.items() if name > newest)


def _find_unlisted(
    catalog: Catalog, known: set[Name], unread: set[Name], ours: set[str]
) -> _Unlisted:
    """What has files, and is neither `known` nor in one of the folders that are `ours`.

    A step whose record is `unread` stands alone, as a copy does.
    """
    store, copies, damage = catalog.store, {}, []
    texts = [key.rpartition("/")[2] for key in store.files(f"{filenames.PATCHES}rank0/")]
    texts += store.folders(filenames.PATCHES, ["rank"]) + store.folders(filenames.SPARE)
    strays = set(filter(None, map(Name.parse, texts)))
    plain = list_plain(store, "", [*filenames.PARTS, *ours])
    taken = ours | {each.folder for each in plain}
    for step, folder in _numbered_folders(store, "", taken):
        label = _places.read_label(store, folder)
        if label is None and not store.can_move:
            strays.update(filter(None, map(filenames.owner, store.files(folder))))
        if label is not None and label.step == step and label in known - unread:
            continue
        try:
            record = _places.read_copy(store, folder)
        except DamageError as error:
            damage.append(str(error))
            continue
        if record and record.name.step == step:
            plain.append(Plain(step, folder))
            copies[plain[-1]] = record
        elif record:
            damage.append(
                f"{catalog.where(folder[:-1])} holds step {record.name.step}, and is left out "
                "(rename it, or read it with `px.load`)"
            )

    old = filenames.OLD_STEPS
    among = {
        x.folder: x
        for x in list_plain(store, old, [x[len(old) :] for x in ours if x.startswith(old)])
    }
    newest = max(known, default=Name("", 0, "full", 0))
    for key in store.files("", deep=False) if store.can_move else ():
        is_newer = _NUMBER.fullmatch(key) and (not known or int(key) > newest.step)
        if is_newer and f"{key}/" not in taken and is_link(store, key) and not store.folders(key):
            damage.append(f"{catalog.where(key)} is a link to no checkpoint")
    for _, folder in _numbered_folders(store, old, ours):
        if (label := _places.read_old_label(store, folder)) is None:
            plain += [among[folder]] if folder in among else []
        elif label[:2] > newest[:2]:
            damage.append(f"{catalog.where(filenames.record(label))} is missing")
    return _Unlisted(sorted(strays - known), sorted(plain), copies, damage)


def _numbered_folders(store: Store, parent: str, skip: set[str]) -> list[tuple[int, str]]:
    names = (x for x in store.folders(parent) if _NUMBER.fullmatch(x))
    return [(int(x), f"{parent}{x}/") for x in names if f"{parent}{x}/" not in skip]
