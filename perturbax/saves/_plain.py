"""Checkpoints that plain Orbax wrote: which there are, and when they were written."""

import itertools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from perturbax.errors import DamageError
from perturbax.formats import Keys, is_item_name, nest
from perturbax.saves import filenames
from perturbax.storage import Store, in_parallel

# With Orbax's optional `step_prefix`. A process's part of an item only looks like one.
STEP_FOLDER = re.compile(r"(?!ocdbt\.process_)(?:.+_)?([0-9]{1,18})")
# A date or the seconds since 1970, after a prefix that trainers do not give their steps.
_DATED = re.compile(
    r"(?!(step|checkpoint|ckpt)_[0-9]+$)"
    r".*(?<![0-9])(20[0-9]{2}[-_.]?(0[1-9]|1[0-2])[-_.]?[0-3][0-9].*|1[5-9][0-9]{8}([0-9]{3})?)"
)
# The msgpack file in which Orbax 0.4 kept a tree and some leaves; or the name of a lone array.
AGGREGATE = "checkpoint"
_TREE_FILES = (
    filenames.TREE,
    AGGREGATE,
    filenames.MANIFEST,
    filenames.SHARDINGS,
    f"{AGGREGATE}/.zarray",
)
_TREE_HANDLER = re.compile(r"orbax\..*\.(Standard|PyTree)(Checkpoint)?Handler")
EXPORT = "perturbax_export"  # In the metadata of an exported checkpoint: where it came from.
METRICS = "metrics"  # The item in which Orbax's managers keep them.
_SEQUENCE = 1  # Orbax's kind of key for a position.
_EMPTY = {"List": list, "Tuple": tuple, "Dict": dict}


class Plain(NamedTuple):
    step: int
    folder: str  # Or a file's name, for safetensors and for Flax's msgpack.

    @property
    def is_file(self) -> bool:
        return bool(self.folder) and not self.folder.endswith("/")

    @property
    def is_numbered(self) -> bool:
        """Whether its folder has the name that Orbax gives a step by default."""
        return self.folder.removeprefix(filenames.OLD_STEPS)[:-1].isdigit()

    def where(self, store: Store) -> str:
        return f"{store.root}/{self.folder}".removesuffix("/")


def list_plain(store: Store, parent: str, skip: Collection[str] = ()) -> list[Plain]:
    """The steps of Orbax's in `parent`. Beside numbered ones, "ema_100" is the user's own."""
    steps = list_like_steps(store, parent, skip)
    return [each for each in steps if each.is_numbered] or steps


def list_like_steps(store: Store, parent: str, skip: Collection[str] = ()) -> list[Plain]:
    """The finished checkpoints in `parent` that are named like steps, and have no label of ours."""
    matches = filter(None, map(STEP_FOLDER.fullmatch, store.folders(parent, skip)))
    names = [x for x in matches if x[0] == x[1] or not _DATED.fullmatch(x[0])]
    steps = [Plain(int(x[1]), f"{parent}{x[0]}/") for x in names]

    def is_step(step: Plain) -> bool:
        if store.read(step.folder + filenames.LABEL, 0, 1) is not None:
            return False
        if not (is_finished(store, step.folder) and trees(store, step.folder)):
            return False
        is_left = store.can_move and store.read(step.folder + filenames.LEFT, 0, 1) is not None
        return not is_left or store.read(step.folder + filenames.STEP_METADATA, 0, 1) is not None

    return list(itertools.compress(steps, in_parallel(is_step, steps)))


def is_finished(store: Store, folder: str) -> bool:
    """Orbax marks a step once it is whole. In a file system it may rename it instead."""
    if store.read(folder + filenames.MARKER, 0, 1) is not None:
        return True
    if not store.can_move:
        return False
    try:
        metadata = json.loads(store.read(folder + filenames.STEP_METADATA) or b"")
        return "init_timestamp_nsecs" not in metadata or bool(metadata["commit_timestamp_nsecs"])
    except KeyError:
        return False
    except (ValueError, TypeError):  # Early releases of Orbax wrote no such file.
        return True


