"""Keep XLA from fusing stages that run faster apart."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def apart(stage: Callable[[], Any]) -> Any:
    """`stage()`, with what it reads and what it returns held in memory.

    Left alone, XLA fuses the steps of a codec into one loop that it cannot vectorise and that
    recomputes each block's header for every value, ten times slower. On CPU it drops an
    `optimization_barrier` before fusing, but it never fuses across a conditional.
    """
    blank = lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(stage))  # noqa: E731
    return lax.cond(lax.optimization_barrier(True), stage, blank)
