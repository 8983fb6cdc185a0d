"""Named checkpointables as a Manager's `state` and `extra`, and back.

The state is the dictionary of those that are pytrees, or the tree itself if "state" is the only
one. All else is in `extra`, as compressed JSON. What is the same everywhere only rank 0 saves.
"""

import base64
import dataclasses
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import msgspec
import numpy as np
from msgspec import Struct

from perturbax.errors import DamageError, InputError
from perturbax.layout.leaves import PyTree
from perturbax.runtime.adapter import _handlers as handlers
from perturbax.runtime.adapter import _trees as trees
from perturbax.runtime.adapter._context import MismatchError

STATE = "state"
_KEY = "px.Checkpointer"
_RESERVED = "", "metrics", "AUTO", "_CHECKPOINT_DELETION"
_LARGEST_PACKED = 2**20 - 64  # What fits in `extra`.


class _Note(Struct):
    """One rank's `extra`."""

    files: dict[str, handlers.Files]
    descriptions: dict[str, trees.Description] = {}
    custom_metadata: str = "null"  # As Python's JSON, which can hold NaN.


def check_names(checkpointables: Any) -> None:
    if not isinstance(checkpointables, dict):
        kind = type(checkpointables).__name__
        raise InputError(f"Pass checkpointables as a dictionary by name, not as a {kind}.")
    for name in checkpointables:
        if not isinstance(name, str) or name in _RESERVED:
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
    context: Any, checkpointables: dict[str, Any], custom_metadata: Any, describer: trees.Describer
) -> tuple[PyTree, Any]:
    """The state, and this rank's `extra`."""
    note, state, is_first = _Note({}), {}, jax.process_index() == 0
    for name, value in checkpointables.items():
        if kind := handlers.choose_handler(context, name, value):
            note.files[name] = handlers.save_files(context, kind, value)
            continue
        if not (jax.tree.leaves(value) or jax.tree.leaves(value, lambda x: x is None)):
            raise InputError(f"The checkpointable {name!r} is empty. Leave it out.")
        state[name] = trees.without_strings(value)
        if is_first:
            note.descriptions[name] = describer.describe(name, value)
    if is_first:
        note.custom_metadata = json.dumps(custom_metadata)
    packed = base64.b64encode(zlib.compress(msgspec.json.encode(note), 1)).decode()
    if len(packed) > _LARGEST_PACKED:
        raise InputError(
            f"The strings, metadata and checkpointables that are not pytrees ({[*note.files]}) "
            f"take {len(packed):,} bytes when compressed, over the limit of 1 MiB. Pass large "
            "data as a pytree of arrays."
        )
    # A Manager refuses a state without values.
    return _as_state(state, state) if jax.tree.leaves(state) else {"empty": 0}, {_KEY: packed}


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a save holds, but for the numbers in its pytrees."""

    descriptions: dict[str, trees.Description]
    files: dict[str, handlers.Files]  # Those of all ranks together.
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

    def metadata(self) -> dict[str, Any]:
        found = {name: trees.abstract_tree(each) for name, each in self.descriptions.items()}
        return found | dict.fromkeys(self.files)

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
        # Iterators change in place, so they come last: if the trees fail, they stay as they were.
        return {
            name: requests[name].finish(state[name])
            if name in requests
            else handlers.load_files(context, name, self.files[name], value)
            for name, value in abstract.items()
        }


def _as_state(some: dict[str, PyTree], saved: dict[str, Any]) -> PyTree:
    return some[STATE] if list(saved) == [STATE] else some
