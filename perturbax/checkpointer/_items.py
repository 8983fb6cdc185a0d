"""Named checkpointables as the engine's state, `extra` and items; and back.

The state is the dictionary of those that are pytrees, or the tree itself if "state" is the only
one. Orbax's handlers write the others to a temporary folder. A full checkpoint has all of them as
Orbax would. Patches and snapshots hold only numbers, so each save's `extra` has the rest too.
"""

import asyncio
import base64
import contextlib
import contextvars
import dataclasses
import json
import pathlib
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import msgspec
import numpy as np
from etils import epath
from msgspec import Struct
from orbax.checkpoint import v1

from perturbax.checkpointer import _trees as trees
from perturbax.checkpointer._trees import MismatchError
from perturbax.errors import DamageError, InputError
from perturbax.formats import is_item_name, stays_inside
from perturbax.layout.leaves import PyTree
from perturbax.saves import Items, filenames
from perturbax.threads import Threads

STATE, METRICS = "state", "metrics"
_KEY = "px.Checkpointer"
_RESERVED = METRICS, "AUTO", "_CHECKPOINT_DELETION"
_LARGEST_PACKED = 2**20 - 64  # What fits in `extra`.


class _Files(Struct):
    """What a handler wrote."""

    handler: str  # Its class's name, without the module, which may move between releases.
    contents: dict[str, bytes]  # By path.


class _Note(Struct):
    """One rank's `extra`. What is the same on all ranks only rank 0 has."""

    files: dict[str, _Files]
    descriptions: dict[str, trees.Description] = {}
    custom_metadata: str = "null"  # As Python's JSON, which can hold NaN.


class Parts(NamedTuple):
    """The arguments of `Engine.save`."""

    state: PyTree
    extra: Any
    items: Items


def check_names(checkpointables: Any) -> None:
    if not isinstance(checkpointables, dict):
        kind = type(checkpointables).__name__
        raise InputError(f"Pass checkpointables as a dictionary by name, not as a {kind}.")
    for name in checkpointables:
        if not (isinstance(name, str) and is_item_name(name)) or name in _RESERVED:
            raise InputError(f"Orbax does not allow {name!r} as a checkpointable's name.")


def as_json(name: str, value: Any) -> Any:
    """A copy of `value` as it will come back. Arrays become numbers or lists."""

    def convert(x: Any) -> Any:
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return x.tolist()
        raise TypeError(f"it holds a {type(x).__name__}")

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be JSON data, but {error}.") from None


def split(
    context: Any,
    checkpointables: dict[str, Any],
    metrics: Any,
    custom_metadata: Any,
    describer: trees.Describer,
) -> Parts:
    note, is_first = _Note({}), jax.process_index() == 0
    state, strings, files, others = {}, {}, {}, {}
    for name, value in sorted(checkpointables.items()):
        if kind := _choose_handler(context, name, value):
            note.files[name], others[name] = _save_files(context, kind, value), kind
            files |= {f"{name}/{path}": x for path, x in note.files[name].contents.items()}
            continue
        if not (jax.tree.leaves(value) or jax.tree.leaves(value, lambda x: x is None)):
            raise InputError(f"The checkpointable {name!r} is empty. Leave it out.")
        state[name], own = trees.take_out_strings(name, value)
        strings |= own
        if is_first:
            note.descriptions[name] = describer.describe(name, value)
    if not any(map(np.size, jax.tree.leaves(state))):
        # The engine saves no state without values. Orbax loads nothing under this name.
        state = {name: jax.tree.map(lambda _: None, tree) for name, tree in state.items()}
        state[METRICS] = {"placeholder": 0}
    handlers = dict.fromkeys(state, v1.handlers.PyTreeHandler) | others
    if metrics is not None:
        handlers[METRICS] = v1.handlers.global_registry().get(METRICS)
    if is_first:
        note.custom_metadata = json.dumps(custom_metadata)
        if metrics is not None:
            files[f"{METRICS}/{METRICS}"] = json.dumps(metrics).encode()
    names = {name: _full_name(kind) for name, kind in handlers.items()}
    structures = {name: jax.tree.structure(state[name]) for name in sorted(state)}
    items = Items(names, structures, strings, files, custom_metadata)
    return Parts(_as_state(state, state), _pack(note), items)


