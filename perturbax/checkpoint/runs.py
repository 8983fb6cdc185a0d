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
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import zstandard

from perturbax.checkpoint.quantise import KEEP, Coded, what_is_read
from perturbax.errors import DamageError

_RUN = 2**18  # Values in a run.
# Runs in a *piece*, the work of one job: it stays in the cache, and repays the call of a program.
_RUNS_IN_PIECE = 2
_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
# Codes are noise with an uneven distribution. Short matches would cost more than they save.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=10, window_log=17, target_length=0
)
_make_compressor = functools.partial(zstandard.ZstdCompressor, compression_params=_PARAMETERS)
# Those that no thread is using. Making one holds the GIL, and on a virtual machine is slow.
_compressors: list[zstandard.ZstdCompressor] = []
_decompressors: list[zstandard.ZstdDecompressor] = []
_T = TypeVar("_T")


class RowChanges(NamedTuple):
    """Rows by their numbers, in rising order. Those that are coded change first."""

    ids: np.ndarray
    rows: np.ndarray  # The new values of `ids`.
    coded_ids: np.ndarray | None = None
    coded: Coded | None = None

    def within(self, span: slice) -> "RowChanges":
        """Those of the rows in `span`, numbered from its start."""
        some = slice(*self.ids.searchsorted((span.start, span.stop)))
        ids, rows = self.ids[some] - span.start, self.rows[some]
        if self.coded is None or self.coded_ids is None:
            return RowChanges(ids, rows)
        some = slice(*self.coded_ids.searchsorted((span.start, span.stop)))
        return RowChanges(ids, rows, self.coded_ids[some] - span.start, self.coded.take(some))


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
        return spans(self.count, self.run_length)

    @functools.cached_property
    def pieces(self) -> list[slice]:
        return spans(self.count, piece_length(self.width))

    def runs_of(self, piece: slice) -> slice:
        """Which of the `runs` make up one of the `pieces`."""
        return slice(piece.start // self.run_length, -(-piece.stop // self.run_length))

    @property
    def most_bytes(self) -> int:
        """A bound on the size of all runs."""
        return 2 * self._most_plain(self.count) + 256 * len(self.runs)

    def pack(self, piece: slice, changes: RowChanges) -> list[bytes]:
        """The bytes of each run of a piece, from whose start the rows of `changes` are counted."""
        runs = spans(piece.stop - piece.start, self.run_length)
        if len(runs) == 1:
            return [self._pack_run(runs[0].stop, changes)]
        return [self._pack_run(run.stop - run.start, changes.within(run)) for run in runs]

    def unpack(
        self, piece: slice, data: Sequence[np.ndarray], coded: Coded | None
    ) -> list[RowChanges]:
        """Undo `pack`: fill in `coded` for all the piece's rows, and return the exact ones."""
        found = []
        for run, frame in zip(spans(piece.stop - piece.start, self.run_length), data, strict=True):
            if len(frame):
                exact = self._unpack_run(run.stop - run.start, frame, coded and coded.take(run))
                if exact:
                    found.append(RowChanges(exact.ids + run.start, exact.rows))
            elif coded:
                coded.codes[run] = KEEP
        return found

    def _pack_run(self, count: int, changes: RowChanges) -> bytes:
        masks = np.zeros((2 if self.is_coded else 1, count), bool)
        masks[0, changes.ids] = True
        sections = []
        if changes.coded and changes.coded_ids is not None:
            codes, step, low, high = changes.coded
            moves, reads_low, reads_high = what_is_read(codes)
            if len(changes.ids):
                moves &= ~masks[0, changes.coded_ids]
            masks[1, changes.coded_ids] = moves
            coded = Coded(codes, step, low * reads_low, high * reads_high)
            codes, step, low, high = coded if moves.all() else coded.take(moves)
            ends = np.concatenate([_to_planes(low), _to_planes(high)])
            sections = [*_to_planes(step), ends, *_to_nibbles(codes)]
        if not masks.any():
            return b""
        if len(changes.ids):
            sections += [*_to_planes(changes.rows)]
        return _compress([np.packbits(masks, axis=1), *sections])

    def _unpack_run(self, count: int, frame: np.ndarray, coded: Coded | None) -> RowChanges | None:
        plain = _Sections(decompress(frame, self._most_plain(count)))
        exact_mask = plain.mask(count)
        if coded:
            mask = plain.mask(count)
            if mask == (1 << count) - 1:
                plain.read_coded(coded)
            else:
                ids = _set_bits(mask, count)
                some = coded.take(ids)
                plain.read_coded(some)
                coded.codes[:] = KEEP
                for field, part in zip(coded, some, strict=True):
                    field[ids] = part
        exact = None
        if exact_mask:
            ids = _set_bits(exact_mask, count)
            exact = RowChanges(ids, np.empty((len(ids), self.width), self.dtype))
            plain.read_numbers(exact.rows)
        plain.finish()
        return exact

    def _most_plain(self, count: int) -> int:
        return count * (self.width * (self.dtype.itemsize + 1) + 20) + 16


class _Sections:
    """The contents of a run's frame, which are read in order."""

    def __init__(self, plain: bytes) -> None:
        self._plain, self._offset = np.frombuffer(plain, np.uint8), 0

    def mask(self, count: int) -> int:
        """`count` bits, of which the first is the highest."""
        return int.from_bytes(self._take(-(-count // 8)).data, "big") >> -count % 8

    def read_numbers(self, out: np.ndarray) -> None:
        planes = self._take(out.nbytes)
        for plane, part in zip(_to_planes(out), planes.reshape(out.itemsize, -1), strict=True):
            plane[:] = part

    def read_coded(self, out: Coded) -> None:
        for numbers in out.step, out.low, out.high:
            self.read_numbers(numbers)
        codes = out.codes.reshape(-1)
        nibbles = self._take(codes.size + -codes.size % 16)
        if len(nibbles) == len(codes):
            _swap_nibbles(nibbles, codes)
        else:
            codes[:] = _swap_nibbles(nibbles, np.empty_like(nibbles))[: len(codes)]

    def finish(self) -> None:
        if self._offset != len(self._plain):
            raise DamageError("a run is longer than its rows")

    def _take(self, size: int) -> np.ndarray:
        self._offset += size
        if self._offset > len(self._plain):
            raise DamageError("a run is shorter than its rows")
        return self._plain[self._offset - size : self._offset]


def piece_length(width: int) -> int:
    """How many rows of this width make a piece."""
    return max(_RUNS_IN_PIECE * (_RUN // width), 1)


def spans(count: int, length: int) -> list[slice]:
    """`count` rows, `length` at a time."""
    return [slice(n, min(n + length, count)) for n in range(0, count, length)]


def decompress(data: np.ndarray, most: int) -> bytes:
    """The contents of a frame, which must be at most `most` bytes."""
    decompressor = _reuse(_decompressors, zstandard.ZstdDecompressor)
    try:
        if not 0 <= zstandard.frame_content_size(data.data) <= most:
            raise DamageError("a frame is of the wrong size")
        plain = decompressor.decompress(data.data)
    except zstandard.ZstdError as error:
        raise DamageError(str(error)) from None
    _decompressors.append(decompressor)
    return plain


def _compress(sections: Sequence[np.ndarray]) -> bytes:
    """One frame. Sections get codes of their own, unless they are too short to repay them."""
    compressor = _reuse(_compressors, _make_compressor)
    stream, pieces, pending = compressor.compressobj(sum(x.size for x in sections)), [], 0
    for section in (x for x in sections if x.size):
        if pending and max(pending, section.size) >= 256:
            pieces.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
            pending = 0
        pieces.append(stream.compress(np.ascontiguousarray(section).reshape(-1).data))
        pending += section.size
    pieces.append(stream.flush())
    _compressors.append(compressor)
    return b"".join(pieces)


def _reuse(idle: list[_T], make: Callable[[], _T]) -> _T:
    try:
        return idle.pop()
    except IndexError:
        return make()


def _set_bits(mask: int, count: int) -> np.ndarray:
    data = (mask << -count % 8).to_bytes(-(-count // 8), "big")
    return np.unpackbits(np.frombuffer(data, np.uint8)).nonzero()[0]


def _to_planes(numbers: np.ndarray) -> np.ndarray:
    """A row for each byte of the type: a view, if `numbers` is contiguous."""
    return np.ascontiguousarray(numbers).reshape(-1, 1).view(np.uint8).T


def _to_nibbles(codes: np.ndarray) -> np.ndarray:
    """Two rows: the low nibbles of all codes, and the high ones."""
    codes = np.pad(codes.ravel(), (0, -codes.size % 16)) if codes.size % 16 else codes.ravel()
    return _swap_nibbles(codes, np.empty_like(codes)).reshape(2, -1)


def _swap_nibbles(data: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Swap the high nibbles of the first half of some bytes with the low ones of the second."""
    (first, second), (low, high) = (x.view(np.uint64).reshape(2, -1) for x in (data, out))
    swapped = first >> np.uint64(4)
    swapped ^= second
    swapped &= _NIBBLES
    np.bitwise_xor(second, swapped, out=high)
    swapped <<= np.uint64(4)
    np.bitwise_xor(first, swapped, out=low)
    return out
