"""A process's connection to a bucket: obstore, set up from the environment, and its failures."""

import dataclasses
import datetime
import importlib
import os
import random
import re
import shutil
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from perturbax.storage._credentials import GcsCredentials, S3Credentials

# A request that is throttled, fails or is cut off is sent again, for about a minute in all. Longer
# delays would leave a bucket idle that a large job has just swamped.
RETRIES = {"max_retries": 20, "initial_delay": "0.25s", "max_delay": "4s"}
_GROWTH = 6  # Each delay is drawn evenly from the first one up to this multiple of the last.
_SILENCE = datetime.timedelta(minutes=5)  # Sending a request's body counts as silence.
_VARIABLES = "AWS_", "GOOGLE_", "CLOUDSDK_", "TENSORSTORE_GCS_HTTP_URL"
_S3_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
_WRONG_REGION = re.compile(
    "redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint"
)
_IMPORTED_BY = os.getpid()
_T = TypeVar("_T")


class Address(NamedTuple):
    """A bucket, and the variables that say how to reach it."""

    scheme: str
    bucket: str
    variables: frozenset[tuple[str, str]]

    @classmethod
    def from_environment(cls, scheme: str, bucket: str) -> "Address":
        found = ((name, os.environ.get(name)) for name in os.environ if name.startswith(_VARIABLES))
        return cls(scheme, bucket, frozenset((name, value) for name, value in found if value))

    def variable(self, *names: str) -> str | None:
        """The first of these that is set."""
        values = dict(self.variables)
        return next((values[name] for name in names if name in values), None)

    def is_on(self, name: str) -> bool:
        """Whether obstore takes this variable for true."""
        return (self.variable(name) or "").lower() in ("1", "on", "true", "y", "yes", "requester")

    @property
    def endpoint(self) -> str | None:
        if self.scheme == "gs":
            url = self.variable("TENSORSTORE_GCS_HTTP_URL")
        else:
            url = self.variable(*_S3_ENDPOINTS)
        return url and url.rstrip("/")


@dataclasses.dataclass(frozen=True)
class Client:
    store: Any  # obstore's.
    credentials: GcsCredentials | S3Credentials
    region: str | None


class Process:
    """The clients of one process. Any thread may use them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._obstore: Any = None
        self._clients: dict[Address, Client] = {}

    def client(self, address: Address) -> Client:
        with self._lock:
            if address not in self._clients:
                self._obstore = self._obstore or _import_obstore()
                self._clients[address] = _connect(self._obstore, address)
            return self._clients[address]

    def send(self, address: Address, requests: Callable[[Any], _T]) -> _T:
        """Call `requests` with obstore's store, and again if that may help.

        obstore repeats single requests, but not one whose reply breaks off.

        Raises:
            OSError: Or a subclass, by `_translate`.
        """
        delay = first_delay = _seconds("initial_delay")
        for _ in range(RETRIES["max_retries"]):
            try:
                return self._send_once(address, requests)
            except ConnectionError:
                time.sleep(delay)
                delay = min(random.uniform(first_delay, delay * _GROWTH), _seconds("max_delay"))
        return self._send_once(address, requests)

    def _send_once(self, address: Address, requests: Callable[[Any], _T]) -> _T:
        try:
            client = self.client(address)
            client.credentials()  # Called by obstore, it could not say why it failed.
            try:
                return requests(client.store)
            except (self._obstore.exceptions.BaseError, FileNotFoundError, ValueError) as error:
                if _WRONG_REGION.search(str(error)) and self._follow_region(address, client):
                    raise ConnectionError("the bucket is in another region") from error
                raise _translate(error, self._obstore.exceptions) from error
        except PermissionError:
            self._clients.pop(address, None)  # The credentials may be put right by the next call.
            raise

    def _follow_region(self, address: Address, failed: Client) -> bool:
        """Replace the client by one for the bucket's region. False if no other is to be found."""
        with self._lock:
            if self._clients.get(address) is not failed:  # Another thread came first.
                return True
            region = _ask_for_region(address)
            if region in (None, failed.region):
                return False
            self._clients[address] = _connect(self._obstore, address, region)
            return True


# A forked child leaves its parent's entry alone: its locks may be held, and its sockets are shared.
_PROCESSES: dict[int, Process] = {}


def this_process() -> Process:
    return _PROCESSES.setdefault(os.getpid(), Process())


