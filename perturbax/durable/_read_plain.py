"""Reading the arrays of a checkpoint that plain Orbax wrote, with either of its APIs."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts

from perturbax.durable import _zarr
from perturbax.durable._plain import TREE_METADATA, Plain, trees, unreadable
from perturbax.durable.stores import Store
from perturbax.formats import Holders, Schema, StoredLeaf, Wanted, pair_paths
from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import Leaf
from perturbax.layout.words import is_key

_SEQUENCE = 1  # Orbax's kind of key for a position.


class _Array(NamedTuple):
    path: str
    item: str  # Its folder.
    name: str  # In that item.
    zarr3: bool
    is_scalar: bool  # Whether it was a Python number.


class PlainReader:
    """One rank's reading of one checkpoint. There are no digests to check it against.

    Args:
        template: The leaves that it is read for, if there are any. They choose among a step's
            items, and supply what Orbax does not record, such as weak types.
    """

    def __init__(self, store: Store, plain: Plain, template: Sequence[Leaf] = ()) -> None:
        self.where, paths = plain.where(store), [leaf.path for leaf in template]
        try:
            arrays = _choose_item(store, plain.folder, paths)
            self._opened = _open(store, arrays)
            pairs = list(zip(pair_paths(paths, [x.path for x in arrays]), template, strict=True))
            like = dict(pairs)
            leaves = [_describe(x, self._opened[j], like.get(j)) for j, x in enumerate(arrays)]
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(self.where, error) from error
        # Orbax has no empty arrays, and nothing of them is lost.
        leaves += [StoredLeaf.of(leaf) for j, leaf in pairs if j is None and 0 in leaf.shape]
        self.schema = Schema(1, (Holders.of(np.zeros((1, 1), int)),), tuple(leaves))

    def read(self, wanted: Wanted) -> list[Pieces]:
        """For each leaf of `schema`, its `wanted` boxes."""
        needed = [j for j, boxes in enumerate(wanted) if boxes]
        try:
            found = _zarr.read_boxes([self._opened[j] for j in needed], [wanted[j] for j in needed])
        except ValueError as error:
            raise unreadable(self.where, error) from error
        pieces: list[Pieces] = [{} for _ in wanted]
        for j, values in zip(needed, found, strict=True):
            pieces[j] = dict(zip(wanted[j], values, strict=True))
        return pieces


def _choose_item(store: Store, folder: str, paths: list[str]) -> list[_Array]:
    """The arrays of one item, or of all under the items' names: whichever is most like `paths`."""
    items = {item: _list_arrays(store, item) for item in trees(store, folder)}
    together = [
        array._replace(path=_step(item[len(folder) : -1]) + array.path)
        for item, arrays in items.items()
        for array in arrays
    ]
    if not paths:
        return next(iter(items.values())) if len(items) == 1 else together

    def distance(arrays: list[_Array]) -> tuple[int, int]:
        return pair_paths(paths, [array.path for array in arrays]).count(None), len(arrays)

    alone = sorted(items.values(), key=distance)
    # Of items that fit alike, such as parameters and their average, the template must name one.
    is_tie = len(alone) > 1 and distance(alone[0]) == distance(alone[1])
    return together if is_tie else min([*alone, together], key=distance)


def _list_arrays(store: Store, item: str) -> list[_Array]:
    tree, arrays = json.loads(store.read(item + TREE_METADATA) or b""), []
    for entry in tree["tree_metadata"].values():
        keys, value = entry["key_metadata"], entry["value_metadata"]
        if not value["skip_deserialize"] and value["value_type"] != "string":
            path = "".join(_step(x["key"], x["key_type"]) for x in keys)
            name, zarr3 = ".".join(x["key"] for x in keys), tree.get("use_zarr3", False)
            arrays.append(_Array(path, item, name, zarr3, value["value_type"] == "scalar"))
    return arrays


def _step(key: str, kind: Any = None) -> str:
    """One key of a path. Orbax does not tell an attribute from a dictionary's key."""
    if kind == _SEQUENCE and key.isdigit():
        return f"[{key}]"
    return f".{key}" if key.isidentifier() else f"[{key!r}]"


def _open(store: Store, arrays: list[_Array]) -> list[ts.TensorStore]:
    if len({(array.item, array.name) for array in arrays}) < len(arrays):
        raise ValueError("Orbax stored two of its leaves under one name")
    opened = {}
    for item, zarr3 in {(array.item, array.zarr3) for array in arrays}:
        own = [array for array in arrays if array.item == item]
        ocdbt = store.read(f"{item}manifest.ocdbt", 0, 1) is not None
        found = _zarr.open_arrays(store, item, [x.name for x in own], ocdbt=ocdbt, zarr3=zarr3)
        opened |= zip(own, found, strict=True)
    return [opened[array] for array in arrays]


def _describe(array: _Array, opened: ts.TensorStore, leaf: Leaf | None) -> StoredLeaf:
    """What Orbax holds, as the template's `leaf` would have it."""
    shape, numbers = tuple(opened.shape), opened.dtype.numpy_dtype.name
    kind, weak, data = "python" if array.is_scalar else "jax", False, (shape, numbers)
    if leaf is not None:
        ours = StoredLeaf.of(leaf)
        if is_key(leaf.dtype) and data == (ours.data_shape, ours.data_dtype):
            shape, numbers = ours.shape, ours.dtype
        is_python = leaf.kind == "python" if numbers == ours.dtype else array.is_scalar
        kind = "python" if is_python else "numpy" if leaf.kind == "numpy" else "jax"
        weak = kind == "jax" and (leaf.weak or leaf.kind == "python")
    return StoredLeaf(array.path, shape, numbers, kind, weak, *data, (1,) * len(data[0]))
