"""Time lost to the deaths of hosts, beside Orbax, with each of our parts added in turn.

    python benchmarks/headline.py [--seeds 2] [--kills 3] [--parallel 2] [--storage slow fast]

Three hosts really train a model whose state has 104 MB, save it, get SIGKILL and come back as new
Python processes. Two things are staged, so that hours of a large job fit into minutes. Each step is
padded, as if an accelerator ran it. And all hosts share one link to storage, of limited bandwidth.

A kill takes one host and its snapshots, after the same times of training for every contender. Its
replacement comes after WAIT seconds. A job without spares can do nothing until then, so for it
that time is added and not slept. Runs mostly sleep, so several go side by side, but only one at a
time starts processes.

Each kill is a sample. Its loss is the wall time from one first step after a start to the next, less
the padded time of the steps that were gained. To that comes a share of the run's lag: its excess of
held-out loss at the end over a run without kills, as the time that training takes to make it up.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import shutil
import sys
import threading
import time
from pathlib import Path

import common
import jax
import numpy as np
import psutil
from headline_job import CONTENDERS, EVALUATE_EVERY, NUM_HOSTS, STEP, Job, make_model

from perturbax.experiments.results import new_figure, save_figure, write_results
from perturbax.launch.processes import command, running

WAIT, GAPS = 20.0, (25.0, 45.0)  # Seconds until a host is replaced, and of training between kills.
WRITES = {"slow": 8.0, "fast": 0.4}  # Seconds for the whole state.
PLAIN = [name for name, x in CONTENDERS.items() if x.orbax and not x.spares]
starting = threading.Lock()


class Race:
    """One run."""

    def __init__(self, job, stack):
        job.folder.mkdir()
        for name in "written", "steps":
            (job.folder / name).touch()
        self._job, self._stack, self._has_spare = job, stack, CONTENDERS[job.contender].spares
        self._hosts = [f"host{n}" for n in range(NUM_HOSTS + self._has_spare)]
        fields = json.dumps(dataclasses.asdict(job), default=str)
        self._launch = command(
            [sys.executable, str(Path(__file__).with_name("headline_job.py")), fields]
        )
        self._life = 0
        with starting:
            self._start()
            self._await(1)

    def train_and_kill(self, seconds, rank):
        time.sleep(max(self._await(1)[0, 2] + seconds - time.monotonic(), 0))
        with starting:
            host = (self._job.folder / f"rank-{rank}").read_text()
            self._life, killed = self._life + 1, time.monotonic()
            self._ranks.end([self._hosts.index(host)]) if self._has_spare else self._stack.close()
            shutil.rmtree(self._job.local / host, ignore_errors=True)
            if not self._has_spare:
                self._start()
            self._await(1)
        return killed, self._hosts.index(host)

    def replace(self, killed, number):
        time.sleep(max(killed + WAIT - time.monotonic(), 0))
        with starting:
            self._ranks.replace(number, self._life)
            while not (self._job.folder / f"loaded-{self._ranks[number].pid}").exists():
                time.sleep(0.05)

    def finish(self):
        """Each step's life, number, end, pause and held-out loss."""
        self._await(EVALUATE_EVERY)
        return self._steps()

    def _start(self):
        sizes = (NUM_HOSTS,) if self._has_spare else ()
        self._ranks, _ = self._stack.enter_context(
            running(self._launch, self._hosts, self._life, sizes=sizes)
        )

    def _steps(self):
        lines = (self._job.folder / "steps").read_text().split("\n")[:-1]
        return np.array([line.split() for line in lines], float).reshape(-1, 5)

    def _await(self, count):
        """The steps of this life, once there are so many."""
        deadline = time.monotonic() + 120
        while len(found := (steps := self._steps())[steps[:, 0] == self._life]) < count:
            if time.monotonic() > deadline:
                raise RuntimeError((self._job.folder / "log").read_text()[-5000:])
            time.sleep(0.05)
        return found


def race(job, num_kills):
    """For each kill, the seconds lost in all, in saving, in restarting and in repeating."""
    rng = np.random.default_rng(job.seed)
    with contextlib.ExitStack() as stack:
        run = Race(job, stack)
        for n in range(num_kills):
            death = run.train_and_kill(rng.uniform(*GAPS), (n + job.seed) % NUM_HOSTS)
            if CONTENDERS[job.contender].spares and n + 1 < num_kills:
                run.replace(*death)
        life, step, end, pause, loss = run.finish().T
    firsts, kills = np.flatnonzero(np.diff(life, prepend=-1)), []
    for a, b in itertools.pairwise(firsts):
        lost = end[b] - end[a] - STEP * (step[b] - step[a])
        repeated = STEP * (step[b - 1] + 1 - step[b])
        kills.append([lost, pause[a:b].sum(), end[b] - end[b - 1] - STEP, repeated])
    written = sum(map(float, (job.folder / "written").read_text().split()))
    last = np.flatnonzero(np.isfinite(loss))[-1]
    for folder in job.folder / "run", job.local:
        shutil.rmtree(folder, ignore_errors=True)
    print(job.folder.name, np.round(kills, 1).tolist(), file=sys.stderr, flush=True)
    rate = written / (end[-1] - end[0])
    return {"kills": kills, "rate": rate, "step": int(step[last]), "loss": loss[last]}


