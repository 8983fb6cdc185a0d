"""Sums of 32-bit words in XLA, arranged to run at the speed of memory.

`_numpy_kernels` computes the same sums more plainly, and is the one to read first.

`rows` is `[num_data, n]` of any 4-byte type. It is read as words slice by slice, because a bit
cast of the whole array would be a copy, and would keep a donated buffer from being reused.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.codes._solvers import Plan

_CHUNK = 2**14  # Words of each part per loop step on a CPU, so that the syndromes stay in cache.
_ACCELERATOR_CHUNK = 2**22  # Elsewhere a step launches kernels, so only memory limits it.
_SMALL = 2**10  # Up to this width a matmul is as quick, and compiles sooner.
_MAX_WRITTEN_OUT = 256  # Past this many additions, loop over a table to bound compilation.
_TERMS = 16  # Additions per step of that loop.


def encode(matrix: np.ndarray, rows: jax.Array) -> jax.Array:
    """The checksums of `rows`, as `uint32[num_checksums, n padded to whole parts]`."""
    num_parts = matrix.shape[1] // len(rows)
    width, whole = _widths(rows, num_parts)
    if width <= _SMALL:
        sums = jnp.matmul(matrix, _tail(rows, num_parts, 0))
    elif matrix.sum() <= _MAX_WRITTEN_OUT:
        spans = [slice(p * width, (p + 1) * width) for p in range(num_parts)]
        parts = [_words(rows[i, span]) for i in range(len(rows)) for span in spans]
        sums = jnp.concatenate([_padded_total(parts, row, width) for row in matrix])
    else:
        tails = matrix @ _tail(rows, num_parts, whole)
        sums = jnp.hstack([jnp.stack(_sums(matrix, rows, 0, whole)), tails])
    return sums.reshape(len(matrix) // num_parts, num_parts * width)


def decode(matrix: np.ndarray, rows: jax.Array, checksums: jax.Array, plan: Plan) -> jax.Array:
    """`rows` with the plan's targets rebuilt, in place if it was donated.

    Garbage in a lost shard needs no masking: it enters the syndromes, and cancels exactly. For
    the same reason a padding target, whose weights are zero, may point at any shard.
    """
    num_parts = matrix.shape[1] // len(rows)
    width, whole = _widths(rows, num_parts)
    stored = checksums.reshape(len(matrix), width)
    solve, targets = plan.words.solve, jnp.minimum(plan.targets, len(rows) - 1)
    # Equal chunks of whole vectors, which leave few columns over.
    num_chunks = 0 if width <= _SMALL else -(-whole // chunk_size())
    size = whole // num_chunks // 64 * 64 if num_chunks else 0

    def correct(rows: jax.Array, syndromes: Any, start: Any, size: int) -> jax.Array:
        # A loop, not unrolled: XLA would copy all of `rows` for each update that follows a read.
        def correct_part(i: jax.Array, rows: jax.Array) -> jax.Array:
            at = targets[i // num_parts], i % num_parts * width + start
            error = _total(solve[i, j] * syndrome for j, syndrome in enumerate(syndromes))
            return _write(rows, _read(rows, at, size) + error, at)

        return lax.fori_loop(0, len(solve), correct_part, rows)

    def correct_chunk(chunk: jax.Array, rows: jax.Array) -> jax.Array:
        start = chunk * size
        sums = _sums(matrix, rows, start, size)
        syndromes = [_read(stored, (j, start), size) - total for j, total in enumerate(sums)]
        return correct(rows, syndromes, start, size)

    if num_chunks:
        rows = lax.fori_loop(0, num_chunks, correct_chunk, rows)
    if (done := num_chunks * size) == width:
        return rows
    errors = solve @ (stored[:, done:] - matrix @ _tail(rows, num_parts, done))
    columns = jnp.add.outer(jnp.arange(num_parts) * width, jnp.arange(done, width))
    at = rows.at[plan.targets[:, None], columns.reshape(1, -1)]  # Padding is out of bounds.
    fixed = _words(at.get(mode="clip")) + errors.reshape(len(targets), -1)
    return at.set(lax.bitcast_convert_type(fixed, rows.dtype), mode="drop")


def chunk_size() -> int:
    """The most columns in one step of a decoding loop."""
    return _CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK


def _widths(rows: jax.Array, num_parts: int) -> tuple[int, int]:
    """The width of a part, and how many columns the last part has before its padding."""
    width = -(-rows.shape[1] // num_parts)
    return width, rows.shape[1] - (num_parts - 1) * width


def _tail(rows: jax.Array, num_parts: int, start: int) -> jax.Array:
    """The columns of every part from `start` on, padded: `uint32[num_data * num_parts, ...]`."""
    width, _ = _widths(rows, num_parts)
    if start == 0:
        parts = jnp.pad(_words(rows), ((0, 0), (0, num_parts * width - rows.shape[1])))
    else:
        pieces = [_words(rows[:, p * width + start : (p + 1) * width]) for p in range(num_parts)]
        pads = [((0, 0), (0, width - start - piece.shape[1])) for piece in pieces]
        parts = jnp.hstack([jnp.pad(piece, pad) for piece, pad in zip(pieces, pads, strict=True)])
    return parts.reshape(len(rows) * num_parts, width - start)


def _sums(matrix: np.ndarray, rows: jax.Array, start: Any, size: int) -> list[jax.Array]:
    """Each row of `matrix @ parts` on `size` columns from `start`, skipping the zeros."""
    num_parts = matrix.shape[1] // len(rows)
    width, _ = _widths(rows, num_parts)

    def part(column: Any) -> jax.Array:
        return _read(rows, (column // num_parts, column % num_parts * width + start), size)

    if matrix.sum() <= _MAX_WRITTEN_OUT:
        parts = [part(column) for column in range(matrix.shape[1])]
        return [_total(parts[column] for column in np.flatnonzero(row)) for row in matrix]

    table = jnp.asarray(_table(matrix))

    def add_terms(step: jax.Array, sums: jax.Array) -> jax.Array:
        at, columns = (table[step, 0], 0), table[step, 1:]
        terms = (part(abs(column)) * (column >= 0).astype(jnp.uint32) for column in columns)
        return _write(sums, _read(sums, at, size) + _total(terms), at)

    zeros = jnp.zeros_like(rows, jnp.uint32, shape=(len(matrix), size))
    return list(lax.fori_loop(0, len(table), add_terms, zeros))


def _padded_total(parts: list[jax.Array], row: np.ndarray, width: int) -> jax.Array:
    """The sum of the parts where `row` is 1. One pad of all the short ones fuses into the sum."""
    chosen = [parts[column] for column in np.flatnonzero(row)]
    terms = [part for part in chosen if len(part) == width]
    if short := [part for part in chosen if len(part) < width]:
        terms.append(jnp.pad(_total(short), (0, width - len(short[0]))))
    return _total(terms)


def _table(matrix: np.ndarray) -> np.ndarray:
    """Lines of a row number and up to `_TERMS` columns where that row is 1, padded with -1."""
    lines = []
    for j, row in enumerate(matrix):
        columns = np.flatnonzero(row)
        padded = np.pad(columns, (0, -len(columns) % _TERMS), constant_values=-1)
        lines += [[j, *terms] for terms in padded.reshape(-1, _TERMS)]
    return np.array(lines, int)


def _read(array: jax.Array, at: tuple[Any, Any], size: int) -> jax.Array:
    return _words(lax.dynamic_slice(array, _index(at), (1, size), allow_negative_indices=False))[0]


def _write(array: jax.Array, words: jax.Array, at: tuple[Any, Any]) -> jax.Array:
    update = lax.bitcast_convert_type(words, array.dtype)[None]
    return lax.dynamic_update_slice(array, update, _index(at), allow_negative_indices=False)


def _index(at: tuple[Any, Any]) -> list[jax.Array]:
    return [jnp.asarray(index, int) for index in at]


def _words(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, jnp.uint32)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)
