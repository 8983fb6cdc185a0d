"""A checksum of each device's copy of each replicated shard."""

import os
import zlib
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.health._per_shard import PerShard, group_alike
from perturbax.layout.boxes import as_bytes
from perturbax.layout.leaves import Leaf, key_data
from perturbax.layout.shards import grid_of
from perturbax.state import StateLayout, is_in_host_memory, to_host
from perturbax.threads import Threads

# Until the devices' programs are compiled, the host reads copies of up to so many bytes in all
# itself, if they are in its memory. More would take it longer than the compiler needs.
_MOST_READ_ON_HOST = 2**30
_TINY = 256  # Bytes of like leaves, such as counters, that are as quickly fetched as checksums.
_LARGE = 2**20  # Bytes in a shard that is worth a thread.
_U32 = np.uint32


class Family(NamedTuple):
    """Leaves whose shards have their copies in the same places.

    Of a leaf that each process has for itself, the copies are the ranks', and their device is None.
    """

    leaves: list[int]
    devices: np.ndarray  # Of each replica of each shard,
    ranks: np.ndarray  # and their ranks.
    own: list[tuple[int, int]]  # This rank's copies, each as a shard and a replica.


def find_families(layout: StateLayout, *, with_devices: bool = True) -> list[Family]:
    """The same on all ranks, but for `own`."""
    by_sharding: dict[object, Family | None] = {}
    by_devices: dict[object, Family] = {}
    size, stored = layout.held.num_ranks, layout.held.leaves
    if size > 1 and (local := [i for i in sorted(layout.host_local) if stored[i].num_shards]):
        places = np.full((1, size), None), np.arange(size)[None]
        by_devices[None] = Family(local, *places, [(0, layout.rank)])
    for i, leaf in enumerate(layout.leaves):
        if leaf.is_per_host or i in layout.host_local or not with_devices:
            continue
        if (key := (leaf.sharding, leaf.shape)) not in by_sharding:
            by_sharding[key], grid = None, grid_of(leaf)
            if grid and grid.devices.shape[1] > 1:
                used = leaf.mesh, tuple(axis for axes in leaf.spec for axis in axes)
                own = [(n, k) for n, k in np.argwhere(grid.ranks == layout.rank).tolist()]
                family = by_devices.setdefault(
                    used if leaf.mesh else key, Family([], grid.devices, grid.ranks, own)
                )
                by_sharding[key] = family
        if family := by_sharding[key]:
            family.leaves.append(i)
    return list(by_devices.values())


class Checksums:
    """Computes them for states of one layout. All ranks must choose the same place for that."""

    def __init__(self, layout: StateLayout, families: list[Family], compiler: Executor) -> None:
        self._families, leaves, stored = families, layout.leaves, layout.held.leaves
        self._size = sum(stored[i].shard_nbytes * len(x.own) for x in families for i in x.leaves)
        self._layout = layout
        self._is_on_host = all(is_in_host_memory(leaves[i]) for x in families for i in x.leaves)
        shared = (i for family in families for i in family.leaves if i not in layout.host_local)
        able = (i for i in shared if _devices_can_read(leaves[i]))
        groups = group_alike(leaves, able)
        groups = [x for x in groups if len(x) * stored[x[0]].shard_nbytes > _TINY]
        self._programs = PerShard(checksum, leaves, groups, compiler)

    @property
    def prefers_devices(self) -> bool:
        is_quick_on_host = self._is_on_host and self._size <= _MOST_READ_ON_HOST
        return self._programs.is_compiled or not is_quick_on_host

    def compute(self, values: Sequence[Any], *, on_devices: bool) -> list[np.ndarray]:
        """For each family, `uint64[own copies, leaves]`."""
        batches = self._programs.start(values) if on_devices else []
        rest = {i for x in self._families for i in x.leaves}.difference(*(x for x, _ in batches))
        sums = [(batch, _fetch_shards(result)) for batch, result in batches]
        copies = {i: own_copies(values[i], i in self._layout.host_local) for i in rest}
        found: dict[int, dict[Any, Any]] = {}
        for batch, shards in sums:
            rows = {device: np.asarray(x).view(np.uint64).tolist() for device, x in shards.items()}
            found |= {i: {d: row[n] for d, row in rows.items()} for n, i in enumerate(batch)}
        with Threads(os.cpu_count() or 1, "perturbax-replicas") as threads:
            for i, shards in copies.items():
                each = threads.map if any(x.nbytes >= _LARGE for x in shards.values()) else map
                found[i] = dict(zip(shards, each(_checksum_on_host, shards.values()), strict=True))
        return [
            np.array([[found[i][x.devices[own]] for i in x.leaves] for own in x.own], "u8")
            for x in self._families
        ]


