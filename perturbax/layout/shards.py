"""How a sharding cuts a leaf into a grid of shards, without visiting every shard of every leaf."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh, Sharding

from perturbax.layout.boxes import box_shape, holders
from perturbax.layout.leaves import Axes, Leaf


class Grid(NamedTuple):
    """Shards are numbered in row-major order. Both arrays are `[num_shards, num_replicas]`."""

    counts: tuple[int, ...]  # Shards along each dimension.
    devices: np.ndarray
    ranks: np.ndarray  # The process of each device.


def grid_of(leaf: Leaf) -> Grid | None:
    """The grid of a leaf on devices. Leaves that are split alike share one object."""
    if leaf.sharding is None or 0 in leaf.shape:
        return None
    if leaf.is_per_host:
        return _grid_by_rank(leaf.shape[0], len(leaf.shape))
    if isinstance(leaf.mesh, Mesh):
        return grid_on_mesh(leaf.mesh, leaf.spec)
    return _grid_from_boxes(leaf.sharding, leaf.shape)


@functools.lru_cache(maxsize=256)
def grid_on_mesh(mesh: Mesh, spec: tuple[Axes, ...]) -> Grid:
    """The grid of an array whose dimensions are split over these axes of `mesh`."""
    used = [axis for axes in spec for axis in axes]
    order = [*used, *(axis for axis in mesh.axis_names if axis not in used)]
    counts = tuple(math.prod(mesh.shape[axis] for axis in axes) for axes in spec)
    devices = mesh.devices.transpose([mesh.axis_names.index(axis) for axis in order])
    return _grid(counts, devices.reshape(math.prod(counts), -1))


@functools.lru_cache(maxsize=256)
def _grid_by_rank(num_ranks: int, ndim: int) -> Grid:
    ranks = np.arange(num_ranks, dtype=np.int32)[:, None]
    return Grid((num_ranks,) + (1,) * (ndim - 1), np.full(ranks.shape, None), ranks)


@functools.lru_cache(maxsize=4096)
def _grid_from_boxes(sharding: Sharding, shape: tuple[int, ...]) -> Grid:
    found = holders(sharding, shape)
    counts = tuple(n // size for n, size in zip(shape, box_shape(min(found)), strict=True))
    return _grid(counts, np.array([found[box] for box in sorted(found)]))


def _grid(counts: tuple[int, ...], devices: np.ndarray) -> Grid:
    ranks = np.fromiter((device.process_index for device in devices.flat), np.int32, devices.size)
    return Grid(counts, devices, ranks.reshape(devices.shape))
