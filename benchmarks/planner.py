"""The planner's predictions beside a simulation of the same jobs under random failures.

    python benchmarks/planner.py

The simulation shares no code with the planner. It lays out each save on a timeline, kills named
hosts, and recovers from whatever was whole at that moment.
"""

import bisect
import collections
import math
import random

from perturbax import bounds

YEAR = 365.25 * 86400
LATENCY = 0.1
ROUNDING_COST = {1: 1.0, 2: 0.25, 4: 0.1, 8: 0.05}


def job(hosts, **changes):
    """The planner's arguments: 10 GB of state on each host, and storage that grows more slowly."""
    return {
        "state_size": 10e9 * hosts,
        "hosts": hosts,
        "step_time": 2.0,
        "bandwidth": 1e9 * hosts**0.75,
        "host_mtbf": YEAR,
        "outages": 0.05,
        "spread": 0.1,
        "group_size": 8,
        "restart": 120.0,
        "full_pause": 1.0,
        "patch_pause": 0.5,
        "snapshot_pause": 0.4,
        **changes,
    }


class Timeline:
    """When each save of one chain becomes usable. Chains repeat until the next failure."""

    def __init__(self, job, full_every, bits, patch_every, snapshot_every, tolerate, blocking):
        transfer = job["state_size"] / job["bandwidth"]
        full_latency = LATENCY + 4e-4 * job["hosts"]
        patch_latency = LATENCY + 1e-4 * job["hosts"]
        self.steps = math.lcm(full_every, snapshot_every or 1)
        self.durable, self.local = [], []  # (time, step)
        intervals = [n for n in (full_every, patch_every, snapshot_every) if n]
        due = sorted({step for n in intervals for step in range(0, self.steps, n)})
        paused = 0.0
        for step in due:
            now = step * job["step_time"]
            if snapshot_every and step % snapshot_every == 0:
                pause = job["snapshot_pause"] * (1 + tolerate) / 2
                paused += pause
                self.local.append((now + paused + pause, step))
            if step % full_every == 0:
                paused += transfer + full_latency if blocking else job["full_pause"]
                self.durable.append(
                    (now + paused + (0 if blocking else transfer + full_latency), step)
                )
            elif patch_every and step % patch_every == 0:
                paused += job["patch_pause"]
                self.durable.append(
                    (now + paused + transfer * (bits + 0.25) / 32 + patch_latency, step)
                )
        self.period = self.steps * job["step_time"] + paused

    def newest(self, saves, time):
        """The step of the newest of `saves` that is usable at `time`, or None."""
        last = int(time // self.period)
        for lap in range(last, max(last - 3, -1), -1):
            if i := bisect.bisect(saves, (time - lap * self.period, math.inf)):
                return lap * self.steps + saves[i - 1][1]
        return None


def simulate(
    job,
    full_every,
    bits=None,
    patch_every=None,
    snapshot_every=None,
    tolerate=0,
    *,
    blocking=False,
    failures=200_000,
    seed=0,
):
    """The share of wall time lost over this many failures."""
    rng = random.Random(seed)
    line = Timeline(job, full_every, bits, patch_every, snapshot_every, tolerate, blocking)
    hosts, transfer = job["hosts"], job["state_size"] / job["bandwidth"]
    clock = 0.0
    progress = stored = patches = 0  # In steps: the job's, and durable storage's.
    dead = collections.Counter()  # Hosts without a snapshot, by group.
    outage = False
    for _ in range(failures):
        gap = rng.expovariate(hosts / job["host_mtbf"])
        clock += gap
        from_storage = outage or max(dead.values(), default=0) > tolerate
        read = transfer * (1 + patches * ((bits or 0) + 0.25) / 32) if from_storage else 0
        if (up := gap - job["restart"] - read) > 0:
            if from_storage:
                progress = stored
                if patches:
                    progress -= job.get("patch_cost", ROUNDING_COST[bits] * patch_every)
            if blocking:  # Daly's job does not save again what it has just read.
                up += transfer + LATENCY + 4e-4 * hosts
            durable, local = line.newest(line.durable, up), line.newest(line.local, up)
            if durable is not None:
                stored = progress + durable
                patches = durable % full_every // (patch_every or full_every)
            progress += max(durable or 0, local or 0)
            dead.clear()
            outage = False
        outage |= rng.random() < job["outages"]
        group = rng.randrange(hosts) // job["group_size"]
        dead[group] += 1
        while dead[group] <= tolerate and rng.random() < job["spread"]:
            dead[group] += 1
    return 1 - progress * job["step_time"] / clock


def compare(job, failures=200_000):
    """The plan, and the predicted and simulated losses of it and of both plain schemes."""
    p = bounds.plan(**job)
    ours = p.full_every, p.bits, p.patch_every, p.snapshot_every, p.tolerate
    return p, [
        (p.time_lost, simulate(job, *ours, failures=failures)),
        (p.background_time_lost, simulate(job, p.background_every, failures=failures)),
        (p.daly_time_lost, simulate(job, p.daly_every, blocking=True, failures=failures)),
    ]


def main():
    print("Share of time lost: predicted / simulated")
    print("hosts  full bits patch snapshot tolerate  planned  background  Daly")
    for hosts in 8, 64, 512, 2048, 8192, 16384:
        p, pairs = compare(job(hosts))
        settings = p.full_every, p.bits, p.patch_every, p.snapshot_every, p.tolerate
        print(hosts, *settings, *(f" {a:.3%} / {b:.3%}" for a, b in pairs))

    print("\nGreatest relative error of the planned settings' loss, from 8 to 16,384 hosts")
    variants = {
        "as above": {},
        "hosts fail ten times as often, restart in 30 s": {"host_mtbf": YEAR / 10, "restart": 30.0},
        "no restart time": {"restart": 0.0},
        "every failure an outage": {"outages": 1.0},
        "no outages, wide spread": {"outages": 0.0, "spread": 0.5},
        "steps of 30 s": {"step_time": 30.0},
        "slow snapshots": {"snapshot_pause": 10.0},
    }
    for name, changes in variants.items():
        errors = [compare(job(2**n, **changes), 30_000)[1][0] for n in range(3, 15)]
        print(f"{max(abs(a / b - 1) for a, b in errors):6.1%}  {name}")


if __name__ == "__main__":
    main()
