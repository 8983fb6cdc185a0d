"""Encoding, decoding and updating one leaf, which has a row per data shard."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from perturbax.codes import _sums
from perturbax.codes._forms import is_traced, keep_weak_type, to_device_memory
from perturbax.codes._matrices import Matrices
from perturbax.codes._plans import Plan
from perturbax.codes._rows import Rows, namespace, repeat
from perturbax.codes._symbols import (
    Symbols,
    floor_words,
    from_real,
    lift,
    lower,
    pad_to,
    symbol_counts,
    to_real,
    value_dtype,
)
from perturbax.errors import InputError
from perturbax.layout.words import from_bits, from_words, num_words, to_bits, to_words


def run(function: Callable[..., Any], matrices: Matrices, leaf: Any, *rest: Any) -> Any:
    """Call `function(matrices, leaf, *rest)` where the leaf is: in NumPy, or under `jit`.

    `function` must accept both kinds of array. It is compiled once for each code and shape.
    """
    if isinstance(leaf, np.ndarray) and not is_traced(rest):
        with np.errstate(all="ignore"):  # Lost shards hold garbage.
            return function(matrices, leaf, *jax.tree.map(np.asarray, rest))
    if isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise InputError(f"`jit` would narrow a NumPy {leaf.dtype} leaf. Call this outside `jit`.")
    return _jitted(function, matrices, to_device_memory(leaf), *rest)


def encode(matrices: Matrices, leaf: Any) -> Symbols:
    """The checksums of one leaf, as arrays with a row per checksum."""
    words, values = lift_rows(matrices, leaf)
    sums = values and _sums.encode(matrices.weights, values)
    return Symbols(_sums.encode(matrices.binary, words), sums)


def decode(matrices: Matrices, leaf: Any, stored: Symbols, plan: Plan) -> Any:
    """One leaf, with the plan's targets rebuilt and the other rows untouched."""
    xp, count = namespace(leaf), len(leaf)
    words, values = lift_rows(matrices, leaf.copy() if xp is np else leaf, plan.alive[:count])
    words = _sums.decode(matrices.binary, words, stored.words, plan)
    if values is None:
        return keep_weak_type(_from_words(words.array, leaf), leaf)
    real, size = values.array.dtype, values.length
    floors = words.columns(0, num_words((), real))
    marked = xp.count_nonzero(words.array) > xp.count_nonzero(floors)
    floors = from_words(floors, (count,), real)
    values = _sums.decode(matrices.weights, values, stored.values, plan, floors)

    def put_marks(i: Any, values: Rows) -> Rows:
        row = plan.targets[i]
        symbols = Symbols(words.read(row, 0, words.length), values.read(row, 0, size))
        return values.write(row, 0, lower(symbols, (size,), real))

    new = repeat(((plan.targets < count) & marked).sum(), put_marks, values).array
    new = new if real == leaf.dtype else from_real(new.reshape(count, size), leaf.dtype)
    return keep_weak_type(new.reshape(leaf.shape), leaf)


def difference(matrices: Matrices, new: Any, old: Any) -> Symbols:
    """The symbols of one shard minus another's. Values are halved, so that none can overflow."""
    before, after = lift(old, matrices.exact), lift(new, matrices.exact)
    words = pad_to(after.words - before.words, matrices.num_parts)
    return Symbols(words, None if after.values is None else after.values / 2 - before.values / 2)


def add(matrices: Matrices, stored: Any, change: Any, index: Any) -> Any:
    """One array of checksums plus one array of a `difference`, weighted as shard `index` is."""
    matrix = matrices.binary if stored.dtype == np.uint32 else 2 * matrices.weights
    blocks = namespace(stored).asarray(matrix).reshape(len(matrix), matrices.num_data, -1)
    return stored + _sums.encode(blocks[:, index], Rows.of(change, 1))


def lift_rows(matrices: Matrices, leaf: Any, alive: Any = True) -> Symbols:
    """What `lift` gives for each shard, as `Rows` for `_sums`, which finishes the work as it reads.

    Marks are worked out only if a shard that is `alive` needs any.
    """
    xp, count, size = namespace(leaf), len(leaf), leaf.size // len(leaf)
    if value_dtype(leaf.dtype, matrices.exact) is None:
        return Symbols(Rows.of(_to_words(leaf), count))
    leaf = to_real(leaf.reshape(count, size)) if leaf.dtype.kind == "c" else leaf
    values, (least, most) = Rows.of(leaf, count), _extremes(leaf)
    length = symbol_counts((values.length,), leaf.dtype, exact=False).words

    def put_floor(i: Any, words: Rows) -> Rows:
        return words.write(i, 0, floor_words(least[i, None]))

    def put_all(i: Any, words: Rows) -> Rows:
        return words.write(i, 0, lift(values.read(i, 0, values.length), exact=False).words)

    words = repeat(count, put_floor, values.zeros(count, length, np.uint32))
    marked = (~(xp.isfinite(least) & xp.isfinite(most)) & alive).any()
    return Symbols(repeat(xp.where(marked, count, 0), put_all, words), values)


def _to_words(leaf: Any) -> Any:
    """The words of each shard in turn, or the leaf itself if `_sums` can read it as it is."""
    if str(leaf.dtype) in ("float32", "int32", "uint32"):
        return leaf
    xp, bits = namespace(leaf), to_bits(leaf)
    if len(bits) // len(leaf) % (per_word := 4 // bits.dtype.itemsize):  # Each starts a new word.
        bits = xp.hstack([pad_to(shard, per_word) for shard in xp.split(bits, len(leaf))])
    return to_words(bits)


def _from_words(words: Any, like: Any) -> Any:
    """Undo `_to_words`."""
    if words.dtype == like.dtype:
        return words.reshape(like.shape)
    if (size := like.size // len(like) * like.dtype.itemsize) % 4:
        unit = 1 if isinstance(words, np.ndarray) else like.dtype.itemsize
        bits = from_words(words.ravel(), (words.size * 4 // unit,), f"uint{8 * unit}")
        words = Rows.of(bits, len(like)).columns(0, size // unit)
    return from_bits(words.ravel(), like.shape, like.dtype)


def _extremes(leaf: Any) -> Any:
    """The least and the greatest value of each shard, in one pass for JAX. A NaN is both."""
    axes, top = tuple(range(1, leaf.ndim)), leaf.dtype.type(np.inf)
    if isinstance(leaf, np.ndarray):
        return leaf.min(axes, initial=top), leaf.max(axes, initial=-top)
    return lax.reduce(
        (leaf, leaf), (top, -top), lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), axes
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(function: Callable[..., Any], matrices: Matrices, *arrays: Any) -> Any:
    def gather(array: jax.Array) -> jax.Array:  # Slicing along an explicit axis would raise.
        sharding = jax.typeof(array).sharding
        return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array

    return function(matrices, *jax.tree.map(gather, arrays))
