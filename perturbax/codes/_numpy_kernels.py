"""Sums of 32-bit words in NumPy, with the same results as `_xla_kernels` gives for JAX arrays.

`matrix` is `Matrices.binary`. Each row of words is cut into equal parts, one per column of a block
of that matrix, and each part of a checksum is the sum of the parts where its row has a 1.
"""

from collections.abc import Sequence

import numpy as np

from perturbax.codes._solvers import Plan

_CHUNK = 2**15  # Words of each part at a time: few calls, yet the inputs stay in the cache.


def encode(matrix: np.ndarray, words: np.ndarray) -> np.ndarray:
    """The checksums of `uint32[num_data, n]`: a row each, with `n` padded to whole parts."""
    num_parts = matrix.shape[1] // len(words)
    width = -(-words.shape[1] // num_parts)
    parts = _cut(words, num_parts, width)
    sums = np.zeros((len(matrix), width), np.uint32)
    for start in range(0, width, _CHUNK):
        span = slice(start, start + _CHUNK)
        _add_products(sums[:, span], matrix, [part[span] for part in parts])
    return sums.reshape(len(matrix) // num_parts, num_parts * width)


def decode(matrix: np.ndarray, words: np.ndarray, checksums: np.ndarray, plan: Plan) -> np.ndarray:
    """A copy of `words` with the plan's targets rebuilt.

    Garbage in a lost shard needs no masking: it enters the syndromes, and cancels exactly.
    """
    num_parts = matrix.shape[1] // len(words)
    width = checksums.shape[1] // num_parts
    words = words.copy()
    parts = _cut(words, num_parts, width)
    missing = [words[i] for i in np.asarray(plan.targets) if i < len(words)]
    targets = _cut(missing, num_parts, width)
    solve = np.asarray(plan.words.solve)[: len(targets)]
    read = np.flatnonzero(solve.any(axis=0))
    stored = checksums.reshape(len(matrix), width)
    for start in range(0, width, _CHUNK):
        span = slice(start, start + _CHUNK)
        excess = -stored[read, span]
        _add_products(excess, matrix[read], [part[span] for part in parts])
        _add_products([target[span] for target in targets], -solve[:, read], excess)
    return words


def _cut(rows: Sequence[np.ndarray] | np.ndarray, num_parts: int, width: int) -> list[np.ndarray]:
    """Views of the parts of each row. The last are short, as if padded with zeros."""
    return [row[p * width : (p + 1) * width] for row in rows for p in range(num_parts)]


def _add_products(
    totals: Sequence[np.ndarray] | np.ndarray,
    matrix: np.ndarray,
    terms: Sequence[np.ndarray] | np.ndarray,
) -> None:
    """`totals += matrix @ terms`, in place. NumPy's integer matmul is not vectorised."""
    for total, weights in zip(totals, matrix, strict=True):
        for column in np.flatnonzero(weights).tolist():
            term, weight = terms[column][: len(total)], weights[column]
            total[: len(term)] += term if weight == 1 else term * weight
