"""The folder of claims and records: who may write, and what is committed. Rank 0's business.

A save exists once its sealed record does. Nothing here renames or locks, so a bucket serves.
"""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import re
import secrets
from typing import NamedTuple, Self

from msgspec import Struct

from perturbax.errors import DamageError, SupersededError
from perturbax.formats import (
    DEFAULT_ITEM,
    EPOCH,
    FORMAT,
    LARGEST_SEALED,
    Name,
    Record,
    digest,
    format1,
    format2,
    is_item_name,
    seal,
    unseal,
    version_of,
)
from perturbax.saves import filenames
from perturbax.storage import Store, in_parallel

_LARGEST_INLINE = 2**18  # Bytes of extras in a record. More get a file of their own.
_OURS = re.compile(
    rf"{filenames.COMMITS}({EPOCH})\.(writer|[^/]*\.(commit|pending|extras|rank\d+))"
)
_parse = functools.lru_cache(maxsize=2**15)(Name.parse)  # A writer lists the same names each time.
_MOST_RUNS = 1024  # Of one job. Further ones are not remembered.


class _Extras(Struct):
    name: Name
    extras: tuple[str, ...]


class Traces(NamedTuple):
    """What is needed to find all files of a save."""

    name: Name
    num_ranks: int
    items: tuple[str, ...] = (DEFAULT_ITEM,)
    may_have_more: bool = True  # A file of extras, or files where an older format kept them.

    @classmethod
    def of(cls, record: Record) -> Self:
        has_more = record.extras is None or record.version < FORMAT
        return cls(record.name, record.num_ranks, record.items, has_more)


@dataclasses.dataclass(frozen=True)
class Listing:
    """The keys in the folder at one moment."""

    keys: frozenset[str]

    def names(self, suffix: str = "commit") -> list[Name]:
        """Oldest first."""
        return list(self._by_suffix.get(suffix, ()))

    @functools.cached_property
    def metrics(self) -> dict[Name, list[str]]:
        """The keys of the metrics that format 2 added to each full checkpoint, newest first."""
        found: dict[Name, list[str]] = {}
        matches = filter(None, map(format2.METRICS_SUFFIX.fullmatch, self._by_suffix))
        for match in sorted(matches, key=lambda match: -int(match[1])):
            for name in self._by_suffix[match[0]]:
                found.setdefault(name, []).append(f"{filenames.COMMITS}{name}.{match[0]}")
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
            stem, _, suffix = key.removeprefix(filenames.COMMITS).rpartition(".")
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
        return Listing(frozenset(self.store.files(filenames.COMMITS)))

    def claim(self, listing: Listing) -> str:
        """Become the writer, unless the run has moved on from `listing`; return the new epoch.

        Of two jobs that claim at once, at least one sees the other and gives up.
        """
        epoch = f"{listing.last_claim + 1:06d}-{secrets.token_hex(4)}"
        self.check_unchanged(self.scan(), listing)
        try:
            self.store.write(filenames.claim(epoch), b"")
            if filenames.BEACON not in listing.keys:
                self.store.write(filenames.BEACON, b"", replace=False)
            now = self.scan().keys - {filenames.claim(epoch)}
            self.check_unchanged(Listing(now), listing)
            # An earlier writer finds this in its own claim, even where listings are stale.
            earlier = [key for key in map(filenames.claim, listing.epochs) if key in now]
            in_parallel(lambda key: self.store.write(key, epoch.encode()), earlier)
        except (OSError, SupersededError):
            with contextlib.suppress(OSError):
                self.store.delete(filenames.claim(epoch))
            raise
        return epoch

    def check_writer(self, epoch: str) -> Listing:
        """Raise unless `epoch` is still in charge. Returns what it listed to find out."""
        listing = self.scan()
        if listing.last_claim > _number(epoch) or self.store.read(filenames.claim(epoch)) != b"":
            raise SupersededError(
                f"Another job has taken over or cleared {self.where()}, so this one may no longer "
                "save there. Stop it, or give each job its own directory."
            )
        return listing

    def mark_pending(self, traces: Traces) -> None:
        text = "\n".join([str(traces.num_ranks), *traces.items])
        self.store.write(filenames.pending(traces.name), text.encode())

    def read_pending(self, name: Name) -> Traces:
        """Where a save that has no record may have left files."""
        data = self.store.read(filenames.pending(name), 0, 2**16) or b""
        count, *items = data.decode(errors="replace").split("\n")
        num_ranks = int(count) if re.fullmatch("[0-9]{1,6}", count) else 0
        return Traces(name, num_ranks, tuple(filter(is_item_name, items)) or (DEFAULT_ITEM,))

    def read(self, name: Name, listing: Listing | None = None) -> Record | None:
        """The record of `name`, or None if it is gone. Older formats have more in `listing`."""
        where, listing = self.where(key := filenames.record(name)), listing or Listing(frozenset())
        if (sealed := self.store.read(key, limit=LARGEST_SEALED)) is None:
            return None
        if format1.is_format_1(sealed):
            record = format1.read_record(sealed, name, listing.names(), where)
        elif version_of(sealed, where) == 2:
            record = self._add_metrics(format2.read_record(sealed, where), listing)
        else:
            record = unseal(sealed, Record, where)
        if record.name != name:
            raise DamageError(f"{where} is the record of {record.name}")
        return record

    def _add_metrics(self, record: Record, listing: Listing) -> Record:
        for key in listing.metrics.get(record.name, ()):
            with contextlib.suppress(DamageError):  # Its writer did not finish it.
                version_of(sealed := self.store.read(key, limit=LARGEST_SEALED) or b"", key)
                return format2.add_metrics(record, sealed, key)
        return record

    def put_extras(self, name: Name, extras: list[str]) -> tuple[tuple[str, ...] | None, int]:
        """The `extras` field of a record, and the bytes written apart to keep it small."""
        kept = tuple(extras[:1] if len(set(extras)) == 1 else extras)
        if sum(map(len, kept)) <= _LARGEST_INLINE:
            return kept, 0
        self.store.write(filenames.extras(name), sealed := seal(_Extras(name, kept)))
        return None, len(sealed)

    def extras(self, record: Record) -> tuple[str, ...]:
        """Each rank's `extra`, or one if all are equal."""
        if record.extras is not None:
            return record.extras
        where = self.where(key := filenames.extras(record.name))
        if (sealed := self.store.read(key, limit=LARGEST_SEALED)) is None:
            raise DamageError(f"{where} is missing")
        found = unseal(sealed, _Extras, where)
        if found.name != record.name or len(found.extras) not in (1, record.num_ranks):
            raise DamageError(f"{where} is of another save")
        return found.extras

    def commit(self, record: Record) -> int:
        """Write or replace a record, if its writer is still in charge. Returns its size."""
        sealed = seal(record)
        self.check_writer(record.name.epoch)
        self.store.write(filenames.record(record.name), sealed)
        self.store.delete(filenames.pending(record.name))
        return len(sealed)

    def check_unchanged(self, listing: Listing, seen: Listing) -> None:
        if listing.has_moved_on_from(seen):
            raise SupersededError(
                f"Another job has written to {self.where()} since this one looked, so saving "
                "would abandon its work. Stop one of the two; `restore` goes on from the newest."
            )


