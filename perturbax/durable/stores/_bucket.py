"""A store on GCS or S3, through TensorStore's key-value store."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from perturbax.durable.stores._store import Buffer
from perturbax.errors import DamageError, InputError

# A request that is throttled, fails or is cut off is sent again, for about a minute in all.
RETRIES = {"max_retries": 8, "initial_delay": "0.25s", "max_delay": "16s"}
_DRIVERS = {"gs": "gcs", "s3": "s3"}


class Bucket:
    """Implements `Store`."""

    can_move = False

    def __init__(self, url: str) -> None:
        match = re.fullmatch(r"(gs|s3)://([^/]+)(.*)", url)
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
        span = slice(start, stop) if start or stop is not None else None
        with self._failing("read", key):
            try:
                found = self._files.read(key, byte_range=span).result()
            except ValueError as error:
                if not str(error).startswith("OUT_OF_RANGE"):
                    raise
                return b"" if stop is None else self.read(key, start, limit=limit)
        data = found.value if found.state == "value" else None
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
                self._files.write(key, data, if_equal=found.stamp.generation).result()

    def delete(self, key: str) -> None:
        with self._failing("delete", key):
            self._files.write(key, None).result()

    def files(self, folder: str, *, deep: bool = True) -> list[str]:
        return [key for key in self._list(folder, ()) if deep or "/" not in key[len(folder) :]]

    def folders(self, folder: str, skip: Collection[str] = ()) -> list[str]:
        paths = (key[len(folder) :] for key in self._list(folder, skip))
        return sorted({path.partition("/")[0] for path in paths if "/" in path} - {""})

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
        return spec | {"path": self._prefix + folder, f"{self._driver}_request_retries": RETRIES}

    @functools.cached_property
    def _files(self) -> ts.KvStore:
        return ts.KvStore.open(self.spec("")).result()

    def _list(self, folder: str, skip: Collection[str]) -> list[str]:
        """Lists the ranges of keys between those to `skip`, all at once."""
        bounds = [folder]
        for prefix in sorted(skip):
            bounds += [folder + prefix, _after(folder + prefix)]
        bounds.append(_after(folder))
        with self._failing("list", folder):
            listings = [
                self._files.list(ts.KvStore.KeyRange(start, stop))
                for start, stop in zip(bounds[::2], bounds[1::2], strict=True)
                if start != stop or not start
            ]
            return sorted(key.decode() for listing in listings for key in listing.result())

    @contextlib.contextmanager
    def _failing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore's only kind, with its own source lines appended.
            cause = str(error).partition(" [source locations")[0][:500]
            raise OSError(f"could not {action} {self.root}/{key} ({cause})") from error


def _after(prefix: str) -> str:
    """The least key after all that start with `prefix`; nothing, for no bound."""
    return prefix and prefix[:-1] + chr(ord(prefix[-1]) + 1)