def trees(store: Store, folder: str) -> list[str]:
    """The folders of a step that hold a pytree, or that did before they lost files."""
    if store.read(folder + filenames.TREE, 0, 1) is not None:
        return [folder]
    handlers = read_handlers(store, folder) or {}
    listed = {name for name, handler in handlers.items() if _TREE_HANDLER.fullmatch(str(handler))}
    if not listed and has_tree(store, folder):
        return [folder]
    found = {name for name in store.folders(folder) if has_tree(store, f"{folder}{name}/")}
    return [f"{folder}{name}/" for name in sorted(listed | found)]


def has_tree(store: Store, folder: str) -> bool:
    """Whether any file of a pytree lies directly in `folder`."""
    return any(store.read(folder + file, 0, 1) is not None for file in _TREE_FILES)


def read_handlers(store: Store, folder: str) -> dict[str, Any] | None:
    """What wrote each item of a step. Early releases of Orbax do not say."""
    handlers = read_object(store, folder + filenames.STEP_METADATA).get("item_handlers")
    if not isinstance(handlers, dict):
        return None
    return {name: handler for name, handler in handlers.items() if is_item_name(name)}


def read_object(store: Store, key: str) -> dict[str, Any]:
    """A file that only describes a checkpoint: its JSON object, or else an empty one."""
    return found if isinstance(found := _read_any(store, key), dict) else {}


def read_notes(store: Store, plain: Plain) -> tuple[float | None, Any]:
    """When a step was committed, in seconds since 1970, and its metrics. Either may be None."""
    label = read_object(store, plain.folder + filenames.STEP_METADATA)
    time, metrics = label.get("commit_timestamp_nsecs"), label.get("metrics") or None
    if metrics is None:
        files = store.files(f"{plain.folder}{METRICS}/", deep=False)
        metrics = next((x for key in files if (x := _read_any(store, key)) is not None), None)
    return time / 1e9 if isinstance(time, int) else None, metrics


def _read_any(store: Store, key: str) -> Any:
    try:
        return json.loads((store.read(key) or b"").decode(errors="surrogateescape"))
    except ValueError:
        return None


def unreadable(where: str, error: object) -> DamageError:
    return DamageError(
        f"The checkpoint {where} cannot be read: {str(error)[:300]}. Put its files back, or ask "
        "for an earlier `step`."
    )


class Node(NamedTuple):
    """A leaf, or an empty container."""

    keys: Keys  # Positions are integers, and all other keys strings.
    kind: str  # Orbax's name for its type.
    is_array: bool  # Whether it holds numbers.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.keys))

    def blank(self) -> Any:
        """What stands for it, if it is no array."""
        return _EMPTY[self.kind]() if self.kind in _EMPTY else None


def parse_nodes(metadata: dict[str, Any]) -> list[Node]:
    """From the contents of Orbax's file `_METADATA`."""
    nodes = []
    for entry in metadata["tree_metadata"].values():
        keys = ((x["key"], x["key_type"] == _SEQUENCE) for x in entry["key_metadata"])
        path = tuple(int(key) if is_index and key.isdigit() else key for key, is_index in keys)
        kind = entry["value_metadata"]["value_type"]
        nodes.append(Node(path, kind, kind not in (*_EMPTY, "None", "NamedTuple", "string")))
    return nodes


def holds_only_json(nodes: Sequence[Node]) -> bool:
    """Whether a tree has Python's numbers and strings for leaves, and no arrays."""
    return all(node.kind == "scalar" for node in nodes if node.is_array)


def make_tree(paths: Sequence[Keys], values: Sequence[Any]) -> Any:
    """Dictionaries and lists with each value at its path. A `Node` stands for its `blank`."""

    def convert(node: Any) -> Any:
        if not isinstance(node, dict):
            return node.blank() if isinstance(node, Node) else node
        if node and set(node) == set(range(len(node))):
            return [convert(node[n]) for n in range(len(node))]
        return {str(key): convert(child) for key, child in node.items()}

    return convert(nest(paths, values))
