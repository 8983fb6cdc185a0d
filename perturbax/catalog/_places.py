"""Where a full checkpoint lies, and whether Orbax sees it in its step's folder.

Orbax must see only what is committed and not set aside. In a file system it sees every folder, so
a checkpoint is written in `spare/`, moves to its step after its commit, and back before it goes.
In a bucket it sees only a folder with a marker, so checkpoints lie in their step's folder from
the start, each under its own name, and only the few small files of the view come and go.

Readers try both folders, so a commit never depends on a move. A step's folder that another program
wrote, or that is a link, is never changed.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from perturbax.catalog._catalog import Traces
from perturbax.formats import LARGEST_SEALED, Name, Record, seal, unseal
from perturbax.saves import filenames, read_object, trees
from perturbax.storage import Store, in_parallel, is_link

_LONGEST_NAME = 128
_STEP_FILES = filenames.MARKER, filenames.STEP_METADATA, filenames.LABEL


def read_label(store: Store, folder: str) -> Name | None:
    """Which of our checkpoints Orbax sees in `folder`."""
    start = store.read(folder + filenames.LABEL, 0, _LONGEST_NAME) or b""
    return Name.parse(start.partition(b"\n")[0].decode(errors="replace"))


def read_old_label(store: Store, folder: str) -> Name | None:
    """Likewise, as formats 1 and 2 said it."""
    custom = read_object(store, folder + filenames.STEP_METADATA).get("custom_metadata")
    return Name.parse(str(custom.get("perturbax"))) if isinstance(custom, dict) else None


def read_copy(store: Store, folder: str) -> Record | None:
    """The record that a step's folder carries, for when it is away from its run."""
    if (data := store.read(key := folder + filenames.LABEL, limit=LARGEST_SEALED)) is None:
        return None
    return unseal(data.partition(b"\n")[2], Record, f"{store.root}/{key}")


def locate(store: Store, record: Record) -> str | None:
    """The folder that a committed checkpoint is in; None if someone has removed or replaced it."""
    name, folder, spare = record.name, record.folder, filenames.spare_folder(record.name)
    for _ in range(2):  # A writer may move it between two looks.
        if read_label(store, folder) == name:
            return folder
        if store.folders(spare):
            return spare
        if record.parent_folder and store.folders(folder):
            return folder
        if str(name) in store.folders(f"{folder}{record.items[0]}/perturbax/"):
            return folder
    is_unmounted = is_link(store, folder) and not store.folders(folder)
    return folder if is_unmounted else None


def first_folder(store: Store, name: Name) -> str:
    """Where the ranks are to write a full checkpoint."""
    folder = f"{name.step}/"
    if store.can_move or (_is_taken(store, folder) and not _has_record(store, folder)):
        return filenames.spare_folder(name)
    return folder


def show(store: Store, record: Record, extras: tuple[str, ...]) -> bool:
    """Let Orbax see a committed checkpoint. False if another is in its place."""
    name, folder, spare = record.name, record.folder, filenames.spare_folder(record.name)
    label = f"{name}\n".encode() + seal(replace(record, extras=extras))
    if read_label(store, folder) == name:
        if store.read(folder + filenames.LABEL) != label and not is_link(store, folder):
            store.write(folder + filenames.LABEL, label)
        if not store.can_move and store.read(folder + filenames.MARKER, 0, 1) is None:
            _write_view(store, record, label)
        return True
    if not store.folders(spare):
        if store.can_move or read_label(store, folder):
            return False
        return _write_view(store, record, label)
    if not store.can_move or _is_taken(store, folder):
        return False
    store.write(spare + filenames.LABEL, label)
    _move_entries(store, _entries(store, folder), folder, spare)  # The user's own files.
    store.move(spare[:-1], folder[:-1])
    return True


def hide(store: Store, traces: Traces) -> None:
    """Take a checkpoint out of Orbax's sight."""
    name, folder = traces.name, f"{traces.name.step}/"
    if read_label(store, folder) != name or is_link(store, folder):
        return
    if not store.can_move:
        store.delete(folder + filenames.MARKER)
        _delete_view(store, folder, traces, store.files(folder))
        return
    store.move(folder[:-1], (spare := filenames.spare_folder(name))[:-1])
    if read_label(store, spare) != name:  # This writer was frozen, and took its successor's.
        store.move(spare[:-1], folder[:-1])
    else:
        _move_entries(store, _entries(store, spare) - {*traces.items, *_STEP_FILES}, spare, folder)


