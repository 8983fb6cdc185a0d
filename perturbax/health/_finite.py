"""Find NaN and infinities in a state, before it can push good checkpoints out."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.health._per_shard import PerShard, group_alike
from perturbax.layout.leaves import Leaf, OwnRow
from perturbax.state import to_host

_PIECE = 2**18  # Values that the host searches at a time, to bound memory.


# For each leaf that has a value which is not finite: whether it has NaN.
NotFinite = dict[int, bool]


class FiniteCheck:
    """Searches states with these `leaves` where they are: on the devices, or on the host.

    No device talks to another. The devices' programs are compiled in the background.
    """

    def __init__(self, leaves: Sequence[Leaf], compiler: Executor) -> None:
        self.floats = [i for i, x in enumerate(leaves) if _is_inexact(x.dtype) and 0 not in x.shape]
        able = [i for i in self.floats if leaves[i].kind == "jax" and not leaves[i].offloaded]
        self.on_host = sorted({*self.floats}.difference(able))
        self._programs = PerShard(_may_not_be_finite, leaves, group_alike(leaves, able), compiler)

    @property
    def is_compiled(self) -> bool:
        return self._programs.is_compiled

    def start_on_devices(self, values: Sequence[Any]) -> Callable[[], NotFinite]:
        """Start to search all but the leaves `on_host`. The result waits for what it finds."""
        running = self._programs.start(values)

        def finish() -> NotFinite:
            suspects = set()
            for batch, flags in running:
                hits = np.any([np.asarray(s.data) for s in flags.addressable_shards], axis=0)
                suspects.update(batch[n] for n in np.flatnonzero(hits))
            return search_on_host({i: _own_shards(values[i]) for i in suspects})

        return finish

    def search_alone(self, values: Sequence[Any]) -> NotFinite:
        """Search this rank's shards, whether or not other ranks do."""
        on_host = set(self.on_host)
        shards = {i: _own_shards(values[i]) for i in self.floats if i not in on_host}
        flags = {i: list(map(_may_not_be_finite, some)) for i, some in shards.items()}
        suspects = {i: shards[i] for i, some in flags.items() if any(some)}
        return search_on_host(suspects | {i: _own_shards(values[i]) for i in on_host})


def search_on_host(shards: Mapping[int, Iterable[Any]]) -> NotFinite:
    """Search these shards of some leaves."""
    found: NotFinite = {}
    for i, some in shards.items():
        for piece in (piece for shard in some for piece in _pieces(to_host(shard))):
            if not (found.get(i) or np.isfinite(piece).all()):
                found[i] = bool(np.isnan(piece).any())
    return found


def describe_nan(leaves: Sequence[Leaf], found: NotFinite) -> str:
    """The leaves in which NaN was `found`; empty if there are none."""
    paths = [f"state{leaves[i].path}" for i in sorted(found) if found[i]]
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more leaves" if len(paths) > 3 else "")


def _own_shards(x: Any) -> list[Any]:
    if isinstance(x, jax.Array):
        return [shard.data for shard in x.addressable_shards]
    return [x.row() if isinstance(x, OwnRow) else x]


def _pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    flat = x.reshape(-1)
    return (flat[n : n + _PIECE] for n in range(0, len(flat), _PIECE))


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@jax.jit  # So that the leaves of a batch are traced once.
def _may_not_be_finite(x: jax.Array) -> jax.Array:
    """One pass at memory speed, without a temporary.

    Large values make a sum infinite too, so the host takes a second look.
    """
    if x.dtype.itemsize >= 4:
        return ~jnp.isfinite(jnp.sum(x))
    # Even on a CPU, a reduction of two arrays of integers is fused with what makes them.
    bits, zero = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32), np.uint32(0)
    most = lambda a, b: (lax.max(a[0], b[0]), lax.max(a[1], b[1]))  # noqa: E731
    size, signed = lax.reduce((bits & 0x7FFFFFFF, bits), (zero, zero), most, range(x.ndim))
    return jnp.maximum(size, signed & 0x7FFFFFFF) >= 0x7F800000
