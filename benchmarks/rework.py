"""Steps lost per failure under each policy, beside plain Orbax at equal bytes on disk.

    python benchmarks/rework.py [--model transformer|embedding] [--policy NAME ...]

One chain, a full checkpoint and 48 patches, is really written, and Orbax's interval is set so that
its default saves take the same bytes per step. Failures fall at stratified random steps of that
chain. Training goes on from the recovered state with the same batches as the fault-free run.
Steps lost are the steps rolled back plus the lag: the excess held-out loss over the window, divided
by the slope of the fault-free curve there. Orbax restores exactly, so it has no lag.
"""

import argparse
import dataclasses

import common
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import perturbax as px
from perturbax.checkpoint import apply, delta, partial_restore, priority, random, round_robin
from perturbax.experiments.results import size_on_disk
from perturbax.models.transformer import Corpus, Decoder, Trainer, shard

START, PATCH_EVERY, NUM_PATCHES = 200, 8, 48
CHAIN = PATCH_EVERY * (NUM_PATCHES + 1)
WINDOW = range(32, 65, 8)  # Steps after the failure.
SEEDS, NUM_FAILURES = (0, 1, 2), 20
POLICIES = {
    "delta(2)": delta(2),
    "delta(1)": delta(1),
    "delta(4)": delta(4),
    "delta(4, fraction=1/4)": delta(4, fraction=1 / 4),
    "priority(1/8)": priority(1 / 8),
    "priority(1/8), global, copy, rows": priority(
        1 / 8, scope="global", reference="copy", blocks="row"
    ),
    "round_robin(1/8)": round_robin(1 / 8),
    "random(1/8)": random(1 / 8),
}


@dataclasses.dataclass
class Ngrams:
    """Embeddings of hashed 1- to 4-grams under a linear head: over 99% of it is the table."""

    num_symbols: int

    def init(self, key):
        first, second = (jax.random.fold_in(key, n) for n in range(2))
        return {
            "table": 0.02 * jax.random.normal(first, (8192, 16)),
            "head": jax.nn.initializers.lecun_normal()(second, (16, self.num_symbols)),
        }

    def apply(self, params, tokens):
        total, code = 0, jnp.zeros(tokens.shape, jnp.uint32)
        for back in range(4):
            earlier = jnp.pad(tokens + 1, ((0, 0), (back, 0)))[:, : tokens.shape[1]]
            code = (code + earlier.astype(jnp.uint32)) * jnp.uint32(2654435761)
            total += params["table"][code >> 19]
        return total @ params["head"]


def make_trainer(name, corpus):
    if name == "transformer":
        return Trainer(Decoder(corpus.num_symbols))
    return Trainer(Ngrams(corpus.num_symbols), 5e-3)


class Run:
    """A fault-free run with all its states. For speed it trains on one device."""

    def __init__(self, functions, corpus, seed):
        init, self.step, self.evaluate = functions
        self.batches = [corpus.batch(i, seed=seed) for i in range(START + CHAIN + 2 * WINDOW[-1])]
        self.states = [init(seed)]
        for batch in self.batches:
            self.states.append(self.step(self.states[-1], batch))
        self.losses = np.array([self.evaluate(state) for state in self.states])
        strata = np.arange(NUM_FAILURES) + np.random.default_rng(seed).random(NUM_FAILURES)
        self.failures = START + (strata * CHAIN / NUM_FAILURES).astype(int)

    def steps_lost(self, state, resumed, failure):
        steps, excess = failure + np.array(WINDOW), []
        for step in range(resumed, steps[-1]):
            state = self.step(state, self.batches[step])
            if step + 1 in steps:
                excess.append(self.evaluate(state) - self.losses[step + 1])
        around = np.arange(steps[0] - 48, steps[-1] + 49)
        slope = -np.polyfit(around, self.losses[around], 1)[0]
        return failure - resumed + np.mean(excess) / slope


def orbax_interval(policy, states):
    """The interval at which Orbax writes as many bytes per step as the chain does."""
    options = {"full_every": 10**9, "policy": policy, "patch_every": PATCH_EVERY}
    with common.scratch() as folder:
        with common.Killed(folder / "ours", **options) as manager:
            for n, state in enumerate(states):
                manager.save(START + n * PATCH_EVERY, state)
        with ocp.CheckpointManager(folder / "orbax") as plain:
            for n, state in enumerate(states[::16]):
                plain.save(n, args=ocp.args.StandardSave(state))
        ratio = size_on_disk(folder / "ours") / size_on_disk(folder / "orbax")
    return CHAIN / (ratio * len(states[::16]))


def measure(policy, runs, mesh):
    shardings = shard(runs[0].states[0], mesh)
    home = jax.devices()[0]
    all_lost, half_lost, orbax, every = [], [], [], None
    for seed, run in zip(SEEDS, runs, strict=True):
        states = jax.device_put(run.states[START : START + CHAIN : PATCH_EVERY], [shardings] * 49)
        every = every or orbax_interval(policy, states)
        carry, running = policy.init(states[0]), [states[0]]
        for state in states[1:]:
            carry, patch = policy.update(carry, state)
            running.append(jax.block_until_ready(apply(running[-1], patch)))
        rng = np.random.default_rng(seed)
        for failure in run.failures:
            saved = running[(failure - START) // PATCH_EVERY]
            dead = rng.permutation(mesh.size)[: mesh.size // 2]
            lost = px.layout.lost_devices(saved, [mesh.devices[n] for n in dead])
            saved = jax.device_put(saved, home)
            resumed = failure - failure % PATCH_EVERY
            if resumed - START <= PATCH_EVERY:  # So near it, a Manager takes the full checkpoint.
                all_lost.append(failure - START)
            else:
                all_lost.append(run.steps_lost(saved, resumed, failure))
            mixed = partial_restore(run.states[failure], saved, lost)
            half_lost.append(run.steps_lost(mixed, failure, failure))
            orbax.append((failure - START) % round(every))
    cells = [f"{every:.0f}", "{:.1f} ± {:.1f}".format(*common.interval(orbax))]
    for ours in all_lost, half_lost:
        draws = np.random.default_rng(0).integers(len(ours), size=(10_000, len(ours)))
        cuts = 100 * (1 - np.take(ours, draws).mean(1) / np.take(orbax, draws).mean(1))
        low, high = np.percentile(cuts, [2.5, 97.5])
        cells.append("{:.1f} ± {:.1f}".format(*common.interval(ours)))
        cells.append(f"{100 * (1 - np.mean(ours) / np.mean(orbax)):.1f}% ({low:.0f} to {high:.0f})")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["transformer", "embedding"], default="transformer")
    parser.add_argument("--policy", choices=POLICIES, action="append")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # It needs eight devices to lose four.
    mesh, corpus = common.start(), Corpus.of(common.shakespeare())
    trainer, held_out = make_trainer(args.model, corpus), corpus.held_out()
    functions = (
        lambda seed: jax.device_put(jax.jit(trainer.init)(seed), jax.devices()[0]),
        jax.jit(lambda state, batch: trainer.step(state, batch)[0]),
        jax.jit(lambda state: trainer.loss(state["params"], held_out)),
    )
    runs = [Run(functions, corpus, seed) for seed in SEEDS]
    header = ["Policy", "Orbax's interval", "Orbax loses", "All lost", "Cut", "Half lost", "Cut"]
    names = args.policy or POLICIES
    common.table(header, ([name, *measure(POLICIES[name], runs, mesh)] for name in names))


if __name__ == "__main__":
    main()
