"""A directory with nothing to restore may be the wrong one: a part of a run, or above one."""

import posixpath

from perturbax.durable import _keys
from perturbax.durable._catalog import Catalog
from perturbax.durable._plain import TREE_METADATA, list_plain
from perturbax.errors import InputError
from perturbax.storage import Store, in_parallel, open_store

_MOST_FOLDERS = 64


def check_not_misplaced(store: Store) -> list[str]:
    """Raise if `store` is a part of a run. Returns the runs that lie directly in it."""
    parts = store.root.split("/")
    for depth in range(1, min(4, len(parts) - 3 * (not store.can_move) + 1)):
        above = "/".join(parts[:-depth]) or "/"
        if f"{parts[-depth]}/" in _keys.PARTS and _holds_run(open_store(above)):
            raise InputError(
                f"{store.root} is a part of the run in {above}. Give the Manager that directory, "
                "and choose among its checkpoints with `restore(..., step=)`."
            )
    if any(store.read(file, 0, 1) is not None for file in (_keys.LABEL, TREE_METADATA)):
        parent = posixpath.dirname(store.root)
        is_item = store.read(_keys.LABEL, 0, 1) is None and not parts[-1][-1:].isdigit()
        raise InputError(
            f"{store.root} is one checkpoint. Give the Manager the run's directory, which has a "
            f"folder for each step, such as {posixpath.dirname(parent) if is_item else parent}, "
            "and choose among them with `restore(..., step=)`."
        )
    below = [f"{store.root}/{name}" for name in store.folders("", _keys.PARTS)[:_MOST_FOLDERS]]
    found = in_parallel(lambda root: _holds_run(open_store(root), plain=True), below)
    return [root for root, holds in zip(below, found, strict=True) if holds]


def run_above(store: Store) -> str | None:
    """The run whose `full` folder `store` is, if it is one's."""
    parent, name = posixpath.split(store.root)
    is_inside = f"{name}/" == _keys.FULL and not parent.endswith(":")
    return parent if is_inside and _holds_run(open_store(parent)) else None


def _holds_run(store: Store, *, plain: bool = False) -> bool:
    try:
        return bool(Catalog(store).scan().names() or (plain and list_plain(store, "")))
    except OSError as error:
        if store.can_move or isinstance(error, PermissionError):  # It is not ours to look into.
            return False
        raise
