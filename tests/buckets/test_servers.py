"""Runs the other tests of this folder against each server, where no network is within reach."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import servers


def test_in_buckets(tmp_path):
    """One run serves both kinds, since it spends seconds on imports and compilation."""
    if reason := servers.obstacle():
        pytest.skip(f"gs:// and s3:// are not tested, for lack of a network namespace: {reason}")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    inner += ["--basetemp", tmp_path / "inner", Path(__file__).parent]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(
        [sys.executable, servers.__file__, "gs,s3", *inner], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-2000:]


def test_the_variable_alone_does_not_open_buckets(monkeypatch):
    monkeypatch.setenv(servers.VARIABLE, '{"s3": "127.0.0.1:1"}')
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(servers, "_interface", lambda *_: 1)
    with pytest.raises(RuntimeError, match="within reach of a network.*eth0"):
        servers.running()
