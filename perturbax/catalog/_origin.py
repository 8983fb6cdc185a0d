"""What a reader is pointed at: a whole run, or the folder of one checkpoint."""

import contextlib
import dataclasses
import os
import posixpath
import re
from collections.abc import Collection, Sequence

from msgspec import Struct, msgpack

from perturbax.catalog import _places
from perturbax.catalog._catalog import Catalog, Listing
from perturbax.catalog._history import History, read_history
from perturbax.errors import DamageError, InputError
from perturbax.formats import (
    DEFAULT_ITEM,
    FORMAT,
    Name,
    Record,
    Schema,
    Stamp,
    StoredBlockMap,
    digest,
)
from perturbax.saves import (
    EXPORT,
    STEP_FOLDER,
    ChainReader,
    Entry,
    Patcher,
    Plain,
    Route,
    filenames,
    find_safetensors,
    has_tree,
    is_finished,
    is_safetensors,
    list_like_steps,
    list_plain,
    read_exported_step,
    read_notes,
    read_object,
)
from perturbax.storage import Store, in_parallel, open_store

_MOST_FOLDERS = 64
_CHECKPOINT_FILE = re.compile(r"(checkpoint|ckpt)[_-]?[0-9]*|.*[0-9]\.(msgpack|ckpt)")
_WEIGHTS_FILE = re.compile(r".*\.(safetensors|safetensors\.index\.json|msgpack)")
_MSGPACK_MAP = re.compile(rb"[\x81-\x8f\xde\xdf]")


@dataclasses.dataclass(frozen=True)
class Origin:
    """A run; or, if `only` is given, that one checkpoint or file in the store."""

    catalog: Catalog
    only: Plain | None = None
    record: Record | None = None  # Of `only`, if it is ours.

    @property
    def step(self) -> int | None:
        """That of `only`."""
        return self.only and self.only.step

    def history(self) -> History:
        if self.only is None:
            return read_history(self.catalog)
        copies = {self.only: self.record} if self.record else {}
        return History(Listing(frozenset()), {}, plain=[self.only], copies=copies)


def route_to(history: History, chain: Sequence[Record]) -> Route:
    """How to read the last of a chain of `history`, or a checkpoint that is one of its `copies`."""
    root, *patches = chain
    folders = [plain.folder for plain, record in history.copies.items() if record is root]
    if not folders:
        places = history.folders[root.name], root.folder, filenames.spare_folder(root.name)
        folders = list(dict.fromkeys(places))
    entries = [Entry(root.name, root.version, None, tuple(folders), root.items[0])]
    for patch in patches:
        folder = filenames.patch_folder(patch.name) if patch.version == 1 else ""
        entries.append(Entry(patch.name, patch.version, patch.coding, (folder,), "", patch.size))
    return Route(tuple(entries))


class Tail(Struct, frozen=True):
    """The chain that a restarted job may go on with. Each rank sees whether its own state fits."""

    route: Route
    layout: str  # A digest of its schema and its blocks.

    def fits(self, schema: Schema, patcher: Patcher) -> bool:
        is_alike = self.layout == _digest(schema, patcher.blocks)
        return is_alike and self.route.entries[-1].coding in (None, patcher.coding)


def find_tail(store: Store, history: History, chain: Sequence[Record]) -> Tail | None:
    """None if the next save must start a new chain, whatever its state."""
    if chain[0].version != FORMAT:
        return None
    route = route_to(history, chain)
    try:
        index = ChainReader(store, route).index
    except (DamageError, OSError):  # If the recovery needs this file, it will say so.
        return None
    return index.blocks and Tail(route, _digest(index.schema, index.blocks))


def _digest(schema: Schema, blocks: StoredBlockMap) -> str:
    return digest(msgpack.encode((schema, blocks)))


def find_origin(directory: str | os.PathLike) -> Origin:
    """What `directory` is: a run, a checkpoint, one item of a checkpoint, or a file of weights."""
    store = open_store(directory)
    if (parent := _above(store)) and _is_file(store, parent):
        return _file_origin(parent, posixpath.basename(store.root))
    if _has(store, filenames.BEACON):
        return Origin(Catalog(store))
    has_label, is_tree = _has(store, filenames.STEP_METADATA), has_tree(store, "")
    if not (has_label or is_tree or _own_name(store)):
        _check_not_gone(store)
        if run := run_above(store):
            return Origin(Catalog(open_store(run)))
        has_weights = any(map(_WEIGHTS_FILE.fullmatch, store.files("", deep=False)))
        if has_weights and not _holds_run(store, plain=True) and (file := find_safetensors(store)):
            return _file_origin(store, file)
        return Origin(Catalog(store))
    if store.can_move and os.path.islink(store.root) and not _is_number(store):  # Such as "best".
        store = open_store(os.path.realpath(store.root))
    step = store
    above = _above(store) if is_tree and not has_label else None
    if above and _has(above, filenames.STEP_METADATA):
        step = above
    ours = _find_ours(step)
    items = ours and ours.record and ours.record.items
    if ours and (step is store or items == (posixpath.basename(store.root),)):
        return ours
    if ".orbax-checkpoint-tmp" in posixpath.basename(step.root) or not is_finished(step, ""):
        raise InputError(
            f"{step.root} is a checkpoint that is not finished. Wait for its writer, or pass the "
            "run's folder to get the newest that is."
        )
    return Origin(Catalog(store), Plain(_plain_step(step), ""))


