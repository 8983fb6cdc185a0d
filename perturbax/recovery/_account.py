"""A run's account: what went wrong, on which hosts, and what share of its time it has kept."""

import collections
import dataclasses
import os
from collections.abc import Sequence

from perturbax.catalog import Journal, Save, check_not_misplaced, find_origin, list_saves
from perturbax.errors import InputError
from perturbax.formats import Incident, Span, Tally, Trace
from perturbax.recovery._recovery import reading


@dataclasses.dataclass(frozen=True)
class Account:
    where: str
    saves: Sequence[Save]  # Those that are still kept.
    incidents: Sequence[Incident]
    skips: Sequence[Span]
    tally: Tally | None  # Of the newest save.
    trace: Trace | None

    @property
    def goodput(self) -> float | None:
        """The share of the time since the first save that went into steps which were kept."""
        tally = self.tally
        if tally is None or not (total := tally.up + tally.restarting):
            return None
        return max(tally.up - tally.saving - tally.repeating, 0) / total

    @property
    def hosts(self) -> list[tuple[str, int, float]]:
        """Those that fail most first, each with its incidents and the seconds that they lost."""
        found = collections.defaultdict(list)
        for incident in self.incidents:
            for host in incident.hosts:
                found[host].append(incident.seconds_lost)
        rows = ((host, len(seconds), sum(seconds)) for host, seconds in found.items())
        return sorted(rows, key=lambda row: (-row[1], -row[2]))


def read_account(directory: str | os.PathLike) -> Account:
    with reading(directory):
        origin = find_origin(directory)
        history, journal = origin.history(), Journal(origin.catalog.store)
        saves, incidents = list_saves(origin, history), journal.incidents()
        if not (saves or incidents):
            runs = check_not_misplaced(origin.catalog.store)[:3]
            advice = f"Pass a run in it: {', '.join(runs)}" if runs else "Check the path"
            raise InputError(f"Nothing was saved in {origin.catalog.where()}. {advice}.")
        tally = history.records[max(history.records)].stamp.tally if history.records else None
        skips = journal.intact_healing().skips
        return Account(origin.catalog.where(), saves, incidents, skips, tally, journal.trace())
