"""What can be recovered, found without a template. Orbax's callers ask before they have one."""

import contextlib
import json
from typing import NamedTuple

from msgspec.structs import replace

from perturbax.durable import Catalog, Fault, History, Listing
from perturbax.durable.probing import find_fault
from perturbax.errors import DamageError
from perturbax.formats import Record, Stamp
from perturbax.runtime._decision import Decision, RestoreRequest
from perturbax.runtime._job import Job
from perturbax.runtime._judge import Judge
from perturbax.runtime.adapter._items import Contents
from perturbax.runtime.adapter._ledger import Ledger, Saved, at
from perturbax.runtime.adapter._plain import Directory, describe_plain
from perturbax.snapshots import Stocktaker

_MOST_LOOKS = 100  # Each but the last has found one more damaged save.


class Survey(NamedTuple):
    newest: Decision
    ledger: Ledger
    seen: Listing | None  # On rank 0.


def request_for(job: Job, step: int | None) -> RestoreRequest:
    """Unlike `restore`, it does not prefer an exact step to a slightly newer one."""
    return RestoreRequest(step, job.settings.is_lossless, job.settings.policy is not None, 0)


def survey(job: Job, *, probe: bool) -> Survey:
    """Look at the directory and the snapshots, on all ranks.

    Args:
        probe: Read the newest save's files, and pass over it if they are damaged.
    """
    peers, judges, stock = job.peers, [], None

    def look() -> list[str]:
        judges.append(Judge(Directory(job.catalog), request_for(job, None)))
        return sorted(judges[0].history.listing.epochs)

    epochs = peers.lead("look for checkpoints", look, list[str])
    with contextlib.ExitStack() as stack:
        if job.snapshots:
            stock = Stocktaker(job.snapshots.taker.folder, job.members, epochs)
            stack.callback(stock.close)

        def choose() -> Decision:
            found = stock and stock.take_stock()
            return peers.lead("find the latest step", lambda: judges[0].decide(found), Decision)

        newest = choose()
        for _ in range(_MOST_LOOKS * probe):
            if _is_sound(job, judges, stock, newest):
                break
            newest = choose()

    def describe() -> tuple[Ledger, str]:
        """Metrics go as Python's JSON, which holds any number."""
        ledger = _list(job.catalog, judges[0].history, newest)
        steps = [*ledger.listed, *filter(None, [ledger.tip])]
        bare = [replace(saved, metrics=None) for saved in steps]
        listed, tip = bare[: len(ledger.listed)], bare[-1] if ledger.tip else None
        return Ledger(tuple(listed), tip), json.dumps([saved.metrics for saved in steps])

    ledger, text = peers.lead("list the checkpoints", describe, tuple[Ledger, str])
    metrics = iter(json.loads(text))
    listed = tuple(replace(saved, metrics=next(metrics)) for saved in ledger.listed)
    ledger = Ledger(listed, ledger.tip and replace(ledger.tip, metrics=next(metrics)))
    return Survey(newest, ledger, judges[0].history.listing if judges else None)


def _is_sound(job: Job, judges: list[Judge], stock: Stocktaker | None, found: Decision) -> bool:
    peers = job.peers

    def check() -> tuple[Fault | None, bool]:
        if found.ticket and stock:
            generation = found.ticket.generation
            damaged = [rank for rank, x in stock.files[generation].items() if not x.is_intact()]
            for rank in damaged:
                stock.reject(generation, rank, "does not match its digest")
            return None, not damaged
        writers = range(peers.rank, found.num_ranks, peers.size)
        fault = found.route and find_fault(job.catalog.store, found.route, writers)
        return fault or None, not fault

    def judge(reports: list[tuple[Fault | None, bool]]) -> bool:
        if faults := [(rank, fault) for rank, (fault, _) in enumerate(reports) if fault]:
            judges[0].hear(faults)
        return all(is_sound for _, is_sound in reports)

    return peers.agree("check the latest step", check, judge, (tuple[Fault | None, bool], bool))


def _list(catalog: Catalog, history: History, newest: Decision) -> Ledger:
    if newest.source == "fresh":
        return Ledger()
    last = newest.stamp.step  # What lies beyond it is damaged, or was abandoned.
    plain = (x for x in history.plain if x.is_numbered and x.step <= last)
    found = {x.step: describe_plain(catalog.store, x) for x in plain}
    ours = (x.stamp for x in history.fulls if x.name.step <= last and _is_listed(catalog, x))
    found |= {stamp.step: _saved(stamp, is_full=True) for stamp in ours}
    listed = tuple(found[step] for step in sorted(found))
    if last in found:
        return Ledger(listed)
    if newest.plain:  # It has a prefix. The run goes on from it, but no policy may remove it.
        return Ledger(listed, describe_plain(catalog.store, newest.plain))
    is_full = any(record.name.step == last for record in history.fulls)
    return Ledger(listed, _saved(newest.stamp, is_full=is_full))


def _is_listed(catalog: Catalog, full: Record) -> bool:
    """All but what a `Checkpointer` saved unasked. A Manager's `keep` may have chosen any."""
    try:
        return full.counts or Contents.of(catalog.extras(full)[:1]) is None
    except DamageError:
        return True


def _saved(stamp: Stamp, *, is_full: bool) -> Saved:
    return Saved(stamp.step, at(stamp.time), stamp.metrics, f"full/{stamp.step}/" * is_full)
