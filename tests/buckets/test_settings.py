"""Credentials, regions and the other settings that a bucket takes from the environment."""

import json
from http.server import BaseHTTPRequestHandler

import pytest
import servers
import tensorstore as ts

from perturbax.storage import _client, open_store


def use(store, proxy, header):
    """This header of a write, a read, a listing and a removal."""
    found = []
    for call in (
        lambda: store.write("x", b"1"),
        lambda: store.read("x"),
        lambda: store.files(""),
        lambda: store.delete("x"),
    ):
        call()
        found.append(proxy.last_headers.get(header))
    return found


def read_by_tensorstore(store):
    store.write("a/x", b"1")
    return ts.KvStore.open(store.spec("a/")).result().read("x").result().value


@pytest.fixture
def token_statuses(tmp_path, monkeypatch):
    """A federated identity. Its token service answers with the statuses in this list, then 200."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if (status := statuses.pop(0) if statuses else 200) is None:
                return
            token = {"access_token": "federated", "expires_in": 3600}
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(token if status == 200 else {"error": "revoked"}).encode())

    server = servers.Server(Handler)
    (tmp_path / "token").write_text("dummy")
    identity = {
        "type": "external_account",
        "audience": "tests",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://{server.address}/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "identity.json").write_text(json.dumps(identity))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "identity.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "tests")
    yield statuses
    server.shutdown()
    server.server_close()


def test_every_request_to_gcs_has_one_federated_identity(store, proxy, gcs, token_statuses):
    token_statuses.append(None)  # The first request for a token gets no answer.
    assert use(store, proxy, "Authorization") == ["Bearer federated"] * 4


def test_refused_credentials_are_a_denial_until_they_are_put_right(store, gcs, token_statuses):
    token_statuses += [400] * 10
    with pytest.raises(PermissionError, match="could not list.*revoked"):
        store.files("")
    token_statuses.clear()
    assert store.files("") == []


def test_a_missing_file_of_credentials_is_named(store, gcs, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "typo.json"))
    with pytest.raises(PermissionError, match="typo.json was not found"):
        store.files("")


def test_without_credentials_a_public_bucket_is_read(store, proxy, gcs):
    store.write("x", b"1")
    assert store.read("x") == b"1" and "Authorization" not in proxy.last_headers
    assert store.files("") == ["x"] and "Authorization" not in proxy.last_headers


def test_an_aws_profile_gives_keys_and_region(store, proxy, s3, monkeypatch, tmp_path):
    profile = "aws_access_key_id = mine\naws_secret_access_key = dummy\nregion = eu-west-1"
    (tmp_path / "config").write_text(f"[profile lab]\n{profile}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(PermissionError, match="profile .typo. could not be found"):
        open_store(store.root).files("")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for signature in use(store, proxy, "Authorization"):
        assert "Credential=mine/" in signature and "/eu-west-1/" in signature


def test_a_bucket_in_another_region_is_found(store, proxy, s3):
    proxy.region = "eu-north-1"
    assert store.files("") == []
    with proxy.counting() as requests:
        open_store(store.root).write("x", b"")
    assert len(requests) == 1
    assert read_by_tensorstore(store) == b"1"


def test_the_endpoint_for_s3_alone_comes_first(store, proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.upstream}")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{proxy.address}/")
    store.write("x", b"")
    assert proxy.last_path == f"{store.root[4:]}/x"


def test_an_empty_endpoint_is_none(root, s3, monkeypatch):
    """Making a client sends nothing."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "")
    client = _client.this_process().client(_client.Address.from_environment("s3", "lab"))
    assert client.store.config["endpoint"] == "https://s3.us-east-1.amazonaws.com"


def test_a_server_that_has_the_bucket_in_its_address(store, proxy, s3, monkeypatch):
    bucket = store.root.split("/")[2]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}/{bucket}")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    store.write("x", b"")
    assert proxy.last_path == f"/{bucket}/runs/run/x"  # The bucket was not added again.
    assert store.files("") == ["x"]
    assert read_by_tensorstore(store) == b"1"


def test_the_requester_pays_on_s3(store, proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    assert use(store, proxy, "x-amz-request-payer") == ["requester"] * 4
    assert read_by_tensorstore(store) == b"1"
    assert "requester" in proxy.last_headers.values()


def test_the_requester_pays_on_gcs(store, proxy, gcs, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
    assert use(store, proxy, "x-goog-user-project") == ["payer"] * 4
    assert read_by_tensorstore(store) == b"1"
    assert "userProject=payer" in proxy.last_path


def test_a_wrong_setting_is_an_error_at_once(store, proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "perhaps")
    with pytest.raises(OSError, match="setting in the environment is wrong.*perhaps"):
        store.files("")


def test_an_endpoint_that_is_no_url_is_named(store, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers.running()["s3"])
    with pytest.raises(OSError, match="must start with http:// or https://"):
        store.files("")
