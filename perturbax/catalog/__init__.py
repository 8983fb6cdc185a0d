"""What a directory holds: claims, commits, the history, and what is kept."""

from perturbax.catalog._catalog import Catalog, Listing, forget_claim, remember_claims
from perturbax.catalog._cleanup import delete_plain, delete_unfinished_plain
from perturbax.catalog._history import History, read_history
from perturbax.catalog._inspect import (
    DirectoryInfo,
    Save,
    find_fault,
    inspect_directory,
    list_saves,
)
from perturbax.catalog._journal import Journal
from perturbax.catalog._origin import (
    Origin,
    Tail,
    check_not_misplaced,
    check_nothing_like_a_step,
    find_named_otherwise,
    find_origin,
    find_tail,
    route_to,
    run_above,
)
from perturbax.catalog._prune import Pruning, judge_snapshots, plan_pruning
from perturbax.catalog._retention import Keep, Verdict, looks_at_metrics
from perturbax.catalog._seed import start_run
from perturbax.catalog._writer import RemovedError, Writer, claim_directory

__all__ = [
    "Catalog",
    "DirectoryInfo",
    "History",
    "Journal",
    "Keep",
    "Listing",
    "Origin",
    "Pruning",
    "RemovedError",
    "Save",
    "Tail",
    "Verdict",
    "Writer",
    "check_not_misplaced",
    "check_nothing_like_a_step",
    "claim_directory",
    "delete_plain",
    "delete_unfinished_plain",
    "find_fault",
    "find_named_otherwise",
    "find_origin",
    "find_tail",
    "forget_claim",
    "inspect_directory",
    "judge_snapshots",
    "list_saves",
    "looks_at_metrics",
    "plan_pruning",
    "read_history",
    "remember_claims",
    "route_to",
    "run_above",
    "start_run",
]
