"""Short runs in one process, for tests of what a directory keeps."""

import contextlib
import itertools
import os
import threading
import time

from states import assert_same_bits, small

import perturbax as px

EXACT_PATCHES = {"policy": px.checkpoint.round_robin(1), "patch_every": 2}


class Killed(px.Manager):
    """A Manager that ends as if its process were killed once all its writes are done.

    Beside a `full_every`, it takes a snapshot at every step unless it is told otherwise.
    """

    def __init__(self, directory, **options):
        if options.get("full_every") and options.get("local_dir"):
            options.setdefault("snapshot_every", 1)
        super().__init__(directory, **options)

    def _close(self, error, **_):
        engine, was_closed = self._engine, self._is_closed
        self._is_closed = True
        if engine is None or was_closed or engine.is_inherited:
            return
        was_told = engine.is_superseded
        try:
            engine.wait()
        except px.PerturbaxError:
            if error is None and not was_told:
                raise
        finally:
            engine._arguments = None
            with contextlib.suppress(px.PeerError):  # Another rank may have ended first.
                engine.forget_captures()
            engine.close(is_clean=False)


def manager(folder, **options):
    return Killed(folder, **{"full_every": 10} | options)


def save(folder, steps, *, offset=0, start=None, restore=True, **options):
    with manager(folder, **options) as writer:
        if restore or start is not None:
            writer.restore(small(0), step=start)
        for step in steps:
            writer.save(step, small(step + offset), extra=step)
            writer.wait()  # Or else a patch behind a slow full checkpoint goes on the older chain.


def load(folder, *, exact=False, step=None, **options):
    with manager(folder, **options) as reader:
        return reader.restore(small(0), exact=exact, step=step)


def assert_loads(folder, expected, *, offset=0, **options):
    """The step that is `expected` comes back, with the values that were saved for it."""
    state, report = load(folder, **options)
    assert report.step == expected
    assert_same_bits(state, small(expected + offset))
    return report


def full_steps(folder):
    """Those that plain Orbax sees."""
    return sorted(int(name) for name in os.listdir(folder) if name.isdigit())


def pass_time(monkeypatch, seconds):
    """Put the time of day forward."""
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + seconds)


class Freezer:
    """Stops a Manager's store before its `count`-th call from now, until `thaw` is set."""

    def __init__(self, store, count):
        self.frozen, self.thaw, calls = threading.Event(), threading.Event(), itertools.count()

        def stopping(call):
            def run(*args, **options):
                if next(calls) >= count:
                    self.frozen.set()
                    self.thaw.wait(120)
                return call(*args, **options)

            return run

        for name in "read", "read_into", "write", "delete", "files", "folders", "move":
            setattr(store, name, stopping(getattr(store, name)))

    def run(self, work, meanwhile):
        """Do `meanwhile` while `work` is frozen. Returns its result or error, and if it froze."""
        results = []

        def attempt():
            try:
                results.append(work())
            except px.PerturbaxError as error:
                results.append(error)
            self.frozen.set()

        (thread := threading.Thread(target=attempt)).start()
        self.frozen.wait(120)
        try:
            has_frozen = not results
            if has_frozen:
                meanwhile()
        finally:
            self.thaw.set()
            thread.join()
        return results[0], has_frozen
