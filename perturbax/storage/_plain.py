"""Checkpoints that plain Orbax wrote, from which a run can go on. They are only ever read."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from perturbax.errors import DamageError
from perturbax.layout.boxes import Box
from perturbax.layout.leaves import Leaf
from perturbax.layout.words import is_key
from perturbax.storage import _orbax
from perturbax.storage._schema import Pieces, StoredLeaf, check_template
from perturbax.storage._seal import is_local, list_names

_STEP = re.compile(r"(?:.+_)?([0-9]{1,18})")  # With Orbax's optional `step_prefix`.
_TREE_METADATA = "_METADATA"


@dataclasses.dataclass(frozen=True, order=True)
class Plain:
    step: int
    folder: epath.Path


@dataclasses.dataclass(frozen=True)
class _Array:
    item: epath.Path
    zarr3: bool
    metadata: Any  # Orbax's: its name, shape and dtype.


def list_plain(parent: epath.Path) -> list[Plain]:
    """The finished steps that lie directly in `parent`."""
    matches = (match for name in list_names(parent) if (match := _STEP.fullmatch(name)))
    steps = (Plain(int(match[1]), parent / match[0]) for match in matches)
    return [each for each in steps if _is_finished(each.folder) and _items(each.folder)]


def read_plain(
    plain: Plain, leaves: Sequence[Leaf], names: Sequence[str], wanted: Sequence[Sequence[Box]]
) -> tuple[list[StoredLeaf], list[Pieces]]:
    """The `wanted` boxes of a template's `leaves`, which Orbax knows by these `names`."""
    try:
        arrays = _closest_item(plain.folder, set(names))
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise _unreadable(plain, error) from error
    stored = [
        _describe(leaf, arrays[name].metadata) if name in arrays else StoredLeaf.of(leaf)
        for leaf, name in zip(leaves, names, strict=True)
        if name in arrays or 0 in leaf.shape
    ]
    unknown = sorted(set(arrays) - set(names))
    others = [dataclasses.replace(StoredLeaf.of(leaves[0]), path=f".{name}") for name in unknown]
    check_template(leaves, stored + others, plain.folder)

    pieces: list[Pieces] = [{} for _ in leaves]
    for item, zarr3 in {(array.item, array.zarr3) for array in arrays.values()}:
        own = [i for i, name in enumerate(names) if wanted[i] and arrays[name].item == item]
        requests = [(arrays[names[i]].metadata.name, wanted[i]) for i in own]
        ocdbt = ocp.type_handlers.is_ocdbt_checkpoint(item)
        try:
            found = _orbax.read_boxes(item, requests, ocdbt=ocdbt, zarr3=zarr3)
        except ValueError as error:
            raise _unreadable(plain, error) from error
        for i, values in zip(own, found, strict=True):
            pieces[i] = dict(zip(wanted[i], values, strict=True))
    return stored, pieces


def _is_finished(folder: epath.Path) -> bool:
    """On a file system Orbax renames a step once it is whole; on an object store it marks it."""
    return folder.is_dir() and (is_local(folder) or (folder / _orbax.MARKER).exists())


def _items(folder: epath.Path) -> list[epath.Path]:
    """The folders of a step that hold a pytree."""
    places = [folder, *(folder / name for name in list_names(folder))]
    return [place for place in places if place.is_dir() and (place / _TREE_METADATA).exists()]


def _closest_item(folder: epath.Path, names: set[str]) -> dict[str, _Array]:
    """The arrays of one item, or of all under the items' names: whichever is most like `names`."""
    candidates, together = [], {}
    for item in _items(folder):
        tree = ocp.PyTreeCheckpointHandler().metadata(item)
        arrays = {x.name: _Array(item, tree.use_zarr3, x) for x in jax.tree.leaves(tree.tree)}
        candidates.append(arrays)
        together |= {f"{item.name}.{name}": array for name, array in arrays.items()}
    return min([*candidates, together], key=lambda arrays: len(names ^ set(arrays)))


def _describe(leaf: Leaf, metadata: Any) -> StoredLeaf:
    """What Orbax holds for `leaf`. It records no weak types, so those are the template's."""
    shape = tuple(getattr(metadata, "shape", None) or ())
    numbers = np.dtype(getattr(metadata, "dtype", None) or object).name
    ours = StoredLeaf.of(leaf)
    if is_key(leaf.dtype) and (shape, numbers) == (ours.data_shape, ours.data_dtype):
        return ours
    kind = "numpy" if leaf.kind == "numpy" else "jax"
    scalar = isinstance(metadata, ocp.metadata.ScalarMetadata)
    if leaf.kind == "python" if numbers == ours.dtype else scalar:
        kind = "python"
    weak = kind == "jax" and (leaf.weak or leaf.kind == "python")
    return StoredLeaf(leaf.path, shape, numbers, kind, weak, shape, numbers, (1,) * len(shape))


def _unreadable(plain: Plain, error: Exception) -> DamageError:
    return DamageError(
        f"Orbax's checkpoint {plain.folder} cannot be read: {str(error)[:300]}. Put its files "
        "back, or pass `restore` an earlier `step`."
    )
