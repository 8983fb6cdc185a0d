"""An HTTP proxy that counts requests, and delays, refuses or drops them on demand."""

import contextlib
import http.client
import socket
import time
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from servers import Server, sign

# Faults other than a status: the connection is closed before the server hears of the request,
# after it has acted, or in the middle of its reply.
BEFORE, AFTER, MIDWAY = "before", "after", "midway"
_S3_CODES = {
    400: "ExpiredToken",
    403: "AccessDenied",
    408: "RequestTimeout",
    409: "ConditionalRequestConflict",
    429: "TooManyRequestsException",
    500: "InternalError",
    503: "SlowDown",
}
_PER_HOP = "connection", "content-length", "transfer-encoding", "expect", "upgrade"


class Request(NamedTuple):
    action: str  # "read", "write", "delete" or "list".
    key: str  # In the bucket. Of a listing, its prefix.
    page: str = ""  # Of a listing, unless it is the first.


class Proxy:
    """Its attributes may be set at any time."""

    def __init__(self, scheme, upstream):
        self.scheme, self.upstream = scheme, upstream
        self.reset()
        self._server = Server(type("Handler", (_Handler,), {"proxy": self}))
        self.address = self._server.address

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        self.requests, self.last_path, self.last_headers = [], None, {}
        self.latency, self.page_size = 0, None
        self.region = None  # If set, requests that are signed for another are redirected.
        self.fault = lambda request: None  # Returns a fault, if any. It may also block.

    @contextlib.contextmanager
    def counting(self):
        """A list that gets the requests of the `with` block, when that ends."""
        found, start = [], len(self.requests)
        yield found
        found += self.requests[start:]

    def describe(self, method, path):
        url = urlsplit(path)
        query = dict(parse_qsl(url.query))
        if "/storage/v1/" in url.path:  # GCS's JSON API. Its XML API is like S3's.
            key = query.get("name") or unquote(url.path.partition("/o/")[2])
        else:
            key = unquote(url.path[1:].partition("/")[2])
        if method == "GET" and not key:
            return Request("list", query.get("prefix", ""), query.get("continuation-token", ""))
        return Request(
            {"GET": "read", "HEAD": "read", "DELETE": "delete"}.get(method, "write"), key
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    proxy: Proxy

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.proxy.upstream)

    def finish(self):
        self.upstream.close()
        super().finish()

    def serve(self):
        proxy, path = self.proxy, self.path
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request := proxy.describe(self.command, path))
        proxy.last_path, proxy.last_headers = path, self.headers
        time.sleep(proxy.latency)
        fault = proxy.fault(request)
        if fault == BEFORE or len(body) < size:
            return self.hang_up()
        if isinstance(fault, int):
            return self.refuse(fault)
        if proxy.region and f"/{proxy.region}/" not in self.headers.get("Authorization", ""):
            return self.reply(301, {"x-amz-bucket-region": proxy.region}, 0)
        headers = _end_to_end(self.headers)
        if request.action == "list" and proxy.page_size:
            path += f"&max-keys={proxy.page_size}"
            headers = sign("GET", f"http://{proxy.upstream}{path}")
        self.upstream.request(self.command, path, body or None, headers)
        with self.upstream.getresponse() as reply:
            body = reply.read()
        if fault == AFTER or (fault == MIDWAY and not body):
            return self.hang_up()
        size = int(reply.headers.get("Content-Length", len(body)))
        self.reply(reply.status, _end_to_end(reply.headers), size)
        self.wfile.write(body[: len(body) // 2] if fault == MIDWAY else body)
        if fault == MIDWAY:
            self.hang_up()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def refuse(self, status):
        body = f'{{"error": {{"code": {status}, "message": "Refused."}}}}'
        if "/storage/v1/" not in self.path:
            body = f"<Error><Code>{_S3_CODES[status]}</Code><Message>Refused.</Message></Error>"
        self.reply(status, {}, len(body))
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    def reply(self, status, headers, size):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": size}).items():
            self.send_header(name, value)
        self.end_headers()

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _PER_HOP}
