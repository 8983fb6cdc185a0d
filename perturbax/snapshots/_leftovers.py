"""What runs have left in a `local_dir`, as seen from outside a job."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path

from perturbax.errors import DamageError, InputError
from perturbax.formats import Generation
from perturbax.snapshots._folder import HostFolder

_RUN = re.compile(r"[0-9a-f]{16}")


@dataclasses.dataclass(frozen=True)
class Leftover:
    """One host's snapshots of one run."""

    folder: HostFolder
    directory: str | None  # The run's. None if no snapshot says.
    generations: set[Generation]
    size: int

    def remove(self) -> None:
        """Delete the snapshots that were found, and no other file."""
        self.folder.remove(self.generations.__contains__)
        with contextlib.suppress(OSError):  # Unless it is empty.
            self.folder.path.rmdir()


def list_leftovers(local_dir: str | os.PathLike) -> list[Leftover]:
    """It follows no link inside `local_dir`, and passes over what is another user's."""
    root, found = Path(local_dir), []
    if not root.is_dir():
        raise InputError(f"{root} is not a directory. Pass the `local_dir` given to `Manager`.")
    for path in (run for host in _folders(root) for run in _folders(host)):
        folder = HostFolder(path)
        if _RUN.fullmatch(path.name) and (generations := folder.generations()):
            found.append(Leftover(folder, _find_directory(folder), generations, _size(path)))
    return found


def _folders(parent: Path) -> list[Path]:
    paths = (path for path in parent.iterdir() if path.is_dir() and not path.is_symlink())
    return sorted(path for path in paths if os.access(path, os.R_OK | os.X_OK))


def _find_directory(folder: HostFolder) -> str | None:
    for generation, rank in reversed(folder.finished()):
        with contextlib.suppress(OSError, DamageError):
            snapshot = folder.open(generation, rank)
            snapshot.file.close()
            if snapshot.header.directory:
                return os.fsdecode(snapshot.header.directory)
    return None


def _size(folder: Path) -> int:
    size = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # A live job has just removed it.
            size += path.lstat().st_size
    return size
