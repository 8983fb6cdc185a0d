import json

import orbax.checkpoint as ocp
import pytest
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