def _import_obstore() -> Any:
    """obstore starts its threads once, and in a forked child it would wait for them for good.

    So a child that inherits it imports a copy of the package, which starts threads of its own.
    """
    inherited: Any = sys.modules.get("obstore")
    if inherited is None or os.getpid() == _IMPORTED_BY:
        return importlib.import_module("obstore")
    with tempfile.TemporaryDirectory(prefix="perturbax-") as folder:
        shutil.copytree(Path(inherited.__file__).parent, Path(folder, "obstore"))
        names = [name for name in list(sys.modules) if name.partition(".")[0] == "obstore"]
        removed = {name: sys.modules.pop(name) for name in names}
        sys.path.insert(0, folder)
        try:
            copy = importlib.import_module("obstore")
        except ImportError as error:
            sys.modules.update(removed)
            raise OSError(
                f"a forked child must load a library from {folder}: {error}. Set TMPDIR to a "
                "folder that allows it"
            ) from error
        finally:
            sys.path.remove(folder)
    # The copy's files are gone, so later imports and this child's own children use the original.
    copy.__file__, copy.__path__ = inherited.__file__, inherited.__path__
    return copy


def _connect(obstore: Any, address: Address, region: str | None = None) -> Client:
    if address.endpoint and not re.fullmatch(r"https?://\S+", address.endpoint):
        raise OSError(
            f"the server's address {address.endpoint} must start with http:// or https://"
        )
    backoff = {
        "init_backoff": datetime.timedelta(seconds=_seconds("initial_delay")),
        "max_backoff": datetime.timedelta(seconds=_seconds("max_delay")),
        "base": _GROWTH,
    }
    retries = {
        "max_retries": RETRIES["max_retries"],
        "backoff": backoff,
        "retry_timeout": 2 * _SILENCE,  # A signature is good for 15 minutes.
    }
    options: dict[str, Any] = {
        "allow_http": True,
        "connect_timeout": "30s",
        "read_timeout": _SILENCE,
        "timeout": "1day",  # A download may take as long as it keeps going.
    }
    config: dict[str, Any] = {}
    if address.scheme == "gs":
        kind, credentials = obstore.store.GCSStore, GcsCredentials()
        if address.endpoint:
            config["base_url"] = address.endpoint
        if project := address.variable("GOOGLE_CLOUD_QUOTA_PROJECT"):
            options["default_headers"] = {"x-goog-user-project": project}
    else:
        kind, credentials = obstore.store.S3Store, S3Credentials()
        region = region or address.variable("AWS_REGION") or credentials.profile_region
        config |= {"region": region or "us-east-1", "disable_bulk_delete": True}
        endpoint = address.endpoint
        if not endpoint and "" in map(os.environ.get, _S3_ENDPOINTS):  # obstore would use that.
            endpoint = f"https://s3.{config['region']}.amazonaws.com"
        if endpoint:
            config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    if credentials.is_anonymous:
        config["skip_signature"] = True
    try:
        store = kind(
            address.bucket,
            config=config,
            client_options=options,
            retry_config=retries,
            credential_provider=credentials,
        )
    except (obstore.exceptions.BaseError, ValueError) as error:
        raise OSError(f"a setting in the environment is wrong: {_cause(error)}") from error
    return Client(store, credentials, region)


def _ask_for_region(address: Address) -> str | None:
    """S3 names a bucket's region even in a refusal, in a header that obstore does not pass on."""
    url = f"{address.endpoint or 'https://s3.amazonaws.com'}/{address.bucket}"
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=30)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    except OSError as error:
        raise ConnectionError(f"the bucket's region is unknown: {error}") from error
    with reply:
        return reply.headers.get("x-amz-bucket-region")


class RangeError(OSError):
    """The file ends before the first byte that was asked for."""


def _translate(error: Exception, exceptions: Any) -> OSError:
    """obstore's error as an `OSError`, which is a `ConnectionError` if another try may help.

    `FileNotFoundError` is for a missing file only, and not for a missing bucket. obstore gives a
    failed listing no type, and the status only as text.
    """
    cause = _cause(error)
    found = re.search(r"status code: (\d{3})", cause)
    status = int(found[1]) if found else None
    if status in (401, 403) or "ExpiredToken" in cause:
        return PermissionError(cause)
    # Two writes collided, the reply to an upload's end was lost, or a body came too slowly.
    if status == 409 or re.search("<Code>(NoSuchUpload|RequestTimeout)<", cause):
        return ConnectionError(cause)
    if isinstance(error, exceptions.AlreadyExistsError):
        return FileExistsError(cause)
    if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause:
        return FileNotFoundError(cause)
    if status == 416:
        return RangeError(cause)
    gave_up = re.search(rf"after {RETRIES['max_retries']} retries|retries.*timed out", cause)
    is_final = status or gave_up or _WRONG_REGION.search(cause)
    if (
        isinstance(error, exceptions.GenericError | exceptions.UnauthenticatedError)
        and not is_final
    ):
        return ConnectionError(cause)
    return OSError(cause)


def _cause(error: Exception) -> str:
    """The message on one line. Why a connection failed is only in the long dump that follows it."""
    message, _, dump = str(error).partition("\n\nDebug source")
    reasons = re.findall(r'(?:message|error): "(.+)"', dump)
    if "TimedOut" in dump:
        reasons.append("timed out")
    return ": ".join([" ".join(message.split()), *reasons[-1:]])


def _seconds(field: str) -> float:
    return float(RETRIES[field].removesuffix("s"))
