"""These tests run on a local folder; and in a bucket, when `servers.py` has started pytest."""

import secrets
from pathlib import Path

import jax
import pytest
import servers
from buckets.proxy import Proxy

from perturbax.storage import _client, open_store

HERE, SERVERS = Path(__file__).parent, servers.running()


def pytest_collection_modifyitems(config, items):
    """Leave out what is for another kind of storage. `test_servers.py` sees that it runs there."""

    def is_for_here(item):
        names = getattr(item, "fixturenames", ())
        if "root" not in names:
            return not SERVERS
        scheme = item.callspec.params["scheme"]
        if "gcs" in names:
            return scheme == "gs"
        if "s3" in names:
            return scheme == "s3"
        return scheme in SERVERS or not {"bucket", "proxy"} & {*names}

    if others := [item for item in items if item.path.parent == HERE and not is_for_here(item)]:
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture(params=list(SERVERS) or ["folder"])
def scheme(request):
    return request.param


@pytest.fixture(autouse=True)
def optimisation():
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def root(scheme, tmp_path, monkeypatch):
    """An empty directory."""
    if scheme == "folder":
        return str(tmp_path / "run")
    monkeypatch.setitem(_client.RETRIES, "max_retries", 3)
    monkeypatch.setitem(_client.RETRIES, "initial_delay", "0.001s")
    monkeypatch.setitem(_client.RETRIES, "max_delay", "0.004s")
    # The servers take longer to list a bucket, the more it holds.
    servers.make_bucket(scheme, bucket := f"test-{secrets.token_hex(4)}")
    return f"{scheme}://{bucket}/runs/run"


@pytest.fixture
def store(root):
    return open_store(root)


@pytest.fixture
def proxy(scheme, root, monkeypatch):
    """Makes a test one for buckets only, and sends its requests through a proxy."""
    proxy = Proxy(scheme, SERVERS[scheme])
    for name, value in servers.endpoints(scheme, proxy.address).items():
        monkeypatch.setenv(name, value)
    yield proxy
    proxy.close()


@pytest.fixture
def bucket(scheme):
    """Makes a test one for buckets only: it is slow, and other tests do the same in a folder."""
    assert scheme in SERVERS


@pytest.fixture
def gcs(scheme):
    """Makes a test one for GCS only."""
    assert scheme == "gs"


@pytest.fixture
def s3(scheme):
    """Makes a test one for S3 only."""
    assert scheme == "s3"
