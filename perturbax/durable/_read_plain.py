"""Reading the arrays of a checkpoint that plain Orbax wrote, with either of its APIs."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import tensorstore as ts

from perturbax.durable import _zarr
from perturbax.durable._nodes import Node, holds_only_json, parse_nodes
from perturbax.durable._plain import TREE_METADATA, Plain, trees, unreadable
from perturbax.formats import Schema, StoredLeaf, Wanted, pair_paths
from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import Leaf
from perturbax.layout.words import is_key
from perturbax.storage import Store


class _Entry(NamedTuple):
    """A node of one item's tree."""

    node: Node  # With the item's name among its keys, if several items are read.
    item: str  # Its folder.
    name: str  # In that item.
    zarr3: bool
    has_every_chunk: bool

    @property
    def path(self) -> str:
        """Orbax does not tell an attribute from a dictionary's key."""
        keys = self.node.keys
        return "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)


class PlainReader:
    """One rank's reading of one checkpoint. There are no digests to check it against.

    Args:
        template: The leaves that it is read for, if there are any. They choose among a step's
            items, and supply what Orbax does not record, such as weak types.
    """

    def __init__(self, store: Store, plain: Plain, template: Sequence[Leaf] = ()) -> None:
        self.where, paths = plain.where(store), [leaf.path for leaf in template]
        try:
            entries = _choose_item(store, plain.folder, paths)
            self.nodes, arrays = [x.node for x in entries], [x for x in entries if x.node.is_array]
            self._opened = _open(store, arrays)
            pairs = list(zip(pair_paths(paths, [x.path for x in arrays]), template, strict=True))
            like = dict(pairs)
            leaves = [_describe(x, self._opened[j], like.get(j)) for j, x in enumerate(arrays)]
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(self.where, error) from error
        # Orbax has no empty arrays, and nothing of them is lost.
        leaves += [StoredLeaf.of(leaf) for j, leaf in pairs if j is None and 0 in leaf.shape]
        self.schema = Schema.whole(leaves)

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


def _choose_item(store: Store, folder: str, paths: list[str]) -> list[_Entry]:
    """One item, or all under their names: whichever has most of `paths`."""
    items = [_list_entries(store, item) for item in trees(store, folder)]
    if not items:
        raise ValueError("it holds no tree of arrays")
    together = [
        x._replace(node=x.node._replace(keys=(x.item[len(folder) : -1], *x.node.keys)))
        for entries in items
        for x in entries
    ]
    if not paths:
        states = [x for x in items if not holds_only_json([entry.node for entry in x])] or items
        return states[0] if len(states) == 1 else together

    def num_missing(entries: list[_Entry]) -> int:
        return pair_paths(paths, [x.path for x in entries if x.node.is_array]).count(None)

    # Of items that both have what is asked for, such as a state and the average of its parameters,
    # the template must name one.
    counts = list(map(num_missing, items))
    fewest = min(counts)
    if counts.count(fewest) > 1 or num_missing(together) <= min(fewest, len(paths) - 1):
        return together
    return items[counts.index(fewest)]


def _list_entries(store: Store, item: str) -> list[_Entry]:
    metadata = json.loads(store.read(item + TREE_METADATA) or b"")
    how = [bool(metadata.get(x)) for x in ("use_zarr3", "store_array_data_equal_to_fill_value")]
    return [_Entry(node, item, ".".join(node.names), *how) for node in parse_nodes(metadata)]


def _open(store: Store, arrays: list[_Entry]) -> list[ts.TensorStore]:
    if len({(array.item, array.name) for array in arrays}) < len(arrays):
        raise ValueError("Orbax stored two of its leaves under one name")
    opened = {}
    for item in {array.item for array in arrays}:
        own = [array for array in arrays if array.item == item]
        found = _zarr.open_arrays(
            store,
            item,
            [array.name for array in own],
            ocdbt=store.read(f"{item}manifest.ocdbt", 0, 1) is not None,
            zarr3=own[0].zarr3,
            has_every_chunk=own[0].has_every_chunk,
        )
        opened |= zip(own, found, strict=True)
    return [opened[array] for array in arrays]


def _describe(array: _Entry, opened: ts.TensorStore, leaf: Leaf | None) -> StoredLeaf:
    """What Orbax holds, as the template's `leaf` would have it."""
    shape, numbers = tuple(opened.shape), opened.dtype.numpy_dtype.name
    is_scalar = array.node.kind == "scalar"  # It was a Python number.
    kind, weak, data = "python" if is_scalar else "jax", False, (shape, numbers)
    if leaf is not None:
        ours = StoredLeaf.of(leaf)
        if is_key(leaf.dtype) and data == (ours.data_shape, ours.data_dtype):
            shape, numbers = ours.shape, ours.dtype
        is_python = leaf.kind == "python" if numbers == ours.dtype else is_scalar
        kind = "python" if is_python else "numpy" if leaf.kind == "numpy" else "jax"
        weak = kind == "jax" and (leaf.weak or leaf.kind == "python")
    return StoredLeaf(array.path, shape, numbers, kind, weak, *data, (1,) * len(data[0]))
