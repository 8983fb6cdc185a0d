"""Matrix Market files."""

import os
import zlib
from pathlib import Path

import scipy.io
import scipy.sparse

from perturbax._errors import InputError
from perturbax.models.pcg._system import MAX_ENTRIES, as_solvable


def read_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """A symmetric matrix with a positive diagonal, from a `.mtx`, `.mtx.gz` or `.mtx.bz2` file."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of a Matrix Market file.")
    try:
        # The header comes first, so that no memory is set aside for a size that cannot be used.
        rows, columns, entries, _, field, _ = scipy.io.mminfo(path)
        if field not in ("real", "double", "integer"):
            raise ValueError(f"its entries are '{field}', and must be real")
        if not max(rows, columns) <= entries <= MAX_ENTRIES:
            raise ValueError(
                f"it is {rows} x {columns} with {entries} entries, and needs at least one for "
                f"each row and at most {MAX_ENTRIES:,}"
            )
        matrix = scipy.io.mmread(path, spmatrix=False)
    except (ValueError, OverflowError, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a system: {str(error).rstrip('.')}. The file must be plain "
            "text that starts with a line like '%%MatrixMarket matrix coordinate real symmetric'."
        ) from None
    return as_solvable(matrix, str(path))
