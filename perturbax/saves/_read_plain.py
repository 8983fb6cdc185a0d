"""Reading a checkpoint that plain Orbax wrote, from release 0.4 on, or a msgpack file of Flax's.

Orbax's own restore needs all processes at once and cannot open S3, so TensorStore reads the arrays.
"""

import contextlib
import functools
import json
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts
from orbax.checkpoint import msgpack_utils

from perturbax.errors import DamageError
from perturbax.formats import Keys, Schema, StoredLeaf, Wanted, path_of
from perturbax.layout.boxes import Pieces, assemble, whole
from perturbax.saves import _zarr, filenames
from perturbax.saves._plain import (
    AGGREGATE,
    METRICS,
    Node,
    Plain,
    holds_only_json,
    make_tree,
    parse_nodes,
    read_handlers,
    read_object,
    trees,
    unreadable,
)
from perturbax.saves._safetensors import SafetensorsReader, is_safetensors
from perturbax.saves._stored import Units
from perturbax.storage import Store, in_parallel

# For each leaf of a template, the index of its own among the saved paths that it is given.
Pairing = Callable[[Sequence[str]], Sequence[int | None]]

# The file of the older API's JSON items, and those of all others.
_JSON_FILE = re.compile(r"metadata|[^/]*\.json")
_RANK_FILE = re.compile(r"process_[0-9]+-of-([0-9]{1,6})\.json")  # As Grain names them.
_PLACEHOLDER = re.compile(r"(?:PLACEHOLDER|AGGREGATED)://(.*)", re.DOTALL)


class _Entry(NamedTuple):
    """A node of one item's tree."""

    node: Node  # With the item's name among its keys, if several items are read.
    item: str  # Its folder.
    name: str  # In that item.
    zarr3: bool = False
    has_every_chunk: bool = False
    value: Any = None  # If it lay in a msgpack file.

    @property
    def path(self) -> str:
        return path_of(self.node.keys)


class PlainReader:
    """One rank's reading of one checkpoint. There are no digests to check it against.

    Args:
        pair: Chooses among a step's items, if it is read for a template.

    Attributes:
        other_items: The paths of the arrays in the items that were not chosen.
    """

    def __init__(self, store: Store, plain: Plain, pair: Pairing = lambda _: ()) -> None:
        self.where = plain.where(store)
        try:
            if plain.is_file:
                entries, self.other_items = _list_packed(store, "", plain.folder), []
            else:
                entries, self.other_items = _choose_item(store, plain.folder, pair)
            self.nodes, arrays = [x.node for x in entries], [x for x in entries if x.node.is_array]
            self._arrays = _open(store, arrays)
            self.schema = Schema.whole(map(_describe, arrays, self._arrays))
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(self.where, error) from error

    def units(self) -> Units:
        chunks = (
            x.shape if isinstance(x, np.ndarray) else x.chunk_layout.read_chunk.shape
            for x in self._arrays
        )
        return Units([tuple(n or 1 for n in shape or ()) for shape in chunks])

    def read(self, wanted: Wanted) -> list[Pieces]:
        """For each leaf of `schema`, its `wanted` boxes."""
        pieces: list[Pieces] = [{} for _ in wanted]
        stored = {}
        for j, (array, boxes) in enumerate(zip(self._arrays, wanted, strict=True)):
            if isinstance(array, np.ndarray):
                pieces[j] = {
                    x: assemble(x, {whole(array.shape): array}, array.dtype) for x in boxes
                }
            elif boxes:
                stored[j] = array
        try:
            found = _zarr.read_regions(list(stored.values()), [wanted[j] for j in stored])
        except ValueError as error:
            raise unreadable(self.where, error) from error
        for j, values in zip(stored, found, strict=True):
            pieces[j] = dict(zip(wanted[j], values, strict=True))
        return pieces


