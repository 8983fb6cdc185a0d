"""Runs a function on each device's own shard of many leaves. No device talks to another."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp

from perturbax.layout.leaves import Leaf

_BATCH = 32  # Leaves in one program: few dispatches, and programs that like layers share.

Summary = Callable[[jax.Array], jax.Array]  # From a shard to a few numbers.


def group_alike(leaves: Sequence[Leaf], indices: Iterable[int]) -> list[list[int]]:
    """These leaves, in groups that one program can take."""
    groups = collections.defaultdict(list)
    for i in indices:
        groups[leaves[i].sharding, leaves[i].shape, leaves[i].dtype].append(i)
    return list(groups.values())


class PerShard:
    """A program for each of the `groups` of leaves, which is compiled in the background."""

    def __init__(
        self, summary: Summary, leaves: Sequence[Leaf], groups: list[list[int]], compiler: Executor
    ) -> None:
        self._batches: list[tuple[list[int], Future[Any]]] = []
        for members in groups:
            x, size = leaves[members[0]], -(-len(members) // -(-len(members) // _BATCH))
            is_wide = _is_wide(x.data.dtype)
            key = x.sharding, x.shape, x.dtype, x.spec, size, is_wide
            program = compiler.submit(_compile, summary, *key)
            padded = members + members[-1:] * (-len(members) % size)
            self._batches += [(padded[n : n + size], program) for n in range(0, len(padded), size)]

    @property
    def is_compiled(self) -> bool:
        return all(program.done() for _, program in self._batches)

    def start(self, values: Sequence[Any]) -> list[tuple[list[int], jax.Array]]:
        """Batches of leaves, each with an array whose shards hold their summaries end to end."""
        return [(batch, x.result()([values[i] for i in batch])) for batch, x in self._batches]


def _is_wide(dtype: Any) -> bool:
    """Whether it exists only with `jax_enable_x64`."""
    return dtype.itemsize >= (16 if jnp.issubdtype(dtype, jnp.complexfloating) else 8)


@functools.lru_cache(maxsize=512)
def _compile(
    summary: Summary,
    sharding: Any,
    shape: tuple[int, ...],
    dtype: Any,
    spec: Any,
    size: int,
    is_wide: bool,
) -> Any:
    def body(shards: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([summary(x).reshape(-1) for x in shards])

    run: Any = body
    if isinstance(sharding, jax.NamedSharding):
        given, out = jax.P(*(axes or None for axes in spec)), jax.P(sharding.mesh.axis_names)
        run = jax.shard_map(
            body, mesh=sharding.mesh, in_specs=given, out_specs=out, check_vma=False
        )
    shapes, jitted = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)] * size, jax.jit(run)
    with jax.enable_x64(is_wide):  # The caller's setting is its thread's.
        compiled = jitted.lower(shapes).compile()

    def call(arrays: list[jax.Array]) -> jax.Array:
        try:
            return compiled(arrays)
        except ValueError:  # They have a device layout of their own, which `jit` compiles for.
            return jitted(arrays)

    return call
