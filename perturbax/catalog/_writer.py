"""Committing full checkpoints and patches across ranks.

Rank 0 marks the save as pending, every rank writes its own files, and rank 0 writes the record.
Whatever fails on whichever rank, all learn the same outcome.
"""

import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from perturbax.catalog import _places
from perturbax.catalog._catalog import Catalog, Listing, Traces, note_claim
from perturbax.catalog._cleanup import Cleaner
from perturbax.catalog._history import read_history
from perturbax.catalog._retention import Keep
from perturbax.cluster import Members, Peers
from perturbax.errors import InputError, StorageError, SupersededError
from perturbax.formats import (
    Capture,
    Coding,
    Name,
    PatchHeader,
    Reason,
    Record,
    Stamp,
    StoredBlockMap,
    digest,
    frame,
)
from perturbax.saves import FullWriter, Items, Outline, Written, filenames, item_names
from perturbax.storage import syncing_once

_log = logging.getLogger("perturbax")
_REASONS = "other", "automatic", "interval", "forced"  # Each says more than the one before.


class _Receipt(Struct, array_like=True):
    written: Written
    extra: str


class RemovedError(StorageError):
    """Someone has removed the full checkpoint that a patch was to build on."""


def claim_directory(catalog: Catalog, seen: Listing | None, step: int) -> str:
    """On rank 0: become the writer, before a first save of `step`. Returns the epoch.

    Args:
        seen: The directory as the job's last recovery found it, if it had one.
    """
    try:
        if seen is None:
            history = read_history(catalog)
            seen, ours = history.listing, [name.step for name in history.records][-1:]
            # Orbax may be saving the same steps beside us.
            last = max(ours + [x.step for x in history.plain if x.step > step], default=-1)
            if step <= last:
                raise InputError(
                    f"{catalog.where()} holds a run that reached step {last}, and saving step "
                    f"{step} would abandon it. Call `restore` first, or use a new directory."
                )
            if ours:
                where = catalog.where()
                _log.warning(
                    "%s holds a run that reached step %d. It was not restored.", where, last
                )
        note_claim(catalog, seen)
        return catalog.claim(seen)
    except OSError as error:
        raise StorageError(
            f"Cannot write to {catalog.where()}: {error}. Check the directory."
        ) from error


