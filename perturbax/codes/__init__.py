"""Checksum codes that rebuild lost shards, and schemes that say which host holds what."""

from perturbax.codes._audit import Status
from perturbax.codes._code import Code, cauchy, exact, gaussian, vandermonde
from perturbax.codes._plan import TooManyLossesError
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
