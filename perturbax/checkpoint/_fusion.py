"""Write row-wise arithmetic so that XLA compiles it well."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def per_value(x: jax.Array, like: jax.Array) -> jax.Array:
    """One item for each row of `like`, repeated along it. A TPU would pad `x[:, None]` 128-fold."""
    return lax.broadcast_in_dim(x, like.shape, (0,))


def find_set(counts: jax.Array, skip: Any, size: int) -> jax.Array:
    """The places of a mask's `size` set items after the first `skip`, from its running `counts`.

    Where there are too few, the rest are out of range.
    """
    return jnp.searchsorted(counts, skip + 1 + jnp.arange(size, dtype=jnp.int32)).astype(jnp.int32)


def specialised(flags: jax.Array, stage: Callable[[jax.Array], Any]) -> Any:
    """`stage(flags)`, with what it reads and what it returns held in memory.

    Left alone, XLA fuses the stages of a codec into one loop that recomputes each block's header
    for every value. On CPU it drops an `optimization_barrier` before fusing, but it never fuses
    across a conditional. Arithmetic is the limit there, so the stage is also compiled for the
    common case that no flag is set.
    """
    general, plain = lambda: stage(flags), lambda: stage(jnp.zeros_like(flags))
    return lax.platform_dependent(
        cpu=lambda: lax.cond(jnp.any(flags), general, plain),
        default=lambda: lax.optimization_barrier(general()),
    )
