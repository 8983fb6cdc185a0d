"""Checksum codes that rebuild lost shards, and schemes that say which host holds what."""

from perturbax.codes._audit import Status
from perturbax.codes._code import Code, cauchy, exact, gaussian, vandermonde
from perturbax.codes._plan import TooManyLossesError

__all__ = ["Code", "Status", "TooManyLossesError", "cauchy", "exact", "gaussian", "vandermonde"]
