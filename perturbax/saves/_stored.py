"""One committed save's files: finding them, checking them, and saying which is at fault."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from perturbax.errors import DamageError
from perturbax.formats import (
    LARGEST_SEALED,
    Coding,
    File,
    FullIndex,
    Name,
    PatchHeader,
    RankIndex,
    StoredChunk,
    digest,
    header_size,
    unseal,
)
from perturbax.saves import filenames
from perturbax.storage import Store, in_parallel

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
    folders: tuple[str, ...]  # Where its files may be, the likeliest first: a writer may move it.
    item: str  # Of a full checkpoint: the one that has its indices.
    size: int = 0  # Of a patch, with all ranks' parts.


class Units(NamedTuple):
    """The least that a source can read at a time."""

    shapes: Sequence[tuple[int, ...]]  # For each leaf: of the cells of a regular grid.
    patch_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Stored:
    """Paths are relative to the save's folder. Damage raises `BadFileError`."""

    store: Store
    entry: Entry

    @property
    def folders(self) -> tuple[str, ...]:
        return self.entry.folders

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
        if quick and file.size > _SMALL_FILE:
            self._check_size(file)
        elif digest(self.read(file.path, limit=file.size)) != file.digest:
            raise self.fault(file.path, "does not match its digest")

    def full_index(self) -> FullIndex:
        return self._index(filenames.full_index(self.entry.name, self.entry.item), FullIndex)

    def rank_index_path(self, rank: int) -> str:
        return filenames.rank_index(self.entry.name, self.entry.item, rank)

    def packs(self, index: RankIndex) -> list[File]:
        """Those of a rank, by their paths in the save's folder."""
        items = index.items or [self.entry.item] * len(index.packs)
        return [
            pack._replace(path=filenames.rank_part(index.name, item, index.rank) + pack.path)
            for pack, item in zip(index.packs, items, strict=True)
        ]

    def common_files(self) -> Sequence[File]:
        """Those that are no rank's own."""
        return () if self.entry.name.is_patch else self.full_index().files

    def check_part(self, rank: int, *, quick: bool) -> None:
        """Check what `rank` wrote; if `quick`, large files by their size only."""
        if self.entry.name.is_patch:
            self._check_patch(rank, quick=quick)
        else:
            index, chunks = self.rank_index(rank), collections.defaultdict(list)
            for chunk in (chunk for _, _, some in index.shards for chunk in some):
                chunks[chunk.pack].append(chunk)
            check = lambda x: self._check_pack(x[1], chunks[x[0]], quick=quick)  # noqa: E731
            in_parallel(check, enumerate(self.packs(index)), width=4)

    def rank_index(self, rank: int) -> RankIndex:
        index = self._index(path := self.rank_index_path(rank), RankIndex)
        if index.rank != rank:
            raise self.fault(path, f"is of rank {index.rank}")
        return index

    def patch_path(self, rank: int) -> str:
        return filenames.patch(self.entry.name, rank)

    def read_patch(self, rank: int, most: int | None = None) -> np.ndarray:
        """A rank's part of a patch, of at most `most` bytes, checked against its digest."""
        path = self.patch_path(rank)
        data = self.read(path, limit=None if most is None else most + _LARGEST_HEADER)
        expected, start = self._find_body(rank, data)
        body = np.frombuffer(data, np.uint8)[start:]
        if digest(body) != expected:
            raise self.fault(path, "does not match its digest")
        return body

    def _check_pack(self, pack: File, chunks: list[StoredChunk], *, quick: bool) -> None:
        """It holds nothing but its `chunks`."""
        self._check_size(pack)
        if quick and pack.size > _SMALL_FILE:
            return
        starts = sorted((chunk.offset, chunk.digest) for chunk in chunks)
        for (start, expected), (stop, _) in itertools.pairwise([*starts, (pack.size, "")]):
            if digest(self.read(pack.path, start, stop)) != expected:
                raise self.fault(pack.path, "does not match its digest")

    def _check_size(self, file: File) -> None:
        if len(self.read(file.path, max(file.size - 1, 0), file.size + 1)) != 1:
            raise self.fault(file.path, f"does not have {file.size:,} bytes")

    def _find_body(self, rank: int, data: bytes) -> tuple[str | None, int]:
        """The digest of the body of a rank's part of a patch, and where that starts."""
        header, start = self._patch_header(rank, data)
        return header.digest, start

    def _check_patch(self, rank: int, *, quick: bool) -> None:
        path = self.patch_path(rank)
        header, start = self._patch_header(rank, self.read(path, 0, _LARGEST_HEADER))
        if not (quick and header.size > _SMALL_FILE):
            self.read_patch(rank, header.size)
        elif len(self.read(path, start + header.size - 1, start + header.size + 1)) != 1:
            raise self.fault(path, f"does not have {start + header.size:,} bytes")

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Any damage that is found is this save's."""
        try:
            yield
        except BadFileError:
            raise
        except DamageError as error:
            raise BadFileError(Fault(self.entry.name, str(error))) from None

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
