"""Find NaN in a state before it can push good checkpoints out."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import Leaf

_BATCH = 32  # Leaves in one program: few dispatches, and programs that like layers share.
_PIECE, _MOST_PIECES = 2**18, 64  # What must be widened is searched in pieces, to bound memory.


class NanSearch:
    """Searches states with these `leaves` where they are: on the devices, or on the host.

    No device talks to another. The devices' programs are compiled in the background.
    """

    def __init__(self, leaves: Sequence[Leaf], compiler: Executor) -> None:
        self.floats = [i for i, x in enumerate(leaves) if _is_inexact(x.dtype) and 0 not in x.shape]
        groups = collections.defaultdict(list)
        for i in self.floats:
            if leaves[i].kind == "jax" and not leaves[i].offloaded:
                groups[leaves[i].sharding, leaves[i].shape, leaves[i].dtype].append(i)
        self.on_host = sorted({*self.floats}.difference(*groups.values()))
        self._batches: list[tuple[list[int], Future[Any]]] = []
        for key, members in groups.items():
            size = -(-len(members) // -(-len(members) // _BATCH))
            program = compiler.submit(_compile, *key, leaves[members[0]].spec, size)
            padded = members + members[-1:] * (-len(members) % size)
            self._batches += [(padded[n : n + size], program) for n in range(0, len(padded), size)]

    @property
    def is_compiled(self) -> bool:
        return all(program.done() for _, program in self._batches)

    def start_on_devices(self, values: Sequence[Any]) -> Callable[[], list[int]]:
        """Start to search all but the leaves `on_host`. The result waits for those with NaN."""
        running = [(batch, x.result()([values[i] for i in batch])) for batch, x in self._batches]

        def finish() -> list[int]:
            suspects = set()
            for batch, flags in running:
                hits = np.any([np.asarray(s.data) for s in flags.addressable_shards], axis=0)
                suspects.update(batch[n] for n in np.flatnonzero(hits))
            shards = ((i, values[i].addressable_shards) for i in sorted(suspects))
            return [i for i, some in shards if any(_has_nan(np.asarray(s.data)) for s in some)]

        return finish


def find_on_host(pieces: Sequence[Pieces], leaves: Iterable[int]) -> list[int]:
    """Those of these leaves that have a NaN in their captured shards."""
    return [i for i in leaves if any(map(_has_nan, pieces[i].values()))]


def _has_nan(x: np.ndarray) -> bool:
    flat = x.reshape(-1)
    return any(np.isnan(flat[n : n + _PIECE]).any() for n in range(0, len(flat), _PIECE))


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@functools.lru_cache(maxsize=256)
def _compile(sharding: Any, shape: tuple[int, ...], dtype: Any, spec: Any, size: int) -> Any:
    def body(shards: list[jax.Array]) -> jax.Array:
        return jnp.stack([_may_have_nan(x) for x in shards])

    run: Any = body
    if isinstance(sharding, jax.NamedSharding):
        given, out = jax.P(*(axes or None for axes in spec)), jax.P(sharding.mesh.axis_names)
        run = jax.shard_map(
            body, mesh=sharding.mesh, in_specs=given, out_specs=out, check_vma=False
        )
    shapes, jitted = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)] * size, jax.jit(run)
    with jax.enable_x64(jnp.finfo(dtype).bits == 64):  # The caller's setting is its thread's.
        compiled = jitted.lower(shapes).compile()

    def search(arrays: list[jax.Array]) -> jax.Array:
        try:
            return compiled(arrays)
        except ValueError:  # They have a device layout of their own, which `jit` compiles for.
            return jitted(arrays)

    return search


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
