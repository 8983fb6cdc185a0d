"""What any release wrote, this one opens. The fixtures are never changed to make a test pass."""

import os
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import xxhash
from fixtures.make import POLICIES, state
from jax.sharding import Mesh
from states import assert_same_bits

import perturbax as px
from perturbax.catalog import inspect_directory
from perturbax.experiments._journal import Journal
from perturbax.formats import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Three ranks saved these, and one restores them.
pytestmark = pytest.mark.filterwarnings("ignore:.*each had their own `extra`")


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "copy")


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:2]), ("hosts",))


@pytest.mark.parametrize("name", POLICIES)
def test_a_full_checkpoint_and_its_patches_open_and_the_run_goes_on(folder, mesh, name):
    assert not inspect_directory(folder / name).damage
    with px.Manager(folder / name, full_every=9, policy=POLICIES[name]) as manager:
        assert_same_bits(manager.restore(state(0, mesh), exact=True)[0], state(1, mesh))
        restored, report = manager.restore(state(0, mesh))
        assert (report.source, report.extras) == ("patches", ([0, 3], [1, 3], [2, 3]))
        expected = state(3, mesh)
        with np.load(folder / "replayed.npz") as replayed:
            for key in "params", "mu", "nu":
                expected[key] = replayed[f"{name}.{key}"].view(expected[key].dtype)
        assert_same_bits(restored, expected)
        manager.save(4, state(4, mesh))
        assert_same_bits(manager.restore(state(0, mesh))[0], state(4, mesh))


@pytest.mark.parametrize(("lost", "source"), [(None, "local"), (0, "checksums"), (2, "checksums")])
def test_snapshots_open_and_decode(folder, mesh, monkeypatch, lost, source):
    monkeypatch.setenv("PERTURBAX_HOST", "here")
    run = xxhash.xxh3_64_hexdigest(os.fsencode(folder / "delta"))
    ignore = shutil.ignore_patterns(f"*.rank{lost}")
    shutil.copytree(folder / "snapshots", folder / "local" / "here" / run, ignore=ignore)
    manager = px.Manager(folder / "delta", full_every=9, local_dir=folder / "local")
    restored, report = manager.restore(state(0, mesh))
    assert (report.step, report.source) == (3, source)
    assert_same_bits(restored, state(3, mesh))


def test_a_run_goes_on_in_todays_format_and_outgrows_the_old(folder, mesh):
    run, options = folder / "delta", {"full_every": 4, "policy": POLICIES["delta"], "keep": 1}
    with px.Manager(run, **options) as manager:
        manager.restore(state(0, mesh), step=1)
        with pytest.warns(UserWarning, match="rolls the run back"):
            manager.save(1, state(7, mesh))  # Into the folder that the old checkpoint has.
        manager.wait()
        reader = px.Manager(run, **options)
        assert_same_bits(reader.restore(state(0, mesh))[0], state(7, mesh))
        assert reader.restore(state(0, mesh), step=3)[1].extras == ([0, 3], [1, 3], [2, 3])
        manager.save(4, state(4, mesh))
    (claim,) = run.glob("commits/*.writer")
    left = [path for path in run.rglob("*") if path.is_file() and "full/4" not in str(path)]
    assert {path.name for path in left} == {"beacon", claim.name, f"{claim.stem}.2.full-4.commit"}


def test_plain_orbax_opens_the_full_checkpoint(folder, mesh):
    expected = state(1, mesh) | {"empty": None, "tokens": np.array(2**40 + 1)}
    with ocp.CheckpointManager(folder / "delta" / "full") as plain:
        assert_same_bits(plain.restore(1, args=ocp.args.StandardRestore(expected)), expected)


@pytest.mark.parametrize("pattern", ["full/**/*", "patches/**/*", "commits/*.commit"])
def test_damage_to_any_file_is_named(folder, mesh, pattern):
    for path in filter(Path.is_file, (folder / "delta").glob(pattern)):
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        assert any(str(path) in line for line in inspect_directory(folder / "delta").damage)
        path.write_bytes(data)


def test_a_journal_of_trials_opens(folder):
    assert Journal(folder / "trials.jsonl", {"seed": 0}).get("trial 0") == {"cost": 1.5}
