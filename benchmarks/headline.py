"""Time lost to the same random kills, beside Orbax, on three hosts with throttled storage.

    python benchmarks/headline.py [--seeds 10] [--parallel 5] [--only SCENARIO] [--out DIR]
                                  [--new-processes] [--contenders NAME ...]

A small transformer really trains on Tiny Shakespeare, saves, gets SIGKILL and restarts. Two things
are staged, so that hours of a large job fit into minutes. Each step is padded to STEP seconds, as
if an accelerator ran it. And storage has a bandwidth limit: a write commits, and a read returns,
only after its bytes have taken their time. Kills come at the same wall times for every contender.
Ranks are forked from a process that has done their imports, unless --new-processes is given.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import math
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import common
import jax
import numpy as np
from headline_job import (
    BOTH,
    CONTINUOUS,
    DALY,
    EVALUATE_EVERY,
    FULL,
    IN_PLACE,
    NOTHING,
    NUM_HOSTS,
    PATCHES,
    STEP,
    Job,
    make_model,
    train,
)

from perturbax.experiments.results import new_figure, save_figure, write_results
from perturbax.launch.processes import command, forked, running

NUM_STEPS, MTBF, QUIET_STEPS = 600, 60.0, round(600 / STEP)
WRITES = {"Slow storage": 8.0, "Fast storage": 0.4}  # Seconds for the whole state.
QUIET = "No kills"  # On slow storage, for ten minutes, at the default `mtbf`.
CONTENDERS = {
    "daly": DALY,
    "continuous": CONTINUOUS,
    "patches": PATCHES,
    "snapshots": BOTH,
    "in-place": IN_PLACE,
}
HOSTS = [f"host{n}" for n in range(NUM_HOSTS)]
turn = threading.Lock()


class Run(NamedTuple):
    seconds: float  # From the end of its very first step, which is the same work for all.
    written: float
    kills: int
    steps: int  # That it took, repeated ones included.
    saving: float
    restarting: float  # From each life's last step to the start of the next one's first.


def launcher(job, new_processes):
    if not new_processes:
        return forked(job.folder / "log", train, job)
    fields = json.dumps(dataclasses.asdict(job), default=str)
    return command([sys.executable, str(Path(__file__).with_name("headline_job.py")), fields])


def race(job, with_kills, new_processes):
    with turn:  # Runs start apart, so that their starts seldom compete for the cores.
        time.sleep(4)
    rng, due = np.random.default_rng(job.seed), None
    job.folder.mkdir()
    (job.folder / "written").touch()
    launch, done = launcher(job, new_processes), job.folder / "done"
    with contextlib.ExitStack() as stack:
        ranks, _ = stack.enter_context(running(launch, HOSTS, 0))
        for kills in itertools.count():
            gap = rng.exponential(MTBF) if with_kills else math.inf
            due = due and due + gap
            while not done.exists() and time.monotonic() < (due or math.inf):
                if any(rank.poll() is not None for rank in ranks):
                    raise RuntimeError((job.folder / "log").read_text())
                if due is None and (job.folder / "steps").exists():
                    due = time.monotonic() + gap
                time.sleep(0.05)
            if done.exists():
                break
            takes_all, host = (kills + job.seed) % 4 == 3, rng.choice(HOSTS)
            is_in_place = job.contender == IN_PLACE and not takes_all
            ranks.end([HOSTS.index(host)]) if is_in_place else stack.close()
            shutil.rmtree(job.folder / "local" / ("" if takes_all else host), ignore_errors=True)
            if is_in_place:
                ranks.replace(HOSTS.index(host), kills + 1)
            else:
                ranks, _ = stack.enter_context(running(launch, HOSTS, kills + 1))
    print(job.folder.name, run := summarise(job.folder, kills), file=sys.stderr, flush=True)
    return run


def summarise(folder, kills):
    life, _, end, pause = np.loadtxt(folder / "steps", ndmin=2).T
    down = (np.diff(end) - STEP)[np.diff(life) > 0].sum()
    written = sum(map(float, (folder / "written").read_text().split()))
    return Run(float(end[-1] - end[0]), written, kills, len(end), float(pause.sum()), float(down))


def find_targets(cache, seeds):
    """For each seed, the fault-free loss around NUM_STEPS; and the bytes of the state."""
    jax.config.update("jax_platforms", "cpu")
    template, init, step, evaluate = make_model(cache)
    targets = []
    for seed in seeds:
        state, losses = init(seed), []
        for n in range(1, NUM_STEPS + 41):
            state = step(state, n - 1, seed)
            losses += [evaluate(state)] if n > NUM_STEPS - 40 and n % EVALUATE_EVERY == 0 else []
        targets.append(float(np.mean(losses)))
    return targets, sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(template))


def ratio(ours, theirs):
    """Of the means, with a 95% interval from resampling the seeds."""
    draws = np.random.default_rng(0).integers(len(ours), size=(10_000, len(ours)))
    low, high = np.percentile(ours[draws].mean(1) / theirs[draws].mean(1), [2.5, 97.5])
    return f"{ours.mean() / theirs.mean():.2f} ({low:.2f} to {high:.2f})"


def rows(runs, clean):
    for scenario, results in runs.items():
        lost = {name: some.seconds - clean.seconds for name, some in results.items()}
        rival = min({DALY, CONTINUOUS} & set(lost), key=lambda name: lost[name].mean())
        for name, some in results.items():
            parts = [some.saving, some.restarting, (some.steps - clean.steps) * STEP]
            parts.append(lost[name] - sum(parts))
            yield [
                scenario,
                name,
                "{:.1f} ± {:.1f}".format(*common.interval(lost[name])),
                "1" if name == rival else ratio(lost[name], lost[rival]),
                *(f"{x.mean():.1f}" for x in parts),
                some.kills.sum(),
                f"{some.written.sum() / results[rival].written.sum():.2f}",
            ]


def draw(out, runs, clean):
    figure, panels = new_figure(1, len(runs), panel=(4.4, 2.6), sharey=True)
    for axes, (scenario, results) in zip(panels, runs.items(), strict=True):
        lost = np.array([results[name].seconds - clean.seconds for name in results])
        colours = ["0.6" if name in (DALY, CONTINUOUS) else "C0" for name in results]
        axes.barh(list(results), lost.mean(1), color=colours)
        axes.plot(lost, np.arange(len(lost))[:, None] + 0 * lost, "k.", markersize=3)
        axes.set(xlabel="Seconds lost on the way to the target loss")
        axes.set_title(f"{scenario}: a full write in {WRITES[scenario]:g} s", fontsize=10)
    panels[0].invert_yaxis()
    save_figure(out, "headline", figure)


def with_kills(start, targets, scenarios, contenders, out):
    pending = {}
    for seed, target in enumerate(targets):
        pending[None, NOTHING, seed] = start(NOTHING, seed, target, math.inf, 0.0, None)
        for scenario, name in itertools.product(scenarios, contenders):
            write = WRITES[scenario]
            pending[scenario, name, seed] = start(name, seed, target, math.inf, write, MTBF)

    def collect(*key):
        some = [pending[*key, seed].result() for seed in range(len(targets))]
        return Run(*map(np.array, zip(*some, strict=True)))

    clean = collect(None, NOTHING)
    runs = {x: {name: collect(x, name) for name in contenders} for x in scenarios}
    print(f"Without kills or checkpoints, the target takes {clean.seconds.mean():.0f} s.\n")
    header = ["Scenario", "", "Seconds lost", "Of the rival's", "Saving", "Restarting"]
    header += ["Repeating", "Other", "Kills", "Bytes, of the rival's"]
    common.table(header, rows(runs, clean))
    write_results(out, "headline", jax.tree.map(np.ndarray.tolist, {"runs": runs, "clean": clean}))
    draw(out, runs, clean)


def without_kills(start):
    names, write = (NOTHING, FULL, PATCHES, BOTH), WRITES["Slow storage"]
    pending = [start(name, 0, -math.inf, QUIET_STEPS, write, None) for name in names]
    runs = [future.result() for future in pending]
    cells = (
        [name, f"{x.seconds:.2f}", f"{x.seconds / runs[0].seconds - 1:+.2%}", f"{x.saving:.2f}"]
        for name, x in zip(names, runs, strict=True)
    )
    common.table([QUIET, "Seconds", "Overhead", "In `save`, s"], cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--parallel", type=int, default=5, help="runs at a time; they mostly sleep")
    parser.add_argument("--out", type=Path, default=Path("results/headline"))
    parser.add_argument("--only", choices=[*WRITES, QUIET], nargs="+", default=[*WRITES, QUIET])
    parser.add_argument("--contenders", choices=CONTENDERS, nargs="+", default=CONTENDERS)
    parser.add_argument("--new-processes", action="store_true", help="each rank imports anew")
    args = parser.parse_args()
    if not {"daly", "continuous"} & set(args.contenders):
        parser.error("--contenders needs a rival: daly or continuous.")
    scenarios, numbers = [x for x in args.only if x != QUIET], itertools.count()
    with common.scratch() as folder, concurrent.futures.ThreadPoolExecutor(args.parallel) as pool:
        targets, size = find_targets(cache := folder / "cache", range(args.seeds * bool(scenarios)))
        print(f"The state has {size:,} bytes.", flush=True)

        def start(name, seed, target, last_step, write, mtbf):
            place = folder / f"{next(numbers)}, {name}, {write}, {seed}"
            job = Job(place, cache, name, seed, target, last_step, write, size, mtbf)
            return pool.submit(
                race, job, mtbf is not None and last_step == math.inf, args.new_processes
            )

        start(BOTH, 0, -math.inf, 60, 2.0, MTBF).result()  # To fill the compiler's cache.
        if scenarios:
            contenders = [CONTENDERS[name] for name in args.contenders]
            with_kills(start, targets, scenarios, contenders, args.out)
        if QUIET in args.only:
            without_kills(start)


if __name__ == "__main__":
    main()
