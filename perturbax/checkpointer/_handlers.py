"""Checkpointables that are not pytrees: Grain's iterators, JSON, protocol buffers, a user's own.

Their Orbax handlers write to a temporary folder, and its small files are saved as `extra`.
"""

import asyncio
import contextvars
import dataclasses
import pathlib
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from etils import epath
from msgspec import Struct
from orbax.checkpoint import v1

from perturbax.errors import DamageError, InputError
from perturbax.formats import stays_inside
from perturbax.runtime.adapter._context import MismatchError, inside
from perturbax.runtime.adapter._trees import is_tree


class Files(Struct):
    """What a handler wrote."""

    handler: str
    contents: dict[str, bytes]  # By path.


@dataclasses.dataclass(frozen=True)
class _Created:
    """Orbax's `PathAwaitingCreation`, for a folder that exists already."""

    path: epath.Path

    def __truediv__(self, other: Any) -> "_Created":
        return _Created(self.path / getattr(other, "path", other))

    async def await_creation(self) -> epath.Path:
        self.path.mkdir(parents=True, exist_ok=True)
        return self.path


def choose_handler(context: Any, name: str, value: Any) -> type | None:
    """The handler that Orbax would save `value` with, or None for a pytree."""
    registry, trees = context.checkpointables.registry, v1.handlers.PyTreeHandler
    if value is None:
        raise InputError(f"The checkpointable {name!r} is None. Leave it out.")
    if registry.has(name) and not isinstance(value, v1.StatefulCheckpointable):
        kind = registry.get(name)
        if kind is trees and not is_tree(value):
            raise InputError(f"{name!r} has a leaf that is not an array, a number or a string.")
        return None if kind is trees else kind
    for kind, only_for in reversed(registry.get_all_entries()):
        if only_for is None and (is_tree(value) if kind is trees else kind().is_handleable(value)):
            return None if kind is trees else kind
    raise MismatchError(
        f"The checkpointable {name!r} is not a pytree of arrays, numbers and strings, and no "
        f"handler takes a {type(value).__name__}. Register one, or give it `save` and `load`."
    )


def save_files(context: Any, kind: type, value: Any) -> Files:
    with tempfile.TemporaryDirectory(prefix="perturbax-") as folder:
        _run(context, lambda: kind().save(_Created(epath.Path(folder)), value))
        paths = sorted(path for path in pathlib.Path(folder).rglob("*") if path.is_file())
        contents = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return Files(_name(kind), contents)


def load_files(context: Any, name: str, files: Files, abstract: Any) -> Any:
    kinds = (kind for kind, _ in context.checkpointables.registry.get_all_entries())
    if (kind := next((k for k in kinds if _name(k) == files.handler), None)) is None:
        raise MismatchError(f"{name!r} was saved by the handler {files.handler}. Register it.")
    with _unpacked(name, files) as folder:
        return _run(context, lambda: kind().load(folder, abstract))


@contextmanager
def _unpacked(name: str, files: Files) -> Iterator[epath.Path]:
    with tempfile.TemporaryDirectory(prefix="perturbax-") as folder:
        for key, data in files.contents.items():
            if not stays_inside(key):
                raise DamageError(f"The checkpointable {name!r} has a file outside its folder.")
            (path := pathlib.Path(folder, key)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield epath.Path(folder)


def _name(kind: type) -> str:
    """Without the module, which may move between releases."""
    return kind.__qualname__


def _run(context: Any, begin: Callable[[], Awaitable[Awaitable[Any] | None]]) -> Any:
    """Both halves of a handler's call. A notebook's thread has an event loop already."""

    async def both() -> Any:
        with inside(context):
            rest = await begin()
            return None if rest is None else await rest

    with ThreadPoolExecutor(1, "perturbax-handler") as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, both()).result()
