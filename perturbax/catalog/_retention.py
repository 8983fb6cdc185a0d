"""What is kept: one pure function gives each save a verdict, and the reason for it."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from orbax.checkpoint import checkpoint_managers as orbax

from perturbax.catalog._history import History
from perturbax.formats import Name, Record

_log = logging.getLogger("perturbax")
Keep = Literal["auto"] | int | orbax.PreservationPolicy | None
_HOUR = 3600.0
_AGES = {600.0: "ten minutes", _HOUR: "an hour"}  # Of training.
_MOST_THINNED = 6


class Verdict(NamedTuple):
    stays: bool
    reason: str


def judge_saves(history: History, keep: Keep, now: float) -> dict[Name, Verdict]:
    """The verdict on each save that has a record. `now` is in seconds since 1970."""
    fulls = [x for x in history.records.values() if not x.name.is_patch]
    live = [x for x in fulls if x.name not in history.aside]
    last_of = {record.name.step: record for record in live}
    twins = {n for n, x in history.records.items() if _is_saved_again(x, last_of.get(n.step))}
    aside = [x for x in fulls if x.name in history.aside and x.name not in twins]
    if keep == "auto":
        asked = _asked_for(live + [x for x in aside if x.name.step not in last_of])
        stays = _thin(live) | asked
    else:
        stays = _choose(live, aside, keep)
    with_patches = [x for x in live if x.name in stays][-_num_chains(keep) :]
    roots = {record.name for record in with_patches}
    for name, chain in history.chains.items():
        if name.is_patch and chain[0].name in roots and name not in history.aside:
            stays[name] = "builds on one of the newest checkpoints"

    # Whatever `keep` says:
    stays = _last_unsuspected(live) | stays | _last_sound(live)
    stays |= dict.fromkeys(history.links, "is behind a link")
    reachable = [name for name in history.chains if name not in history.aside]
    needed = dict.fromkeys([x.name for x in live[-1:]] + reachable[-1:], "is the newest")
    for name, since in history.aside.items():
        if now - since < _HOUR and name in history.chains and name not in twins:
            needed[name] = "was set aside in the last hour"
    needed |= _before_trouble(history)
    for name, reason in needed.items():
        stays.setdefault(name, reason)
        for record in history.chains[name]:
            stays.setdefault(record.name, f"is needed for step {name.step}")
    for name in stays.keys() & {n for n, x in history.records.items() if x.stamp.is_suspect}:
        stays[name] += ", though its watched metric was high and `restore` passes over it"
    return {
        name: Verdict(True, stays[name])
        if name in stays
        else _explain_removal(history, name, twins)
        for name in history.records
    }


def looks_at_metrics(keep: object) -> bool:
    """Whether it may. Of a user's own policy there is no telling."""
    if keep is None or isinstance(keep, int | str):
        return False
    if type(keep) is orbax.AnyPreservationPolicy:
        return any(map(looks_at_metrics, keep.policies))
    return isinstance(keep, orbax.BestN) or not type(keep).__module__.startswith("orbax.")


def _is_saved_again(record: Record, later: Record | None) -> bool:
    if later is None or later.name <= record.name:
        return False
    if record.name.is_patch:  # As when a job ends on a patch, which is no rollback.
        return record.name.epoch == later.name.epoch
    return bool(record.content) and record.content == later.content


def _asked_for(fulls: Sequence[Record]) -> dict[Name, str]:
    last_kept = max((x.name for x in fulls if x.has_keep), default=None)
    found = {}
    for record in fulls:
        if record.reason == "forced":
            found[record.name] = "was forced"
        elif record.reason == "interval":
            found[record.name] = "fell due by `full_every`"
        elif record.is_final:
            found[record.name] = "is the last of a job that ended cleanly"
        elif last_kept is not None and record.name <= last_kept:
            found[record.name] = "was left by a job's `keep`"
    return found


def _thin(live: Sequence[Record]) -> dict[Name, str]:
    """The newest two, and for each of `_AGES` the two on either side of it."""
    found = {record.name: "is one of the newest two" for record in live[-2:]}
    ages = _ages(live)
    for seconds, words in _AGES.items():
        older = [x for x in live if ages[x.name] >= seconds]
        if older:
            found.setdefault(older[-1].name, f"is the newest from {words} ago or more")
        if younger := [x for x in live if not older or x.name > older[-1].name]:
            found.setdefault(younger[0].name, f"is the oldest from less than {words} ago")
    for record in reversed([x for x in live if x.reason != "other"][-2:]):
        if len(found) < _MOST_THINNED:
            found.setdefault(record.name, "is one of the newest two that fell due")
    return found


