import json
import subprocess

import pytest
from jobs import PERTURBAX
from typer.testing import CliRunner

import perturbax as px
from perturbax.cli._app import app
from perturbax.experiments.demo import read_text


@pytest.mark.slow
def test_the_whole_story(tmp_path):
    out = tmp_path / "my démo"
    command = [*PERTURBAX, "demo", "--steps", "60", "--hosts", "4", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((out / "results.json").read_text())
    one, two, everyone = results["failures"]
    assert (one["source"], one["steps_lost"]) == ("checksums", 0)
    assert (two["source"], two["steps_lost"]) == ("partial", 0)
    assert everyone["source"] == "patches" and everyone["steps_lost"] < 12
    assert results["losses"][-1][1] == pytest.approx(results["fault_free"][-1][1], rel=0.02)
    assert results["bytes"]["perturbax"] == pytest.approx(results["bytes"]["orbax"], rel=0.25)
    assert "Steps lost" in done.stdout and str(out / "loss.png") in done.stdout
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    found = px.incidents(out / "checkpoints")
    assert [x.kind for x in found] == ["death"] * 3 + ["rollback", "rollback", "skip"]
    assert [(x.step, x.steps_lost, x.hosts) for x in found[:1]] == [(one["step"], 0, ("host-1",))]
    assert px.history(out / "checkpoints")[-1].step == 120
    assert done.stdout.strip().endswith(str(out / "report.html"))


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffé\r\nb\r\n".encode())
    assert read_text(tmp_path / "text") == "é\nb\n"


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"short", [], "has 5 characters. Training needs 660"),
        ("text".encode("utf-16") * 200, [], "not UTF-8"),
        (b"x" * 1000, [], "holds other files"),
        (b"x" * 1000, ["--hosts", "3"], "1 or 4"),
    ],
    ids=["short", "utf-16", "occupied", "hosts"],
)
def test_bad_input(tmp_path, content, flags, message):
    (text := tmp_path / "text.txt").write_bytes(content)
    arguments = ["demo", "--text", str(text), "--out", str(tmp_path), "--hosts", "1", *flags]
    assert message in str(CliRunner().invoke(app, arguments).exception)
    assert text.read_bytes() == content
