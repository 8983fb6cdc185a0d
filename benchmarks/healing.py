"""Harmful faults that a watched run heals by itself, beside doing nothing and beside guards.

    python benchmarks/healing.py [--only MODEL ...] [--faults 50] [--cost]

Each model trains to MIDDLE, meets one fault, and trains on to LAST, under a real Manager with the
default detector, whose thresholds were chosen on other models: see detector.py. Faults are drawn
until `--faults` of them are harmful: left alone, they put the final held-out loss outside the
spread of fault-free seeds. A run has healed if it ends within that spread. The guards are
`optax.apply_if_finite` and clipping to a norm of 1.

Flipped bits strike once. Bad batches are bad each time, and so is the learning rate, which nothing
but a person can mend. Those runs are counted apart: they should end with a sound checkpoint.
"""

import argparse
import collections
import itertools
import logging
import shutil
import time

import common
import detector
import jax
import numpy as np
import optax

import perturbax as px
from perturbax import faults

MIDDLE, LAST, NUM_SEEDS = 1500, 2500, 8
MODELS = {"transformer": detector.decoder, "logistic": detector.logistic}
FLIPS, NAN, POISON, RATE = (
    "Flipped exponent bits",
    "NaN batches",
    "Poisoned batches",
    "Learning rate too high",
)
OPTIONS = {"watch": "loss", "full_every": 100, "keep": 4}
flip = jax.jit(faults.flip_bits(bits=range(23, 31)))


class Setup:
    def __init__(self, model, optimizer, rate, batch_size, folder):
        self.folder, self.plain = folder, detector.Trainer(model, optimizer, rate, batch_size)
        guards = optax.chain(optax.clip_by_global_norm(1.0), detector.OPTIMIZERS[optimizer])
        detector.OPTIMIZERS["guarded"] = optax.apply_if_finite(guards, LAST)
        self.guarded = detector.Trainer(model, "guarded", rate, batch_size)
        self.middle = {x: x.train(x.start, 0, MIDDLE)[0] for x in (self.plain, self.guarded)}
        self.limits = {}
        for trainer, state in self.middle.items():
            ends = [trainer.train(state, MIDDLE, LAST, seed=n)[0] for n in range(NUM_SEEDS)]
            losses = list(map(trainer.held_out_loss, ends))
            self.limits[trainer] = max(losses) + np.ptp(losses)
        self.watched(folder / "middle", MIDDLE, lambda state: state, {})

    def is_sound(self, trainer, state):
        return trainer.held_out_loss(state) <= max(self.limits[trainer], self.limits[self.plain])

    def survives(self, trainer, damage, plan):
        return self.is_sound(
            trainer, trainer.train(damage(self.middle[trainer]), MIDDLE, LAST, **plan)[0]
        )

    def heal(self, damage, plan):
        """Whether it ends sound, whether it gave up, its rollbacks and its skipped steps."""
        shutil.rmtree(run := self.folder / "run", ignore_errors=True)
        shutil.copytree(self.folder / "middle", run)
        try:
            is_sound, gave_up = (
                self.is_sound(self.plain, self.watched(run, LAST, damage, plan)),
                False,
            )
        except SystemExit:
            is_sound, gave_up = False, True
            assert np.isfinite(self.plain.held_out_loss(px.load(run, self.plain.start)[0]))
        found = px.incidents(run)
        with common.Killed(run, max_rollbacks=99) as manager:
            manager.restore(self.plain.start)
            skipped = sum(map(manager.skips, range(LAST + 1)))
        return is_sound, gave_up, sum(x.kind == "rollback" for x in found), skipped

    def watched(self, folder, last, damage, plan):
        with px.Manager(folder, **OPTIONS) as manager:
            while True:
                state, report = manager.restore(self.plain.start)
                try:
                    for step in range(report.step + 1, last + 1):
                        if manager.skips(step):
                            continue
                        if step == MIDDLE + 1:
                            state, damage = damage(state), lambda state: state
                        state, loss = self.plain.train(state, step - 1, step, **plan)
                        manager.save(step, state, metrics={"loss": loss[0]})
                    return state
                except px.DivergedError:
                    pass


