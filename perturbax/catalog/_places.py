"""Where a full checkpoint lies, and whether Orbax sees it in its step's folder.

Orbax must see only what is committed and not set aside. In a file system it sees every folder, so
a checkpoint is written in `spare/`, moves to its step after its commit, and back before it goes.
In a bucket it sees only a folder with a marker, so checkpoints lie in their step's folder from
the start, each under its own name, and only the few small files of the view come and go.

Readers try both folders, so a commit never depends on a move. A step's folder that another program
wrote, or that is a link, is never changed.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from perturbax.catalog._catalog import Traces
from perturbax.formats import LARGEST_SEALED, Name, Record, seal, unseal
from perturbax.saves import filenames, has_tree, read_object, trees
from perturbax.storage import Store, in_parallel, is_link

_LONGEST_NAME = 128
_LABELS = filenames.STEP_METADATA, filenames.LABEL
_STEP_FILES = filenames.MARKER, *_LABELS


def read_label(store: Store, folder: str) -> Name | None:
    """Which of our checkpoints Orbax sees in `folder`."""
    start = store.read(folder + filenames.LABEL, 0, _LONGEST_NAME) or b""
    return Name.parse(start.partition(b"\n")[0].decode(errors="replace"))


def read_old_label(store: Store, folder: str) -> Name | None:
    """Likewise, as formats 1 and 2 said it."""
    custom = read_object(store, folder + filenames.STEP_METADATA).get("custom_metadata")
    return Name.parse(str(custom.get("perturbax"))) if isinstance(custom, dict) else None


def has_old_label(store: Store, name: Name) -> bool:
    """Whether Orbax sees this checkpoint where formats 1 and 2 kept their steps."""
    label = read_old_label(store, f"{filenames.OLD_STEPS}{name.step}/")
    return label is not None and label[:2] == name[:2]  # Format 1 had two words for the kind.


def read_copy(store: Store, folder: str) -> Record | None:
    """The record that a step's folder carries, for when it is away from its run."""
    if (data := store.read(key := folder + filenames.LABEL, limit=LARGEST_SEALED)) is None:
        return None
    return unseal(data.partition(b"\n")[2], Record, f"{store.root}/{key}")


def write_label(store: Store, folder: str, record: Record, extras: tuple[str, ...]) -> None:
    store.write(folder + filenames.LABEL, _label(record, extras))


def is_behind_link(store: Store, folder: str, items: Iterable[str]) -> bool:
    """Whether the user has put a link in the place of a step, of an item, or of all old steps."""
    places = [folder, *(folder + item for item in items)]
    if folder.startswith(filenames.OLD_STEPS):
        places.append(filenames.OLD_STEPS)
    return any(is_link(store, place) for place in places)


def locate(store: Store, record: Record) -> str | None:
    """The folder that a committed checkpoint is in; None if someone has removed or replaced it."""
    name, folder, spare = record.name, record.folder, filenames.spare_folder(record.name)
    for _ in range(2):  # A writer may move it between two looks.
        if read_label(store, folder) == name:
            return folder
        if str(name) in _names_in(store, folder, record.items):
            return folder
        if read_label(store, spare) == name or store.folders(spare):
            return spare
        if record.parent_folder and store.folders(folder):
            return folder
    # A link to a disk that is not mounted is damage, which may pass.
    is_empty = not store.folders(f"{folder}{record.items[0]}/")
    return folder if is_empty and is_behind_link(store, folder, record.items) else None


def first_folder(store: Store, name: Name) -> str:
    """Where the ranks are to write a full checkpoint."""
    folder = f"{name.step}/"
    if store.can_move or (_is_taken(store, folder) and not _is_this_runs(store, folder)):
        return filenames.spare_folder(name)
    return folder


def show(store: Store, record: Record, extras: tuple[str, ...]) -> bool:
    """Let Orbax see a committed checkpoint. False if another is in its place."""
    folder, spare = record.folder, filenames.spare_folder(record.name)
    traces, label = Traces.of(record), _label(record, extras)
    is_there = _update_label(store, folder, traces, label)
    if not store.can_move:
        is_shown = is_there and store.read(folder + filenames.MARKER, 0, 1) is not None
        return is_shown or _write_view(store, record, label)
    if is_there or not _update_label(store, spare, traces, label):
        return is_there
    # Listed before the check, so that a writer that freezes takes no files of its successor's.
    users_own = _entries(store, folder)
    if _is_taken(store, folder) or any(_is_ours(entry, traces) for entry in users_own):
        return False
    _move_entries(store, users_own, folder, spare)
    store.move(spare[:-1], folder[:-1])
    return True


def hide(store: Store, traces: Traces) -> None:
    """Take a checkpoint out of Orbax's sight."""
    folder, spare = f"{traces.name.step}/", filenames.spare_folder(traces.name)
    if not _holds(store, folder, traces) or is_behind_link(store, folder, traces.items):
        return
    if not store.can_move:
        store.delete(folder + filenames.MARKER)
        copies = folder + filenames.view_copies(traces.name, traces.items[0])
        view = [folder + key.removeprefix(copies) for key in store.files(copies)]
        _delete_view(store, folder, traces, view)
        return
    store.move(folder[:-1], spare[:-1])
    if _holds(store, spare, traces):
        users_own = [entry for entry in _entries(store, spare) if not _is_ours(entry, traces)]
        if any(has_tree(store, f"{spare}{entry}/") for entry in users_own):
            store.write(folder + filenames.LEFT, b"")
        _move_entries(store, set(users_own) - {filenames.LEFT}, spare, folder)
    else:  # This writer was frozen, and took its successor's.
        store.move(spare[:-1], folder[:-1])


