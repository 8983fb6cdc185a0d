"""Loading, exporting, forking and pruning in every kind of directory."""

from pathlib import Path

import numpy as np
import pytest
from buckets.runs import PATCHES, copy, save
from fixtures import make_orbax
from safetensors.numpy import save as to_safetensors
from states import assert_same_bits, make_mesh, small

import perturbax as px
from perturbax.catalog import inspect_directory, plan_pruning
from perturbax.recovery import export
from perturbax.storage import open_store


def test_loading_a_run_a_checkpoint_and_an_export(root):
    save(run := f"{root}/run", [1, 2, 3], **PATCHES)
    assert [x.kind for x in px.history(run)] == ["full", "patch", "patch"]
    copy(f"{run}/1", f"{root}/best")
    export(run, f"{root}/out", "orbax", step=2)
    for name, step in {"run": 3, "run/1": 1, "best": 1, "out": 2}.items():
        state, report = px.load(f"{root}/{name}", {"w": small(0)["w"]}, exact=False)
        assert report.step == px.history(f"{root}/{name}")[-1].step == step
        assert_same_bits(state["w"], small(step)["w"])
    with pytest.raises(px.InputError, match="replaces nothing"):
        export(run, f"{root}/out", "orbax")
    with pytest.raises(px.InputError, match="Nothing was saved"):
        px.load(f"{root}/typo")


def test_forking_to_a_disk_and_back_and_pruning(root, tmp_path):
    save(f"{root}/run", [1, 2], **PATCHES)
    px.fork(f"{root}/run", tmp_path / "local", 2)
    px.fork(tmp_path / "local", new := f"{root}/new")
    px.fork(new, tmp_path / "again", 2)
    for directory in f"{new}/2", tmp_path / "again":
        state, report = px.load(directory, small(0))
        assert_same_bits(state, small(2))
        assert (report.step, report.extra) == (2, 2)
    save(new, [10], restore=True)
    plan_pruning(new, 1).carry_out(take_over=True)
    assert not open_store(new).files("2/")
    info = inspect_directory(new)
    assert ([x.step for x in info.saves], info.damage) == ([10], [])


def test_forking_a_run_of_older_orbax(root):
    px.fork(Path(make_orbax.__file__).with_name("orbax-0.4.4") / "mixed", root)
    assert_same_bits(px.load(root, make_orbax.state(0))[0], make_orbax.state(7))


def test_safetensors(root):
    open_store(root).write("model.safetensors", to_safetensors({"w": np.asarray(small(1)["w"])}))
    for path in root, f"{root}/model.safetensors":
        state, _ = px.load(path, {"w": small(0, make_mesh())["w"]})
        assert_same_bits(state["w"], small(1)["w"])