def _choose(live: Sequence[Record], aside: Sequence[Record], keep: Any) -> dict[Name, str]:
    """What a given `keep` wants. Restarts' checkpoints take nobody's place, and serve a while."""
    if keep is None:
        return {record.name: "`keep` is None" for record in (*live, *aside)}
    due = [record for record in live if record.reason != "other"]
    since = [x for x in live if not due or x.name > due[-1].name][-2:]
    found = {record.name: "came after the last that fell due" for record in since}
    if isinstance(keep, int):
        reason = f"is one of the newest {keep} that fell due or were forced"
        return found | {record.name: reason for record in due[-keep:]}
    problems: list[str] = []
    chosen = _ask(keep, due, problems)
    others = [record for record in aside if record.reason != "other"]
    if looks_at_metrics(keep):  # The best is the best, whatever it was written for.
        scored = [record for record in (*live, *aside) if record.stamp.metrics is not None]
        others += [record for record in scored if record.reason == "other"]
    if others:  # They must take the place of none that fell due, so this round can only add.
        everything = sorted(due + others, key=lambda record: record.name)
        chosen |= _ask(keep, everything, problems) & {record.name for record in others}
    if problems:
        _log.warning("%s, so it removes nothing that it cannot judge.", problems[0])
    return found | dict.fromkeys(chosen, "is chosen by `keep`")


def _num_chains(keep: Keep) -> int:
    """How many of the newest checkpoints keep their patches."""
    return keep + 2 if isinstance(keep, int) else 2


def _last_sound(live: Sequence[Record]) -> dict[Name, str]:
    """For each thing that makes the newest checkpoint suspect, the last one that is free of it."""
    if not live:
        return {}
    found, waiting = {}, set(live[-1].stamp.not_finite)
    for record in reversed(live):
        if finite := waiting.difference(record.stamp.not_finite):
            found[record.name] = f"is the last in which state{min(finite)} is finite"
            waiting -= finite
    exact = [record for record in live if not record.stamp.ever_approximate]
    if exact and live[-1].stamp.ever_approximate:
        found[exact[-1].name] = "is the last from before an approximate recovery"
    return found


def _last_unsuspected(live: Sequence[Record]) -> dict[Name, str]:
    """Of a watched run. The newest may turn out to be the step that did the harm."""
    sound = [x.name for x in live if not x.stamp.is_suspect and live[-1].stamp.watch]
    return dict.fromkeys(sound[-2:], "is one of the last two that were not under suspicion")


def _before_trouble(history: History) -> dict[Name, str]:
    """What a verdict may go back to, until the run is clear of it."""
    if not ((trouble := history.healing.trouble) and history.chains):
        return {}
    records = [history.records[name] for name in history.chains]
    if not history.open_trouble and records[-1].name.step > trouble.reach:
        return {}
    sound = [x for x in records if not x.stamp.is_suspect and (x.exact or not trouble.tries)]
    targets = (x for x in sound if x.name.step <= trouble.back_to and x.name not in history.aside)
    latest = (x for x in sound if x.name.step < trouble.suspects[0])
    found = (max(xs, key=lambda x: x.name.step, default=None) for xs in (targets, latest))
    return {
        record.name: "is from before the steps that were rolled back" for record in found if record
    }


def _explain_removal(history: History, name: Name, twins: set[Name]) -> Verdict:
    if name in twins:
        return Verdict(False, "was saved again in full")
    if name in history.aside:
        return Verdict(False, "was set aside over an hour ago")
    return Verdict(False, "builds on an old checkpoint" if name.is_patch else "has newer ones")


def _ages(live: Sequence[Record]) -> dict[Name, float]:
    """Seconds of training from each to the newest. Time in a scheduler's queue ages nothing."""
    ages, age, later = {}, 0.0, None
    for record in reversed(live):
        up = record.stamp.tally.up if record.stamp.tally else 0.0
        if later is not None:  # The count starts anew after a step that another program wrote.
            age += later - up if later >= up else later
        ages[record.name], later = age, up
    return ages


# Orbax's preservation policies.


@dataclasses.dataclass
class CheckpointInfo:
    """What the policies of both of Orbax's APIs are told of a checkpoint."""

    step: int
    time: datetime.datetime
    metrics: Any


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
    """What to show `BestN`, and what its function fails on. NaN would upset its sorting."""
    ranked, failed = [], set()
    for record in records:
        metrics = record.stamp.metrics
        try:
            score = None if metrics is None else policy.get_metric_fn(metrics)
        except Exception as error:
            failed.add(record.name)
            if record is not records[-1]:  # A second `save` may yet add to the newest's metrics.
                problems.append(f"`keep` failed on step {record.name.step} with {error!r}")
            continue
        if not (isinstance(score, float | np.floating) and math.isnan(score)):
            ranked.append(record)
    return ranked, failed


def _info(record: Record) -> CheckpointInfo:
    time = datetime.datetime.fromtimestamp(record.stamp.time, datetime.UTC)
    return CheckpointInfo(record.name.step, time, record.stamp.metrics)
