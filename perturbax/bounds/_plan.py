"""The planner: the checkpoint settings that lose the least time."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from perturbax.bounds._checks import number
from perturbax.bounds._daly import daly_interval, daly_run_time
from perturbax.bounds._forecast import ROUNDING_COST, Forecast, Job, PatchCosts, forecast
from perturbax.bounds._quantities import seconds, show_time, size
from perturbax.counts import whole_number
from perturbax.errors import InputError

_LATENCY = 0.1  # Seconds that any save takes, however small.
# What rank 0 adds, in seconds, by `benchmarks/simulated.py`. For each host: to a pause, in which
# the ranks agree, and to the commit of a patch and of a full checkpoint. For each shard: to the
# joining of a full checkpoint's keys into Orbax's tree.
_AGREEMENT, _PATCH_COMMIT, _FULL_COMMIT, _JOIN = 3e-5, 1e-4, 4e-4, 6e-7
_MAX_TOLERATE = 4
_CHAINS = np.array([1, 2, 3, 4, 5, 7, 9, 11, 14, 19, 24, 29, 39, 47])  # Patches after a full one.
_ROUND_STEPS = np.unique(
    np.outer(10 ** np.arange(10), [10, 12, 15, 20, 25, 30, 40, 50, 60, 80]) // 10
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Settings for a `Manager`, and the shares of wall time that the job is predicted to lose.

    Attributes:
        full_every: Steps between full checkpoints.
        bits: For `policy=checkpoint.delta(bits)`. None if patches do not pay.
        patch_every: Steps between patches. None if patches do not pay.
        snapshot_every: Steps between snapshots. None if snapshots do not pay.
        tolerate: How many hosts of a group may die with nothing lost. 0 if snapshots do not pay.
        time_lost: The share of wall time lost with these settings, which is the sum of the next
            three.
        time_saving: The share for which saves hold up the loop.
        time_restarting: The share spent on restarts.
        time_reworking: The share spent on repeating lost work.
        bytes_ratio: The bytes written to durable storage, over those of Daly's plan. At most 1.
        daly_every: Daly's optimum for plain checkpoints that block training, in steps.
        daly_time_lost: The share of wall time lost with `daly_every`.
        background_every: The best interval for plain checkpoints written in the background, in
            steps.
        background_time_lost: The share of wall time lost with `background_every`.
    """

    full_every: int
    bits: int | None
    patch_every: int | None
    snapshot_every: int | None
    tolerate: int
    time_lost: float
    time_saving: float
    time_restarting: float
    time_reworking: float
    bytes_ratio: float
    daly_every: int
    daly_time_lost: float
    background_every: int
    background_time_lost: float

    @property
    def policy(self) -> str | None:
        """The policy, as code."""
        return f"px.checkpoint.delta(bits={self.bits})" if self.bits else None


def plan(
    *,
    state_size: float | str,
    hosts: int,
    step_time: float | str,
    bandwidth: float | str,
    mtbf: float | str | None = None,
    host_mtbf: float | str | None = None,
    outages: float = 0.05,
    spread: float = 0.1,
    group_size: int = 8,
    host_bandwidth: float | str = "10GB/s",
    shards: int = 0,
    bits: int | None = None,
    restart: float | str = "60s",
    full_pause: float | str | None = None,
    patch_pause: float | str | None = None,
    snapshot_pause: float | str | None = None,
    patch_cost: float | None = None,
) -> Plan:
    """The `Manager` settings that lose least time, writing no more bytes than Daly's optimum.

    Sizes and times are numbers of bytes and seconds, or text such as "80GB", "2GB/s" and "6h".
    The arguments from `restart` on are what a drill measures.

    Args:
        state_size: The size of the whole state, with replicas counted once.
        hosts: The number of hosts in the job.
        step_time: The time that one training step takes.
        bandwidth: The rate to and from durable storage, for all hosts together.
        mtbf: The mean time between the job's failures. Give this or `host_mtbf`.
        host_mtbf: The mean time between one host's failures.
        outages: The share of failures that take every host's snapshots.
        spread: The chance that any other failure takes a second host of its group, and then a
            third.
        group_size: The number of hosts that share checksums.
        host_bandwidth: The rate at which a host copies its shards. It sets the pauses that you do
            not give.
        shards: The number of shards in the whole state: its split leaves times their devices. Each
            adds to the time that a full checkpoint takes.
        bits: Consider only `delta(bits)`.
        restart: The time from a failure to the next step, less any reading of durable storage.
        full_pause: How long a full checkpoint holds up the loop.
        patch_pause: How long a patch holds up the loop.
        snapshot_pause: How long a snapshot holds up the loop, with `tolerate=1`.
        patch_cost: The steps that recovery from a fresh patch of `bits` bits costs.

    >>> found = plan(state_size="80GB", hosts=64, step_time="1.5s", bandwidth="2GB/s", mtbf="6h")
    >>> found.time_lost < found.background_time_lost < found.daly_time_lost
    True
    """
    hosts, group_size = whole_number("hosts", hosts), whole_number("group_size", group_size)
    for name, share in ("outages", outages), ("spread", spread):
        if number(name, share, zero=True) > 1:
            raise InputError(f"`{name}` is {share!r}. Pass a share from 0 to 1, such as 0.05.")
    if mtbf is not None and host_mtbf is None:
        between = seconds("mtbf", mtbf)
    elif host_mtbf is not None and mtbf is None:
        between = seconds("host_mtbf", host_mtbf) / hosts
    else:
        raise InputError(
            "Give one mean time between failures: `mtbf` for the job, or `host_mtbf` for a host."
        )
    if bits not in (None, *ROUNDING_COST):
        raise InputError(f"`bits` is {bits!r}. Use 1, 2, 4 or 8.")
    if patch_cost is not None and bits is None:
        raise InputError("`patch_cost` depends on the policy. Give the `bits` it was measured at.")

    state_size = size("state_size", state_size)
    copy = state_size / hosts / size("host_bandwidth", host_bandwidth, rate=True)

    def pause(name: str, measured: float | str | None, assumed: float) -> float:
        assumed += _LATENCY / 10 + _AGREEMENT * hosts
        return assumed if measured is None else seconds(name, measured, zero=True)

    job = Job(
        hosts=hosts,
        group_size=min(group_size, hosts),
        step=seconds("step_time", step_time),
        mtbf=between,
        outages=float(outages),
        spread=float(spread),
        restart=seconds("restart", restart, zero=True),
        transfer=state_size / size("bandwidth", bandwidth, rate=True),
        full_latency=_LATENCY + _FULL_COMMIT * hosts + _JOIN * whole_number("shards", shards, 0),
        patch_latency=_LATENCY + _PATCH_COMMIT * hosts,
        full_pause=pause("full_pause", full_pause, copy),
        patch_pause=pause("patch_pause", patch_pause, copy),
        snapshot_pause=pause("snapshot_pause", snapshot_pause, copy),
        patch_cost=None if patch_cost is None else number("patch_cost", patch_cost, zero=True),
    )
    return _choose(job, [bits] if bits else list(ROUNDING_COST))


