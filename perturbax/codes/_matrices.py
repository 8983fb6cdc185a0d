"""The matrices whose rows say how much of each shard goes into each checksum.

Stored checksums can be decoded only with the matrix that made them, so nothing here may depend on
a library's random generator or on a machine's rounding. The tests pin the results.
"""

import dataclasses
import decimal
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

MAX_PIECES = 256
# An irreducible polynomial over GF(2) of each degree, as the bits of an integer.
_POLYNOMIALS = {2: 0x7, 3: 0xB, 4: 0x13, 5: 0x25, 6: 0x43, 7: 0x83, 8: 0x11D}


@dataclasses.dataclass(frozen=True, repr=False)
class Matrices:
    """The matrices of one code, named by the four settings that determine them.

    This is all that the arithmetic needs to know of a `Code`. It is hashable, so it can be a
    static argument of `jit`, and it prints as the call that builds the code, for error messages.
    """

    kind: str  # "exact", "gaussian", "vandermonde" or "cauchy".
    num_data: int
    num_checksums: int
    seed: int

    def __repr__(self) -> str:
        seed = f", seed={self.seed}" if self.seed else ""
        return f"{self.kind}({self.num_data}, {self.num_checksums}{seed})"

    @property
    def exact(self) -> bool:
        """Whether all leaves are summed as words, and none in floating point."""
        return self.kind == "exact"

    @property
    def num_pieces(self) -> int:
        """The number of data shards and checksums together."""
        return self.num_data + self.num_checksums

    @property
    def binary(self) -> np.ndarray:
        """The zeros and ones that act on 32-bit words, a square block per checksum and shard.

        Approximate codes have this matrix too, for whatever they must carry exactly.
        """
        return _binary_matrix(self.num_data, self.num_checksums, self.seed)

    @property
    def num_parts(self) -> int:
        """The side of a block of `binary`: the number of parts that a shard's words are cut into.

        Unlike `Code.num_parts`, it describes `binary` under an approximate code too.
        """
        return len(self.binary) // self.num_checksums

    @property
    def weights(self) -> np.ndarray:
        """`float64[num_checksums, num_data]` for an approximate code, else the same as `binary`."""
        if self.exact:
            return self.binary
        return _real_matrix(self.kind, self.num_data, self.num_checksums, self.seed)


@functools.lru_cache(maxsize=64)
def _binary_matrix(num_data: int, num_checksums: int, seed: int) -> np.ndarray:
    """A random Cauchy matrix over GF(2^d), each entry written as a d x d block of 0 and 1.

    Any square choice of blocks is invertible over GF(2). Its determinant over the integers is
    therefore odd, which makes it invertible modulo 2^32 as well.
    """
    if min(num_data, num_checksums) == 1:  # A plain sum or plain copies: no field is needed.
        return _frozen(np.ones((num_checksums, num_data), np.uint32))
    degree = (num_data + num_checksums - 1).bit_length()
    product, blocks = _field(degree)
    inverse = np.argmax(product == 1, axis=1)
    cost, draws = blocks.sum(axis=(1, 2)), _draws("exact", seed)

    def draw() -> np.ndarray:
        points = np.array(sorted(range(2**degree), key=lambda _: next(draws)))
        cauchy = inverse[points[:num_checksums, None] ^ points[None, -num_data:]]
        # Scaling a column or a row keeps every submatrix invertible, and each 1 costs an addition.
        # So make the first checksum the plain sum, and give each other row its sparsest multiple.
        multiples = (product[1:, row] for row in product[cauchy, inverse[cauchy[:1]]])
        return np.array([rows[cost[rows].sum(axis=1).argmin()] for rows in multiples])

    rows = min((draw() for _ in range(16)), key=lambda rows: cost[rows].sum())
    return _frozen(np.block([[blocks[entry] for entry in row] for row in rows]))


@functools.lru_cache(maxsize=64)
def _real_matrix(kind: str, num_data: int, num_checksums: int, seed: int) -> np.ndarray:
    """Weights of the named kind, scaled by a power of two so that no checksum can overflow."""
    entries = list(itertools.product(range(num_checksums), range(num_data)))
    if kind == "gaussian":
        weights = list(itertools.islice(_normals(seed), len(entries)))
    elif kind == "vandermonde":
        weights = [float(Fraction(i + 1, num_data) ** j) for j, i in entries]
    else:
        weights = [1 / (i + j + 1) for j, i in entries]
    matrix = np.reshape(weights, (num_checksums, num_data))
    _, exponent = math.frexp(max(math.fsum(np.abs(row)) for row in matrix))
    return _frozen(np.ldexp(matrix, -exponent - 1))


def invert_words(matrix: np.ndarray) -> np.ndarray:
    """The inverse modulo 2^32 of a matrix with an odd determinant, by elimination on odd pivots."""
    size = len(matrix)
    work = np.hstack([matrix, np.eye(size, dtype=np.uint32)])
    for i in range(size):
        pivot = i + np.argmax(work[i:, i] & 1)
        work[[i, pivot]] = work[[pivot, i]]
        row = work[i] * np.uint32(pow(int(work[i, i]), -1, 2**32))
        work -= np.outer(work[:, i], row)
        work[i] = row
    return work[:, size:]


def _field(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The multiplication table of GF(2^degree), and each element's matrix over GF(2)."""
    elements = shifted = np.arange(2**degree)
    product = np.zeros((2**degree, 2**degree), int)
    for bit in range(degree):
        product ^= np.outer(shifted, elements >> bit & 1)
        shifted = shifted << 1 ^ (shifted >> degree - 1) * _POLYNOMIALS[degree]
    bits = np.arange(degree)
    return product, (product[:, None, 1 << bits] >> bits[:, None] & 1).astype(np.uint32)


def _draws(purpose: str, seed: int) -> Iterator[int]:
    """Uniform 64-bit integers: SHA-256 in counter mode."""
    for counter in itertools.count():
        digest = hashlib.sha256(f"perturbax/{purpose}/{seed}/{counter}".encode()).digest()
        yield int.from_bytes(digest[:8], "big")


def _normals(seed: int) -> Iterator[float]:
    """Marsaglia's polar method. Unlike the C library's, `decimal`'s `ln` is correctly rounded."""
    context = decimal.Context(prec=25, rounding=decimal.ROUND_HALF_EVEN, traps=[])
    centred = (draw - 2**63 for draw in _draws("gaussian", seed))
    for u, v in zip(centred, centred, strict=True):
        if 0 < (square := u * u + v * v) < 2**126:
            twice_log = context.multiply(2, context.ln(context.divide(2**126, square)))
            normal = context.multiply(u, context.sqrt(context.divide(twice_log, square)))
            yield float(np.float32(float(normal)))  # The same weights in either precision.


def _frozen(matrix: np.ndarray) -> np.ndarray:
    matrix.flags.writeable = False
    return matrix
