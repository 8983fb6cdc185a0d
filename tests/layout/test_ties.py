import jax
import numpy as np
import optax
import pytest

import perturbax as px
from perturbax.layout.leaves import describe
from perturbax.layout.ties import find_ties

W = np.zeros((32, 32), np.float32)
PARAMS = {"a": {"kernel": W}, "v": {"kernel": W}, "deep": {"a": {"kernel": W}}}


def ties(state, override=None):
    leaves = describe(state)
    leaders = find_ties(state, leaves, override).leaders
    return {leaves[follower].path: leaves[leader].path for follower, leader in leaders.items()}


@pytest.mark.parametrize(
    ("state", "root", "count"),
    [
        ({"params": PARAMS, "opt_state": optax.adamw(0.1).init(PARAMS)}, "['params']", 2),
        ((PARAMS, optax.sgd(0.1, 0.9).init(PARAMS)), "[0]", 1),
        ((PARAMS, optax.MultiSteps(optax.adam(0.1), 2).init(PARAMS)), "[0]", 3),
        ({"weights": PARAMS, "m": PARAMS, "v": PARAMS}, "['weights']", 2),
        (PARAMS | {"v": None}, "", 0),  # Like layers are not each other's optimizer.
    ],
)
def test_each_optimizer_leaf_follows_its_own_parameter(state, root, count):
    found = {f: leader for f, leader in ties(state).items() if "kernel" in f}
    assert len(found) == 3 * count
    for follower, leader in found.items():
        assert leader.startswith(root) and follower.endswith(leader.removeprefix(root))
        assert ("deep" in follower) == ("deep" in leader)


def test_an_nnx_model_and_optimizer(nnx):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    found = ties(nnx.state((model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))))
    assert sorted(found.values()) == ["[0]['bias'].value"] * 2 + ["[0]['kernel'].value"] * 2


def test_two_models_keep_their_own_optimizers():
    adam = optax.adam(0.1).init({"w": W})
    found = ties({"critic": {"w": W}, "critic_opt": adam, "actor": {"w": W}, "actor_opt": adam})
    assert len(found) == 4 and all(f[:6] == leader[:6] for f, leader in found.items())


def test_adafactors_statistics_go_whole_into_every_patch():
    params = {"w": np.zeros((1024, 512), np.float32)}
    old = {"params": params, "opt": optax.adafactor(0.1).init(params)}
    new = jax.tree.map(lambda x: x + 1, old)
    policy = px.checkpoint.priority(1 / 100)
    saved = px.checkpoint.apply(old, policy.update(policy.init(old), new)[1])
    assert np.all(saved["opt"][0].v_row["w"] == 1) and np.all(saved["opt"][0].v_col["w"] == 1)


def test_overrides():
    state = {"params": W, "mu": W, "nu": W, "other": W}
    assert ties(state, {"['nu']": None, "['other']": "['mu']"}) == {
        "['mu']": "['params']",
        "['other']": "['params']",
    }
    assert ties(state, lambda path: None) == {}
    with pytest.raises(px.InputError, match="names 'mu', which is not a leaf"):
        ties(state, {"mu": None})
    with pytest.raises(px.InputError, match="circle"):
        ties(state, {"['params']": "['mu']"})
    with pytest.raises(px.InputError, match=r"state\['b'\] of shape \(16, 32\) cannot be tied"):
        px.checkpoint.random(0.5, ties={"['b']": "['a']"}).init({"a": W, "b": W[:16]})
