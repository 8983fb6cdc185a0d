"""Finished trials on disk, so that an interrupted experiment goes on where it stopped."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from perturbax.errors import InputError

FORMAT_VERSION = 1


class Journal:
    """A file of JSON lines: the settings, then a key and a value for each piece of work."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path = path
        self._entries: dict[str, Any] = {}
        header = {"format_version": FORMAT_VERSION, **settings}
        path.parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes() if path.exists() else b""
        *lines, torn = content.split(b"\n")
        try:
            found, *entries = [dict(json.loads(line)) for line in lines] or [header]
            self._entries = {entry["key"]: entry["value"] for entry in entries}
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged. Remove it to start those trials again.") from None
        if changed := [name for name in header if found.get(name) != header[name]]:
            name = changed[0]
            raise InputError(
                f"{path} holds trials with {name} {found.get(name)}, not {header[name]}. "
                "Choose another --out, or remove that file."
            )
        if torn:  # An interrupted write; its trial runs again.
            with path.open("r+b") as file:
                file.truncate(len(content) - len(torn))
        if not lines:
            self._append(header)

    def get(self, key: str) -> Any:
        """The value last put under `key`, or None."""
        return self._entries.get(key)

    def put(self, key: str, value: Any) -> None:
        self._append({"key": key, "value": value})
        self._entries[key] = value

    def _append(self, record: Mapping[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def fingerprint(model: Any) -> str:
    """A short digest of a model's data and settings."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(model):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:16]
