"""A store in a file system.

It calls the operating system itself. TensorStore's file driver would copy every buffer, lock and
rename every file, and leave the folders that it makes unsynced.
"""

import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from perturbax.errors import DamageError
from perturbax.storage._store import Buffer

_ABSENT = FileNotFoundError, NotADirectoryError
_TRIES = 8  # A clean-up in another thread or rank may prune a folder while it is still empty.


class Folder:
    """Implements `Store`."""

    can_move = True

    def __init__(self, root: str) -> None:
        self.root = root
        self._unsynced: dict[str, set[str]] = {}  # For each block of `syncing_once`, by folder.

    @contextlib.contextmanager
    def syncing_once(self, folder: str) -> Iterator[None]:
        """Put off syncing the folders of what is written below `folder`, until the block ends."""
        self._unsynced[folder] = paths = set()
        try:
            yield
        finally:
            self._unsynced.pop(folder, None)
        _sync_folders(paths)

    def read(
        self, key: str, start: int = 0, stop: int | None = None, *, limit: int | None = None
    ) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                end = os.fstat(file.fileno()).st_size
                size = max((end if stop is None else min(stop, end)) - start, 0)
                if limit is not None and size > limit:
                    raise DamageError(
                        f"{file.name} has {size:,} bytes, over the limit of {limit:,}"
                    )
                file.seek(min(start, end))
                return file.read(size)
        except (*_ABSENT, IsADirectoryError):
            return None

    def read_into(self, key: str, start: int, buffers: Sequence[np.ndarray]) -> int | None:
        try:
            with open(self._path(key), "rb") as file:
                file.seek(min(start, os.fstat(file.fileno()).st_size))
                return sum(file.readinto(buffer.data) for buffer in buffers)
        except _ABSENT:
            return None

    def write(self, key: str, *parts: Buffer, replace: bool = True) -> None:
        path = self._path(key)

        def put() -> None:
            try:
                _write_new(path, parts)
            except FileExistsError:
                if replace:
                    _write_over(path, parts)

        above = self._create(path, put)
        for folder, paths in self._unsynced.copy().items():
            if key.startswith(folder):
                paths.update(above)
                return
        _sync_folders(above)

    def delete(self, key: str) -> None:
        path = self._path(key)
        if os.path.realpath(path) != os.path.join(os.path.realpath(self.root), key):
            return
        with contextlib.suppress(*_ABSENT):
            os.unlink(path)
        self._prune(key)

    def files(self, folder: str, *, deep: bool = True) -> list[str]:
        keys = []
        for entry in self._entries(folder):
            if not entry.is_dir(follow_symlinks=False):
                keys.append(folder + entry.name)
            elif deep:
                keys += self.files(f"{folder}{entry.name}/")
        return keys

    def folders(self, folder: str, skip: Collection[str] = ()) -> list[str]:
        whole, starts = set(skip), tuple(x for x in skip if not x.endswith("/"))
        names = (e.name for e in self._entries(folder) if f"{e.name}/" not in whole and e.is_dir())
        return [name for name in names if not name.startswith(starts)]

    def move(self, source: str, target: str) -> None:
        old, new = self._path(source), self._path(target)
        above = self._create(new, lambda: os.rename(old, new))
        # In this order, a power cut cannot leave it under neither name.
        _sync_folders(above)
        _sync_folders({os.path.dirname(old)}.difference(above))
        self._prune(source)

    def spec(self, folder: str) -> dict[str, Any]:
        return {"driver": "file", "path": self._path(folder)}

    def _path(self, key: str) -> str:
        return os.path.join(self.root, key)

    def _entries(self, folder: str) -> list[os.DirEntry]:
        try:
            with os.scandir(self._path(folder)) as entries:
                return sorted(entries, key=lambda entry: entry.name)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            if os.path.isdir(self.root):  # A file of the user's has the folder's name.
                return []
            raise

    def _create(self, path: str, make: Callable[[], None]) -> list[str]:
        """Make the folders above `path`, and call `make`. Returns those that must be synced."""
        top = self.root
        while not os.path.isdir(top):
            top = os.path.dirname(top)
        for tries_left in reversed(range(_TRIES)):
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                make()
                break
            except (FileNotFoundError, FileExistsError):  # `makedirs` may raise either.
                if not tries_left:
                    raise
        above = []
        while path != top and path != (path := os.path.dirname(path)):
            above.append(path)
        return above

    def _prune(self, key: str) -> None:
        """Remove the folders that `key` leaves empty, as a bucket would."""
        with contextlib.suppress(OSError):
            while key := os.path.dirname(key):
                os.rmdir(self._path(key))


def _write_new(path: str, parts: Sequence[Buffer]) -> None:
    with open(path, "xb") as file:
        file.writelines(x.data if isinstance(x, np.ndarray) else x for x in parts)
        file.flush()
        os.fsync(file.fileno())


def _write_over(path: str, parts: Sequence[Buffer]) -> None:
    draft = f"{path}.{secrets.token_hex(4)}.draft"
    try:
        _write_new(draft, parts)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(*_ABSENT):
            os.unlink(draft)


def _sync_folders(paths: Iterable[str]) -> None:
    for path in sorted(paths, reverse=True):  # Each before the one above it.
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:  # Emptied and pruned.
            continue
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some have no folders to sync.
                raise
        finally:
            os.close(descriptor)
