"""The examples and the README's code run, and resume to the uninterrupted result."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd=None):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("name", ["plain_jax", "flax_nnx", "flax_linen"])
def test_an_example_resumes_to_the_same_loss(tmp_path, name):
    script = ROOT / "examples" / f"{name}.py"
    early = python(script, tmp_path / "resumed", 5)
    resumed = python(script, tmp_path / "resumed", 25)
    straight = python(script, tmp_path / "straight", 25)
    assert resumed[0] == "Starting at step 5 from full (exact)"
    assert resumed[1] == straight[1]
    assert float(resumed[1].split()[1]) < float(early[1].split()[1])


@pytest.mark.parametrize("page", ["README.md", "docs/policies.md"])
def test_the_code_in_the_docs(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    assert python("-c", "\n".join(blocks), cwd=tmp_path)


def test_the_linen_example_survives_a_host(tmp_path):
    script = [sys.executable, ROOT / "examples" / "flax_linen.py", tmp_path / "run", 12, tmp_path]
    output = "\n".join(python("-m", "perturbax", "run", "-n", 2, "--kill", "1@7", "--", *script))
    assert output.count("Starting at step 7 from checksums (exact); lost host-1") == 2
    assert output.count("Loss") == 2
