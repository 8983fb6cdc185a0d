"""People and other programs work in a run's directory. We delete only what we wrote."""

import shutil

import orbax.checkpoint as ocp
import pytest
from disks import read_tree
from orbax.checkpoint import v1
from runs import EXACT_PATCHES, assert_loads, full_steps, load, manager, pass_time, save
from states import assert_same_bits, small

import perturbax as px
from perturbax.catalog import inspect_directory

rolling_back = lambda: pytest.warns(UserWarning, match="rolls the run back")  # noqa: E731


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def steps(run):
    return [save.step for save in px.history(run)]


# A step is copied.


def test_a_copy_resumes_anywhere_with_its_extra_and_metrics_and_is_never_deleted(run, tmp_path):
    with manager(run) as writer:
        writer.save(10, small(10), extra={"row": 7}, metrics={"loss": 0.5})
    shutil.copytree(run / "10", (new := tmp_path / "new") / "10")
    shutil.rmtree(run)
    before = read_tree(new / "10")
    assert assert_loads(new, 10).extra == {"row": 7}
    assert [(x.step, x.metrics, x.plain) for x in px.history(new)] == [(10, {"loss": 0.5}, False)]
    save(new, [10, 20, 30], keep=1)
    assert steps(new) == full_steps(new) == [10, 30] and read_tree(new / "10") == before


def test_a_copy_has_its_digests(run, tmp_path):
    save(run, [10])
    shutil.copytree(run / "10", tmp_path / "new/10")
    (pack,) = tmp_path.glob("new/10/default/ocdbt.process_0/*/d/*")
    pack.write_bytes(pack.read_bytes()[::-1])
    with pytest.raises(px.DamageError, match=f"{pack} does not match its digest"):
        load(tmp_path / "new")


@pytest.mark.parametrize("name", ["backup_20260101", "step_99", "10.bak", "best", "old/10"])
def test_a_backup_in_the_run_is_no_step_and_stays(run, name):
    save(run, [10, 20], keep=2)
    before = read_tree(shutil.copytree(run / "10", run / name))
    assert_loads(run, 20)
    save(run, [30], keep=1)
    assert steps(run) == [30] and read_tree(run / name) == before
    assert_same_bits(px.load(run / name, small(0))[0], small(10))


def test_a_copy_under_another_number_is_not_taken_for_that_step(run):
    save(run, [10, 20])
    before = read_tree(shutil.copytree(run / "10", run / "100"))
    with pytest.warns(px.DamageWarning, match=f"{run}/100 holds step 10, and is left out"):
        assert_loads(run, 20)
        save(run, [30], keep=1)
    assert read_tree(run / "100") == before
    assert_same_bits(px.load(run / "100", small(0))[0], small(10))


def test_a_step_that_is_put_back_after_keep_removed_it_stays(run, tmp_path):
    save(run, [10])
    shutil.copytree(run / "10", tmp_path / "backup")
    save(run, [20], keep=1)
    shutil.move(tmp_path / "backup", run / "10")
    save(run, [30, 40], keep=1)
    assert steps(run) == [10, 40]
    assert assert_loads(run, 10, step=10).extra == 10


def test_a_step_of_another_run_in_the_place_of_ours_is_not_deleted(run, tmp_path):
    save(run, [10])
    save(tmp_path / "other", [10], offset=100)
    shutil.rmtree(run / "10")
    shutil.move(tmp_path / "other/10", run)
    assert_loads(run, 10, offset=100)
    save(run, [20], keep=1)
    assert_loads(run, 10, step=10, offset=100)


# A step is removed.


@pytest.mark.parametrize(("step", "left"), [(10, [20, 24]), (20, [10, 14])])
def test_a_removed_step_is_deleted_with_its_patches(run, step, left):
    save(run, [10, 14, 20, 24], **EXACT_PATCHES)
    shutil.rmtree(run / str(step))
    assert steps(run) == left and not inspect_directory(run).damage
    assert_loads(run, left[-1], **EXACT_PATCHES)
    save(run, [30], **EXACT_PATCHES)
    assert steps(run) == [*left, 30]
    assert len(list(run.glob("commits/*.commit"))) == 3 and len(list(run.glob("patches/*/*"))) == 1


