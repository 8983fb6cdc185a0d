"""Hand-written moments that no tie can hold are kept exactly, and ordinary models are not."""

import itertools

import jax
import numpy as np
import optax
import pytest
from states import make_mesh, normal, put

import perturbax as px
from perturbax.checkpoint import apply, delta, priority, round_robin
from perturbax.checkpoint.block_map import map_blocks
from perturbax.checkpoint.policy import settings_of


def z(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def model(*widths):
    pairs = enumerate(itertools.pairwise(widths))
    return {f"layer{n}": {"kernel": z(a, b), "bias": z(b)} for n, (a, b) in pairs}


def cut_paths(policy, state):
    """The leaves that are not kept exactly."""
    found = map_blocks(settings_of(policy), state)
    return {x.path for i, x in enumerate(found.leaves) if i not in found.whole}


W, NET = z(300, 260), model(256, 512, 512, 512, 1)
each = lambda f: jax.tree.map(f, NET)  # noqa: E731
UNTIED = {
    "rows": [W, W, z(300)],
    "rows, axes kept": {"a": W, "b": W, "c": z(300, 1)},
    "rows and columns": {"p": {"w": W}, "s": [{"w": W}, {"w": z(300)}, {"w": z(260)}]},
    "rows of a model": (NET, NET, each(lambda x: z(len(x)))),
    "rows, named": {"params": NET, "opt_state": [NET, each(lambda x: x[..., :1])]},
    "rows, one named": {"params": {"w": W}, "first": {"w": W}, "nu": {"w": z(300)}},
    "rows, by layer": [{"w": W, "m": W, "v": z(300)}] * 3,
    "one for each leaf": (NET, NET, each(lambda x: z())),
    "complex": [z(300, 2, dtype=np.complex64)] * 2 + [z(300, 2)],
}
TABLE = {"weight": z(300, 256)}
LAYER = {"norm": {"weight": z(256)}, "query": {"weight": z(256, 256)}}
STACKED = {
    "first": lambda m, v: np.stack([m, v]),
    "last": lambda m, v: np.stack([m, v], -1),
    "joined": lambda m, v: np.concatenate([m, v], 1),
    "flat": lambda m, v: np.concatenate([m, v], None),
}


@pytest.mark.parametrize("name", UNTIED)
def test_moments_of_different_shapes_are_kept_exactly(name):
    # A bias may have moments of its own shape, and is then tied to them.
    assert {x for x in cut_paths(priority(1 / 8), UNTIED[name]) if "bias" not in x} == set()
    assert cut_paths(delta(2), UNTIED[name])  # Its bound on each value is enough.


@pytest.mark.parametrize("policy", [delta(2), round_robin(1 / 2)], ids=["delta", "round-robin"])
@pytest.mark.parametrize("stack", STACKED.values(), ids=STACKED)
def test_moments_in_one_leaf_are_kept_exactly(policy, stack):
    def state(step):
        g = normal(step, 20, 30) / 100
        return {"x": {"w": g}, "y": {"w": stack(g, g * g)}}

    saved = apply(state(0), policy.update(policy.init(state(0)), state(1))[1])
    np.testing.assert_array_equal(saved["y"]["w"], state(1)["y"]["w"])
    assert not np.array_equal(saved["x"]["w"], state(1)["x"]["w"])


def test_delta_codes_stacked_moments_that_share_no_tile():
    assert cut_paths(delta(2), [z(32, 64), z(2, 32, 64)]) == {"[0]", "[1]"}


def test_moments_that_are_split_differently_are_kept_exactly(caplog):
    mesh, w = make_mesh(), z(32, 32)
    state = {"w": put(w, mesh, "x"), "first": put(w, mesh, "x"), "second": put(w, mesh, None, "x")}
    assert cut_paths(priority(1 / 8), state) == set()
    assert "name them in `ties=`" in caplog.text
    assert len(cut_paths(priority(1 / 8, ties=lambda path: None), state)) == 3


@pytest.mark.parametrize("policy", [priority(1 / 8), delta(2)], ids=["priority", "delta"])
@pytest.mark.parametrize(
    "state",
    [
        model(256, 512, 512, 512, 300),
        model(256, 512, 512),
        model(512, 512, 512),
        {"norm": {"weight": z(256)}, "layers": [LAYER] * 3, "in": TABLE, "out": TABLE},
        (NET, NET, NET),
        jax.tree.leaves((NET, NET, NET)),
        {"params": NET, "mu": NET, "nu": NET},
        {"params": NET, "ema": NET, "opt": jax.eval_shape(optax.adam(1).init, NET)},
    ],
)
def test_no_large_leaf_of_an_ordinary_state_is(policy, state):
    assert len(cut_paths(policy, state)) == sum(x.size >= 256 for x in jax.tree.leaves(state))


def test_a_moment_per_column_is_lost_with_its_partner():
    mesh, w = make_mesh(), normal(0, 8, 6)
    state = [put(w, mesh, "x"), put(w, mesh, "x"), put((w * w).mean(0), mesh)]
    assert all(mask.all() for mask in px.layout.lost_devices(state, mesh.devices[0]))
    for last in put((w * w).mean(1), mesh, "x"), put(w.mean(0), mesh):  # Lost alike, or a bias.
        lost = px.layout.lost_devices([*state[:2], last], mesh.devices[0])
        assert lost[0].ravel().tolist() == [True, False, False, False]
