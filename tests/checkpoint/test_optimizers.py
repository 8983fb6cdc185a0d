"""No policy lets a recovery blow up an optimizer's next step, whatever its leaves are called.

`benchmarks/safety.py` runs the first test for all optimizers.
"""

import itertools

import jax
import numpy as np
import optimizers
import pytest
from states import make_mesh, normal, put

import perturbax as px
from perturbax.checkpoint import delta, priority, random, round_robin

ALWAYS = "flatten", "adamax", "contrib.dadapt_adamw", "contrib.cocob", "in one list", "by rows"
SETTINGS = list(itertools.product(optimizers.DECAYS, optimizers.DTYPES))
STALE = {
    "priority": priority(1 / 4),
    "priority-rows": priority(1 / 4, scope="global", reference="copy", blocks="row"),
    "round-robin": round_robin(1 / 5),
    "random": random(1 / 4),
    "delta": delta(8, fraction=1 / 4),
}


@pytest.mark.parametrize("n", range(12))
def test_the_next_update_is_at_most_twice_the_true_one(n):
    b2, dtype = SETTINGS[0 if n < len(ALWAYS) else n % len(SETTINGS)]
    sample = np.random.default_rng(0).permutation(sorted(optimizers.optimizers(b2)))
    name = [*ALWAYS, *sample][n]
    for kind, states, following in optimizers.trial(name, b2, dtype):
        assert optimizers.growth(delta(2), states, following) <= 2, (name, kind)


def layouts(m, v, w):
    """Ways to keep two layers' weights and moments, given as lists."""
    named = lambda xs: dict(zip("ab", xs, strict=True))  # noqa: E731
    return {
        "unnamed": {"x": named(w), "y": named(m), "z": named(v)},
        "flat": [*v, *w, *m],
        "pairs": {"params": w, "opt_state": list(zip(m, v, strict=True))},
        "one named": {"params": named(w), "first": named(m), "nu": named(v)},
        "under the model": {"params": {"w": w, "mu": m, "nu": v}},
        "by layer": {"params": named(w), "opt": named([{"m": a, "v": b} for a, b in zip(m, v)])},  # noqa: B905
    }


@pytest.mark.parametrize(
    ("policy", "layout"),
    [*zip([*STALE, "priority"], layouts("mm", "vv", "ww"), strict=True), ("priority", "flat")],
)
def test_one_moment_is_never_restored_without_the_other(policy, layout):
    mesh = make_mesh((2, 1))

    def state(step):
        sizes = np.exp(2 * normal(step, 6, 32, 1)).astype(np.float32)
        w, m, v = (sizes * normal(step + 9, 6, 32, 256)).reshape(3, 2, 32, 256)
        parts = [put(x, mesh, "x") for x in m], [put(x**2 / 1e6, mesh) for x in v]
        return layouts(*parts, [put(x, mesh, "x") for x in w])[layout]

    names = jax.tree.leaves(layouts(*([f"{x}0", f"{x}1"] for x in "mvw"))[layout])
    states = {step: state(step) for step in range(3)}
    before = states[0]
    for _, saved in optimizers.follow(STALE[policy], states):
        pairs = zip(jax.tree.leaves(saved), jax.tree.leaves(before), strict=True)
        rows = [(np.asarray(a) != np.asarray(b)).any(axis=1) for a, b in pairs]
        moved, before = dict(zip(names, rows, strict=True)), saved
        np.testing.assert_array_equal([moved["m0"], moved["m1"]], [moved["v0"], moved["v1"]])
        assert 0.15 < np.mean(rows) < 0.4 and moved["m0"].any()


@pytest.mark.parametrize("policy", ["priority", "round-robin"])
def test_the_moments_of_a_flattened_optimizer_stay_together(policy):
    (_, states, _), _ = optimizers.trial("flatten", 0.95, "float32")
    first = next(iter(states.values()))["slots"][0]
    for _, saved in optimizers.follow(STALE[policy], states):
        mu, nu = saved["slots"][0].mu != first.mu, saved["slots"][0].nu != first.nu
        np.testing.assert_array_equal(*(x.reshape(-1, 256).any(axis=1) for x in (mu, nu)))


def test_layers_that_cannot_be_divisors_are_ranked_apart():
    old = {name: normal(n, 8, 256) for n, name in enumerate("abcd")} | {
        "e": np.zeros((8, 256), "f4")
    }
    new = old | {"c": old["c"] + 1}
    ((_, saved),) = optimizers.follow(priority(1 / 5), {0: old, 1: new})
    np.testing.assert_array_equal(saved["c"], new["c"])


def test_unnamed_moments_are_lost_together():
    mesh, w = make_mesh(), normal(0, 8, 8)
    lost = px.layout.lost_devices([put(w, mesh, "x"), put(w * w, mesh)], mesh.devices[0])
    assert lost[0].ravel().tolist() == lost[1].ravel().tolist() == [True, False, False, False]
