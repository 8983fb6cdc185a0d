"""Find NaN in a state before it can push good checkpoints out."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.layout.leaves import Leaf, move

_BATCH = 32  # Leaves in one program: few dispatches, and programs that like layers share.
_PIECE, _MOST_PIECES = 2**18, 64  # A larger shard is searched in pieces, to bound temporaries.


def find_nan(leaves: Sequence[Leaf], values: Sequence[Any]) -> list[int]:
    """The leaves with a NaN in this process's shards. No device talks to another."""
    found, groups = [], collections.defaultdict(list)
    for i, leaf in enumerate(leaves):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact) or 0 in leaf.shape:
            continue
        if leaf.kind == "jax":
            groups[leaf.sharding, leaf.shape, leaf.dtype].append(i)
        elif np.isnan(values[i]).any():
            found.append(i)
    pending = []
    for members in groups.values():
        leaf = leaves[members[0]]
        size = 1 if leaf.offloaded else _BATCH
        for batch in (members[start : start + size] for start in range(0, len(members), size)):
            arrays = [
                move(values[i], to_host=False) if leaf.offloaded else values[i] for i in batch
            ]
            pending.append((batch, _has_nan(leaf.mesh, leaf.spec, arrays)))
    for batch, flags in pending:
        hits = np.any([np.asarray(shard.data) for shard in flags.addressable_shards], axis=0)
        found += [batch[n] for n in np.flatnonzero(hits)]
    return sorted(found)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _has_nan(mesh: Any, spec: tuple[tuple[str, ...], ...], arrays: list[jax.Array]) -> jax.Array:
    def body(shards: list[jax.Array]) -> jax.Array:
        return jnp.stack([_shard_has_nan(x) for x in shards])

    if mesh is None:
        return body(arrays)
    given, out = jax.P(*(axes or None for axes in spec)), jax.P(mesh.axis_names)
    return jax.shard_map(body, mesh=mesh, in_specs=given, out_specs=out, check_vma=False)(arrays)


def _shard_has_nan(x: jax.Array) -> jax.Array:
    if x.size <= _PIECE:
        return _piece_has_nan(x)
    x = x.reshape(-1) if x.size < 2**31 else x  # Indices have 32 bits.
    count = min(-(-x.size // _PIECE), _MOST_PIECES, len(x))
    length = -(-len(x) // count)
    starts = np.minimum(np.arange(count) * length, len(x) - length).astype(np.int32)
    piece = lambda start: _piece_has_nan(jax.lax.dynamic_slice_in_dim(x, start, length))  # noqa: E731
    return jax.lax.map(piece, starts).any()


def _piece_has_nan(x: jax.Array) -> jax.Array:
    # A sum is the one reduction that runs at memory speed without a temporary. Opposite
    # infinities make it NaN too, so that case gets a second, exact look.
    suspect = jnp.isnan(jnp.sum(x.astype(jnp.float32) if x.dtype.itemsize < 4 else x))
    return jax.lax.cond(suspect, lambda: jnp.isnan(x).any(), lambda: suspect)
