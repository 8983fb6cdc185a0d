"""Replay stored patches on sites, wherever they were written."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from perturbax.checkpoint import quantise
from perturbax.checkpoint._numbers import Numbers
from perturbax.checkpoint.batches import (
    Job,
    batch_length,
    in_batches,
    jit_for_host,
    join_rows,
    on_host,
)
from perturbax.checkpoint.runs import RowChanges, Rows
from perturbax.layout.boxes import allocate

# What one patch does to a piece: `Rows.unpack`, given all but the room for the codes.
Unpack = Callable[[quantise.Coded | None], list[RowChanges]]


class Piece(NamedTuple):
    """One of a site's `Rows.pieces`, and what each of some patches does to it."""

    layout: Rows
    values: np.ndarray  # The rows, which are updated in place.
    patches: Sequence[Unpack | None]  # Oldest first; None if it leaves them alone.


def replay_jobs(pieces: Sequence[Piece]) -> Iterator[Job]:
    """Jobs that bring the `values` of all pieces up to date. They may run at the same time.

    Short pieces of one width and type are decoded together, so all leaves share one program.
    """
    alike = collections.defaultdict(list)
    for piece in pieces:
        if piece.layout.is_coded:
            alike[piece.layout.width, piece.layout.dtype].append(piece)
        elif any(piece.patches):
            yield functools.partial(_copy_rows, piece)
    for (width, _), some in alike.items():
        length = batch_length(sum(len(piece.values) for piece in some), width)
        changed = (piece for piece in some if any(piece.patches))
        for batch in in_batches(changed, lambda piece: len(piece.values), length):
            yield functools.partial(_decode_batch, _decoder(), batch, length)


def compile_replay(sites: Iterable[Rows]) -> None:
    """Compile what `replay_jobs` will run for all the pieces of these sites."""
    counts = collections.Counter()
    for rows in sites:
        if rows.is_coded:
            counts[rows.width, rows.dtype] += rows.count
    for (width, dtype), count in counts.items():
        values = allocate((batch_length(count, width), width), dtype)
        with on_host([dtype]):
            _decoder()(_room_for_codes(values), values)


@functools.cache
def _decoder() -> Callable[..., Any]:
    return jit_for_host(quantise.decode)


def _room_for_codes(values: np.ndarray) -> quantise.Coded:
    ends = Numbers.of(values.dtype).int
    headers = (np.zeros(len(values), dtype) for dtype in (np.uint16, ends, ends))
    return quantise.Coded(allocate(values.shape, np.uint8), *headers)


def _copy_rows(piece: Piece) -> None:
    for unpack in filter(None, piece.patches):
        for exact in unpack(None):
            piece.values[exact.ids] = exact.rows


def _decode_batch(
    decode: Callable[..., Any], batch: Sequence[tuple[Piece, slice]], length: int
) -> None:
    """All patches in turn, so that the rows stay in the cache from one to the next."""
    values = join_rows([piece.values for piece, _ in batch], length)
    coded = _room_for_codes(values)
    # NumPy's 64-bit leaves are never in blocks, so whatever is 64-bit here was so in JAX.
    with on_host([values.dtype]):
        for patch in zip(*(piece.patches for piece, _ in batch), strict=True):
            if not any(patch):
                continue
            found = []
            for unpack, (_, place) in zip(patch, batch, strict=True):
                if unpack:
                    found += [(place, exact) for exact in unpack(coded.take(place))]
                else:
                    coded.codes[place] = quantise.KEEP
            values = np.asarray(decode(coded, values))
            if found:
                values = values.copy()
                for place, exact in found:
                    values[place][exact.ids] = exact.rows
    for piece, place in batch:
        piece.values[:] = values[place]
