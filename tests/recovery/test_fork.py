"""`px.fork`: a new run that owes nothing to the old one."""

import os
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import runs
from disks import PACK, before_writes, no_space, read_tree
from fixtures import make, make_orbax
from orbax.checkpoint import v1
from states import assert_same_bits, assert_same_types, make_mesh, small, zoo
from typer.testing import CliRunner

import perturbax as px
from perturbax.catalog import inspect_directory
from perturbax.cli._app import app

FIXTURES = Path(make.__file__).parent
PATCHES = {"policy": px.checkpoint.delta(2), "patch_every": 1}


class Position:
    """An item that is no pytree, as an iterator is."""

    def __init__(self, row):
        self.row = row

    async def save(self, directory):
        return self._write(await directory.await_creation(), self.row)

    async def load(self, directory):
        return self._read(directory)

    async def _write(self, folder, row):
        (folder / "row").write_text(str(row))

    async def _read(self, folder):
        self.row = int((folder / "row").read_text())


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    """Full checkpoints at 1 and 10, and an approximate patch at 11."""
    with runs.manager(folder := tmp_path_factory.mktemp("fork"), **PATCHES) as manager:
        for step in 1, 10, 11:
            manager.save(step, small(step, make_mesh()), extra=[step], metrics={"loss": 1 / step})
            manager.wait()
    return folder


@pytest.fixture
def run(shared_run, tmp_path):
    return shutil.copytree(shared_run, tmp_path / "run")


@pytest.mark.parametrize(("step", "found"), [(None, 10), (1, 1), (11, 11)])
def test_the_new_run_goes_on_without_the_old_one(run, tmp_path, step, found):
    expected, before = px.load(run, small(0), step=found, exact=False)[0], read_tree(run)
    report = px.fork(run, new := tmp_path / "new", step)
    assert (report.step, report.exact) == (found, found != 11)
    assert read_tree(run) == before
    shutil.rmtree(run)

    (save,) = px.history(new)
    assert (save.step, save.kind, save.metrics) == (found, "full", {"loss": 1 / found})
    assert not inspect_directory(new).damage
    with ocp.CheckpointManager(new) as plain:
        assert_same_bits(plain.restore(found, args=ocp.args.StandardRestore(small(0))), expected)
    with px.Manager(new, **PATCHES) as manager:
        state, report = manager.restore(small(0))
        assert_same_bits(state, expected)
        assert (report.step, report.extra, report.ever_approximate) == (found, [found], found == 11)
        manager.save(found + 1, small(50))
    assert [save.step for save in px.history(new)] == [found, found + 1]


def test_every_kind_of_leaf_from_one_checkpoints_folder(tmp_path):
    saved = zoo(1, make_mesh()) | {"own": px.PerHost(np.arange(3))}
    with px.Manager(tmp_path / "run") as manager:
        manager.save(1, saved)
    px.fork(tmp_path / "run/1", tmp_path / "new")
    state, _ = px.load(
        tmp_path / "new", zoo(0, make_mesh()) | {"own": px.PerHost(np.zeros(3, int))}
    )
    assert_same_bits(state, saved)
    assert_same_types(state, saved)


def test_a_step_that_a_rollback_set_aside(run, tmp_path):
    with pytest.warns(UserWarning, match="rolls"):
        runs.save(run, [2], start=1)
    px.fork(run, tmp_path / "new", 10)
    runs.assert_loads(tmp_path / "new", 10)


@pytest.mark.parametrize("version", [1, 2])
def test_three_ranks_of_an_earlier_format_keep_their_extras(tmp_path, version):
    old = FIXTURES / f"format-{version}" / "delta"
    px.fork(old, tmp_path, 3)
    (state, report), (expected, was) = px.load(tmp_path), px.load(old, exact=False)
    assert_same_bits(state, expected)
    assert report.extras == was.extras and len(set(map(str, report.extras))) == 3
    assert not inspect_directory(tmp_path).damage
    np.testing.assert_array_equal(v1.load(tmp_path / "3")["params"], expected["params"])


