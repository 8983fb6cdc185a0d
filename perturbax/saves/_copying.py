"""Writing a saved step into another directory, from one process."""

import dataclasses
import json
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import DictKey
from msgspec.structs import replace

from perturbax.formats import Capture, Name, Schema, Stamp, Wanted, keys_of
from perturbax.layout.boxes import Box, Pieces, assemble
from perturbax.saves import filenames
from perturbax.saves._exporters import as_leaf
from perturbax.saves._format1 import open_save
from perturbax.saves._full import FullWriter, boxes_to_write, item_names
from perturbax.saves._plain import METRICS, Node, Plain, make_tree, parse_nodes, trees, unreadable
from perturbax.saves._read import Route
from perturbax.saves._view import Items, Outline, step_files
from perturbax.storage import Store, in_parallel


def copy_plain(source: Store, plain: Plain, target: Store) -> None:
    """Copy the files of a step of Orbax's. It counts as one only once they are all there."""
    folder, keys = f"{plain.step}/", source.files(plain.folder)
    paths = [key.removeprefix(plain.folder) for key in keys]
    places = {place.removeprefix(plain.folder) for place in trees(source, plain.folder)}

    def copy(path: str) -> None:
        if (data := source.read(plain.folder + path)) is None:
            raise unreadable(plain.where(source), f"{path} is missing, or is a link to a folder")
        target.write(folder + path, data)

    in_parallel(copy, [path for path in paths if path != filenames.MARKER], width=4)
    if not places or source.files(plain.folder) != keys:
        raise unreadable(plain.where(source), "it changed while it was copied")
    # Orbax needs these in a bucket, and its early releases wrote none on a disk.
    for place in *(places - {""}), "":
        target.write(folder + place + filenames.MARKER, b"Written whole.\n", replace=False)


class Rewriter:
    """Writes the state at the end of a route as a full checkpoint, with its ranks and its items.

    Args:
        read: For each leaf of `schema`, pieces that cover the boxes that it is given.

    Attributes:
        left_out: The items that are no pytrees, if the route ends in a patch. Their files are of
            the earlier step that it builds on.
    """

    def __init__(
        self, source: Store, route: Route, schema: Schema, read: Callable[[Wanted], list[Pieces]]
    ) -> None:
        self._read, view = read, _read_view(source, route)
        self._items, self._order = _find_items(view, schema)
        self._schema = replace(schema, leaves=tuple(schema.leaves[i] for i in self._order))
        self.left_out: list[str] = []
        if len(route.entries) > 1:
            handlers = {name: self._items.handlers[name] for name in self._items.trees}
            self.left_out = sorted(self._items.handlers.keys() - {*handlers, METRICS})
            self._items = dataclasses.replace(self._items, handlers=handlers, files={})
        self.item_names = item_names(self._items)

    def write(self, target: Store, name: Name, folder: str, stamp: Stamp) -> int:
        """Write one rank's part after another, and then the rest. Returns the bytes."""
        outline = Outline(None, list(map(as_leaf, self._schema.leaves)))

        def writer(pieces: Sequence[Pieces], items: Items) -> FullWriter:
            capture = Capture(self._schema, pieces, stamp, "null")
            return FullWriter(target, name, folder, capture, outline, items)

        parts, bare = [], dataclasses.replace(self._items, files={})
        for rank in range(self._schema.num_ranks):
            items = bare if rank else self._items
            parts.append(writer(self._read_part(rank), items).write_part(rank))
        return writer([], bare).write_common(None, parts) + sum(part.size for part in parts)

    def _read_part(self, rank: int) -> list[Pieces]:
        leaves = self._schema.leaves
        wanted: list[list[Box]] = [[] for _ in leaves]
        for i, box in boxes_to_write(self._schema, rank):
            wanted[self._order[i]].append(box)
        found, pieces = self._read(wanted), []
        for leaf, j in zip(leaves, self._order, strict=True):
            kind = leaf.numbers, leaf.data_shape
            pieces.append({box: assemble(box, found[j], *kind) for box in wanted[j]})
            found[j].clear()
        return pieces


def _read_view(store: Store, route: Route) -> dict[str, bytes]:
    """The files that Orbax sees in a route's full checkpoint, apart from the state's values."""
    entry, view = route.entries[0], {}
    if entry.version == 1:  # Orbax laid that one out, and knew its leaves by other names.
        return view
    full = open_save(store, entry)
    for file in full.full_index().files:
        path = file.path.removeprefix(filenames.view_copies(entry.name, entry.item))
        if filenames.owner(path) is None:
            full.check(file, quick=False)
            view[path] = full.read(file.path)
    if entry.version == 2:  # Its step's metadata only name the checkpoint.
        view.pop(filenames.STEP_METADATA, None)
    return view


def _find_items(view: dict[str, bytes], schema: Schema) -> tuple[Items, list[int]]:
    """The items of a view, and the order in which their trees now have the leaves of `schema`."""
    step = json.loads((step_files(None) | view)[filenames.STEP_METADATA])
    handlers, waiting = (
        step["item_handlers"],
        [i for i, x in enumerate(schema.leaves) if x.num_shards],
    )
    structures, strings, order = {}, {}, []
    for item in handlers:
        if not view:
            nodes = [Node(keys_of(schema.leaves[i].path), "np.ndarray", True) for i in waiting]
        elif (metadata := view.get(f"{item}/{filenames.TREE}")) is not None:
            nodes = parse_nodes(json.loads(metadata))
        else:
            break
        if not waiting and any(node.is_array for node in nodes):  # The state's items come first.
            break
        values = [waiting.pop(0) if node.is_array else node for node in nodes]
        leaves, structures[item] = jax.tree.flatten(make_tree([x.keys for x in nodes], values))
        order += leaves
        texts = json.loads(view.get(f"{item}/{filenames.STRINGS}", b"{}"))
        for node in nodes:
            if node.kind == "string":
                path = jax.tree_util.keystr(tuple(map(DictKey, (item, *node.keys))))
                strings[path] = _look_up(texts, ".".join(node.names))
    order += [i for i, leaf in enumerate(schema.leaves) if not leaf.num_shards]
    files = {
        path: data
        for path, data in view.items()
        if path.partition("/")[0] not in (*structures, filenames.STEP_METADATA)
        and posixpath.basename(path) != filenames.MARKER
    }
    return Items(handlers, structures, strings, files, step.get("custom_metadata")), order


def _look_up(texts: Any, name: str) -> str:
    for key in name.split("/"):
        texts = texts[key]
    return texts
