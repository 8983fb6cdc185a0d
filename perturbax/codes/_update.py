"""Checksums are linear, so a change to one shard updates them without the other shards."""

from typing import Any

import jax
import numpy as np

from perturbax.codes._forms import as_array, describe, is_traced
from perturbax.codes._leaves import run
from perturbax.codes._matrices import Matrices
from perturbax.codes._symbols import Symbols, lift, matmul, namespace, pad_to
from perturbax.codes._trees import as_entry
from perturbax.counts import whole_number
from perturbax.errors import InputError


def difference(matrices: Matrices, old: Any, new: Any) -> Any:
    """The symbols of the shard `new` minus those of `old`, in a tree shaped like the checksums.

    Floating-point differences are halved so that they cannot overflow; `update` doubles them.
    """
    if jax.tree.structure(old) != jax.tree.structure(new):
        raise InputError(
            f"The old shard is a {jax.tree.structure(old)} and the new one a "
            f"{jax.tree.structure(new)}. Encode again when the structure changes."
        )

    def subtract(path: Any, old: Any, new: Any) -> Any:
        name = f"shard{jax.tree_util.keystr(path)}"
        old, new = as_array(name, old), as_array(name, new)
        if describe(old) != describe(new):
            raise InputError(
                f"{name} was {describe(old)} and is now {describe(new)}. "
                "Encode again when a shape or a dtype changes."
            )
        return as_entry(run(_difference, matrices, new, old), new.dtype)

    return jax.tree.map_with_path(subtract, old, new)


def update(matrices: Matrices, checksums: Any, index: Any, change: Any) -> Any:
    """`checksums` plus `change`, a result of `difference`, weighted as shard `index` is."""
    if not is_traced(index):
        index = whole_number("index", np.asarray(index).tolist(), least=0)
        if index >= matrices.num_data:
            raise InputError(
                f"index is {index}, but {matrices} has shards 0 to {matrices.num_data - 1}."
            )
    if jax.tree.structure(checksums) != jax.tree.structure(change):
        raise InputError("The change fits other checksums. Make it with this code's `difference`.")

    def add(path: Any, stored: Any, change: Any) -> Any:
        if (stored.dtype, stored.shape) != (change.dtype, (matrices.num_checksums, *change.shape)):
            raise InputError(
                f"checksums{jax.tree_util.keystr(path)} is {describe(stored)}, which does not fit "
                f"a change of {describe(change)}. Pass one shard, with no leading axis, to "
                "`difference`."
            )
        return run(_add, matrices, stored, change, index)

    return jax.tree.map_with_path(add, checksums, change)


def _difference(matrices: Matrices, new: Any, old: Any) -> Symbols:
    before, after = lift(old[None], matrices.exact), lift(new[None], matrices.exact)
    words = pad_to(after.words - before.words, matrices.num_parts)[0]
    if after.values is None:
        return Symbols(words)
    return Symbols(words, after.values[0] / 2 - before.values[0] / 2)  # Halves cannot overflow.


def _add(matrices: Matrices, stored: Any, change: Any, index: Any) -> Any:
    matrix = matrices.binary if stored.dtype == np.uint32 else 2 * matrices.weights
    parts = len(matrix) // matrices.num_checksums
    blocks = namespace(stored).asarray(matrix).reshape(len(matrix), matrices.num_data, parts)
    added = matmul(blocks[:, index], change.reshape(parts, len(change) // parts))
    return stored + added.reshape(stored.shape)
