"""Who a process is to GCS and S3, as each service's own library finds it.

obstore's own search knows neither AWS's profiles nor Google's federated identities. The libraries
are slow to import, so each is imported when its service is first used.

A `PermissionError` says that there is no way in, and a `ConnectionError` that a later try may work.
"""

import contextlib
import datetime
import os
import threading
from collections.abc import Iterator
from typing import Any

_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class GcsCredentials:
    """Google's application default credentials. A call gives a token in obstore's form."""

    refresh_threshold = datetime.timedelta(0)

    def __init__(self) -> None:
        import google.auth
        import google.auth.exceptions

        self._lock = threading.Lock()
        self._found: Any = None
        with _google_errors():
            try:
                self._found, _ = google.auth.default([_GCS_SCOPE])
            except google.auth.exceptions.DefaultCredentialsError:
                if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):  # That file is of no use.
                    raise
        self.is_anonymous = self._found is None  # A public bucket needs no credentials.

    def __call__(self) -> dict[str, Any]:
        if self.is_anonymous:
            return {"token": "", "expires_at": None}
        import google.auth.transport.requests

        with self._lock, _google_errors():
            if not self._found.valid:
                self._found.refresh(google.auth.transport.requests.Request())
            return {"token": self._found.token, "expires_at": _soon()}


class S3Credentials:
    """Those of AWS's tools. A call gives keys in obstore's form."""

    refresh_threshold = datetime.timedelta(0)

    def __init__(self) -> None:
        import botocore.session

        with _aws_errors():
            session = botocore.session.get_session()
            self._found: Any = session.get_credentials()
            self.profile_region: str | None = session.get_config_variable("region")
        self.is_anonymous = self._found is None

    def __call__(self) -> dict[str, Any]:
        if self.is_anonymous:
            return {"access_key_id": "", "secret_access_key": "", "expires_at": None}
        with _aws_errors():
            keys = self._found.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": _soon(),
        }


def _soon() -> datetime.datetime:
    """When obstore is to ask again. Both libraries renew a token minutes before it expires."""
    return datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=30)


@contextlib.contextmanager
def _google_errors() -> Iterator[None]:
    from google.auth import exceptions

    try:
        yield
    except exceptions.GoogleAuthError as error:
        if error.retryable or isinstance(error, exceptions.TransportError):
            raise ConnectionError(f"no credentials: {error}") from error
        raise PermissionError(f"no credentials: {error}") from error


@contextlib.contextmanager
def _aws_errors() -> Iterator[None]:
    from botocore import exceptions

    transient = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.CredentialRetrievalError,
    )
    try:
        yield
    except transient as error:
        raise ConnectionError(f"no credentials: {error}") from error
    # It raises `RuntimeError` for keys that have expired.
    except (exceptions.BotoCoreError, exceptions.ClientError, RuntimeError) as error:
        raise PermissionError(f"no credentials: {error}") from error