def open_plain(
    store: Store, plain: Plain, pair: Pairing = lambda _: ()
) -> PlainReader | SafetensorsReader:
    """A reader of whatever another program wrote."""
    if plain.is_file and is_safetensors(plain.folder):
        return SafetensorsReader(store, plain.folder)
    return PlainReader(store, plain, pair)


def _choose_item(store: Store, folder: str, pair: Pairing) -> tuple[list[_Entry], list[str]]:
    """One item, or all under their names: whichever suits the template. And what that leaves."""
    items = [_list_entries(store, item) for item in trees(store, folder)]
    if not items:
        raise ValueError("it holds no tree of arrays")
    named = [
        [
            x._replace(node=x.node._replace(keys=(x.item[len(folder) : -1], *x.node.keys)))
            for x in xs
        ]
        for xs in items
    ]
    # Beside a state, an item of Python's numbers and strings is `extra`.
    states = [n for n, xs in enumerate(items) if not holds_only_json([x.node for x in xs])]
    states = states or list(range(len(items)))
    together = [x for entries in named for x in entries]

    def array_paths(entries: list[_Entry]) -> list[str]:
        return [x.path for x in entries if x.node.is_array]

    def num_found(entries: list[_Entry]) -> int:
        return sum(j is not None for j in pair(array_paths(entries)))

    if not pair([]):
        return items[states[0]] if len(states) == 1 else together, []
    # Of items that both have what is asked for, such as a state and the average of its parameters,
    # the template must name one.
    counts = list(map(num_found, items))
    best = counts.index(most := max(counts))
    if counts.count(most) == 1 and num_found(together) < max(most, 1):
        return items[best], [path for n in states if n != best for path in array_paths(named[n])]
    wanted = [xs for n, xs in enumerate(named) if n in states or num_found(xs)]
    return [x for entries in wanted for x in entries], []


def _list_entries(store: Store, item: str) -> list[_Entry]:
    if store.read(item + filenames.TREE, 0, 1) is None:
        if store.read(item + AGGREGATE, 0, 1) is not None:
            return _list_packed(store, item, item + AGGREGATE)
        with contextlib.suppress(ValueError):  # Orbax's handler of one array writes no tree.
            _open(store, entries := [_Entry(Node((), "np.ndarray", True), item, AGGREGATE)])
            return entries
    metadata = _read_json(store, item + filenames.TREE)
    nodes = parse_nodes(metadata)
    how = [bool(metadata.get(x)) for x in ("use_zarr3", "store_array_data_equal_to_fill_value")]
    packed = functools.cache(
        lambda: {x.node.names: x.value for x in _list_packed(store, item, item + AGGREGATE)}
    )
    entries = []
    for node, found in zip(nodes, metadata["tree_metadata"].values(), strict=True):
        value = None
        if found["value_metadata"]["skip_deserialize"] and (node.is_array or node.kind == "string"):
            if (value := packed().get(node.names)) is None:
                raise ValueError(f"{item}{AGGREGATE} lacks {'.'.join(node.names)}")
            node = node._replace(is_array=not isinstance(value, str | bytes))
        entries.append(_Entry(node, item, ".".join(node.names), *how, value=value))
    return entries


def _list_packed(store: Store, item: str, key: str) -> list[_Entry]:
    """The tree in a msgpack file. A placeholder there stands for a leaf in the folder `item`."""
    if (data := store.read(key)) is None:
        raise ValueError(f"{key} is missing")
    entries, strings = [], read_object(store, item + filenames.STRINGS)
    for keys, value in _walk(msgpack_utils.msgpack_restore(data), ()):
        if match := isinstance(value, str) and _PLACEHOLDER.fullmatch(value):
            kind = "string" if match[1] in strings else "np.ndarray"
            entries.append(_Entry(Node(keys, kind, kind != "string"), item, match[1]))
        else:
            entries.append(_Entry(_node_for(keys, value), item, "", value=value))
    return entries


