"""Random sequences of calls get the same answers from `px.Checkpointer` as from Orbax's class."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import perturbax as px

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
saving, keeping = ocp.training.save_decision_policies, ocp.training.preservation_policies
errors = ocp.training.errors
# What a caller may catch, the most particular first.
KINDS = errors.StepNotFoundError, errors.StepAlreadyExistsError, NotImplementedError, KeyError
KINDS += TypeError, ValueError

DECISIONS = [
    None,
    saving.FixedIntervalPolicy(2),
    saving.AnySavePolicy([saving.InitialSavePolicy(), saving.FixedIntervalPolicy(3)]),
    saving.ContinuousCheckpointingPolicy(target_interval_steps=4),
    saving.ContinuousCheckpointingPolicy(minimum_interval_secs=3600),
    saving.SpecificStepsPolicy({1, 2, 3, 5, 8, 13, 21}),
]
PRESERVATIONS = [
    None,
    keeping.LatestN(2),
    keeping.BestN(get_metric_fn=lambda m: m["score"], n=2),
    keeping.EveryNSteps(3),
    keeping.BestN(get_metric_fn=lambda m: m["score"], n=1, keep_checkpoints_without_metrics=False),
    keeping.LatestN(1),
]


def tree(n):
    return {"w": jnp.arange(4.0) + n, "more": [n, f"text {n}"]}


def plain(x):
    """A result in a form that compares by type and by value."""
    if isinstance(x, ocp.training.CheckpointMetadata):
        return plain([x.step, x.metrics, x.custom_metadata, x.metadata])
    if isinstance(x, dict):
        return {key: plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return type(x)(map(plain, x))
    if isinstance(x, jax.Array | np.ndarray):
        return isinstance(x, jax.Array), x.dtype.name, x.tolist()
    return (x.shape, x.dtype) if hasattr(x, "shape") else (type(x), x)


def answer(call, checkpointer):
    try:
        return plain(call(checkpointer))
    except KINDS as error:
        return next(kind for kind in KINDS if isinstance(error, kind))


def draw_call(rng, steps):
    """A description, and a function of a checkpointer that has these `steps`."""
    last, n = max(steps, default=0), rng.randrange(100)
    new = rng.choice([last + 1] * 4 + [last + 2, last + 3, last, rng.randint(0, last)])
    old = rng.choice([None, None, last + 1, *steps])
    options = {"force": rng.random() < 0.35, "overwrite": rng.random() < 0.3}
    options |= {"metrics": rng.choice([None, {"score": n}, {"score": -n, "by": "me"}])}
    options |= {"custom_metadata": rng.choice([None, {"n": (n, n)}])}
    items = rng.choice([{"state": tree(n), "ema": tree(-n)}, {"model": tree(n)}])
    abstract = rng.choice([None, tree(0), tree(0), {"w": jnp.zeros(4)}, {"absent": 0}])
    wanted = rng.choice([None, {"ema": abstract}, {"state": None, "ema": tree(0)}])
    context = ocp.Context()
    context.pytree.loading.partial_load = rng.random() < 0.5

    def save_async(c):  # Orbax adds the metrics to the dictionary, so each call gets a copy.
        response = c.save_checkpointables_async(new, {**items}, **options)
        return response and response.result()

    def load(c):
        with context:
            return c.load(old, abstract)

    calls = {
        "save": (5, lambda c: c.save(new, tree(n), **options)),
        "save_checkpointables": (2, lambda c: c.save_checkpointables(new, {**items}, **options)),
        "save_async": (2, save_async),
        "should_save": (3, lambda c: c.should_save(new)),
        "load": (3, load),
        "load_checkpointables": (2, lambda c: c.load_checkpointables(old, wanted)),
        "metadata": (1, lambda c: c.metadata(old)),
        "checkpointables_metadata": (1, lambda c: c.checkpointables_metadata(old)),
        "root_metadata": (1, lambda c: c.root_metadata().custom_metadata),
        "delete": (2, lambda c: c.delete(last if old is None else old, missing_ok=n > 50)),
        "reload": (1, lambda c: c.reload()),
    }
    (name,) = rng.choices(list(calls), [weight for weight, _ in calls.values()])
    return (name, new, old, options), calls[name][1]


def compare(folder, seed, num_jobs=3, num_calls=9):
    """With an odd seed, the first job in our directory is Orbax's too."""
    rng, seen = random.Random(seed), []
    decision, policy = DECISIONS[seed % len(DECISIONS)], rng.choice(PRESERVATIONS)
    for job in range(num_jobs):
        options = {"save_decision_policy": decision, "custom_metadata": {"job": job}}
        options |= {"preservation_policy": policy}
        if job == 0 and seed % 2:
            ours = ocp.training.Checkpointer(folder / "ours", **options)
        else:
            ours = px.Checkpointer(folder / "ours", **options)
        with ours, ocp.training.Checkpointer(folder / "theirs", **options) as theirs:
            for _ in range(num_calls):
                listed = [plain(each.checkpoints) for each in (ours, theirs)]
                assert listed[0] == listed[1], [*seen, *listed]
                assert plain(ours.latest) == plain(theirs.latest), seen
                description, call = draw_call(rng, [each.step for each in theirs.checkpoints])
                seen.append((job, *description, expected := answer(call, theirs)))
                assert answer(call, ours) == expected, seen
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_get_orbaxs_answers(tmp_path, seed):
    seen = compare(tmp_path, seed)
    assert any(name.startswith("save") and result == (bool, True) for _, name, *_, result in seen)
