"""What a Manager does in every kind of directory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from buckets import worker
from buckets.runs import PATCHES, copy, find, frozen, save
from disks import PACK, PATCH
from fixtures import make
from jax.sharding import Mesh
from runs import assert_loads, manager
from states import assert_same_bits, small
from typer.testing import CliRunner

import perturbax as px
from perturbax.cli._app import app
from perturbax.launch.processes import forked, running
from perturbax.storage import open_store


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *arguments])


def test_saving_resuming_and_a_reader_that_restores_twice(root):
    with manager(root, **PATCHES) as reader:
        assert reader.restore(small(0))[1].source == "fresh"
        for steps in [1, 2, 3], [4, 5, 6]:
            save(root, steps, start=steps[0] - 1 or None, **PATCHES)
            state, report = reader.restore(small(0))
            assert (report.step, report.source, report.extra) == (steps[-1], "patches", steps[-1])
            assert_same_bits(state, small(steps[-1]))


def test_a_reader_of_a_live_run(root):
    writer = manager(root, full_every=2, keep=1, **PATCHES)
    writer.save(1, small(1))
    writer.wait()
    done, seen = threading.Event(), []

    def read():
        with manager(root, **PATCHES) as reader:
            while not done.is_set() or not seen:
                state, report = reader.restore(small(0))
                assert_same_bits(state, small(report.step))
                seen.append(report.step)
                done.wait(0.3)

    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read)
        try:
            with writer:
                for step in range(2, 5):
                    writer.save(step, small(step))
        finally:
            done.set()
        reading.result()


def test_a_job_that_wakes_before_its_first_save_fails(root):
    with manager(root) as old:
        old.restore(small(0))
        save(root, [1], offset=100)
        with pytest.raises(px.SupersededError, match="Another job has written"):
            old.save(1, small(1))
            old.wait()
    assert_loads(root, 1, offset=100)


@pytest.mark.parametrize("key", [PACK, "commits/*.commit"], ids=["pack", "record"])
def test_a_job_frozen_in_mid_write_fails_and_spoils_nothing(root, store, tmp_path, key):
    with manager(root) as old:
        with frozen(lambda: old.save(10, small(10)), key):
            new = manager(root, keep=1)
            new.save(10, small(110))
            new.wait()
        with pytest.raises(px.SupersededError, match="Another job has taken over"):
            old.wait()
    with new:
        assert_loads(root, 10, offset=100)
        copy(f"{root}/10", tmp_path / "copy")
        theirs = ocp.StandardCheckpointer().restore(tmp_path / "copy/default", small(0))
        assert_same_bits(theirs, small(110))
        new.save(20, small(120), force=True)
    assert not find(store, "*000001-*")


def test_an_older_job_that_commits_a_patch_late_fails(root):
    with manager(root, **PATCHES) as old:
        old.save(1, small(1))
        with frozen(lambda: old.save(2, small(2)), PATCH):
            save(root, [2], offset=100)
        with pytest.raises(px.SupersededError, match="Another job has taken over"):
            old.wait()
    assert_loads(root, 2, offset=100, **PATCHES)


def test_a_rollback_to_the_same_step(root):
    save(root, [10, 20])
    with pytest.warns(UserWarning, match="rolls the run back from step 20"):
        save(root, [20], offset=100, start=10)
    assert_loads(root, 20, offset=100)


def test_clean_up_leaves_nothing_behind_and_spares_the_users_files(root, store):
    own = {"notes.txt", "full/1/x", "1/eval.json", "1/plots/a", "77/x", "patches/y", "commits/z"}
    with manager(root, keep=1, **PATCHES) as writer:
        for step in 1, 2:
            writer.save(step, small(step))
        writer.wait()
        for key in own:
            store.write(key, key.encode())
        writer.save(10, small(10))
    assert all(store.read(key) == key.encode() for key in own)
    rest = [key for key in store.files("") if key not in own and not key.startswith("10/")]
    assert sorted(key.rpartition(".")[2] for key in rest) == ["commit", "commits/beacon", "writer"]


def test_the_best_stays_by_metrics_that_came_later(root, store):
    best = ocp.checkpoint_managers.BestN(get_metric_fn=lambda score: score, n=1)
    with manager(root, keep=best) as writer:
        for step, score in {10: 1, 20: 3, 30: 2}.items():
            writer.save(step, small(step))
            writer.save(step, small(step), metrics=score)
    assert [(x.step, x.metrics) for x in px.history(root)] == [(20, 3), (30, 2)]
    assert not find(store, "*full-10*")


def test_damage_is_named_by_restore_and_inspect(root, store):
    save(root, [1, 10, 11, 12], **PATCHES)
    result = inspect(root)
    assert result.exit_code == 0
    for line in "Exact restore: step 10.", "with a policy: step 12.", "No damage found.":
        assert line in result.output

    (patch,), (pack,) = find(store, "patches/*-12"), find(store, "10/*ocdbt.process_0/*/d/*")
    store.write(patch, store.read(patch)[:-1] + b"?")
    store.write(pack, store.read(pack)[:-1])
    result = inspect(root)
    assert result.exit_code == 1
    assert f"Damage: {root}/{patch} does not match its digest" in result.output
    assert f"Damage: {root}/{pack} does not" in result.output
    with pytest.warns(px.DamageWarning, match=f"{root}/{pack} is cut short"):
        assert_loads(root, 1, **PATCHES)
    store.delete(index := find(store, "1/*/perturbax/*/index")[0])
    with pytest.raises(px.DamageError, match=f"{root}/{index} is missing"):
        assert_loads(root, 1)


def test_adopting_a_run_of_plain_orbax(root, store, tmp_path):
    with ocp.CheckpointManager(tmp_path / "plain") as plain:
        for step in 5, 6:
            plain.save(step, args=ocp.args.StandardSave(small(step)))
    # Step 6 is as Orbax leaves one that it did not finish, where it cannot rename.
    (tmp_path / "plain/5/commit_success.txt").touch()
    (tmp_path / "plain/6/commit_success.txt").unlink(missing_ok=True)
    (tmp_path / "plain/6/_CHECKPOINT_METADATA").write_text('{"init_timestamp_nsecs": 1}')
    copy(tmp_path / "plain", root)
    theirs = store.files("")
    assert inspect(root).output.endswith("Written by another program, not checked: 5.\n")
    assert_loads(root, 5)
    for part in "5", "5/default":
        with pytest.raises(px.InputError, match=f"is one checkpoint.* such as {root},"):
            assert_loads(f"{root}/{part}", 5)
    save(root, [6], start=5, offset=100)
    assert_loads(root, 6, offset=100)
    assert set(theirs) <= set(store.files(""))


@pytest.mark.parametrize("version", [1, 2])
def test_adopting_a_run_of_an_older_format(root, store, bucket, version):
    fixture = Path(make.__file__).parent / f"format-{version}"
    copy(fixture / "delta", root)
    mesh = Mesh(np.array(jax.devices()[:2]), ("hosts",))
    with manager(root, policy=make.POLICIES["delta"]) as run:
        with pytest.warns(UserWarning, match="report.extras"):
            state, report = run.restore(make.state(0, mesh))
        assert (report.step, report.source) == (3, "patches")
        with np.load(fixture / "replayed.npz") as replayed:
            assert np.asarray(state["params"]).tobytes() == replayed["delta.params"].tobytes()
    with manager(root, keep=1) as run:
        run.save(10, make.state(10, mesh))
        assert_same_bits(run.restore(make.state(0, mesh))[0], make.state(10, mesh))
    assert store.folders("") == ["10", "commits"]


def test_steps_that_are_removed_or_copied_by_hand(root, store):
    save(root, [10, 20, 21], **PATCHES)
    copy(f"{root}/20", f"{root}-new/20")
    copy(f"{root}/20", f"{root}/backup_20260101")
    for key in store.files("20/"):
        store.delete(key)
    assert_loads(root, 10, **PATCHES)
    copied = (new := open_store(f"{root}-new")).files("20/")
    assert assert_loads(new.root, 20).extra == 20
    save(new.root, [20, 30], start=20, keep=1)  # The first has to go beside the copy.
    assert new.files("20/") == copied and new.folders("") == ["20", "30", "commits"]


def test_the_wrong_directory_is_never_silently_fresh(root):
    save(root, [1, 2], **PATCHES)
    for part in "1", "1/default":
        with pytest.raises(px.InputError, match=f"is one checkpoint.* such as {root},"):
            assert_loads(f"{root}/{part}", 1)
    for part in "commits", "patches":
        with pytest.raises(px.InputError, match=f"is a part of the run in {root}\\."):
            assert_loads(f"{root}/{part}", 1)
    with pytest.warns(UserWarning, match=f"Starting afresh.*but {root} holds a run"):
        assert_loads(root.rpartition("/")[0], 0)


def test_two_ranks_save_restart_and_save_again(root, tmp_path, bucket):
    launch = forked(log := tmp_path / "ranks.log", worker.main, root)
    for restart in range(2):
        with running(launch, ["a", "b"], restart) as (ranks, _):
            assert [rank.wait() for rank in ranks] == [0, 0], log.read_text()[-6000:]
    with manager(root, **PATCHES) as reader, pytest.warns(UserWarning, match="report.extras"):
        state, report = reader.restore({"w": worker.values(0)})
    assert (report.step, report.extras) == (6, ([0, 6], [1, 6]))
    np.testing.assert_array_equal(state["w"], worker.values(6))
