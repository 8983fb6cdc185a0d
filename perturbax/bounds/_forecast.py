"""The share of wall time that a job loses under given checkpoint settings.

Failures arrive as a Poisson process and every restart is priced as if it began a new chain, so a
run is a series of like cycles: an exponential time up, then a time down. The share kept is the
expected work that a cycle keeps, over its expected length. Settings are arrays, so a whole grid is
priced at once.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True)
class Job:
    """What is known or assumed of a job. Times are in seconds."""

    hosts: int
    group_size: int
    step: float
    mtbf: float  # Of the whole job.
    outages: float  # The share of failures that take every host.
    spread: float  # The chance that a failure takes one more host of the group, again and again.
    restart: float
    transfer: float  # Moving the whole state to or from durable storage.
    full_latency: float  # Added to the write of a full checkpoint,
    patch_latency: float  # and of a patch.
    full_pause: float
    patch_pause: float
    snapshot_pause: float  # With one checksum.
    patch_cost: float | None  # Steps lost to a patch's rounding, if measured.
    replay: float = 0.0  # Added to a restart that reads patches.


# Steps lost to rounding on recovery from a patch, as a share of the steps between patches.
ROUNDING_COST = {1: 1.0, 2: 0.25, 4: 0.1, 8: 0.05}


class Forecast(NamedTuple):
    lost: Any  # The share of wall time.
    paused: Any  # The part of that spent in saves,
    down: Any  # and in restarts. The rest is work done again.
    written: Any  # States' worth of bytes whose writing begins, in an average time up.
    feasible: Any  # Whether each write ends before the next is due.


class PatchCosts(NamedTuple):
    """What a policy's patches are like."""

    share: float  # Of the state's bytes.
    rounding: float  # As in `ROUNDING_COST`.

    @classmethod
    def of(cls, bits: int) -> "PatchCosts":
        return cls((bits + 0.25) / 32, ROUNDING_COST[bits])


def forecast(
    job: Job, *, every: Any, patches: Any, patching: PatchCosts, snapshot_every: Any, tolerate: int
) -> Forecast:
    """Price a durable save `every` so many steps, with that many `patches` after each full one.

    With a `tolerate` of 0 there are no snapshots.
    """
    rate, share = 1 / job.mtbf, patching.share
    work, snapshot_work = every * job.step, snapshot_every * job.step
    snapshot_pause = job.snapshot_pause * (1 + tolerate) / 2 if tolerate else 0.0
    durable_pause = (job.full_pause + patches * job.patch_pause) / (patches + 1)
    stretch = 1 + durable_pause / work + snapshot_pause / snapshot_work  # Wall time for each work.
    full_write = job.transfer + job.full_latency
    patch_write = share * job.transfer + job.patch_latency

    def count(period: Any) -> Any:
        """How many such periods fit in an average time up."""
        return 1 / np.expm1(np.minimum(rate * period * stretch, 500))

    def survives(time: Any) -> Any:
        return np.exp(-rate * time)

    saves, fulls = count(work), count(work * (patches + 1))
    first = survives(job.full_pause)  # A cycle opens with a full checkpoint of what was restored.
    # The work up to a full checkpoint is also safe once the next patch on the old chain is.
    full_lag = np.where(patches > 0, np.minimum(full_write, work + patch_write), full_write)
    durable = first * work * (fulls * survives(full_lag) + (saves - fulls) * survives(patch_write))
    local = first * snapshot_work * count(snapshot_work) * survives(snapshot_pause)

    fallback = _fallback_probability(job, tolerate)
    # Work that only snapshots hold stays at risk until a later cycle's first checkpoint is whole.
    too_short = 1 - first * survives(full_write)
    at_risk = (1 - fallback) * (local - durable) / (1 - (1 - fallback) * too_short)
    from_patch = 1 - (1 + fulls) / (1 + saves)
    rounding = patching.rounding * every if job.patch_cost is None else job.patch_cost
    kept = (1 - fallback) * local + fallback * (
        durable - too_short * at_risk - from_patch * rounding * job.step
    )

    read = job.transfer * (1 + share * (saves - (patches + 1) * fulls)) + from_patch * job.replay
    down = (1 - fallback) * _downtime(job, job.restart) + fallback * _downtime(
        job, job.restart + read
    )
    cycle = job.mtbf + down
    return Forecast(
        lost=1 - kept / cycle,
        paused=job.mtbf * (1 - first / stretch) / cycle,
        down=down / cycle,
        written=1 + fulls + share * (saves - fulls),
        feasible=work >= full_write,
    )


def _downtime(job: Job, needed: Any) -> Any:
    """A failure during a restart starts it again."""
    return job.mtbf * np.expm1(np.minimum(needed / job.mtbf, 500))


def _fallback_probability(job: Job, tolerate: int) -> float:
    """The chance that a failure, with any that follow before the job is up, beats the checksums."""
    if not tolerate:
        return 1.0
    again = -math.expm1(-job.restart / job.mtbf)
    same_group = min(job.group_size / job.hosts, 1)
    falls = [0.0] * (tolerate + 1)  # By the number of the group's hosts that are already lost.

    def after_failure(lost: int) -> float:
        room = tolerate - lost
        within = sum(job.spread**k * (1 - job.spread) * falls[lost + k + 1] for k in range(room))
        return job.outages + (1 - job.outages) * (within + job.spread**room)

    elsewhere = job.outages + (1 - job.outages) * job.spread**tolerate
    for lost in range(tolerate, 0, -1):
        at_once = same_group * after_failure(lost) + (1 - same_group) * elsewhere
        falls[lost] = again * at_once / (1 - again * (1 - same_group) * (1 - elsewhere))
    return after_failure(0)
