"""What each level costs a job that never fails, at the planner's settings, beside Orbax.

    python benchmarks/overhead.py [--megabytes 256] [--rounds 5] [--local-dir /dev/shm]

Four hosts run steps of about a second that keep the cores busy, so background work counts in full.
A save's cost is the time of the save, the next three steps and what is then left of the write, less
that of three steps alone just before and after. The planner gets these costs as its drill, and the
overhead is each cost over the time between such saves.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import tempfile
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from common import NEVER

import perturbax as px

NUM_HOSTS, WINDOW = 4, 3
SLOW_WRITE = 60  # Seconds. The planner is also asked about storage this slow, at the same costs.


@jax.jit
def work(x, count):
    return jax.lax.fori_loop(0, count, lambda _, x: jnp.tanh(x @ x), x)


def measure(state, folder, local, rounds, stack):
    """The time of a step, the cost of each kind of save in each round, and a write's time."""
    x = jnp.full((256, 256), 0.01)
    work(x, 1).block_until_ready()
    count = int(500 * 1.05 / common.slowest(lambda: work(x, 500)))
    count = int(count * 1.05 / common.slowest(lambda: work(x, count)))
    steps = [lambda: work(x, count)] * WINDOW

    def manager(name, **options):
        made = stack.enter_context(px.Manager(folder / name, **{"full_every": NEVER} | options))
        made.save(0, state)
        made.wait()
        return made

    def saving(manager, step):
        return lambda n: manager.save(step(n), state), manager.wait

    policy = px.checkpoint.delta(2)
    plain, full = (
        stack.enter_context(ocp.CheckpointManager(folder / "orbax")),
        manager("full", full_every=1),
    )
    both = manager("all", full_every=100, policy=policy, patch_every=10, local_dir=local)
    kinds = {
        "Orbax": (
            lambda n: plain.save(n, args=ocp.args.StandardSave(state)),
            plain.wait_until_finished,
        ),
        "Full": saving(full, int),
        "Patch": saving(manager("patch", policy=policy, patch_every=1), int),
        "Full and snapshot": saving(both, lambda n: 100 * n),
        "Patch and snapshot": saving(both, lambda n: 100 * n + 10),
        "Snapshot": saving(both, lambda n: 100 * n + 11),
    }
    for save, wait in kinds.values():  # This round compiles.
        save(1)
        wait()
    costs, alone = collections.defaultdict(list), [common.slowest(*steps)]
    for n in range(2, rounds + 2):
        state = common.advance(state, n)
        for name, (save, wait) in kinds.items():
            busy = common.slowest(functools.partial(save, n), *steps, wait)
            alone.append(common.slowest(*steps))
            costs[name].append(busy - np.mean(alone[-2:]))
    return np.median(alone) / WINDOW, costs, full.metrics["full/seconds"] / (rounds + 2)


def overheads(mtbf, size, step, cost, write):
    plan = px.bounds.plan(
        state_size=size,
        hosts=NUM_HOSTS,
        step_time=step,
        bandwidth=size / write,
        mtbf=mtbf,
        bits=2,
        spread=0,  # So that it picks the `tolerate` of 1 that was measured.
        full_pause=cost["Full"],
        patch_pause=cost["Patch"],
        snapshot_pause=cost["Snapshot"],
    )
    intervals = plan.full_every, plan.patch_every, plan.snapshot_every
    full, durable, snapshot = (1 / (every * step) if every else 0 for every in intervals)
    patch = max(durable - full, 0)
    levels = [full * cost["Full"], patch * cost["Patch"], snapshot * cost["Snapshot"]]
    together = sum(levels)
    if snapshot:
        together = full * cost["Full and snapshot"] + patch * cost["Patch and snapshot"]
        together += (snapshot - full - patch) * cost["Snapshot"]
    shares = [*levels, together, cost["Orbax"] / (plan.daly_every * step)]
    settings = ", ".join(str(x) for x in (*intervals, plan.tolerate))
    return [f"{write:.0f}", mtbf, settings, plan.daly_every, *(f"{share:.2%}" for share in shares)]


def rank_main(megabytes, rounds, folder, local):
    state = common.make_state(common.join_on_cpu(), megabytes, 64)
    with contextlib.ExitStack() as stack:
        step, costs, write = measure(state, folder, local, rounds, stack)
    if jax.process_index() == 0:
        rows = ([k, "{:.2f} ± {:.2f}".format(*common.interval(x))] for k, x in costs.items())
        common.table([f"{megabytes} MB, steps of {step:.2f} s", "Cost of a save, s"], rows)
        cost = {name: max(np.mean(x), 0) for name, x in costs.items()}
        header = ["Full write, s", "MTBF", "full, patch, snapshot, tolerate", "Daly's interval"]
        header += ["Full", "Patches", "Snapshots", "Together", "Orbax"]
        size = megabytes * 2**20
        cases = itertools.product((write, SLOW_WRITE), ("1d", "6h", "1h"))
        common.table(header, (overheads(m, size, step, cost, w) for w, m in cases))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--local-dir", default="/dev/shm")
    args = parser.parse_args()
    with common.scratch() as folder, tempfile.TemporaryDirectory(dir=args.local_dir) as local:
        common.run_ranks(NUM_HOSTS, rank_main, args.megabytes, args.rounds, folder, Path(local))


if __name__ == "__main__":
    main()
