"""A writer that dies at any point loses no commit, and a long run takes no more room."""

import gc
import os

import jax
import pytest
from disks import (
    LAST_OF_A_FULL,
    before_each_change,
    before_writes,
    no_space,
    read_tree,
    write_tree,
)
from runs import full_steps, load, manager, pass_time
from states import assert_same_bits, small

import perturbax as px
from perturbax.storage import Folder

OPTIONS = {"full_every": 4, "policy": px.checkpoint.round_robin(1), "patch_every": 1, "keep": 1}


def test_the_last_commit_loads_whenever_the_writer_dies(tmp_path):
    # A chain, a clean-up, then a rollback into a folder that is taken.
    saves = [(2, 2), (3, 3), (4, 4), (5, 5), (4, 104)]
    done, images = [], []

    def note():
        if (image := (len(done), read_tree(tmp_path))) not in images[-1:]:
            images.append(image)

    warning = pytest.warns(UserWarning, match="rolls the run back")
    with warning, before_each_change(note), manager(tmp_path, **OPTIONS) as writer:
        for step, value in saves:
            writer.save(step, small(value), extra=value)
            writer.wait()
            done.append(value)
    assert len(images) > 60
    seen = []
    for num_done, files in images:
        write_tree(tmp_path, files)
        steps = [int(path.stem.rpartition("-")[2]) for path in tmp_path.glob("commits/*.commit")]
        state, report = load(tmp_path, **OPTIONS)
        if report.source == "full" and report.step + 1 in steps and report.extra < 100:
            state, report = load(tmp_path, step=report.step + 1, **OPTIONS)  # It prefers exact.
        value = report.extra or 0
        assert value in [0, *done][num_done : num_done + 2]
        assert_same_bits(state, small(value))
        seen.append(value)
    assert seen == sorted(seen) and set(seen) == {0, *done}


def test_a_restart_pushes_out_no_checkpoint_wherever_the_last_one_was_cut_short(tmp_path):
    options, images = OPTIONS | {"keep": 2}, []

    def note():
        if (image := read_tree(tmp_path)) not in images[-1:]:
            images.append(image)

    with manager(tmp_path, **options) as writer:
        for step in 4, 8, 11:
            writer.save(step, small(step))
            writer.wait()
        with before_each_change(note):
            writer.save(12, small(12))
            writer.wait()
    assert len(images) > 15
    for files in images:
        write_tree(tmp_path, files)
        with manager(tmp_path, **options) as writer:
            _, report = writer.restore(small(0))
            for step in range(report.step + 1, 16):
                writer.save(step, small(step))
                writer.wait()
        assert full_steps(tmp_path) == [8, 12]
        assert not list(tmp_path.glob("spare/*/*"))


@pytest.mark.filterwarnings("ignore:Saving step")
def test_without_renames_a_marked_step_is_whole_and_the_next_job_clears_up(tmp_path, monkeypatch):
    """A folder stands in for a bucket, so that the writer can die at every change."""
    monkeypatch.setattr(Folder, "can_move", False)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    images = []

    def note():
        if (image := read_tree(tmp_path)) not in images[-1:]:
            images.append(image)

    with manager(tmp_path, keep=1) as writer:
        writer.save(10, small(10), extra=10)
        writer.wait()
        with before_each_change(note):
            for step, value in (20, 20), (20, 120):  # A removal, and then a replacement.
                writer.save(step, small(value), extra=value, force=True)
                writer.wait()
    assert len(images) > 40
    pass_time(monkeypatch, 3601)
    seen = []
    for files in images:
        write_tree(tmp_path, files)
        for step in (marker.parent for marker in tmp_path.glob("*/commit_success.txt")):
            name = (step / "_PERTURBAX").read_text().partition("\n")[0]
            view = read_tree(copies := step / "default/perturbax" / name / "view")
            assert view and all(files[x.replace(str(copies), str(step))] == view[x] for x in view)
        with manager(tmp_path, keep=1) as writer:
            state, report = writer.restore(small(0))
            assert_same_bits(state, small(report.extra))
            seen.append(report.extra)
            writer.save(30, small(30))
        assert {*os.listdir(tmp_path)} - {"incidents"} == {"30", "commits"}
    assert seen == sorted(seen) and set(seen) == {10, 20, 120}


def test_a_job_that_always_dies_in_its_first_save_fills_no_disk(tmp_path, monkeypatch):
    before_writes(LAST_OF_A_FULL, no_space, monkeypatch.setattr)
    for step in range(1, 5):
        with pytest.raises(px.StorageError), manager(tmp_path) as writer:
            writer.save(step, small(step))
    assert [name.rpartition(".")[2] for name in os.listdir(tmp_path / "spare")] == ["full-4"]


def test_a_hundred_saves_hold_no_more_arrays_or_files_than_twenty(tmp_path):
    def usage():
        writer.wait()
        gc.collect()
        return len(jax.live_arrays()), len(read_tree(tmp_path)), len(os.listdir("/dev/fd"))

    options = OPTIONS | {"full_every": 20, "patch_every": 2, "local_dir": tmp_path / "local"}
    options |= {"snapshot_every": 2}  # An automatic one may have taken fewer by step 20.
    with px.Manager(tmp_path / "run", **options) as writer:
        usages = []
        for step in range(1, 101):
            writer.save(step, small(step))
            usages += [usage()] if step in (20, 100) else []
    assert all(late <= early for early, late in zip(*usages, strict=True)), usages
