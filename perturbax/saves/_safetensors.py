"""Reading safetensors: one file, or those of a Hugging Face index.

A file is the length of its header, the header as JSON, and the tensors' bytes. The format's own
library opens only local files, and has no NumPy form for the narrow types.
"""

import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from perturbax.errors import DamageError, InputError
from perturbax.formats import Keys, Schema, StoredLeaf, Wanted, path_of, stays_inside
from perturbax.layout.boxes import Box, Pieces, allocate, as_bytes, box_shape
from perturbax.saves._chunks import chunk_shapes
from perturbax.saves._plain import Node
from perturbax.saves._stored import Units
from perturbax.storage import Store, in_parallel

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
TYPE_CODES = {
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
}
_TYPES = {code: name for name, code in TYPE_CODES.items()}
_PART = re.compile(r".*-[0-9]+-of-(?!0*1\.)[0-9]+\.safetensors")
_LARGEST_JSON = 10**8  # As the format's library has it.
_LARGEST_READ = 2**24
# Between two of a process's ranges, so many bytes are read along rather than asked for apart.
_WIDEST_GAP_ON_DISK, _WIDEST_GAP_IN_BUCKET = 2**12, 2**20

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Description(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


class _Tensor(NamedTuple):
    file: str
    start: int
    shape: tuple[int, ...]
    dtype: str


class _Request(NamedTuple):
    """One read of consecutive bytes, which hold an array of `shape`. `out` gets its `part`."""

    file: str
    start: int
    shape: tuple[int, ...]
    part: tuple[slice, ...]
    out: np.ndarray


def is_safetensors(name: str) -> bool:
    """Whether a file has the name of one, or of an index."""
    return name.lower().endswith((SUFFIX, ".json"))


def find_safetensors(store: Store) -> str | None:
    """The index or the file that stands for a folder's tensors, if it has any."""
    names = [name for name in store.files("", deep=False) if not name.startswith(".")]
    indices = [name for name in names if name.lower().endswith(INDEX_SUFFIX)]
    whole = [name for name in names if name.lower().endswith(SUFFIX) and not _PART.fullmatch(name)]
    found = indices + whole
    found = [name for name in found if name in ("model" + SUFFIX, "model" + INDEX_SUFFIX)] or found
    if len(found) > 1:
        raise InputError(f"{store.root} holds {', '.join(found)}. Pass the one that is meant.")
    if not found and (parts := list(filter(_PART.fullmatch, names))):
        raise InputError(
            f"{store.root} holds {parts[0]}, which is a part of a model, but no index. Download "
            f"model{INDEX_SUFFIX} too."
        )
    return found[0] if found else None


def read_exported_step(store: Store, key: str) -> int:
    """The step that `perturbax export` noted in a file, or else 0."""
    notes = _read_header(store, key)[0].get("__metadata__") if key.endswith(SUFFIX) else None
    step = notes.get("step") if isinstance(notes, dict) else None
    return int(step) if isinstance(step, str) and re.fullmatch("[0-9]{1,18}", step) else 0


class SafetensorsReader:
    """One rank's reading of a file or an index. There are no digests to check it against."""

    other_items: Sequence[str] = ()

    def __init__(self, store: Store, key: str) -> None:
        self._store, self.where = store, f"{store.root}/{key}"
        is_index = key.lower().endswith(".json")
        tensors = _list_indexed(store, key) if is_index else _list_tensors(store, key)
        self._tensors, paths = list(tensors.values()), _split(list(tensors))
        self.nodes = [Node(keys, "np.ndarray", True) for keys in paths]
        self.schema = Schema.whole(map(_describe, paths, self._tensors))

    def units(self) -> Units:
        """Any range can be read, so these are just of a size that repays a request."""
        return Units(chunk_shapes(self.schema))

    def read(self, wanted: Wanted) -> list[Pieces]:
        """For each leaf of `schema`, pieces that cover its `wanted` boxes."""
        pieces: list[Pieces] = []
        requests: list[_Request] = []
        gap = _WIDEST_GAP_ON_DISK if self._store.can_move else _WIDEST_GAP_IN_BUCKET
        for tensor, leaf, boxes in zip(self._tensors, self.schema.leaves, wanted, strict=True):
            pieces.append({x: allocate(box_shape(x), leaf.numbers) for x in _join(boxes)})
            for box, out in pieces[-1].items():
                requests += _plan(tensor.file, tensor.start, tensor.shape, box, out, gap)
        width = 4 if self._store.can_move else 16
        shares = [requests[n::width] for n in range(width)]
        in_parallel(lambda share: list(map(self._fetch, share)), shares, width=width)
        return pieces

    def _fetch(self, request: _Request) -> None:
        file, start, shape, part, out = request
        values = out if out.shape == shape else np.empty(shape, out.dtype)
        if self._store.read_into(file, start, [as_bytes(values)]) != values.nbytes:
            raise _damaged(self._store, file, "it is missing, or is cut short")
        if values is not out:
            out[...] = values[part]


def _join(boxes: Sequence[Box]) -> Sequence[Box]:
    """One box for all, where columns fill it: a process's devices then share their reads."""
    if len(boxes) < 2 or len({box[1:] for box in boxes}) == 1:
        return boxes
    sides = zip(*boxes, strict=True)
    outer = tuple((min(a for a, _ in side), max(b for _, b in side)) for side in sides)
    is_filled = sum(math.prod(box_shape(box)) for box in boxes) >= math.prod(box_shape(outer))
    return [outer] if is_filled else boxes


def _plan(
    file: str, start: int, shape: tuple[int, ...], box: Box, out: np.ndarray, gap: int
) -> list[_Request]:
    """The reads that fill `out` with a box of the array that is stored from `start` on."""
    if not shape:
        return [_Request(file, start, (), (), out)]
    (first, stop), inner = box[0], box[1:]
    row = math.prod(shape[1:]) * out.itemsize
    if row <= _LARGEST_READ and row - out.nbytes // len(out) < gap:
        count, part = _LARGEST_READ // row, (slice(None), *(slice(*side) for side in inner))
        slabs = ((n, out[n - first : n - first + count]) for n in range(first, stop, count))
        return [_Request(file, start + n * row, (len(x), *shape[1:]), part, x) for n, x in slabs]
    rows = (
        _plan(file, start + n * row, shape[1:], inner, out[n - first], gap)
        for n in range(first, stop)
    )
    return list(itertools.chain.from_iterable(rows))


def _split(names: list[str]) -> list[Keys]:
    """Each name's keys. If a name is the start of another, they cannot nest, and stay whole."""
    paths = [tuple(name.split(".")) for name in names]
    if {path[:n] for path in paths for n in range(1, len(path))} & set(paths):
        return [(name,) for name in names]
    is_position = re.compile("0|[1-9][0-9]{0,17}").fullmatch
    return [tuple(int(key) if is_position(key) else key for key in path) for path in paths]


def _describe(keys: Keys, tensor: _Tensor) -> StoredLeaf:
    data = tensor.shape, tensor.dtype
    return StoredLeaf(path_of(keys), *data, "jax", False, *data, (1,) * len(tensor.shape))


def _list_indexed(store: Store, key: str) -> dict[str, _Tensor]:
    """All tensors of an index's files. Of two with one name, the index says which counts."""
    where = f"{store.root}/{key}"
    try:
        text = store.read(key, limit=_LARGEST_JSON) or b""
        places = msgspec.convert(json.loads(text), _Index).weight_map
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"{where} is no index of safetensors: {error}. An index is JSON, with a `weight_map` "
            "from each tensor's name to its file. Download it again, or pass a .safetensors file."
        ) from None
    places = {name: file.removeprefix("./") for name, file in places.items()}
    files = sorted(set(places.values()))
    for file in files:
        if not (stays_inside(file) and file.isprintable()):
            raise InputError(f"{where} names {file!r}, which is no file in its folder.")
    found = dict(zip(files, in_parallel(lambda x: _list_tensors(store, x), files), strict=True))
    tensors = {name: tensor for some in found.values() for name, tensor in some.items()}
    for name, file in places.items():
        if name not in found[file]:
            raise _damaged(store, file, f"it lacks {name!r}, which {key} says is in it")
        tensors[name] = found[file][name]
    return dict(sorted(tensors.items()))


