"""Which blocks each policy saves, against NumPy."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from states import make_mesh, normal, put

from perturbax.checkpoint import apply, delta, priority, random, round_robin

ROWS = 64
OLD = normal(0, ROWS, 256)


def saved_rows(policy, new, spec=(), old=OLD, steps=1):
    """Which rows each of some patches changes."""
    mesh = make_mesh()
    saved, new = put(old, mesh, *spec), put(new, mesh, *spec)
    carry, found = policy.init(saved), []
    for _ in range(steps):
        carry, patch = policy.update(carry, new)
        after = np.asarray(apply(saved, patch))
        found.append(np.flatnonzero((after != old).any(axis=1)).tolist())
    return found if steps > 1 else found[0]


def moved(seed, spread=1.0):
    sizes = spread ** np.random.default_rng(seed).permutation(ROWS)
    return OLD + (1e-2 * sizes[:, None] * normal(seed + 1, ROWS, 256)).astype(np.float32)


def top(scores, k):
    return sorted(np.argsort(-scores, kind="stable")[:k].tolist())


@hypothesis.given(seed=st.integers(0, 2**20))
@pytest.mark.parametrize("spec", [("x", "y"), ("y",)])
@pytest.mark.parametrize(
    "make",
    [lambda f, **k: priority(f, reference="copy", **k), lambda f, **k: delta(8, fraction=f, **k)],
    ids=["priority", "delta"],
)
def test_global_ranking_takes_the_furthest_rows(seed, spec, make):
    new = moved(seed)
    distances = ((new.astype(float) - OLD) ** 2).sum(axis=1)
    assert saved_rows(make(0.1, scope="global", blocks="row"), new, spec) == top(distances, 7)


@hypothesis.given(seed=st.integers(0, 2**20))
def test_ranking_per_device_takes_each_shards_furthest(seed):
    new = moved(seed)
    distances = ((new.astype(float) - OLD) ** 2).sum(axis=1).reshape(4, 16)
    expected = [16 * n + row for n in range(4) for row in top(distances[n], 4)]
    assert saved_rows(priority(1 / 4, reference="copy"), new, ("x",)) == expected


@hypothesis.given(seed=st.integers(0, 2**20))
def test_projections_catch_nearly_as_much_as_the_copy(seed):
    new = moved(seed, spread=1.1)
    distances = ((new.astype(float) - OLD) ** 2).sum(axis=1)
    rows = saved_rows(priority(1 / 4), new)
    assert len(rows) == 16
    assert distances[rows].sum() > 0.9 * distances[top(distances, 16)].sum()


@pytest.mark.parametrize("scope", ["device", "global"])
def test_equal_distances_still_fill_exactly_the_share(scope):
    zeros = np.zeros_like(OLD)
    policy = priority(0.3, scope=scope, reference="copy")
    assert len(saved_rows(policy, zeros + 1, ("x",), zeros)) == 20


@pytest.mark.parametrize("reference", ["copy", "projection"])
def test_infinite_masks_and_large_halves_do_not_take_the_places(reference):
    old = (1000 * OLD).astype(np.float16)
    old[:, :9] = -np.inf
    new = old.copy()
    new[:8, 9:] += np.float16(400)
    new[40, 9:] += np.float16(30_000)
    assert saved_rows(priority(1 / 64, reference=reference), new, old=old) == [40]


def test_a_distance_of_the_users():
    def least(path, new, old):
        assert path == ""
        return -jnp.abs(new - old).max(axis=1)

    new = moved(0, spread=1.1)
    policy = priority(1 / 8, reference="copy", distance=least)
    assert saved_rows(policy, new) == top(-np.abs(new - OLD).max(axis=1), 8)


def test_round_robin_takes_turns():
    turns = saved_rows(round_robin(3 / 8), OLD + 1, steps=3)
    assert turns == [[*range(24)], [*range(24, 48)], [*range(8), *range(48, 64)]]


def test_random_draws_evenly_and_anew_for_each_device_and_patch():
    draws = saved_rows(random(1 / 4), OLD + 1, ("x",), steps=60)
    assert all(np.bincount(np.array(rows) // 16).tolist() == [4] * 4 for rows in draws)
    assert len({tuple(rows) for rows in draws}) == 60
    assert any(rows[:4] != [row - 16 for row in rows[4:8]] for rows in draws)
    counts = np.bincount(np.ravel(draws), minlength=ROWS)  # Binomial: 15, give or take 3.4.
    assert counts.min() >= 3 and counts.max() <= 28


def test_blocks_of_several_leaves_compete_and_take_their_followers():
    old = {"a": OLD[:4], "b": OLD[4:8, :5], "labels": np.zeros((4, 3), np.int32)}
    new = jax.tree.map(lambda x: x + 1, old)
    new["a"][1] += 9
    new["b"][2] += 99
    ties = {"['labels']": "['b']"}
    policy = priority(1 / 4, reference="copy", blocks="row", ties=ties, exact_below=0)
    saved = apply(old, policy.update(policy.init(old), new)[1])
    changed = {k: np.flatnonzero((saved[k] != old[k]).any(axis=1)).tolist() for k in old}
    assert changed == {"a": [1], "b": [2], "labels": [2]}


def test_the_carry_is_small():
    state = {"w": jnp.zeros((512, 1024))}
    size = lambda policy: sum(x.nbytes for x in jax.tree.leaves(policy.init(state))) / 2**21  # noqa: E731
    assert size(priority(1 / 8)) == pytest.approx(4 / 256, abs=1e-4)
    assert size(delta(2)) == pytest.approx(1, abs=1e-4)
