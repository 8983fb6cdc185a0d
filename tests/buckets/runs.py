"""What runs in a bucket need besides `runs`: ways to copy and to hold up their files."""

import contextlib
import fnmatch
import functools
import threading

import pytest
import runs

import perturbax as px
from perturbax.storage import Bucket, Folder, in_parallel, open_store

PATCHES = {"policy": px.checkpoint.round_robin(1), "patch_every": 1}  # They lose nothing.
save = functools.partial(runs.save, restore=False)  # A restore is many requests.


def copy(source, target):
    source, target = open_store(source), open_store(target)
    in_parallel(lambda key: target.write(key, source.read(key)), source.files(""), width=4)


def find(store, pattern):
    return fnmatch.filter(store.files(""), pattern)


@contextlib.contextmanager
def frozen(start, pattern, method="write"):
    """Call `start`, and hold its first change of a key like `pattern` until the block ends."""
    arrived, released, first = threading.Event(), threading.Event(), threading.Lock()

    def holding(call):
        def run(store, key, *parts, **options):
            if fnmatch.fnmatch(key, pattern) and first.acquire(blocking=False):
                arrived.set()
                released.wait()
            call(store, key, *parts, **options)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for kind in Bucket, Folder:
            patch.setattr(kind, method, holding(getattr(kind, method)))
        try:
            start()
            assert arrived.wait(120), f"Nothing like {pattern} was changed."
            yield
        finally:
            released.set()
