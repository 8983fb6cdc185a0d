"""One host's leaves as a few arrays of equal segments, ready to be summed with other hosts'.

Each segment goes into a stripe of its own (see `stripes`). `_hosts` and `_mesh_layout` both pack
with these functions, the first in NumPy and the second in JAX.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perturbax.codes._symbols import Symbols, namespace, pad_to, symbol_counts, value_dtype
from perturbax.codes.stripes import Stripes
from perturbax.layout import num_words


def pack(stripes: Stripes, leaves: Sequence[Symbols]) -> list[Any]:
    """Arrays with a row per segment: all the words first, then the values of each weighted leaf.

    Values are cut leaf by leaf, so that a leaf is only ever summed with itself. Added to a leaf
    of larger values, it would be lost in the rounding.
    """
    num_segments, num_parts = stripes.num_segments, stripes.code._matrices.num_parts
    words = [leaf.words for leaf in leaves]
    padding = -sum(row.size for row in words) % (num_segments * num_parts)
    words.append(np.zeros((1, padding), np.uint32))
    arrays = [namespace(words[0]).hstack(words)]
    arrays += [pad_to(leaf.values, num_segments) for leaf in leaves if leaf.values is not None]
    return [array.reshape(num_segments, array.size // num_segments) for array in arrays]


def unpack(arrays: Sequence[Any], counts: Sequence[tuple[int, int | None]]) -> list[Symbols]:
    """Undo `pack`, given each leaf's number of words, and of values if it is weighted."""
    words, *values = (array.reshape(1, array.size) for array in arrays)
    leaves, start = [], 0
    for word_count, value_count in counts:
        own = None if value_count is None else values.pop(0)[:, :value_count]
        leaves.append(Symbols(words[:, start : start + word_count], own))
        start += word_count
    return leaves


def take_share(words: Any, index: Any, num_replicas: int) -> Any:
    """The part of a replicated leaf that one replica encodes, so that it is encoded only once."""
    padded = pad_to(words, num_replicas)
    return padded.reshape(num_replicas, padded.size // num_replicas)[index, None]


def share_counts(
    shape: tuple[int, ...], dtype: Any, exact: bool, num_replicas: int
) -> tuple[int, int | None]:
    """What `unpack` needs for a leaf; `num_replicas` is 0 unless it is encoded in shares.

    Shares are carried exactly under any code, because replicas must agree to the bit.
    """
    if num_replicas:
        return -(-num_words(shape, dtype) // num_replicas), None
    words, values = symbol_counts(shape, dtype, exact)
    return words, None if value_dtype(dtype, exact) is None else values
