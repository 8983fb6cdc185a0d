"""What a patch does to a shard, as bytes: in *runs* of rows, each compressed on its own.

A run in which nothing changed is empty. Any other is one Zstandard frame of these sections:

1. A bit for each row that says if it is given exactly.
2. Under `delta`: a bit for each row that says if it is coded; the coded rows' steps, lows and
   highs; the low four bits of their codes; the high four bits.
3. The exact rows.

Numbers are stored by byte planes, lowest first, since like bytes compress best together.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from perturbax.checkpoint._numbers import Numbers
from perturbax.checkpoint.quantise import KEEP, Coded, uses_ends
from perturbax.errors import DamageError

_RUN = 2**18  # Values in a run: they stay in the cache while they are worked on.
_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
# Codes are noise with an uneven distribution. Short matches would cost more than they save.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=10, window_log=17, target_length=0
)


class RowChanges(NamedTuple):
    """Rows by their numbers, in rising order. Those that are coded change first."""

    ids: np.ndarray
    rows: np.ndarray  # The new values of `ids`.
    coded_ids: np.ndarray | None = None
    coded: Coded | None = None


@dataclasses.dataclass(frozen=True)
class Rows:
    """The `[count, width]` array that a shard is stored as."""

    count: int
    width: int
    dtype: np.dtype
    is_coded: bool

    @property
    def run_length(self) -> int:
        return max(_RUN // self.width, 1)

    @functools.cached_property
    def runs(self) -> list[slice]:
        length = self.run_length
        return [slice(n, min(n + length, self.count)) for n in range(0, self.count, length)]

    @property
    def most_bytes(self) -> int:
        """A bound on the size of all runs."""
        return 2 * self._most_plain(self.count) + 256 * len(self.runs)

    def pack(self, changes: RowChanges) -> Iterator[bytes]:
        """The bytes of each run."""
        for run in self.runs:
            some = slice(*np.searchsorted(changes.ids, [run.start, run.stop]))
            part = RowChanges(changes.ids[some] - run.start, changes.rows[some])
            if changes.coded and changes.coded_ids is not None:
                some = slice(*np.searchsorted(changes.coded_ids, [run.start, run.stop]))
                ids, coded = changes.coded_ids[some] - run.start, [x[some] for x in changes.coded]
                part = part._replace(coded_ids=ids, coded=Coded(*coded))
            yield self.pack_run(run, part)

    def pack_run(self, run: slice, changes: RowChanges) -> bytes:
        """The bytes of one run, from whose start the rows of `changes` are counted."""
        exact, coded = np.zeros((2, run.stop - run.start), bool)
        exact[changes.ids], middle = True, []
        if changes.coded and changes.coded_ids is not None:
            moves = (changes.coded.codes != KEEP).any(axis=1) & ~exact[changes.coded_ids]
            codes, step, *ends = changes.coded if moves.all() else (x[moves] for x in changes.coded)
            coded[changes.coded_ids[moves]] = True
            ends = [x * used for x, used in zip(ends, uses_ends(codes), strict=True)]
            middle = [*_planes(step), np.concatenate([_planes(x) for x in ends]), *_nibbles(codes)]
        if not (len(changes.ids) or coded.any()):
            return b""
        masks = np.packbits([exact, coded] if self.is_coded else [exact], axis=1)
        return _compress([masks, *middle, *_planes(changes.rows)])

    def unpack_run(self, run: slice, data: np.ndarray) -> RowChanges:
        """Undo `pack_run`, for a run that is not empty."""
        count = run.stop - run.start
        plain, offset = np.frombuffer(decompress(data, self._most_plain(count)), np.uint8), 0

        def take(size: int) -> np.ndarray:
            nonlocal offset
            if (offset := offset + size) > len(plain):
                raise DamageError("a run is shorter than its rows")
            return plain[offset - size : offset]

        def numbers(count: int, dtype: np.dtype) -> np.ndarray:
            out = np.empty((count, dtype.itemsize), np.uint8)
            for plane in out.T:
                plane[:] = take(count)
            return out.view(dtype)[:, 0]

        mask = lambda: np.unpackbits(take(-(-count // 8)), count=count).nonzero()[0]  # noqa: E731
        ids, coded_ids, coded = mask(), None, None
        if self.is_coded:
            n, whole = len(coded_ids := mask()), Numbers.of(self.dtype).int
            header = [numbers(n, dtype) for dtype in (np.dtype(np.uint16), whole, whole)]
            codes = _nibbles(take(n * self.width + -n * self.width % 16)).reshape(-1)
            coded = Coded(codes[: n * self.width].reshape(n, self.width), *header)
        rows = numbers(len(ids) * self.width, self.dtype).reshape(-1, self.width)
        if offset != len(plain):
            raise DamageError("a run is longer than its rows")
        return RowChanges(ids, rows, coded_ids, coded)

    def _most_plain(self, count: int) -> int:
        return count * (self.width * (self.dtype.itemsize + 1) + 20) + 16


def decompress(data: np.ndarray, most: int) -> bytes:
    """The contents of a frame, which must be at most `most` bytes."""
    try:
        if not 0 <= zstandard.frame_content_size(data.data) <= most:
            raise DamageError("a frame is of the wrong size")
        return zstandard.ZstdDecompressor().decompress(data.data)
    except zstandard.ZstdError as error:
        raise DamageError(str(error)) from None


def _compress(sections: Sequence[np.ndarray]) -> bytes:
    """One frame. Sections get codes of their own, unless they are too short to repay them."""
    stream = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj(
        sum(x.size for x in sections)
    )
    pieces, pending = [], 0
    for section in (x for x in sections if x.size):
        if pending and max(pending, section.size) >= 256:
            pieces.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
            pending = 0
        pieces.append(stream.compress(np.ascontiguousarray(section).reshape(-1).data))
        pending += section.size
    return b"".join([*pieces, stream.flush()])


def _planes(numbers: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(numbers).reshape(-1, 1).view(np.uint8).T


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """Bytes as two halves: all their low nibbles, and all their high ones. It undoes itself."""
    out = np.empty(codes.size + -codes.size % 16, np.uint8)
    out[: codes.size], out[codes.size :] = codes.reshape(-1), 0
    first, second = out.view(np.uint64).reshape(2, -1)
    swapped = first >> np.uint64(4)
    swapped ^= second
    swapped &= _NIBBLES
    second ^= swapped
    swapped <<= np.uint64(4)
    first ^= swapped
    return out.reshape(2, -1)
