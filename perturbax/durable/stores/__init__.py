"""Files by name, in a folder or a bucket. Nothing here caches what it has seen."""

import os

from perturbax.durable.stores._bucket import Bucket
from perturbax.durable.stores._folder import Folder
from perturbax.durable.stores._store import Buffer, Store, in_parallel

__all__ = ["Bucket", "Buffer", "Folder", "Store", "in_parallel", "is_url", "open_store"]


def is_url(directory: str | os.PathLike) -> bool:
    return "://" in os.fspath(directory)


def open_store(directory: str | os.PathLike) -> Store:
    """The store at a path or a URL. A later change of the working directory does not move it."""
    text = os.fspath(directory).removeprefix("file://")
    return Bucket(text) if is_url(text) else Folder(os.path.abspath(os.path.expanduser(text)))
