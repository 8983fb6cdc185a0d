"""Loading and exporting in every kind of directory."""

import pytest
from buckets.runs import PATCHES, copy, save
from states import assert_same_bits, small

import perturbax as px
from perturbax.runtime import export


def test_loading_a_run_a_checkpoint_and_an_export(root):
    save(run := f"{root}/run", [1, 2, 3], **PATCHES)
    assert [x.kind for x in px.history(run)] == ["full", "patch", "patch"]
    copy(f"{run}/full/1", f"{root}/best")
    export(run, f"{root}/out", "orbax", step=2)
    for name, step in {"run": 3, "run/full/1": 1, "best": 1, "out": 2}.items():
        state, report = px.load(f"{root}/{name}", {"w": small(0)["w"]}, exact=False)
        assert report.step == px.history(f"{root}/{name}")[-1].step == step
        assert_same_bits(state["w"], small(step)["w"])
    with pytest.raises(px.InputError, match="replaces nothing"):
        export(run, f"{root}/out", "orbax")
    with pytest.raises(px.InputError, match="Nothing was saved"):
        px.load(f"{root}/typo")
