"""Gradient descent on a quadratic: the model for which the theory is exact."""

import dataclasses

import jax
import jax.numpy as jnp

__all__ = ["Quadratic"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quadratic:
    """Gradient descent on the loss `Σ curvatures · (x - optimum)² / 2`. The state is `x`.

    Attributes:
        curvatures: The curvature along each coordinate.
        optimum: The point at which the loss is 0.
        learning_rate: The step size.
    """

    curvatures: jax.Array
    optimum: jax.Array
    learning_rate: float

    @property
    def rate(self) -> jax.Array:
        """The contraction rate. With equal curvatures every step contracts by exactly this."""
        return jnp.max(jnp.abs(1 - self.learning_rate * self.curvatures))

    def init(self, key: jax.Array) -> jax.Array:
        """A random point at distance 1 from the optimum.

        Args:
            key: The random key for the direction.
        """
        direction = jax.random.normal(key, self.optimum.shape, self.optimum.dtype)
        return self.optimum + direction / jnp.linalg.norm(direction)

    def step(self, key: jax.Array, state: jax.Array) -> jax.Array:
        """One step of gradient descent.

        Args:
            key: Not used.
            state: The point `x`.
        """
        return state - self.learning_rate * self.curvatures * (state - self.optimum)

    def loss(self, state: jax.Array) -> jax.Array:
        """The loss at `state`.

        Args:
            state: The point `x`.
        """
        return jnp.sum(self.curvatures * (state - self.optimum) ** 2) / 2

    def error(self, state: jax.Array) -> jax.Array:
        """The distance to the optimum.

        Args:
            state: The point `x`.
        """
        return jnp.linalg.norm(state - self.optimum)
