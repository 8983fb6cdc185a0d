"""From a loss pattern to the small matrices that undo it.

Everything acts on *syndromes*: the stored checksums minus the checksums of the shards at hand.
They depend only on what is wrong or missing, so one encoding pass serves every pattern.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from perturbax.codes._matrices import invert_words
from perturbax.errors import InputError

if TYPE_CHECKING:
    from perturbax.codes._code import Code


class TooManyLossesError(InputError):
    """More was lost than a code or a scheme can rebuild."""


class Solver(NamedTuple):
    """What one loss pattern does to the syndromes of one matrix."""

    solve: Any  # [targets * d, checksums * d]: gives the lost shards, divided by `gain`.
    check: Any  # [checksums * d, checksums * d]: gives zero if the survivors agree.
    gain: Any  # A power of two, kept apart so that floating-point sums cannot overflow.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """A loss pattern as arrays, whose shapes depend only on how many pieces were lost."""

    targets: Any  # int32[lost]: the data shards to rebuild, padded with `num_data`.
    alive: Any  # bool[num_data + num_checksums]
    words: Solver
    values: Solver | None
    code: Hashable = dataclasses.field(metadata={"static": True})
    # The floating-point types of which no digit would be left.
    swamped: tuple[str, ...] = dataclasses.field(metadata={"static": True})


@functools.lru_cache(maxsize=512)
def make_plan(code: "Code", lost: tuple[int, ...], size: int) -> Plan:
    """The plan for `lost`, padded to the shapes of one for `size` losses."""
    missing, _ = split_losses(lost, code.num_data, code.num_checksums)
    digits = code.digits_lost(lost)
    return Plan(
        targets=np.array(missing + [code.num_data] * (size - len(missing)), np.int32),
        alive=~np.isin(np.arange(code.num_data + code.num_checksums), lost),
        words=solve_words(code._binary, code.num_data, lost, size),
        values=None if code.exact else solve_values(code.matrix, lost, size),
        code=code,
        swamped=tuple(t for t in ("float32", "float64") if digits > np.finfo(t).precision),
    )


def as_indices(lost: Iterable[int], limit: int, meaning: str) -> tuple[int, ...]:
    """The distinct members of `lost` in order, each checked to be an index below `limit`."""
    try:
        given = list(lost)
        indices = sorted({operator.index(index) for index in given})
    except jax.errors.TracerIntegerConversionError:
        raise InputError(
            "`lost` is traced, but must be concrete. Make it a static argument, or pass "
            "`plan(lost)` into the jitted function to compile once for all patterns of a size."
        ) from None
    except TypeError:
        given = indices = None
    if given is None or indices is None or any(isinstance(index, bool) for index in given):
        raise InputError(
            f"`lost` must list indices, such as [0, 3], but is {lost!r}. "
            "Convert a mask with `numpy.flatnonzero`."
        )
    if outside := [index for index in indices if not 0 <= index < limit]:
        raise InputError(f"`lost` holds {outside}, but {meaning}.")
    return tuple(indices)


def part_rows(pieces: Sequence[int], num_parts: int) -> np.ndarray:
    """The rows or columns that the given pieces take up in a matrix of blocks."""
    return (np.array(pieces, int)[:, None] * num_parts + np.arange(num_parts)).reshape(-1)


def split_losses(lost: Sequence[int], num_data: int, num_checksums: int) -> tuple[list, list]:
    """The data shards that are missing, and the checksums that are not."""
    missing = [index for index in lost if index < num_data]
    return missing, [j for j in range(num_checksums) if num_data + j not in lost]


def solve_words(matrix: np.ndarray, num_data: int, lost: Sequence[int], size: int) -> Solver:
    """Invert modulo 2^32, reading the first checksums that survive. The rest are spare."""
    parts = matrix.shape[1] // num_data
    missing, kept = split_losses(lost, num_data, len(matrix) // parts)
    columns, read = part_rows(missing, parts), part_rows(kept[: len(missing)], parts)
    solve = np.zeros((size * parts, len(matrix)), np.uint32)
    solve[: len(columns), read] = invert_words(matrix[np.ix_(read, columns)])
    unexplained = np.eye(len(matrix), dtype=np.uint32) - matrix[:, columns] @ solve[: len(columns)]
    check, rows = np.zeros_like(unexplained), part_rows(kept, parts)
    check[rows] = unexplained[rows]
    return Solver(solve, check, np.uint32(1))


def solve_values(matrix: np.ndarray, lost: Sequence[int], size: int) -> Solver:
    """Least squares over all the checksums that survive: spare ones improve the conditioning."""
    missing, kept = split_losses(lost, matrix.shape[1], len(matrix))
    solve, check = np.zeros((size, len(matrix))), np.zeros((len(matrix), len(matrix)))
    left, singular, right = np.linalg.svd(matrix[np.ix_(kept, missing)])
    singular = np.maximum(singular, 1e-150)  # Hopeless either way, but the quotient is finite.
    solve[: len(missing), kept] = (right.T / singular) @ left[:, : len(missing)].T
    check[: len(kept) - len(missing), kept] = left[:, len(missing) :].T
    gain = 2.0 ** math.frexp(np.abs(solve).sum(axis=1).max(initial=0))[1]
    return Solver(solve / gain, check, np.float64(gain))


def direct_matrix(
    matrix: np.ndarray, num_data: int, lost: Sequence[int], solver: Solver
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Fold the syndromes into `solver`: a matrix, and the surviving pieces that it acts on."""
    parts = matrix.shape[1] // num_data
    solve = solver.solve[: parts * sum(index < num_data for index in lost)]
    whole = np.hstack([-(solve @ matrix), solve])
    read = solve.reshape(len(solve), len(matrix) // parts, parts).any(axis=(0, 2))
    sources = [i for i in range(num_data) if i not in lost]
    sources += [num_data + int(j) for j in np.flatnonzero(read)]
    return whole[:, part_rows(sources, parts)], tuple(sources)
