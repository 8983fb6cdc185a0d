"""What a reader is pointed at: a whole run, or the folder of one checkpoint."""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Sequence

from perturbax.durable import _keys
from perturbax.durable._catalog import Catalog, Listing
from perturbax.durable._history import History, read_history
from perturbax.durable._misplaced import run_above
from perturbax.durable._plain import (
    STEP_FOLDER,
    TREE_METADATA,
    Plain,
    is_finished,
    read_notes,
    read_object,
)
from perturbax.durable._read import Route
from perturbax.durable._stored import Entry
from perturbax.errors import DamageError, InputError
from perturbax.formats import Name, Record, Stamp
from perturbax.storage import Store, open_store

EXPORT = "perturbax_export"  # In the label of an exported checkpoint: where it came from.


@dataclasses.dataclass(frozen=True)
class Origin:
    """A run; or, if `only` is given, that checkpoint and no other."""

    catalog: Catalog
    only: Record | Plain | None = None
    is_copy: bool = False  # Whether the store is the folder of `only`, away from its run.

    @property
    def step(self) -> int | None:
        """That of `only`."""
        only = self.only.name if isinstance(self.only, Record) else self.only
        return None if only is None else only.step

    def history(self) -> History:
        only, listing = self.only, Listing(frozenset())
        if only is None:
            return read_history(self.catalog)
        if isinstance(only, Plain):
            return History(listing, {}, [], [only], [])
        return History(listing, {only.name: only} if self.has(only.name) else {}, [], [], [])

    def has(self, name: Name) -> bool:
        """Whether a save of ours is still there. A writer removes the record first."""
        return self.is_copy or _has(self.catalog.store, _keys.record(name))

    def route(self, chain: Sequence[Record]) -> Route:
        if self.is_copy:
            return Route((Entry(chain[0].name, chain[0].version, None, False, folder=""),))
        return Route.of(self.catalog.store, chain)


def find_origin(directory: str | os.PathLike) -> Origin:
    """What `directory` is: a run, its `full` folder, a checkpoint, or one item of a checkpoint."""
    store = open_store(directory)
    if store.can_move and os.path.isfile(store.root):
        raise InputError(f"{store.root} is a file. Pass the folder of a run or of a checkpoint.")
    has_label, has_tree = _has(store, _keys.LABEL), _has(store, TREE_METADATA)
    if not (has_label or has_tree or _own_name(store)) or _has(store, _keys.BEACON):
        _check_not_gone(store)
        return Origin(Catalog(open_store(run) if (run := run_above(store)) else store))
    if store.can_move and os.path.islink(store.root) and not _is_number(store):  # Such as "best".
        store = open_store(os.path.realpath(store.root))
    step = store
    if has_tree and not has_label and (above := _above(store)) and _has(above, _keys.LABEL):
        step = above
    is_state = step is store or posixpath.basename(store.root) == _keys.ITEM
    if is_state and (name := _own_name(step)) and (origin := _find_ours(step, name)):
        return origin
    if ".orbax-checkpoint-tmp" in posixpath.basename(step.root) or not is_finished(step, ""):
        raise InputError(
            f"{step.root} is a checkpoint that is not finished. Wait for its writer, or pass the "
            "run's folder to get the newest that is."
        )
    return Origin(Catalog(store), Plain(_plain_step(step), ""))


def _check_not_gone(folder: Store) -> None:
    """Explain an empty place that is named like a step of the run above it."""
    if not (_is_number(folder) and (parent := _above(folder))) or folder.folders(""):
        return
    with contextlib.suppress(OSError):  # What is above may not be ours to look into.
        run = Catalog(open_store(above) if (above := run_above(parent)) else parent)
        if steps := sorted({name.step for name in run.scan().names() if not name.is_patch}):
            raise InputError(
                f"There is no checkpoint in {folder.root}. The run in {run.where()} has the steps "
                f"{', '.join(map(str, steps))}, in its folder `full`. Pass the run, and a `step`."
            )


def _find_ours(folder: Store, name: Name) -> Origin | None:
    """A full checkpoint in its run; or else by its own index, which format 1 does not have."""
    parent = _above(folder)
    is_in_run = parent and f"{posixpath.basename(parent.root)}/" in (_keys.FULL, _keys.SPARE)
    if parent and is_in_run and (run := _above(parent)):
        catalog = Catalog(run)
        with contextlib.suppress(DamageError):
            for other in (listing := catalog.scan()).names():
                if other[:2] == name[:2] and (record := catalog.read(other)):
                    return Origin(
                        catalog, catalog.add_metrics(record, listing.metrics.get(other, ()))
                    )
    if not folder.folders(f"{_keys.ITEM}/perturbax/"):
        return None
    stamp = Stamp(name.step, read_notes(folder, Plain(name.step, ""))[0] or 0.0, False)
    fields = {"follows": -1, "exact": True, "num_ranks": 1, "size": 0, "extras": ("null",)}
    return Origin(Catalog(folder), Record(name=name, stamp=stamp, **fields), is_copy=True)


def _own_name(folder: Store) -> Name | None:
    """The full checkpoint of ours that is in `folder`, by its label or else by its files."""
    if name := Name.parse(str(_custom_metadata(folder).get("perturbax"))):
        return None if name.is_patch else name
    names = list(filter(None, map(Name.parse, folder.folders(f"{_keys.ITEM}/perturbax/"))))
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
    custom = read_object(folder, _keys.LABEL).get("custom_metadata")
    return custom if isinstance(custom, dict) else {}


def _is_number(folder: Store) -> bool:
    return posixpath.basename(folder.root).isdecimal()


def _has(store: Store, key: str) -> bool:
    return store.read(key, 0, 1) is not None


def _above(store: Store) -> Store | None:
    parent = posixpath.dirname(store.root)
    return None if parent.endswith(":") or parent == store.root else open_store(parent)
