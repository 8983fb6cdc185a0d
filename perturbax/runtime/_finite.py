"""Find NaN in a state before it can push good checkpoints out."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import Leaf
from perturbax.runtime._per_shard import PerShard, group_alike

_PIECE, _MOST_PIECES = 2**18, 64  # What must be widened is searched in pieces, to bound memory.


class NanSearch:
    """Searches states with these `leaves` where they are: on the devices, or on the host.

    No device talks to another. The devices' programs are compiled in the background.
    """

    def __init__(self, leaves: Sequence[Leaf], compiler: Executor) -> None:
        self.floats = [i for i, x in enumerate(leaves) if _is_inexact(x.dtype) and 0 not in x.shape]
        able = [i for i in self.floats if leaves[i].kind == "jax" and not leaves[i].offloaded]
        self.on_host = sorted({*self.floats}.difference(able))
        self._programs = PerShard(_may_have_nan, leaves, group_alike(leaves, able), compiler)

    @property
    def is_compiled(self) -> bool:
        return self._programs.is_compiled

    def start_on_devices(self, values: Sequence[Any]) -> Callable[[], list[int]]:
        """Start to search all but the leaves `on_host`. The result waits for those with NaN."""
        running = self._programs.start(values)

        def finish() -> list[int]:
            suspects = set()
            for batch, flags in running:
                hits = np.any([np.asarray(s.data) for s in flags.addressable_shards], axis=0)
                suspects.update(batch[n] for n in np.flatnonzero(hits))
            shards = ((i, values[i].addressable_shards) for i in sorted(suspects))
            return [i for i, some in shards if any(has_nan(np.asarray(s.data)) for s in some)]

        return finish


def find_on_host(pieces: Sequence[Pieces], leaves: Iterable[int]) -> list[int]:
    """Those of these leaves that have a NaN in their captured shards."""
    return [i for i in leaves if any(map(has_nan, pieces[i].values()))]


def has_nan(x: np.ndarray) -> bool:
    flat = x.reshape(-1)
    return any(np.isnan(flat[n : n + _PIECE]).any() for n in range(0, len(flat), _PIECE))


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@jax.jit  # So that the leaves of a batch are traced once.
def _may_have_nan(x: jax.Array) -> jax.Array:
    """A sum is the one reduction that runs at memory speed without a temporary.

    Opposite infinities make it NaN too, so the host takes a second look.
    """
    if x.dtype.itemsize >= 4 or x.size <= _PIECE:
        return jnp.isnan(jnp.sum(x.astype(jnp.float32) if x.dtype.itemsize < 4 else x))
    x = x.reshape(-1) if x.size < 2**31 else x  # Indices have 32 bits.
    count = min(-(-x.size // _PIECE), _MOST_PIECES, len(x))
    length = -(-len(x) // count)
    starts = np.minimum(np.arange(count) * length, len(x) - length).astype(np.int32)

    def piece(start: jax.Array) -> jax.Array:
        return jnp.isnan(
            jnp.sum(jax.lax.dynamic_slice_in_dim(x, start, length).astype(jnp.float32))
        )

    return jax.lax.map(piece, starts).any()