def _list_tensors(store: Store, key: str) -> dict[str, _Tensor]:
    header, start = _read_header(store, key)
    tensors, end = {}, start
    for name in sorted(header.keys() - {"__metadata__"}):
        try:
            found = msgspec.convert(header[name], _Description)
        except msgspec.ValidationError as error:
            raise _damaged(store, key, f"the header of {name!r} is wrong: {error}") from None
        if found.dtype not in _TYPES:
            raise InputError(
                f"{name!r} in {store.root}/{key} has the type {found.dtype}, which cannot be read. "
                "Convert it with the program that wrote it."
            )
        first, stop = found.data_offsets
        tensors[name] = tensor = _Tensor(key, start + first, found.shape, _TYPES[found.dtype])
        if stop - first != _describe((name,), tensor).nbytes:
            raise _damaged(store, key, f"the shape and the offsets of {name!r} differ")
        end = max(end, start + stop)
    if not store.read(key, end - 1, end):
        raise _damaged(store, key, f"it is cut short, and should have {end:,} bytes")
    return tensors


def _read_header(store: Store, key: str) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors start."""
    if (head := store.read(key, 0, 8)) is None:
        raise _damaged(store, key, "it is missing")
    if head == b"version ":
        raise _damaged(store, key, "it is a pointer of Git LFS, which `git lfs pull` replaces")
    size = int.from_bytes(head, "little")
    try:
        header = json.loads(store.read(key, 8, 8 + size) or b"") if size <= _LARGEST_JSON else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _damaged(store, key, "it does not start with a header of safetensors")
    return header, 8 + size


def _damaged(store: Store, key: str, problem: str) -> DamageError:
    return DamageError(f"{store.root}/{key} cannot be read: {problem}. Download or copy it again.")
