"""Digests, and JSON that carries its own digest and format version."""

import json
import os
from typing import Any

import numpy as np
import xxhash
from etils import epath

from perturbax.errors import DamageError, StorageError

FORMAT = 1
_DIGEST_LENGTH = 16
_BLOCK = 2**22
_LARGEST_RECORD = 2**30


def digest(data: bytes | np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(as_bytes(data) if isinstance(data, np.ndarray) else data)  # type: ignore


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def file_digest(path: epath.Path, skip: int = 0) -> tuple[int, str]:
    """The size and digest of a file, less its first `skip` bytes."""
    state, size = xxhash.xxh3_64(), 0
    with path.open("rb") as file:
        file.read(skip)
        while block := file.read(_BLOCK):
            state.update(block)
            size += len(block)
    return size, state.hexdigest()


def seal(body: dict[str, Any]) -> bytes:
    """A line with the digest of the rest, then `body` as JSON."""
    text = json.dumps({"format": FORMAT, **body}, separators=(",", ":")).encode()
    if len(text) + _DIGEST_LENGTH >= _LARGEST_RECORD:
        raise StorageError(
            f"A record would take {len(text):,} bytes, over the limit of 1 GiB. Pass less as "
            "`extra`, or stack like leaves into one."
        )
    return digest(text).encode() + b"\n" + text


def unseal(data: np.ndarray, source: object) -> dict[str, Any]:
    """Undo `seal`. The bytes may be a mapped file, which is copied only if it is intact."""
    _check_size(len(data), source)
    text = data[_DIGEST_LENGTH + 1 :]
    _check_digest(data[: _DIGEST_LENGTH + 1].tobytes(), digest(text), source)
    try:
        body = json.loads(text.tobytes())
        newer = body["format"] > FORMAT
    except (ValueError, RecursionError, LookupError, TypeError):
        raise DamageError(f"{source} is not a record") from None
    if newer:
        raise StorageError(
            f"{source} has format {body['format']}, and this release reads format {FORMAT}. "
            "Upgrade perturbax."
        )
    return body


def read_sealed(path: epath.Path) -> dict[str, Any]:
    """Unseal a file. A large one is loaded only once it is known to be intact."""
    try:
        _check_size(size := path.stat().length, path)
        if size > _BLOCK:
            with path.open("rb") as file:
                line = file.read(_DIGEST_LENGTH + 1)
            _check_digest(line, file_digest(path, skip=len(line))[1], path)  # type: ignore
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    return unseal(np.frombuffer(read_file(path), np.uint8), path)


def _check_size(size: int, source: object) -> None:
    if size > _LARGEST_RECORD:
        raise DamageError(f"{source} has {size:,} bytes of metadata, over the limit of 1 GiB")


def _check_digest(line: bytes, found: str, source: object) -> None:
    if line != found.encode() + b"\n":
        raise DamageError(f"{source} does not match its digest")


def read_file(path: epath.Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None


def write_file(path: epath.Path, data: bytes) -> None:
    path.write_bytes(data)
    sync(path)


def sync(path: epath.Path) -> None:
    """Make a file outlast a power cut. An object store needs no help with that."""
    if is_local(path):
        for target in path, path.parent:
            descriptor = os.open(target, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    """`path`, proof against a later change of the working directory."""
    text = os.fspath(path)
    return epath.Path(os.path.abspath(os.path.expanduser(text)) if is_local(text) else text)


def stays_inside(name: str) -> bool:
    """Whether a folder joined with `name` is a path within that folder."""
    return "\0" not in name and not {"", ".", ".."} & {*name.split("/")}


def list_names(folder: epath.Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except FileNotFoundError:
        return []


def list_files(path: epath.Path) -> list[epath.Path]:
    """`path` if it is a file, else every file below it."""
    if not path.is_dir():
        return [path] if path.exists() else []
    return [file for name in list_names(path) for file in list_files(path / name)]