def _is_file(place: Store, parent: Store) -> bool:
    if place.can_move:
        return os.path.isfile(place.root)
    name = posixpath.basename(place.root)  # Only these are worth a request.
    is_named_so = _WEIGHTS_FILE.fullmatch(name) or _CHECKPOINT_FILE.fullmatch(name)
    return bool(is_named_so) and _has(parent, name)


def _file_origin(folder: Store, name: str) -> Origin:
    if is_safetensors(name):
        return Origin(Catalog(folder), Plain(read_exported_step(folder, name), name))
    if not _MSGPACK_MAP.match(folder.read(name, 0, 1) or b""):
        raise InputError(
            f"{folder.root}/{name} is a file, but neither safetensors nor Flax's msgpack. Pass the "
            "folder of a run or of a checkpoint."
        )
    match = STEP_FOLDER.fullmatch(name.partition(".")[0])
    return Origin(Catalog(folder), Plain(int(match[1]) if match else 0, name))


def _check_not_gone(folder: Store) -> None:
    """Explain an empty place that is named like a step of the run above it."""
    if not (_is_number(folder) and (parent := _above(folder))) or folder.folders(""):
        return
    with contextlib.suppress(OSError):  # What is above may not be ours to look into.
        run = Catalog(open_store(above) if (above := run_above(parent)) else parent)
        if steps := sorted({name.step for name in run.scan().names() if not name.is_patch}):
            raise InputError(
                f"There is no checkpoint in {folder.root}. The run in {run.where()} has the steps "
                f"{', '.join(map(str, steps))}. Pass the run, and a `step`."
            )


def _find_ours(folder: Store) -> Origin | None:
    """A full checkpoint of ours. One of format 1 has its digests only while it is in its run."""

    def alone(record: Record) -> Origin:
        return Origin(Catalog(folder), Plain(record.name.step, ""), record)

    if record := _places.read_copy(folder, ""):
        return alone(record)
    if (name := _own_name(folder)) is None:
        return None
    parent = _above(folder)
    for run in filter(None, [parent, parent and _above(parent)]):
        with contextlib.suppress(DamageError, OSError):
            if record := (catalog := Catalog(run)).read(name, catalog.scan()):
                place = Plain(name.step, f"{folder.root.removeprefix(run.root).strip('/')}/")
                return Origin(catalog, place, record)
    if not folder.folders(f"{DEFAULT_ITEM}/perturbax/"):
        return None
    stamp = Stamp(name.step, read_notes(folder, Plain(name.step, ""))[0] or 0.0, False)
    num_ranks = len(folder.folders(f"{DEFAULT_ITEM}/")) - len({"perturbax", "array_metadatas"})
    fields = {"follows": -1, "exact": True, "size": 0, "extras": ("null",)}
    return alone(Record(name=name, stamp=stamp, num_ranks=max(num_ranks, 1), **fields))


def _own_name(folder: Store) -> Name | None:
    """The full checkpoint of ours that is in `folder`, by its label or else by its files."""
    if name := _places.read_label(folder, "") or _places.read_old_label(folder, ""):
        return None if name.is_patch else name
    names = list(filter(None, map(Name.parse, folder.folders(f"{DEFAULT_ITEM}/perturbax/"))))
    return names[0] if len(names) == 1 and not names[0].is_patch else None


def _plain_step(folder: Store) -> int:
    """The step that a checkpoint's label or its folder's name gives, or else 0."""
    source = _custom_metadata(folder).get(EXPORT)
    if isinstance(source, dict) and isinstance(step := source.get("step"), int) and step >= 0:
        return step
    if name := _own_name(folder):
        return name.step
    match = STEP_FOLDER.fullmatch(posixpath.basename(folder.root))
    return int(match[1]) if match else 0


def _custom_metadata(folder: Store) -> dict:
    custom = read_object(folder, filenames.STEP_METADATA).get("custom_metadata")
    return custom if isinstance(custom, dict) else {}


def _is_number(folder: Store) -> bool:
    return posixpath.basename(folder.root).isdecimal()


