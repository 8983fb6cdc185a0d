"""Small runs in any directory, and ways to copy and to hold up their files."""

import contextlib
import fnmatch
import threading

import pytest
from states import assert_same_bits, small

import perturbax as px
from perturbax.durable import open_store
from perturbax.durable.stores import Bucket, Folder, in_parallel

PATCHES = {"policy": px.checkpoint.round_robin(1), "patch_every": 1}  # They lose nothing.


def manager(root, **options):
    return px.Manager(root, **{"full_every": 10} | options)


def save(root, steps, *, offset=0, start=None, **options):
    with manager(root, **options) as writer:
        if start is not None:
            writer.restore(small(0), step=start)
        for step in steps:
            writer.save(step, small(step + offset), extra=step)


def assert_restores(root, expected, *, offset=0, step=None, **options):
    with manager(root, **options) as reader:
        state, report = reader.restore(small(0), step=step)
    assert report.step == expected
    assert_same_bits(state, small(expected + offset))
    return report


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
