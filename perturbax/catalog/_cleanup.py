"""Removing saves. Rank 0 says which and takes their records away; each rank deletes its own."""

import contextlib
import dataclasses
import logging
import os
import shutil
import time
from collections.abc import Collection

from perturbax.catalog import _places
from perturbax.catalog._catalog import Catalog, Listing, Traces
from perturbax.catalog._history import History, look
from perturbax.catalog._retention import Keep, judge_saves
from perturbax.cluster import Peers
from perturbax.errors import DamageError, StorageError
from perturbax.formats import Name, Record
from perturbax.saves import filenames
from perturbax.storage import Store, in_parallel, is_link

_log = logging.getLogger("perturbax")
# An earlier writer that was only frozen may wake and write more. Its marker tells that from
# damage, so the newest few markers stay until this writer has committed.
_MARKERS_LEFT = 4
_ALWAYS_PLACED = 8  # Older checkpoints are shown or hidden once, so that thousands cost nothing.
_UNFINISHED = ".orbax-checkpoint-tmp"  # Neither Orbax nor we take such a folder for a step.


@dataclasses.dataclass
class Cleaner:
    """One writer's removals. Only `remove` is for all ranks."""

    catalog: Catalog
    peers: Peers
    epoch: str
    keep: Keep
    known: dict[Name, Record] = dataclasses.field(default_factory=dict)  # The records read so far.
    _settled: dict[Name, str] = dataclasses.field(default_factory=dict)  # Their folders,
    _placed: set[tuple[Name, bool]] = dataclasses.field(default_factory=set)  # and if set aside.
    _litter: list[str] = dataclasses.field(default_factory=list)  # Keys to delete last.

    def look(self, listing: Listing, *, thorough: bool) -> History:
        remembered = {"known": self.known, "settled": self._settled}
        return look(self.catalog, listing, thorough=thorough, **remembered)[0]

    def find_unfinished(self, listing: Listing, before: Name) -> list[Traces]:
        """What failed writes left, so that a job that keeps crashing fills no disk."""
        marked = [name for name in listing.names("pending") if name < before]
        found = in_parallel(self._is_committed, marked)
        names = [name for name, is_committed in zip(marked, found, strict=True) if not is_committed]
        left = [name for name in names if name.epoch < self.epoch][-_MARKERS_LEFT:]
        removals = self._withdraw(list(map(self.catalog.read_pending, names)))
        self._litter = [filenames.pending(x.name) for x in removals if x.name not in left]
        return removals

    def find_obsolete(
        self, last: Name, spared: Collection[Name], *, thorough: bool
    ) -> list[Traces]:
        """Once `last` is committed: what may go. Orbax then sees just what is live.

        Args:
            spared: The full checkpoints that patches in flight may build on.
        """
        catalog = self.catalog
        listing = catalog.check_writer(self.epoch)
        history = self.look(Listing(listing.keys | {filenames.record(last)}), thorough=thorough)
        if last not in history.records:
            raise DamageError(f"{catalog.where(filenames.record(last))} cannot be read back")
        kept = {name for name, x in judge_saves(history, self.keep, time.time()).items() if x.stays}
        kept |= {name for name, chain in history.chains.items() if chain[0].name in spared}
        # A stale listing makes a committed save look like a stray, or like a failed write.
        unlisted = {*history.strays, *listing.names("pending")} - {*history.listing.names()}
        names = {*history.listing.names(), *(n for n in unlisted if not self._is_committed(n))}
        # A patch that overtook `last` goes with its chain. Other later saves may be in flight.
        names = sorted(name for name in names - kept if name < last or name in history.chains)
        # A step whose record is damaged cannot be judged, and stands alone without it.
        loose = [x for x in names if x not in self.known and self._is_shown(x, listing)]
        removals = [self._traces(name) for name in names if name not in loose]
        in_parallel(catalog.mark_pending, removals)
        removals = self._withdraw(removals)
        self._place(history, kept)

        self._litter = [filenames.pending(x.name) for x in removals]
        self._litter += map(filenames.record, loose)
        self._litter += [
            key
            for epoch, key in listing.by_epoch()
            if epoch < self.epoch and not key.endswith((".commit", ".extras"))
        ]
        for name in listing.metrics.keys() - kept:
            if not self._is_committed(name):
                self._litter += listing.metrics[name]
        return removals

    def find_step(self, step: int, *, with_patches_before: bool) -> list[Traces]:
        """Every save of `step`, and the patches that build on one.

        Args:
            with_patches_before: Also all patches on the newest full checkpoint.
        """
        history = self.look(self.catalog.check_writer(self.epoch), thorough=False)
        newest = history.fulls[0].name if history.fulls and with_patches_before else None
        names = {name for name in history.records if name.step == step}
        for name, chain in history.chains.items():
            if any(x.name in names for x in chain) or (name.is_patch and chain[0].name == newest):
                names.add(name)
        removals = list(map(self._traces, sorted(names)))
        in_parallel(self.catalog.mark_pending, removals)
        self._litter = list(map(filenames.pending, names))
        if len(self._withdraw(removals)) < len(removals):
            raise StorageError(f"Could not remove {self.catalog.where(str(step))}. See the log.")
        return removals

    def remove(self, removals: list[Traces]) -> None:
        """On all ranks: delete the files of what rank 0 found."""
        rank, size, store = self.peers.rank, self.peers.size, self.catalog.store

        def delete_own() -> None:
            keys = []
            for name, num_ranks, items, _ in removals:
                for writer in range(rank, max(num_ranks, size), size):  # The job may have shrunk.
                    if name.is_patch:
                        keys.append(filenames.patch(name, writer))
                        continue
                    folder = _places.own_folders(store, name)[0]
                    for item in items:
                        keys += store.files(folder + filenames.rank_part(name, item, writer))
            in_parallel(store.delete, keys, width=16)

        def finish(_: list[None]) -> None:
            in_parallel(self._erase, removals)
            in_parallel(store.delete, set(self._litter))

        self.peers.agree("clean up", delete_own, finish, (None, None))

    def show(self, record: Record) -> bool:
        """False if plain Orbax cannot see it, which harms nothing else."""
        try:
            if _places.show(self.catalog.store, record, self.catalog.extras(record)):
                return True
            problem = f"{self.catalog.where(record.folder)} holds another checkpoint"
        except (OSError, DamageError) as error:
            problem = str(error)
        _log.warning(
            "Step %d is saved, but plain Orbax cannot see it: %s.", record.name.step, problem
        )
        return False

    def _place(self, history: History, kept: set[Name]) -> None:
        """Hide what is set aside, and show the rest. Older formats stay where they are."""
        fulls = [x for n, x in history.records.items() if n in kept and n in history.folders]
        places = [(x.name, x.name in history.aside) for x in fulls]
        done = {name for name, _ in self._placed.intersection(places[:-_ALWAYS_PLACED])}
        waiting = [x for x in fulls if x.name not in done and not x.parent_folder]
        for record in waiting:
            if record.name in history.aside:
                self._hide(Traces.of(record))
        in_parallel(self.show, [record for record in waiting if record.name not in history.aside])
        self._placed, self._settled = set(places), {name: history.folders[name] for name in done}

    def _traces(self, name: Name) -> Traces:
        record = self.known.get(name)
        return Traces.of(record) if record else self.catalog.read_pending(name)

    def _is_shown(self, name: Name, listing: Listing) -> bool:
        store = self.catalog.store
        if filenames.record(name) not in listing.keys or filenames.pending(name) in listing.keys:
            return False
        is_in_step = _places.read_label(store, f"{name.step}/") == name
        return is_in_step or _places.has_old_label(store, name)

    def _is_committed(self, name: Name) -> bool:
        try:
            return self.catalog.read(name) is not None
        except DamageError:  # Its writer died in the middle of the record.
            return False

    def _withdraw(self, removals: list[Traces]) -> list[Traces]:
        """Make these saves cease to exist, for us and for Orbax, while their files are whole.

        Returns:
            Those whose files may now go. The others keep their markers, and are tried again.
        """
        store, names = self.catalog.store, [removal.name for removal in removals]
        for name in names:
            self.known.pop(name, None)
        for is_patch in True, False:  # Patches first, so that none is ever without its parent.
            in_parallel(
                store.delete, [filenames.record(n) for n in names if n.is_patch == is_patch]
            )
        return [x for x in removals if x.name.is_patch or self._hide(x)]

    def _hide(self, traces: Traces) -> bool:
        """A step that cannot be moved, as when it was made read-only, must hold up no other."""
        try:
            _places.hide(self.catalog.store, traces)
        except OSError as error:
            _log.warning("Could not take step %d out of sight: %s", traces.name.step, error)
            return False
        return True

    def _erase(self, traces: Traces) -> None:
        store = self.catalog.store
        if traces.may_have_more:
            store.delete(filenames.extras(traces.name))
        if not traces.name.is_patch:
            _places.erase(store, traces)
        elif traces.may_have_more:
            in_parallel(store.delete, store.files(filenames.patch_folder(traces.name)))


def delete_plain(store: Store, folder: str) -> None:
    """Remove a checkpoint that plain Orbax wrote. It stops being a step before its files go."""
    if store.can_move:
        hidden = folder.removesuffix("/") + _UNFINISHED
        _clear(store, hidden)
        store.move(folder.removesuffix("/"), hidden)
        _clear(store, hidden)
    else:
        store.delete(folder + filenames.MARKER)
        in_parallel(store.delete, store.files(folder))


def delete_unfinished_plain(store: Store) -> None:
    """Remove the temporary folders that plain Orbax has left in a file system."""
    for name in store.folders("") if store.can_move else ():
        if _UNFINISHED in name:
            _clear(store, name)


def _clear(store: Store, folder: str) -> None:
    if is_link(store, folder):
        os.unlink(os.path.join(store.root, folder))
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(os.path.join(store.root, folder))
