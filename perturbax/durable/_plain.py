"""Checkpoints that plain Orbax wrote: which there are, and when they were written."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from perturbax.durable import _keys
from perturbax.errors import DamageError
from perturbax.storage import Store, in_parallel

STEP_FOLDER = re.compile(r"(?:.+_)?([0-9]{1,18})")  # With Orbax's optional `step_prefix`.
TREE_METADATA = "_METADATA"
METRICS = "metrics"  # The item in which Orbax's managers keep them.


class Plain(NamedTuple):
    step: int
    folder: str

    @property
    def is_numbered(self) -> bool:
        """Whether its folder has the name that Orbax gives a step by default."""
        return self.folder.removeprefix(_keys.FULL)[:-1].isdigit()

    def where(self, store: Store) -> str:
        return f"{store.root}/{self.folder}".removesuffix("/")


def list_plain(store: Store, parent: str, skip: Collection[str] = ()) -> list[Plain]:
    """The finished steps that lie directly in `parent`. Beside "100", "ema_100" is not one."""
    matches = filter(None, map(STEP_FOLDER.fullmatch, store.folders(parent, skip)))
    steps = [Plain(int(match[1]), f"{parent}{match[0]}/") for match in matches]
    sound = in_parallel(lambda x: is_finished(store, x.folder) and trees(store, x.folder), steps)
    steps = [each for each, is_sound in zip(steps, sound, strict=True) if is_sound]
    numbered = {each.step for each in steps if each.is_numbered}
    return [each for each in steps if each.is_numbered or each.step not in numbered]


def is_finished(store: Store, folder: str) -> bool:
    """Orbax marks a step once it is whole. In a file system it may rename it instead."""
    if store.read(folder + _keys.MARKER, 0, 1) is not None:
        return True
    if not store.can_move:
        return False
    try:
        metadata = json.loads(store.read(folder + _keys.LABEL) or b"")
        return "init_timestamp_nsecs" not in metadata or bool(metadata["commit_timestamp_nsecs"])
    except KeyError:
        return False
    except (ValueError, TypeError):  # Early releases of Orbax wrote no such file.
        return True


def trees(store: Store, folder: str) -> list[str]:
    """The folders of a step that hold a pytree."""
    if store.read(folder + TREE_METADATA, 0, 1) is not None:
        return [folder]
    places = [f"{folder}{name}/" for name in store.folders(folder)]
    return [place for place in places if store.read(place + TREE_METADATA, 0, 1) is not None]


def read_object(store: Store, key: str) -> dict[str, Any]:
    """A file that only describes a checkpoint: its JSON object, or else an empty one."""
    return found if isinstance(found := _read_any(store, key), dict) else {}


def read_notes(store: Store, plain: Plain) -> tuple[float | None, Any]:
    """When a step was committed, in seconds since 1970, and its metrics. Either may be None."""
    label = read_object(store, plain.folder + _keys.LABEL)
    time, metrics = label.get("commit_timestamp_nsecs"), label.get("metrics") or None
    if metrics is None:
        files = store.files(f"{plain.folder}{METRICS}/", deep=False)
        metrics = next((x for key in files if (x := _read_any(store, key)) is not None), None)
    return time / 1e9 if isinstance(time, int) else None, metrics


def _read_any(store: Store, key: str) -> Any:
    try:
        return json.loads(store.read(key) or b"")
    except ValueError:
        return None


def unreadable(where: str, error: object) -> DamageError:
    return DamageError(
        f"Orbax's checkpoint {where} cannot be read: {str(error)[:300]}. Put its files back, or "
        "ask for an earlier `step`."
    )
