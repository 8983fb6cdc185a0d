"""Bytes and time of a `lossless()` patch, beside Orbax's save of the same state.

    python benchmarks/lossless.py [--megabytes 256]

Each state is trained by Optax on random gradients, with a save after every 4 steps. Times run from
the call of `save` until all is written, and are medians of 3 after one that is not counted. What
changed is counted in blocks of 256 values. A second table has `delta(2)` on a mostly frozen state.
"""

import argparse
import functools

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import perturbax as px
from perturbax.experiments.results import size_on_disk

NUM_LEAVES, STEPS_APART, NUM_SAVES = 20, 4, 4


def layers(megabytes, dtype="float32", count=NUM_LEAVES):
    rows = int(megabytes * 2**10 / count / jnp.dtype(dtype).itemsize)
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal((rows, 1024), "f4") / 50, dtype) for _ in range(count)]


def cases(megabytes):
    """Each one's name, a function that makes its frozen and trained weights, its optimizer, and the
    share of rows that has a gradient at a step.
    """
    size, adamw = functools.partial(layers, megabytes), optax.adamw(1e-3)
    yield "5% of the leaves change", lambda: (size()[1:], size()[:1]), optax.sgd(1e-3), 1
    lora = lambda: (layers(0.97 * megabytes, "bfloat16"), layers(0.01 * megabytes))  # noqa: E731
    yield "LoRA: frozen bfloat16, 3% under AdamW", lora, adamw, 1
    table = lambda share: lambda: ([], layers(share * megabytes, count=2))  # noqa: E731
    yield "A table, 1% of its rows a step, Adagrad", table(1 / 2), optax.adagrad(1e-2), 0.01
    yield "The same under AdamW", table(1 / 3), adamw, 0.01
    yield "bfloat16 weights, SGD at 1e-6", lambda: ([], size("bfloat16")), optax.sgd(1e-6), 1
    yield "Dense AdamW", lambda: ([], layers(megabytes / 3)), adamw, 1


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(tx, rate, w, slots, noise, n):
    is_seen = jax.random.uniform(jax.random.key(n), (len(w), 1)) < rate
    grads = jnp.where(is_seen, jnp.roll(noise, 7 * n + 1, 1), 0)
    updates, slots = tx.update(grads, slots, w)
    return optax.apply_updates(w, updates), slots


def changed_bytes(new, old):
    total = 0
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if a is not b and a.ndim:
            a, b = (np.asarray(x).view(f"u{x.itemsize}").reshape(-1, 256) for x in (a, b))
            total += (a != b).any(axis=1).sum() * a[0].nbytes
    return total


def measure(name, make, tx, rate):
    frozen, weights = make()
    noise, state = 50 * weights[0][::-1], [frozen, [(w, tx.init(w)) for w in weights]]
    total, rows = sum(x.nbytes for x in jax.tree.leaves(state)), []
    options = {"full_every": common.NEVER, "policy": px.checkpoint.lossless(), "patch_every": 1}
    with (
        common.scratch() as folder,
        common.Killed(folder / "ours", **options) as ours,
        ocp.CheckpointManager(folder / "orbax") as plain,
    ):
        ours.save(0, state)
        ours.wait()
        for n in range(1, NUM_SAVES + 1):
            old, trained, before = state, state[1], ours.metrics["patch/bytes"]
            for i in range(STEPS_APART * n, STEPS_APART * (n + 1)):
                trained = [step(tx, rate, *each, noise, i) for each in trained]
            state = jax.block_until_ready([frozen, trained])
            patch = common.seconds(functools.partial(ours.save, n, state), ours.wait)
            save = functools.partial(plain.save, n, args=ocp.args.StandardSave(state))
            full = common.seconds(save, plain.wait_until_finished)
            sizes = ours.metrics["patch/bytes"] - before, size_on_disk(folder / "orbax" / str(n))
            rows.append((changed_bytes(state, old), *sizes, patch, full))
    changed, size, orbax, patch, full = np.median(rows[1:], axis=0)
    shares = (f"{x / total:.1%}" for x in (changed, size, orbax))
    return [
        name,
        *shares,
        f"{size / changed:.2f}",
        f"{patch:.2f}",
        f"{full:.2f}",
        f"{patch / full:.2f}",
    ]


def mostly_frozen(megabytes, has_moments):
    """The sizes of a chain's `delta(2)` patches, 8 steps apart, if 5% of the weights train."""
    tx, (weights, *frozen) = optax.adamw(1e-3), layers(megabytes / 3)
    frozen = [(w, tx.init(w) if has_moments else None) for w in frozen]
    trained, sizes = (weights, tx.init(weights)), []
    total = sum(x.nbytes for x in jax.tree.leaves([frozen, trained]))
    options = {"full_every": common.NEVER, "policy": px.checkpoint.delta(2), "patch_every": 8}
    with common.scratch() as folder, common.Killed(folder, **options) as manager:
        for n in range(49 * 8):
            if n % 8 == 0:
                manager.save(n, [frozen, trained])
                manager.wait()
                sizes.append(manager.metrics["patch/bytes"])
            trained = step(tx, 1, *trained, jax.random.normal(jax.random.key(n), weights.shape), n)
    shares = np.diff(sizes) / total
    name = "Every weight has moments" if has_moments else "Only trained weights have moments"
    return [name, *(f"{x:.2%}" for x in (np.mean(shares), shares.min(), shares.max()))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    megabytes = parser.parse_args().megabytes
    common.start()
    header = ["Changed", "Patch", "Orbax", "Patch over changed", "Patch, s", "Orbax, s", "Ratio"]
    common.table([f"{megabytes} MB", *header], (measure(*case) for case in cases(megabytes)))
    header = ["delta(2), 95% frozen", "Mean of 48 patches", "Least", "Most"]
    common.table(header, (mostly_frozen(megabytes, x) for x in (True, False)))


if __name__ == "__main__":
    main()
