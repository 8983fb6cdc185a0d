"""Damage to any file never gives wrong values, and is always named."""

import contextlib
import re
import shutil
import stat
from pathlib import Path

import pytest
from runs import load, manager
from states import assert_same_bits, small

import perturbax as px
from perturbax.catalog import inspect_directory
from perturbax.formats import _seal

OPTIONS = {"full_every": 10, "policy": px.checkpoint.round_robin(1), "patch_every": 1}
DAMAGE = {
    "flip": lambda path, data: path.write_bytes(
        data[: (n := len(data) // 2)] + bytes([data[n] ^ 4]) + data[n + 1 :]
    ),
    "cut": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "delete": lambda path, data: path.unlink(),
}


def write(folder, steps, **options):
    with manager(folder, **OPTIONS | options) as writer:
        writer.restore(small(0))
        for step in steps:
            writer.save(step, small(step))
            writer.wait()


def restore(folder, **options):
    state, report = load(folder, **OPTIONS | options)
    assert_same_bits(state, small(report.step))
    return report


@contextlib.contextmanager
def damaged(path, how):
    data = path.read_bytes()
    DAMAGE[how](path, data)
    yield
    path.write_bytes(data)


def files(folder, *patterns):
    """Without the label, which a step needs only away from its record."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    found = [path for path in paths if path.is_file() and path.name != "_PERTURBAX"]
    assert found
    return found


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize(
    ("patterns", "step"),
    [
        (["10/**/*"], 9),
        (["commits/*.full-10.commit"], 10),
        (["patches/*/*-13", "commits/*.patch-13.commit"], 12),
        (["patches/*/*-14", "commits/*.patch-14.commit"], 13),
    ],
)
def test_the_newest_intact_state_comes_back(tmp_path, how, patterns, step):
    write(tmp_path, range(7, 15))
    for path in files(tmp_path, *patterns):
        with damaged(path, how), pytest.warns(px.DamageWarning, match=re.escape(str(path))):
            assert restore(tmp_path).step == step


@pytest.mark.parametrize("how", DAMAGE)
def test_damage_is_never_a_fresh_start(tmp_path, how):
    write(tmp_path, [1])
    for path in files(tmp_path, "1/**/*"):
        with damaged(path, how), pytest.raises(px.DamageError, match=re.escape(str(path))):
            restore(tmp_path)


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_label_costs_nothing_and_is_mended(tmp_path, how):
    write(tmp_path, [9, 10], keep=2)
    DAMAGE[how](label := tmp_path / "10/_PERTURBAX", data := label.read_bytes())
    assert restore(tmp_path).step == 10
    assert how == "delete" or str(label) in inspect_directory(tmp_path).damage[0]
    write(tmp_path, [20], keep=2)
    assert label.read_bytes() == data


def test_a_step_with_neither_its_record_nor_its_label_intact_is_named(tmp_path):
    write(tmp_path, [1])
    for path in *files(tmp_path, "commits/*.commit"), tmp_path / "1/_PERTURBAX":
        DAMAGE["flip"](path, path.read_bytes())
    with pytest.raises(px.DamageError, match="commit does not match.*_PERTURBAX does not match"):
        restore(tmp_path)


def test_a_flip_in_a_file_too_large_to_be_read_twice(tmp_path):
    state = {str(n): small(n)["w"] for n in range(16)}
    with manager(tmp_path) as writer:
        writer.save(1, state)
    path = max(files(tmp_path, "1/**/*"), key=lambda path: path.stat().st_size)
    assert path.stat().st_size > 2**16
    with damaged(path, "flip"), pytest.raises(px.DamageError, match=re.escape(str(path))):
        px.load(tmp_path, state)


def test_the_run_goes_on_after_damage_and_clears_it(tmp_path):
    write(tmp_path, [9, 10, 11])
    files(tmp_path, "10/default/_METADATA")[0].unlink()
    with pytest.warns(px.DamageWarning):
        write(tmp_path, [10, 11, 12])
    assert restore(tmp_path).step == 12


def test_a_newer_format_is_refused_not_skipped(tmp_path, monkeypatch):
    write(tmp_path, [1])
    with monkeypatch.context() as patched:
        patched.setattr(_seal, "FORMAT", 4)
        write(tmp_path / "newer", [1])
    with pytest.raises(px.StorageError, match="format 4.*Upgrade perturbax"):
        restore(tmp_path / "newer")


def test_one_host_recovers_from_its_snapshots(tmp_path):
    local = {"local_dir": tmp_path / "local", "patch_every": 5}
    write(tmp_path / "run", range(1, 9), **local)
    report = restore(tmp_path / "run", **local)
    assert (report.step, report.source, report.lost_hosts) == (8, "local", ())
    snapshots = files(tmp_path, "local/**/*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in snapshots] == [0o600] * 2
    for how in "flip", "cut":
        newest = max(snapshots)
        with damaged(newest, how), pytest.warns(px.DamageWarning, match=re.escape(newest.name)):
            assert restore(tmp_path / "run", **local).step == 7


def test_another_runs_snapshots_are_never_loaded(tmp_path):
    local = {"local_dir": tmp_path / "local"}
    write(tmp_path / "run", [1, 2, 3], **local)
    assert restore(tmp_path / "other", **local).source == "fresh"
    shutil.rmtree(tmp_path / "run")  # A new run at the same path is another run too.
    assert restore(tmp_path / "run", **local).source == "fresh"
    write(tmp_path / "run", [1], **local)
    assert restore(tmp_path / "run", **local).step == 1
    assert len(files(tmp_path, "local/**/*")) == 1


def test_snapshots_of_an_abandoned_future_are_never_loaded(tmp_path):
    local = {"local_dir": tmp_path / "local"}
    write(tmp_path / "run", range(9, 14), **local)
    with manager(tmp_path / "run", **OPTIONS) as writer:
        writer.restore(small(0), step=9)
        with pytest.warns(UserWarning, match="rolls the run back"):
            writer.save(10, small(10))
        for step in range(11, 15):
            writer.save(step, small(step))
    report = restore(tmp_path / "run", **local)  # The old step 13 is exact, and only one behind.
    assert (report.step, report.source) == (14, "patches")


def test_too_little_room_is_found_at_the_start(tmp_path, monkeypatch):
    usage = shutil.disk_usage(Path("/"))._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(px.StorageError, match="need 32,768 bytes .* room for 1,000"):
        restore(tmp_path, local_dir=tmp_path / "local")


def test_tolerating_more_hosts_than_there_are_warns(tmp_path):
    with pytest.warns(UserWarning, match="tolerate=2 needs 3 hosts, and this job has 1"):
        restore(tmp_path, local_dir=tmp_path / "local", tolerate=2)
