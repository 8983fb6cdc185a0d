"""Rollbacks and restarts destroy nothing at once, and surprises come with a warning."""

import contextlib
import json
import os
import shutil
import warnings
from pathlib import Path

import orbax.checkpoint as ocp
import pytest
from disks import LAST_OF_A_FULL, before_writes, no_space, read_tree
from runs import EXACT_PATCHES, assert_loads, full_steps, load, manager, pass_time, save
from states import small

import perturbax as px
from perturbax.catalog import inspect_directory

rolling_back = lambda: pytest.warns(UserWarning, match="rolls the run back")  # noqa: E731


def test_a_loop_that_counts_from_one_again_loses_the_run_only_after_an_hour(tmp_path, monkeypatch):
    options = EXACT_PATCHES | {"keep": 2}
    save(tmp_path, range(28, 45), **options)
    with rolling_back():
        save(tmp_path, [1, 10, 20, 24], offset=100, **options)
    assert_loads(tmp_path, 24, offset=100, **options)
    assert full_steps(tmp_path) == [10, 20]
    assert inspect_directory(tmp_path).aside_steps == [30, 32, 34, 36, 38, 40, 42, 44]
    for step in 30, 40, 44:
        assert_loads(tmp_path, step, step=step, **options)
    pass_time(monkeypatch, 3601)
    save(tmp_path, [25], offset=100, **options)
    with pytest.raises(px.InputError, match="Step 40 cannot be restored"):
        load(tmp_path, step=40)
    assert not (tmp_path / "spare").exists()


def test_a_rollback_can_be_taken_back(tmp_path):
    save(tmp_path, [10, 20, 30], keep=3)
    with rolling_back():
        save(tmp_path, [11], start=10, offset=100, keep=3)
    save(tmp_path, [31], start=30, keep=3)
    assert_loads(tmp_path, 31)


def test_looking_at_an_old_step_in_mid_run_loses_nothing(tmp_path):
    with manager(tmp_path, keep=9) as writer:
        for step in 10, 20, 30:
            writer.save(step, small(step))
        writer.restore(small(0), step=10)
        with rolling_back():
            writer.save(36, small(36))
    assert_loads(tmp_path, 36)
    for step in 10, 20, 30:
        assert_loads(tmp_path, step, step=step)


def test_what_is_set_aside_is_no_stand_in_but_the_error_offers_it(tmp_path):
    save(tmp_path, [20, 30])
    with rolling_back():
        save(tmp_path, [1])
    (tmp_path / "1/default/_METADATA").unlink()
    with pytest.raises(px.DamageError, match="set aside still load: 20, 30"):
        load(tmp_path)


@pytest.mark.parametrize("keep", [2, "auto"])
def test_restarts_push_out_nothing_that_fell_due_and_take_bounded_room(tmp_path, keep):
    save(tmp_path, [100, 200], full_every=100, keep=keep)
    for step in range(201, 209):
        save(tmp_path, [step], full_every=100, keep=keep)
    assert full_steps(tmp_path) == [100, 200, 207, 208]
    save(tmp_path, [209, 300, 400], full_every=100, keep=keep)
    assert full_steps(tmp_path) == ([300, 400] if keep == 2 else [100, 200, 300, 400])


def test_rolling_back_again_and_again_takes_bounded_room(tmp_path, monkeypatch):
    save(tmp_path, [10, 20])
    sizes = []
    for n in range(6):
        pass_time(monkeypatch, 1900)
        with rolling_back():
            save(tmp_path, [11, 12, 14, 16], start=10, offset=n, **EXACT_PATCHES)
        sizes.append(len(read_tree(tmp_path)) - len(read_tree(tmp_path / "incidents")))
    assert sizes[3] == sizes[-1]
    assert_loads(tmp_path, 20, step=20)


def test_rolling_back_at_every_start_spares_what_the_first_rollback_left(tmp_path):
    save(tmp_path, [100], full_every=100)
    save(tmp_path, [150], full_every=100)
    for _ in range(6):
        with warnings.catch_warnings(action="ignore"):
            save(tmp_path, [101], start=100, full_every=100)
    assert_loads(tmp_path, 150, step=150)


def test_saving_the_restored_step_again_keeps_its_place(tmp_path):
    save(tmp_path, [10, 20], keep=2)
    save(tmp_path, [20, 30], keep=2)
    assert full_steps(tmp_path) == [20, 30]


