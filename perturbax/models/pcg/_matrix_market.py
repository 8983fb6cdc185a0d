"""Matrix Market files."""

import bz2
import gzip
import io
import os
import re
import zlib
from pathlib import Path

import scipy.io
import scipy.sparse

from perturbax.errors import InputError
from perturbax.models.pcg._system import MAX_ENTRIES, as_solvable

_OPENERS = {".gz": gzip.open, ".bz2": bz2.open}
_INTEGER = rb"[-+]?\d+"
_REAL = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?|nan|inf)"


def read_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """Read a symmetric matrix with a positive diagonal from a `.mtx`, `.mtx.gz` or `.mtx.bz2`.

    Args:
        path: The Matrix Market file.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of a Matrix Market file.")
    try:
        matrix = _read(path)
    except (ValueError, OverflowError, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a system: {str(error).rstrip('.')}. Expected plain text "
            "that starts like '%%MatrixMarket matrix coordinate real symmetric', then a line of "
            "sizes, then lines like '2 1 -1.5'."
        ) from None
    return as_solvable(matrix, str(path))


def _read(path: Path) -> scipy.sparse.coo_array:
    # The header comes first, so that no memory is set aside for a size that cannot be used.
    rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(path)
    if field not in ("real", "double", "integer"):
        raise ValueError(f"its entries are '{field}', and must be real")
    if not max(rows, columns) <= entries <= MAX_ENTRIES:
        raise ValueError(
            f"it is {rows} x {columns} with {entries} entries, and needs at least one for "
            f"each row and at most {MAX_ENTRIES:,}"
        )
    with _OPENERS.get(path.suffix, open)(path, "rb") as file:
        text = file.read().lower().replace(b"%%matrixmarket", b"%%MatrixMarket", 1)
    _check_entries(text, layout, field)
    text = re.sub(rb"(?<=[\d.])d", b"e", text).replace(b"+", b"")  # As Fortran writes numbers.
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(text), spmatrix=False))
    if symmetry != "general" and matrix.nnz != matrix.tocsr().nnz:
        raise ValueError("an entry is given twice, but a symmetric file lists only one triangle")
    return matrix


def _check_entries(text: bytes, layout: str, field: str) -> None:
    """SciPy reads a number up to the first character it does not know, so `4,5` would be 4."""
    indices = rb"\d+\s+\d+\s+" if layout == "coordinate" else b""
    entry = re.compile(indices + (_INTEGER if field == "integer" else _REAL))
    lines = ((number, line.strip()) for number, line in enumerate(io.BytesIO(text), start=1))
    content = ((number, line) for number, line in lines if line and not line.startswith(b"%"))
    next(content)  # The sizes.
    for number, line in content:
        if not entry.fullmatch(line):
            shown = line[:60].decode(errors="replace")
            raise ValueError(f"line {number}, {shown!r}, is not one {field} entry")
