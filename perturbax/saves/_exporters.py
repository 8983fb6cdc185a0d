"""Writing a state for other programs, chunk by chunk: as plain Orbax, or as safetensors."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, cast

import jax
import numpy as np

from perturbax.errors import InputError
from perturbax.formats import DEFAULT_ITEM, Schema, StoredLeaf, dotted_name, keys_of, names_of
from perturbax.layout.boxes import Box, as_bytes, box_shape, clip
from perturbax.layout.leaves import Leaf
from perturbax.saves import _chunks, _ocdbt, filenames
from perturbax.saves._plain import EXPORT, STEP_FOLDER, Node, make_tree
from perturbax.saves._safetensors import TYPE_CODES
from perturbax.saves._view import Outline, describe_array, step_files
from perturbax.storage import Buffer, Store, open_store

_KEY_IMPLS = "threefry2x32", "rbg", "unsafe_rbg"
_PACKS = "ocdbt.process_0/"

Part = tuple[int, Box]  # The index of a leaf, and a box of it.


@dataclasses.dataclass(frozen=True)
class ExportContents:
    """What is exported.

    Attributes:
        leaves: With the types that they are to have, and each as one shard.
        fetch: Given a list of parts, yields the index and the values of each, in any order.
        notes: Where the state came from.
    """

    leaves: Sequence[StoredLeaf]
    fetch: Callable[[list[Part]], Iterator[tuple[int, np.ndarray]]]
    notes: dict[str, Any]


class _Recording:
    """A store that notes the keys that are written to it."""

    def __init__(self, store: Store) -> None:
        self._store, self.written = store, []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def write(self, key: str, *parts: Buffer, replace: bool = True) -> None:
        self.written.append(key)
        self._store.write(key, *parts, replace=replace)


class Destination:
    """A path or a URL that is free: nothing is there, or only an empty folder."""

    def __init__(self, out: str | os.PathLike, *, is_file: bool) -> None:
        self._store, self._is_file = open_store(out), is_file
        self.root = self._store.root
        if is_file and not self._store.can_move:
            raise InputError(
                f"A file cannot be streamed to {self.root}. Export it to a disk, and copy it there."
            )
        self._check_free()

    def check_apart_from(self, source: Store, *, is_one: bool) -> None:
        """Refuse a place where readers would take the export for a step, or for a part of one.

        Args:
            is_one: Whether `source` is one checkpoint, and not a run.
        """
        stores = self._store, source
        ours, theirs = (os.path.realpath(x.root) if x.can_move else x.root for x in stores)
        inside = ours.removeprefix(f"{theirs}/")
        is_step = not self._is_file and (is_one or STEP_FOLDER.fullmatch(inside.partition("/")[0]))
        if inside != ours and (is_step or f"{inside}/".startswith(filenames.PARTS)):
            raise InputError(
                f"{self.root} would be taken for a part of the {'checkpoint' if is_one else 'run'} "
                f"in {stores[1].root}. Pass a place outside it."
            )

    @contextlib.contextmanager
    def folder(self) -> Iterator[Store]:
        """Where to write. A failure leaves nothing.

        A bucket cannot rename, so write last what makes it count.
        """
        self._check_free()
        if self._store.can_move:
            draft = self._draft()
            try:
                yield open_store(draft)
                self._check_free()
                os.rename(draft, self.root)  # It fails unless what has the name is an empty folder.
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return
        store = _Recording(self._store)
        try:
            yield cast(Store, store)
        except BaseException:
            with contextlib.suppress(OSError):
                for key in reversed(store.written):
                    self._store.delete(key)
            raise

    @contextlib.contextmanager
    def file(self) -> Iterator[BinaryIO]:
        draft = self._draft()
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            open(self.root, "xb").close()  # A rename alone would replace a file made meanwhile.
            os.replace(draft, self.root)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def _draft(self) -> str:
        """A name beside the result's, which Orbax too takes for something unfinished."""
        parent, name = os.path.split(self.root)
        os.makedirs(parent, exist_ok=True)
        return os.path.join(parent, f".{name[:40]}.{secrets.token_hex(4)}.orbax-checkpoint-tmp")

    def _check_free(self) -> None:
        root = self.root
        if not self._store.can_move:
            is_taken = bool(self._store.files(""))
        elif os.path.isdir(root) and not (self._is_file or os.path.islink(root)):
            is_taken = bool(os.listdir(root)) or os.path.samefile(root, os.curdir)
        else:
            is_taken = os.path.lexists(root)
        if is_taken:
            raise InputError(f"{root} exists, and perturbax replaces nothing. Pass a new name.")


