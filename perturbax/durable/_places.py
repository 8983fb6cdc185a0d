"""Where a full checkpoint lies, and whether plain Orbax sees it in `full/`.

Orbax must see only what is committed and not set aside. In a file system it sees every folder, so
a checkpoint is written in `spare/`, moves to `full/` after its commit, and back before it goes.
In a bucket it sees only a folder with a marker, so checkpoints lie in their step's folder from
the start, each under its own name, and only the few small files of the view come and go.
Readers try both folders, so a commit never depends on a move.
"""

import json
from collections.abc import Collection, Iterable

from perturbax.durable import _keys
from perturbax.errors import DamageError
from perturbax.formats import Name, Record
from perturbax.storage import Store, in_parallel

FOREIGN = "foreign"


def first_folder(store: Store, name: Name) -> str:
    """Where the ranks write a full checkpoint, and where they find it when it is removed."""
    return _keys.spare_folder(name) if store.can_move else _keys.step_folder(name.step)


def is_spare(store: Store, name: Name) -> bool:
    if not store.can_move:
        return name.kind == "spare"
    return _keys.ITEM in store.folders(_keys.spare_folder(name))


def read_label(store: Store, step: int) -> Name | str | None:
    """Whose view is in a step's folder: a name, `FOREIGN`, or None if it does not say."""
    try:
        text = store.read(_keys.step_folder(step) + _keys.LABEL, limit=2**20)
        custom = json.loads(text or b"").get("custom_metadata") or {}
        return Name.parse(custom.get("perturbax", "")) or FOREIGN
    except (DamageError, ValueError, AttributeError, TypeError):
        return None


def own_files(store: Store, folder: str) -> list[str]:
    """The files in a step's folder, without any that the user put there."""
    keys = store.files(folder)
    return [key for key in keys if key[len(folder) :].partition("/")[0] in _keys.ENTRIES]


def show(store: Store, record: Record) -> None:
    """Let Orbax see a committed checkpoint, unless another is in its place."""
    name, folder = record.name, _keys.step_folder(record.name.step)
    if store.can_move:
        if is_spare(store, name) and _keys.ITEM not in store.folders(folder):
            _move(store, _keys.spare_folder(name), folder)
    elif record.version > 1:
        label = read_label(store, name.step)
        if label is None or (label == name and store.read(folder + _keys.MARKER, 0, 1) is None):
            _write_view(store, name)


def hide(store: Store, name: Name, shown: Collection[int]) -> None:
    """Take a checkpoint out of Orbax's sight. `shown` are the steps of those that stay in it."""
    folder, spare = _keys.step_folder(name.step), _keys.spare_folder(name)
    if is_spare(store, name) or not _has_view(store, name, shown):
        return
    if store.can_move:
        _move(store, folder, spare)
        # A writer that was frozen just before may have taken its successor's folder.
        if (label := _label_in_spare(store, name)) and label[:2] != name[:2]:
            _move(store, spare, folder)
    elif store.read(folder + _keys.full_index(name), 0, 1) is None:  # Format 1 needs the rest.
        store.delete(folder + _keys.MARKER)
    else:
        for file in reversed(_keys.VIEW):
            store.delete(folder + file)


def erase(store: Store, name: Name, shown: Collection[int]) -> None:
    """Delete whatever is left of a hidden checkpoint."""
    keys = own_files(store, _keys.spare_folder(name))
    if not store.can_move:
        mine = {name, None} if _has_view(store, name, shown) else {name}
        found = own_files(store, _keys.step_folder(name.step))
        # What an earlier writer of this step added when it woke, too late to commit it.
        earlier = {other for other in map(_keys.owner, found) if other and other < name}
        mine |= {other for other in earlier if store.read(_keys.record(other), 0, 1) is None}
        keys += [key for key in found if _keys.owner(key) in mine]
    labels = [key for key in keys if key.endswith(_keys.LABEL)]  # They say whose the rest is.
    in_parallel(store.delete, set(keys) - set(labels))
    in_parallel(store.delete, labels)


def _write_view(store: Store, name: Name) -> None:
    """In a bucket, copy a checkpoint's view into place: the label first, and the marker last.

    A writer may freeze at any point, and wake after its successor has changed the folder. So it
    replaces only what it found under its own label, and takes back what it wrote too late.
    """
    folder = _keys.step_folder(name.step)

    def read(keys: Iterable[str]) -> list[bytes | None]:
        return in_parallel(lambda key: store.read(folder + key), keys)

    copies = read(_keys.view_copy(name, file) for file in _keys.VIEW)
    view = {file: data for file, data in zip(_keys.VIEW, copies, strict=True) if data is not None}
    if len(view) < len(_keys.VIEW):
        return
    label = view.pop(_keys.LABEL)
    found = dict(zip(view, read(view), strict=True))
    store.write(folder + _keys.LABEL, label, replace=False)
    if read_label(store, name.step) != name or store.read(_keys.record(name), 0, 1) is None:
        return

    def put(file: str) -> None:
        if found[file] != view[file]:
            store.write(folder + file, view[file], replace=found[file] is not None)

    in_parallel(put, view.keys() - {_keys.MARKER})
    if read_label(store, name.step) == name:
        put(_keys.MARKER)
    if read_label(store, name.step) is None:
        for file in reversed(view):
            store.delete(folder + file)


def _has_view(store: Store, name: Name, shown: Collection[int]) -> bool:
    label = read_label(store, name.step)
    if label is None:  # It was being written, or is damaged.
        return name.step not in shown
    return label[:2] == name[:2]


def _label_in_spare(store: Store, name: Name) -> Name | None:
    parts = store.folders(f"{_keys.spare_folder(name)}{_keys.ITEM}/perturbax/")
    return next(filter(None, map(Name.parse, parts)), None)


def _move(store: Store, source: str, target: str) -> None:
    """Move a checkpoint in one go; or, around files of the user's, entry by entry."""
    entries, present = _entries(store, source), _entries(store, target)
    if entries and entries <= set(_keys.ENTRIES) and not present:
        store.move(source[:-1], target[:-1])
        return
    for entry in _keys.ENTRIES:  # The item is last, since it is where the checkpoint is said to be.
        if entry in entries:
            store.move(source + entry, target + entry)


def _entries(store: Store, folder: str) -> set[str]:
    return {
        *store.folders(folder),
        *(key[len(folder) :] for key in store.files(folder, deep=False)),
    }
