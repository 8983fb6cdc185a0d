"""A sparse system, cut into blocks of rows with one block per device."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from perturbax.errors import InputError

MAX_ENTRIES = 2**31 - 1
# Rows are stored as runs of this many entries. Summing a run is vectorised, and only the sums are
# scattered; padding every row to the longest would waste several times the memory.
_RUN = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class System:
    """A sparse system `A x = b` on a mesh, as `shard_system` builds it.

    Every array has one row per device. Unknowns are padded with zeros.

    Attributes:
        entries: `[devices, 8, runs]`: the entries of `A`, with each row cut into runs of 8.
        columns: Each entry's place in the device's own unknowns, followed by all the boundaries.
        rows: `[devices, runs]`: the row that each run belongs to.
        boundary: `[devices, halo]`: the device's own unknowns that other devices read.
        inverse_diagonal: The preconditioner, which is 1 over the diagonal of `A`.
        rhs: The right-hand side `b`.
        order: The number of unknowns, without padding.
        mesh: The mesh over which the rows are spread.
    """

    entries: jax.Array
    columns: jax.Array
    rows: jax.Array
    boundary: jax.Array
    inverse_diagonal: jax.Array
    rhs: jax.Array
    order: int = dataclasses.field(metadata={"static": True})
    mesh: Mesh = dataclasses.field(metadata={"static": True})

    def multiply(self, vector: jax.Array) -> jax.Array:
        """Compute this device's part of `A @ vector`. Call it under `shard_map`.

        Devices exchange only their boundaries.

        Args:
            vector: This device's part of the vector, `[1, n]`.
        """
        known = vector[0]
        if self.boundary.size:
            halo = lax.all_gather(known[self.boundary[0]], self.mesh.axis_names, tiled=True)
            known = jnp.concatenate([known, halo])
        terms = (
            self.entries[0, i] * known.at[self.columns[0, i]].get(mode="promise_in_bounds")
            for i in range(_RUN)
        )
        sums = functools.reduce(operator.add, terms)
        at = jnp.zeros_like(vector[0]).at[self.rows[0]]
        return at.add(sums, mode="promise_in_bounds", indices_are_sorted=True)[None]


def as_solvable(matrix: Any, name: str) -> scipy.sparse.csr_array:
    """`matrix` in CSR form, if it passes the cheap tests for being positive definite."""
    matrix = scipy.sparse.csr_array(matrix)
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        problem = f"has shape {matrix.shape}"
    elif np.iscomplexobj(matrix.data) or not np.isfinite(matrix.data).all():
        problem = "has an entry that is not a finite real number"
    elif (matrix := matrix.astype(float)).diagonal().min() <= 0:
        problem = f"is not positive on the diagonal in row {matrix.diagonal().argmin() + 1}"
    elif abs(matrix - matrix.T).max() > 1e-12 * abs(matrix).max():
        problem = "is not symmetric (a file of one triangle must say 'symmetric' in its header)"
    else:
        return matrix
    raise InputError(
        f"{name} {problem}. Conjugate gradient needs a symmetric positive definite matrix."
    )


def shard_system(matrix: Any, rhs: Any, mesh: Mesh) -> System:
    """Spread `matrix @ x = rhs` over all devices of `mesh`; in float64 if JAX has that enabled.

    Args:
        matrix: A symmetric positive definite matrix, sparse or dense.
        rhs: The right-hand side, a vector.
        mesh: The mesh. Each of its devices gets a block of rows.
    """
    matrix, rhs = as_solvable(matrix, "The matrix"), np.asarray(rhs, float)
    order, count = matrix.shape[0], mesh.size
    if rhs.shape != (order,):
        raise InputError(f"The right-hand side has shape {rhs.shape}, but must have ({order},).")
    size = -(-order // count)
    lengths = np.diff(matrix.indptr)
    row = np.repeat(np.arange(order), lengths)
    device = row // size

    # The halo is every device's boundary in turn, each padded to the longest.
    remote = matrix.indices // size != device
    wanted, which = np.unique(matrix.indices[remote], return_inverse=True)
    owner = wanted // size
    place = _places(owner)
    boundary = np.zeros((count, place.max(initial=-1) + 1), np.uint32)
    boundary[owner, place] = wanted % size
    column = matrix.indices % size
    column[remote] = (size + owner * boundary.shape[1] + place)[which]

    runs_per_row = -(-lengths // _RUN)
    run_row = np.repeat(np.arange(order), runs_per_row)
    run_place, within = _places(run_row // size), _places(row)
    run = (np.cumsum(runs_per_row) - runs_per_row)[row] + within // _RUN
    rows = np.full((count, run_place.max() + 1), size - 1, np.uint32)
    rows[run_row // size, run_place] = run_row % size
    entries = np.zeros((count, _RUN, rows.shape[1]))
    columns = np.zeros(entries.shape, np.uint32)
    at = device, within % _RUN, run_place[run]
    entries[at], columns[at] = matrix.data, column

    vectors = (1 / matrix.diagonal(), rhs)
    blocks = [np.pad(vector, (0, count * size - order)).reshape(count, size) for vector in vectors]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    arrays = jax.device_put([entries, columns, rows, boundary, *blocks], sharding)
    return System(*arrays, order=order, mesh=mesh)


def _places(labels: np.ndarray) -> np.ndarray:
    """For sorted labels, each one's position among its equals."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)
