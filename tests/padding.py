"""A check, with no accelerator's compiler, that a program has no array that a TPU would bloat.

A TPU stores the last two axes of an array in tiles of about 8 x 128, so a last axis of 2 takes 64
times its size. The program is only traced and lowered, so shapes of a realistic size cost nothing:
pass `jax.ShapeDtypeStruct`s.
"""

import math
import re

import jax

_TENSOR = re.compile(r"tensor<((?:\d+x)+)(?:complex<)?[a-z]+(\d+)")


def padded_size(shape):
    """The number of values in whole tiles. A vector fills its tiles row by row."""
    if len(shape) < 2:
        return -(-math.prod(shape) // 1024) * 1024
    *rest, rows, columns = shape
    return math.prod(rest) * (rows + -rows % 8) * (columns + -columns % 128)


def bloated(function, *args, share=1 / 8, allow=()):
    """The types of the large intermediates of `function(*args)` that padding more than doubles.

    An array is large if, padded, it takes `share` of the bytes of the largest argument. The last
    two axes of arguments and results are the caller's choice and are let through, whole or as one
    device's shard, and so are those of the shapes in `allow`.
    """
    traced = jax.jit(function).trace(*args)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    arrays = [x for x in jax.tree.leaves(args) if hasattr(x, "dtype")]
    large = share * max(math.prod(_shard_shape(x)) * x.dtype.itemsize for x in arrays)
    ends = [*arrays, *jax.tree.leaves(traced.out_info)]
    given = {shape[-2:] for shape in (*allow, *(x.shape for x in ends), *map(_shard_shape, ends))}
    found = set()
    for sizes, bits in set(_TENSOR.findall(text)):
        shape = tuple(map(int, sizes.split("x")[:-1]))
        size = padded_size(shape)
        if size > 2 * math.prod(shape) and size * max(int(bits) // 8, 1) >= large:
            found |= set() if shape[-2:] in given else {f"{bits} bits {list(shape)}"}
    return sorted(found)


def _shard_shape(x):
    sharding = getattr(x, "sharding", None)
    return x.shape if sharding is None else sharding.shard_shape(x.shape)
