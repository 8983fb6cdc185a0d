"""Whole pytrees of stacked shards, and how they are checked against their checksums.

Every leaf has a leading axis with a row per data shard. The checksums are a tree of the same
structure that holds, in the place of each leaf, an array or a `Symbols` (see `as_entry`).
"""

from typing import Any, NamedTuple

import jax

from perturbax.codes._forms import as_array, describe
from perturbax.codes._matrices import Matrices
from perturbax.codes._plans import Plan
from perturbax.codes._symbols import Symbols, symbol_counts, value_dtype
from perturbax.errors import InputError


class WideSymbols(Symbols):
    """The checksums of a 64-bit leaf.

    `jit` narrows such a leaf unless x64 is on, and padding can hide the change of size. The type
    shows it, where decoding would otherwise give wrong values.
    """


class CodedLeaf(NamedTuple):
    """A leaf of the shards, together with its checksums."""

    name: str  # Its path, for error messages.
    rows: Any  # The leaf as an array, with a row per data shard.
    stored: Symbols  # Arrays with a row per checksum.


def match(matrices: Matrices, shards: Any, checksums: Any) -> tuple[list[CodedLeaf], Any]:
    """Pair each leaf of `shards` with its checksums, and also give the structure of `shards`.

    Raises:
        InputError: If the checksums differ in structure, shape or dtype from what `encode` gives.
    """
    names, leaves, structure = stacked_leaves(matrices, shards)
    try:
        entries = structure.flatten_up_to(checksums)
    except ValueError as error:
        raise InputError(f"The checksums belong to another tree than the shards: {error}") from None
    stored = [entry if isinstance(entry, Symbols) else Symbols(entry) for entry in entries]
    coded = [CodedLeaf(*fields) for fields in zip(names, leaves, stored, strict=True)]
    for name, leaf, symbols in coded:
        if isinstance(symbols, WideSymbols) != _is_wide(leaf.dtype):
            raise InputError(
                f"{name} is {leaf.dtype}, but had another width when it was encoded. `jit` narrows "
                "64-bit NumPy leaves: encode and decode both inside it, or both outside."
            )
        words, values = symbol_counts(leaf.shape[1:], leaf.dtype, matrices.exact)
        needed = [f"uint32{[matrices.num_checksums, words + -words % matrices.num_parts]}"]
        if (real := value_dtype(leaf.dtype, matrices.exact)) is not None:
            needed.append(f"{real}{[matrices.num_checksums, values]}")
        if (found := [describe(array) for array in symbols if array is not None]) != needed:
            raise InputError(
                f"{name} is {describe(leaf)}, whose checksums under {matrices} are "
                f"{' and '.join(needed)}, not {' and '.join(found) or None}. Pass what this "
                "code's `encode` returned for these shards."
            )
    return coded, structure


def as_entry(symbols: Symbols, dtype: Any) -> Any:
    """What a tree of checksums holds for a leaf of `dtype`: where that is enough, a plain array."""
    if _is_wide(dtype):
        return WideSymbols(*symbols)
    return symbols.words if symbols.values is None else symbols


def require_digits(name: str, dtype: Any, plan: Plan) -> None:
    """Raise if rounding in this plan's decode could swamp every digit of a leaf of `dtype`."""
    if str(real := value_dtype(dtype, plan.code.exact)) in plan.swamped:
        raise InputError(
            f"{name} cannot be rebuilt: {plan.code} is so badly conditioned for these losses that "
            f"no digit of a {real} is safe. Use `codes.exact`, or more checksums."
        )


def stacked_leaves(matrices: Matrices, shards: Any) -> tuple[list[str], list[Any], Any]:
    """The names, leaves and structure of `shards`, each leaf checked to have a row per shard."""
    pairs, structure = jax.tree.flatten_with_path(shards)
    names = [f"shards{jax.tree_util.keystr(path)}" for path, _ in pairs]
    leaves = [as_array(name, leaf) for name, (_, leaf) in zip(names, pairs, strict=True)]
    for name, leaf in zip(names, leaves, strict=True):
        if leaf.shape[:1] != (matrices.num_data,):
            raise InputError(
                f"{name} has shape {leaf.shape}, but {matrices} needs a leading axis of "
                f"{matrices.num_data}, one row per shard. Stack the shards, or use a scheme, which "
                "takes a list of shards or a sharded state."
            )
    return names, leaves, structure


def _is_wide(dtype: Any) -> bool:
    return str(dtype) in ("int64", "uint64", "float64", "complex128")