def own_folders(store: Store, name: Name) -> list[str]:
    """Where the files of a hidden checkpoint of today's format may be."""
    spare = filenames.spare_folder(name)
    return [spare] if store.can_move else [f"{name.step}/", spare]


def erase(store: Store, traces: Traces) -> None:
    """Delete whatever is left of a hidden checkpoint."""
    name, spare = traces.name, filenames.spare_folder(traces.name)
    old = f"{filenames.OLD_STEPS}{name.step}/"
    for folder in own_folders(store, name) + ([old] if traces.may_have_more else []):
        if not (found := store.files(folder)):
            continue
        owners = {key: filenames.owner(key.removeprefix(folder)) for key in found}
        doomed = {name}
        if not store.can_move:
            doomed |= _find_late(store, folder, {x for x in owners.values() if x and x < name})
        has_view = folder == spare or (folder == old and has_old_label(store, name))
        if has_view:
            store.delete(folder + filenames.MARKER)
        in_parallel(store.delete, [key for key in found if owners[key] in doomed])
        if has_view:
            _delete_view(store, folder, traces, found)


def _find_late(store: Store, folder: str, names: set[Name]) -> set[Name]:
    """Those whose writers added them to a step's folder when they woke, too late to commit."""
    late = {name for name in names if store.read(filenames.record(name), 0, 1) is None}
    if late:  # A step that was copied in has no record either.
        late -= {read_label(store, folder), read_old_label(store, folder)}
    return late


def _label(record: Record, extras: tuple[str, ...]) -> bytes:
    return f"{record.name}\n".encode() + seal(replace(record, extras=extras))


def _update_label(store: Store, folder: str, traces: Traces, label: bytes) -> bool:
    """Mend a label that is out of date or damaged. False if the checkpoint is not in `folder`."""
    if (found := store.read(folder + filenames.LABEL, 0, len(label) + 1)) == label:
        return True
    if not (found or store.can_move) or not _holds(store, folder, traces):
        return False
    if not is_behind_link(store, folder, traces.items):
        store.write(folder + filenames.LABEL, label)
    return True


def _holds(store: Store, folder: str, traces: Traces) -> bool:
    """Whether the view in `folder` is this checkpoint's. Where folders move, its files tell too."""
    names = _names_in(store, folder, traces.items) if store.can_move else []
    if len(names) == 1:
        return names[0] == str(traces.name)
    return read_label(store, folder) == traces.name


def _names_in(store: Store, folder: str, items: Sequence[str]) -> list[str]:
    """Those of the checkpoints of formats 2 and 3 that have their index in `folder`."""
    return store.folders(f"{folder}{items[0]}/perturbax/")


def _is_ours(entry: str, traces: Traces) -> bool:
    """Of the files and folders in a step's folder. A crash may leave a draft of the label."""
    return entry in traces.items or entry in _STEP_FILES or entry.startswith(filenames.LABEL)


def _is_taken(store: Store, folder: str) -> bool:
    """Whether a step's folder holds anything like a checkpoint."""
    if is_link(store, folder) or any(store.read(folder + x, 0, 1) is not None for x in _LABELS):
        return True
    return bool(store.folders(folder) and trees(store, folder))


def _is_this_runs(store: Store, folder: str) -> bool:
    """Whether a folder that is taken has only this run's checkpoints, or a late writer's view."""
    if label := read_label(store, folder):
        return store.read(filenames.record(label), 0, 1) is not None
    if store.read(folder + filenames.STEP_METADATA, 0, 1) is not None:
        return False
    return any(map(filenames.owner, store.files(folder)))


def _write_view(store: Store, record: Record, label: bytes) -> bool:
    """In a bucket, copy a checkpoint's view into place: the label first, and the marker last.

    A writer may freeze at any point, and wake after its successor has changed the folder. So it
    replaces only what it found under its own label, and takes back what it wrote too late.
    """
    name, folder = record.name, record.folder
    copies = folder + filenames.view_copies(name, record.items[0])
    paths = [key.removeprefix(copies) for key in store.files(copies)]
    view = dict(zip(paths, in_parallel(lambda x: store.read(copies + x), paths), strict=True))
    if not {filenames.MARKER, filenames.STEP_METADATA} <= view.keys() or None in view.values():
        return False
    found = dict(zip(paths, in_parallel(lambda x: store.read(folder + x), paths), strict=True))
    if found[filenames.STEP_METADATA] not in (None, view[filenames.STEP_METADATA]):
        return False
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
    """Of the keys `found`, once the marker is gone. The labels say whose it is, so they go last."""
    paths = (key.removeprefix(folder) for key in found)
    view = {x for x in paths if _is_ours(x.partition("/")[0], traces) and not filenames.owner(x)}
    in_parallel(store.delete, [folder + path for path in view.difference(_STEP_FILES)])
    for file in _LABELS:
        store.delete(folder + file)


def _move_entries(store: Store, entries: Iterable[str], source: str, target: str) -> None:
    for entry in entries:
        store.move(source + entry, target + entry)


def _entries(store: Store, folder: str) -> set[str]:
    files = store.files(folder, deep=False)
    return {*store.folders(folder), *(key.removeprefix(folder) for key in files)}