def add_lags(runs, cache):
    """Train without kills, and give each run the seconds by which its loss lags."""
    jax.config.update("jax_platforms", "cpu")
    _, init, step, evaluate = make_model(cache)
    for seed in {key[2] for key in runs}:
        own = [run for key, run in runs.items() if key[2] == seed]
        state, losses = init(seed), {}
        for n in range(1, max(run["step"] for run in own) + 61):
            state = step(state, n - 1, seed)
            losses |= {n: evaluate(state)} if n % EVALUATE_EVERY == 0 else {}
        for run in own:
            near = {n: loss for n, loss in losses.items() if abs(n - run["step"]) <= 60}
            slope = np.polyfit(list(near), list(near.values()), 1)[0]
            run["lag"] = STEP * (run["loss"] - losses[run["step"]]) / -slope


def ratio(ours, theirs):
    """Of the means, with a 95% interval from resampling the kills."""
    draws = np.random.default_rng(0).integers(len(ours), size=(2, 10_000, len(ours)))
    low, high = np.percentile(ours[draws[0]].mean(1) / theirs[draws[1]].mean(1), [2.5, 97.5])
    return f"{ours.mean() / theirs.mean():.2f} ({low:.2f} to {high:.2f})"


def show(storage, runs, axes):
    groups = {
        name: [x for key, x in runs.items() if key[:2] == (storage, name)] for name in CONTENDERS
    }
    groups = {name: some for name, some in groups.items() if some}
    parts = {
        name: np.array([[*kill, x["lag"] / len(x["kills"])] for x in some for kill in x["kills"]])
        for name, some in groups.items()
    }
    at_once = {name: x[:, 0] + x[:, 4] for name, x in parts.items()}
    waiting = {name: x + WAIT * (not CONTENDERS[name].spares) for name, x in at_once.items()}
    rival = min(set(PLAIN) & set(parts), key=lambda name: at_once[name].mean())

    def row(name):
        cells = [name]
        for lost in waiting, at_once:
            cells.append("{:.1f} ± {:.1f}".format(*common.interval(lost[name])))
            cells.append("1" if name == rival else ratio(lost[name], lost[rival]))
        rate = np.mean([x["rate"] for x in groups[name]]) / 1e6
        return [*cells, *(f"{x:.1f}" for x in parts[name][:, 1:].mean(0)), f"{rate:.1f}"]

    header = [f"{storage.title()} storage", "Seconds a kill", "Of Orbax's", "Without the wait"]
    header += ["Of Orbax's", "Saving", "Restarting", "Repeating", "Lag", "MB/s written"]
    common.table(header, map(row, parts))
    lost = np.array(list(waiting.values()))
    axes.barh(
        list(waiting), lost.mean(1), color=["0.6" if CONTENDERS[x].orbax else "C0" for x in waiting]
    )
    axes.plot(lost, np.arange(len(lost))[:, None] + 0 * lost, "k.", markersize=3)
    axes.set(xlabel="Seconds lost for each death of a host", ylim=(len(lost) - 0.4, -0.6))
    axes.set_title(f"{storage.title()} storage: a full write in {WRITES[storage]:g} s", fontsize=10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--kills", type=int, default=3, help="in each run")
    parser.add_argument("--parallel", type=int, default=2, help="runs at a time")
    parser.add_argument("--storage", choices=WRITES, nargs="+", default=list(WRITES))
    parser.add_argument("--contenders", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    parser.add_argument("--out", type=Path, default=Path("results/headline"))
    args = parser.parse_args()
    if not set(PLAIN) & set(args.contenders):
        parser.error(f"--contenders needs a rival: one of {PLAIN}.")
    with contextlib.ExitStack() as stack:
        folder, memory = (stack.enter_context(common.scratch(x)) for x in (None, "/dev/shm"))

        def job(storage, name, seed, label=""):
            place, settings = f"{storage}, {name}, {seed}{label}", (WRITES[storage], np.mean(GAPS))
            return Job(folder / place, memory / place, folder / "cache", name, seed, *settings)

        with contextlib.ExitStack() as first:  # It fills the compiler's cache.
            run = Race(job("slow", args.contenders[-1], 0, ", first"), first)
            run.train_and_kill(2 * WRITES["slow"], 0)
            run.finish()
        keys = [
            (x, name, seed)
            for seed in range(args.seeds)
            for name in args.contenders
            for x in args.storage
        ]
        psutil.cpu_percent()
        with concurrent.futures.ThreadPoolExecutor(args.parallel) as pool:
            runs = dict(
                zip(keys, pool.map(lambda key: race(job(*key), args.kills), keys), strict=True)
            )
        print(f"JAX {jax.__version__}. The processor was {psutil.cpu_percent():.0f}% busy.\n")
        add_lags(runs, folder / "cache")
    write_results(
        args.out, "headline", {"runs": {", ".join(map(str, k)): x for k, x in runs.items()}}
    )
    figure, panels = new_figure(1, len(args.storage), panel=(4.6, 2.8), sharey=True)
    for storage, axes in zip(args.storage, panels, strict=True):
        show(storage, runs, axes)
    save_figure(args.out, "headline", figure)


if __name__ == "__main__":
    main()