def own_folders(store: Store, name: Name) -> list[str]:
    """Where the files of a hidden checkpoint of today's format may be."""
    spare = filenames.spare_folder(name)
    return [spare] if store.can_move else [f"{name.step}/", spare]


def erase(store: Store, traces: Traces) -> None:
    """Delete whatever is left of a hidden checkpoint."""
    name, spare = traces.name, filenames.spare_folder(traces.name)
    old = f"{filenames.OLD_STEPS}{name.step}/"
    for folder in *own_folders(store, name), old:
        found = store.files(folder)
        # What an earlier writer of this step added when it woke, too late to commit it, goes too.
        late = {other for other in map(filenames.owner, found) if other and other < name}
        late = {x for x in late if store.read(filenames.record(x), 0, 1) is None}
        owners = {name} if store.can_move else {name} | late - {read_label(store, folder)}
        has_view = folder == spare
        if folder == old and found:
            label = read_old_label(store, old)
            has_view = label is not None and label[:2] == name[:2]
        if has_view:
            store.delete(folder + filenames.MARKER)
        in_parallel(store.delete, [x for x in found if filenames.owner(x[len(folder) :]) in owners])
        if has_view:
            _delete_view(store, folder, traces, found)


def _is_taken(store: Store, folder: str) -> bool:
    """Whether a step's folder holds anything like a checkpoint."""
    if is_link(store, folder) or any(store.read(folder + x, 0, 1) is not None for x in _STEP_FILES):
        return True
    return store.can_move and bool(trees(store, folder))


def _has_record(store: Store, folder: str) -> bool:
    label = read_label(store, folder)
    return label is not None and store.read(filenames.record(label), 0, 1) is not None


def _write_view(store: Store, record: Record, label: bytes) -> bool:
    """In a bucket, copy a checkpoint's view into place: the label first, and the marker last.

    A writer may freeze at any point, and wake after its successor has changed the folder. So it
    replaces only what it found under its own label, and takes back what it wrote too late.
    """
    name, folder = record.name, record.folder
    copies = folder + filenames.view_copies(name, record.items[0])
    paths = [key.removeprefix(copies) for key in store.files(copies)]
    view = dict(zip(paths, in_parallel(lambda x: store.read(copies + x), paths), strict=True))
    if filenames.MARKER not in view or None in view.values():
        return False
    found = dict(zip(paths, in_parallel(lambda x: store.read(folder + x), paths), strict=True))
    store.write(folder + filenames.LABEL, label, replace=False)

    def put(path: str) -> None:
        if found[path] != view[path]:
            store.write(folder + path, view[path] or b"", replace=found[path] is not None)

    if read_label(store, folder) != name:
        return False
    if store.read(filenames.record(name), 0, 1) is None:
        store.delete(folder + filenames.LABEL)
        return False
    in_parallel(put, view.keys() - {filenames.MARKER})
    if read_label(store, folder) == name:
        put(filenames.MARKER)
    if read_label(store, folder) is None:
        store.delete(folder + filenames.MARKER)
        in_parallel(store.delete, [folder + path for path in paths])
    return True


def _delete_view(store: Store, folder: str, traces: Traces, found: list[str]) -> None:
    """Of the keys `found` in `folder`. The labels go last, since they say whose the rest is."""
    paths = (key.removeprefix(folder) for key in found)
    view = [x for x in paths if x.partition("/")[0] in traces.items and not filenames.owner(x)]
    in_parallel(store.delete, [folder + path for path in view])
    for file in _STEP_FILES:
        store.delete(folder + file)


def _move_entries(store: Store, entries: Iterable[str], source: str, target: str) -> None:
    for entry in entries:
        store.move(source + entry, target + entry)


def _entries(store: Store, folder: str) -> set[str]:
    files = store.files(folder, deep=False)
    return {*store.folders(folder), *(key.removeprefix(folder) for key in files)}