def own_copies(x: Any, is_host_local: bool) -> dict[Any, Any]:
    """What each of this rank's devices holds of `x`; or under None, what the process holds."""
    if is_host_local:
        return {None: to_host(key_data(x) if isinstance(x, jax.Array) else x)}
    return {shard.device: shard.data for shard in key_data(x).addressable_shards}


def _fetch_shards(x: jax.Array) -> dict[Any, jax.Array]:
    """As `own_copies`, and they start on their way to the host. `x` is none of the user's."""
    for shard in (shards := own_copies(x, False)).values():
        shard.copy_to_host_async()
    return shards


@jax.jit  # So that the leaves of a batch are traced once.
def checksum(x: jax.Array) -> jax.Array:
    """`uint32[2]`: two sums, modulo 2**32, of each word of `x` times a pseudo-random odd number.

    An odd number has an inverse, so any change within one word changes both sums. Flips of two top
    bits cancel, so the second sum takes each word with its halves swapped.

    It is one pass with no temporary: nothing is reshaped, and a reduction of two arrays is fused
    with what makes them even on a CPU, where that of one array is not.
    """
    total = jnp.zeros(2, _U32)
    for number, words in enumerate(_words(key_data(x))):
        odd = _coefficients(words.shape, number)
        terms = words * odd, (words << 16 | words >> 16) * ((odd ^ odd >> 16) | _U32(1))
        add = lambda a, b: (a[0] + b[0], a[1] + b[1])  # noqa: E731
        total += jnp.stack(lax.reduce(terms, (_U32(0), _U32(0)), add, range(words.ndim)))
    return total


def _words(x: jax.Array) -> list[jax.Array]:
    """Arrays of `uint32`, shaped like `x`, that together hold each of its bits once."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return _words(lax.real(x)) + _words(lax.imag(x))
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}"))
    return [x.astype(_U32), (x >> 32).astype(_U32)] if x.dtype.itemsize == 8 else [x.astype(_U32)]


def _coefficients(shape: tuple[int, ...], seed: int) -> jax.Array:
    """A hash of each value's position, made odd."""
    mixed, stride = jnp.full(shape, 0x6A09E667 * (seed + 1) % 2**32, _U32), 0x9E3779B1
    for axis in reversed(range(len(shape))):
        mixed += lax.broadcasted_iota(_U32, shape, axis) * _U32(stride)
        stride = stride * shape[axis] % 2**32
    return (mixed ^ mixed >> 15) * _U32(0x85EBCA77) | _U32(1)


def _checksum_on_host(shard: jax.Array) -> int:
    """CRC-32, which also changes with any change within one word."""
    return zlib.crc32(as_bytes(to_host(shard)).data)


def _devices_can_read(leaf: Leaf) -> bool:
    """A TPU only emulates 64-bit floats, and cannot give their bits."""
    if not isinstance(leaf.mesh, jax.sharding.Mesh) or leaf.offloaded:
        return False
    is_emulated = leaf.data.dtype in (np.float64, np.complex128)
    return not (is_emulated and leaf.mesh.devices.flat[0].platform == "tpu")