def kill_after(run, steps, **options):
    """What a job leaves that is killed once these steps are saved."""
    live = run.with_name("live")
    with px.Manager(live / "run", local_dir=live / "local", **options) as writer:
        for step in steps:
            writer.save(step, small(step))
            writer.wait()
        shutil.copytree(live, run)
    shutil.rmtree(live)
    run.rename(live)
    return live / "run", {"local_dir": live / "local", **options}


@pytest.mark.parametrize(("step", "restored"), [(10, 24), (20, 10)])
def test_snapshots_go_with_the_step_before_them(run, step, restored):
    run, options = kill_after(run, [10, 20, 24], full_every=10, snapshot_every=1)
    shutil.rmtree(run / str(step))
    with px.Manager(run, **options) as reader:
        state, report = reader.restore(small(0))
    assert report.step == restored
    assert_same_bits(state, small(restored))


def test_a_step_of_orbaxs_wins_over_later_steps_that_it_could_not_see(run):
    run, options = kill_after(run, [10, 18], full_every=10, snapshot_every=1)
    with ocp.CheckpointManager(run) as plain:
        plain.save(12, args=ocp.args.StandardSave(small(112)), force=True)
    with px.Manager(run, **options) as reader:
        state, report = reader.restore(small(0))
    assert report.step == 12
    assert_same_bits(state, small(112))


def test_a_pytree_of_the_users_does_not_become_the_step_that_it_lay_in(run):
    save(run, [10])
    with ocp.StandardCheckpointer() as plain:
        plain.save(run / "10/ema", small(110))
    save(run, [20, 30], start=10, keep=1)
    assert steps(run) == [30] and (run / "10/ema").is_dir()


def test_a_removed_step_leaves_its_place_to_an_older_one(run):
    with manager(run, keep=2) as writer:
        for step in 10, 20:
            writer.save(step, small(step))
        writer.wait()
        shutil.rmtree(run / "20")
        writer.save(30, small(30))
    assert steps(run) == [10, 30]


def test_without_its_steps_a_run_starts_afresh_unless_patches_are_left(run):
    save(run, [10])
    shutil.rmtree(run / "10")
    with pytest.warns(UserWarning, match="Starting afresh.*steps have been removed"):
        save(run, [1, 2], **EXACT_PATCHES)
    shutil.rmtree(run / "1")
    with pytest.raises(px.DamageError, match=f"{run}/1 is missing, and only patches are left"):
        load(run, **EXACT_PATCHES)


def test_removing_the_step_that_rolled_back_does_not_revive_the_future(run):
    save(run, [10, 20, 30])
    with rolling_back():
        save(run, [15], start=10)
    shutil.rmtree(run / "15")
    assert_loads(run, 10)
    save(run, [11])
    assert steps(run) == full_steps(run) == [10, 11]


@pytest.mark.parametrize("how", ["by hand", "by Orbax"])
def test_a_job_whose_chain_loses_its_base_goes_on_with_a_full_checkpoint(run, caplog, how):
    with manager(run, policy=px.checkpoint.lossless(), patch_every=1) as writer:
        for step in range(9, 16):
            writer.save(step, small(step))
            writer.wait()
            if step == 11 and how == "by hand":
                shutil.rmtree(run / "10")
            elif step == 11:
                with ocp.CheckpointManager(run) as plain:
                    plain.delete(10)
    assert "Step 10 was removed" in caplog.text and full_steps(run) == [9, 13]
    assert_loads(run, 15, policy=px.checkpoint.lossless())


# A step is moved behind a link.


@pytest.mark.parametrize("part", ["10", "10/default"])
def test_a_step_behind_a_link_loads_and_is_never_changed(run, tmp_path, monkeypatch, part):
    save(run, [10, 14], **EXACT_PATCHES)
    (run / part).symlink_to(shutil.move(run / part, far := tmp_path / "far"))
    before = read_tree(far)
    assert_loads(run, 14, **EXACT_PATCHES)
    save(run, [20, 30], keep=1, **EXACT_PATCHES)
    assert full_steps(run) == [10, 30]
    assert_loads(run, 10, step=10)
    with rolling_back():
        save(run, [10], offset=100, keep=1)
    assert_loads(run, 10, offset=100)
    pass_time(monkeypatch, 3601)
    save(run, [20, 30], keep=1)
    assert read_tree(far) == before and (run / part).is_symlink()


