"""Files by name, in a folder or a bucket. Nothing here caches what it has seen."""

import contextlib
import os
import re

from perturbax.errors import InputError
from perturbax.storage._bucket import Bucket
from perturbax.storage._folder import Folder
from perturbax.storage._store import Buffer, Store
from perturbax.threads import in_parallel

__all__ = [
    "Bucket",
    "Buffer",
    "Folder",
    "Store",
    "in_parallel",
    "is_link",
    "is_url",
    "open_store",
    "syncing_once",
]


def is_url(directory: str | os.PathLike) -> bool:
    return "://" in os.fspath(directory)


def is_link(store: Store, key: str) -> bool:
    """Whether the user has put a symbolic link in the place of this file or folder."""
    return store.can_move and os.path.islink(os.path.join(store.root, key.removesuffix("/")))


def syncing_once(store: Store, folder: str) -> contextlib.AbstractContextManager[None]:
    """Surrounds many writes below `folder`, which need to outlast a power cut only once it ends."""
    return store.syncing_once(folder) if isinstance(store, Folder) else contextlib.nullcontext()


def open_store(directory: str | os.PathLike) -> Store:
    """The store at a path or a URL. A later change of the working directory does not move it."""
    text = os.fspath(directory).removeprefix("file://")
    if not text:
        raise InputError('The directory is "". Name a folder, or pass "." for the current one.')
    if re.match(r"(gs|s3):(?!//)", text):
        raise InputError(
            f"{text} would be a local folder. For a bucket write {text[:3]}//bucket/folder, as a "
            "string: `pathlib` drops the second slash."
        )
    return Bucket(text) if is_url(text) else Folder(os.path.abspath(os.path.expanduser(text)))
