"""The metadata by which plain Orbax reads a full checkpoint as one of its own."""

import base64
import dataclasses
import functools
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from jax.sharding import NamedSharding, Sharding, SingleDeviceSharding
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from perturbax.formats import DEFAULT_ITEM, Schema, StoredLeaf, nest, stays_inside
from perturbax.layout.leaves import Leaf
from perturbax.layout.words import is_key
from perturbax.saves import filenames
from perturbax.saves._chunks import chunk_keys
from perturbax.saves._ocdbt import StoredArray

_Path = tuple[Any, ...]
_MOST_LISTED = 256  # Devices.
_SEQUENCE, _DICT = 1, 2  # Orbax's two kinds of key.


@dataclasses.dataclass(frozen=True)
class Items:
    """How one save is divided into Orbax's items, if its state is not the only one.

    Attributes:
        handlers: For each item, Orbax's name for what loads it. Those of the state come first.
        trees: The structure of each item that is a pytree, with None for each string. Their
            leaves, one item after another, are the state's.
        strings: Those that were taken out, by their paths in a dictionary of the items.
        files: What other items' handlers wrote on this rank, by path within the step.
    """

    handlers: Mapping[str, str]
    trees: Mapping[str, Any]
    strings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    custom_metadata: Any = None

    def outlines(self, state: "Outline") -> dict[str, "Outline"]:
        """Each pytree's part of the state."""
        found, first = {}, 0
        for item, treedef in self.trees.items():
            leaves = state.leaves[first : first + treedef.num_leaves]
            found[item] = Outline(treedef, leaves, first, jax.tree_util.keystr((DictKey(item),)))
            first += treedef.num_leaves
        return found


def step_files(items: Items | None) -> dict[str, bytes]:
    """What Orbax needs of a step, beside its items' contents."""
    handlers = items.handlers if items else {DEFAULT_ITEM: ocp.StandardCheckpointHandler.typestr()}
    now = time.time_ns()
    metadata = {
        "item_handlers": handlers,
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": (items and items.custom_metadata) or {},
    }
    markers = [*(f"{item}/{filenames.MARKER}" for item in handlers), filenames.MARKER]
    files = {filenames.STEP_METADATA: json.dumps(metadata).encode()}
    return files | dict.fromkeys(markers, b"Written whole.\n")


@dataclasses.dataclass(frozen=True)
class Outline:
    """A pytree, as Orbax is told of it.

    Orbax has no empty arrays, so they become None. Where it would confuse two leaves, as in
    `{"a.b": x, "a": {"b": y}}`, or the state is a bare array, the tree becomes a flat list.
    """

    treedef: Any
    leaves: Sequence[Leaf]
    first: int = 0  # The index that its first leaf has in the state,
    path: str = ""  # and its own path there.

    @property
    def span(self) -> slice:
        """Its leaves among the state's."""
        return slice(self.first, self.first + len(self.leaves))

    @functools.cached_property
    def names(self) -> list[str]:
        """What Orbax calls each leaf."""
        return [_name(path) for path, node in self._nodes if isinstance(node, int)]

    @functools.cached_property
    def _nodes(self) -> list[tuple[_Path, Any]]:
        """Each leaf's index, and each empty container, after its path."""
        tree = self.treedef.unflatten(range(len(self.leaves)))
        nodes = jax.tree.leaves_with_path(tree, is_leaf=_has_no_children)
        names = [_name(path) for path, _ in nodes]
        if len(set(names)) == len(names) and all(map(stays_inside, names)):
            return nodes
        return [((SequenceKey(i),), i) for i in range(len(self.leaves))]

    def files(
        self, schema: Schema, chunks: Sequence[tuple[int, ...]], strings: Mapping[str, str]
    ) -> dict[str, bytes]:
        """Its item's metadata, by path within that. `schema` and `chunks` are the whole state's."""
        tree, shardings, arrays, texts = {}, {}, [], {}
        for path, node in self._nodes:
            kind, is_stored, known_as = _empty_type(node), False, _name(path)
            if isinstance(node, int) and (stored := schema.leaves[self.first + node]).num_shards:
                leaf, is_stored = self.leaves[node], True
                kind = _array_type(leaf, stored, schema.num_ranks)
                if leaf.kind == "jax":
                    arrays.append(_array_entry(known_as, leaf, stored, chunks[self.first + node]))
                if kind == "jax.Array" and (text := _sharding_text(leaf.sharding)):
                    shardings[base64.urlsafe_b64encode(known_as.encode()).decode()] = text
            elif strings and (where := self.path + jax.tree_util.keystr(path)) in strings:
                kind, is_stored = "string", True
                texts[tuple(known_as.split("/"))] = strings[where]
            keys = [{"key": _name((key,)), "key_type": _key_type(key)} for key in path]
            tree[str(tuple(key["key"] for key in keys))] = {
                "key_metadata": keys,
                "value_metadata": {"value_type": kind, "skip_deserialize": not is_stored},
            }
        contents = {
            filenames.ARRAYS: {"array_metadatas": arrays},
            filenames.SHARDINGS: shardings,
            filenames.TREE: {
                "tree_metadata": tree,
                "use_ocdbt": True,
                "use_zarr3": False,
                "store_array_data_equal_to_fill_value": True,
                "custom_metadata": None,
            },
        }
        if texts:
            contents[filenames.STRINGS] = nest(list(texts), texts.values())
        return {file: json.dumps(body).encode() for file, body in contents.items()}


