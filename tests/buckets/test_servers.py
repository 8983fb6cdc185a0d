"""Runs the other tests of this folder against each server, where no network is within reach."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import servers

pytestmark = pytest.mark.usefixtures("outside")


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_in_a_bucket(scheme, tmp_path):
    if reason := servers.obstacle():
        pytest.skip(f"{scheme}:// is not tested, for lack of a network namespace: {reason}")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    inner += ["--basetemp", tmp_path / "inner", Path(__file__).parent]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(
        [sys.executable, servers.__file__, scheme, *inner], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-2000:]


def test_the_variable_alone_does_not_open_buckets(monkeypatch):
    monkeypatch.setenv(servers.SCHEME, "s3")
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(servers, "_interface", lambda *_: 1)
    with pytest.raises(RuntimeError, match="within reach of a network.*eth0"):
        servers.current_scheme()
