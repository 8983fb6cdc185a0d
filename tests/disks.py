"""Copies of a folder as a crash would leave it."""

import contextlib
import os
import shutil
import threading

import pytest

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
