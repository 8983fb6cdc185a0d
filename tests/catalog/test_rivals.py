"""A writer that wakes up late fails, and spoils nothing. A reader always gets a real state."""

import contextlib
import itertools
import shutil
import threading

import orbax.checkpoint as ocp
import pytest
from runs import EXACT_PATCHES, Freezer, assert_loads, full_steps, load, manager, save
from states import assert_same_bits, small

import perturbax as px
from perturbax.catalog import _history, inspect_directory
from perturbax.storage import Folder


@pytest.mark.parametrize("saved_before", [[], [10]])
def test_a_job_that_slept_since_its_restore_fails(tmp_path, saved_before):
    save(tmp_path, saved_before)
    with manager(tmp_path) as sleeper:
        sleeper.restore(small(0))
        save(tmp_path, range(11, 41))
        with pytest.raises(px.SupersededError, match="since this one looked"):
            sleeper.save(11, small(111))
        assert_loads(tmp_path, 40)
        assert sleeper.restore(small(0))[1].step == 40
        sleeper.save(41, small(41))
    assert_loads(tmp_path, 41)


@pytest.mark.filterwarnings("ignore:Saving step")
@pytest.mark.parametrize("step", [12, 20], ids=["patch", "full"])
def test_a_writer_frozen_at_any_point_spoils_nothing(tmp_path, monkeypatch, step):
    monkeypatch.setattr("os.fsync", lambda _: None)
    options, outcomes = EXACT_PATCHES | {"keep": 1}, set()
    for count in itertools.count():
        run = tmp_path / str(count)
        with manager(run, **options) as old:
            old.save(10, small(10))
            old.wait()
            freezer = Freezer(old._store, count)

            def succeed(run=run):  # The same steps, with other values.
                with manager(run, **options) as new:
                    new.restore(small(0))
                    for n in 10, 12, 20, 22, 24:
                        new.save(n, small(100 + n))
                        new.wait()  # Or else 22 may join the chain of 10, which then stays.

            old.save(step, small(step))
            outcome, has_frozen = freezer.run(old.wait, succeed)
        if not has_frozen:
            break
        outcomes.add(type(outcome))
        assert_loads(run, 24, offset=100, **options)
        assert_loads(run, 20, offset=100, exact=True)
        assert not inspect_directory(run).damage
        assert full_steps(run) == [20]
        assert (run / "20/_PERTURBAX").read_text().startswith("000002-")
    assert px.SupersededError in outcomes <= {px.SupersededError, type(None)}


@pytest.mark.parametrize("options", [{}, EXACT_PATCHES], ids=["full", "patches"])
def test_a_reader_that_is_slow_at_any_point_gets_a_real_state(tmp_path, options):
    with manager(tmp_path, keep=1, **options) as writer:
        steps = itertools.count(10, 10)

        def rotate():
            first = next(steps)
            for step in first, first + 2, first + 4:
                writer.save(step, small(step))
            writer.wait()

        rotate()
        for count in itertools.count():
            reader = manager(tmp_path, **options)
            found, has_frozen = Freezer(reader._store, count).run(
                lambda reader=reader: reader.restore(small(0)), rotate
            )
            assert found[1].step >= 10
            assert_same_bits(found[0], small(found[1].step))
            if not has_frozen:
                break
    assert count > 15


def test_plain_orbax_sees_only_finished_steps_at_any_point(tmp_path, monkeypatch):
    seen, move = [], Folder.move

    def poll():
        for step in full_steps(tmp_path):
            if step not in seen:
                with ocp.StandardCheckpointer() as plain:
                    found = plain.restore(tmp_path / str(step) / "default", small(0))
                assert_same_bits(found, small(step))
                seen.append(step)
            assert {p.name for p in (tmp_path / str(step)).iterdir()} >= {"default"}

    for name, call in {"move": move, "write": Folder.write, "delete": Folder.delete}.items():
        lock = threading.Lock()

        def polled(*args, call=call, lock=lock, **options):
            with lock:
                poll()
                call(*args, **options)

        monkeypatch.setattr(Folder, name, polled)
    save(tmp_path, [10, 20, 30], keep=1)
    assert (set(seen), full_steps(tmp_path)) == ({10, 20, 30}, [30])


@contextlib.contextmanager
def stale(store, source):
    """`store` lists what the folder `source` holds, as a cache of an earlier time would."""
    old = Folder(str(source))
    store.files, store.folders = old.files, old.folders
    yield
    del store.files, store.folders


def test_an_older_writer_is_fenced_off_even_if_its_listings_are_stale(tmp_path):
    with manager(run := tmp_path / "run") as old:
        old.save(10, small(10))
        old.wait()
        with stale(old._store, shutil.copytree(run, tmp_path / "then")):
            save(run, [11, 20], offset=100)
            old.save(20, small(20))
            with pytest.raises(px.SupersededError):
                old.wait()
    assert_loads(run, 20, offset=100)


@pytest.mark.parametrize("listed", [[], [10]])
def test_a_reader_with_stale_listings_is_never_told_fresh(tmp_path, monkeypatch, listed):
    monkeypatch.setattr(_history, "_PAUSE", 0)
    (run := tmp_path / "run").mkdir()
    save(run, listed)
    shutil.copytree(run, tmp_path / "then")
    save(run, [20, 30], keep=1)
    reader = manager(run)
    with stale(reader._store, tmp_path / "then"), pytest.raises(px.StorageError, match="stale"):
        reader.restore(small(0))
    assert reader.restore(small(0))[1].step == 30


def test_a_writer_whose_listings_lag_deletes_nothing_that_it_needs(tmp_path):
    with manager(run := tmp_path / "run", keep=2, **EXACT_PATCHES) as writer:
        writer.save(10, small(10))
        writer.wait()
        with stale(writer._store, shutil.copytree(run, tmp_path / "then")):
            for step in 20, 30, 32, 34:
                writer.save(step, small(step))
            writer.wait()
        assert_loads(run, 34, **EXACT_PATCHES)
        writer.save(40, small(40))
    assert full_steps(run) == [30, 40]
    assert not inspect_directory(run).damage
    assert load(run, step=30)[1].step == 30
