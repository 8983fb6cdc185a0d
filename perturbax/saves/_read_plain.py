"""Reading the arrays of a checkpoint that plain Orbax wrote, with either of its APIs."""

import functools
import json
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorstore as ts

from perturbax.errors import DamageError
from perturbax.formats import Schema, StoredLeaf, Wanted, pair_paths
from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import Leaf
from perturbax.layout.words import is_key
from perturbax.saves import _zarr, filenames
from perturbax.saves._plain import (
    METRICS,
    Node,
    Plain,
    holds_only_json,
    make_tree,
    parse_nodes,
    read_object,
    trees,
    unreadable,
)
from perturbax.storage import Store, in_parallel

# The file of the older API's JSON items, and those of all others.
_JSON_FILE = re.compile(r"metadata|[^/]*\.json")
_RANK_FILE = re.compile(r"process_[0-9]+-of-([0-9]{1,6})\.json")  # As Grain names them.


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
            found = _zarr.read_regions(
                [self._opened[j] for j in needed], [wanted[j] for j in needed]
            )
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
    metadata = json.loads(store.read(item + filenames.TREE) or b"")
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


def read_extras(store: Store, plain: Plain) -> list[str]:
    """A step's JSON items by their names, as text: for each rank that saved, or one for all."""
    with_trees = trees(store, plain.folder)
    if with_trees == [plain.folder]:
        return []
    items: dict[str, list[Any]] = {}
    handlers = read_object(store, plain.folder + filenames.STEP_METADATA).get("item_handlers")
    for name in store.folders(plain.folder, [f"{METRICS}/"]):
        folder = f"{plain.folder}{name}/"
        try:
            if folder not in with_trees:
                handler = handlers.get(name) if isinstance(handlers, dict) else "Json"
                items[name] = _read_files(store, folder, handler)
            elif len(with_trees) > 1:
                items[name] = _read_tree(store, plain._replace(folder=folder))
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(f"{store.root}/{folder}", repr(error)) from error
    items = {name: values for name, values in items.items() if values}
    ranks = range(max(map(len, items.values()), default=0))
    extras = ({name: x[rank % len(x)] for name, x in items.items()} for rank in ranks)
    return [json.dumps(extra, default=str) for extra in extras]


def _read_files(store: Store, folder: str, handler: Any) -> list[Any]:
    """An item's value for each rank, or one for all; or none, if it is not JSON.

    Args:
        handler: The name of what wrote it. None for a folder that Orbax did not make.
    """
    names = [key[len(folder) :] for key in store.files(folder, deep=False)]
    names = list(filter(_JSON_FILE.fullmatch, names))
    count = max((int(x[1]) for x in map(_RANK_FILE.fullmatch, names) if x), default=0)
    if handler is None and not count:
        return []
    names = [f"process_{rank}-of-{count}.json" for rank in range(count)] or names
    try:
        values = in_parallel(lambda name: _read_json(store, folder + name), names)
    except DamageError:
        if count or "Json" in str(handler):
            raise
        return []  # A user's handler may write anything.
    return values if count or len(names) < 2 else [dict(zip(names, values, strict=True))]


def _read_tree(store: Store, item: Plain) -> list[Any]:
    """Orbax's newer API saves a dictionary of numbers and strings as a pytree, and not as JSON."""
    nodes = parse_nodes(_read_json(store, item.folder + filenames.TREE))
    if not holds_only_json(nodes):
        return []
    reader = PlainReader(store, item)
    numbers = iter(reader.read([[leaf.box(0)] for leaf in reader.schema.leaves]))
    has_strings = any(node.kind == "string" for node in nodes)
    strings = _read_json(store, item.folder + filenames.STRINGS) if has_strings else {}

    def value(node: Node) -> Any:
        if node.is_array:
            return next(numbers).popitem()[1].item()
        if node.kind != "string":
            return node
        return functools.reduce(operator.getitem, ".".join(node.names).split("/"), strings)

    return [make_tree([node.keys for node in nodes], list(map(value, nodes)))]


def _read_json(store: Store, key: str) -> Any:
    try:
        return json.loads(store.read(key) or b"")
    except ValueError as error:
        raise unreadable(f"{store.root}/{key}", "it is missing, or is not JSON") from error
