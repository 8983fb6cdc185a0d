"""A small convolutional network in Flax, trained with Adam."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from perturbax.errors import InputError
from perturbax.models._checks import check_indices, check_positive

__all__ = ["Cnn"]

State = dict[str, Any]
_ADAM = optax.scale_by_adam()


class _Conv(nn.Module):
    """`nn.Conv` without padding, on `[channels, height, width, batch]`, as one matmul.

    With so few channels, XLA's own convolution is several times slower on a CPU.
    """

    features: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = self.size, self.size, len(x), self.features
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        height, width = (n - self.size + 1 for n in x.shape[1:3])
        windows = jnp.concatenate(
            [
                x[:, i : i + height : self.stride, j : j + width : self.stride]
                for i in range(self.size)
                for j in range(self.size)
            ]
        )
        y = kernel.reshape(-1, self.features).T @ windows.reshape(len(windows), -1)
        return (y + bias[:, None]).reshape(self.features, *windows.shape[1:])


class _Network(nn.Module):
    """Twice a convolution, a ReLU and a max pool, then three dense layers: 7,946 parameters."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """The logits of ten classes, for images of shape `[batch, 28, 28]`."""
        x = images.transpose(1, 2, 0)[None]
        for i, shape in enumerate([(8, 5, 2), (16, 3, 1)]):
            x = nn.relu(_max_pool(_Conv(*shape, name=f"Conv_{i}")(x)))
        x = x.reshape(-1, len(images)).T
        for width in 64, 32:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


def _max_pool(x: jax.Array) -> jax.Array:
    channels, height, width, batch = x.shape
    x = x.reshape(channels, height // 2, 2, width // 2, 2, batch)
    x = jnp.maximum(x[:, :, 0], x[:, :, 1])
    return jnp.maximum(x[:, :, :, 0], x[:, :, :, 1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cnn:
    """A small convolutional network that sorts 28 by 28 images into ten classes, with its data.

    The state is the `params`, Adam's moments `mu` and `nu`, and its step `count`.

    Attributes:
        images: `[batches, batch_size, 28, 28]`.
        labels: `int32[batches, batch_size]`.
        learning_rate: Adam's learning rate.
        steps_per_iteration: How many steps of Adam one call of `step` takes.
    """

    images: jax.Array
    labels: jax.Array
    learning_rate: float
    steps_per_iteration: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_data(
        cls,
        images: np.ndarray,
        labels: np.ndarray,
        *,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        steps_per_iteration: int = 1,
    ) -> Self:
        """Make the model from its data. A last, partial batch is left out.

        Args:
            images: `[n, 28, 28]`, with values in [0, 1].
            labels: `[n]` classes from 0 to 9.
            batch_size: The number of images in a batch.
            learning_rate: Adam's learning rate.
            steps_per_iteration: How many steps of Adam one call of `step` takes.
        """
        if images.shape != (len(labels), 28, 28) or len(labels) < batch_size:
            raise InputError(
                f"There are {len(labels)} labels and images of shape {images.shape}. Give at least "
                f"{batch_size} images of 28 by 28, each with a label."
            )
        check_positive(batch_size=batch_size)
        check_indices("labels", labels, 10)
        used = len(labels) // batch_size * batch_size
        return cls(
            jnp.asarray(images[:used].reshape(-1, batch_size, 28, 28), jnp.float32),
            jnp.asarray(labels[:used].reshape(-1, batch_size), jnp.int32),
            learning_rate,
            steps_per_iteration,
        )

    @jax.jit  # Or Flax would compile each operation of a forward pass, only to learn the shapes.
    def init(self, key: jax.Array) -> State:
        """The first state: random weights, and moments of zero.

        Args:
            key: The random key for the weights.
        """
        params = _Network().init(key, self.images[0])["params"]
        zeros = jax.tree.map(jnp.zeros_like, params)
        return {"params": params, "mu": zeros, "nu": zeros, "count": jnp.zeros((), jnp.int32)}

    def step(self, key: jax.Array, state: State) -> State:
        """Take `steps_per_iteration` steps of Adam, on the next batches in turn.

        Args:
            key: Not used.
            state: A state from `init` or `step`.
        """

        def descend(_: jax.Array, state: State) -> State:
            batch = state["count"] % len(self.labels)
            gradient = jax.grad(_loss)(state["params"], self.images[batch], self.labels[batch])
            adam = optax.ScaleByAdamState(state["count"], state["mu"], state["nu"])
            with jax.numpy_dtype_promotion("standard"):  # Adam raises a float to an integer power.
                direction, adam = _ADAM.update(gradient, adam)
            params = optax.tree.add_scale(state["params"], -self.learning_rate, direction)
            return {"params": params, **adam._asdict()}  # pyright: ignore[reportAttributeAccessIssue]

        return lax.fori_loop(0, self.steps_per_iteration, descend, state)

    def loss(self, state: State) -> jax.Array:
        """The mean cross-entropy over all the images.

        Args:
            state: A state from `init` or `step`.
        """
        batches = self.images, self.labels
        return jnp.mean(lax.map(lambda batch: _loss(state["params"], *batch), batches))


def _loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    logits: Any = _Network().apply({"params": params}, images)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))
