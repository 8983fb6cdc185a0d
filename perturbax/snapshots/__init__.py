"""The snapshot level: each host keeps its own shards, and checksums of its group's."""

from perturbax.snapshots._folder import HostFolder
from perturbax.snapshots._leftovers import Leftover, list_leftovers
from perturbax.snapshots._placement import Placement, count_groups, group_of, make_rule
from perturbax.snapshots._salvage import Salvage
from perturbax.snapshots._stock import Remains, Servers, Stock, Stocktaker
from perturbax.snapshots._taker import Taker

__all__ = [
    "HostFolder",
    "Leftover",
    "Placement",
    "Remains",
    "Salvage",
    "Servers",
    "Stock",
    "Stocktaker",
    "Taker",
    "count_groups",
    "group_of",
    "list_leftovers",
    "make_rule",
]
