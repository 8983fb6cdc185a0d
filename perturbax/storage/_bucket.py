"""A store on GCS or S3, through TensorStore's key-value store."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from perturbax.errors import DamageError, InputError
from perturbax.storage._store import Buffer

# A request that is throttled, fails or is cut off is sent again, for about a minute in all.
RETRIES = {"max_retries": 8, "initial_delay": "0.25s", "max_delay": "16s"}
_DRIVERS = {"gs": "gcs", "s3": "s3"}
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"  # Each service has stricter rules of its own.


class Bucket:
    """Implements `Store`."""

    can_move = False

    def __init__(self, url: str) -> None:
        match = re.fullmatch(rf"(gs|s3)://({_NAME})(/.*|)", url)
        if not match:
            raise InputError(
                f"Cannot save to {url}. Pass a path, gs://bucket/folder or s3://bucket/folder."
            )
        self._driver, self._bucket = _DRIVERS[match[1]], match[2]
        self._prefix = "".join(f"{part}/" for part in match[3].split("/") if part)
        self.root = f"{match[1]}://{match[2]}/{self._prefix}".removesuffix("/")

    def read(
        self, key: str, start: int = 0, stop: int | None = None, *, limit: int | None = None
    ) -> bytes | None:
        with self._failing("read", key):
            data = self._read(key, start, stop if stop is None else max(start, stop))
        if data and limit is not None and len(data) > limit:
            raise DamageError(f"{self.root}/{key} has {len(data):,} bytes, over {limit:,}")
        return data

    def read_into(self, key: str, start: int, buffers: Sequence[np.ndarray]) -> int | None:
        data = self.read(key, start, start + sum(map(len, buffers)))
        if data is None:
            return None
        rest = np.frombuffer(data, np.uint8)
        for buffer in buffers:
            buffer[: len(rest)], rest = rest[: len(buffer)], rest[len(buffer) :]
        return len(data)

    def write(self, key: str, *parts: Buffer, replace: bool = True) -> None:
        data = b"".join(part.data if isinstance(part, np.ndarray) else part for part in parts)
        with self._failing("write", key):
            if replace:
                self._files.write(key, data).result()
            elif (found := self._files.read(key).result()).state == "missing":
                stamp = self._files.write(key, data, if_equal=found.stamp.generation).result()
                # TensorStore reports a missing S3 bucket as it does a race that was lost.
                if not stamp.generation and self._read(key, 0, None) is None:
                    raise OSError("it was refused, though no such file is there")

    def delete(self, key: str) -> None:
        with self._failing("delete", key):
            self._files.write(key, None).result()

    def files(self, folder: str, *, deep: bool = True) -> list[str]:
        # Some tools stand an empty object in for a folder, under the folder's key.
        paths = (path for path in self._list(folder, deep) if path and not path.endswith("/"))
        return sorted(folder + path for path in paths if deep or "/" not in path)

    def folders(self, folder: str, skip: Collection[str] = ()) -> list[str]:
        names = {path.partition("/")[0] for path in self._list(folder, False) if "/" in path}
        return sorted(name for name in names if name and not f"{name}/".startswith(tuple(skip)))

    def move(self, source: str, target: str) -> None:
        raise OSError(f"{self.root} is a bucket, which cannot rename.")

    def spec(self, folder: str) -> dict[str, Any]:
        spec: dict[str, Any] = {"driver": self._driver, "bucket": self._bucket}
        if self._driver == "s3":  # As the AWS tools read them.
            for field, names in {
                "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
                "aws_region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
            }.items():
                if value := next(filter(None, map(os.environ.get, names)), None):
                    spec[field] = value.rstrip("/")
            if os.environ.get("AWS_ACCESS_KEY_ID"):  # They come first anyway, after some noise.
                spec["aws_credentials"] = {"type": "environment"}
        return spec | {"path": self._prefix + folder, f"{self._driver}_request_retries": RETRIES}

    @functools.cached_property
    def _files(self) -> ts.KvStore:
        return ts.KvStore.open(self.spec("")).result()

    @functools.cached_property
    def _gcs_lister(self) -> Any:
        from perturbax.storage._gcs_listing import GcsLister  # It is slow to import.

        return GcsLister(self._bucket, RETRIES)

    def _read(self, key: str, start: int, stop: int | None) -> bytes | None:
        span = slice(start, stop) if start or stop is not None else None
        try:
            found = self._files.read(key, byte_range=span).result()
        except ValueError as error:
            if not str(error).startswith("OUT_OF_RANGE"):
                raise
            if stop is None:
                return b""
            rest = self._read(key, start, None)  # The file is short, unless it was just replaced.
            return rest and rest[: stop - start]
        return found.value if found.state == "value" else None

    def _list(self, folder: str, deep: bool) -> list[str]:
        """Paths within `folder`. Unless `deep`, a folder's own path may stand for its files."""
        with self._failing("list", folder):
            if self._driver == "gcs":
                prefix = self._prefix + folder
                return [key[len(prefix) :] for key in self._gcs_lister.list(prefix, deep=deep)]
            # TensorStore asks S3 for a prefix and nothing else, so ranges that leave out large
            # folders would each read through them.
            after = folder and folder[:-1] + chr(ord(folder[-1]) + 1)
            keys = self._files.list(ts.KvStore.KeyRange(folder, after)).result()
            return [key.decode()[len(folder) :] for key in keys]

    @contextlib.contextmanager
    def _failing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise _explain(error, f"could not {action} {self.root}/{key}") from error


def _explain(error: Exception, attempt: str) -> OSError:
    """A failure of a bucket as `Store` raises it. TensorStore raises only `ValueError`."""
    text = str(error)
    cause = re.split(r" \[(?:source locations|[\w-]+=)", text)[0][:500]  # Without its annotations.
    if status := re.search(r"http_response_code='(\d+)'", text):
        cause += f" [HTTP {status[1]}]"
    is_denial = isinstance(error, PermissionError) or text.startswith(("PERMISSION", "UNAUTH"))
    return (PermissionError if is_denial else OSError)(f"{attempt} ({cause})")