@pytest.mark.parametrize("with_records", [True, False])
def test_a_run_that_starts_from_a_link_to_anothers_step_spares_it(run, tmp_path, with_records):
    save(first := tmp_path / "first", [10])
    before = read_tree(first)
    run.mkdir()
    if with_records:
        shutil.copytree(first / "commits", run / "commits")
    (run / "10").symlink_to(first / "10")
    assert assert_loads(run, 10).extra == 10
    save(run, [10, 20, 30], keep=1)
    assert read_tree(first) == before


@pytest.mark.parametrize("part", ["patches", "10/default/ocdbt.process_0"])
def test_nothing_is_deleted_through_any_other_link(run, tmp_path, part):
    options = {"policy": px.checkpoint.lossless(), "patch_every": 2}
    save(run, [10, 12], **options)
    (run / part).symlink_to(shutil.move(run / part, far := tmp_path / "far"))
    before = read_tree(far)
    save(run, [20, 30], keep=1, **options)
    assert steps(run) == [30] and read_tree(far) == before


@pytest.mark.parametrize("with_records", [True, False])
def test_a_link_to_a_disk_that_is_not_mounted_is_no_fresh_start(run, tmp_path, with_records):
    save(run, [10])
    shutil.move(run / "10", tmp_path / "away")
    (run / "10").symlink_to(tmp_path / "far")
    if not with_records:
        shutil.rmtree(run / "commits")
    with pytest.raises(px.DamageError, match=f"{run}/10"):
        load(run)
    (tmp_path / "away").rename(tmp_path / "far")
    assert_loads(run, 10)


# Orbax works in the same directory.


def older_api(run, step, **options):
    """Returns the newest step and its state, after which it saves `step`, if that is given."""
    options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True, **options)
    with ocp.CheckpointManager(run, options=options) as plain:
        last = plain.latest_step()
        state = plain.restore(last, args=ocp.args.StandardRestore(small(0)))
        if step:
            plain.save(step, args=ocp.args.StandardSave(small(step)))
    return last, state


def newer_api(run, step):
    with v1.training.Checkpointer(run, cleanup_tmp_directories=True) as plain:
        last, state = plain.latest.step, v1.load(plain.latest.path, small(0))
        if step:
            plain.save(step, small(step))
    return last, state


@pytest.mark.parametrize("api", [older_api, newer_api])
def test_orbax_reads_a_run_in_place_and_changes_nothing(run, api):
    save(run, [10, 20, 22, 30], **EXACT_PATCHES)
    with rolling_back():
        save(run, [15, 16], start=10, offset=100, **EXACT_PATCHES)
    before = read_tree(run)
    last, state = api(run, None)
    assert last == 15 and read_tree(run) == before
    assert_same_bits(state, small(115))


@pytest.mark.parametrize("api", [older_api, newer_api])
def test_orbax_and_a_manager_take_turns(run, api):
    for step in 10, 30, 50:
        save(run, [step, step + 2], keep=1, **EXACT_PATCHES)
        last, state = api(run, step + 10)
        assert last == step
        assert_same_bits(state, small(step))
        assert_loads(run, step + 10, **EXACT_PATCHES)
    assert steps(run) == [20, 40, 50, 52, 60]  # Orbax's own stay.


def test_steps_of_orbaxs_are_set_aside_only_by_a_rollback(run):
    save(run, [10])
    older_api(run, 20)
    save(run, [30])
    assert steps(run) == [10, 20, 30]
    with rolling_back():
        save(run, [11], start=10)
    assert steps(run) == [10, 11]
    assert_loads(run, 11)


def test_orbax_may_delete_our_steps_in_its_turn(run):
    save(run, [10, 20, 30])
    with rolling_back():
        save(run, [15], start=10)
    older_api(run, 16, max_to_keep=1)
    assert_loads(run, 16)  # And not step 30, which is still set aside.
    save(run, [17])
    assert steps(run) == full_steps(run) == [16, 17]
