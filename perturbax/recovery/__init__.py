"""Choosing what to recover from, and reading it: for `restore`, `load`, `fork` and export."""

from perturbax.recovery._account import Account, read_account
from perturbax.recovery._decision import Decision, Report, RestoreRequest, Source
from perturbax.recovery._export import export
from perturbax.recovery._fork import fork
from perturbax.recovery._judge import Judge, describe_giving_up
from perturbax.recovery._load import history, incidents, list_leaves, load
from perturbax.recovery._recovery import Recovery, reading
from perturbax.recovery._rewind import describe_skip, rewind
from perturbax.recovery._template import TemplateReader, on_devices

__all__ = [
    "Account",
    "Decision",
    "Judge",
    "Recovery",
    "Report",
    "RestoreRequest",
    "Source",
    "TemplateReader",
    "describe_giving_up",
    "describe_skip",
    "export",
    "fork",
    "history",
    "incidents",
    "list_leaves",
    "load",
    "on_devices",
    "read_account",
    "reading",
    "rewind",
]
