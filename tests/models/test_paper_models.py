"""Each of the first paper's models against a plain reference."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from perturbax import InputError, checkpoint, faults
from perturbax.models import cnn, lda
from perturbax.models.factorization import Factorization
from perturbax.models.logistic import Logistic
from perturbax.models.quadratic import Quadratic

KEY = jax.random.key(0)


def test_a_quadratic_contracts_at_its_rate():
    model = Quadratic(jnp.full(4, 2.0), jnp.arange(4.0), 0.1)
    state = model.step(KEY, model.init(KEY))
    assert (model.rate, model.error(state), model.loss(state)) == pytest.approx(
        (0.8, 0.8, 0.64), 1e-5
    )


def test_logistic_epoch_and_loss():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(25, 4)), rng.integers(3, size=25)
    model = Logistic.from_data(x, y, batch_size=10, learning_rate=0.05)
    w = np.zeros((4, 3))
    for rows in slice(10), slice(10, 20), slice(20, 25):
        w -= 0.05 * x[rows].T @ (scipy.special.softmax(x[rows] @ w, axis=1) - np.eye(3)[y[rows]])
    state = model.step(KEY, model.init(KEY))
    np.testing.assert_allclose(state, w, atol=1e-6)
    expected = -scipy.special.log_softmax(x @ w, axis=1)[np.arange(25), y].sum()
    assert model.loss(state) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("density", [0.12, 0.7])
def test_factorization_solves_each_rows_ridge_regression(density):
    rng = np.random.default_rng(0)
    rated = rng.random((20, 15)) < density
    rated[3], rated[-1, -1] = False, True
    values = rng.uniform(1, 5, rated.shape)
    model = Factorization.from_data(*np.nonzero(rated), values[rated], rank=3, ridge=0.5)

    def fit(other, rated, values):
        rows = [(other[seen], row[seen]) for seen, row in zip(rated, values, strict=True)]
        return np.array([np.linalg.solve(a.T @ a + 0.5 * np.eye(3), a.T @ b) for a, b in rows])

    start = jax.jit(model.init)(KEY)
    left = fit(np.asarray(start["right"], float), rated, values)
    right = fit(left, rated.T, values.T)
    state = jax.jit(model.step)(KEY, start)
    np.testing.assert_allclose(state["left"], left, atol=1e-3)
    np.testing.assert_allclose(state["right"], right, atol=1e-3)
    expected = (
        np.sum((left @ right.T - values)[rated] ** 2) + (np.sum(left**2) + np.sum(right**2)) / 2
    )
    assert jax.jit(model.loss)(state) == pytest.approx(expected, rel=1e-4)


def test_lda_samples_the_exact_posterior():
    """Five tokens and two topics, so that every assignment's probability can be listed."""
    owners, words = [0, 0, 0, 1, 1], [0, 0, 1, 1, 2]
    model = lda.Lda.from_data(
        [np.array(words[:3]), np.array(words[3:])], num_topics=2, alpha=0.5, beta=0.3
    )

    def probability(topics):
        """By the chain rule: Pólya urns for each document and each topic."""
        by_document, by_topic, p = np.full((2, 2), 0.5), np.full((2, 3), 0.3), 1.0
        for d, w, k in zip(owners, words, topics, strict=True):
            p *= by_document[d, k] / by_document[d].sum() * by_topic[k, w] / by_topic[k].sum()
            by_document[d, k] += 1
            by_topic[k, w] += 1
        return p

    def sweep(state, key):
        state = model.step(key, state)
        return state, (state["topics"].reshape(-1)[:5], model.loss(state))

    topics, losses = jax.lax.scan(sweep, model.init(KEY), jax.random.split(KEY, 40_000))[1]
    numbers = np.asarray(topics, int) @ 2 ** np.arange(4, -1, -1)
    exact = np.array([probability(z) for z in itertools.product(range(2), repeat=5)])
    np.testing.assert_allclose(np.bincount(numbers) / len(numbers), exact / exact.sum(), atol=0.01)
    np.testing.assert_allclose(losses, -np.log(exact[numbers]), rtol=1e-4)


