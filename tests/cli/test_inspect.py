import json
import re
import time

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1
from states import small
from typer.testing import CliRunner

import perturbax as px
from perturbax.cli._app import app


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "run"
    with px.Manager(folder, full_every=10, policy=px.checkpoint.delta(2), patch_every=2) as manager:
        for step in range(5, 17):
            manager.save(step, small(step))
    return folder.rename(tmp_path / "[bold]run")


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def size(*folders):
    return sum(p.stat().st_size for folder in folders for p in folder.rglob("*") if p.is_file())


def test_a_sound_run(run):
    result = inspect(run)
    assert result.exit_code == 0
    for line in "Exact restore: step 10.", "with a policy: step 16.", "No damage found.":
        assert line in result.output
    newest, older = json.loads(inspect(run, "--json").output)["chains"]
    assert (newest["state_bytes"], newest["num_patches"], older["reaches"]) == (
        64 * 64 * 4 + 4,
        3,
        8,
    )
    assert newest["full_bytes"] == size(run / "full/10")
    assert newest["patch_bytes"] + older["patch_bytes"] == size(run / "patches")


def test_damage_is_named_and_shortens_the_reach(run):
    (path,) = run.glob("patches/rank0/*-14")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    result = inspect(run)
    assert result.exit_code == 1
    assert f"Damage: {path} does not match" in result.output
    assert "with a policy: step 12." in result.output


def test_other_directories(tmp_path):
    assert "Nothing can be restored" in inspect(tmp_path).output
    assert "is not a directory" in str(inspect(tmp_path / "missing").exception)


def test_a_run_of_plain_orbax(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "7", small(7))
    result = inspect(tmp_path)
    assert (result.exit_code, result.output) == (0, "Written by plain Orbax, not checked: 7.\n")


def test_each_save_has_a_row_with_its_time_and_exactness(run):
    with px.Manager(run, full_every=10) as manager, pytest.warns(UserWarning, match="rolls"):
        manager.restore(small(0), step=5)
        manager.save(7, small(7))
    rows = [
        re.split(r" *│ *", line)[1:-1] for line in inspect(run).output.split("\n") if "│" in line
    ]
    found = {int(step): (kind, restores) for step, kind, _, _, restores, _ in rows}
    assert found[7] == ("full", "exact")
    assert (found[10], found[12]) == (
        ("full", "exact, set aside"),
        ("patch", "approximate, set aside"),
    )
    saves = json.loads(inspect(run, "--json").output)["saves"]
    assert [row[2] for row in rows] == [
        time.strftime("%F %T", time.gmtime(x["time"])) for x in saves
    ]


def test_the_tree_of_a_run_and_of_one_checkpoint(run):
    assert re.search(r"\['w'\] +│ \[64, 64\] │ float32 │ 16.4 kB", inspect(run, "--tree").output)
    leaves = [
        {"path": "['step']", "shape": [], "dtype": "int32", "bytes": 4},
        {"path": "['w']", "shape": [64, 64], "dtype": "float32", "bytes": 16384},
    ]
    for step, arguments in {16: [run], 8: [run, "--step", 8], 5: [run / "full/5"]}.items():
        found = json.loads(inspect(*arguments, "--tree", "--json").output)
        assert found["tree"] == {"step": step, "leaves": leaves}


def test_names_and_metrics_stay_text(tmp_path):
    name = "[red]:smile:\x1b[2J"
    with v1.training.Checkpointer(tmp_path) as plain:
        plain.save(1, {name: small(1)["w"]}, metrics={name: {"a": 0.25}, "b": float("nan")})
    output = inspect(tmp_path, "--tree").output
    assert "\x1b" not in output
    assert r"[red]:smile:\x1b[2J/a=0.25, b=nan" in output and r"['[red]:smile:\x1b[2J']" in output
    (save,) = json.loads(inspect(tmp_path, "--json").output)["saves"]
    assert save["metrics"] == {name: {"a": 0.25}, "b": None}