def test_a_rollback_that_is_never_committed_leaves_the_snapshots(tmp_path, monkeypatch):
    run, local = tmp_path / "run", {"local_dir": tmp_path / "local"}
    save(run, range(10, 16), **local)
    with monkeypatch.context() as patched, rolling_back(), pytest.raises(px.StorageError):
        before_writes(LAST_OF_A_FULL, no_space, patched.setattr)
        save(run, [11], start=10, offset=100, **local)
    assert_loads(run, 15, **local)


def test_a_restore_that_fails_changes_nothing_for_the_next_save(tmp_path):
    with manager(tmp_path, **EXACT_PATCHES) as writer:
        writer.restore(small(0))
        for step in 1, 2:
            writer.save(step, small(step))
        with pytest.raises(px.InputError):
            writer.restore(small(0), step=99)
        writer.save(4, small(4))
    assert full_steps(tmp_path) == [1, 4]
    assert_loads(tmp_path, 2, step=2, **EXACT_PATCHES)


def test_the_last_true_checkpoint_outlasts_a_crash_loop(tmp_path):
    options = EXACT_PATCHES | {"full_every": 100, "keep": 2}
    save(tmp_path, [1], **options)
    for first in range(2, 40, 7):  # Step 2 is a restart's, and all after it have a patched past.
        options["policy"] = px.checkpoint.round_robin(1, offload=False)  # Each starts a new chain.
        save(tmp_path, range(first, first + 7), **options)
    assert not assert_loads(tmp_path, 2, step=2).ever_approximate
    with pytest.warns(UserWarning, match="had been through an approximate recovery"):
        assert assert_loads(tmp_path, 37, exact=True).ever_approximate
    save(tmp_path, [100, 200, 300], **options)
    assert full_steps(tmp_path) == [2, 200, 300]


def test_dropping_the_policy_warns_of_the_patches_passed_over(tmp_path):
    save(tmp_path, range(10, 17), **EXACT_PATCHES)
    with pytest.warns(UserWarning, match="Restored step 10, though patches .* reach step 16"):
        assert_loads(tmp_path, 10)


@pytest.mark.parametrize(
    ("restarted", "step", "message"),
    [(False, 25, "from snapshots, but .* is older"), (True, 10, "passed over snapshots")],
)
def test_a_backup_that_is_put_back_beside_newer_snapshots(tmp_path, restarted, step, message):
    run, local = tmp_path / "run", {"local_dir": tmp_path / "local"}
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(manager(run, **local))
        for n in range(10, 26):
            writer.save(n, small(n))
            writer.wait()
            if n == 10:
                shutil.copytree(run, tmp_path / "backup")
            if n == 10 and restarted:
                writer.restore(small(0))
    shutil.rmtree(run)
    (tmp_path / "backup").rename(run)
    with pytest.warns(UserWarning, match=message):
        assert_loads(run, step, **local)
    assert_loads(run, 10, step=10, **local)


def test_a_full_local_dir_does_not_stop_a_run_that_has_something_to_restore(tmp_path, monkeypatch):
    run, local = tmp_path / "run", {"local_dir": tmp_path / "local"}
    save(run, [10])
    with manager(run, **local) as writer:
        with monkeypatch.context() as patched:
            usage = shutil.disk_usage(tmp_path)._replace(free=1000)
            patched.setattr(shutil, "disk_usage", lambda _: usage)
            with pytest.warns(UserWarning, match="room for 1,000.*no snapshots are taken"):
                assert writer.restore(small(0))[1].step == 10
            for step in 11, 12:
                writer.save(step, small(step))
        for step in 19, 20, 21:
            writer.save(step, small(step))
    assert (writer.metrics["full/count"], writer.metrics["snapshot/count"]) == (2, 2)
    assert assert_loads(run, 21, **local).source == "local"


@pytest.mark.parametrize("part", ["commits", "patches", "patches/rank0"])
def test_a_part_of_a_run_is_refused_with_the_runs_folder(tmp_path, part):
    save(tmp_path, [10, 12], **EXACT_PATCHES)
    with pytest.raises(px.InputError, match=f"is a part of the run in {tmp_path}\\. "):
        load(tmp_path / part)


