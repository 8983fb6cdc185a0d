"""What the durable directory holds, as rank 0 finds it. Looking changes nothing."""

import dataclasses
import functools
import re
import time
from typing import NamedTuple

from perturbax.durable import _keys, _places
from perturbax.durable._catalog import Catalog, Listing
from perturbax.durable._plain import Plain, list_plain
from perturbax.errors import DamageError, StorageError
from perturbax.formats import Name, Record
from perturbax.storage import in_parallel

_MOST_LOOKS, _PAUSE = 12, 0.01  # The pause doubles, so a stale listing gets 20 s to catch up.


@dataclasses.dataclass(frozen=True)
class History:
    listing: Listing
    records: dict[Name, Record]  # Those that could be read, oldest first.
    strays: list[Name]  # Saves that have files, but neither a record nor a marker.
    plain: list[Plain]  # What plain Orbax wrote before the run adopted perturbax, or after it left.
    damage: list[str]
    orphans: frozenset[Name] = frozenset()  # The `strays` that plain Orbax sees, and may load.

    @functools.cached_property
    def aside(self) -> dict[Name, int]:
        """What rollbacks have abandoned, each with how many checkpoints had fallen due by then."""
        listed = (pair for record in self.records.values() for pair in record.aside)
        aside = {name: count for name, count in listed if name in self.records}
        limit = float("inf")
        for name, record in reversed(self.records.items()):
            if name not in aside and name.step > limit:  # Its writer woke up too late.
                aside[name] = self.num_counted
            elif name not in aside:
                limit = record.follows
        for name, record in self.records.items():
            if record.parent and record.parent in aside:
                aside.setdefault(name, aside[record.parent])
        return aside

    @functools.cached_property
    def num_counted(self) -> int:
        return max((record.num_counted for record in self.records.values()), default=0)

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

    @property
    def fulls(self) -> list[Record]:
        """The full checkpoints that are not set aside, newest first."""
        records = reversed(self.records.values())
        return [r for r in records if not r.name.is_patch and r.name not in self.aside]


class _Unlisted(NamedTuple):
    strays: list[Name]
    orphans: list[Name]
    plain: list[Plain]
    partial: list[str]  # Folders that are neither ours nor finished steps of Orbax's.


def read_history(catalog: Catalog) -> History:
    """Look until what is found holds together: a live writer may be changing it."""
    last = None
    for attempt in range(_MOST_LOOKS):
        history, is_whole = look(catalog, catalog.scan())
        if not history.records and _keys.BEACON not in history.listing.keys:
            is_whole &= catalog.store.read(_keys.BEACON) is None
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
) -> tuple[History, bool]:
    """The history by `listing`, and whether the newest full checkpoint in it was still there.

    Args:
        thorough: Also search the directory for what has no record, which lists all of it on S3.
        known: Records that need not be read again, since none ever changes. New ones are added.
    """
    known = {} if known is None else known
    names, pending = listing.names(), set(listing.names("pending"))

    def read(name: Name) -> Record | DamageError | None:
        try:
            record = catalog.read(name, names)
            return record and catalog.add_metrics(record, listing.metrics.get(name, ()))
        except DamageError as error:
            return error

    unknown = [name for name in names if name not in known]
    new = dict(zip(unknown, in_parallel(read, unknown), strict=True))
    found = {name: known.get(name) or new[name] for name in names}
    records = {name: x for name, x in found.items() if isinstance(x, Record)}
    known |= records
    damage = [str(x) for n, x in found.items() if isinstance(x, DamageError) and n not in pending]
    unlisted = _find_unlisted(catalog, {*names, *pending}) if thorough else ([], [], [], [])
    strays, orphans, plain, partial = unlisted
    # What is missing from before the newest full checkpoint loses no work.
    newest = max((name for name in records if not name.is_patch), default=Name("", 0, "full", 0))
    missing = {name for name in strays if name > newest}
    for name, record in records.items():
        if name.is_patch and name > newest and name not in pending and record.parent not in found:
            if record.parent:
                missing.add(record.parent)
            else:
                damage.append(f"the record before {catalog.where(_keys.record(name))} is missing")
    damage += [f"{catalog.where(_keys.record(name))} is missing" for name in sorted(missing)]
    damage += [f"{catalog.where(x)} holds part of a checkpoint that has no record" for x in partial]
    is_whole = all(x is not None for name, x in found.items() if name > newest)
    return History(listing, records, strays, plain, damage, frozenset(orphans)), is_whole


def _find_unlisted(catalog: Catalog, known: set[Name]) -> _Unlisted:
    """What has files, and is not `known`."""
    store, fulls = catalog.store, [name for name in known if not name.is_patch]
    texts = [key.rpartition("/")[2] for key in store.files(f"{_keys.PATCHES}rank0/")]
    texts += store.folders(_keys.PATCHES, ["rank"])
    spare = set(filter(None, map(Name.parse, store.folders(_keys.SPARE))))
    strays = spare | set(filter(None, map(Name.parse, texts)))

    # In a file system, the folder of a step that we know may hold another checkpoint than ours.
    moved = (name for name in fulls if name in spare or not store.can_move)
    ours = {name.step for name in {*fulls} - {n for n in moved if _places.is_spare(store, n)}}
    plain, partial, shown = list_plain(store, "", _keys.PARTS), [], set()
    among = {each.folder: each for each in list_plain(store, _keys.FULL, [f"{n}/" for n in ours])}
    for text in store.folders(_keys.FULL, [f"{step}/" for step in ours]):
        if not re.fullmatch(r"0|[1-9][0-9]{0,17}", text):
            continue
        label, folder = _places.read_label(store, int(text)), _keys.step_folder(int(text))
        if isinstance(label, Name):
            shown.add(label._replace(kind="full"))
        elif folder in among:
            plain.append(among[folder])
        elif label is None:
            owners = {_keys.owner(key) for key in _places.own_files(store, folder)}
            strays.update(filter(None, owners))
            partial += [folder] * (owners == {None})
    return _Unlisted(sorted((strays | shown) - known), [*shown - known], sorted(plain), partial)