def draw_fault(kind, rng):
    """What it does to the state once, and to the steps every time."""

    def lasting(length, value):
        return lambda steps: np.where((steps > MIDDLE) & (steps <= MIDDLE + length), value, 0)

    keys = jax.random.split(jax.random.key(rng.integers(2**31)), rng.choice([1, 4, 16, 64]))
    factor, ramp, length = rng.choice([100, 1000]), rng.choice([1, 300]), rng.choice([1, 5, 20, 50])

    def damage(state):
        for key in keys if kind == FLIPS else ():
            state = flip(key, state)
        return state

    plans = {
        FLIPS: {},
        NAN: {"nan": lasting(length, True)},
        POISON: {"scale": lasting(length, rng.choice([10, 1000, 1e6]))},
        RATE: {"factor": lambda steps: factor ** np.clip((steps - MIDDLE) / ramp, 0, 1)},
    }
    return damage, plans[kind]


def trials(name, count, seed):
    model, rng = MODELS[name](), np.random.default_rng(seed)
    with common.scratch() as folder:
        setups = [Setup(model, *x, folder / str(n)) for n, x in enumerate(model.setups)]
        for kinds, wanted in ([FLIPS, NAN, POISON], count), ([RATE], count // 8):
            for kind, setup in itertools.cycle(itertools.product(kinds, setups)):
                fault = draw_fault(kind, rng)
                if not setup.survives(setup.plain, *fault):
                    yield kind, setup.survives(setup.guarded, *fault), *setup.heal(*fault)
                    if (wanted := wanted - 1) <= 0:
                        break


def summarise(label, rows):
    guarded, healed, gave_up, rollbacks, skipped = np.array(rows).T
    unseen = np.sum((rollbacks == 0) & (healed == 0))
    medians = (f"{np.median(x):.0f}" for x in (rollbacks, skipped))
    return label, len(rows), 0, guarded.sum(), healed.sum(), unseen, gave_up.sum(), *medians


def cost():
    """Microseconds that `watch` and `skips` add to a step whose loss is on a device."""
    losses, state = [jax.numpy.float32(2 + n % 7 / 100) for n in range(5000)], np.ones(4)
    samples = collections.defaultdict(list)
    for turn, watch in itertools.product(range(5), [None, "loss"]):
        with (
            common.scratch() as folder,
            common.Killed(folder, full_every=common.NEVER, watch=watch) as x,
        ):
            x.save(0, state)
            x.wait()
            fresh = jax.block_until_ready([loss + turn for loss in losses])
            begin = time.process_time()
            for step, loss in enumerate(fresh, 1):
                if not (watch and x.skips(step)):
                    x.save(step, state, metrics={"loss": loss})
            samples[watch].append((time.process_time() - begin) / len(losses) * 1e6)
    without, watched = map(np.median, samples.values())
    row = f"{without:.1f}", f"{watched:.1f}", f"{watched - without:.0f} ms"
    common.table(["A call, µs", "Watched, µs", "That is under 0.1% of a step from"], [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS, nargs="+", default=MODELS)
    parser.add_argument("--faults", type=int, default=50, help="harmful ones, for each model")
    parser.add_argument("--seed", type=int, default=0, help="draws the faults")
    parser.add_argument("--cost", action="store_true", help="time the watching, and nothing else")
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    if args.cost:
        return cost()
    common.shakespeare()  # Says what to do if there are no data.
    groups = collections.defaultdict(list)
    for name in args.only:
        for kind, *row in trials(name, args.faults, args.seed):
            for label in f"{name}: {kind}", *["**All but the learning rate**"] * (kind != RATE):
                groups[label].append(row)
    header = ["Faults", "Harmful", "Healed: nothing", "Guards", "`watch`", "Not noticed", "Gave up"]
    rows = (summarise(label, groups[label]) for label in sorted(groups, key=lambda x: x[0] == "*"))
    common.table([*header, "Median rollbacks", "Median steps skipped"], rows)
    cost()


if __name__ == "__main__":
    main()