def test_a_checkpointers_items_strings_and_metadata(tmp_path):
    def items(step):
        model = {"layers": [small(step), "relu"], "none": None}
        return {"model": model, "opt": small(step + 1), "names": {"a": "b"}, "data": Position(step)}

    when = v1.training.save_decision_policies.FixedIntervalPolicy(10)
    options = {"save_decision_policy": when, "policy": px.checkpoint.lossless(), "patch_every": 1}
    with px.Checkpointer(tmp_path / "run", **options) as checkpointer:
        for step in 10, 11, 20:
            notes = {"metrics": {"loss": step}, "custom_metadata": {"by": "me"}}
            checkpointer.save_checkpointables(step, items(step), **notes)
            if step == 11:
                checkpointer.wait()
                with pytest.warns(UserWarning, match=r"items \['data'\] have no folders"):
                    assert px.fork(tmp_path / "run", tmp_path / "11").source == "patches"
    px.fork(tmp_path / "run", tmp_path / "20")
    for step, kind in (11, px.Checkpointer), (20, px.Checkpointer), (20, v1.training.Checkpointer):
        with kind(tmp_path / str(step)) as checkpointer:
            found = checkpointer.load_checkpointables(step, items(0))
            assert checkpointer.metadata(step).metrics == {"loss": step}
            assert checkpointer.metadata(step).custom_metadata == {"by": "me"}
        assert found.pop("data").row == step
        assert_same_bits(found, {name: items(step)[name] for name in found})


def test_a_run_of_older_orbax(tmp_path):
    px.fork(FIXTURES / "orbax-0.4.4/manager", tmp_path)
    with px.Manager(tmp_path) as manager:
        state, report = manager.restore(make_orbax.state(0))
    assert_same_bits(state, make_orbax.state(7))
    assert (report.step, report.extra) == (7, {"data": {"row": 5}})


def test_damage_is_not_copied(run, tmp_path):
    (pack,) = run.glob("10/default/ocdbt.process_0/*/d/*")
    pack.write_bytes(bytes(pack.stat().st_size))
    with pytest.raises(px.DamageError, match="does not match its digest"):
        px.fork(run, tmp_path / "new", 10)
    assert os.listdir(tmp_path) == ["run"]
    with pytest.warns(px.DamageWarning, match="does not match its digest"):
        assert px.fork(run, tmp_path / "new").step == 1
    runs.assert_loads(tmp_path / "new", 1)


def test_a_full_disk_leaves_nothing(run, tmp_path, monkeypatch):
    before_writes(PACK, no_space, monkeypatch.setattr)
    with pytest.raises(px.StorageError, match="Could not copy .* No space left"):
        px.fork(run, tmp_path / "new")
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    ("source", "target", "step", "message"),
    [
        ("run", "run", None, "replaces nothing"),
        ("run", "run/20", None, "a part of the run"),
        ("run", "new", 5, "Steps that can: 1, 10, 11"),
        ("run", "new", -1, "step"),
        ("typo", "new", None, "Nothing was saved"),
        ("checkpoint_1", "new", None, "a file of weights"),
    ],
)
def test_mistakes(run, tmp_path, source, target, step, message):
    (tmp_path / "checkpoint_1").write_bytes(b"\x81\xa1a\x01")
    before = read_tree(tmp_path)
    with pytest.raises(px.InputError, match=message):
        px.fork(tmp_path / source, tmp_path / target, step)
    assert read_tree(tmp_path) == before


def test_the_command(run, tmp_path):
    result = CliRunner().invoke(app, ["fork", str(run), str(tmp_path / "new"), "--step", "1"])
    assert (result.exit_code, result.output[:23]) == (0, "Forked step 1 from full")
    runs.assert_loads(tmp_path / "new", 1)
