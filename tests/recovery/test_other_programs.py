"""What older releases of Orbax and Flax wrote. Nothing of it is dropped without a word."""

import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import runs
from disks import read_tree
from fixtures import make_orbax
from flax import serialization
from states import assert_same_bits, assert_same_types, make_mesh, put, small

import perturbax as px
from perturbax.recovery import export

FIXTURES = Path(make_orbax.__file__).parent
OLD_RUNS = [f"orbax-0.4.4/{name}" for name in ("manager", "standard", "aggregated", "mixed")]
OLD_RUNS += ["orbax-0.6.4/manager", "orbax-0.6.4/standard"]
SAVED = make_orbax.state


def resume(folder, template=None, **options):
    with px.Manager(folder) as manager:
        return manager.restore(small(0) if template is None else template, **options)


def orbax_saves(folder, steps, items=("default",), **options):
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as plain:
        for step in steps:
            trees = {name: small(step + n) for n, name in enumerate(items)}
            args = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
            plain.save(step, args=ocp.args.Composite(**args))


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    orbax_saves(folder := tmp_path_factory.mktemp("orbax"), [100, 200])
    return folder


@pytest.fixture
def run(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


@pytest.mark.parametrize("name", OLD_RUNS)
def test_runs_of_older_orbax_on_a_mesh(name):
    template, before = SAVED(0), read_tree(FIXTURES / name)
    template["params"]["w"] = put(template["params"]["w"], make_mesh(), "x", "y")
    for read in px.load, resume:
        state, report = read(FIXTURES / name, template)
        assert_same_bits(state, SAVED(7))
        assert_same_types(state, template)
        assert report.step == 7
        assert report.extra == ({"data": {"row": 5}} if "manager" in name else None)
        assert report.unused == ((".name",) if "mixed" in name else ())
    assert read_tree(FIXTURES / name) == before


@pytest.mark.parametrize("name", OLD_RUNS[:4])
def test_a_tree_that_is_described_only_in_msgpack(tmp_path, name):
    """As Orbax 0.4 writes with write_tree_metadata=False."""
    next(shutil.copytree(FIXTURES / name, tmp_path / "run").rglob("_METADATA")).unlink()
    assert_same_bits(resume(tmp_path / "run", SAVED(0))[0], SAVED(7))


def test_an_export_has_every_number_and_names_the_strings(tmp_path):
    with pytest.warns(UserWarning, match="left out: state.name"):
        export(FIXTURES / "orbax-0.4.4/mixed", tmp_path / "out", "orbax")
    found = ocp.StandardCheckpointer().restore(tmp_path / "out", SAVED(0) | {"name": None})
    assert_same_bits(found, SAVED(7) | {"name": None})
    with pytest.warns(UserWarning, match="left out: state.name"):
        assert px.load(FIXTURES / "orbax-0.4.4/mixed")[0]["rate"] == 0.7


@pytest.mark.parametrize("contents", [None, b"", b"\x81\xa4step\x07", b"\x82\xa3opt"])
def test_leaves_whose_msgpack_file_is_broken(tmp_path, contents):
    file = shutil.copytree(FIXTURES / "orbax-0.4.4/mixed", tmp_path / "run") / "7/checkpoint"
    file.unlink() if contents is None else file.write_bytes(contents)
    with pytest.raises(px.DamageError, match="run/7 cannot be read"):
        resume(tmp_path / "run", SAVED(0), allow_missing=True)


@pytest.mark.parametrize("name", ["checkpoint_100", "state_100.msgpack"])
def test_a_file_of_flaxs_loads_and_its_directory_is_not_fresh(tmp_path, name):
    (tmp_path / name).write_bytes(serialization.to_bytes(SAVED(7)))
    state, report = px.load(tmp_path / name, SAVED(0))
    assert_same_bits(state, SAVED(7))
    assert report.step == 100
    for read in px.load, resume:
        with pytest.raises(px.InputError, match=f"holds {name}, .* Pass it to `px.load`"):
            read(tmp_path)


def test_a_newer_file_of_flaxs_beside_orbaxs_steps_is_named(run):
    (run / "checkpoint_300").write_bytes(serialization.to_bytes(small(300)))
    with pytest.warns(UserWarning, match="Loaded .*/200, but .*/checkpoint_300"):
        resume(run)


def test_weights_in_a_new_runs_directory_are_named(tmp_path):
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes(small(1)))
    with pytest.warns(UserWarning, match="afresh .* holds flax_model.msgpack"):
        assert resume(tmp_path)[1].source == "fresh"


@pytest.mark.parametrize("lost", ["_METADATA", "manifest.ocdbt", "d", "ocdbt.process_0", ""])
def test_a_broken_newest_step_is_named(run, lost):
    path = run / "200/default" / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    if lost == "ocdbt.process_0":  # Small values lie in the joint database too.
        shutil.rmtree(run / "200/default/d")
    for read in px.load, resume:
        with pytest.warns(px.DamageWarning, match="step 100 .*run/200.* cannot be read"):
            assert_same_bits(read(run, small(0))[0], small(100))
    for arguments in {"directory": run, "step": 200}, {"directory": run / "200"}:
        with pytest.raises(px.DamageError, match="run/200.* cannot be read"):
            px.load(**arguments)
    shutil.rmtree(run / "100")
    with pytest.raises(px.DamageError, match="run/200.* cannot be read"):
        resume(run)


