"""How far each block is from its saved value. Blocks are `[num_blocks, width]`."""

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.layout.blocks import TILE

NUM_PROJECTIONS = 4  # For each 256 values: 1.6% of a float32 leaf.


def squared_distance(new: jax.Array, old: jax.Array) -> jax.Array:
    """The squared Euclidean distance, to which an unchanged infinity or NaN adds nothing."""
    new, old = _widen(new), _widen(old)
    change = jnp.where((new == old) | (jnp.isnan(new) & jnp.isnan(old)), 0, new - old)
    return jnp.sum(jnp.where(jnp.isnan(change), jnp.inf, change * change), axis=1)


def signs(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each block, 1 if it has a negative value and else 0; and the same for a positive one."""
    x = _widen(blocks)
    return (jnp.min(x, axis=1) < 0).astype(jnp.float32), (jnp.max(x, axis=1) > 0).astype(
        jnp.float32
    )


def project(blocks: jax.Array, seed: int) -> jax.Array:
    """Random projections of each block, whose squared distance estimates the blocks' own."""
    count, width = blocks.shape
    tile = min(width, TILE)
    # Blocks narrower than a tile get fewer projections, but two, as one is too often near zero.
    num_projections = min(max(-(-NUM_PROJECTIONS * tile // TILE), 2), tile)
    x = _widen(blocks)
    x = jnp.pad(jnp.where(jnp.isfinite(x), x, 0), ((0, 0), (0, -width % tile)))
    directions = np.random.default_rng(seed).standard_normal((tile, num_projections))
    directions = jnp.asarray(directions / np.sqrt(num_projections), x.dtype)
    # A change is tiny beside the values, so an accelerator's default rounding would drown it.
    return jnp.matmul(x.reshape(-1, tile), directions, precision="highest").reshape(count, -1)


def _widen(x: jax.Array) -> jax.Array:
    """At least float32: a float16 square overflows at 256."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)
