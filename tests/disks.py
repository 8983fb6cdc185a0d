"""Copies of a folder as a crash would leave it."""

import contextlib
import fnmatch
import os
import shutil
import threading

import pytest

from perturbax.storage import Folder

_CHANGES = "fsync", "mkdir", "remove", "rename", "replace", "rmdir", "unlink"


@contextlib.contextmanager
def before_each_change(callback):
    """Call `callback` before any thread syncs, makes, moves or removes a file or folder."""
    lock, busy = threading.RLock(), []

    def watched(call):
        def run(*args, **kwargs):
            with lock:
                if not busy:
                    busy.append(True)
                    try:
                        callback()
                    finally:
                        busy.pop()
                return call(*args, **kwargs)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in _CHANGES:
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def read_tree(folder):
    """Each file's bytes. One that another thread removes meanwhile is left out."""
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                files[path] = file.read()
    return files


def write_tree(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for path, data in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)


# Patterns for the keys of the durable directory.
PACK, LAST_OF_A_FULL, PATCH = "*/ocdbt.process_*", "*/perturbax/*/index", "patches/*"


def before_writes(pattern, action, set_attribute=setattr):
    """Call `action` before each write of a key like `pattern` to a durable folder."""
    write = Folder.write

    def watched(store, key, *parts, **options):
        if fnmatch.fnmatch(key, pattern):
            action()
        write(store, key, *parts, **options)

    set_attribute(Folder, "write", watched)


def no_space(*_):
    raise OSError(28, "No space left on device")