def write_safetensors(destination: Destination, contents: ExportContents) -> None:
    """One file, in which a leaf's name is its keys joined by dots.

    The format's library writes only what is all in memory, and the format is a header followed by
    the tensors' bytes.
    """
    leaves, offset = contents.leaves, 0
    header: dict[str, Any] = {"__metadata__": {k: json.dumps(x) for k, x in contents.notes.items()}}
    # With the widest types first, every tensor is aligned.
    order = sorted(range(len(leaves)), key=lambda i: -leaves[i].numbers.itemsize)
    for leaf in (leaves[i] for i in order):
        name = dotted_name(leaf.path)
        kind = TYPE_CODES.get(leaf.data_dtype)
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
    parts = [
        (i, clip(box, leaves[i].data_shape))
        for i in order
        for box in _chunks.chunk_boxes(leaves[i], 0, chunks[i])
    ]
    sizes = (math.prod(box_shape(box)) * leaves[i].numbers.itemsize for i, box in parts)
    starts = list(itertools.accumulate(sizes, initial=8 + len(text)))
    with destination.file() as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for n, values in contents.fetch(parts):
            file.seek(starts[n])
            file.write(as_bytes(values).data)


def write_orbax(destination: Destination, contents: ExportContents, nodes: Sequence[Node]) -> None:
    """One checkpoint, like those of Orbax's `StandardCheckpointer`, that is tied to no devices.

    Args:
        nodes: The tree that Orbax knew the state by. With it, Orbax takes the same templates.
    """
    treedef, order = _structure(contents.leaves, nodes)
    schema = Schema.whole([contents.leaves[i] for i in order])
    outline = Outline(treedef, list(map(as_leaf, schema.leaves)))
    chunks = _chunks.chunk_shapes(schema)
    parts, spans = [], []
    for i, leaf, chunk in zip(order, schema.leaves, chunks, strict=True):
        start = len(parts)
        parts += [(i, box) for box in _chunks.chunk_boxes(leaf, 0, chunk)]
        spans.append(slice(start, len(parts)))
    view = step_files(None)
    label = json.loads(view[filenames.STEP_METADATA])
    label["item_handlers"] = label["item_handlers"][DEFAULT_ITEM]  # The folder is the item itself.
    view[filenames.STEP_METADATA] = json.dumps(
        label | {"custom_metadata": {EXPORT: contents.notes}}
    ).encode()

    with destination.folder() as store:
        places = np.zeros((2, len(parts)), np.int64)
        packs = _write_packs(store, contents.fetch(parts), places, _chunks.chunk_size(schema))
        arrays = (
            describe_array(name, leaf, chunk, *places[:, span])
            for name, leaf, chunk, span in zip(
                outline.names, schema.leaves, chunks, spans, strict=True
            )
            if leaf.num_shards
        )
        files = _ocdbt.make_database(arrays, packs, filenames.pack(0))
        files |= outline.files(schema, chunks, {})
        del files[filenames.SHARDINGS]
        files |= {file: view[file] for file in (filenames.STEP_METADATA, filenames.MARKER)}
        for path, data in files.items():  # In order: Orbax opens it only once the last are there.
            store.write(path, data)


def _write_packs(
    store: Store, chunks: Iterator[tuple[int, np.ndarray]], places: np.ndarray, least: int
) -> list[str]:
    """Returns their paths. `places` gets the pack and the offset of each chunk, by its number."""
    paths, waiting = [], []

    def flush() -> None:
        paths.append(_PACKS + filenames.pack(len(paths)))
        store.write(paths[-1], *waiting)
        waiting.clear()

    offset = 0
    for n, values in chunks:
        if offset >= least:
            flush()
            offset = 0
        places[:, n] = len(paths), offset
        waiting.append(as_bytes(values))
        offset += values.nbytes
    if waiting:
        flush()
    return paths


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


def as_leaf(leaf: StoredLeaf) -> Leaf:
    """A stored leaf, on no device."""
    if dtype := _key_types().get(leaf.dtype):
        return Leaf(leaf.path, leaf.shape, dtype, leaf.kind)
    return Leaf(leaf.path, leaf.data_shape, leaf.numbers, leaf.kind)


@functools.cache
def _key_types() -> dict[str, Any]:
    keys = (jax.eval_shape(functools.partial(jax.random.key, 0, impl=x)) for x in _KEY_IMPLS)
    return {str(key.dtype): key.dtype for key in keys}
