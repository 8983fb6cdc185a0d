"""The folder of claims and records: who may write, and what is committed. Rank 0's business.

A save exists once its sealed record does. Nothing here renames or locks, so a bucket serves.
"""

import contextlib
import dataclasses
import functools
import re
import secrets
from collections.abc import Sequence

from msgspec import Struct, structs

from perturbax.durable import _keys
from perturbax.errors import DamageError, SupersededError
from perturbax.formats import EPOCH, LARGEST_SEALED, Name, Record, Stamp, format1, seal, unseal
from perturbax.storage import Store, in_parallel

_LARGEST_INLINE = 2**18  # Bytes of extras in a record. More get a file of their own.
_OURS = re.compile(rf"{_keys.COMMITS}({EPOCH})\.(writer|[^/]*\.(commit|pending|extras|rank\d+))")
_parse = functools.lru_cache(maxsize=2**15)(Name.parse)  # A writer lists the same names each time.


class _Extras(Struct):
    name: Name
    extras: tuple[str, ...]


class _Metrics(Struct):
    name: Name
    stamp: Stamp


@dataclasses.dataclass(frozen=True)
class Listing:
    """The keys in the folder at one moment."""

    keys: frozenset[str]

    def names(self, suffix: str = "commit") -> list[Name]:
        """Oldest first."""
        return list(self._by_suffix.get(suffix, ()))

    @functools.cached_property
    def metrics(self) -> dict[Name, list[str]]:
        """The keys of the metrics that were added to each full checkpoint, newest first."""
        found: dict[Name, list[str]] = {}
        matches = filter(None, (re.fullmatch(r"metrics(\d+)", end) for end in self._by_suffix))
        for match in sorted(matches, key=lambda match: -int(match[1])):
            for name in self._by_suffix[match[0]]:
                found.setdefault(name, []).append(_keys.metrics(name, int(match[1])))
        return found

    def by_epoch(self) -> list[tuple[str, str]]:
        """Each key of ours, after the writer that it is of."""
        return [(match[1], key) for key in self.keys if (match := _OURS.fullmatch(key))]

    @property
    def epochs(self) -> set[str]:
        """The writers that have left a trace."""
        return {epoch for epoch, _ in self.by_epoch()}

    @property
    def last_claim(self) -> int:
        """The number of the newest writer, from 1."""
        return max(map(_number, self.epochs), default=0)

    def has_moved_on_from(self, earlier: "Listing") -> bool:
        return not (self.epochs <= earlier.epochs and {*self.names()} <= {*earlier.names()})

    @functools.cached_property
    def _by_suffix(self) -> dict[str, list[Name]]:
        found: dict[str, list[Name]] = {}
        for key in self.keys:
            stem, _, suffix = key.removeprefix(_keys.COMMITS).rpartition(".")
            if name := _parse(stem):
                found.setdefault(suffix, []).append(name)
        return {suffix: sorted(names) for suffix, names in found.items()}


