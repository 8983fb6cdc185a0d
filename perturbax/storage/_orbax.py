"""Orbax checkpoints of a state and of a patch's bytes.

We drive Orbax's handlers and not its checkpointers, whose barriers neither say who is late nor
survive one rank's failure. The commit protocol around them is in `_write`.
"""

import json
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from perturbax.errors import StorageError
from perturbax.layout.boxes import Box
from perturbax.layout.leaves import PyTree
from perturbax.layout.words import is_key
from perturbax.storage._seal import list_files, list_names, stays_inside

ITEM = "default"  # Where a `CheckpointManager` looks for a lone item.
PATCH_FILE = "packed/0"  # One uncompressed Zarr chunk: the packed bytes as they are.
MARKER = "commit_success.txt"
_STEP_METADATA = "_CHECKPOINT_METADATA"
_OURS = re.compile(rf"{ITEM}|rank\d+|{_STEP_METADATA}|{re.escape(MARKER)}")


def leaf_names(tree: PyTree) -> list[str]:
    """What Orbax calls each leaf."""
    paths = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def arrange(treedef: Any, values: Sequence[Any]) -> tuple[PyTree, list[str | None]]:
    """The tree to hand to Orbax, and the name that each leaf has there.

    Orbax refuses empty arrays, so they become None. Where it would confuse two leaves, as in
    `{"a.b": x, "a": {"b": y}}`, or the state is a bare array, the tree becomes a flat list.
    """
    names = leaf_names(treedef.unflatten(values))
    values = [None if 0 in np.shape(x) else x for x in values]
    if len(set(names)) < len(values) or not all(map(stays_inside, names)):
        tree, names = values, [str(i) for i in range(len(values))]
    else:
        tree = treedef.unflatten(values)
    return tree, [None if x is None else name for x, name in zip(values, names, strict=True)]


class _ShardHandler(ocp.type_handlers.ArrayHandler):
    """Writes each shard from its first replica: splitting it would start device programs."""

    def __init__(self) -> None:
        super().__init__(use_replica_parallel=False)

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        # Only the standard handler notes which arrays are keys, for a plain Orbax restore.
        standard = ocp.type_handlers.get_type_handler(jax.Array)
        futures = []
        for keys, serialize in (True, standard.serialize), (False, super().serialize):
            # Each call writes on a thread of its own, and Orbax's limit on bytes in flight is not
            # safe to share between threads.
            for future in futures:
                future.result()
            items = zip(values, infos, args, strict=True)
            if part := [item for item in items if is_key(item[0].dtype) == keys]:
                futures += await serialize(*map(list, zip(*part, strict=True)))
        return futures


def _state_handler() -> ocp.PyTreeCheckpointHandler:
    handlers = ocp.type_handlers
    scalars = handlers.ScalarHandler()
    registry = handlers.create_type_handler_registry(
        (jax.Array, _ShardHandler()),
        (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
        *((kind, scalars) for kind in (int, float, np.number)),
    )
    # Compressing trained floats saves 7% of the bytes and takes longer than writing them.
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)


def write_state(folder: epath.Path, tree: PyTree) -> None:
    """Write this process's shards."""
    (folder / ITEM).mkdir(parents=True, exist_ok=True)
    _state_handler().save(folder / ITEM, args=ocp.args.PyTreeSave(tree))


def finish_state(folder: epath.Path, label: str) -> None:
    """Join what all processes wrote into a step that a plain `CheckpointManager` accepts."""
    _state_handler().finalize(folder / ITEM)
    if not (folder / ITEM / "manifest.ocdbt").exists():  # Orbax would only log this.
        raise StorageError(
            f"Orbax could not join the shards in {folder}, so nothing was committed. It reads "
            "square brackets in a path as a pattern: use a directory without them."
        )
    handler = ocp.StandardCheckpointHandler
    metadata = {
        "item_handlers": {ITEM: handler.typestr()},
        "init_timestamp_nsecs": time.time_ns(),
        "commit_timestamp_nsecs": time.time_ns(),
        "custom_metadata": {"perturbax": label},
    }
    (folder / _STEP_METADATA).write_text(json.dumps(metadata))
    _mark_complete(folder / ITEM)
    _mark_complete(folder)


def _mark_complete(folder: epath.Path) -> None:
    (folder / MARKER).write_text("Written whole.\n")  # On object stores Orbax looks for this file.


def read_label(folder: epath.Path) -> str:
    """The label that `finish_state` gave a step, or nothing if it did not write that step."""
    try:
        return str(
            json.loads((folder / _STEP_METADATA).read_text())["custom_metadata"]["perturbax"]
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return ""


def read_boxes(
    item: epath.Path,
    wanted: Sequence[tuple[str, Sequence[Box]]],
    *,
    ocdbt: bool = True,
    zarr3: bool = False,
) -> list[list[np.ndarray]]:
    """Read some boxes of the named arrays, all at once, and nothing else."""
    context = ocp.type_handlers.get_ts_context()
    opening = []
    for name, _ in wanted:
        info = ocp.type_handlers.ParamInfo(
            name=name, parent_dir=item, use_zarr3=zarr3, ts_context=context
        )
        spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=ocdbt)
        opening.append(ts.open(spec, open=True, context=context))
    reading = [
        [array.result()[tuple(slice(*side) for side in box)].read() for box in boxes]
        for array, (_, boxes) in zip(opening, wanted, strict=True)
    ]
    return [[future.result() for future in futures] for futures in reading]


class _AnyRankHandler(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler writes NumPy arrays on process 0 only, and says nothing."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for value, info in zip(values, infos, strict=True):
            spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=False)
            spec["metadata"] = {"chunks": value.shape, "compressor": None}
            spec["store_data_equal_to_fill_value"] = True
            array = await ts.open(spec, create=True, dtype=value.dtype, shape=value.shape)
            await array.write(value, can_reference_source_data_indefinitely=True)
        return []


def write_packed(folder: epath.Path, packed: np.ndarray) -> None:
    """Write this process's part of a patch, as a checkpoint of its own."""
    rank, handlers = jax.process_index(), ocp.type_handlers
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_compression=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(rank, {rank}),
        type_handler_registry=handlers.create_type_handler_registry(
            (np.ndarray, _AnyRankHandler()),
            (jax.Array, handlers.ArrayHandler()),  # Unused, but without it Orbax logs a warning.
        ),
    )
    folder.mkdir(parents=True, exist_ok=True)
    handler.save(folder, args=ocp.args.PyTreeSave({"packed": packed}))
    _mark_complete(folder)


def own_files(folder: epath.Path) -> list[epath.Path]:
    """The files of the checkpoint in `folder`, without any that the user put beside them."""
    return [file for path in _own_entries(folder) for file in list_files(path)]


def holds_checkpoint(folder: epath.Path) -> bool:
    return folder.is_dir() and bool(_own_entries(folder))


def remove_checkpoint(folder: epath.Path) -> None:
    # The commit marker goes first, so that plain Orbax never sees half a checkpoint.
    for path in sorted(_own_entries(folder), key=lambda path: path.is_dir()):
        path.rmtree() if path.is_dir() else path.unlink(missing_ok=True)


def _own_entries(folder: epath.Path) -> list[epath.Path]:
    return [folder / name for name in list_names(folder) if _OURS.fullmatch(name)]
