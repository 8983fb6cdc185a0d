"""A store on GCS or S3, through obstore."""

import contextlib
import functools
import io
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from perturbax.errors import DamageError, InputError
from perturbax.storage._client import RETRIES, Address, RangeError, this_process
from perturbax.storage._store import Buffer

PART_BYTES = 2**27  # A larger file is uploaded in parts. Each counts as a write.
_MOST_PARTS = 10_000  # Of one upload, on both services.
_PARTS_AT_A_TIME = 4
_PIECE_BYTES = 2**20  # A download is held in pieces of about this size, one at a time.
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"  # Each service has stricter rules of its own.
_T = TypeVar("_T")


class Bucket:
    """Implements `Store`."""

    can_move = False

    def __init__(self, url: str) -> None:
        match = re.fullmatch(rf"(gs|s3)://({_NAME})(/.*|)", url)
        if not match:
            raise InputError(
                f"Cannot save to {url}. Pass a path, gs://bucket/folder or s3://bucket/folder."
            )
        self._scheme, self._bucket = match[1], match[2]
        self._prefix = "".join(f"{part}/" for part in match[3].split("/") if part)
        self.root = f"{match[1]}://{match[2]}/{self._prefix}".removesuffix("/")

    def read(
        self, key: str, start: int = 0, stop: int | None = None, *, limit: int | None = None
    ) -> bytes | None:
        def collect(size: int, pieces: Iterator[memoryview]) -> bytes:
            if limit is not None and size > limit:
                raise DamageError(f"{self.root}/{key} has {size:,} bytes, over {limit:,}")
            data = io.BytesIO()  # Unlike `join`, it never holds the bytes twice.
            data.writelines(pieces)
            return data.getvalue()

        with self._failing("read", key):
            return self._download(key, start, stop, collect)

    def read_into(self, key: str, start: int, buffers: Sequence[np.ndarray]) -> int | None:
        def fill(size: int, pieces: Iterator[memoryview]) -> int:
            targets, target = iter(buffers), np.empty(0, np.uint8)
            for piece in pieces:
                rest = np.frombuffer(piece, np.uint8)
                while len(rest):
                    if not len(target):
                        target = next(targets)
                    count = min(len(rest), len(target))
                    target[:count] = rest[:count]
                    target, rest = target[count:], rest[count:]
            return size

        with self._failing("read", key):
            return self._download(key, start, start + sum(map(len, buffers)), fill)

    def write(self, key: str, *parts: Buffer, replace: bool = True) -> None:
        views = [memoryview(part.data if isinstance(part, np.ndarray) else part) for part in parts]
        views = [view.cast("B") for view in views if view.nbytes]
        size = sum(map(len, views))
        part_bytes = max(PART_BYTES, math.ceil(size / _MOST_PARTS))
        # obstore copies a buffer that it has to cut, but not the pieces that an iterator gives.
        pieces = [x[i : i + part_bytes] for x in views for i in range(0, len(x), part_bytes)]
        in_parts = size > part_bytes

        def upload(store: Any) -> None:
            store.put(
                self._prefix + key,
                iter(pieces),
                mode="overwrite" if replace or in_parts else "create",
                use_multipart=in_parts,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_A_TIME,
            )

        with self._failing("write", key), contextlib.suppress(FileExistsError):
            # An upload in parts can have no condition, and some servers ignore one.
            if replace or not self._exists(key):
                self._send(upload)

    def delete(self, key: str) -> None:
        with self._failing("delete", key), contextlib.suppress(FileNotFoundError):
            self._send(lambda store: store.delete(self._prefix + key))

    def files(self, folder: str, *, deep: bool = True) -> list[str]:
        path = self._prefix + folder
        with self._failing("list", folder):
            if deep:
                found = self._send(lambda store: store.list(path).collect())
            else:
                found = self._send(lambda store: store.list_with_delimiter(path))["objects"]
        # Some tools stand an empty object in for a folder, under the folder's key. obstore drops
        # that key's last "/", so it is known by what lies in the folder.
        keys = {each["path"] for each in found}
        folders = {key[: slash.start()] for key in keys for slash in re.finditer("/", key)}
        keys = {x["path"] for x in found if x["size"] or x["path"] not in folders}
        return sorted(key.removeprefix(self._prefix) for key in keys if key.startswith(path))

    def folders(self, folder: str, skip: Collection[str] = ()) -> list[str]:
        path = self._prefix + folder
        with self._failing("list", folder):
            found = self._send(lambda store: store.list_with_delimiter(path))["common_prefixes"]
        names = {each.removeprefix(path) for each in found}
        return sorted(name for name in names if not f"{name}/".startswith(tuple(skip)))

    def move(self, source: str, target: str) -> None:
        raise OSError(f"{self.root} is a bucket, which cannot rename.")

    def spec(self, folder: str) -> dict[str, Any]:
        address = self._address
        spec: dict[str, Any] = {"bucket": self._bucket, "path": self._prefix + folder}
        if self._scheme == "gs":
            if project := address.variable("GOOGLE_CLOUD_QUOTA_PROJECT"):
                spec["gcs_user_project"] = {"project_id": project}
            return spec | {"driver": "gcs", "gcs_request_retries": RETRIES}
        if address.endpoint:
            spec["endpoint"] = address.endpoint
            if address.is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # The endpoint names the bucket.
                del spec["bucket"]
        if region := this_process().client(address).region:
            spec["aws_region"] = region
        if address.variable("AWS_ACCESS_KEY_ID"):  # They come first anyway, after some noise.
            spec["aws_credentials"] = {"type": "environment"}
        if address.is_on("AWS_REQUEST_PAYER"):
            spec["requester_pays"] = True
        return spec | {"driver": "s3", "s3_request_retries": RETRIES}

    @functools.cached_property
    def _address(self) -> Address:
        return Address.from_environment(self._scheme, self._bucket)

    def _send(self, requests: Callable[[Any], _T]) -> _T:
        return this_process().send(self._address, requests)

    def _exists(self, key: str) -> bool:
        return self._download(key, 0, 0, lambda size, pieces: size) is not None

    def _download(
        self,
        key: str,
        start: int,
        stop: int | None,
        take: Callable[[int, Iterator[memoryview]], _T],
    ) -> _T | None:
        """`take` of the size and the pieces of a range; None if the file is missing."""
        options: dict[str, Any] = {}
        if stop is not None:
            options["range"] = start, max(stop, start + 1)  # No request can ask for no bytes.
        elif start:
            options["range"] = {"offset": start}

        def download(store: Any) -> _T:
            reply = store.get(self._prefix + key, options=options)
            if reply.meta["e_tag"] == '""' and not reply.meta["size"]:
                raise FileNotFoundError  # So SeaweedFS answers for a folder.
            if stop is not None and stop <= start:
                return take(0, iter(()))
            first, end = reply.range
            return take(end - first, map(memoryview, reply.stream(_PIECE_BYTES)))

        try:
            return self._send(download)
        except FileNotFoundError:
            return None
        except RangeError:
            return take(0, iter(()))

    @contextlib.contextmanager
    def _failing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"could not {action} {self.root}/{key} ({str(error)[:700]})") from error
