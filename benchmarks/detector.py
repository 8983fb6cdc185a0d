"""False alarms and detections of `faults.detect_divergence`, on small models.

    python benchmarks/detector.py [--tuning] [--only MODEL ...] [--cache FOLDER]

It needs PERTURBAX_DATA, with tinyshakespeare/, reuters21578/, 20newsgroups/, mnist/, covertype/ and
movielens/. The defaults were chosen on the models of `--tuning`; the others are the test.

Each model trains with three pairs of an optimizer and a batch size. Each pair has five fault-free
runs of 4,000 steps, and 20 faults that strike after step 2,000 and are followed for 1,000 steps.
A fault is harmful if the held-out loss then ends above that of six fault-free seeds by more than
their range. Progress is the fall of the held-out loss without faults.
"""

import argparse
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import shakespeare, table

from perturbax import faults
from perturbax.models import cnn, datasets, transformer

STEPS, MIDDLE, FOLLOWED, CHUNK = 4000, 2000, 1000, 50
NUM_SEEDS = 6  # Fault-free continuations, whose spread says which faults did harm.
OPTIMIZERS = {
    "adam": optax.scale_by_adam(),
    "momentum": optax.trace(0.9),
    "sgd": optax.identity(),
    "rmsprop": optax.scale_by_rms(),
    "lion": optax.scale_by_lion(),
}


class Model(NamedTuple):
    params: dict
    losses: Callable  # `(params, inputs, targets)`, for each example.
    sources: list  # Two pairs of inputs and targets: before a change of data, and after it.
    setups: list  # Of an optimizer, its learning rate and a batch size.


def folder(name):
    return Path(os.environ["PERTURBAX_DATA"], name)


def dense(*widths):
    keys = jax.random.split(jax.random.key(0), len(widths) - 1)
    return [
        (jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n))
        for key, (m, n) in zip(keys, itertools.pairwise(widths), strict=True)
    ]


def forward(layers, x):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def classify(layers, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(forward(layers, x), y)


def windows(text, length):
    """Stretches of `length` ASCII codes, and the same a character later."""
    codes = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)
    starts = np.arange(0, len(codes) - length - 1, length + 1)[:60_000]
    rows = codes[starts[:, None] + np.arange(length + 1)]
    return rows[:, :-1], rows[:, 1:]


def digits():
    """MNIST, and MNIST moved two pixels to the right."""
    images, labels = (x[:30_000] for x in datasets.read_mnist(folder("mnist")))
    images, labels = images / np.float32(255), labels.astype(np.int32)
    return [(images, labels), (np.roll(images, 2, axis=2), labels)]


def mlp():
    sources = [(x[:, ::2, ::2].reshape(len(x), -1), y) for x, y in digits()]
    setups = [("adam", 3e-3, 32), ("momentum", 0.02, 8), ("sgd", 0.02, 1)]
    return Model(dense(196, 32, 32, 10), classify, sources, setups)


def characters():
    """An MLP that sees four characters, first of newsgroups and then of Shakespeare."""

    def losses(params, x, y):
        return classify(params["layers"], params["table"][x].reshape(len(x), -1), y[:, -1])

    news = "\n".join(datasets.read_newsgroups(folder("20newsgroups"))[::40])
    params = {"table": jax.random.normal(jax.random.key(1), (128, 8)), "layers": dense(32, 48, 128)}
    setups = [("adam", 5e-3, 64), ("momentum", 0.02, 16), ("rmsprop", 2e-3, 4)]
    return Model(params, losses, [windows(news, 4), windows(shakespeare(), 4)], setups)


