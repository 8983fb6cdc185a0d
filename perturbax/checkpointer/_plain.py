"""What lies in a `Checkpointer`'s directory as plain Orbax would have written it.

That is the root's metadata, the steps from before the take-over, and any step that was forced in
behind a later one: a Manager's own saves only go forward.
"""

import dataclasses
import json
from typing import Any

from etils import epath
from orbax.checkpoint import v1

from perturbax.cluster import Peers
from perturbax.durable import History, Origin, Plain, Store, read_notes
from perturbax.errors import DamageError
from perturbax.runtime.adapter._ledger import Saved, at

_ROOT = "metadata/_ROOT_METADATA"
_METRICS = "metrics/metrics"


class Directory(Origin):
    """A run, with those steps of plain Orbax's that its `Checkpointer` would list."""

    def history(self) -> History:
        history, store = super().history(), self.catalog.store
        numbered = [each for each in history.plain if each.is_numbered]
        # A Manager has no use for a step without a pytree, such as that of an iterator alone.
        known = {each.folder for each in numbered}
        for name in store.folders("", ["commits/", "full/", "patches/", "spare/"]):
            if name.isascii() and name.isdigit() and (folder := f"{name}/") not in known:
                step = Plain(int(name), folder)
                numbered += [step] if read_notes(store, step)[0] else []
        # Beside numbered steps, a folder such as "best_100" is the user's own.
        plain = sorted(numbered) if numbered or history.records else history.plain
        return dataclasses.replace(history, plain=plain)


def write_root_metadata(store: Store, custom_metadata: Any) -> None:
    """As in Orbax, the first to be given stays."""
    if store.read(_ROOT, 0, 1) is None:
        body = {"internal_metadata": {}, "custom_metadata": custom_metadata}
        store.write(_ROOT, json.dumps(body).encode(), replace=False)


def read_root_metadata(store: Store) -> Any:
    try:
        return json.loads(store.read(_ROOT) or b"{}").get("custom_metadata") or {}
    except (ValueError, AttributeError) as error:
        raise DamageError(f"{store.root}/{_ROOT} cannot be read: {error}. Delete it.") from None


def describe_plain(store: Store, plain: Plain) -> Saved:
    seconds, metrics = read_notes(store, plain)
    return Saved(plain.step, at(seconds or 0), metrics, plain.folder, is_plain=True)


def write_plain(
    store: Store, peers: Peers, saved: Saved, checkpointables: dict[str, Any], custom_metadata: Any
) -> None:
    """Have Orbax write a step. Call it on all ranks, inside Orbax's context."""
    if store.root.startswith("s3://"):
        raise NotImplementedError(
            f"On S3, px.Checkpointer cannot save step {saved.step} behind a later one. Delete the "
            "later steps first."
        )
    path = epath.Path(store.root) / saved.folder
    v1.save_checkpointables(path, checkpointables, overwrite=True, custom_metadata=custom_metadata)
    if saved.metrics is not None:
        text = json.dumps(saved.metrics).encode()
        peers.lead("write metrics", lambda: store.write(saved.folder + _METRICS, text))
