"""The examples run, and resume to the uninterrupted result."""

import importlib.util
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jobs import PERTURBAX

import perturbax as px

EXAMPLES = Path(__file__).parent.parent / "examples"
NAMES = "plain_jax", "flax_nnx", "flax_linen", "grain_input"


def run_example(monkeypatch, name, directory, steps):
    monkeypatch.setattr(sys, "argv", [name, str(directory), str(steps)])
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("name", NAMES)
def test_an_example_resumes_to_the_same_loss(tmp_path, monkeypatch, capsys, request, name):
    if name == "flax_nnx":
        request.getfixturevalue("nnx")

    def run(folder, steps):
        run_example(monkeypatch, name, tmp_path / folder, steps)
        return capsys.readouterr().out.splitlines()

    early, resumed, straight = run("resumed", 5), run("resumed", 25), run("straight", 25)
    assert resumed[0] == "Restored step 5 from full (exact)"
    assert resumed[1] == straight[1]
    assert float(resumed[1].split()[1]) < float(early[1].split()[1])


@pytest.mark.parametrize("name", NAMES)
def test_an_example_that_is_told_to_stop_is_no_success(
    tmp_path, monkeypatch, capsys, request, name
):
    if name == "flax_nnx":
        request.getfixturevalue("nnx")
    save = px.Manager.save

    def save_and_get_notice(manager, step, *args, **options):
        save(manager, step, *args, **options)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(px.Manager, "save", save_and_get_notice)
    with pytest.raises(SystemExit) as stop:
        run_example(monkeypatch, name, tmp_path, 25)
    assert stop.value.code == 75
    assert "Loss" not in capsys.readouterr().out
    assert px.load(tmp_path)[1].step == 3


@pytest.mark.slow
def test_the_linen_example_survives_a_host(tmp_path):
    script = [sys.executable, EXAMPLES / "flax_linen.py", tmp_path / "run", "12", tmp_path]
    command = [*PERTURBAX, "run", "-n", "2", "--kill", "1@7", "--", *script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    restored = r"Restored step [1-7] from checksums \(exact\); lost host-1"
    assert len(re.findall(restored, done.stdout)) == 2
    assert done.stdout.count("Loss") == 2


@pytest.mark.skipif(not importlib.util.find_spec("tunix"), reason="Install the `tunix` extra.")
def test_tunix_loses_fewer_steps_than_with_orbax(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "tunix_peft.py", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = re.findall(r"resumed from step (\d+), .* final loss (.*)", done.stdout)
    (their_step, their_loss), (our_step, our_loss) = (map(float, each) for each in found)
    assert their_step <= 100 < our_step
    assert our_loss == pytest.approx(their_loss, rel=0.02)