def _has(store: Store, key: str) -> bool:
    return store.read(key, 0, 1) is not None


def _above(store: Store) -> Store | None:
    parent = posixpath.dirname(store.root)
    return None if parent.endswith(":") or parent == store.root else open_store(parent)


def check_not_misplaced(store: Store) -> list[str]:
    """Raise if `store` is a part of a run. Returns the runs that lie directly in it."""
    parts = store.root.split("/")
    for depth in range(1, min(4, len(parts) - 3 * (not store.can_move) + 1)):
        above = "/".join(parts[:-depth]) or "/"
        if f"{parts[-depth]}/" in filenames.PARTS and _holds_run(open_store(above)):
            raise InputError(
                f"{store.root} is a part of the run in {above}. Give the Manager that directory, "
                "and choose among its checkpoints with `restore(..., step=)`."
            )
    if any(
        store.read(file, 0, 1) is not None for file in (filenames.STEP_METADATA, filenames.TREE)
    ):
        parent = posixpath.dirname(store.root)
        is_item = store.read(filenames.STEP_METADATA, 0, 1) is None and not parts[-1][-1:].isdigit()
        raise InputError(
            f"{store.root} is one checkpoint. Give the Manager the run's directory, which has a "
            f"folder for each step, such as {posixpath.dirname(parent) if is_item else parent}, "
            "and choose among them with `restore(..., step=)`."
        )
    below = [f"{store.root}/{name}" for name in store.folders("", filenames.PARTS)[:_MOST_FOLDERS]]
    found = in_parallel(lambda root: _holds_run(open_store(root), plain=True), below)
    return [root for root, holds in zip(below, found, strict=True) if holds]


def check_nothing_like_a_step(store: Store) -> list[str]:
    """Raise if a directory in which no step was found holds something that may be one.

    Returns its files of weights, which may well be what a new run starts from.
    """
    names = store.files("", deep=False)
    found = [name for name in names if _CHECKPOINT_FILE.fullmatch(name)]
    for name in store.folders("", filenames.PARTS)[:_MOST_FOLDERS]:
        if re.search(r"[0-9]$", name) and any(map(_is_checkpoint_file, _near(store, f"{name}/"))):
            found.append(name)
    if found:
        raise InputError(
            f"{store.root} holds {', '.join(sorted(found)[-3:])}, which may be a checkpoint but is "
            "no step that can be read. Pass it to `px.load`, or load it with the program that "
            "wrote it. Move it away to start afresh."
        )
    return [name for name in names if _WEIGHTS_FILE.fullmatch(name)]


def find_named_otherwise(store: Store, chosen: Plain, passed: Collection[int]) -> str | None:
    """What lies beside a step of Orbax's under another kind of name, and may be meant instead.

    Args:
        passed: Steps that the run has knowingly gone on without.
    """

    def prefix(step: Plain) -> str:
        return step.folder.rstrip("/0123456789")

    found = [each for each in list_like_steps(store, "") if prefix(each) != prefix(chosen)]
    if chosen.is_numbered:
        found = [each for each in found if each.step > chosen.step]
    for name in filter(_CHECKPOINT_FILE.fullmatch, store.files("", deep=False)):
        match = STEP_FOLDER.fullmatch(name.partition(".")[0])
        if match and int(match[1]) > chosen.step:
            found.append(Plain(int(match[1]), name))
    found = [each for each in found if each.step not in passed]
    return max(found).where(store) if found else None


def _near(store: Store, folder: str) -> list[str]:
    """The files in a step's folder and in those of its items; none if it is being written."""
    if not is_finished(store, folder):
        return []
    places = [folder, *(f"{folder}{name}/" for name in store.folders(folder)[:_MOST_FOLDERS])]
    return [key for place in places for key in store.files(place, deep=False)]


def _is_checkpoint_file(key: str) -> bool:
    name = posixpath.basename(key)
    orbax_files = filenames.TREE, filenames.MANIFEST, filenames.LABEL, filenames.STEP_METADATA
    return name in (*orbax_files, ".zarray") or bool(_CHECKPOINT_FILE.fullmatch(name))


def run_above(store: Store) -> str | None:
    """The run whose `full` folder `store` is, if it is one's."""
    parent, name = posixpath.split(store.root)
    is_inside = f"{name}/" == filenames.OLD_STEPS and not parent.endswith(":")
    return parent if is_inside and _holds_run(open_store(parent)) else None


def _holds_run(store: Store, *, plain: bool = False) -> bool:
    try:
        return bool(Catalog(store).scan().names() or (plain and list_plain(store, "")))
    except OSError as error:
        if store.can_move or isinstance(error, PermissionError):  # It is not ours to look into.
            return False
        raise