def test_an_item_that_the_template_lacks(tmp_path):
    orbax_saves(tmp_path, [1], ["model"])
    ocp.PyTreeCheckpointer().save(tmp_path / "1/optimizer", {"mu": np.ones(2)})
    with pytest.raises(px.InputError, match="allow_unused=True.*\n  state.optimizer.mu is in the"):
        resume(tmp_path)
    for state, report in resume(tmp_path, allow_unused=True), px.load(tmp_path, small(0)):
        assert_same_bits(state, small(1))
        assert report.unused == (".optimizer.mu",)
    (tmp_path / "1/optimizer/_METADATA").unlink()
    with pytest.raises(px.DamageError, match="optimizer/_METADATA"):
        resume(tmp_path)


def test_an_item_that_is_one_array(tmp_path):
    items = {"model": ocp.args.StandardSave(small(1)), "rng": ocp.args.ArraySave(np.arange(2))}
    with ocp.CheckpointManager(tmp_path) as plain:
        plain.save(1, args=ocp.args.Composite(**items))
    (tmp_path / "1/rng/_METADATA").unlink()  # Orbax 0.4 and 0.6 wrote none for it.
    assert px.load(tmp_path, small(0))[1].unused == (".rng",)
    state, _ = resume(tmp_path, {"model": small(0), "rng": np.zeros(2, int)})
    assert_same_bits(state, {"model": small(1), "rng": np.arange(2)})


@pytest.mark.parametrize("prefix", ["", "checkpoint_"])
def test_a_backup_with_a_date_is_never_a_step(run, prefix):
    for name in "backup_20260101", "old_2026_01_31", "run_20260101_120000", "copy_1767225600":
        shutil.copytree(run / "100", run / name)
    for step in "100", "200":
        (run / step).rename(run / f"{prefix}{step}")
    assert [save.step for save in px.history(run)] == [100, 200]
    assert_same_bits(resume(run)[0], small(200))
    for step in "100", "200":
        shutil.rmtree(run / f"{prefix}{step}")
    with pytest.raises(px.InputError, match="holds .*run_20260101_120000, which may be"):
        resume(run)


def test_a_step_that_only_looks_like_a_date(run):
    (run / "100").rename(run / "checkpoint_20260100")
    (run / "200").rename(run / "checkpoint_20260101")
    assert resume(run)[1].step == 20260101


def test_a_step_without_a_pytree_is_not_a_fresh_start(tmp_path):
    with ocp.CheckpointManager(tmp_path) as plain:
        plain.save(5, args=ocp.args.JsonSave({"row": 5}))
    with pytest.raises(px.InputError, match="holds 5, which may be a checkpoint"):
        resume(tmp_path)


NUMBERS = {
    "python": {"count": 2**40 + 1, "rate": 0.1, "seed": 2**31 + 5},
    "numpy": {"count": np.int64(2**40 + 1), "rate": np.float64(0.1), "seed": np.uint32(2**31 + 5)},
}


@pytest.mark.parametrize("kind", NUMBERS)
@pytest.mark.parametrize("source", ["full", "patches", "local", "Orbax", "Flax", "safetensors"])
def test_a_templates_python_number_is_never_wrapped_or_rounded(tmp_path, source, kind):
    saved, path, options = NUMBERS[kind] | {"w": small(1)["w"]}, tmp_path / "run", {}
    if source == "Orbax":
        ocp.PyTreeCheckpointer().save(path / "2", saved)
    elif source == "Flax":
        (path := tmp_path / "checkpoint_2").write_bytes(serialization.to_bytes(saved))
    else:
        if source == "patches":
            options = {"policy": px.checkpoint.delta(2), "patch_every": 1}
        if source == "local":
            options = {"local_dir": tmp_path / "local", "snapshot_every": 1}
        with runs.manager(path, **options) as manager:
            manager.save(1, jax.tree.map(lambda x: x * type(x)(0) if np.ndim(x) == 0 else x, saved))
            manager.save(3, saved, force=not options)
    if source == "safetensors":
        export(path, path := tmp_path / "out.safetensors", "safetensors")
    template = {"count": 0, "rate": 0.0, "seed": 0, "w": small(0)["w"]}
    if options:
        with runs.manager(path, **options) as manager:
            state, report = manager.restore(template)
        assert report.source == source
    else:
        state, _ = px.load(path, template)
    assert {name: np.asarray(state[name]).item() for name in NUMBERS[kind]} == NUMBERS["python"]


def test_a_cast_does_not_round_a_whole_number_into_a_python_float(tmp_path):
    (file := tmp_path / "checkpoint_1").write_bytes(
        serialization.to_bytes({"a": 2**53 + 1, "b": 3})
    )
    assert px.load(file, {"b": 0.0}, allow_cast=True)[0] == {"b": 3.0}
    with pytest.raises(px.InputError, match=f"holds {2**53 + 1}, which a float cannot"):
        px.load(file, {"a": 0.0}, allow_cast=True)