class Writer:
    """One epoch's writes. All ranks make the same calls.

    One thread may write patches while another does the rest, provided that all earlier saves are
    finished when a full checkpoint begins. Each write returns the bytes that this rank wrote.
    """

    def __init__(
        self, catalog: Catalog, members: Members, epoch: str, keep: Keep, *, with_snapshots: bool
    ) -> None:
        self.epoch, self._catalog = epoch, catalog
        self.last: Name | None = None  # The newest commit.
        self._peers, self._patch_peers = map(members.peers.fork, ("durable", "patches"))
        self._hosts = members.names if with_snapshots else ()
        self._cleaner = Cleaner(catalog, self._peers, epoch, keep)
        self._plain_steps: tuple[int, ...] | None = None  # On rank 0.
        self._is_thorough = True  # Searching a bucket is dear, so there a writer does it once.
        self._way_is_free = threading.Event()  # Clear while this rank's part of a patch is sent.
        self._way_is_free.set()

    def write_full(
        self,
        name: Name,
        capture: Capture,
        outline: Outline,
        *,
        items: Items | None = None,
        blocks: StoredBlockMap | None = None,
        follows: int,
        reason: Reason,
        is_final: bool = False,
    ) -> int:
        """Commit a full checkpoint. `clean_up` is to follow. The rest is as in a `Record`."""
        peers, store = self._peers, self._catalog.store
        traces = Traces(name, peers.size, item_names(items))
        folder = self._begin(traces, peers, lambda: _places.first_folder(store, name), tidy=True)
        files = FullWriter(store, name, folder, capture, outline, items)

        def write() -> _Receipt:
            with syncing_once(store, folder):
                return _Receipt(files.write_part(peers.rank, self._way_is_free.wait), capture.extra)

        def describe(parts: list[Written]) -> tuple[int, dict[str, Any]]:
            with syncing_once(store, folder):
                size = files.write_common(blocks, parts)
            thorough = self._plain_steps is None or store.can_move
            history = self._cleaner.look(self._catalog.scan(), thorough=thorough)
            if thorough:
                self._plain_steps = tuple(x.step for x in history.plain)
            aside = {x: time.time() for x in history.records if x.step > follows and x < name}
            paths = repr([(x.path, x.dtype, x.shape) for x in capture.schema.leaves])
            fields = {
                "stamp": capture.stamp,
                "follows": follows,
                "exact": True,
                "hosts": self._hosts,
                "reason": reason,
                "is_final": is_final,
                "has_keep": self._cleaner.keep != "auto",
                "aside": tuple((aside | history.aside).items()),
                "content": digest(paths.encode(), *(part.content.encode() for part in parts)),
                "plain_steps": self._plain_steps,
                "items": traces.items,
            }
            # It takes the place of earlier ones of its step, so it stays for their reasons too.
            for old in reversed(history.records.values()):
                if old.name.is_patch or old.name.step != name.step:
                    continue
                fields["reason"] = max(fields["reason"], old.reason, key=_REASONS.index)
                fields["is_final"] |= old.is_final
                fields["has_keep"] |= old.has_keep
                if items is None and old.content == fields["content"]:
                    stamp = fields["stamp"]
                    fields["stamp"] = stamp.with_metrics(old.stamp.metrics, stamp.metrics)
            return size, fields

        def label(record: Record) -> None:
            if folder != record.folder:  # In a step's folder, it is a part of the view.
                _places.write_label(store, folder, record, self._catalog.extras(record))

        return self._commit(name, peers, write, describe, label)

    def write_patch(
        self,
        name: Name,
        stamp: Stamp,
        extra: str,
        pieces: Callable[[], Sequence[np.ndarray]],
        *,
        root: Name,
        parent: Name,
        coding: Coding,
        follows: int,
    ) -> int:
        """Add a patch to the chain that starts at `root`. `pieces` gives this rank's bytes."""
        peers, store, is_first = self._patch_peers, self._catalog.store, self.last is None
        fields = {"stamp": stamp, "follows": follows, "parent": parent, "coding": coding}
        fields |= {"exact": coding.lossless, "hosts": self._hosts if is_first else ()}

        def check_root() -> str:
            record = self._cleaner.known.get(root) or self._catalog.read(root)
            return (record and _places.locate(store, record)) or ""

        def write() -> _Receipt:
            size = sum(map(len, body := pieces()))
            header = frame(PatchHeader(name, peers.rank, size, digest(*body)))
            self._way_is_free.clear()
            try:
                store.write(filenames.patch(name, peers.rank), header, *body)
            finally:
                self._way_is_free.set()
            return _Receipt(Written(len(header) + size, "", []), extra)

        if not self._begin(Traces(name, peers.size), peers, check_root, tidy=is_first):
            raise RemovedError(f"Step {root.step} was removed from {self._catalog.where()}")
        return self._commit(name, peers, write, lambda _: (0, fields))

    def amend(self, name: Name, *, metrics: str | None, cause: str | None, is_final: bool) -> None:
        """Add to the record of a full checkpoint of this writer's."""

        def write() -> None:
            if (record := self._catalog.read(name)) is None:
                return
            stamp = record.stamp.with_metrics(record.stamp.metrics, json.loads(metrics or "null"))
            if cause and stamp.tally:
                stamp = replace(stamp, tally=replace(stamp.tally, cause=cause))
            record = replace(record, stamp=stamp, is_final=is_final or record.is_final)
            self._catalog.commit(record)
            self._cleaner.known[name] = record
            self._cleaner.show(record)

        self._peers.lead("add to a record", self._guarded(name, write))

    def clean_up(self, last: Name, spared: Collection[Name]) -> None:
        """Remove what is no longer kept, now that `last` is committed."""
        cleaner, thorough = self._cleaner, self._is_thorough
        self._is_thorough = self._catalog.store.can_move
        find = functools.partial(cleaner.find_obsolete, last, spared, thorough=thorough)
        self._tidy(
            lambda: cleaner.remove(self._peers.lead("choose what to remove", find, list[Traces]))
        )

    def delete(self, step: int, *, with_patches_before: bool = False) -> None:
        """Remove a step because the user says so, while nothing is being written."""
        find = functools.partial(
            self._cleaner.find_step, step, with_patches_before=with_patches_before
        )
        self._cleaner.remove(self._peers.lead("delete a step", find, list[Traces]))

    def _begin(self, traces: Traces, peers: Peers, find: Callable[[], str], *, tidy: bool) -> str:
        """Mark a save as pending, and return the folder that rank 0 `find`s for it.

        To `tidy` is to remove what earlier, failed writes left.
        """

        def mark() -> tuple[str, list[Traces]]:
            listing = self._catalog.check_writer(self.epoch)
            unfinished = self._cleaner.find_unfinished(listing, traces.name) if tidy else []
            self._catalog.mark_pending(traces)
            return find(), unfinished

        purpose = "start a patch" if traces.name.is_patch else "start a checkpoint"
        guarded = self._guarded(traces.name, mark)
        folder, unfinished = peers.lead(purpose, guarded, tuple[str, list[Traces]])
        if unfinished:
            self._tidy(lambda: self._cleaner.remove(unfinished))
        return folder

    def _commit(
        self,
        name: Name,
        peers: Peers,
        write: Callable[[], _Receipt],
        describe: Callable[[list[Written]], tuple[int, dict[str, Any]]],
        before_commit: Callable[[Record], None] = lambda _: None,
    ) -> int:
        """`write` on all ranks, then `describe` on rank 0: more bytes, and the record's fields."""
        sizes = []

        def work() -> _Receipt:
            sizes.append((receipt := write()).written.size)
            return receipt

        def judge(receipts: list[_Receipt]) -> None:
            common, fields = describe([receipt.written for receipt in receipts])
            extras, apart = self._catalog.put_extras(name, [x.extra for x in receipts])
            size = common + apart + sum(receipt.written.size for receipt in receipts)
            record = Record(name=name, num_ranks=len(receipts), size=size, extras=extras, **fields)
            before_commit(record)
            sizes.append(common + apart + self._catalog.commit(record))

        guard = self._guarded
        peers.agree("write its shards", guard(name, work), guard(name, judge), (_Receipt, None))
        self.last = max(name, self.last or name)
        return sum(sizes)

    def _tidy(self, call: Callable[[], None]) -> None:
        """A clean-up that fails harms no checkpoint, and the next one makes up for it."""
        try:
            call()
        except SupersededError:
            raise
        except (OSError, StorageError) as error:
            _log.warning("Could not clean up %s: %s", self._catalog.where(), error)

    def _guarded(self, name: Name, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, with a failure of storage explained."""

        def run(*arguments: Any) -> Any:
            try:
                return call(*arguments)
            except (OSError, StorageError) as error:
                # A successor clears away our files in mid-write, which can fail in many ways.
                if self._peers.rank == 0:
                    with contextlib.suppress(OSError):
                        self._catalog.check_writer(self.epoch)
                if isinstance(error, StorageError):
                    raise
                raise StorageError(
                    f"Could not write step {name.step} to {self._catalog.where()}: {error}. "
                    "Earlier checkpoints are intact. Once the cause is gone, the next save is a "
                    "full checkpoint."
                ) from error

        return run
