"""Checksums are linear, so a change to one shard updates them without the other shards."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from perturbax.codes._forms import as_array, describe, is_traced, run
from perturbax.codes._symbols import Symbols, lift, matmul, namespace, pad_to
from perturbax.codes._trees import as_entry, word_parts
from perturbax.counts import whole_number
from perturbax.errors import InputError

if TYPE_CHECKING:
    from perturbax.codes._code import Code


def difference(code: "Code", old: Any, new: Any) -> Any:
    """See `Code.difference`."""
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
        return as_entry(run(_difference, code, new, old), new.dtype)

    return jax.tree.map_with_path(subtract, old, new)


def update(code: "Code", checksums: Any, index: Any, change: Any) -> Any:
    """See `Code.update`."""
    if not is_traced(index):
        index = whole_number("index", np.asarray(index).tolist(), least=0)
        if index >= code.num_data:
            raise InputError(f"index is {index}, but {code} has shards 0 to {code.num_data - 1}.")
    if jax.tree.structure(checksums) != jax.tree.structure(change):
        raise InputError("The change fits other checksums. Make it with this code's `difference`.")

    def add(path: Any, stored: Any, change: Any) -> Any:
        if (stored.dtype, stored.shape) != (change.dtype, (code.num_checksums, *change.shape)):
            raise InputError(
                f"checksums{jax.tree_util.keystr(path)} is {describe(stored)}, which does not fit "
                f"a change of {describe(change)}. Pass one shard, with no leading axis, to "
                "`difference`."
            )
        return run(_add, code, stored, change, index)

    return jax.tree.map_with_path(add, checksums, change)


def _difference(code: "Code", new: Any, old: Any) -> Symbols:
    before, after = lift(old[None], code.exact), lift(new[None], code.exact)
    words = pad_to(after.words - before.words, word_parts(code))[0]
    if after.values is None:
        return Symbols(words)
    return Symbols(words, after.values[0] / 2 - before.values[0] / 2)  # Halves cannot overflow.


def _add(code: "Code", stored: Any, change: Any, index: Any) -> Any:
    matrix = code._binary if stored.dtype == np.uint32 else 2 * code.matrix
    parts = len(matrix) // code.num_checksums
    blocks = namespace(stored).asarray(matrix).reshape(len(matrix), code.num_data, parts)
    added = matmul(blocks[:, index], change.reshape(parts, len(change) // parts))
    return stored + added.reshape(stored.shape)
