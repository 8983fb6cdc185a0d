"""Encoding and decoding of one leaf, in NumPy or in JAX."""

from typing import TYPE_CHECKING, Any

import numpy as np

from perturbax.codes import _numpy_kernels, _value_kernels, _xla_kernels
from perturbax.codes._forms import keep_weak_type
from perturbax.codes._solvers import Plan
from perturbax.codes._symbols import Symbols, lift, lower, matmul, namespace

if TYPE_CHECKING:
    from perturbax.codes._code import Code


def encode_leaf(code: "Code", leaf: Any) -> Symbols:
    """The checksums of one leaf."""
    if _is_large_and_real(code, leaf):
        return _value_kernels.encode(code.matrix, code._binary, leaf.reshape(len(leaf), -1))
    words, values = _lift_lazily(code, leaf)
    sums = None if values is None else matmul(code.matrix, values)
    return Symbols(encode_words(code, words), sums)


def decode_leaf(code: "Code", leaf: Any, stored: Symbols, plan: Plan) -> Any:
    """One leaf, with the plan's targets rebuilt and the other rows untouched."""
    if _is_large_and_real(code, leaf):
        rows = leaf.reshape(len(leaf), -1)
        new = _value_kernels.decode(code.matrix, code._binary, rows, stored, plan)
        return keep_weak_type(new.reshape(leaf.shape), leaf)
    words, values = _lift_lazily(code, leaf)
    words = decode_words(code, words, stored.words, plan)
    if _is_words(code, leaf):
        new = words.reshape(leaf.shape)
    elif values is None:
        new = lower(Symbols(words), leaf.shape[1:], leaf.dtype)
    else:
        values = decode_values(code, values, stored.values, plan)
        alive = plan.alive[: len(leaf)].reshape(-1, *[1] * (leaf.ndim - 1))
        new = lower(Symbols(words, values), leaf.shape[1:], leaf.dtype)
        new = namespace(leaf).where(alive, leaf, new)
    return keep_weak_type(new, leaf)


def encode_words(code: "Code", words: Any) -> Any:
    """The checksums of `uint32[num_data, n]`."""
    return _kernels(words).encode(code._binary, words)


def decode_words(code: "Code", words: Any, stored: Any, plan: Plan) -> Any:
    """`words` with the plan's targets rebuilt."""
    return _kernels(words).decode(code._binary, words, stored, plan)


def decode_values(code: "Code", values: Any, stored: Any, plan: Plan) -> Any:
    """`values` with the plan's targets rebuilt."""
    values, _, found = estimate_values(code, values, stored, plan)
    if not isinstance(values, np.ndarray):
        return values.at[plan.targets].set(found, mode="drop")
    real = plan.targets < code.num_data
    values[plan.targets[real]] = found[real]
    return values


def estimate_values(code: "Code", values: Any, stored: Any, plan: Plan) -> tuple[Any, Any, Any]:
    """The survivors with zeros for the lost, their syndromes, and a row for each target."""
    assert plan.values is not None
    xp, alive = namespace(values), plan.alive[:, None]
    values = xp.where(alive[: code.num_data], values, 0)  # Multiplying would let a NaN through.
    syndromes = xp.where(alive[code.num_data :], stored - matmul(code.matrix, values), 0)
    found = matmul(plan.values.solve, syndromes) * plan.values.gain.astype(values.dtype)
    return values, syndromes, found


def _kernels(words: Any) -> Any:
    return _numpy_kernels if isinstance(words, np.ndarray) else _xla_kernels


def _is_words(code: "Code", leaf: Any) -> bool:
    """Whether the device kernels can read this leaf as it is."""
    plain = str(leaf.dtype) in ("uint32", "int32") or (code.exact and str(leaf.dtype) == "float32")
    return plain and not isinstance(leaf, np.ndarray)


def _is_large_and_real(code: "Code", leaf: Any) -> bool:
    """Whether the tuned kernels for weighted leaves apply."""
    large = not isinstance(leaf, np.ndarray) and leaf.size >= len(leaf) * _value_kernels.MIN_SIZE
    return large and not code.exact and str(leaf.dtype) in ("float32", "float64")


def _lift_lazily(code: "Code", leaf: Any) -> Symbols:
    if _is_words(code, leaf):
        return Symbols(leaf.reshape(len(leaf), leaf.size // len(leaf)))
    return lift(leaf, code.exact)
