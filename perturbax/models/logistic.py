"""Multinomial logistic regression by minibatch gradient descent."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.errors import InputError
from perturbax.models._checks import check_indices, check_positive

__all__ = ["Logistic"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logistic:
    """Multinomial logistic regression by minibatch gradient descent, with its data.

    The state is a weight matrix with a row per feature. Losses and gradients are sums.

    Attributes:
        features: `[batches, batch_size, features]`. Rows of zeros pad the last batch.
        targets: `[batches, classes, batch_size]`, one-hot, with zeros for the padding.
        learning_rate: The step size, for gradients that are summed over a batch.
    """

    features: jax.Array
    targets: jax.Array
    learning_rate: float

    @classmethod
    def from_data(
        cls, features: np.ndarray, labels: np.ndarray, *, batch_size: int, learning_rate: float
    ) -> Self:
        """Make the model from its data, cut into batches that every epoch takes in order.

        Args:
            features: `[n, d]`, with a row for each example.
            labels: `[n]` classes, counted from 0.
            batch_size: The number of examples in a batch.
            learning_rate: The step size, for gradients that are summed over a batch.
        """
        if features.ndim != 2 or labels.shape != features.shape[:1] or not len(labels):
            raise InputError(
                f"Features have shape {features.shape} and labels {labels.shape}. "
                "Give a row of features and a label for each example."
            )
        check_positive(batch_size=batch_size)
        check_indices("labels", labels)

        def batched(rows: np.ndarray) -> np.ndarray:
            rows = np.pad(rows.astype(np.float32), ((0, -len(rows) % batch_size), (0, 0)))
            return rows.reshape(-1, batch_size, rows.shape[1])

        targets = batched(np.eye(int(labels.max()) + 1)[labels]).transpose(0, 2, 1)
        return cls(jnp.asarray(batched(features)), jnp.asarray(targets), learning_rate)

    def init(self, key: jax.Array) -> jax.Array:
        """The first state: weights of zero.

        Args:
            key: Not used.
        """
        return jnp.zeros((self.features.shape[2], self.targets.shape[1]), jnp.float32)

    def step(self, key: jax.Array, state: jax.Array) -> jax.Array:
        """Train for one epoch.

        Args:
            key: Not used.
            state: The weights, `[features, classes]`.
        """

        # Examples run along the last axis, so the softmax over a few classes vectorises.
        def descend(weights: jax.Array, batch: tuple[jax.Array, jax.Array]) -> tuple:
            features, targets = batch
            errors = jax.nn.softmax(_logits(weights, features), axis=0) - targets
            return weights - self.learning_rate * (errors @ features), None

        return lax.scan(descend, state.T, (self.features, self.targets))[0].T

    def loss(self, state: jax.Array) -> jax.Array:
        """The cross-entropy, summed over all examples.

        Args:
            state: The weights, `[features, classes]`.
        """

        def of_batch(batch: tuple[jax.Array, jax.Array]) -> jax.Array:
            features, targets = batch
            return -jnp.sum(targets * jax.nn.log_softmax(_logits(state.T, features), axis=0))

        return jnp.sum(lax.map(of_batch, (self.features, self.targets)))


def _logits(weights: jax.Array, features: jax.Array) -> jax.Array:
    return lax.dot_general(weights, features, (((1,), (1,)), ((), ())))
