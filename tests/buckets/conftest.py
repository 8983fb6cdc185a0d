"""These tests run on a local folder; and in a bucket, when `servers.py` has started pytest."""

import os
import secrets
from pathlib import Path

import jax
import pytest
import servers
from buckets.proxy import Proxy

from perturbax.durable.stores import _bucket, open_store

HERE, SCHEME = Path(__file__).parent, servers.current_scheme()


def pytest_collection_modifyitems(config, items):
    """Leave out what is for another kind of storage. `test_servers.py` sees that it runs there."""

    def is_for_here(item):
        names = getattr(item, "fixturenames", ())
        if "gcs" in names:
            return SCHEME == "gs"
        return not SCHEME if "outside" in names else bool(SCHEME) or "proxy" not in names

    own = [item for item in items if item.path.parent == HERE]
    if others := [item for item in own if not is_for_here(item)]:
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def optimisation():
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def _proxy():
    """All clients go through it from the start, since TensorStore reads its address only once."""
    if not SCHEME:
        return None
    proxy = Proxy(SCHEME, os.environ[servers.ADDRESS])
    os.environ.update(servers.endpoints(proxy.address))
    return proxy


@pytest.fixture
def root(_proxy, tmp_path, monkeypatch):
    """An empty directory."""
    if not _proxy:
        return str(tmp_path / "run")
    _proxy.reset()
    monkeypatch.setitem(_bucket.RETRIES, "max_retries", 3)
    monkeypatch.setitem(_bucket.RETRIES, "initial_delay", "0.001s")
    monkeypatch.setitem(_bucket.RETRIES, "max_delay", "0.004s")
    return f"{SCHEME}://{servers.BUCKET}/{secrets.token_hex(4)}/run"


@pytest.fixture
def store(root):
    return open_store(root)


@pytest.fixture
def proxy(_proxy, root):
    """Makes a test one for buckets only."""
    assert _proxy, "Run this test through tests/servers.py."
    return _proxy


@pytest.fixture
def gcs(proxy):
    """Makes a test one for GCS only."""
    assert proxy.scheme == "gs"


@pytest.fixture
def outside():
    """Makes a test one that does not run in the namespace."""
