"""Checkpoints that plain Orbax wrote, from which a run can go on. They are only ever read."""

import json
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import msgspec
import tensorstore as ts

from perturbax.durable import _keys, _zarr
from perturbax.durable.stores import Store, in_parallel
from perturbax.errors import DamageError
from perturbax.formats import StoredLeaf, Wanted, check_template
from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.layout.words import is_key

_STEP = re.compile(r"(?:.+_)?([0-9]{1,18})")  # With Orbax's optional `step_prefix`.
TREE_METADATA = "_METADATA"


class Plain(NamedTuple):
    step: int
    folder: str


class _Array(NamedTuple):
    item: str  # Its folder.
    name: str  # In that item.
    zarr3: bool
    is_scalar: bool  # Whether it was a Python number.


def leaf_names(tree: PyTree) -> list[str]:
    """What Orbax calls each leaf."""
    paths = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def list_plain(store: Store, parent: str, skip: Collection[str] = ()) -> list[Plain]:
    """The finished steps that lie directly in `parent`."""
    matches = filter(None, map(_STEP.fullmatch, store.folders(parent, skip)))
    steps = [Plain(int(match[1]), f"{parent}{match[0]}/") for match in matches]
    sound = in_parallel(lambda x: _is_finished(store, x.folder) and _items(store, x.folder), steps)
    return [each for each, is_sound in zip(steps, sound, strict=True) if is_sound]


def read_plain(
    store: Store, plain: Plain, leaves: Sequence[Leaf], names: Sequence[str], wanted: Wanted
) -> tuple[list[StoredLeaf], list[Pieces]]:
    """The `wanted` boxes of a template's `leaves`, which Orbax knows by these `names`."""
    where = f"{store.root}/{plain.folder}".removesuffix("/")
    try:
        arrays = _closest_item(store, plain.folder, set(names))
        opened = _open(store, {name: arrays[name] for name in names if name in arrays})
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(where, error) from error
    stored = [
        _describe(leaf, arrays[name], opened[name]) if name in arrays else StoredLeaf.of(leaf)
        for leaf, name in zip(leaves, names, strict=True)
        if name in arrays or 0 in leaf.shape
    ]
    first, unknown = StoredLeaf.of(leaves[0]), sorted(set(arrays) - set(names))
    others = [msgspec.structs.replace(first, path=f".{name}") for name in unknown]
    check_template(leaves, stored + others, where)
    needed = [i for i, boxes in enumerate(wanted) if boxes]
    try:
        found = _zarr.read_boxes([opened[names[i]] for i in needed], [wanted[i] for i in needed])
    except ValueError as error:
        raise _unreadable(where, error) from error
    pieces: list[Pieces] = [{} for _ in leaves]
    for i, values in zip(needed, found, strict=True):
        pieces[i] = dict(zip(wanted[i], values, strict=True))
    return stored, pieces


def _is_finished(store: Store, folder: str) -> bool:
    """Orbax marks a step once it is whole. In a file system it may rename it instead."""
    if store.read(folder + _keys.MARKER, 0, 1) is not None:
        return True
    if not store.can_move:
        return False
    try:
        metadata = json.loads(store.read(folder + _keys.LABEL) or b"")
        return "init_timestamp_nsecs" not in metadata or bool(metadata["commit_timestamp_nsecs"])
    except KeyError:
        return False
    except (ValueError, TypeError):  # Early releases of Orbax wrote no such file.
        return True


def _items(store: Store, folder: str) -> list[str]:
    """The folders of a step that hold a pytree."""
    places = [folder, *(f"{folder}{name}/" for name in store.folders(folder))]
    if store.read(folder + TREE_METADATA, 0, 1) is not None:
        return places[:1]
    return [place for place in places if store.read(place + TREE_METADATA, 0, 1) is not None]


def _closest_item(store: Store, folder: str, names: set[str]) -> dict[str, _Array]:
    """The arrays of one item, or of all under the items' names: whichever is most like `names`."""
    candidates, together = [], {}
    for item in _items(store, folder):
        tree, arrays = json.loads(store.read(item + TREE_METADATA) or b""), {}
        for entry in tree["tree_metadata"].values():
            name, value = ".".join(x["key"] for x in entry["key_metadata"]), entry["value_metadata"]
            if not value["skip_deserialize"]:
                is_scalar = value["value_type"] == "scalar"
                arrays[name] = _Array(item, name, tree.get("use_zarr3", False), is_scalar)
        candidates.append(arrays)
        together |= {f"{item[len(folder) : -1]}.{name}": array for name, array in arrays.items()}
    return min([*candidates, together], key=lambda arrays: len(names ^ set(arrays)))


def _open(store: Store, arrays: dict[str, _Array]) -> dict[str, ts.TensorStore]:
    opened = {}
    for item, zarr3 in {(array.item, array.zarr3) for array in arrays.values()}:
        own = {key: array.name for key, array in arrays.items() if array.item == item}
        ocdbt = store.read(f"{item}manifest.ocdbt", 0, 1) is not None
        found = _zarr.open_arrays(store, item, list(own.values()), ocdbt=ocdbt, zarr3=zarr3)
        opened |= zip(own, found, strict=True)
    return opened


def _describe(leaf: Leaf, array: _Array, opened: ts.TensorStore) -> StoredLeaf:
    """What Orbax holds for `leaf`. It records no weak types, so those are the template's."""
    shape, numbers = tuple(opened.shape), opened.dtype.numpy_dtype.name
    ours = StoredLeaf.of(leaf)
    if is_key(leaf.dtype) and (shape, numbers) == (ours.data_shape, ours.data_dtype):
        return ours
    kind = "numpy" if leaf.kind == "numpy" else "jax"
    if leaf.kind == "python" if numbers == ours.dtype else array.is_scalar:
        kind = "python"
    weak = kind == "jax" and (leaf.weak or leaf.kind == "python")
    return StoredLeaf(leaf.path, shape, numbers, kind, weak, shape, numbers, (1,) * len(shape))


def _unreadable(where: str, error: Exception) -> DamageError:
    return DamageError(
        f"Orbax's checkpoint {where} cannot be read: {str(error)[:300]}. Put its files back, or "
        "pass `restore` an earlier `step`."
    )
