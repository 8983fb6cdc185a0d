"""Writing a state for other programs, chunk by chunk: as plain Orbax, or as safetensors."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from perturbax.durable import _chunks, _keys, _ocdbt
from perturbax.durable._destination import Destination
from perturbax.durable._nodes import Node, make_tree
from perturbax.durable._origin import EXPORT
from perturbax.durable._view import Outline
from perturbax.errors import InputError
from perturbax.formats import Schema, StoredLeaf, keys_of, names_of
from perturbax.layout.boxes import Box, as_bytes
from perturbax.layout.leaves import Leaf

_SAFETENSORS_TYPES = {
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
_KEY_IMPLS = "threefry2x32", "rbg", "unsafe_rbg"
_PACKS = "ocdbt.process_0/"

Part = tuple[int, Box]  # The index of a leaf, and a box of it.


@dataclasses.dataclass(frozen=True)
class Contents:
    """What is exported.

    Attributes:
        leaves: With the types that they are to have, and each as one shard.
        fetch: Given a list of parts, yields the index and the values of each, in any order.
        notes: Where the state came from.
    """

    leaves: Sequence[StoredLeaf]
    fetch: Callable[[list[Part]], Iterator[tuple[int, np.ndarray]]]
    notes: dict[str, Any]


def write_safetensors(destination: Destination, contents: Contents) -> None:
    """One file, in which a leaf's name is its keys joined by dots.

    The format's library writes only what is all in memory, and the format is a header followed by
    the tensors' bytes.
    """
    leaves, offset = contents.leaves, 0
    header: dict[str, Any] = {"__metadata__": {k: json.dumps(x) for k, x in contents.notes.items()}}
    # With the widest types first, every tensor is aligned.
    order = sorted(range(len(leaves)), key=lambda i: -leaves[i].numbers.itemsize)
    for leaf in (leaves[i] for i in order):
        name = ".".join(names_of(leaf.path)) or "state"
        kind = _SAFETENSORS_TYPES.get(leaf.data_dtype)
        if name in header or kind is None:
            problem = f"has no type {leaf.dtype}" if kind is None else f"has one name {name!r}"
            raise InputError(
                f"state{leaf.path} cannot be exported: safetensors {problem}. Leave it out with "
                "--only, or export as Orbax."
            )
        span = [offset, offset := offset + leaf.nbytes]
        header[name] = {"dtype": kind, "shape": leaf.data_shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    chunks = _chunks.chunk_shapes(Schema.whole(leaves))
    parts = [(i, box) for i in order for box in _chunks.chunk_boxes(leaves[i], 0, chunks[i])]
    sizes = (math.prod(chunks[i]) * leaves[i].numbers.itemsize for i, _ in parts)
    starts = list(itertools.accumulate(sizes, initial=8 + len(text)))
    with destination.file() as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for n, values in contents.fetch(parts):
            file.seek(starts[n])
            file.write(as_bytes(values).data)


def write_orbax(destination: Destination, contents: Contents, nodes: Sequence[Node]) -> None:
    """One checkpoint, like those of Orbax's `StandardCheckpointer`, that is tied to no devices.

    Args:
        nodes: The tree that Orbax knew the state by. With it, Orbax takes the same templates.
    """
    treedef, order = _structure(contents.leaves, nodes)
    schema = Schema.whole([contents.leaves[i] for i in order])
    outline = Outline(treedef, list(map(_as_leaf, schema.leaves)))
    chunks = _chunks.chunk_shapes(schema)
    parts, keys = [], []
    for i, leaf, name, chunk in zip(order, schema.leaves, outline.names, chunks, strict=True):
        parts += [(i, box) for box in _chunks.chunk_boxes(leaf, 0, chunk)]
        keys += [f"{name}/{key}" for key in _chunks.chunk_keys(leaf, 0, chunk)]
    view = outline.files(None, schema, chunks)
    label = json.loads(view[_keys.LABEL])
    label["item_handlers"] = label["item_handlers"][_keys.ITEM]  # The folder is the item itself.
    view[_keys.LABEL] = json.dumps(label | {"custom_metadata": {EXPORT: contents.notes}}).encode()

    with destination.folder() as write:
        database = _ocdbt.RankDatabase()
        found = ((keys[n], as_bytes(values)) for n, values in contents.fetch(parts))
        for batch in _chunks.in_packs(found, schema):
            for path, data in database.pack((key, x.tobytes()) for key, x in batch).items():
                write(_PACKS + path, data)
        headers = outline.array_headers(schema, chunks)
        files = _ocdbt.join({_PACKS: database.keys()} if parts else {}, headers, "d/")
        for file in _keys.ARRAYS, _keys.TREE, _keys.LABEL, _keys.MARKER:
            files[file.removeprefix(f"{_keys.ITEM}/")] = view[file]
        for path, data in files.items():  # In order: Orbax opens it only once the last are there.
            write(path, data)


def _structure(leaves: Sequence[StoredLeaf], nodes: Sequence[Node]) -> tuple[Any, list[int]]:
    """The structure of a tree of dictionaries and lists, and which of `leaves` each leaf is."""
    known, names = {node.names: node for node in nodes}, [names_of(x.path) for x in leaves]
    if known.keys() >= set(names):
        blanks = [node for node in nodes if not (node.is_array or node.names in names)]
        paths = [known[x].keys for x in names] + [node.keys for node in blanks]
    else:
        blanks, paths = [], [keys_of(leaf.path) for leaf in leaves]
    order, treedef = jax.tree.flatten(make_tree(paths, [*range(len(leaves)), *blanks]))
    return treedef, order


def _as_leaf(leaf: StoredLeaf) -> Leaf:
    if dtype := _key_types().get(leaf.dtype):
        return Leaf(leaf.path, leaf.shape, dtype, leaf.kind)
    return Leaf(leaf.path, leaf.data_shape, leaf.numbers, leaf.kind)


@functools.cache
def _key_types() -> dict[str, Any]:
    keys = (jax.eval_shape(functools.partial(jax.random.key, 0, impl=x)) for x in _KEY_IMPLS)
    return {str(key.dtype): key.dtype for key in keys}
