"""Sending a run back by hand."""

import os
import secrets
import time
from collections.abc import Sequence

from msgspec.structs import replace

from perturbax.catalog import Journal, find_origin
from perturbax.errors import InputError
from perturbax.formats import Incident, LogEntry, Span, Trouble
from perturbax.recovery._recovery import reading


def describe_skip(span: Span, cause: str) -> Incident:
    first, last = span
    cause = f"Steps {first} to {last} are skipped. {cause}"
    return Incident(
        time=time.time(), step=first, kind="skip", cause=cause, steps_lost=last - first + 1
    )


def rewind(
    directory: str | os.PathLike, step: int, skips: Sequence[Span], *, clear_skips: bool
) -> tuple[int, tuple[Span, ...]]:
    """Have the next recovery go back to `step` or before, and to before all of these `skips`.

    Returns:
        The newest step in durable storage that it may take, and all that is skipped.
    """
    with reading(directory):
        origin = find_origin(directory)
        history, journal = origin.history(), Journal(origin.catalog.store)
        healing = journal.intact_healing()
    if origin.only or not history.records:
        raise InputError(f"{directory} is no run of a Manager's. Pass the run's directory.")
    live = (
        x
        for name, x in history.records.items()
        if name in history.chains and name not in history.aside
    )
    steps = sorted({x.name.step for x in live if not x.stamp.is_suspect})
    limit = min([step, *(first - 1 for first, _ in skips)])
    if not steps or limit < steps[0]:
        shown = ", ".join(map(str, steps[:20])) + ", ..." * (len(steps) > 20)
        why = " That is the step before the first to skip." * (limit < step)
        raise InputError(
            f"{directory} has no sound step at or before {limit}. It has: {shown}.{why}"
        )
    cause, epoch = "It was asked for with `perturbax rewind`.", max(history.listing.epochs)
    trouble = Trouble(
        cause=cause,
        suspects=(limit, limit),
        back_to=limit,
        tries=0,
        epoch=epoch,
        token=secrets.token_hex(4),
    )
    healing = replace(healing, trouble=trouble, skips=() if clear_skips else healing.skips)
    for span in skips:
        healing = healing.with_skip(span)
    journal.write_healing(healing)
    found = Incident(time=time.time(), step=steps[-1], kind="rollback", cause=cause)
    for entry in LogEntry(found, "opens"), *(LogEntry(describe_skip(x, cause)) for x in skips):
        journal.log(entry)
    return max(x for x in steps if x <= limit), healing.skips
