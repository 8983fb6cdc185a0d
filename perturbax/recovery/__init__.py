"""Choosing what to recover from, and reading it: for `restore`, `load`, `fork` and export."""

from perturbax.recovery._decision import Decision, Report, RestoreRequest, Source
from perturbax.recovery._export import export
from perturbax.recovery._fork import fork
from perturbax.recovery._judge import Judge
from perturbax.recovery._load import history, list_leaves, load
from perturbax.recovery._recovery import Recovery, reading
from perturbax.recovery._template import TemplateReader, on_devices

__all__ = [
    "Decision",
    "Judge",
    "Recovery",
    "Report",
    "RestoreRequest",
    "Source",
    "TemplateReader",
    "export",
    "fork",
    "history",
    "list_leaves",
    "load",
    "on_devices",
    "reading",
]
