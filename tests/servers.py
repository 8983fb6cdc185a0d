"""Run a command beside a server that has an empty bucket `lab`, cut off from every network.

    python tests/servers.py s3 perturbax soak --dir s3://lab
    python tests/servers.py gs,s3 pytest tests/buckets
    python tests/servers.py seaweed pytest tests/buckets/test_store.py

`gs` and `s3` are emulators. `seaweed` is SeaweedFS, a real server for s3://, and needs `weed`.

The command and the server share a new network namespace that has only loopback. Clients get dummy
keys, and are told to look for no others. The exit status is the command's.
"""

import contextlib
import functools
import http.client
import io
import json
import logging
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET = "lab"
VARIABLE = "PERTURBAX_TEST_SERVERS"
SEAWEED = "127.0.0.1:8333"  # In the namespace, every port is free.
_UNSHARE = ["unshare", "--map-root-user", "--net", sys.executable, os.path.abspath(__file__)]
_SIGNATURE = "AWS4-HMAC-SHA256 Credential=dummy/0/us-east-1/s3/aws4_request"  # Moto checks none.
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1  # From Linux's sockios.h and if.h.


@functools.cache
def obstacle():
    """Why this machine cannot make the namespace, or None if it can."""
    if not shutil.which("unshare"):
        return "there is no `unshare` program"
    trial = subprocess.run([*_UNSHARE, "--inside"], capture_output=True, text=True)
    return (trial.stderr.strip() or "`unshare` failed") if trial.returncode else None


def running():
    """In a command that this script runs, each server's address by its scheme. Elsewhere, none."""
    if addresses := json.loads(os.environ.get(VARIABLE, "{}")):
        _check_cut_off()
    return addresses


def endpoints(scheme, address):
    """The variables that send the clients of `scheme` to `address`."""
    names = {
        "gs": ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"],
        "s3": ["AWS_ENDPOINT_URL"],
    }
    return dict.fromkeys(names[scheme], f"http://{address}")


def is_seaweed():
    return SEAWEED in running().values()


def make_bucket(scheme, name):
    if scheme == "gs":
        bucket = {"name": name, "softDeletePolicy": {"retentionDurationSeconds": "0"}}
        send(scheme, "POST", "/storage/v1/b", json.dumps(bucket).encode())
    else:
        send(scheme, "PUT", f"/{name}")


def sign(method, url, body=b""):
    """The headers of a request with the dummy keys."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest(method, url, {"Content-Type": "application/json"} if body else {}, body)
    S3SigV4Auth(Credentials("dummy", "dummy"), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)


def send(scheme, method, path, body=b""):
    """A request that must succeed, made without the client that is under test."""
    address = running()[scheme]
    with contextlib.closing(http.client.HTTPConnection(address)) as server:
        server.request(method, path, body, sign(method, f"http://{address}{path}", body))
        with server.getresponse() as reply:
            assert reply.status == 200, reply.read()


class Server(ThreadingHTTPServer):
    """Serves on a free port of loopback, from threads that end with the process."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients may be killed.
            super().handle_error(request, client_address)


def _interface(request, name, flags=0):
    import fcntl

    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        reply = fcntl.ioctl(handle, request, struct.pack("16sH22x", name.encode(), flags))
    return struct.unpack("16sH22x", reply)[1]


def _check_cut_off():
    # Some kernels give every namespace a few tunnels, which are down.
    names = (name for _, name in socket.if_nameindex() if name != "lo")
    if others := [name for name in names if _interface(_GET_FLAGS, name) & _UP]:
        raise RuntimeError(f"Refusing to use buckets within reach of a network: {others}.")


def _isolate_clients(empty_folder):
    for name in list(os.environ):
        of_a_cloud = name.startswith(("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_", "FSSPEC_", "GCSFS_"))
        if of_a_cloud or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        CLOUDSDK_CONFIG=empty_folder,
        GOOGLE_AUTH_TOKEN_FOR_TESTING="dummy",
        NO_GCE_CHECK="true",
        FSSPEC_GCS_TOKEN="anon",
        GCSFS_NO_TELEMETRY="1",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        TENSORSTORE_GCS_BACKEND="gcs",
        EPATH_USE_TF="0",
    )


def _read_body(handler):
    body = handler.rfile.read(size := int(handler.headers.get("Content-Length", 0)))
    if len(body) < size:  # An upload that is cut off has no effect.
        raise ConnectionError
    return body