def describe_array(
    name: str, leaf: StoredLeaf, chunk: tuple[int, ...], packs: np.ndarray, offsets: np.ndarray
) -> StoredArray:
    """A leaf for Orbax's database, given where each chunk of each shard is."""
    header, size = _zarr_header(leaf.data_shape, chunk, leaf.numbers), math.prod(chunk)
    keys = chunk_keys(leaf, chunk).ravel()
    return StoredArray(name, header, size * leaf.numbers.itemsize, keys, packs, offsets)


def _name(path: _Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _key_type(key: Any) -> int:
    return _DICT if isinstance(key, DictKey | GetAttrKey) else _SEQUENCE


def _has_no_children(node: Any) -> bool:
    if isinstance(node, int):
        return True
    return not jax.tree.leaves(node, is_leaf=lambda other: other is not node)


def _empty_type(node: Any) -> str:
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return "None"
    kinds = {list: "List", tuple: "Tuple", dict: "Dict"}
    return next((name for kind, name in kinds.items() if isinstance(node, kind)), "None")


def _array_type(leaf: Leaf, stored: StoredLeaf, num_ranks: int) -> str:
    if stored.kind == "python" and stored.numbers.kind != "c":
        return "scalar"
    on_one_host = leaf.sharding is None or (num_ranks > 1 and leaf.sharding.is_fully_addressable)
    return "np.ndarray" if on_one_host else "jax.Array"


def _array_entry(name: str, leaf: Leaf, stored: StoredLeaf, chunk: tuple[int, ...]) -> Any:
    entry = {"param_name": name, "write_shape": stored.shard_shape, "chunk_shape": chunk}
    more = {"random_key_impl": _key_impl(leaf.dtype)} if is_key(leaf.dtype) else None
    return {"array_metadata": entry | {"ext_metadata": more}}


@functools.cache
def _key_impl(dtype: Any) -> str:
    found = []
    jax.eval_shape(lambda x: found.append(jax.random.key_impl(x)), jax.ShapeDtypeStruct((), dtype))
    return str(found[0])


@functools.lru_cache(maxsize=256)
def _sharding_text(sharding: Sharding | None) -> str | None:
    if isinstance(sharding, SingleDeviceSharding):
        found = ocp.metadata.SingleDeviceShardingMetadata.from_jax_sharding(sharding)
        return found.to_serialized_string()
    if not isinstance(sharding, NamedSharding):
        return None
    mesh, kind = sharding.mesh, ocp.metadata.NamedShardingMetadata
    # Orbax lists a mesh's devices for every leaf. Without the list it assumes their usual order,
    # which matters only to a restore that is given no shardings.
    if mesh.size <= _MOST_LISTED and list(np.ravel(mesh.devices)) != jax.devices():  # type: ignore
        return kind.from_jax_sharding(sharding).to_serialized_string()
    shape, spec = np.array(mesh.axis_sizes), tuple(sharding.spec)
    return kind(shape, list(mesh.axis_names), spec, tuple(mesh.axis_types)).to_serialized_string()


@functools.lru_cache(maxsize=4096)
def _zarr_header(shape: tuple[int, ...], chunk: tuple[int, ...], dtype: np.dtype) -> bytes:
    if not hasattr(ts, dtype.name):  # Such as uint4: Orbax has no such type, and gets the bytes.
        dtype = np.dtype(f"u{dtype.itemsize}")
    header = {
        "shape": shape,
        "chunks": chunk,
        "dtype": dtype.str if dtype.isbuiltin == 1 else dtype.name,
    }
    header |= dict.fromkeys(("compressor", "fill_value", "filters"))
    return json.dumps(
        header | {"order": "C", "dimension_separator": ".", "zarr_format": 2}
    ).encode()
