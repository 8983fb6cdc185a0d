"""Wall time to a target loss under the same random kills, beside Orbax, with storage throttled.

    python benchmarks/headline.py [--seeds 10] [--parallel 7] [--only SCENARIO] [--out DIR]

A small transformer really trains on Tiny Shakespeare, saves, gets SIGKILL and restarts. Two things
are staged, so that hours of a large job fit into minutes. Each step is padded to STEP seconds, as
if an accelerator ran it. And storage has a bandwidth limit: a write commits, and a read returns,
only after its bytes have taken their time. Kills come at the same wall times for every contender.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import logging
import math
import shutil
import threading
import time
from pathlib import Path

import common
import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.flatten_util import ravel_pytree

import perturbax as px
from perturbax.durable import inspect_directory
from perturbax.durable.stores import Folder
from perturbax.experiments.results import new_figure, save_figure, size_on_disk, write_results
from perturbax.launch.processes import forked, running
from perturbax.models.transformer import Corpus, Decoder, Trainer

STEP, NUM_STEPS, EVALUATE_EVERY = 0.2, 600, 5
MTBF, RESTART = 60.0, 3.0  # Seconds. The restart is only the planner's guess; real ones are timed.
WIPES = 0.25  # The share of kills that take the snapshots too.
# Each scenario's seconds to write the whole state, and whether the kills come.
SCENARIOS = {"Slow storage": (8.0, True), "Fast storage": (0.4, True), "No kills": (8.0, False)}
CONTENDERS = "Orbax, Daly's interval", "Orbax, back to back", "Patches", "Patches and snapshots"
turn = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path
    cache: Path
    contender: str
    seed: int
    target: float
    bandwidth: float
    settings: dict

    def transfer(self, size, *, writing):
        time.sleep(size / self.bandwidth)
        with (self.folder / "written").open("a") as file:
            print(size * writing, file=file)


def make_model(cache):
    """The first state, a step and the held-out loss. The parameters are one flat array."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    logging.disable(logging.WARNING)
    corpus = Corpus.of(common.shakespeare())
    trainer = Trainer(Decoder(corpus.num_symbols))
    shapes = jax.eval_shape(trainer.init, 0)["params"]
    flat, unravel = ravel_pytree(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
    loss = lambda params, batch: trainer.loss(unravel(params), batch)  # noqa: E731
    update = jax.jit(lambda s, batch: trainer.update(s, jax.grad(loss)(s["params"], batch)))
    evaluate = jax.jit(lambda state: loss(state["params"], corpus.held_out()))
    init = jax.jit(lambda seed: trainer.start(ravel_pytree(trainer.init(seed)["params"])[0]))
    step = lambda state, n, seed: update(state, corpus.batch(n, seed=seed))  # noqa: E731
    return trainer.start(flat), init, step, evaluate


def with_orbax(job, template, init):
    finalize = ocp.StandardCheckpointHandler.finalize

    def slowly(handler, folder):
        job.transfer(size_on_disk(Path(folder)), writing=True)
        finalize(handler, folder)

    ocp.StandardCheckpointHandler.finalize = slowly
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    plain = ocp.CheckpointManager(job.folder / "run", options=options)

    def save(step, state):
        if step % job.settings["every"] == 0:
            plain.save(step, args=ocp.args.StandardSave(state))

    if (first := plain.latest_step()) is None:
        return init(), 0, save
    job.transfer(size_on_disk(job.folder / "run" / str(first)), writing=False)
    return plain.restore(first, args=ocp.args.StandardRestore(template)), first, save


def with_perturbax(job, template, init):
    write, one_at_a_time = Folder.write, threading.Lock()

    def slowly(store, key, *parts, **options):
        write(store, key, *parts, **options)
        with one_at_a_time:  # Writes share the bandwidth.
            job.transfer(sum(map(len, parts)), writing=True)

    Folder.write = slowly
    options = dict(job.settings)
    options["policy"] = (bits := options.pop("bits")) and px.checkpoint.delta(bits)
    if "snapshots" in job.contender:
        options |= {"local_dir": job.folder / "local", "snapshot_every": 2}
    manager = px.Manager(job.folder / "run", **options)
    state, report = manager.restore(template, init=init)
    if report.source in ("full", "patches"):
        chains = inspect_directory(job.folder / "run", quick=True).chains
        chain = next(chain for chain in chains if chain.step <= report.step)
        job.transfer(chain.full_bytes + chain.patch_bytes * (not report.exact), writing=False)
    return state, report.step, manager.save


def train(job):
    template, init, step, evaluate = make_model(job.cache)
    protect = with_orbax if "Orbax" in job.contender else with_perturbax
    state, first, save = protect(job, template, lambda: init(job.seed))
    state = jax.device_put(state, jax.devices()[0])
    for n in itertools.count(first):
        end = time.monotonic() + STEP
        state = jax.block_until_ready(step(state, n, job.seed))
        reached = (n + 1) % EVALUATE_EVERY == 0 and evaluate(state) <= job.target
        time.sleep(max(end - time.monotonic(), 0))
        if reached:
            (job.folder / "reached").touch()
            return
        save(n + 1, state)


def race(job, with_kills):
    """The seconds to the target, the bytes written, and the kills that came."""
    with turn:  # Runs start apart, so that their restarts seldom compete for the cores.
        time.sleep(4)
    rng, begin, due = np.random.default_rng(job.seed), time.monotonic(), 0.0
    job.folder.mkdir()
    (job.folder / "written").touch()
    launch, done = forked(job.folder / "log", train, job), job.folder / "reached"
    for kills in itertools.count():
        due += rng.exponential(MTBF) if with_kills else math.inf
        with running(launch, ["host"], kills) as ((rank,), _):
            while (elapsed := time.monotonic() - begin) < due and not done.exists():
                if rank.poll() is not None and not done.exists():
                    raise RuntimeError((job.folder / "log").read_text())
                time.sleep(0.05)
        if done.exists():
            return elapsed, sum(map(int, (job.folder / "written").read_text().split())), kills
        if rng.random() < WIPES:
            shutil.rmtree(job.folder / "local", ignore_errors=True)


def choose_settings(size, write):
    """The planner's, which write no more bytes than Daly's interval does."""
    job = {"hosts": 1, "step_time": STEP, "mtbf": MTBF, "restart": RESTART}
    plan = px.bounds.plan(state_size=size, bandwidth=size / write, **job)
    ours = {"full_every": plan.full_every, "patch_every": plan.patch_every, "bits": plan.bits}
    often = {"every": math.ceil((write + 0.4) / STEP)}  # With time for Orbax's own work.
    return dict(zip(CONTENDERS, [{"every": plan.daly_every}, often, ours, ours], strict=True))


def find_targets(cache, seeds):
    """For each seed, the fault-free loss around NUM_STEPS; and the bytes of the state."""
    template, init, step, evaluate = make_model(cache)
    targets = []
    for seed in seeds:
        state, losses = init(seed), []
        for n in range(NUM_STEPS + 40):
            state = step(state, n, seed)
            losses += [float(evaluate(state))] if n >= NUM_STEPS - 40 and n % 5 == 0 else []
        targets.append(float(np.mean(losses)))
    return targets, sum(x.nbytes for x in jax.tree.leaves(template))


def draw(out, runs):
    figure, panels = new_figure(1, len(runs), panel=(4.4, 2.6), sharex=True, sharey=True)
    for axes, (scenario, results) in zip(panels, runs.items(), strict=True):
        times = np.array([[run[0] for run in results[name]] for name in CONTENDERS])
        axes.barh(CONTENDERS, times.mean(1), color=["0.6", "0.6", "C0", "C0"])
        axes.plot(times, np.arange(len(times))[:, None] + 0 * times, "k.", markersize=3)
        for row, mean in enumerate(times.mean(1)):
            axes.text(5, row, f"{mean:.0f} s", color="white", va="center")
        title = f"{scenario}: a full write in {SCENARIOS[scenario][0]:g} s"
        axes.set(xlabel="Seconds to the target loss")
        axes.set_title(title, fontsize=10)
    panels[0].invert_yaxis()
    save_figure(out, "headline", figure)


def rows(runs):
    for scenario, results in runs.items():
        daly = np.array(results[CONTENDERS[0]])
        for name, some in results.items():
            times, written, kills = np.array(some).T
            change = "{:+.1f} ± {:.1f}".format(*common.interval(times - daly[:, 0]))
            ratio = written.sum() / daly[:, 1].sum()
            yield [
                scenario,
                name,
                f"{times.mean():.1f}",
                change,
                f"{kills.sum():.0f}",
                f"{ratio:.2f}",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--parallel", type=int, default=7, help="runs at a time; they mostly sleep")
    parser.add_argument("--out", type=Path, default=Path("results/headline"))
    parser.add_argument("--only", choices=SCENARIOS, nargs="+", default=SCENARIOS)
    args = parser.parse_args()
    chosen = {name: SCENARIOS[name] for name in args.only}
    with common.scratch() as folder, concurrent.futures.ThreadPoolExecutor(args.parallel) as pool:
        targets, size = find_targets(cache := folder / "cache", range(args.seeds))
        settings = {name: choose_settings(size, write) for name, (write, _) in chosen.items()}
        print(f"State: {size:,} bytes. Settings: {settings}\n", flush=True)
        for bits in {each["Patches"]["bits"] for each in settings.values()} - {None}:
            brief = {
                "full_every": 9,
                "patch_every": 1,
                "bits": bits,
            }  # To fill the compiler's cache.
            race(Job(folder / f"warm{bits}", cache, "Patches", 0, math.inf, math.inf, brief), False)
        pending = {scenario: {name: [] for name in CONTENDERS} for scenario in chosen}
        cases = itertools.product(chosen.items(), enumerate(targets), CONTENDERS)
        for n, ((scenario, (write, kills)), (seed, target), name) in enumerate(cases):
            if kills or seed < 2:  # Without kills, runs hardly differ.
                own = settings[scenario][name]
                job = Job(folder / str(n), cache, name, seed, target, size / write, own)
                pending[scenario][name].append(pool.submit(race, job, kills))
        runs = jax.tree.map(lambda future: future.result(), pending)
    runs = {scenario: {name: runs[scenario][name] for name in CONTENDERS} for scenario in chosen}
    header = ["Scenario", "", "Seconds", "Against Daly's", "Kills", "Bytes, of Daly's"]
    common.table(header, rows(runs))
    write_results(args.out, "headline", {"state_bytes": size, "settings": settings, "runs": runs})
    draw(args.out, runs)


if __name__ == "__main__":
    main()
