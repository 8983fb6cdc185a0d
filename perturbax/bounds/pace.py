"""The intervals that a running Manager chooses: the planner's model, on what it has measured."""

import dataclasses
from typing import NamedTuple

import numpy as np

from perturbax.bounds._forecast import Job, PatchCosts, forecast
from perturbax.bounds._quantities import seconds, show_time

__all__ = ["Measured", "Pace", "PatchCosts", "choose_pace", "seconds", "show_time"]

_MOST_PATCHES = 6  # That a restore replays.
# Writing costs money and wears disks, so it must gain so many seconds for each byte that a rank
# writes, and for each save to durable storage.
_BYTE_PRICE, _SAVE_PRICE = 5e-9, 0.01
# Into how many equal parts patches may divide a given interval between full checkpoints.
_PARTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
# A gain of less than this share of the wall time is not worth more work in the background.
_NEGLIGIBLE = 5e-4
_SHORTEST = 0.01  # Seconds between saves.
# Seconds for a chain; the bytes of a rank's state that a dense patch is replayed on in a second.
_COMPILING, _REPLAY_RATE = 0.3, 2e9
_DENSE = 1 / 16  # A patch of a smaller share of the state is taken to leave some of it alone.


class Measured(NamedTuple):
    """What is known of a job. Times are in seconds."""

    step: float
    mtbf: float
    restart: float
    outages: float  # The share of failures that snapshots do not cover.
    size: float  # The bytes of one rank's state.
    pause: float  # Of a save.
    full_write: float
    patch_write: float
    snapshot_write: float
    patch_share: float


class Pace(NamedTuple):
    """Seconds of training between the saves of each level; 0 for one that is not used."""

    full: float
    patch: float
    snapshot: float
    most_patches: int  # In a chain.
    lost: float  # The predicted share of wall time,
    paused: float  # and the part of it in saves.


def choose_pace(
    measured: Measured,
    *,
    rounding: float | None,
    with_snapshots: bool,
    max_overhead: float,
    snapshots_wear: bool = False,
    full_every: float | None = None,
    patch_every: float | None = None,
    snapshot_every: float | None = None,
) -> Pace:
    """The intervals that cost least, and hold up the loop for at most `max_overhead` of the time.

    Args:
        rounding: As in `PatchCosts`; None without a policy.
        snapshots_wear: Whether they go to a disk.
        full_every: Seconds, if that interval is given; likewise the other two.
    """
    m, job = measured, _as_job(measured)
    most = _MOST_PATCHES if rounding is not None else 0
    if full_every:
        lengths = _PARTS if rounding is not None else np.ones(1)
        lengths = np.array([max(full_every / patch_every, 1)]) if patch_every else lengths
        patches = lengths[:, None, None] - 1
        every = np.maximum(full_every / m.step / (patches + 1), 1)
    else:
        # A full checkpoint does not take the place of a patch, so a chain has one more than this.
        lengths = np.arange(1, max(most, 2)) if patch_every else np.arange(max(most, 1))
        every, patches = _steps(m, patch_every, 64)[:, None, None], lengths[None, :, None]
    job = dataclasses.replace(job, replay=_COMPILING + _decoding(m) * (patches + 1) / 2)
    work = every * m.step
    written = m.size * (1 + patches * m.patch_share) / ((patches + 1) * work)  # In a second.
    fits = (patches + 1) * work >= m.full_write + patches * m.patch_write
    fits |= bool(full_every) & (patches == 0)
    fits &= (patches == 0) | (work >= m.patch_write)
    rows = []
    for tolerate in [1] if snapshot_every else range(1 + with_snapshots):
        often = _steps(m, snapshot_every, 24)[None, None] if tolerate else every
        grid = {"every": every, "patches": patches, "snapshot_every": often}
        # Every durable save shares its capture with a snapshot, if there are any.
        priced = dataclasses.replace(job, full_pause=0.0, patch_pause=0.0) if tolerate else job
        found = forecast(
            priced, patching=PatchCosts(m.patch_share, rounding or 0.0), tolerate=tolerate, **grid
        )
        paused = 1 - 1 / (1 + m.pause / (np.minimum(every, often) * m.step))
        is_free = not tolerate or bool(snapshot_every)
        keeps_up = fits & (is_free | ((often <= every) & (often * m.step >= m.snapshot_write)))
        effort = (1 + patches / 2) / (every * (patches + 1)) + tolerate / (2 * often)
        local = tolerate * snapshots_wear * m.size / (often * m.step)
        cost = found.lost + _BYTE_PRICE * (written + local) + _SAVE_PRICE / work
        columns = cost, found.lost, paused, keeps_up, effort, every, patches, often * tolerate
        rows.append(np.stack([x.ravel() for x in np.broadcast_arrays(*columns)]))
    cost, lost, paused, keeps_up, effort, *settings = np.concatenate(rows, axis=1)

    allowed = np.ones(len(lost), bool)
    for rule in keeps_up > 0, paused <= max_overhead:  # A given interval may break either.
        allowed = allowed & rule if (allowed & rule).any() else allowed
    least = cost[allowed].min()
    allowed &= cost <= least + _NEGLIGIBLE * abs(1 - least)
    best = np.where(allowed, effort, np.inf).argmin()
    steps, count, snapshot = (float(x[best]) for x in settings)
    times = steps * (count + 1) * m.step, steps * m.step * (count > 0), snapshot * m.step
    return Pace(*times, most, float(lost[best]), float(paused[best]))


def _decoding(m: Measured) -> float:
    """The seconds to replay one patch."""
    return m.size * min(m.patch_share / _DENSE, 1) / _REPLAY_RATE


def _steps(m: Measured, given: float | None, count: int) -> np.ndarray:
    """The intervals to consider, in steps."""
    if given:
        return np.array([max(given / m.step, 1)])
    writes = np.array(
        [m.full_write, m.snapshot_write, m.full_write / _MOST_PATCHES + m.patch_write]
    )
    shortest = max(m.step, _SHORTEST)
    longest = max(2 * m.mtbf, 2 * writes.max(), 1000 * m.pause, shortest)
    times = np.concatenate([np.geomspace(shortest, longest, count), writes.clip(shortest)])
    return np.unique(np.ceil(times / m.step - 1e-9))


def _as_job(m: Measured) -> Job:
    # One write alone does not say how much of it is latency. A patch and a full one together do.
    per_byte = max(m.full_write - m.patch_write, 0) / max(1 - m.patch_share, 0.1)
    transfer = min(per_byte, m.full_write)
    return Job(
        hosts=1,
        group_size=1,
        step=m.step,
        mtbf=m.mtbf,
        outages=m.outages,
        spread=0.0,
        restart=m.restart,
        transfer=transfer,
        full_latency=m.full_write - transfer,
        patch_latency=max(m.patch_write - m.patch_share * transfer, 0),
        full_pause=m.pause,
        patch_pause=m.pause,
        snapshot_pause=m.pause,
        patch_cost=None,
    )
