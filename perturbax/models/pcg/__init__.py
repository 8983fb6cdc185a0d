"""Conjugate gradient with a Jacobi preconditioner, on a sparse system sharded by rows.

>>> import jax, numpy as np, scipy.sparse
>>> matrix = scipy.sparse.csr_array([[4.0, 1.0], [1.0, 3.0]])
>>> system = shard_system(matrix, np.array([6.0, 7.0]), jax.make_mesh((1,), ("hosts",)))
>>> solution(system, iterate(system, init(system), 2)).round(4).tolist()
[1.0, 2.0]
"""

from perturbax.models.pcg._matrix_market import read_matrix
from perturbax.models.pcg._solver import SolverState, init, iterate, relative_residual, solution
from perturbax.models.pcg._system import System, shard_system

__all__ = [
    "SolverState",
    "System",
    "init",
    "iterate",
    "read_matrix",
    "relative_residual",
    "shard_system",
    "solution",
]
