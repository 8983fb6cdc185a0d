"""Digests, and JSON that carries its own digest and format version."""

import json
import os
from typing import Any

import numpy as np
import xxhash
from etils import epath

from perturbax._errors import DamageError, StorageError

FORMAT = 1
_DIGEST_LENGTH = 16
_BLOCK = 2**22


def digest(data: bytes | np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(as_bytes(data) if isinstance(data, np.ndarray) else data)  # type: ignore


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def file_digest(path: epath.Path) -> tuple[int, str]:
    """The size and digest of a file."""
    state, size = xxhash.xxh3_64(), 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            state.update(block)
            size += len(block)
    return size, state.hexdigest()


def seal(body: dict[str, Any]) -> bytes:
    """A line with the digest of the rest, then `body` as JSON."""
    text = json.dumps({"format": FORMAT, **body}, separators=(",", ":")).encode()
    return digest(text).encode() + b"\n" + text


def unseal(data: bytes, source: object) -> dict[str, Any]:
    text = data[_DIGEST_LENGTH + 1 :]
    if data[: _DIGEST_LENGTH + 1] != digest(text).encode() + b"\n":
        raise DamageError(f"{source} does not match its digest")
    body = json.loads(text)
    if body["format"] != FORMAT:
        raise StorageError(
            f"{source} has format {body['format']}, and this release reads format {FORMAT}. "
            "Upgrade perturbax."
        )
    return body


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


def list_names(folder: epath.Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except FileNotFoundError:
        return []


def list_files(folder: epath.Path) -> list[epath.Path]:
    """Every file below `folder`."""
    paths = [folder / name for name in list_names(folder)]
    return [file for path in paths for file in (list_files(path) if path.is_dir() else [path])]
