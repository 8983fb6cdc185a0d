"""`perturbax prune` deletes what it showed, only when told to, and ousts no job by accident."""

import re
import shutil

import orbax.checkpoint as ocp
import pytest
import runs
from disks import LAST_OF_A_FULL, before_writes, read_tree
from states import small
from typer.testing import CliRunner

import perturbax as px
from perturbax.catalog import inspect_directory, plan_pruning
from perturbax.cli._app import app


def prune(*arguments):
    return CliRunner().invoke(app, ["prune", *map(str, arguments)], catch_exceptions=False).output


def verdicts(output):
    rows = [re.split(r" *│ *", line)[1:-1] for line in output.split("\n") if "│" in line]
    return {(row[1] if "/" in row[0] else int(row[0])): tuple(row[3:]) for row in rows}


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    with px.Manager(folder := tmp_path_factory.mktemp("prune"), full_every=10) as manager:
        for step in 10, 20, 30, 40:
            manager.save(step, small(step))
    return folder


@pytest.fixture
def run(shared_run, tmp_path):
    return shutil.copytree(shared_run, tmp_path / "run")


def test_it_shows_first_and_then_deletes_just_that(run):
    ocp.PyTreeCheckpointer().save(run / "5", small(5))
    (run / "10/notes.txt").write_text("mine")
    before = read_tree(run)
    assert "nothing to delete" in prune(run, "--yes")
    output = prune(run, "--keep", 2)
    assert verdicts(output) == {
        5: ("stays", "was not written by this run"),
        **dict.fromkeys([10, 20], ("goes", "has newer ones")),
        **dict.fromkeys([30, 40], ("stays", "is one of the newest 2 that fell due or were forced")),
    }
    assert "Add --yes" in output and read_tree(run) == before

    assert "Deleted 2" in prune(run, "--keep", 2, "--yes")
    assert [save.step for save in px.history(run)] == [5, 30, 40]
    assert list(read_tree(run / "10").values()) == [b"mine"] and not (run / "20").exists()
    assert not inspect_directory(run).damage
    assert "Deleted 1" in prune(run, "--keep", 1, "--yes")
    runs.assert_loads(run, 40)


def test_a_step_behind_a_link_stays(run, tmp_path):
    (run / "10").rename(moved := tmp_path / "moved")
    (run / "10").symlink_to(moved)
    before = read_tree(moved)
    assert verdicts(prune(run, "--keep", 1, "--yes"))[10] == ("stays", "is behind a link")
    assert read_tree(moved) == before and runs.full_steps(run) == [10, 40]


@pytest.mark.parametrize(("step", "force"), [(40, False), (40, True), (41, True)])
def test_a_live_job_is_ousted_only_on_request(run, step, force):
    with runs.manager(run) as manager:
        manager.restore(small(0))
        manager.save(step, small(step), force=force)
        manager.wait()
        before = read_tree(run)
        assert "may still be running" in prune(run, "--keep", 1)
        with pytest.raises(px.InputError, match="may still be running.* --take-over"):
            prune(run, "--keep", 1, "--yes")
        assert read_tree(run) == before
        manager.save(50, small(50))
        manager.wait()

        prune(run, "--keep", 1, "--yes", "--take-over")
        with pytest.raises(px.SupersededError):
            manager.save(60, small(60))
            manager.wait()
    assert runs.full_steps(run) == [50]


def test_a_job_that_has_only_restored_goes_on(run):
    with px.Manager(run, full_every=10) as manager:
        manager.restore(small(0))
        prune(run, "--keep", 1, "--yes")
        manager.save(50, small(50))
    assert runs.full_steps(run) == [40, 50]


def test_a_job_that_saves_after_the_verdicts_stops_the_pruning(run):
    pruning = plan_pruning(run, 1)
    runs.save(run, [50])
    with pytest.raises(px.SupersededError):
        pruning.carry_out(take_over=True)
    assert runs.full_steps(run) == [10, 20, 30, 40, 50]


def test_what_a_killed_job_left_unfinished_goes(run, tmp_path, monkeypatch):
    before_writes(
        LAST_OF_A_FULL, lambda: shutil.copytree(run, tmp_path / "killed"), monkeypatch.setattr
    )
    runs.save(run, [50])
    killed = tmp_path / "killed"
    assert list(killed.glob("spare/*-50"))
    assert verdicts(prune(killed, "--yes", "--take-over"))[50] == ("goes", "was not finished")
    assert not list(killed.rglob("*-50*")) and not inspect_directory(killed).damage
    runs.assert_loads(killed, 40)


def test_nothing_goes_if_the_newest_is_damaged(run):
    next(run.glob("40/default/ocdbt.process_0/*/d/*")).unlink()
    with pytest.raises(px.DamageError, match="Nothing is deleted .* is missing"):
        prune(run, "--keep", 1, "--yes")
    assert runs.full_steps(run) == [10, 20, 30, 40]


def test_the_snapshots_of_a_run_that_is_gone(tmp_path):
    local, gone, alive = tmp_path / "local", tmp_path / "gone", tmp_path / "alive"
    runs.save(alive, [1, 2], local_dir=local, snapshot_every=1)
    kept = read_tree(local)
    runs.save(gone, [1, 2], local_dir=local, snapshot_every=1)
    shutil.rmtree(gone)
    shutil.copytree(local, tmp_path / "elsewhere")
    (local / "link").symlink_to(next((tmp_path / "elsewhere").iterdir()))
    before = read_tree(tmp_path)
    assert verdicts(prune("--local-dir", local)) == {
        str(alive): ("stays", "is of a run that exists"),
        str(gone): ("goes", "is of a run that is gone"),
    }
    assert read_tree(tmp_path) == before
    prune("--local-dir", local, "--yes")
    assert read_tree(local) == kept
    assert all(str(local) in path for path in before.keys() - read_tree(tmp_path).keys())
    assert runs.assert_loads(alive, 2, local_dir=local).source == "local"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Pass the directory of a run"),
        (["typo"], "Nothing was saved"),
        (["run/10"], "is one checkpoint"),
        (["--local-dir", "typo"], "typo is not a directory"),
    ],
)
def test_mistakes(run, monkeypatch, arguments, message):
    monkeypatch.chdir(run.parent)
    with pytest.raises(px.InputError, match=message):
        prune(*arguments)