def _pack(note: _Note) -> dict[str, str]:
    packed = base64.b64encode(zlib.compress(msgspec.json.encode(note), 1)).decode()
    if len(packed) > _LARGEST_PACKED:
        raise InputError(
            f"The strings, metadata and checkpointables that are not pytrees ({[*note.files]}) "
            f"take {len(packed):,} bytes when compressed, over the limit of 1 MiB. Pass large "
            "data as a pytree of arrays."
        )
    return {_KEY: packed}


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a save holds, but for the numbers in its pytrees."""

    descriptions: dict[str, trees.Description]
    files: dict[str, _Files]  # Those of all ranks together.
    custom_metadata: Any

    @classmethod
    def of(cls, extras: Sequence[str]) -> Self | None:
        """From each rank's `extra` as JSON. None if a `Checkpointer` did not save them."""
        values = list(map(json.loads, extras))
        if not (values and all(isinstance(x, dict) and _KEY in x for x in values)):
            return None
        try:
            texts = (zlib.decompress(base64.b64decode(x[_KEY])) for x in values)
            first, *others = (msgspec.json.decode(text, type=_Note) for text in texts)
            for name, files in (pair for note in others for pair in note.files.items()):
                merged = first.files.setdefault(name, files)
                merged.contents = files.contents | merged.contents
            return cls(first.descriptions, first.files, json.loads(first.custom_metadata))
        except (ValueError, TypeError, zlib.error) as error:
            raise DamageError(f"A checkpoint's `extra` is not a Checkpointer's: {error}") from None

    def abstract_trees(self) -> dict[str, PyTree]:
        return {name: trees.abstract_tree(each) for name, each in self.descriptions.items()}

    def metadata(self, context: Any) -> dict[str, Any]:
        if not self.files:
            return self.abstract_trees()
        with self._unpacked(context) as folder:
            return self.abstract_trees() | v1.checkpointables_metadata(folder).metadata

    def load(
        self, context: Any, abstract: dict[str, Any] | None, read: Callable[[PyTree], PyTree]
    ) -> dict[str, Any]:
        """The checkpointables named in `abstract`, or all. `read` fills a part of the state."""
        names = [*self.descriptions, *self.files]
        abstract = abstract or dict.fromkeys(names)
        if unknown := [name for name in abstract if name not in names]:
            raise MismatchError(f"The checkpoint has no checkpointables {unknown}. It has {names}.")
        partial = context.pytree.loading.partial_load
        requests = {
            name: trees.request_tree(name, self.descriptions[name], value, partial)
            for name, value in abstract.items()
            if name in self.descriptions
        }
        state = {name: request.template for name, request in requests.items()}
        if jax.tree.leaves(state):
            values = jax.tree.leaves(read(_as_state(state, self.descriptions)))
            state = jax.tree.structure(state).unflatten(values)
        loaded = {name: request.finish(state[name]) for name, request in requests.items()}
        # Iterators change in place, so they come last: if the trees fail, they stay as they were.
        if others := {name: value for name, value in abstract.items() if name in self.files}:
            with self._unpacked(context) as folder:
                loaded |= v1.load_checkpointables(folder, others)
        return {name: loaded[name] for name in abstract}

    def unpack(self, folder: pathlib.Path) -> None:
        """Write the items that are no pytrees, as in a step's folder."""
        for name, files in self.files.items():
            if not (is_item_name(name) and all(map(stays_inside, files.contents))):
                raise DamageError(f"The checkpointable {name!r} has a file outside its folder.")
            (folder / name).mkdir(parents=True)
            for key, data in files.contents.items():
                (path := folder / name / key).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)

    @contextlib.contextmanager
    def _unpacked(self, context: Any) -> Iterator[str]:
        """Enter `context`, with a step of Orbax's that holds what is no pytree."""
        entries = context.checkpointables.registry.get_all_entries()
        known = {kind.__qualname__: _full_name(kind) for kind, _ in entries}
        handlers = {name: known.get(x.handler, x.handler) for name, x in self.files.items()}
        with tempfile.TemporaryDirectory(prefix="perturbax-") as root, v1.Context(context):
            self.unpack(folder := pathlib.Path(root, "step"))
            (folder / filenames.STEP_METADATA).write_text(json.dumps({"item_handlers": handlers}))
            (folder / filenames.MARKER).touch()
            yield str(folder)


def _as_state(some: dict[str, PyTree], saved: dict[str, Any]) -> PyTree:
    return some[STATE] if list(saved) == [STATE] else some


# Orbax's handlers.


@dataclasses.dataclass(frozen=True)
class _Created:
    """Orbax's `PathAwaitingCreation`, for a folder that needs no waiting."""

    path: epath.Path

    def __truediv__(self, other: Any) -> "_Created":
        return _Created(self.path / getattr(other, "path", other))

    async def await_creation(self) -> epath.Path:
        self.path.mkdir(parents=True, exist_ok=True)
        return self.path


def _choose_handler(context: Any, name: str, value: Any) -> type | None:
    """The handler that Orbax would save `value` with, or None for a pytree."""
    registry, for_trees = context.checkpointables.registry, v1.handlers.PyTreeHandler
    if value is None:
        raise InputError(f"The checkpointable {name!r} is None. Leave it out.")
    if registry.has(name) and not isinstance(value, v1.StatefulCheckpointable):
        kind = registry.get(name)
        if kind is for_trees and not trees.is_tree(value):
            raise InputError(f"{name!r} has a leaf that is not an array, a number or a string.")
        return None if kind is for_trees else kind
    for kind in reversed([kind for kind, only in registry.get_all_entries() if only is None]):
        if kind is for_trees and trees.is_tree(value):
            return None
        if kind is not for_trees and kind().is_handleable(value):
            return kind
    raise MismatchError(
        f"The checkpointable {name!r} is not a pytree of arrays, numbers and strings, and no "
        f"handler takes a {type(value).__name__}. Register one, or give it `save` and `load`."
    )


def _save_files(context: Any, kind: type, value: Any) -> _Files:
    async def save(folder: str) -> None:
        with v1.Context(context):
            if (rest := await kind().save(_Created(epath.Path(folder)), value)) is not None:
                await rest

    with tempfile.TemporaryDirectory(prefix="perturbax-") as folder:
        with Threads(1, "perturbax-handler") as thread:  # A notebook's own has an event loop.
            thread.submit(contextvars.copy_context().run, asyncio.run, save(folder)).result()
        paths = sorted(path for path in pathlib.Path(folder).rglob("*") if path.is_file())
        contents = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return _Files(kind.__qualname__, contents)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