def _walk(tree: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(tree, dict | list | tuple) and tree:
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _walk(child, (*keys, key))
    else:
        yield keys, tree


def _node_for(keys: Keys, value: Any) -> Node:
    if isinstance(value, np.ndarray | np.generic):
        return Node(keys, "np.ndarray", True)
    if isinstance(value, int | float | complex):
        return Node(keys, "scalar", True)
    kinds = {dict: "Dict", list: "List", tuple: "Tuple", type(None): "None"}
    return Node(keys, kinds.get(type(value), "string"), False)


def _open(store: Store, arrays: list[_Entry]) -> list[ts.TensorStore | np.ndarray]:
    stored = [array for array in arrays if array.value is None]
    if len({(array.item, array.name) for array in stored}) < len(stored):
        raise ValueError("Orbax stored two of its leaves under one name")
    opened = {}
    for item in {array.item for array in stored}:
        own = [array for array in stored if array.item == item]
        found = _zarr.open_arrays(
            store,
            item,
            [array.name for array in own],
            ocdbt=store.read(item + filenames.MANIFEST, 0, 1) is not None,
            zarr3=own[0].zarr3,
            has_every_chunk=own[0].has_every_chunk,
        )
        opened |= zip(own, found, strict=True)
    return [opened[x] if x.value is None else np.asarray(x.value) for x in arrays]


def _describe(entry: _Entry, array: ts.TensorStore | np.ndarray) -> StoredLeaf:
    dtype = array.dtype if isinstance(array, np.ndarray) else array.dtype.numpy_dtype
    kind, data = (
        "python" if entry.node.kind == "scalar" else "jax",
        (tuple(array.shape), dtype.name),
    )
    return StoredLeaf(entry.path, *data, kind, False, *data, (1,) * len(array.shape))


def read_extras(store: Store, plain: Plain) -> tuple[list[str], list[str]]:
    """A step's JSON items by their names, as text: for each rank that saved, or one for all.

    Also returns the names of the items that are neither JSON nor a pytree.
    """
    if plain.is_file or (with_trees := trees(store, plain.folder)) == [plain.folder]:
        return [], []
    items: dict[str, list[Any]] = {}
    handlers, unread = read_handlers(store, plain.folder), []
    for name in store.folders(plain.folder, [f"{METRICS}/"]):
        folder = f"{plain.folder}{name}/"
        try:
            if folder not in with_trees:
                handler = "Json" if handlers is None else handlers.get(name)
                items[name] = _read_files(store, folder, handler)
                if handler and not items[name]:
                    unread.append(name)
            elif len(with_trees) > 1:
                items[name] = _read_tree(store, plain._replace(folder=folder))
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(f"{store.root}/{folder}", repr(error)) from error
    items = {name: values for name, values in items.items() if values}
    ranks = range(max(map(len, items.values()), default=0))
    extras = ({name: x[rank % len(x)] for name, x in items.items()} for rank in ranks)
    return [json.dumps(extra, default=str) for extra in extras], unread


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
    entries = _list_entries(store, item.folder)
    if not holds_only_json([entry.node for entry in entries]):
        return []
    reader = PlainReader(store, item)
    numbers = iter(reader.read([[leaf.box(0)] for leaf in reader.schema.leaves]))
    strings = functools.cache(lambda: _read_json(store, item.folder + filenames.STRINGS))

    def value(entry: _Entry) -> Any:
        if entry.node.is_array:
            return next(numbers).popitem()[1].item()
        if entry.node.kind != "string":
            return entry.node
        if entry.value is not None:
            return entry.value
        return functools.reduce(operator.getitem, entry.name.split("/"), strings())

    return [make_tree([entry.node.keys for entry in entries], list(map(value, entries)))]


def _read_json(store: Store, key: str) -> Any:
    try:
        return json.loads(store.read(key) or b"")
    except ValueError as error:
        raise unreadable(f"{store.root}/{key}", "it is missing, or is not JSON") from error
