"""Orbax's container for chunks of arrays: an OCDBT database that points into the ranks' packs.

The format is TensorStore's, and lets a value be any range of any file. TensorStore's own writer
would have to be handed every byte, so the tree of keys is encoded here. The layout is described at
https://google.github.io/tensorstore/kvstore/ocdbt/.
"""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import zstandard

from perturbax.saves import filenames

_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
_ZSTANDARD, _ARITY_LOG2 = 1, 4
_MOST_INLINE, _MOST_NODE_BYTES = 1024, 10**8  # As Orbax sets them.
_KEYS_IN_NODE = 2**15  # A node is closed after the array with which it gets so many.


class StoredArray(NamedTuple):
    """A Zarr array. The last three have an entry for each chunk."""

    name: str
    header: bytes
    chunk_bytes: int
    keys: np.ndarray  # Of bytes, within the array.
    packs: np.ndarray
    offsets: np.ndarray


def make_database(
    arrays: Iterable[StoredArray], packs: Sequence[str], path: str
) -> dict[str, bytes]:
    """The files of a database: its nodes, at `path`, and then its manifest.

    This is the part of a full checkpoint whose cost grows with the job, as it does in Orbax.

    Args:
        packs: The paths that the arrays' numbers of packs stand for.
    """
    firsts, nodes, totals = [], [], []
    for some in _in_nodes(arrays):
        first, node = _leaf_node(some, packs)
        firsts.append(first)
        nodes.append(node)
        totals.append(
            (
                sum(1 + len(x.keys) for x in some),
                len(node),
                sum(x.chunk_bytes * len(x.keys) for x in some),
            )
        )
    if not nodes:
        return {filenames.MANIFEST: _manifest("", 0, [2**64 - 1, 2**64 - 1, 0, 0, 0])}
    (num_keys, sizes, values), zeros = np.array(totals).T, [0] * len(nodes)
    root = _frame(
        _NODE_MAGIC,
        b"\1" + _file_table([path]),
        _varints([len(nodes), *zeros[1:], *map(len, firsts), *zeros]),
        *firsts,
        _varints(np.concatenate([zeros, sizes.cumsum() - sizes, sizes, num_keys, sizes, values])),
    )
    place = [sizes.sum(), len(root), num_keys.sum(), sizes.sum() + len(root), values.sum()]
    return {path: b"".join([*nodes, root]), filenames.MANIFEST: _manifest(path, 1, place)}


def _in_nodes(arrays: Iterable[StoredArray]) -> Iterator[list[StoredArray]]:
    """Arrays whose keys may interleave, such as "a" and "a/0", share a node."""
    node, count, outer = [], 0, None
    for array in sorted(arrays, key=_prefix):
        if outer is None or not _prefix(array).startswith(outer):
            outer = _prefix(array)
            if count >= _KEYS_IN_NODE:
                yield node
                node, count = [], 0
        node.append(array)
        count += 1 + len(array.keys)
    if node:
        yield node


def _prefix(array: StoredArray) -> bytes:
    return f"{array.name}/".encode() if array.name else b""


def _leaf_node(arrays: Sequence[StoredArray], packs: Sequence[str]) -> tuple[bytes, bytes]:
    """Its first key, and its bytes. Headers are inline. No key shares a prefix with another."""
    names = np.array([_prefix(x) + b".zarray" for x in arrays])
    keys = np.concatenate([names, *(np.strings.add(_prefix(x), x.keys) for x in arrays)])
    sizes = np.repeat([x.chunk_bytes for x in arrays], [len(x.keys) for x in arrays])
    sizes = np.concatenate([[len(x.header) for x in arrays], sizes])
    order = np.argsort(keys, kind="stable")
    is_chunk = order >= len(arrays)
    chunks, keys = order[is_chunk] - len(arrays), keys[order].tolist()
    used, files = np.unique(np.concatenate([x.packs for x in arrays])[chunks], return_inverse=True)
    offsets = np.concatenate([x.offsets for x in arrays])[chunks]
    return keys[0], _frame(
        _NODE_MAGIC,
        b"\0" + _file_table([packs[int(n)] for n in used]),
        _varints([len(keys)]) + bytes(len(keys) - 1) + _varints(list(map(len, keys))),
        b"".join(keys),
        _varints(np.concatenate([sizes[order], is_chunk, files, offsets])),
        *(arrays[n].header for n in order[~is_chunk]),
    )


def _manifest(path: str, height: int, root: Sequence[Any]) -> bytes:
    """Of one version. `root` is its node's offset and size, then its keys, nodes and values."""
    limits = _varints([0, _MOST_INLINE, _MOST_NODE_BYTES])  # After the kind: a single file.
    config = secrets.token_bytes(16) + limits + bytes([_ARITY_LOG2, _ZSTANDARD]) + bytes(4)
    version = bytes([1, 1, height, 0]) + _varints(root) + time.time_ns().to_bytes(8, "little")
    return _frame(_MANIFEST_MAGIC, config, _file_table([path]), version, b"\0")


def _file_table(paths: Sequence[str]) -> bytes:
    texts, zeros = [path.encode() for path in paths], [0] * len(paths)
    return _varints([len(paths), *zeros[1:], *map(len, texts), *zeros]) + b"".join(texts)


def _frame(magic: int, *parts: bytes) -> bytes:
    body = bytes([0, _ZSTANDARD]) + zstandard.compress(b"".join(parts), 1)
    data = magic.to_bytes(4, "big") + (len(body) + 16).to_bytes(8, "little") + body
    return data + google_crc32c.value(data).to_bytes(4, "little")


def _varints(numbers: Any) -> bytes:
    """Seven bits in each byte, lowest first. The top bit says that more follow."""
    numbers = np.asarray(numbers, np.uint64)
    width = max(-(-int(numbers.max(initial=0)).bit_length() // 7), 1)
    rests = numbers[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
    is_used = rests > 0
    is_used[:, 0] = True
    return ((rests & 127).astype(np.uint8) | (rests > 127).astype(np.uint8) << 7)[is_used].tobytes()
