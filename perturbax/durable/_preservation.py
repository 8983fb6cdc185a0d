"""Asking one of Orbax's preservation policies which full checkpoints it protects."""

import dataclasses
import datetime
import logging
from collections.abc import Sequence
from typing import Any

from orbax.checkpoint import checkpoint_managers as orbax

from perturbax.durable._history import History
from perturbax.formats import Name, Record

_log = logging.getLogger("perturbax")


@dataclasses.dataclass
class CheckpointInfo:
    """What the policies of both of Orbax's APIs are told of a checkpoint."""

    step: int
    time: datetime.datetime
    metrics: Any


def find_protected(history: History, policy: orbax.PreservationPolicy | None) -> set[Name]:
    """The full checkpoints that `policy` wants to stay. None wants all.

    It is asked about those that count and are live. Restarts' checkpoints and those set aside must
    not take their places, so it is asked about these in a second round, which can only add.
    """
    replaced = {record.replaces for record in history.records.values()}
    fulls = [r for n, r in history.records.items() if not n.is_patch and n not in replaced]
    if policy is None:
        return {record.name for record in fulls}
    counted = [r for r in fulls if r.counts and r.name not in history.aside]
    others = {r.name for r in fulls} - {r.name for r in counted}
    problems: list[str] = []
    protected = _ask(policy, counted, problems)
    if others:
        protected |= _ask(policy, fulls, problems) & others
    if problems:
        _log.warning("%s, so it removes nothing that it cannot judge.", problems[0])
    return protected


def looks_at_metrics(keep: object) -> bool:
    """Whether it may. Of a user's own policy there is no telling."""
    if keep is None or isinstance(keep, int):
        return False
    if type(keep) is orbax.AnyPreservationPolicy:
        return any(map(looks_at_metrics, keep.policies))
    return isinstance(keep, orbax.BestN) or not type(keep).__module__.startswith("orbax.")


def _ask(policy: Any, records: Sequence[Record], problems: list[str]) -> set[Name]:
    """Those of `records`, oldest first, that `policy` protects. If it fails, that is all."""
    if type(policy) is orbax.AnyPreservationPolicy:
        return set().union(*(_ask(each, records, problems) for each in policy.policies))
    unjudged: set[Name] = set()
    if isinstance(policy, orbax.BestN) and policy.n is not None:
        records, unjudged = _rankable(policy, records, problems)
    try:
        infos = list(map(_info, records))
        flags = policy.should_preserve(infos, context=orbax.PreservationContext()) if infos else []
        return unjudged | {r.name for r, flag in zip(records, flags, strict=True) if flag}
    except Exception as error:
        problems.append(f"`keep` failed with {error!r}")
        return unjudged | {record.name for record in records}


def _rankable(
    policy: orbax.BestN, records: Sequence[Record], problems: list[str]
) -> tuple[list[Record], set[Name]]:
    """What to show `BestN`, and what its function fails on.

    A NaN would upset its sorting and push out the best. And it would keep for ever every
    checkpoint without metrics that a restart has caused.
    """
    shown, failed = [], set()
    for record in records:
        if (metrics := record.stamp.metrics) is None:
            shown += [record] * record.counts
            continue
        try:
            score = policy.get_metric_fn(metrics)
            shown += [record] * bool(score == score)
        except Exception as error:
            failed.add(record.name)
            if record is not records[-1]:  # A second `save` may yet add to the newest's metrics.
                problems.append(f"`keep` failed on step {record.name.step} with {error!r}")
    return shown, failed


def _info(record: Record) -> CheckpointInfo:
    time = datetime.datetime.fromtimestamp(record.stamp.time, datetime.UTC)
    return CheckpointInfo(record.name.step, time, record.stamp.metrics)
