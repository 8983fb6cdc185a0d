"""Boxes of a leaf in global coordinates, and the devices that hold them."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

Box = tuple[tuple[int, int], ...]  # The start and the stop in each dimension.
Pieces = dict[Box, np.ndarray]  # Some of a leaf's values, in boxes that do not overlap.
_ALIGNMENT = 64  # JAX's CPU devices use memory that is aligned like this without copying it.


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, n) for n in shape)


def box_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    """The box that `index` selects. Dimensions that it does not mention are whole."""
    given = tuple(part.indices(n)[:2] for part, n in zip(index, shape, strict=False))
    return given + whole(shape[len(given) :])


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(a: Box, b: Box) -> Box | None:
    box = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return box if all(start < stop for start, stop in box) else None


def clip(box: Box, shape: tuple[int, ...]) -> Box:
    """The part of `box` that lies in an array of this `shape`. It may be empty."""
    return tuple((min(a, n), min(b, n)) for (a, b), n in zip(box, shape, strict=True))


def contains(outer: Box, box: Box) -> bool:
    return all(a <= x and y <= b for (a, b), (x, y) in zip(outer, box, strict=True))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `box` in an array that holds `outer`."""
    return tuple(slice(a - o, b - o) for (a, b), (o, _) in zip(box, outer, strict=True))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of `array` in row-major order: a view, if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def aligned(size: int) -> int:
    """`size`, rounded up so that what follows it in memory from `allocate` is aligned too."""
    return size + -size % _ALIGNMENT


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that a CPU device can take over as it is."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % _ALIGNMENT)


def allocate_box(box: Box, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Room for `box` of an array of this `shape`. What lies outside the array is zero."""
    out = allocate(box_shape(box), dtype)
    if clip(box, shape) != box:
        as_bytes(out).fill(0)
    return out


def assemble(
    box: Box, pieces: Mapping[Box, np.ndarray], dtype: Any, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """The values of `box`, from pieces that cover it and do not overlap each other.

    Args:
        shape: Of the array, if `box` may reach past its end.
    """
    if box in pieces:
        return pieces[box]
    shape = shape or tuple(stop for _, stop in box)
    out, inside, filled = allocate_box(box, shape, dtype), clip(box, shape), 0
    for source, values in pieces.items():
        if (part := overlap(inside, source)) is not None:
            out[within(part, box)] = values[within(part, source)]
            filled += math.prod(box_shape(part))
    if filled != math.prod(box_shape(inside)):
        raise AssertionError(f"The pieces {list(pieces)} do not cover {box} exactly once.")
    return out


@functools.lru_cache(maxsize=4096)
def holders(sharding: Sharding, shape: tuple[int, ...]) -> dict[Box, list[jax.Device]]:  # type: ignore
    """The devices that hold each distinct shard. The first, replica 0, is its owner."""
    found: dict[Box, list[Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        found.setdefault(box_of(index, shape), []).append(device)
    return found