@contextlib.contextmanager
def _seaweed():
    """It checks signatures, and keeps its files on disk."""
    keys = [{"accessKey": "dummy", "secretKey": "dummy"}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        with open(f"{folder}/s3.json", "w") as file:
            json.dump({"identities": [identity]}, file)
        command = (
            "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false "
            "-master.volumeSizeLimitMB=1024 -volume.max=2000 -filer.localSocket=filer.sock "
            "-s3 -s3.config=s3.json -s3.localSocket=s3.sock"
        )
        env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # Volumes for each bucket.
        options = {"cwd": folder, "env": env, "stdout": log, "stderr": log}
        with subprocess.Popen(command.split(), **options) as server:
            try:
                deadline = time.monotonic() + 120
                while not _is_listening(SEAWEED):
                    if server.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise RuntimeError(f"SeaweedFS did not start:\n{log.read()[-4000:]}")
                    time.sleep(0.1)
                yield SEAWEED
            finally:
                server.kill()


def _is_listening(address):
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _start_s3():
    """Moto's S3, one request at a time: its writes are not atomic, as the service's are."""
    os.environ["MOTO_DISABLE_GLOBAL_CORS"] = "true"  # It only costs time.
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import WSGIRequestHandler
    from werkzeug.test import run_wsgi_app

    app, lock = create_backend_app("s3"), threading.Lock()

    class Handler(WSGIRequestHandler):
        """Werkzeug's own takes a new connection and a new thread for each request."""

        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def run_wsgi(self):
            environ = self.make_environ() | {"wsgi.input": io.BytesIO(_read_body(self))}
            with lock:
                parts, status, headers = run_wsgi_app(app, environ, buffered=True)
            body = b"".join(parts)
            headers.setdefault("Content-Length", str(len(body)))
            self.send_response_only(int(status.split()[0]))
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    server = Server(Handler)
    vars(server).update(ssl_context=None, multithread=True, multiprocess=False, _server_version="")
    return server.address


def _start_gs():
    """gcp-storage-emulator for the service's JSON API, with what it lacks; moto for its XML API.

    Orbax and TensorStore speak the first, and obstore the second, which is S3's but for a few
    headers. Each change that one server takes is copied to the other.
    """
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import RequestHandler, Router
    from gcp_storage_emulator.storage import Storage

    moto = _start_s3()

    def ask_moto(method, path, body=b"", headers=()):
        with contextlib.closing(http.client.HTTPConnection(moto)) as server:
            server.request(method, path, body, dict(headers) | {"Authorization": _SIGNATURE})
            with server.getresponse() as reply:
                return reply, reply.read()

    class Memory(Storage):
        def create_bucket(self, bucket, resource):
            ask_moto("PUT", f"/{bucket}")
            return super().create_bucket(bucket, resource)

        def create_file(self, bucket, name, content, *rest, **options):
            super().create_file(bucket, name, content, *rest, **options)
            ask_moto("PUT", quote(f"/{bucket}/{name}"), content)

        def delete_file(self, bucket, name):
            super().delete_file(bucket, name)
            ask_moto("DELETE", quote(f"/{bucket}/{name}"))

        def _write_config_to_file(self):
            """The original serialises every object's metadata at each change."""

    storage, lock = Memory(use_memory_fs=True), threading.Lock()

    def describe(bucket, name, data):
        resource = objects._make_object_resource("", bucket, name, "text/plain", str(len(data)))
        return objects._checksums(data, resource)

    class Handler(RequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
        generation = None  # Of the object that is asked for.

        def serve(self):
            url = urlsplit(self.path)
            if url.path.split("/")[1] not in ("storage", "upload", "download", "batch"):
                return self.serve_xml(url)
            query = dict(parse_qsl(url.query))
            bucket, is_object, name = url.path.partition("/b/")[2].partition("/o")
            name = query.get("name") or unquote(name[1:])
            body, source = _read_body(self), self.rfile
            with lock, contextlib.ExitStack() as stack:
                stack.callback(setattr, self, "rfile", source)
                self.rfile = io.BytesIO(body)
                found = storage.objects.get(bucket, {}).get(name)
                self.generation = found and found["generation"]
                start = self.headers.get("Range", "").removeprefix("bytes=").partition("-")[0]
                if is_object and bucket not in storage.buckets:
                    self.fail(404, "The specified bucket does not exist.")
                elif query.get("ifGenerationMatch") not in (None, self.generation or "0"):
                    self.fail(412, "A precondition did not hold.")
                elif found and start and int(start) >= int(found["size"]):
                    self.fail(416, "The requested range cannot be satisfied.")
                elif is_object and not name and self.command == "GET":
                    self.reply(200, self.page(bucket, query))
                elif query.get("uploadType") == "media" and not body:
                    storage.create_file(bucket, name, b"", empty := describe(bucket, name, b""))
                    self.reply(200, empty)
                else:
                    Router(self).handle(self.command)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

        def serve_xml(self, url):
            bucket, _, name = unquote(url.path[1:]).partition("/")
            path, body, method = quote(unquote(url.path)), _read_body(self), self.command
            headers = {"Range": self.headers["Range"]} if "Range" in self.headers else {}
            headers["Content-Type"] = "application/octet-stream"
            if self.headers.get("x-goog-if-generation-match") == "0":
                headers["If-None-Match"] = "*"
            with lock:
                was_there = name in storage.objects.get(bucket, {})
                if method == "DELETE" and not url.query and not was_there:
                    method = "GET"  # Unlike S3, GCS answers 404.
                reply, content = ask_moto(method, f"{path}?{url.query}", body, headers)
                is_complete = method == "POST" and "uploadId" in url.query
                if reply.status == 200 and (is_complete or (method == "PUT" and not url.query)):
                    data = ask_moto("GET", path)[1] if is_complete else body
                    Storage.create_file(storage, bucket, name, data, describe(bucket, name, data))
                elif method == "DELETE" and not url.query:
                    Storage.delete_file(storage, bucket, name)
            self.generation = None
            self.send_response_only(reply.status)
            for header in reply.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        def page(self, bucket, query):
            start = max(query.get("startOffset", ""), query.get("pageToken", ""))
            stop, size = query.get("endOffset"), int(query.get("maxResults", 1000))
            items, folders = storage.get_file_list(
                bucket, query.get("prefix"), query.get("delimiter"), query.get("matchGlob")
            )
            items = {item["name"]: item for item in items}
            names = sorted(x for x in [*items, *folders] if x >= start and (not stop or x < stop))
            page = {
                "kind": "storage#objects",
                "items": [items[x] for x in names[:size] if x in items],
                "prefixes": [x for x in names[:size] if x not in items],
                "nextPageToken": names[size] if len(names) > size else None,
            }
            return {field: value for field, value in page.items() if value}

        def fail(self, status, message):
            self.reply(status, {"error": {"code": status, "message": message}})

        def reply(self, status, content):
            body = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def end_headers(self):
            if self.command == "GET" and self.generation:
                self.send_header("x-goog-generation", self.generation)
            super().end_headers()

        def log_message(self, *_):
            pass

    return Server(functools.partial(Handler, storage)).address


_EMULATORS = {"gs": _start_gs, "s3": _start_s3}


def _run_inside(names=None, *command):
    _check_cut_off()
    _interface(_SET_FLAGS, "lo", _interface(_GET_FLAGS, "lo") | _UP)
    if names is None:
        return 0
    logging.disable()  # The servers log every file that is missing.
    with tempfile.TemporaryDirectory() as empty_folder, contextlib.ExitStack() as stack:
        _isolate_clients(empty_folder)
        addresses = {}
        for name in names.split(","):
            if name == "seaweed":
                addresses["s3"] = stack.enter_context(_seaweed())
            else:
                addresses[name] = _EMULATORS[name]()
        os.environ[VARIABLE] = json.dumps(addresses)
        for scheme in _EMULATORS:  # Even a client without a server must not use its default host.
            os.environ.update(endpoints(scheme, addresses.get(scheme, min(addresses.values()))))
        for scheme in addresses:
            make_bucket(scheme, BUCKET)
        with subprocess.Popen(command) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the child too.
            signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        return child.returncode if child.returncode >= 0 else 128 - child.returncode


def main(arguments):
    if arguments[:1] == ["--inside"]:
        return _run_inside(*arguments[1:])
    if len(arguments) < 2 or not set(arguments[0].split(",")) <= {*_EMULATORS, "seaweed"}:
        return __doc__
    if "seaweed" in arguments[0] and not shutil.which("weed"):
        return "There is no `weed` program. conda-forge has it, in the package seaweedfs."
    if reason := obstacle():
        return f"Cannot make a network namespace: {reason}"
    os.execvp("unshare", [*_UNSHARE, "--inside", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
