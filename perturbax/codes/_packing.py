"""One host's leaves as a few vectors of equal segments, ready to be summed with other hosts'.

Each segment goes into a stripe of its own (see `stripes`). `_hosts` and `_mesh_layout` both pack
with these functions, the first in NumPy and the second in JAX.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perturbax.codes._rows import Rows, namespace
from perturbax.codes._symbols import Symbols, lift, pad_to, symbol_counts
from perturbax.codes.stripes import Stripes


def lift_share(shard: Any, exact: bool, replicas: int, index: Any) -> Symbols:
    """The symbols of a shard, or of the share of it that replica `index` encodes, if it has any.

    Shares are carried exactly under any code, because replicas must agree to the bit.
    """
    if not replicas:
        return lift(shard, exact)
    shares = Rows.of(pad_to(lift(shard, exact=True).words, replicas), replicas)
    return Symbols(shares.read(index, 0, shares.length))


def share_counts(shard: Any, exact: bool, replicas: int) -> Symbols:
    """The lengths of what `lift_share` gives for anything of this shape and dtype."""
    counts = symbol_counts(shard.shape, shard.dtype, exact or replicas > 0)
    return Symbols(-(-counts.words // replicas)) if replicas else counts


def pack(stripes: Stripes, leaves: Sequence[Symbols]) -> list[Any]:
    """Vectors of equal segments: all the words first, then the values of each weighted leaf.

    Values are cut leaf by leaf, so that a leaf is only ever summed with itself. Added to a leaf
    of larger values, it would be lost in the rounding.
    """
    count, words = stripes.num_segments, [leaf.words for leaf in leaves]
    padding = -sum(map(len, words)) % (count * stripes.code._matrices.num_parts)
    words.append(np.zeros(padding, np.uint32))
    values = [pad_to(leaf.values, count) for leaf in leaves if leaf.values is not None]
    return [namespace(words[0]).hstack(words), *values]


def unpack(vectors: Sequence[Any], counts: Sequence[Symbols]) -> list[Symbols]:
    """Undo `pack`, given each leaf's `share_counts`. Values keep their padding."""
    (words, *values), leaves, start = vectors, [], 0
    for count in counts:
        own = None if count.values is None else values.pop(0)
        leaves.append(Symbols(words[start : (start := start + count.words)], own))
    return leaves
