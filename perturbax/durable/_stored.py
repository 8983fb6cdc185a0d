"""One committed save's files: finding them, checking them, and saying which is at fault."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from perturbax.durable import _keys
from perturbax.errors import DamageError
from perturbax.formats import (
    LARGEST_SEALED,
    Coding,
    File,
    FullIndex,
    Name,
    PatchHeader,
    RankIndex,
    digest,
    format1,
    header_size,
    unseal,
)
from perturbax.storage import Store

_SMALL_FILE = 2**16  # A quick check reads a file of up to this size, and of others just the end.
_LARGEST_HEADER = 2**10  # Of a patch.
_T = TypeVar("_T", FullIndex, RankIndex)


class Fault(NamedTuple):
    """What a rank found wrong with a save."""

    name: Name
    message: str
    missing: str | None = None  # The key of a file that it does not see.


class BadFileError(DamageError):
    """Damage in one save, which a recovery can pass over."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class Entry(NamedTuple):
    """What a rank needs of a record in order to read the save."""

    name: Name
    version: int
    coding: Coding | None
    is_spare: bool  # Where a full checkpoint was last seen.
    folder: str | None = None  # Where it is, if that is not in a run.


@dataclasses.dataclass(frozen=True)
class Stored:
    """Paths are relative to the save's folder. Damage raises `BadFileError`."""

    store: Store
    entry: Entry

    @functools.cached_property
    def folders(self) -> list[str]:
        """Where its files may be, the likeliest first: a writer may move it while it is read."""
        name = self.entry.name
        if self.entry.folder is not None:
            return [self.entry.folder]
        if name.is_patch:
            return [_keys.patch_folder(name) if self.entry.version == 1 else ""]
        both = [_keys.step_folder(name.step), _keys.spare_folder(name)]
        return (both[::-1] if self.entry.is_spare else both)[: 1 + self.store.can_move]

    def where(self, path: str = "") -> str:
        return f"{self.store.root}/{self.folders[0]}{path}".removesuffix("/")

    def fault(self, path: str, problem: str) -> BadFileError:
        return BadFileError(Fault(self.entry.name, f"{self.where(path)} {problem}"))

    def absent(self, path: str) -> BadFileError:
        message = f"{self.where(path)} is missing"
        return BadFileError(Fault(self.entry.name, message, self.folders[0] + path))

    def read(
        self, path: str, start: int = 0, stop: int | None = None, limit: int | None = None
    ) -> bytes:
        with self.blaming():
            for folder in self.folders:
                if (data := self.store.read(folder + path, start, stop, limit=limit)) is not None:
                    return data
        raise self.absent(path)

    def read_into(self, path: str, start: int, buffers: list[np.ndarray]) -> None:
        for folder in self.folders:
            if (size := self.store.read_into(folder + path, start, buffers)) is not None:
                if size < sum(map(len, buffers)):
                    raise self.fault(path, "is cut short")
                return
        raise self.absent(path)

    def check(self, file: File, *, quick: bool) -> None:
        if self.entry.version == 1 and file.path == _keys.MARKER and not self.store.can_move:
            return  # Taking it away is how a checkpoint in a bucket is hidden from Orbax.
        if quick and file.size > _SMALL_FILE:
            if len(self.read(file.path, file.size - 1, file.size + 1)) != 1:
                raise self.fault(file.path, f"does not have {file.size:,} bytes")
        elif digest(self.read(file.path, limit=file.size)) != file.digest:
            raise self.fault(file.path, "does not match its digest")

    def full_index(self) -> FullIndex:
        if self.entry.version == 1:
            return self.format1_full.index
        return self._index(_keys.full_index(self.entry.name), FullIndex)

    def rank_index(self, rank: int) -> RankIndex:
        index = self._index(path := _keys.rank_index(self.entry.name, rank), RankIndex)
        if index.rank != rank:
            raise self.fault(path, f"is of rank {index.rank}")
        return index

    def patch_path(self, rank: int) -> str:
        is_old = self.entry.version == 1
        return format1.PATCH_FILE.format(rank) if is_old else _keys.patch(self.entry.name, rank)

    def read_patch(self, rank: int, most: int | None = None) -> np.ndarray:
        """A rank's part of a patch, of at most `most` bytes, checked against its digest."""
        path = self.patch_path(rank)
        data = self.read(path, limit=None if most is None else most + _LARGEST_HEADER)
        if self.entry.version == 1:
            expected = next((x.digest for x in self.format1_files if x.path == path), None)
            body = np.frombuffer(data, np.uint8)
        else:
            header, start = self._patch_header(rank, data)
            expected, body = header.digest, np.frombuffer(data, np.uint8)[start:]
        if digest(body) != expected:
            raise self.fault(path, "does not match its digest")
        return body

    def check_patch(self, rank: int, *, quick: bool) -> None:
        path = self.patch_path(rank)
        header, start = self._patch_header(rank, self.read(path, 0, _LARGEST_HEADER))
        if not (quick and header.size > _SMALL_FILE):
            self.read_patch(rank, header.size)
        elif len(self.read(path, start + header.size - 1, start + header.size + 1)) != 1:
            raise self.fault(path, f"does not have {start + header.size:,} bytes")

    @functools.cached_property
    def format1_full(self) -> format1.Full:
        with self.blaming():
            return format1.read_full(self._record, self.entry.name, self._record_path)

    @functools.cached_property
    def format1_files(self) -> tuple[File, ...]:
        with self.blaming():
            return format1.read_files(self._record, self._record_path)

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Any damage that is found is this save's."""
        try:
            yield
        except BadFileError:
            raise
        except DamageError as error:
            raise BadFileError(Fault(self.entry.name, str(error))) from None

    @property
    def _record(self) -> bytes:
        return self.store.read(_keys.record(self.entry.name), limit=LARGEST_SEALED) or b""

    @property
    def _record_path(self) -> str:
        return f"{self.store.root}/{_keys.record(self.entry.name)}"

    def _index(self, path: str, kind: type[_T]) -> _T:
        with self.blaming():
            index = unseal(self.read(path, limit=LARGEST_SEALED), kind, self.where(path))
        if index.name != self.entry.name:
            raise self.fault(path, f"is of {index.name}")
        return index

    def _patch_header(self, rank: int, data: bytes) -> tuple[PatchHeader, int]:
        where = self.where(path := self.patch_path(rank))
        with self.blaming():
            start = header_size(data[:8], len(data), where)
            header = unseal(data[8:start], PatchHeader, where)
        if (header.name, header.rank) != (self.entry.name, rank):
            raise self.fault(path, "is of another patch or rank")
        return header, start
