"""What any release wrote, this one opens. The fixtures are never changed to make a test pass."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import xxhash
from disks import read_tree
from fixtures import make_healed
from fixtures.make import POLICIES, state
from jax.sharding import Mesh
from runs import Killed, full_steps, pass_time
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


def steps_in(run):
    """The folder in which Orbax finds the fixture's step."""
    return run / "full" if (run / "full").exists() else run


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:2]), ("hosts",))


@pytest.mark.parametrize("name", POLICIES)
def test_a_full_checkpoint_and_its_patches_open_and_the_run_goes_on(folder, mesh, name):
    assert not inspect_directory(folder / name).damage
    with Killed(folder / name, full_every=9, policy=POLICIES[name]) as manager:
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


def test_a_run_goes_on_in_todays_format_and_outgrows_the_old(folder, mesh, monkeypatch):
    run, options = folder / "delta", {"full_every": 4, "policy": POLICIES["delta"], "keep": 1}
    with px.Manager(run, **options) as manager:
        manager.restore(state(0, mesh), step=1)
        with pytest.warns(UserWarning, match="rolls the run back"):
            manager.save(1, state(7, mesh))  # The step that the old checkpoint has.
        manager.wait()
        with px.Manager(run, **options) as reader:
            assert_same_bits(reader.restore(state(0, mesh))[0], state(7, mesh))
            assert reader.restore(state(0, mesh), step=3)[1].extras == ([0, 3], [1, 3], [2, 3])
        pass_time(monkeypatch, 3601)
        manager.save(4, state(4, mesh))
    (claim,) = run.glob("commits/*.writer")
    files = (x for x in run.rglob("*") if x.is_file())
    left = [x for x in files if x.relative_to(run).parts[0] not in ("4", "incidents")]
    assert {path.name for path in left} == {"beacon", claim.name, f"{claim.stem}.2.full-4.commit"}


def go_on(run, mesh, steps, **options):
    """Returns the steps of the full checkpoints that are then in the run."""
    with px.Manager(run, full_every=10, **options) as manager:
        manager.restore(state(0, mesh), exact=True)
        for step in steps:
            manager.save(step, state(step, mesh))
    return [save.step for save in px.history(run, aside=True) if save.kind == "full"]


rolls_back = pytest.mark.filterwarnings("ignore:Saving step")  # It passes over the patches.


@rolls_back
def test_keep_removes_an_old_step_in_its_turn(folder, mesh, monkeypatch):
    run = folder / "delta"
    old = steps_in(run) / "1"
    assert go_on(run, mesh, [10], keep=2) == [1, 10]
    pass_time(monkeypatch, 3601)
    assert go_on(run, mesh, [10], keep=2) == [1, 10]
    assert_same_bits(px.load(run, state(0, mesh), step=1)[0], state(1, mesh))
    assert go_on(run, mesh, [20], keep=2) == full_steps(run) == [10, 20]
    assert not old.exists() and {*os.listdir(run)} == {"10", "20", "commits", "incidents"}


@rolls_back
@pytest.mark.parametrize("folder", [1, 2], indirect=True)
def test_without_keep_what_an_older_release_left_stays(folder, mesh, monkeypatch):
    before = read_tree(folder / "delta/full")
    go_on(folder / "delta", mesh, [10])
    pass_time(monkeypatch, 3601)
    assert go_on(folder / "delta", mesh, [20, 30]) == [1, 10, 20, 30]
    assert read_tree(folder / "delta/full") == before


@rolls_back
@pytest.mark.parametrize("how", ["step", "all", "record"])
@pytest.mark.parametrize("folder", [1, 2], indirect=True)
def test_an_old_step_behind_a_link_or_with_a_damaged_record_stays(folder, mesh, monkeypatch, how):
    run = folder / "delta"
    before = read_tree(run / "full/1")
    go_on(run, mesh, [10], keep=2)
    if how == "record":
        next(run.glob("commits/*full-1.commit")).write_bytes(b"?")
    else:
        place = run / {"step": "full/1", "all": "full"}[how]
        place.symlink_to(shutil.move(place, folder / "elsewhere"))
    pass_time(monkeypatch, 3601)
    with pytest.warns(px.DamageWarning) if how == "record" else contextlib.nullcontext():
        go_on(run, mesh, [20], keep=1)
    assert read_tree(run / "full/1") == before and full_steps(run) == [20]


@pytest.mark.parametrize("folder", [1, 2], indirect=True)
def test_old_steps_on_a_disk_that_is_not_mounted_are_no_fresh_start(folder, mesh):
    shutil.rmtree(run := folder / "delta/full")
    shutil.rmtree(folder / "delta/patches")
    for record in folder.glob("delta/commits/*patch*"):
        record.unlink()
    run.symlink_to(folder / "unmounted")
    with pytest.raises(px.DamageError, match="full/1"):
        go_on(folder / "delta", mesh, [])


@pytest.mark.parametrize("folder", [2], indirect=True)
def test_the_metrics_that_format_2_kept_apart_are_read_and_removed(folder, mesh):
    (record,) = (run := folder / "delta").glob("commits/*full-1.commit")
    fields = json.loads(record.read_bytes()[17:])
    for n in 1, 2:
        stamp = fields["stamp"] | {"measured": json.dumps({"loss": n})}
        text = json.dumps({"format": 2, "name": fields["name"], "stamp": stamp}).encode()
        sealed = xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text
        record.with_suffix(f".metrics{n}").write_bytes(sealed)
    record.with_suffix(".metrics3").touch()  # As after a crash.
    assert px.history(run)[0].metrics == {"loss": 2}
    with px.Manager(run, full_every=10, keep=1) as manager:
        manager.save(10, state(10, mesh))
    assert not list(run.glob("commits/*.metrics*"))


def test_plain_orbax_opens_the_full_checkpoint(folder, mesh):
    expected = state(1, mesh) | {"empty": None, "tokens": np.array(2**40 + 1)}
    with ocp.CheckpointManager(steps_in(folder / "delta")) as plain:
        assert_same_bits(plain.restore(1, args=ocp.args.StandardRestore(expected)), expected)


@pytest.mark.parametrize("pattern", ["**/1/**/*", "patches/**/*", "commits/*.commit"])
def test_damage_to_any_file_is_named(folder, mesh, pattern):
    paths = list(filter(Path.is_file, (folder / "delta").glob(pattern)))
    assert paths
    for path in paths:
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        assert any(str(path) in line for line in inspect_directory(folder / "delta").damage)
        path.write_bytes(data)


def test_a_journal_of_trials_opens(folder):
    assert Journal(folder / "trials.jsonl", {"seed": 0}).get("trial 0") == {"cost": 1.5}


def test_a_healed_run_of_sliced_replicas_keeps_its_skips_and_incidents(tmp_path):
    run = shutil.copytree(FIXTURES / "healed-3", tmp_path / "copy")
    found = [(x.kind, x.step, x.steps_lost) for x in px.incidents(run)]
    assert found == [("rollback", 50, 1), ("rollback", 50, 9), ("skip", 42, 41)]
    with Killed(run, watch="loss") as manager:
        restored, report = manager.restore(make_healed.state(0))
        assert (report.step, report.source) == (101, "patches")
        assert_same_bits(restored, make_healed.state(101))
        assert [step for step in range(200) if manager.skips(step)] == list(range(42, 83))
