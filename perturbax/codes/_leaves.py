"""Encoding and decoding of one leaf, wherever it lives."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from perturbax._errors import InputError
from perturbax.codes import _device_kernels, _host_kernels
from perturbax.codes._plan import Plan
from perturbax.codes._symbols import (
    Symbols,
    lift,
    lower,
    matmul,
    namespace,
    symbol_counts,
    value_dtype,
)

if TYPE_CHECKING:
    from perturbax.codes._code import Code


def stacked_leaves(code: "Code", shards: Any) -> tuple[list[str], list[Any], Any]:
    """The names, leaves and structure of `shards`, each leaf checked to have a row per shard."""
    pairs, structure = jax.tree.flatten_with_path(shards)
    names = [f"shards{jax.tree_util.keystr(path)}" for path, _ in pairs]
    leaves = [as_array(name, leaf) for name, (_, leaf) in zip(names, pairs, strict=True)]
    for name, leaf in zip(names, leaves, strict=True):
        if leaf.shape[:1] != (code.num_data,):
            raise InputError(
                f"{name} has shape {leaf.shape}, but {code} needs a leading axis of "
                f"{code.num_data}, one row per shard. Stack the shards, or use a scheme, which "
                "takes a list of shards or a sharded state."
            )
    return names, leaves, structure


def as_array(name: str, leaf: Any) -> Any:
    """`leaf` as an array of JAX or NumPy. Python's numbers go to NumPy, which keeps 64 bits."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(leaf)
        if not array.dtype.hasobject:
            return array
    raise InputError(
        f"{name} is a {type(leaf).__name__} that does not fit an array of numbers. "
        "Convert it, or leave it out."
    )


def stored_symbols(code: "Code", shards: Any, checksums: Any) -> list[Symbols]:
    """The checksums of each leaf of `shards`, checked to be what `encode` gives for it."""
    names, leaves, structure = stacked_leaves(code, shards)
    try:
        entries = structure.flatten_up_to(checksums)
    except ValueError as error:
        raise InputError(f"The checksums belong to another tree than the shards: {error}") from None
    stored = [entry if isinstance(entry, Symbols) else Symbols(entry) for entry in entries]
    for name, leaf, symbols in zip(names, leaves, stored, strict=True):
        words, values = symbol_counts(leaf.shape[1:], leaf.dtype, code.exact)
        needed = [f"uint32{[code.num_checksums, words + -words % word_parts(code)]}"]
        if (real := value_dtype(leaf.dtype, code.exact)) is not None:
            needed.append(f"{real}{[code.num_checksums, values]}")
        if (found := [describe(array) for array in symbols if array is not None]) != needed:
            raise InputError(
                f"{name} is {describe(leaf)}, whose checksums under {code} are "
                f"{' and '.join(needed)}, not {' and '.join(found) or None}. Pass what this "
                "code's `encode` returned for these shards."
            )
    return stored


def describe(array: Any) -> str:
    """Such as `float32[8, 3]`."""
    if not hasattr(array, "dtype"):
        return type(array).__name__
    return f"{array.dtype}{list(array.shape)}"


def word_parts(code: "Code") -> int:
    """The number of parts into which words are cut, under an approximate code too."""
    return len(code._binary) // code.num_checksums


def as_entry(symbols: Symbols) -> Any:
    """What a tree of checksums holds for one leaf: a plain array, if there are only words."""
    return symbols.words if symbols.values is None else symbols


def require_digits(code: "Code", name: str, dtype: Any, plan: Plan) -> None:
    """Refuse a decode that would leave no digit of this leaf."""
    if str(real := value_dtype(dtype, code.exact)) in plan.swamped:
        raise InputError(
            f"{name} cannot be rebuilt: {code} is so badly conditioned for these losses that no "
            f"digit of a {real} is safe. Use `codes.exact`, or more checksums."
        )


