import io
import json
import re
import sys
import time

import orbax.checkpoint as ocp
import pytest
import runs
from orbax.checkpoint import v1
from states import small
from typer.testing import CliRunner

import perturbax as px
from perturbax.cli._app import app, main


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "run"
    with runs.Killed(
        folder, full_every=10, policy=px.checkpoint.delta(2), patch_every=2
    ) as manager:
        for step in range(5, 17):
            manager.save(step, small(step))
            manager.wait()
    return folder.rename(tmp_path / "[bold]run")


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def rows_of(output):
    return [re.split(r" *│ *", line)[1:-1] for line in output.split("\n") if "│" in line]


def reasons(output):
    return {int(row[0]): row[5] for row in rows_of(output)}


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
    assert newest["full_bytes"] == size(run / "10") - (run / "10/_PERTURBAX").stat().st_size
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
    assert result.exit_code == 0
    assert result.output.endswith("\nWritten by another program, not checked: 7.\n")
    assert reasons(result.output) == {7: "was not written by this run"}


def test_each_save_has_a_row_with_its_time_and_exactness(run):
    with px.Manager(run, full_every=10) as manager, pytest.warns(UserWarning, match="rolls"):
        manager.restore(small(0), step=5)
        manager.save(7, small(7))
    rows = rows_of(inspect(run).output)
    found = {int(step): (kind, restores) for step, kind, _, _, restores, _, _ in rows}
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
    for step, arguments in {16: [run], 8: [run, "--step", 8], 5: [run / "5"]}.items():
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


def test_each_save_says_why_it_is_kept(tmp_path):
    with px.Manager(tmp_path, full_every=10) as manager:
        for step in range(10, 26):
            state = small(step)
            manager.save(step, state, force=step == 13)
    assert reasons(inspect(tmp_path).output) == {
        10: "fell due by `full_every`",
        13: "was forced",
        20: "fell due by `full_every`",
        25: "is the last of a job that ended cleanly",
    }
    saves = json.loads(inspect(tmp_path, "--json").output)["saves"]
    assert {x["step"]: x["reason"] for x in saves} == reasons(inspect(tmp_path).output)


@pytest.mark.parametrize("writer", ["perturbax", "Orbax"])
def test_metrics_with_text_that_is_not_utf8(tmp_path, monkeypatch, writer):
    text = b"caf\xe9".decode(errors="surrogateescape")  # As Python gives such a file's name.
    metrics = {text: text, "files": [text], "name": "\u03b1"}
    if writer == "perturbax":
        with px.Manager(tmp_path) as manager:
            manager.save(1, small(1), metrics=metrics)
    else:
        with v1.training.Checkpointer(tmp_path) as plain:
            plain.save(1, small(1), metrics={"loss": 1})
        raw = json.dumps(metrics, ensure_ascii=False).encode(errors="surrogateescape")
        (tmp_path / "1/metrics/metrics").write_bytes(raw)
    expected = r"caf\udce9=caf\udce9, files=['caf\udce9'], name="
    assert rows_of(inspect(tmp_path).output)[0][-1] == expected + "\u03b1"
    assert json.loads(inspect(tmp_path, "--json").output)["saves"][0]["metrics"] == metrics

    monkeypatch.setattr(sys, "argv", ["perturbax", "inspect", str(tmp_path)])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        main()
    sys.stdout.flush()
    assert expected + r"\u03b1" in out.getvalue().decode()