def test_lda_documents_are_saved_by_total_variation_and_lost_whole():
    rng = np.random.default_rng(0)
    lengths = [3, 30, 5, 9]
    model = lda.Lda.from_data([rng.integers(6, size=n) for n in lengths], num_topics=3)
    old, new = map(jax.jit(model.init), jax.random.split(KEY))
    mixes = [np.asarray(x["counts"]) / np.c_[lengths] for x in (old, new)]
    expected = lengths * np.abs(mixes[0] - mixes[1]).sum(axis=1) / 2
    np.testing.assert_allclose(lda.distance("", new["counts"], old["counts"]), expected)
    policy = checkpoint.priority(
        0.25, reference="copy", distance=lda.distance, blocks="row", ties=lda.ties, exact_below=0
    )
    saved = checkpoint.apply(old, policy.update(policy.init(old), new)[1])
    changed = np.flatnonzero(np.any(saved["topics"] != old["topics"], axis=1))
    assert changed.tolist() == [expected.argmax()]
    mixed = jax.device_get(jax.jit(faults.lose_blocks(0.5, saved, ties=lda.ties))(KEY, new))
    for topics, counts, n in zip(mixed["topics"], mixed["counts"], lengths, strict=True):
        np.testing.assert_array_equal(np.bincount(topics[:n], minlength=3), counts)


class Plain(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = images[..., None]
        for features, size, stride in (8, 5, 2), (16, 3, 1):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID")(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        for width in 64, 32:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


@jax.numpy_dtype_promotion("standard")  # For Adam.
def test_the_cnn_trains_as_flaxs_own_layers_do_with_adam():
    rng = np.random.default_rng(0)
    images, labels = rng.random((8, 28, 28), np.float32), rng.integers(10, size=8)
    model = cnn.Cnn.from_data(images, labels, batch_size=4, steps_per_iteration=3)
    start = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(model.init, KEY))
    start["params"] = jax.tree.map(lambda x: np.float32(rng.normal(x, 0.1)), start["params"])
    adam = optax.adam(1e-3)

    def loss(params, x, y):
        logits = Plain().apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def step(params, memory, x, y):
        value, gradient = jax.value_and_grad(loss)(params, x, y)
        updates, memory = adam.update(gradient, memory)
        return value, (optax.apply_updates(params, updates), memory)

    state = start["params"], jax.jit(adam.init)(start["params"])
    first, second = (images[:4], labels[:4]), (images[4:], labels[4:])
    for batch in first, second, first:
        _, state = step(*state, *batch)
    expected = np.mean([step(*state, *batch)[0] for batch in (first, second)])
    assert jax.jit(lambda x: model.loss(model.step(KEY, x)))(start) == pytest.approx(
        expected, rel=1e-4
    )


IDS = np.zeros(2, int)


def logistic(labels, batch_size=1):
    return Logistic.from_data(np.ones((2, 2)), labels, batch_size=batch_size, learning_rate=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: logistic(IDS[:1]), "a label"),
        (lambda: Factorization.from_data(IDS, IDS, IDS[:1], rank=1, ridge=1), "a value for each"),
        (lambda: Factorization.from_data(IDS, IDS, IDS, rank=1, ridge=0), "must be positive"),
        (lambda: Factorization.from_data(IDS, IDS, IDS, rank=1, ridge=1), "rated one item twice"),
        (lambda: logistic(np.array([1, -1])), "One of the labels is -1. Number them from 0"),
        (lambda: logistic(np.array([0.0, 1.0])), "labels are float64. Give integers"),
        (lambda: logistic(IDS, batch_size=0), "batch_size is 0"),
        (lambda: Factorization.from_data(IDS, IDS - 1, IDS, rank=1, ridge=1), "items is -1"),
        (lambda: Factorization.from_data(IDS, IDS, IDS, rank=0, ridge=1), "rank is 0"),
        (lambda: lda.Lda.from_data([np.array([]), IDS - 1]), "words is -1"),
        (lambda: lda.Lda.from_data([IDS], alpha=0), "alpha is 0"),
        (lambda: cnn.Cnn.from_data(np.ones((2, 28, 28)), IDS + 10, batch_size=1), "from 0 to 9"),
        (lambda: lda.Lda.from_data([]), "no words"),
        (lambda: lda.Lda.from_data([IDS], num_topics=200), "from 1 to 127"),
        (lambda: cnn.Cnn.from_data(np.ones((2, 28, 28)), IDS), "at least 64 images"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
