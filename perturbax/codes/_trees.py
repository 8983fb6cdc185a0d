"""Checks that a tree of shards, its checksums and a plan belong together."""

from typing import TYPE_CHECKING, Any

import jax

from perturbax.codes._forms import as_array, describe
from perturbax.codes._solvers import Plan
from perturbax.codes._symbols import Symbols, symbol_counts, value_dtype
from perturbax.errors import InputError

if TYPE_CHECKING:
    from perturbax.codes._code import Code


class WideSymbols(Symbols):
    """The checksums of a 64-bit leaf.

    `jit` narrows such a leaf unless x64 is on, and padding can hide the change of size. The type
    shows it, where decoding would otherwise give wrong values.
    """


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


def stored_symbols(code: "Code", shards: Any, checksums: Any) -> list[Symbols]:
    """The checksums of each leaf of `shards`, checked to be what `encode` gives for it."""
    names, leaves, structure = stacked_leaves(code, shards)
    try:
        entries = structure.flatten_up_to(checksums)
    except ValueError as error:
        raise InputError(f"The checksums belong to another tree than the shards: {error}") from None
    stored = [entry if isinstance(entry, Symbols) else Symbols(entry) for entry in entries]
    for name, leaf, symbols in zip(names, leaves, stored, strict=True):
        if isinstance(symbols, WideSymbols) != _is_wide(leaf.dtype):
            raise InputError(
                f"{name} is {leaf.dtype}, but had another width when it was encoded. `jit` narrows "
                "64-bit NumPy leaves: encode and decode both inside it, or both outside."
            )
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


def word_parts(code: "Code") -> int:
    """The number of parts into which words are cut, under an approximate code too."""
    return len(code._binary) // code.num_checksums


def as_entry(symbols: Symbols, dtype: Any) -> Any:
    """What a tree of checksums holds for a leaf of `dtype`: where that is enough, a plain array."""
    if _is_wide(dtype):
        return WideSymbols(*symbols)
    return symbols.words if symbols.values is None else symbols


def require_digits(code: "Code", name: str, dtype: Any, plan: Plan) -> None:
    """Refuse a decode that would leave no digit of this leaf."""
    if str(real := value_dtype(dtype, code.exact)) in plan.swamped:
        raise InputError(
            f"{name} cannot be rebuilt: {code} is so badly conditioned for these losses that no "
            f"digit of a {real} is safe. Use `codes.exact`, or more checksums."
        )


def _is_wide(dtype: Any) -> bool:
    return str(dtype) in ("int64", "uint64", "float64", "complex128")
