"""Leave out what has not changed since it was saved, and undo that, on the host."""

from collections.abc import Iterator

import numpy as np

from perturbax.checkpoint.runs import RowChanges, Rows
from perturbax.layout.boxes import as_bytes

_ROW_BYTES = 256


class Differ:
    """Stores a shard without loss: the XOR of each row that changed with its last saved bytes."""

    def __init__(self, shard: np.ndarray) -> None:
        self._saved, self._rows = as_bytes(shard).copy(), rows_of_bytes(shard.nbytes, shard.dtype)

    def start(self, shard: np.ndarray) -> None:
        """Begin a new chain, in the same memory."""
        self._saved[:] = as_bytes(shard)

    def pack(self, shard: np.ndarray) -> Iterator[bytes]:
        """The bytes of each run. `shard` then counts as saved."""
        data = as_bytes(shard)
        for run in self._rows.runs:
            new, old = (_rows_in(x, run) for x in (data, self._saved))
            ids = (new != old).view(np.uint64).any(axis=1).nonzero()[0]
            some = slice(None) if len(ids) == len(new) else ids
            changes = RowChanges(ids, (new[some] ^ old[some]).view(self._rows.dtype))
            yield self._rows.pack_run(run, changes)
            _flip(self._saved, run, changes)


def rows_of_bytes(size: int, dtype: np.dtype) -> Rows:
    """How a `Differ` stores a shard of `size` bytes. The last row is padded with zeros."""
    whole = np.dtype(f"u{min(dtype.itemsize, 8)}")
    return Rows(-(-size // _ROW_BYTES), _ROW_BYTES // whole.itemsize, whole, False)


def replay_difference(shard: np.ndarray, run: slice, data: np.ndarray) -> None:
    """Apply one run of a `Differ`'s to `shard`, which is contiguous, in place."""
    _flip(as_bytes(shard), run, rows_of_bytes(shard.nbytes, shard.dtype).unpack_run(run, data))


class Digests:
    """Tells which exact blocks are as they were saved, in 8 bytes a block and without a copy.

    A digest is a sum of 32-bit words with random 64-bit weights. Two different blocks share one
    with a probability of at most 2^-33, and one block then stays stale.
    """

    def __init__(self, count: int, blocks: np.ndarray | None) -> None:
        """Without the saved `blocks`, each counts as changed until it has been saved once."""
        self._saved = np.ones(count, np.uint64) if blocks is None else _digest(blocks)

    def changed(self, changes: RowChanges) -> RowChanges:
        """`changes` without the blocks that it would leave alone. The rest then count as saved."""
        found = _digest(changes.rows)
        keep = found != self._saved[changes.ids]
        self._saved[changes.ids] = found
        return changes if keep.all() else RowChanges(changes.ids[keep], changes.rows[keep])


def _digest(blocks: np.ndarray) -> np.ndarray:
    size = blocks.shape[1] * blocks.itemsize
    words = np.ascontiguousarray(blocks).view(f"u{min(size & -size, 4)}")
    weights = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", words, weights)


def _rows_in(data: np.ndarray, run: slice) -> np.ndarray:
    """A run of bytes as rows of 64-bit words: a view, unless the last row needs padding."""
    part = data[run.start * _ROW_BYTES : run.stop * _ROW_BYTES]
    part = np.pad(part, (0, -len(part) % _ROW_BYTES)) if len(part) % _ROW_BYTES else part
    return part.view(np.uint64).reshape(-1, _ROW_BYTES // 8)


def _flip(data: np.ndarray, run: slice, changes: RowChanges) -> None:
    rows, part = _rows_in(data, run), data[run.start * _ROW_BYTES : run.stop * _ROW_BYTES]
    rows[slice(None) if len(changes.ids) == len(rows) else changes.ids] ^= changes.rows.view("u8")
    if len(part) % _ROW_BYTES:
        part[:] = as_bytes(rows)[: len(part)]
