"""Leave out what has not changed since it was saved, and undo that, on the host."""

import functools
from collections.abc import Sequence

import numpy as np

from perturbax.checkpoint.runs import RowChanges, Rows
from perturbax.layout.boxes import as_bytes

_ROW_BYTES = 256
_MOST_KEPT_WEIGHTS = 2**16  # Those for wider blocks are drawn anew, so as not to take memory.


class Differ:
    """Stores a shard without loss: the XOR of each row that changed with its last saved bytes."""

    def __init__(self, size: int, dtype: np.dtype) -> None:
        self.rows, self._saved = rows_of_bytes(size, dtype), np.empty(size, np.uint8)

    def remember(self, data: np.ndarray, piece: slice) -> None:
        """Count one of the `rows.pieces` of the shard's bytes as saved."""
        _bytes_in(self._saved, piece)[:] = _bytes_in(data, piece)

    def changes(self, data: np.ndarray, piece: slice) -> RowChanges:
        """What has changed in one of the `rows.pieces`, which then counts as saved."""
        new, old = (_rows_in(x, piece) for x in (data, self._saved))
        ids = (new != old).view(np.uint64).any(axis=1).nonzero()[0]
        some = slice(None) if len(ids) == len(new) else ids
        changes = RowChanges(ids, (new[some] ^ old[some]).view(self.rows.dtype))
        _flip(self._saved, piece, changes)
        return changes


def rows_of_bytes(size: int, dtype: np.dtype) -> Rows:
    """How a `Differ` stores a shard of `size` bytes. The last row is padded with zeros."""
    whole = np.dtype(f"u{min(dtype.itemsize, 8)}")
    return Rows(-(-size // _ROW_BYTES), _ROW_BYTES // whole.itemsize, whole, False)


def replay_difference(shard: np.ndarray, piece: slice, data: Sequence[np.ndarray]) -> None:
    """Apply the runs of one piece of a `Differ`'s to `shard`, which is contiguous, in place."""
    for changes in rows_of_bytes(shard.nbytes, shard.dtype).unpack(piece, data, None):
        _flip(as_bytes(shard), piece, changes)


class Digests:
    """Tells which exact blocks are as they were saved, in 8 bytes a block and without a copy.

    A digest is a sum of 32-bit words with random 64-bit weights. Two different blocks share one
    with a probability of at most 2^-33, and one block then stays stale.
    """

    def __init__(self, count: int) -> None:
        """Each block counts as changed until it is remembered, or has been saved once."""
        self._saved = np.ones(count, np.uint64)

    def remember(self, blocks: np.ndarray, piece: slice) -> None:
        """Count one piece of all the `blocks` as saved."""
        self._saved[piece] = _digest(blocks[piece])

    def changed(self, piece: slice, changes: RowChanges) -> RowChanges:
        """`changes` to a piece, without the blocks that stay as they are. All count as saved."""
        found, saved = _digest(changes.rows), self._saved[piece]
        keep = found != saved[changes.ids]
        saved[changes.ids] = found
        return changes if keep.all() else RowChanges(changes.ids[keep], changes.rows[keep])


def _digest(blocks: np.ndarray) -> np.ndarray:
    size = blocks.shape[1] * blocks.itemsize
    words = np.ascontiguousarray(blocks).view(f"u{min(size & -size, 4)}")
    count = words.shape[1]
    weights = _weights(count) if count > _MOST_KEPT_WEIGHTS else _kept_weights()[:count]
    return np.einsum("ij,j->i", words, weights)


def _weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


@functools.cache
def _kept_weights() -> np.ndarray:
    return _weights(_MOST_KEPT_WEIGHTS)


def _bytes_in(data: np.ndarray, piece: slice) -> np.ndarray:
    return data[piece.start * _ROW_BYTES : piece.stop * _ROW_BYTES]


def _rows_in(data: np.ndarray, piece: slice) -> np.ndarray:
    """A piece of bytes as rows of 64-bit words: a view, unless the last row needs padding."""
    part = _bytes_in(data, piece)
    part = np.pad(part, (0, -len(part) % _ROW_BYTES)) if len(part) % _ROW_BYTES else part
    return part.view(np.uint64).reshape(-1, _ROW_BYTES // 8)


def _flip(data: np.ndarray, piece: slice, changes: RowChanges) -> None:
    rows, part, ids = _rows_in(data, piece), _bytes_in(data, piece), changes.ids
    has_no_gaps = len(ids) and ids[-1] - ids[0] + 1 == len(ids)
    rows[slice(ids[0], ids[-1] + 1) if has_no_gaps else ids] ^= changes.rows.view("u8")
    if len(part) % _ROW_BYTES:
        part[:] = as_bytes(rows)[: len(part)]
