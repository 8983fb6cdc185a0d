"""A host's folder of snapshots: one file for each rank and generation.

A file is the length of its header in 8 bytes, the sealed header, then the body: the rank's shards
and its checksums.
"""

import dataclasses
import mmap
import os
import re
import shutil
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from perturbax.errors import DamageError
from perturbax.storage._catalog import EPOCH
from perturbax.storage._seal import digest, seal, unseal
from perturbax.storage._validate import check_header

_FILE = re.compile(rf"({EPOCH})\.(\d+)\.(\d+)-([0-9a-f]+)\.rank(\d+)(\.draft)?")


@dataclasses.dataclass(frozen=True, order=True)
class Generation:
    """The snapshots that all ranks took in one call. Later ones sort later."""

    epoch: str
    serial: int
    retake: int = 0  # How often this step's state was snapshotted again by a recovery.
    tag: str = "0"  # Tells apart the retakes of recoveries that never saw each other's files.

    def __str__(self) -> str:
        return f"{self.epoch}.{self.serial}.{self.retake}-{self.tag}"


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A verified file, mapped into memory."""

    header: dict[str, Any]
    body: np.ndarray


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def of(cls, local_dir: str, host: str, run: str) -> "Folder":
        name = urllib.parse.quote(host, safe="").replace(".", "%2E", host.startswith("."))
        return cls(Path(local_dir) / name / run)

    def file(self, generation: Generation, rank: int) -> Path:
        return self.path / f"{generation}.rank{rank}"

    def _entries(self) -> list[tuple[Generation, int, Path]]:
        names = sorted(os.listdir(self.path)) if self.path.is_dir() else []
        matches = (match for name in names if (match := _FILE.fullmatch(name)))
        return [
            (Generation(m[1], int(m[2]), int(m[3]), m[4]), int(m[5]), self.path / m[0])
            for m in matches
        ]

    def finished(self) -> list[tuple[Generation, int]]:
        return [(g, rank) for g, rank, path in self._entries() if path == self.file(g, rank)]

    def create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)

    def room(self) -> int:
        """The bytes that snapshots could take here, counting those that they would replace."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        return shutil.disk_usage(existing).free + sum(p.stat().st_size for *_, p in self._entries())

    def write(
        self, generation: Generation, rank: int, header: dict[str, Any], body: Sequence[np.ndarray]
    ) -> int:
        """Write a rank's file, and return its size."""
        state = xxhash.xxh3_64()
        for part in body:
            state.update(part.data)
        name = [str(generation), rank]
        sealed = seal(header | {"name": name, "digest": state.hexdigest()})
        path = self.file(generation, rank)
        draft = path.with_name(f"{path.name}.draft")
        self.create()
        try:
            with open(draft, "wb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.writelines(
                    [len(sealed).to_bytes(8, "little"), sealed, *(x.data for x in body)]
                )
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return 8 + len(sealed) + sum(x.nbytes for x in body)

    def read(self, generation: Generation, rank: int) -> Snapshot:
        path = self.file(generation, rank)
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise DamageError(f"{path} is empty")
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        end = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if end > len(data):
            raise DamageError(f"{path} is shorter than its header")
        header = unseal(data[8:end], path)
        check_header(header, rank, len(data) - end, path)
        if header["name"] != [str(generation), rank] or header["digest"] != digest(data[end:]):
            raise DamageError(f"{path} does not match its digest")
        return Snapshot(header, data[end:])

    def remove(self, which: Callable[[Generation], bool]) -> None:
        for generation, _, path in self._entries():
            if which(generation):
                path.unlink(missing_ok=True)

    def generations(self) -> set[Generation]:
        return {generation for generation, _, _ in self._entries()}
