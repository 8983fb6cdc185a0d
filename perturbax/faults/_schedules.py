"""When faults strike."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from perturbax.faults.base import check_range, check_whole


class Schedule(Protocol):
    """A pure function `schedule(key, step)` that says whether a fault strikes after `step` steps.

    Steps count from 1, and the key stays the same throughout a run. Any such function will do.
    """

    def __call__(self, key: jax.Array, step: ArrayLike, /) -> jax.Array: ...


def at_step(*steps: ArrayLike) -> Schedule:
    """A schedule that strikes after each of the given steps.

    Args:
        *steps: Step numbers, counting from 1.
    """
    for step in steps or [None]:
        check_whole("steps", step, 1)

    def schedule(key: jax.Array, step: ArrayLike) -> jax.Array:
        return jnp.any(jnp.asarray(steps, int) == jnp.asarray(step, int))

    return schedule


def with_probability(probability: ArrayLike) -> Schedule:
    """A schedule that strikes after each step independently.

    Args:
        probability: The chance of a strike after any one step.
    """
    check_range("probability", probability, 0, 1)

    def schedule(key: jax.Array, step: ArrayLike) -> jax.Array:
        return _uniform(jax.random.fold_in(key, step)) < jnp.asarray(probability, float)

    return schedule


def geometric(mean: ArrayLike, *, before: ArrayLike | None = None) -> Schedule:
    """A schedule that strikes once, after a geometrically distributed number of steps.

    Args:
        mean: The mean of the distribution.
        before: If given, the number is as if drawn again until it is less than this.
    """
    check_range("mean", mean, 1, 2**31)
    if before is not None:
        check_whole("before", before, 2)

    def schedule(key: jax.Array, step: ArrayLike) -> jax.Array:
        last = jnp.asarray(2**31 - 127 if before is None else before, int) - 1
        log_survival = jnp.log1p(-1 / jnp.asarray(mean, float))
        draw = (
            jnp.log1p(_uniform(key) * jnp.expm1(last.astype(float) * log_survival)) / log_survival
        )
        return jnp.minimum((jnp.floor(draw) + 1).astype(int), last) == jnp.asarray(step, int)

    return schedule


def _uniform(key: jax.Array) -> jax.Array:
    """Uniform in [0, 1). One float32 draw is 0 once in 2^23, too often for rare faults."""
    coarse, fine = jax.random.uniform(key, (2,), jnp.float32).astype(float)
    return jnp.minimum(coarse + fine * 2.0**-23, 1 - 2.0**-24)
