"""Checksum codes that rebuild lost shards, and schemes that say which host holds what."""

from perturbax.codes._audit import RepairInfo, Status
from perturbax.codes._code import Code, cauchy, exact, gaussian, vandermonde
from perturbax.codes._losses import TooManyLossesError
from perturbax.codes._mesh import MeshCoder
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
from perturbax.codes._solvers import Plan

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