def regression():
    """An MLP that learns a random one, from targets whose heavy-tailed noise then doubles."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((30_000, 16), np.float32)
    y = np.tanh(x @ rng.standard_normal((16, 8)) / 3) @ rng.standard_normal(8)
    sources = [(x, np.float32(y + size * rng.standard_t(4, len(y)))) for size in (0.2, 0.4)]
    setups = [("adam", 3e-3, 64), ("momentum", 2e-3, 8), ("lion", 5e-4, 16)]
    return Model(dense(16, 32, 1), lambda p, x, y: (forward(p, x)[:, 0] - y) ** 2, sources, setups)


def decoder():
    """The library's transformer, with one layer, first on Shakespeare and then on Reuters."""
    model = transformer.Decoder(128, context=16, width=32, num_layers=1)

    def losses(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean(1)

    news = "\n".join(datasets.read_reuters(folder("reuters21578"))[:2000])
    setups = [("adam", 3e-3, 8), ("lion", 5e-4, 4), ("momentum", 0.03, 2)]
    sources = [windows(shakespeare(), 16), windows(news, 16)]
    return Model(model.init(jax.random.key(0)), losses, sources, setups)


def convolutional():
    """The paper's network."""

    def losses(params, x, y):  # The model's own loss is a mean, so each example gets that.
        return jnp.full(len(y), cnn.Cnn(x[None], y[None], 0.0, 1).loss({"params": params}))

    sources = digits()
    params = cnn.Cnn.from_data(*(x[:64] for x in sources[0])).init(jax.random.key(0))["params"]
    setups = [("adam", 1e-3, 16), ("momentum", 5e-3, 8), ("rmsprop", 1e-3, 4)]
    return Model(params, losses, sources, setups)


def logistic():
    """The paper's logistic regression on Covertype, whose classes then become equally common."""
    x, y = datasets.read_covertype(folder("covertype"))
    x, y = np.float32((x - x.min(0)) / np.maximum(np.ptp(x, axis=0), 1)), y.astype(np.int32)
    weights = 1 / np.bincount(y)[y]
    even = np.random.default_rng(0).choice(len(y), len(y), p=weights / weights.sum())
    setups = [("sgd", 0.5, 256), ("adam", 0.01, 32), ("momentum", 0.02, 4)]
    return Model(dense(54, int(y.max()) + 1), classify, [(x, y), (x[even], y[even])], setups)


def factorization():
    """Eight factors of MovieLens' 300 most rated films. Twice as many users then rate them."""
    users, films, ratings = datasets.read_movielens(folder("movielens"))
    kept = np.isin(films, np.argsort(-np.bincount(films), kind="stable")[:300])
    pairs = np.stack([np.unique(x[kept], return_inverse=True)[1] for x in (users, films)], axis=1)
    pairs, ratings = pairs.astype(np.int32), np.float32(ratings[kept])
    early = pairs[:, 0] % 2 == 0

    def losses(params, x, y):
        fit = jnp.sum(params["users"][x[:, 0]] * params["films"][x[:, 1]], axis=1)
        return (params["mean"] + fit - y) ** 2

    rng = np.random.default_rng(0)
    left, right = (0.1 * rng.standard_normal((n + 1, 8), np.float32) for n in pairs.max(0))
    params = {"users": left, "films": right, "mean": np.float32(0)}
    setups = [("adam", 0.01, 128), ("sgd", 0.2, 32), ("rmsprop", 3e-3, 16)]
    return Model(params, losses, [(pairs[early], ratings[early]), (pairs, ratings)], setups)


TUNING = {"mlp": mlp, "characters": characters, "regression": regression}
TEST = {
    "transformer": decoder,
    "cnn": convolutional,
    "logistic": logistic,
    "factorization": factorization,
}


class Trainer:
    """Trains one setup of a model, with every choice of a run as data, so that it compiles once."""

    def __init__(self, model, optimizer, rate, batch_size):
        self._model, self._rate, self._batch_size = model, rate, batch_size
        self._optimizer = OPTIMIZERS[optimizer]
        rng = np.random.default_rng(0)
        count = min(len(x) for x, _ in model.sources)
        rows = [rng.permutation(len(x))[:count] for x, _ in model.sources]
        shuffled = [(x[i], y[i]) for (x, y), i in zip(model.sources, rows, strict=True)]
        self._held_out = [x[:1024] for x in shuffled[0]]
        self._data = jax.tree.map(lambda *xs: jnp.stack(xs)[:, 1024:], *shuffled)
        self._scan = jax.jit(self._take_steps)
        self._losses = jax.jit(model.losses)
        params = jax.tree.map(jnp.asarray, model.params)
        self.start = params, self._optimizer.init(params)

    def held_out_loss(self, state):
        return float(np.mean(self._losses(state[0], *self._held_out), dtype=float))

    def train(self, state, first, last, *, seed=0, **plan):
        """The state after steps `first + 1` to `last`, and their losses.

        Each of `plan` is a function of the steps: the `factor` of the learning rate, the data's
        `source`, whether a step is `skipped`, has a `nan` batch, and the `scale` of its poison.
        """
        steps = np.arange(first + 1, last + 1)
        defaults = {"factor": 1.0, "source": 0, "skipped": False, "nan": False, "scale": 0.0}
        columns = {"step": steps}
        for name, default in defaults.items():
            values = plan[name](steps) if name in plan else default
            columns[name] = np.broadcast_to(values, steps.shape).astype(type(default))
        losses = []
        for i in range(0, len(steps), CHUNK):
            chunk = {name: x[i : i + CHUNK] for name, x in columns.items()}
            state, some = self._scan(state, self._data, seed, chunk)
            losses.append(some)
        return state, np.concatenate(losses)

    def _take_steps(self, state, data, seed, chunk):
        def mean_loss(params, x, y, weights):
            return jnp.average(self._model.losses(params, x, y), weights=weights)

        def step(state, now):
            key = jax.random.fold_in(jax.random.key(seed), now["step"])
            rows = jax.random.randint(key, (self._batch_size,), 0, data[0].shape[1])
            batch = *(x[now["source"], rows] for x in data), jnp.ones(self._batch_size)
            batch = faults.poison_batch(now["scale"] > 0, scale=now["scale"])(key, batch)
            batch = faults.nan_batch(now["nan"])(key, batch)
            loss, grads = jax.value_and_grad(mean_loss)(state[0], *batch)
            updates, moments = self._optimizer.update(grads, state[1])
            rate = self._rate * now["factor"] * jnp.minimum(now["step"] / 200, 1)
            new = optax.tree.add_scale(state[0], -rate, updates), moments
            new = optax.tree.where(now["skipped"], state, new)
            return new, jnp.where(now["skipped"], jnp.inf, loss)

        return jax.lax.scan(step, state, chunk)


def fault_free_runs(trainer):
    """The losses of five runs, each with a warm-up of 200 steps and something that is no fault."""
    overflows = np.random.default_rng(0).random(STEPS + 1) < 0.01
    plans = {
        "plain": {},
        "restarted schedule": {"factor": lambda steps: 1 + np.cos(np.pi * (steps % 1000) / 1000)},
        "change of data": {"source": lambda steps: steps > MIDDLE},
        # As under fp16: the first steps overflow until the loss scale has fallen, then one in 100.
        "skipped steps": {"skipped": lambda steps: (steps <= 12) | overflows[steps]},
    }
    for seed, (kind, plan) in enumerate(plans.items(), 1):
        yield kind, trainer.train(trainer.start, 0, STEPS, seed=seed, **plan)[1]

    saved, first = trainer.train(trainer.start, 0, MIDDLE - 100, seed=5)
    state, second = trainer.train(saved, MIDDLE - 100, MIDDLE, seed=5)
    state = jax.jit(faults.lose_blocks(1 / 2, saved))(jax.random.key(0), state)
    third = trainer.train(state, MIDDLE, STEPS, seed=5)[1]
    yield "approximate recovery", np.concatenate([first, second, third])


def faulty_runs(trainer, state):
    """The kind, the last state and the losses of 20 runs, each of which has a fault at once."""

    def follow(state, **plan):
        return trainer.train(state, MIDDLE, MIDDLE + FOLLOWED, **plan)

    def lasting(length, value):
        return lambda steps: np.where(steps <= MIDDLE + length, value, 0)

    flip = jax.jit(faults.flip_bits(bits=range(23, 31)))
    for n, count in enumerate([1, 4, 4, 16, 16, 64]):
        damaged = state
        for key in jax.random.split(jax.random.key(n), count):
            damaged = flip(key, damaged)
        yield "flipped exponent bits", *follow(damaged)
    for length in 1, 5:
        yield "NaN batches", *follow(state, nan=lasting(length, True))
    for length, scale in itertools.product([1, 10, 50], [10, 1000]):
        yield "poisoned batches", *follow(state, scale=lasting(length, scale))
    for factor, ramp in itertools.product([10, 100, 1000], [1, 300]):
        rising = lambda steps: factor ** np.minimum((steps - MIDDLE) / ramp, 1)  # noqa: B023, E731
        yield "learning rate too high", *follow(state, factor=rising)


def train_all(model):
    """A record of each run, with its `losses`. Those of faults say how much harm was done."""
    for setup in model.setups:
        trainer = Trainer(model, *setup)
        for kind, losses in fault_free_runs(trainer):
            yield {"setup": setup, "kind": kind, "losses": losses.tolist()}
        state, before = trainer.train(trainer.start, 0, MIDDLE)
        ends = [
            trainer.held_out_loss(trainer.train(state, MIDDLE, MIDDLE + FOLLOWED, seed=seed)[0])
            for seed in range(NUM_SEEDS)
        ]
        progress = trainer.held_out_loss(trainer.start) - np.mean(ends)
        for kind, last, losses in faulty_runs(trainer, state):
            end = np.nan_to_num(trainer.held_out_loss(last), nan=np.inf, posinf=np.inf)
            yield {
                "setup": setup,
                "kind": kind,
                "losses": [*before.tolist(), *losses.tolist()],
                "harmful": bool(end > max(ends) + np.ptp(ends)),
                "progress_lost": float((end - np.mean(ends)) / progress),
            }


def records(name, cache):
    path = cache and cache / f"{name}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    found = list(train_all((TUNING | TEST)[name]()))
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return found


def watch(detector, losses):
    """The verdict after each step, as two arrays."""
    state, verdicts = detector.init(), []
    for step, loss in enumerate(losses, 1):
        state, verdict = detector.update(state, step, loss)
        verdicts.append(verdict)
    return np.array(verdicts).T


def false_alarms(name, runs):
    health = [run["health"] for run in runs]
    alarms = sum(x[-1] == faults.Health.DIVERGED for x in health)
    suspect = np.mean(np.concatenate(health) == faults.Health.SUSPECT)
    since = np.array([run["since"] for run in runs])
    longest = np.max(np.arange(1, STEPS + 1) - since + 1, where=since > 0, initial=0)
    return name, f"{len(runs) * STEPS:,}", alarms, f"{suspect:.1%}", longest


def detections(name, runs):
    def found(runs):
        return [run for run in runs if run["health"][-1] == faults.Health.DIVERGED]

    def share(runs):
        return f"{len(found(runs))} of {len(runs)}"

    harmful = [run for run in runs if run["harmful"]]
    severe = [run for run in harmful if run["progress_lost"] > 1 / 2]
    harmless = [run for run in runs if not run["harmful"]]
    delays = [
        np.argmax(run["health"] == faults.Health.DIVERGED) + 1 - MIDDLE for run in found(harmful)
    ]
    dated = sum(run["since"][-1] <= MIDDLE + 10 for run in found(harmful))
    delay = f"{np.median(delays):.0f}" if delays else "-"
    return name, share(harmful), share(severe), share(harmless), delay, dated


def cost(detector, losses, size):
    """Microseconds of processor time for a value, when `update` gets `size` of them at once."""
    steps, losses = np.arange(len(losses)), np.float32(losses)
    state, begin = detector.init(), time.process_time()
    for i in range(0, len(losses), size):
        state, _ = detector.update(state, steps[i : i + size], losses[i : i + size])
    return f"{(time.process_time() - begin) / len(losses) * 1e6:.1f}"


def grouped(runs, *fields):
    for field in fields:
        for name in dict.fromkeys(run[field] for run in runs):
            yield name, [run for run in runs if run[field] == name]
    yield "**all**", runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="use the models that chose defaults")
    parser.add_argument("--only", choices=TUNING | TEST, nargs="+")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the losses for next time")
    args = parser.parse_args()
    shakespeare()  # Says what to do if there are no data.
    detector, runs = faults.detect_divergence(), []
    for name in args.only or (TUNING if args.tuning else TEST):
        for run in records(name, args.cache):
            health, since = watch(detector, run["losses"])
            runs.append(run | {"model": name, "health": health, "since": since})
    fault_free = [run for run in runs if "harmful" not in run]
    faulty = [run for run in runs if "harmful" in run]
    table(
        ["Fault-free runs", "Steps", "False alarms", "Steps suspect", "Longest suspicion"],
        itertools.starmap(false_alarms, grouped(fault_free, "model", "kind")),
    )
    table(
        ["Faults", "Harmful, found", "Of those that undo over half", "Harmless, found",
         "Median steps to the verdict", "Dated within 10 steps"],
        itertools.starmap(detections, grouped(faulty, "model", "kind")),
    )  # fmt: skip
    table(
        ["Values at a time", "Microseconds a value, on the host"],
        ((size, cost(detector, fault_free[0]["losses"], size)) for size in (1, 10, 100)),
    )


if __name__ == "__main__":
    main()
