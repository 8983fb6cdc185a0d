"""A saved state's tree as Orbax describes it, which also has the containers that hold nothing."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from perturbax.durable import _keys
from perturbax.durable._read import Route
from perturbax.durable._stored import Stored
from perturbax.formats import Keys, nest
from perturbax.storage import Store

_SEQUENCE = 1  # Orbax's kind of key for a position.
_EMPTY = {"List": list, "Tuple": tuple, "Dict": dict}


class Node(NamedTuple):
    """A leaf, or an empty container."""

    keys: Keys  # Positions are integers, and all other keys strings.
    kind: str  # Orbax's name for its type.
    is_array: bool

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
        value = entry["value_metadata"]
        is_array = not value["skip_deserialize"] and value["value_type"] != "string"
        nodes.append(Node(path, value["value_type"], is_array))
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


def read_nodes(store: Store, route: Route) -> list[Node]:
    """Those of a full checkpoint of ours. Damage raises `BadFileError`."""
    stored = Stored(store, route.entries[0])
    for file in stored.full_index().files:
        if file.path.endswith(_keys.TREE):
            stored.check(file, quick=False)
            return parse_nodes(json.loads(stored.read(file.path)))
    return []
