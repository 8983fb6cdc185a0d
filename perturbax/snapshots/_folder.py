"""A host's folder of snapshots: one file for each rank and generation."""

import contextlib
import dataclasses
import os
import re
import shutil
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np
import xxhash

from perturbax.cluster import Offer
from perturbax.errors import DamageError, StorageError
from perturbax.formats import EPOCH, Generation, SnapshotHeader, format1, header_size, unseal

_FILE = re.compile(rf"({EPOCH})\.(\d+)\.(\d+)-([0-9a-f]+)\.rank(\d+)(\.draft)?")
_BLOCK = 2**20


@dataclasses.dataclass(frozen=True)
class SnapshotFile:
    """An open file, which a writer cannot take away. Its body is not yet checked."""

    path: Path
    file: IO[bytes]
    header: SnapshotHeader
    body: Offer

    def is_intact(self) -> bool:
        state, block = xxhash.xxh3_64(), np.empty(_BLOCK, np.uint8)
        for start in range(0, self.body.size, _BLOCK):
            self.body.read(start, part := block[: self.body.size - start])
            state.update(part.data)
        return state.hexdigest() == self.header.digest


@dataclasses.dataclass(frozen=True)
class HostFolder:
    path: Path
    directory: bytes = b""  # That of the run.

    @classmethod
    def of(cls, local_dir: str, host: str, run: str, directory: bytes = b"") -> Self:
        name = urllib.parse.quote(host, safe="").replace(".", "%2E", host.startswith("."))
        return cls(Path(local_dir) / name / run, directory)

    def finished(self) -> list[tuple[Generation, int]]:
        """The generation and rank of each whole file."""
        return [(g, rank) for g, rank, path in self._entries() if path == self._file(g, rank)]

    def generations(self) -> set[Generation]:
        return {generation for generation, _, _ in self._entries()}

    def room(self) -> int:
        """The bytes that snapshots could take here, counting those that they would replace."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not os.access(existing, os.W_OK | os.X_OK):
            raise PermissionError(f"{existing} may not be written to")
        return shutil.disk_usage(existing).free + self.used()

    def used(self) -> int:
        used = 0
        for *_, path in self._entries():
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
        return used

    @contextlib.contextmanager
    def drafting(self, generation: Generation, rank: int) -> Iterator[IO[bytes]]:
        """A new file that only its owner can read. It is deleted unless `finish` is called."""
        draft = self._draft(generation, rank)
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        file = open(draft, "w+b", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):  # If it cannot be flushed, that has been reported.
                file.close()
            draft.unlink(missing_ok=True)

    def finish(self, generation: Generation, rank: int) -> None:
        self._draft(generation, rank).replace(self._file(generation, rank))

    def open(self, generation: Generation, rank: int) -> SnapshotFile:
        path = self._file(generation, rank)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            size = os.fstat(file.fileno()).st_size
            start = header_size(file.read(8), size, path)
            sealed = file.read(start - 8)
            if format1.is_format_1(sealed):
                header = format1.read_header(sealed, generation, path)
            else:
                header = unseal(sealed, SnapshotHeader, path)
            if (header.generation, header.rank) != (generation, rank):
                raise DamageError(f"{path} is another snapshot than its name says")
            stack.pop_all()
        return SnapshotFile(path, file, header, body_of(file, start, size - start))

    def remove(self, which: Callable[[Generation], bool]) -> None:
        for generation, _, path in self._entries():
            if which(generation):
                path.unlink(missing_ok=True)

    def _file(self, generation: Generation, rank: int) -> Path:
        return self.path / f"{generation}.rank{rank}"

    def _draft(self, generation: Generation, rank: int) -> Path:
        return self.path / f"{generation}.rank{rank}.draft"

    def _entries(self) -> list[tuple[Generation, int, Path]]:
        try:
            names = sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            names = []
        except OSError as error:
            raise StorageError(
                f"Cannot use {self.path}: {error}. Give each user a `local_dir` of their own."
            ) from error
        return [
            (Generation(m[1], int(m[2]), int(m[3]), m[4]), int(m[5]), self.path / m[0])
            for m in filter(None, map(_FILE.fullmatch, names))
        ]


def body_of(file: IO[bytes], start: int, size: int) -> Offer:
    """These bytes of a file, for any thread. They are read, not mapped, so they take no memory."""

    def read(offset: int, out: np.ndarray) -> None:
        while len(out):  # One call reads at most 2 GiB.
            if not (count := os.preadv(file.fileno(), [out.data], start + offset)):
                raise OSError(f"{file.name} is cut short")
            offset, out = offset + count, out[count:]

    return Offer(size, read)