@pytest.mark.parametrize("part", ["5", "5/default"])
@pytest.mark.parametrize("is_ours", [True, False])
def test_one_step_is_refused_with_the_runs_folder(tmp_path, part, is_ours):
    if is_ours:
        save(tmp_path, [5])
    else:
        with ocp.CheckpointManager(tmp_path) as plain:
            plain.save(5, args=ocp.args.StandardSave(small(5)))
    with pytest.raises(px.InputError, match=f"is one checkpoint.*such as {tmp_path},"):
        load(tmp_path / part)


def test_the_parent_of_a_run_starts_afresh_with_a_warning(tmp_path):
    save(tmp_path / "run", [10])
    with pytest.warns(UserWarning, match=f"but {tmp_path}/run holds a run"):
        assert load(tmp_path)[1].source == "fresh"


@pytest.mark.parametrize("directory", [Path("s3://bucket/run"), "gs:bucket/run"])
def test_a_url_that_has_lost_a_slash_is_no_local_folder(directory):
    with pytest.raises(px.InputError, match="would be a local folder.*//bucket/folder"):
        manager(directory)


def test_saving_on_without_a_restore_is_logged(tmp_path, caplog):
    save(tmp_path, [10])
    with manager(tmp_path) as writer:
        writer.save(100, small(100))
    assert "reached step 10. It was not restored" in caplog.text


def test_an_unfinished_step_of_plain_orbax_in_commit_file_mode_is_not_adopted(tmp_path):
    commit_file = ocp.path.atomicity.CommitFileTemporaryPath
    options = ocp.CheckpointManagerOptions(temporary_path_class=commit_file)
    with ocp.CheckpointManager(tmp_path, options=options) as plain:
        for step in 5, 6:
            plain.save(step, args=ocp.args.StandardSave(small(step)))
    for marker in tmp_path.glob("6/**/commit_success.txt"):
        marker.unlink()
    metadata = tmp_path / "6/_CHECKPOINT_METADATA"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None})
    )
    assert_loads(tmp_path, 5)


def test_owners_need_no_names(tmp_path, monkeypatch):
    def unknown(number):
        raise KeyError(number)

    monkeypatch.setattr("grp.getgrgid", unknown)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    save(tmp_path, [10, 12, 14], **EXACT_PATCHES)
    assert_loads(tmp_path, 14, **EXACT_PATCHES)
    assert not inspect_directory(tmp_path).damage


def test_a_file_system_that_cannot_rename_loses_nothing(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "rename", refuse)
    save(tmp_path, [10, 20, 30, 40], keep=2)
    assert_loads(tmp_path, 40)
    assert len(os.listdir(tmp_path / "spare")) == 2
    assert "plain Orbax" in caplog.text


def test_a_step_that_cannot_be_moved_holds_up_no_other(tmp_path, monkeypatch, caplog):
    def rename(source, target, rename=os.rename):
        if source == str(tmp_path / "10"):
            raise PermissionError(13, "Permission denied")
        rename(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(os, "rename", rename)
        save(tmp_path, [10, 20, 30, 40], keep=1)
    assert full_steps(tmp_path) == [10, 40] and "Could not take step 10 out" in caplog.text
    save(tmp_path, [50], keep=1)
    assert full_steps(tmp_path) == [50]


def test_large_extras_stay_out_of_the_record(tmp_path):
    with manager(tmp_path, keep=1) as writer:
        for step in 10, 20:
            writer.save(step, small(step), extra=[step] * 200_000)
    assert load(tmp_path)[1].extra == [20] * 200_000
    (record,), (extras,) = tmp_path.glob("commits/*.commit"), tmp_path.glob("commits/*.extras")
    assert record.stat().st_size < 1000
    extras.unlink()
    with pytest.raises(px.DamageError, match=f"{extras} is missing"):
        load(tmp_path)
    assert px.load(tmp_path / "20")[1].extra == [20] * 200_000


def test_patches_that_a_number_keeps_are_not_said_to_go(tmp_path):
    options = {"full_every": 10, "patch_every": 4, "policy": px.checkpoint.lossless(), "keep": 4}
    with px.Manager(tmp_path, **options) as run:
        for step in range(1, 41):
            run.save(step, small(step))
            run.wait()
    reasons = {x.step: x.reason for x in px.history(tmp_path)}
    assert reasons[12] == "was left by a job's `keep`"
    assert not any("is to go" in reason for reason in reasons.values())
