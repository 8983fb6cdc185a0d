"""Where an export goes. It replaces nothing, and gets its name only once it is whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from typing import BinaryIO

from perturbax.durable import _keys
from perturbax.durable._origin import Origin
from perturbax.durable._plain import STEP_FOLDER, Plain
from perturbax.errors import InputError
from perturbax.storage import open_store


class Destination:
    """A path or a URL that is free: nothing is there, or only an empty folder."""

    def __init__(self, out: str | os.PathLike, *, is_file: bool) -> None:
        self._store, self._is_file = open_store(out), is_file
        self.root = self._store.root
        if is_file and not self._store.can_move:
            raise InputError(
                f"A file cannot be streamed to {self.root}. Export it to a disk, and copy it there."
            )
        self._check_free()

    def check_apart_from(self, source: Origin) -> None:
        """Refuse a place where readers would take the export for a step, or for a part of one."""
        stores = self._store, source.catalog.store
        ours, theirs = (os.path.realpath(x.root) if x.can_move else x.root for x in stores)
        inside = ours.removeprefix(f"{theirs}/")
        is_one = source.is_copy or isinstance(source.only, Plain)
        is_step = not self._is_file and (is_one or STEP_FOLDER.fullmatch(inside.partition("/")[0]))
        if inside != ours and (is_step or f"{inside}/".startswith(_keys.PARTS)):
            raise InputError(
                f"{self.root} would be taken for a part of the {'checkpoint' if is_one else 'run'} "
                f"in {stores[1].root}. Export to a place outside it."
            )

    @contextlib.contextmanager
    def folder(self) -> Iterator[Callable[[str, bytes], None]]:
        """A function that writes files. A bucket cannot rename: write last what makes it count."""
        self._check_free()
        if self._store.can_move:
            draft = self._draft()
            try:
                yield open_store(draft).write
                self._check_free()
                os.rename(draft, self.root)  # It fails unless what has the name is an empty folder.
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return
        written = []

        def write(key: str, data: bytes) -> None:
            written.append(key)
            self._store.write(key, data)

        try:
            yield write
        except BaseException:
            with contextlib.suppress(OSError):
                for key in reversed(written):
                    self._store.delete(key)
            raise

    @contextlib.contextmanager
    def file(self) -> Iterator[BinaryIO]:
        draft = self._draft()
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            open(self.root, "xb").close()  # A rename alone would replace a file made meanwhile.
            os.replace(draft, self.root)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def _draft(self) -> str:
        """A name beside the result's, which Orbax too takes for something unfinished."""
        parent, name = os.path.split(self.root)
        os.makedirs(parent, exist_ok=True)
        return os.path.join(parent, f".{name[:40]}.{secrets.token_hex(4)}.orbax-checkpoint-tmp")

    def _check_free(self) -> None:
        root = self.root
        if not self._store.can_move:
            is_taken = bool(self._store.files(""))
        elif os.path.isdir(root) and not (self._is_file or os.path.islink(root)):
            is_taken = bool(os.listdir(root)) or os.path.samefile(root, os.curdir)
        else:
            is_taken = os.path.lexists(root)
        if is_taken:
            raise InputError(f"{root} exists, and an export replaces nothing. Pass a new name.")
