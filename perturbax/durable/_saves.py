"""The saves in a directory, as a user sees them."""

import dataclasses
import os
from typing import Any, Literal

from perturbax.durable._history import History
from perturbax.durable._origin import Origin
from perturbax.durable._plain import Plain, read_notes
from perturbax.durable._read_plain import PlainReader
from perturbax.errors import DamageError
from perturbax.storage import Store, in_parallel


@dataclasses.dataclass(frozen=True)
class Save:
    """A full checkpoint or a patch, whose step `load` and `restore` can be asked for.

    Attributes:
        step: The step that was passed to `save`.
        kind: "full" or "patch".
        exact: Whether it restores the very bits that were saved.
        time: When it was saved, in seconds since 1970; None if that was not recorded.
        metrics: Those that were passed to `save` with it.
        bytes: The size of its own files. For plain Orbax in a bucket, that of its arrays.
        ever_approximate: Whether the run had been through an approximate recovery by then.
        aside: Whether a rollback has set it aside.
        plain: Whether plain Orbax wrote it.
    """

    step: int
    kind: Literal["full", "patch"]
    exact: bool
    time: float | None
    metrics: Any
    bytes: int
    ever_approximate: bool = False
    aside: bool = False
    plain: bool = False


def list_saves(origin: Origin, history: History) -> list[Save]:
    """In the order of their steps, which is that of time for those that are not set aside."""
    store = origin.catalog.store
    ours = [
        Save(
            name.step,
            "patch" if name.is_patch else "full",
            all(record.exact for record in chain),
            chain[-1].stamp.time or None,
            {} if (metrics := chain[-1].stamp.metrics) is None else metrics,
            _folder_size(store, Plain(name.step, "")) if origin.is_copy else chain[-1].size,
            chain[-1].stamp.ever_approximate,
            name in history.aside,
        )
        for name, chain in history.chains.items()
    ]

    def describe(plain: Plain) -> Save:
        fulls = history.fulls
        is_aside = bool(fulls) and plain.step in fulls[0].plain_steps
        is_aside = is_aside and plain.step >= fulls[-1].name.step
        (time, metrics), size = read_notes(store, plain), _folder_size(store, plain)
        metrics = {} if metrics is None else metrics
        return Save(plain.step, "full", True, time, metrics, size, aside=is_aside, plain=True)

    saves = in_parallel(describe, history.plain, width=16) + ours
    return sorted(saves, key=lambda save: (save.step, not save.aside))


def _folder_size(store: Store, plain: Plain) -> int:
    try:
        if not store.can_move:  # A store's listing has no sizes.
            return PlainReader(store, plain).schema.nbytes
        return sum(os.path.getsize(f"{store.root}/{key}") for key in store.files(plain.folder))
    except (DamageError, FileNotFoundError):  # Its writer is removing it.
        return 0