def _choose(job: Job, widths: list[int]) -> Plan:
    dump = job.transfer + job.full_latency
    needed = job.restart + job.transfer + job.full_pause + job.step + dump
    if needed > 5 * job.mtbf:
        raise InputError(
            f"The job fails every {show_time(job.mtbf)}, but needs {show_time(needed)} to restart, "
            "take a step and save it, so it would hardly ever get on. Check the units, and whether "
            "the time between failures is the job's or one host's."
        )
    daly_every = max(1, round(daly_interval(dump, job.mtbf) / job.step))
    daly_time = daly_run_time(1, daly_every * job.step, dump, job.restart + job.transfer, job.mtbf)
    budget = -1 / np.expm1(-(daly_every * job.step + dump) / job.mtbf)

    none = np.array([0])
    plain = _search(job, budget, [(none, widths[0], 0)])
    chains = [(none, widths[0])] + [(_CHAINS, width) for width in widths]
    tolerances = range(min(job.group_size - 1, _MAX_TOLERATE) + 1)
    best = _search(job, budget, ((*c, m) for c, m in itertools.product(chains, tolerances)))
    predicted = _forecast(job, **best)
    return Plan(
        full_every=best["every"] * (best["patches"] + 1),
        bits=best["bits"] if best["patches"] else None,
        patch_every=best["every"] if best["patches"] else None,
        snapshot_every=best["snapshot_every"] if best["tolerate"] else None,
        tolerate=best["tolerate"],
        time_lost=float(predicted.lost),
        time_saving=float(predicted.paused),
        time_restarting=float(predicted.down),
        time_reworking=float(predicted.lost - predicted.paused - predicted.down),
        bytes_ratio=float(predicted.written / budget),
        daly_every=daly_every,
        daly_time_lost=1 - 1 / daly_time,
        background_every=plain["every"],
        background_time_lost=float(_forecast(job, **plain).lost),
    )


def _forecast(job: Job, *, bits: int, **settings: Any) -> Forecast:
    return forecast(job, patching=PatchCosts.of(bits), **settings)


def _search(
    job: Job, budget: float, kinds: Iterable[tuple[np.ndarray, int, int]]
) -> dict[str, Any]:
    """The best round intervals within the budget, over these chains, bits and `tolerate`."""
    least, best = np.inf, None
    for chains, bits, tolerate in kinds:
        snapshots = _ROUND_STEPS if tolerate else _ROUND_STEPS[:1]
        every, patches, snapshot_every = np.meshgrid(_ROUND_STEPS, chains, snapshots)
        grid = {"every": every, "patches": patches, "snapshot_every": snapshot_every}
        found = _forecast(job, bits=bits, tolerate=tolerate, **grid)
        allowed = found.feasible & (found.written <= budget) & (snapshot_every <= every)
        lost = np.where(allowed, found.lost, np.inf)
        if lost.min() < least:
            least = lost.min()
            best = {name: int(x.flat[lost.argmin()]) for name, x in grid.items()}
            best |= {"bits": bits, "tolerate": tolerate}
    if best is None:
        raise InputError(
            f"Checkpoints would be over {_ROUND_STEPS[-1]:,} steps apart. Check the units of the "
            "step time and of the time between failures."
        )
    return best
