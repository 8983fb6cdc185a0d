"""The examples run, and resume to the uninterrupted result."""

import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jobs import PERTURBAX

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("name", ["plain_jax", "flax_nnx", "flax_linen", "grain_input"])
def test_an_example_resumes_to_the_same_loss(tmp_path, monkeypatch, capsys, request, name):
    if name == "flax_nnx":
        request.getfixturevalue("nnx")

    def run(folder, steps):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / folder), str(steps)])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            runpy.run_path(str(EXAMPLES / f"{name}.py"))
        return capsys.readouterr().out.splitlines()

    early, resumed, straight = run("resumed", 5), run("resumed", 25), run("straight", 25)
    assert resumed[0] == "Starting at step 5 from full (exact)"
    assert resumed[1] == straight[1]
    assert float(resumed[1].split()[1]) < float(early[1].split()[1])


def test_the_linen_example_survives_a_host(tmp_path):
    script = [sys.executable, EXAMPLES / "flax_linen.py", tmp_path / "run", "12", tmp_path]
    command = [*PERTURBAX, "run", "-n", "2", "--kill", "1@7", "--", *script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"at step [1-7] from checksums \(exact\); lost host-1", done.stdout)) == 2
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
