"""Listing a GCS bucket, by its JSON API.

TensorStore (0.1.87) takes a refusal for the end of a listing. To it, a bucket that is missing or
closed to us is empty, and a run would start afresh.
"""

import functools
import os
import random
import threading
import time
from collections.abc import Mapping
from typing import Any

import google.auth
import google.auth.exceptions
import google.auth.transport.requests
import requests
import requests.adapters

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
_TRANSIENT = 408, 429, 500, 502, 503, 504
_TIMEOUT = 60  # Seconds of silence.
_MOST_CONNECTIONS = 64
_CREDENTIALS_LOCK = threading.Lock()


class GcsLister:
    """It finds its server and credentials where TensorStore does. Any thread may use it."""

    def __init__(self, bucket: str, retries: Mapping[str, Any]) -> None:
        host = os.environ.get("TENSORSTORE_GCS_HTTP_URL") or "https://storage.googleapis.com"
        self._url, self._retries = f"{host.rstrip('/')}/storage/v1/b/{bucket}/o", retries
        self._session = session = requests.Session()
        session.mount(host, requests.adapters.HTTPAdapter(pool_maxsize=_MOST_CONNECTIONS))
        # Reading the environment for each request would cost more than the rest of it.
        found = session.merge_environment_settings(self._url, {}, None, None, None)
        session.proxies, session.verify = found["proxies"], found["verify"]
        session.trust_env = False

    def __del__(self) -> None:
        self._session.close()

    def list(self, prefix: str, *, deep: bool) -> list[str]:
        """The keys that start with `prefix`. Unless `deep`, a folder's key stands for its files."""
        query = {"prefix": prefix, "fields": "items(name),prefixes,nextPageToken"}
        query |= {} if deep else {"delimiter": "/"}
        keys = []
        while True:
            try:
                page = self._get(query)
            except PermissionError:
                _find_credentials.cache_clear()  # They may be put right before the next call.
                raise
            keys += [item["name"] for item in page.get("items", ())] + page.get("prefixes", [])
            if not page.get("nextPageToken"):
                return keys
            query["pageToken"] = page["nextPageToken"]

    def _get(self, query: Mapping[str, str]) -> dict[str, Any]:
        most, delay = self._retries["max_retries"], _seconds(self._retries["initial_delay"])
        cause = None
        for attempt in range(most + 1):
            if attempt:
                time.sleep(
                    min(delay, _seconds(self._retries["max_delay"])) * random.uniform(1, 1.25)
                )
                delay *= 2
            try:
                reply = self._session.get(
                    self._url, params=query, headers=_authorization(), timeout=_TIMEOUT
                )
                if reply.status_code == 200:
                    return reply.json()
            except (requests.RequestException, google.auth.exceptions.TransportError) as error:
                cause = str(error)
                continue
            except google.auth.exceptions.GoogleAuthError as error:
                cause = f"UNAUTHENTICATED: {error}"
                if error.retryable:
                    continue
                raise PermissionError(cause) from error
            cause = f"HTTP {reply.status_code}: {_message(reply)}"
            if reply.status_code not in _TRANSIENT:
                raise (PermissionError if reply.status_code in (401, 403) else OSError)(cause)
        raise OSError(f"All {most} retry attempts failed: {cause}")


@functools.cache
def _find_credentials() -> Any:
    try:
        return google.auth.default([_SCOPE])[0]
    except google.auth.exceptions.DefaultCredentialsError:
        return None  # A public bucket needs none.


def _authorization() -> dict[str, str]:
    with _CREDENTIALS_LOCK:
        if (credentials := _find_credentials()) is None:
            return {}
        if not credentials.valid:
            credentials.refresh(google.auth.transport.requests.Request())
        return {"Authorization": f"Bearer {credentials.token}"}


def _seconds(duration: str) -> float:
    return float(duration.removesuffix("s"))


def _message(reply: requests.Response) -> str:
    try:
        return reply.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return reply.reason
