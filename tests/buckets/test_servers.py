"""Runs the other tests of this folder against each server, where no network is within reach."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import servers

HERE = Path(__file__).parent


def run_beside(names, tmp_path, *tests):
    if reason := servers.obstacle():
        pytest.skip(f"gs:// and s3:// are not tested, for lack of a network namespace: {reason}")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    inner += ["--basetemp", tmp_path / "inner", *tests]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(
        [sys.executable, servers.__file__, names, *inner], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-2000:]


def test_in_buckets(tmp_path):
    """One run serves both kinds, since it spends seconds on imports and compilation."""
    run_beside("gs,s3", tmp_path, HERE)


@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on the PATH.")
def test_on_a_real_s3_server(tmp_path):
    """The store's contract, and a Manager's saves and restores."""
    manager = "test_manager.py::test_saving_resuming_and_a_reader_that_restores_twice"
    run_beside("seaweed", tmp_path, HERE / "test_store.py", HERE / manager)


def test_the_variable_alone_does_not_open_buckets(monkeypatch):
    monkeypatch.setenv(servers.VARIABLE, '{"s3": "127.0.0.1:1"}')
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(servers, "_interface", lambda *_: 1)
    with pytest.raises(RuntimeError, match="within reach of a network.*eth0"):
        servers.running()
