"""Checksum codes that rebuild lost shards, and schemes that say which host holds what.

The source reads in four steps, and a module imports only those named before it.

1. Matrices. `_matrices` builds a code's weights, and `_plans` inverts them for a list of losses.
2. Codes. `_rows` hides the difference between NumPy and JAX. `_forms` and `_symbols` turn a leaf
   into numbers that can be summed, and `_sums` does the sums. `_leaves` codes one leaf, `_trees`
   checks a pytree, and `_audit` finds corruption. `_code` offers all of that as `Code`.
3. Schemes. `stripes` lays a code out over hosts, `_packing` cuts a host's leaves into segments, and
   `_hosts` codes a list of shards in NumPy.
4. Meshes. `_mesh_layout` packs a sharded state, `_collectives` sums it between hosts, and `_mesh`
   joins the two as `MeshCoder`.

`_schemes` offers steps 3 and 4 as `Scheme`. Other packages import only this module and `stripes`.
"""

from perturbax.codes._audit import RepairInfo, Status
from perturbax.codes._code import Code, cauchy, exact, gaussian, vandermonde
from perturbax.codes._mesh import MeshCoder
from perturbax.codes._plans import Plan, TooManyLossesError
from perturbax.codes._schemes import (
    Scheme,
    checksum,
    grouped_checksum,
    grouped_weighted_checksum,
    mirroring,
    pairs,
    ring,
    weighted_checksum,
)

__all__ = [
    "Code",
    "MeshCoder",
    "Plan",
    "RepairInfo",
    "Scheme",
    "Status",
    "TooManyLossesError",
    "cauchy",
    "checksum",
    "exact",
    "gaussian",
    "grouped_checksum",
    "grouped_weighted_checksum",
    "mirroring",
    "pairs",
    "ring",
    "vandermonde",
    "weighted_checksum",
]
