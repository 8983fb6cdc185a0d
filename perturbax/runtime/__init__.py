"""The Manager, its choice of recovery, and the local supervisor."""

from perturbax.runtime._manager import Manager
from perturbax.runtime._report import Report
from perturbax.runtime._worker import initialize

__all__ = ["Manager", "Report", "initialize"]
