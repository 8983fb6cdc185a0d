"""What a step of plain Orbax's holds beside its state, such as the position of the input."""

import functools
import json
import operator
import re
from typing import Any

from perturbax.durable import _keys
from perturbax.durable._nodes import Node, holds_only_json, make_tree, parse_nodes
from perturbax.durable._plain import METRICS, TREE_METADATA, Plain, read_object, trees, unreadable
from perturbax.durable._read_plain import PlainReader
from perturbax.errors import DamageError
from perturbax.storage import Store, in_parallel

# The file of the older API's JSON items, and those of all others.
_JSON_FILE = re.compile(r"metadata|[^/]*\.json")
_RANK_FILE = re.compile(r"process_[0-9]+-of-([0-9]{1,6})\.json")  # As Grain names them.
_STRINGS = "_strings.json"


def read_extras(store: Store, plain: Plain) -> list[str]:
    """A step's JSON items by their names, as text: for each rank that saved, or one for all."""
    with_trees = trees(store, plain.folder)
    if with_trees == [plain.folder]:
        return []
    items: dict[str, list[Any]] = {}
    handlers = read_object(store, plain.folder + _keys.LABEL).get("item_handlers")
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
    nodes = parse_nodes(_read_json(store, item.folder + TREE_METADATA))
    if not holds_only_json(nodes):
        return []
    reader = PlainReader(store, item)
    numbers = iter(reader.read([[leaf.box(0)] for leaf in reader.schema.leaves]))
    has_strings = any(node.kind == "string" for node in nodes)
    strings = _read_json(store, item.folder + _STRINGS) if has_strings else {}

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
