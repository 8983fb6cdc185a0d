"""Removing a step because the user says so. One rank does it all, while no save is under way."""

import contextlib
import os
import shutil

from perturbax.durable import _keys, _places
from perturbax.durable._catalog import Catalog
from perturbax.durable._history import read_history
from perturbax.storage import Store, in_parallel

_UNFINISHED = ".orbax-checkpoint-tmp"  # Neither Orbax nor we take such a folder for a step.


def delete_step(catalog: Catalog, step: int, *, with_patches_before: bool = False) -> None:
    """Remove every save of `step`, and the patches that build on one.

    Each is marked as pending first, so that a later save clears away what a crash leaves.

    Args:
        with_patches_before: Also remove all patches on the newest full checkpoint.
    """
    store, history = catalog.store, read_history(catalog)
    newest = history.fulls[0].name if history.fulls and with_patches_before else None
    names = {name for name in history.records if name.step == step}
    for name, chain in history.chains.items():
        if any(x.name in names for x in chain) or (name.is_patch and chain[0].name == newest):
            names.add(name)
    shown = {record.name.step for record in history.fulls} - {step}
    for name in sorted(names, reverse=True):  # No patch is ever without its parent.
        catalog.mark_pending(name, num_ranks := history.records[name].num_ranks)
        store.delete(_keys.record(name))
        if name.is_patch:
            keys = [_keys.patch(name, rank) for rank in range(num_ranks)]
            in_parallel(store.delete, keys + store.files(_keys.patch_folder(name)))
        else:
            _places.hide(store, name, shown)
            _places.erase(store, name, shown)
        store.delete(_keys.extras(name))
        store.delete(_keys.pending(name))


def delete_plain(store: Store, folder: str) -> None:
    """Remove a checkpoint that plain Orbax wrote. It stops being a step before its files go."""
    if store.can_move:
        hidden = folder.removesuffix("/") + _UNFINISHED
        _clear(store, hidden)
        store.move(folder.removesuffix("/"), hidden)
        _clear(store, hidden)
    else:
        store.delete(folder + _keys.MARKER)
        in_parallel(store.delete, store.files(folder))


def delete_unfinished_plain(store: Store) -> None:
    """Remove the temporary folders that plain Orbax has left in a file system."""
    for name in store.folders("") if store.can_move else ():
        if _UNFINISHED in name:
            _clear(store, name)


def _clear(store: Store, folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(os.path.join(store.root, folder))
