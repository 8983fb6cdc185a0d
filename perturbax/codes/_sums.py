"""The arithmetic of every code: the checksums of some rows, and lost rows from the rest.

A `uint32` matrix sums the rows' bits as words, modulo 2^32, and a floating-point one sums their
finite values. Each row is cut into equal *parts*, one for each column of a block of the matrix,
and the last is padded with zeros. The work goes a chunk of columns at a time. Rows of words may be
of any 32-bit type, because a bit cast of them all would be a copy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.codes._plans import Plan, solver_for
from perturbax.codes._rows import Rows, in_chunks, namespace, repeat
from perturbax.codes._symbols import finite_part, matmul
from perturbax.layout import from_words, to_words

# How many sums are made at a time. A CPU keeps them in its cache; elsewhere a chunk costs launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**17, 2**23
_NUMPY_CHUNK = 2**15  # Columns.
_SMALL = 128  # Up to this many columns a matmul is as quick, and compiles sooner.
_MAX_WRITTEN_OUT = 256  # Past this many terms, XLA loops over the rows, to bound compilation.


def encode(matrix: Any, rows: Rows) -> Any:
    """The checksums of `rows`, a row each, padded to whole parts."""
    parts = _Parts(matrix, rows)

    def chunk(start: Any, size: int, sums: Rows) -> Rows:
        for j, total in enumerate(parts.sums(rows, start, size)):
            sums = sums.write(j, start, total)
        return sums

    def swept() -> Rows:
        return parts.sweep(chunk, rows.zeros(len(matrix), parts.width, parts.dtype))

    def at_once() -> Rows:
        return Rows.of(jnp.concatenate(parts.sums(rows, 0, parts.width)), len(matrix))

    # XLA gives a CPU's loop one core, and this one fusion all of them.
    is_fused = parts.exact and parts.is_written_out and parts.whole == parts.width > 0
    is_fused &= not isinstance(rows.array, np.ndarray)
    sums = lax.platform_dependent(cpu=at_once, default=swept) if is_fused else swept()
    if parts.whole < parts.width:
        at = sums.index(*np.mgrid[: len(matrix), parts.whole : parts.width])
        sums = Rows(sums.array.at[at].set(parts.edge_sums(rows)), sums.count)
    return sums.array.reshape(len(matrix) // parts.count, parts.count * parts.width)


def decode(matrix: np.ndarray, rows: Rows, stored: Any, plan: Plan, floors: Any = None) -> Rows:
    """`rows` with the plan's targets rebuilt in place, from `stored`, the result of `encode`.

    Garbage in lost words needs no masking: it enters the syndromes, and cancels exactly. Lost
    values count as zero, and none is rebuilt below the entry of `floors` for its row.
    """
    solver = solver_for(matrix, plan)
    if isinstance(rows.array, np.ndarray):  # Skip the sums that this plan does not read.
        matrix = matrix * solver.solve.any(axis=0)[:, None]
    parts, xp = _Parts(matrix, rows, plan.alive), namespace(rows.array)
    solve, checksums = solver.solve.astype(parts.dtype), Rows.of(stored, len(matrix))

    def syndrome(j: Any, stored: Any, total: Any) -> Any:
        difference = stored - total
        return difference if parts.exact else xp.where(plan.alive[rows.count + j], difference, 0)

    def corrected(row: Any, old: Any, error: Any) -> Any:
        if parts.exact:
            return from_words(to_words(old) + error, old.shape, old.dtype)
        floor = None if floors is None else floors[row]
        return xp.clip(error * solver.gain.astype(old.dtype), floor, np.finfo(old.dtype).max)

    def chunk(start: Any, size: int, rows: Rows) -> Rows:
        sums = enumerate(parts.sums(rows, start, size))
        syndromes = [syndrome(j, checksums.read(j, start, size), total) for j, total in sums]

        # A loop, not unrolled: XLA would copy all of `rows` for each write that follows a read.
        def correct(i: Any, rows: Rows) -> Rows:
            row, at = plan.targets[i // parts.count], i % parts.count * parts.width + start
            error = _dot(solve[i], syndromes)
            return rows.write(row, at, corrected(row, rows.read(row, at, size), error))

        return repeat((plan.targets < rows.count).sum() * parts.count, correct, rows)

    rows = parts.sweep(chunk, rows)
    if parts.whole == parts.width:
        return rows
    j, column = np.mgrid[: len(matrix), parts.whole : parts.width]
    syndromes = syndrome(j, checksums.array[checksums.index(j, column)], parts.edge_sums(rows))
    row, at = parts.edge(rows, plan.targets)
    new = corrected(row, at.get(mode="fill", fill_value=0), matmul(solve, syndromes).ravel())
    return Rows(at.set(new, mode="drop"), rows.count)


class _Parts:
    """How `matrix` cuts rows like these, and their sums.

    The first `whole` columns are done in chunks. XLA cannot read past the end of a row, so the few
    columns after those, the *edge*, are gathered instead.
    """

    def __init__(self, matrix: Any, rows: Rows, alive: Any = None) -> None:
        self.exact, self.alive = matrix.dtype == np.uint32, alive
        self.dtype = matrix.dtype if self.exact else rows.array.dtype
        self.matrix, self.count = matrix.astype(self.dtype), matrix.shape[1] // rows.count
        self.width = self.whole = -(-rows.length // self.count)
        if not isinstance(rows.array, np.ndarray):
            whole = rows.length - (self.count - 1) * self.width
            self.whole = whole if whole > _SMALL else 0

    @property
    def is_written_out(self) -> bool:
        known = isinstance(self.matrix, np.ndarray)
        terms = int(np.count_nonzero(self.matrix)) if known else self.matrix.size
        return terms <= _MAX_WRITTEN_OUT

    def sweep(self, chunk: Callable[[Any, int, Rows], Rows], rows: Rows) -> Rows:
        """Pass `rows` through `chunk` for all the whole columns."""
        if isinstance(rows.array, np.ndarray):
            return in_chunks(self.whole, _NUMPY_CHUNK, chunk, rows)
        cpu, other = (
            functools.partial(in_chunks, self.whole, sums // len(self.matrix), chunk)
            for sums in (_CPU_CHUNK, _ACCELERATOR_CHUNK)
        )
        if self.whole * len(self.matrix) <= _CPU_CHUNK:
            return cpu(rows)
        return lax.platform_dependent(rows, cpu=cpu, default=other)

    def sums(self, rows: Rows, start: Any, size: int) -> list[Any]:
        """Each row of `matrix @ parts`, on `size` columns from `start`."""

        def read(row: Any) -> list[Any]:
            starts = [part * self.width + start for part in range(self.count)]
            return [self._terms(row, rows.read(row, at, size)) for at in starts]

        if self.is_written_out or isinstance(rows.array, np.ndarray):
            terms = [term for row in range(rows.count) for term in read(row)]
            return [_dot(weights, terms) for weights in self.matrix]

        def add(row: jax.Array, sums: jax.Array) -> jax.Array:
            block = lax.dynamic_slice_in_dim(self.matrix, row * self.count, self.count, axis=1)
            terms = [jnp.broadcast_to(term, sums.shape) for term in read(row)]
            return sums + _dot(block.T[:, :, None], terms)

        zeros = jnp.zeros_like(rows.array, self.dtype, shape=(len(self.matrix), size))
        return jnp.split(lax.fori_loop(0, rows.count, add, zeros).ravel(), len(self.matrix))

    def edge(self, rows: Rows, which: Any) -> tuple[jax.Array, Any]:
        """The edge of the rows `which`: each entry's row, and a reference to them all."""
        columns = np.add.outer(np.arange(self.count) * self.width, np.r_[self.whole : self.width])
        row, column = (x.ravel() for x in jnp.meshgrid(which, columns.ravel(), indexing="ij"))
        # Padding is put in a row that does not exist.
        inside = (row < rows.count) & (column < rows.length)
        at = rows.index(jnp.where(inside, row, rows.count), jnp.where(inside, column, 0))
        return row, rows.array.at[at]

    def edge_sums(self, rows: Rows) -> jax.Array:
        """`matrix @ parts` on the edge."""
        row, at = self.edge(rows, jnp.arange(rows.count))
        terms = self._terms(row, at.get(mode="fill", fill_value=0))
        return matmul(self.matrix, terms.reshape(self.matrix.shape[1], -1))

    def _terms(self, row: Any, x: Any) -> Any:
        if self.exact:
            return to_words(x)
        return finite_part(x, True if self.alive is None else self.alive[row])


def _dot(weights: Any, terms: Sequence[Any]) -> Any:
    """The weighted sum of `terms`. Skipping known zeros makes it quicker than a matmul."""
    known = isinstance(weights, np.ndarray)
    first, *rest = (np.flatnonzero(weights).tolist() or [0]) if known else range(len(weights))
    total = terms[first] * weights[first]
    for i in rest:
        total += terms[i] if known and weights[i] == 1 else terms[i] * weights[i]
    return total