def run(function: Callable[..., Any], code: "Code", leaf: Any, *rest: Any) -> Any:
    """Call `function(code, leaf, *rest)` in NumPy for a NumPy leaf, and else under `jit`."""
    if isinstance(leaf, np.ndarray) and not is_traced(rest):
        with np.errstate(all="ignore"):  # Lost shards hold garbage.
            return function(code, leaf, *jax.tree.map(np.asarray, rest))
    return _jitted(function)(code, jax.tree.map(_to_device_memory, leaf), *rest)


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` has no value yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def place_like(new: Any, old: Any) -> Any:
    """Give a decoded leaf the sharding and the kind of memory that it came with."""
    if isinstance(old, jax.core.Tracer):
        kind = jax.typeof(old)
        new = jax.sharding.reshard(new, kind.sharding) if any(kind.sharding.spec) else new
        in_place = kind.memory_space == jax.typeof(new).memory_space
        return new if in_place else jax.device_put(new, kind.memory_space)
    if isinstance(old, jax.Array) and not is_traced(new) and old.committed:
        return jax.device_put(new, old.sharding)
    return new


def keep_weak_type(new: jax.Array, old: Any) -> jax.Array:
    """Make `new` weakly typed if `old` is, so that the caller's step does not trace again."""
    if not getattr(old, "weak_type", False):
        return new
    return jnp.zeros_like(old).at[...].set(new)


def encode_leaf(code: "Code", leaf: Any) -> Symbols:
    """The checksums of one leaf."""
    return encode_symbols(code, _lift_lazily(code, leaf))


def encode_symbols(code: "Code", symbols: Symbols) -> Symbols:
    """The checksums of symbols with one row per data shard."""
    words, values = symbols
    sums = None if values is None else matmul(code.matrix, values)
    return Symbols(_kernels(words).encode(code._binary, words), sums)


def decode_leaf(code: "Code", leaf: Any, stored: Symbols, plan: Plan) -> Any:
    """One leaf, with the plan's targets rebuilt and the other rows untouched."""
    rebuilt = decode_symbols(code, _lift_lazily(code, leaf), stored, plan)
    if _is_words(code, leaf):
        return keep_weak_type(rebuilt.words.reshape(leaf.shape), leaf)
    new = lower(rebuilt, leaf.shape[1:], leaf.dtype)
    if rebuilt.values is not None:
        alive = plan.alive[: len(leaf)].reshape(-1, *[1] * (leaf.ndim - 1))
        new = namespace(leaf).where(alive, leaf, new)
    return keep_weak_type(new, leaf)


def decode_symbols(code: "Code", symbols: Symbols, stored: Symbols, plan: Plan) -> Symbols:
    """`symbols` with the plan's targets rebuilt."""
    words = _kernels(symbols.words).decode(code._binary, symbols.words, stored.words, plan)
    if symbols.values is None or plan.values is None:
        return Symbols(words)
    xp, alive = namespace(words), plan.alive[:, None]
    values = xp.where(alive[: code.num_data], symbols.values, 0)
    syndromes = xp.where(alive[code.num_data :], stored.values - matmul(code.matrix, values), 0)
    found = matmul(plan.values.solve, syndromes) * plan.values.gain.astype(values.dtype)
    if xp is jnp:
        return Symbols(words, values.at[plan.targets].set(found, mode="drop"))
    real = plan.targets < code.num_data
    values[plan.targets[real]] = found[real]
    return Symbols(words, values)


def _kernels(words: Any) -> Any:
    return _host_kernels if isinstance(words, np.ndarray) else _device_kernels


def _is_words(code: "Code", leaf: Any) -> bool:
    """Whether the device kernels can read this leaf as it is."""
    plain = str(leaf.dtype) in ("uint32", "int32") or (code.exact and str(leaf.dtype) == "float32")
    return plain and not isinstance(leaf, np.ndarray)


def _lift_lazily(code: "Code", leaf: Any) -> Symbols:
    if _is_words(code, leaf):
        return Symbols(leaf.reshape(len(leaf), leaf.size // len(leaf)))
    return lift(leaf, code.exact)


@functools.cache
def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def gathered(code: "Code", *arrays: Any) -> Any:
        return function(code, *jax.tree.map(_gather, arrays))

    return jax.jit(gathered, static_argnums=0)


def _gather(array: jax.Array) -> jax.Array:
    """Replicate an array that is sharded over explicit axes, where slicing it would raise."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def _to_device_memory(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        on_host = jax.typeof(array).memory_space == jax.memory.Space.Host
        return jax.device_put(array, jax.memory.Space.Device) if on_host else array
    if isinstance(array, jax.Array) and array.sharding.memory_kind != "device":
        return jax.device_put(array, array.sharding.with_memory_kind("device"))
    return array
