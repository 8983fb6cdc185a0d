"""The suite cannot hang without saying where."""

import os
import subprocess
import sys
from pathlib import Path

HANGING = """
import threading
import pytest

@pytest.fixture
def stuck_at_the_end():
    yield
    threading.Event().wait()

def test_that_fails(stuck_at_the_end):
    assert False
"""


def test_a_fixture_that_hangs_after_a_failure_ends_the_run(tmp_path):
    (tmp_path / "test_hanging.py").write_text(HANGING)
    plugins = (
        "-p time_limit -p xdist.plugin -o time_limit=3 -n 1 --dist loadfile --max-worker-restart 0"
    )
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins.split()],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 1
    assert "test_hanging.py::test_that_fails has not ended after 3 s" in ended.stderr
    assert "in stuck_at_the_end" in ended.stderr
