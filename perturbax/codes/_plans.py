"""From a loss pattern to the small matrices that undo it.

Everything acts on *syndromes*: the stored checksums minus the checksums of the shards at hand.
They depend only on what is wrong or missing, so one encoding pass serves every pattern.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perturbax.codes._matrices import Matrices, invert_words
from perturbax.errors import InputError


class TooManyLossesError(InputError):
    """More was lost than a code or a scheme can rebuild."""


class Solver(NamedTuple):
    """The matrices that turn the syndromes of one loss pattern into shards, and into a check.

    Below, `d` is the number of parts of a shard: `Matrices.num_parts` for words, and 1 for values.
    """

    solve: Any  # [targets * d, checksums * d]: gives the lost shards, divided by `gain`.
    check: Any  # [checksums * d, checksums * d]: gives zero if the survivors agree.
    gain: Any  # A power of two, kept apart so that floating-point sums cannot overflow.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """A pattern of lost pieces, as `Code.plan` prepares it. Its fields are private.

    They are arrays whose shapes depend only on how many pieces were lost.
    """

    targets: Any  # int32[lost]: the data shards to rebuild, padded with `num_data`.
    alive: Any  # bool[num_data + num_checksums]
    words: Solver  # For what is summed modulo 2^32.
    values: Solver | None  # For what is summed in floating point; the exact code has none.
    code: Matrices = dataclasses.field(metadata={"static": True})
    # The floating-point types of which no digit would be left.
    swamped: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def solver_for(matrix: np.ndarray, plan: Plan) -> Solver:
    """The plan's solver for `matrix`, which is one of the code's two."""
    return plan.words if matrix.dtype == np.uint32 or plan.values is None else plan.values


def as_indices(lost: Iterable[int], limit: int, meaning: str) -> tuple[int, ...]:
    """The distinct members of `lost` in order, each checked to be an index below `limit`.

    Args:
        meaning: What the indices count, to end the message about one that is out of range.
    """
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


@functools.lru_cache(maxsize=512)
def make_plan(matrices: Matrices, lost: tuple[int, ...], size: int) -> Plan:
    """The plan for the pieces `lost`, padded to the shapes of one for `size` losses."""
    missing, _ = split_losses(matrices, lost)
    digits = digits_lost(matrices, lost)
    return Plan(
        targets=np.array(missing + [matrices.num_data] * (size - len(missing)), np.int32),
        alive=~np.isin(np.arange(matrices.num_pieces), lost),
        words=_solve_words(matrices, lost, size),
        values=None if matrices.exact else _solve_values(matrices, lost, size),
        code=matrices,
        swamped=tuple(t for t in ("float32", "float64") if digits > np.finfo(t).precision),
    )


def digits_lost(matrices: Matrices, lost: Sequence[int]) -> float:
    """The decimal digits by which encoding and then decoding can magnify a rounding error."""
    if matrices.exact:
        return 0.0
    solver = _solve_values(matrices, lost, len(lost))
    norm = np.abs(solver.solve).sum(axis=1).max(initial=0) * solver.gain
    return math.log10(max(1, norm * np.linalg.norm(matrices.weights, np.inf)))


def split_losses(matrices: Matrices, lost: Sequence[int]) -> tuple[list[int], list[int]]:
    """The data shards that are missing, and the checksums that are not, each counted from 0."""
    missing = [index for index in lost if index < matrices.num_data]
    return missing, [j for j in range(matrices.num_checksums) if matrices.num_data + j not in lost]


def direct_matrix(matrix: np.ndarray, plan: Plan) -> tuple[np.ndarray, tuple[int, ...]]:
    """Weights that rebuild the lost shards straight from the survivors, and which ones they read.

    They suit a transport in which each survivor weights its own piece and the results are summed.
    The sums must still be multiplied by the `gain` of `solver_for(matrix, plan)`.
    """
    num_data = plan.code.num_data
    parts = matrix.shape[1] // num_data
    solve = solver_for(matrix, plan).solve[: parts * (plan.targets < num_data).sum()]
    read = solve.reshape(len(solve), len(matrix) // parts, parts).any(axis=(0, 2))
    sources = np.flatnonzero([*plan.alive[:num_data], *read]).tolist()
    return np.hstack([-(solve @ matrix), solve])[:, _part_rows(sources, parts)], tuple(sources)


def _solve_words(matrices: Matrices, lost: Sequence[int], size: int) -> Solver:
    """Invert modulo 2^32, reading the first checksums that survive. The rest are spare."""
    matrix, parts = matrices.binary, matrices.num_parts
    missing, kept = split_losses(matrices, lost)
    columns, read = _part_rows(missing, parts), _part_rows(kept[: len(missing)], parts)
    solve = np.zeros((size * parts, len(matrix)), np.uint32)
    solve[: len(columns), read] = invert_words(matrix[np.ix_(read, columns)])
    unexplained = np.eye(len(matrix), dtype=np.uint32) - matrix[:, columns] @ solve[: len(columns)]
    check, rows = np.zeros_like(unexplained), _part_rows(kept, parts)
    check[rows] = unexplained[rows]
    return Solver(solve, check, np.uint32(1))


def _solve_values(matrices: Matrices, lost: Sequence[int], size: int) -> Solver:
    """Least squares over all the checksums that survive: spare ones improve the conditioning."""
    matrix = matrices.weights
    missing, kept = split_losses(matrices, lost)
    solve, check = np.zeros((size, len(matrix))), np.zeros((len(matrix), len(matrix)))
    left, singular, right = np.linalg.svd(matrix[np.ix_(kept, missing)])
    singular = np.maximum(singular, 1e-150)  # Hopeless either way, but the quotient is finite.
    solve[: len(missing), kept] = (right.T / singular) @ left[:, : len(missing)].T
    check[: len(kept) - len(missing), kept] = left[:, len(missing) :].T
    gain = 2.0 ** math.frexp(np.abs(solve).sum(axis=1).max(initial=0))[1]
    return Solver(solve / gain, check, np.float64(gain))


def _part_rows(pieces: Sequence[int], num_parts: int) -> np.ndarray:
    """The rows or columns that the given pieces take up in a matrix of blocks."""
    return (np.array(pieces, int)[:, None] * num_parts + np.arange(num_parts)).reshape(-1)