def _number(epoch: str) -> int:
    return int(epoch.partition("-")[0])


class _Claim(ctypes.Structure):
    _fields_ = (("run", ctypes.c_char * 32), ("number", ctypes.c_int64))


_claims: "ctypes.Array[_Claim] | tuple[()]" = ()
_checked: set[bytes] = set()  # The runs that this very process has claimed.


def remember_claims() -> None:
    """From now on, each forked child knows the claims of the children before it.

    A job that restores and then claims its directory is the newest writer. That is right if the
    scheduler started it. But a superseded job can fail of something else before it finds out, and
    would then restart in place and oust its successor.
    """
    global _claims
    table = _Claim * _MOST_RUNS
    _claims = table.from_buffer(mmap.mmap(-1, ctypes.sizeof(table)))


def note_claim(catalog: Catalog, listing: Listing) -> None:
    """Call it before claiming, so that no death can leave a claim of this job's unknown to it.

    Raises:
        SupersededError: Another job has claimed the directory since an earlier child did.
    """
    run = _name(catalog)
    if (claim := next((x for x in _claims if x.run in (run, b"")), None)) is None:
        return
    if run not in _checked and 0 < claim.number < listing.last_claim:
        raise SupersededError(
            f"Another job has taken over {catalog.where()} since this one last started, so this "
            "one may no longer save there. Stop it, or give each job its own directory."
        )
    claim.run, claim.number = run, listing.last_claim + 1
    _checked.add(run)


def forget_claim(catalog: Catalog) -> None:
    """For a process that is not rank 0, as it may have been before."""
    run = _name(catalog)
    for claim in _claims:
        if claim.run == run:
            claim.number = 0


def _name(catalog: Catalog) -> bytes:
    return digest(catalog.where().encode(errors="replace")).encode()