@dataclasses.dataclass(frozen=True)
class Catalog:
    store: Store

    def where(self, key: str = "") -> str:
        """A key as the user would write it."""
        return f"{self.store.root}/{key}".removesuffix("/")

    def scan(self) -> Listing:
        return Listing(frozenset(self.store.files(_keys.COMMITS)))

    def claim(self, listing: Listing) -> str:
        """Become the writer, unless the run has moved on from `listing`; return the new epoch.

        Of two jobs that claim at once, at least one sees the other and gives up.
        """
        epoch = f"{listing.last_claim + 1:06d}-{secrets.token_hex(4)}"
        self._check_unchanged(self.scan(), listing)
        try:
            self.store.write(_keys.claim(epoch), b"")
            if _keys.BEACON not in listing.keys:
                self.store.write(_keys.BEACON, b"", replace=False)
            now = self.scan().keys - {_keys.claim(epoch)}
            self._check_unchanged(Listing(now), listing)
            # An earlier writer finds this in its own claim, even where listings are stale.
            earlier = [key for key in map(_keys.claim, listing.epochs) if key in now]
            in_parallel(lambda key: self.store.write(key, epoch.encode()), earlier)
        except (OSError, SupersededError):
            with contextlib.suppress(OSError):
                self.store.delete(_keys.claim(epoch))
            raise
        return epoch

    def check_writer(self, epoch: str) -> Listing:
        """Raise unless `epoch` is still in charge. Returns what it listed to find out."""
        listing = self.scan()
        if listing.last_claim > _number(epoch) or self.store.read(_keys.claim(epoch)) != b"":
            raise SupersededError(
                f"Another job has taken over or cleared {self.where()}, so this one may no longer "
                "save there. Stop it, or give each job its own directory."
            )
        return listing

    def mark_pending(self, name: Name, num_ranks: int) -> None:
        self.store.write(_keys.pending(name), str(num_ranks).encode())

    def num_ranks_pending(self, name: Name) -> int:
        """How many ranks may have left files of a save that was never committed."""
        text = self.store.read(_keys.pending(name), 0, 6) or b""
        return int(text) if text.isdigit() else 0

    def read(self, name: Name, names: Sequence[Name] = ()) -> Record | None:
        """The record of `name`, or None if it is gone. Format 1 finds its parent in `names`."""
        where = self.where(key := _keys.record(name))
        if (sealed := self.store.read(key, limit=LARGEST_SEALED)) is None:
            return None
        if format1.is_format_1(sealed):
            return format1.read_record(sealed, name, names, where)
        if (record := unseal(sealed, Record, where)).name != name:
            raise DamageError(f"{where} is the record of {record.name}")
        return record

    def put_metrics(self, name: Name, number: int, stamp: Stamp) -> None:
        """Give a committed checkpoint other metrics. Its record stays as it is."""
        self.check_writer(name.epoch)
        self.store.write(_keys.metrics(name, number), seal(_Metrics(name, stamp)))

    def add_metrics(self, record: Record, keys: Sequence[str]) -> Record:
        """`record`, with the metrics in the first of these files that its writer finished."""
        for key in keys:
            with contextlib.suppress(DamageError):
                found = unseal(self.store.read(key, limit=LARGEST_SEALED) or b"", _Metrics, key)
                if found.name == record.name:
                    stamp = record.stamp.with_metrics(None, found.stamp.metrics)
                    return structs.replace(record, stamp=stamp)
        return record

    def put_extras(self, name: Name, extras: list[str]) -> tuple[tuple[str, ...] | None, int]:
        """The `extras` field of a record, and the bytes written apart to keep it small."""
        kept = tuple(extras[:1] if len(set(extras)) == 1 else extras)
        if sum(map(len, kept)) <= _LARGEST_INLINE:
            return kept, 0
        self.store.write(_keys.extras(name), sealed := seal(_Extras(name, kept)))
        return None, len(sealed)

    def extras(self, record: Record) -> tuple[str, ...]:
        """Each rank's `extra`, or one if all are equal."""
        if record.extras is not None:
            return record.extras
        where = self.where(key := _keys.extras(record.name))
        if (sealed := self.store.read(key, limit=LARGEST_SEALED)) is None:
            raise DamageError(f"{where} is missing")
        found = unseal(sealed, _Extras, where)
        if found.name != record.name or len(found.extras) not in (1, record.num_ranks):
            raise DamageError(f"{where} is of another save")
        return found.extras

    def commit(self, record: Record) -> int:
        """Make a save exist, if its writer is still in charge. Returns the record's size."""
        sealed = seal(record)
        self.check_writer(record.name.epoch)
        self.store.write(_keys.record(record.name), sealed)
        self.store.delete(_keys.pending(record.name))
        return len(sealed)

    def _check_unchanged(self, listing: Listing, seen: Listing) -> None:
        if listing.has_moved_on_from(seen):
            raise SupersededError(
                f"Another job has written to {self.where()} since this one looked, so saving "
                "would abandon its work. Stop one of the two; `restore` goes on from the newest."
            )


def _number(epoch: str) -> int:
    return int(epoch.partition("-")[0])
