"""Removing saves. Rank 0 says which and takes their records away; each rank deletes its own."""

import dataclasses
import logging
from typing import NamedTuple

from perturbax.cluster import Peers
from perturbax.durable import _keys, _places
from perturbax.durable._catalog import Catalog, Listing
from perturbax.durable._history import History, look
from perturbax.durable._retention import Keep, choose_kept
from perturbax.errors import DamageError
from perturbax.formats import Name, Record
from perturbax.storage import in_parallel

_log = logging.getLogger("perturbax")
# An earlier writer that was only frozen may wake and write more. Its marker tells that from
# damage, so the newest few markers stay until this writer has committed.
_MARKERS_LEFT = 4
_ALWAYS_TENDED = 8  # Older checkpoints are shown or hidden once, so that thousands cost nothing.


class Removal(NamedTuple):
    name: Name
    num_ranks: int  # That may have written files of it.


@dataclasses.dataclass
class Cleaner:
    catalog: Catalog
    peers: Peers
    epoch: str
    keep: Keep
    known: dict[Name, Record] = dataclasses.field(default_factory=dict)  # The records read so far.
    spared: Name | None = None  # The start of a chain that stays whatever `keep` says.
    _shown: set[int] = dataclasses.field(default_factory=set)  # Steps that Orbax is to see.
    _litter: list[str] = dataclasses.field(default_factory=list)  # Keys to delete last.
    _tended: set[tuple[Name, bool]] = dataclasses.field(default_factory=set)  # And if set aside.

    def look(self, listing: Listing, *, thorough: bool) -> History:
        return look(self.catalog, listing, thorough=thorough, known=self.known)[0]

    def find_unfinished(self, listing: Listing, before: Name) -> list[Removal]:
        """On rank 0: what failed writes left, so that a job that keeps crashing fills no disk."""
        marked = [name for name in listing.names("pending") if name < before]
        found = in_parallel(self._is_committed, marked)
        names = [name for name, is_committed in zip(marked, found, strict=True) if not is_committed]
        self._shown = {name.step for name in {*listing.names()} - {*names} if not name.is_patch}
        left = [name for name in names if name.epoch < self.epoch][-_MARKERS_LEFT:]
        self._litter = [_keys.pending(name) for name in names if name not in left]
        return self._withdraw([Removal(n, self.catalog.num_ranks_pending(n)) for n in names])

    def find_obsolete(self, last: Name, *, thorough: bool) -> list[Removal]:
        """On rank 0, once `last` is committed: what may go. Orbax then sees just what is live."""
        catalog, store = self.catalog, self.catalog.store
        listing = catalog.check_writer(self.epoch)
        history = self.look(Listing(listing.keys | {_keys.record(last)}), thorough=thorough)
        if last not in history.records:
            raise DamageError(f"{catalog.where(_keys.record(last))} cannot be read back")
        kept = choose_kept(history, self.keep)
        kept |= {name for name, chain in history.chains.items() if chain[0].name == self.spared}
        # A stale listing makes a committed save look like a stray, or like a failed write.
        unlisted = {*history.strays, *listing.names("pending")} - {*history.listing.names()}
        names = {*history.listing.names(), *(n for n in unlisted if not self._is_committed(n))}
        removals = [
            Removal(name, record.num_ranks if record else catalog.num_ranks_pending(name))
            for name in sorted(names - kept)
            if name < last
            for record in [history.records.get(name)]
        ]
        live = [record for record in history.fulls if record.name in kept]
        fulls = [(n, n in history.aside) for n in history.records if n in kept and not n.is_patch]
        done = {name for name, _ in self._tended.intersection(fulls[:-_ALWAYS_TENDED])}
        shown = (r.name for r in live if r.name in done or not _places.is_spare(store, r.name))
        self._shown = {name.step for name in shown}
        in_parallel(lambda removal: catalog.mark_pending(*removal), removals)
        self._withdraw(removals)
        for name, is_aside in fulls:
            if is_aside and name not in done:
                _places.hide(store, name, self._shown)
        self._tended = set(fulls)
        in_parallel(self._show, [record for record in live if record.name not in done])
        self._shown = {record.name.step for record in live}
        self._litter = [_keys.pending(removal.name) for removal in removals]
        self._litter += [
            key
            for epoch, key in listing.by_epoch()
            if epoch < self.epoch and not key.endswith((".commit", ".extras"))
        ]
        for name in listing.metrics.keys() - kept:
            self._litter += [] if self._is_committed(name) else listing.metrics[name]
        return removals

    def remove(self, removals: list[Removal]) -> None:
        """On all ranks: delete the files of what rank 0 found."""
        rank, size, store = self.peers.rank, self.peers.size, self.catalog.store

        def delete_own() -> None:
            keys = []
            for name, num_ranks in removals:
                for writer in range(rank, max(num_ranks, size), size):  # The job may have shrunk.
                    if name.is_patch:
                        keys.append(_keys.patch(name, writer))
                    else:
                        folder = _places.first_folder(store, name)
                        keys += store.files(folder + _keys.rank_part(name, writer))
            in_parallel(store.delete, keys, width=16)

        def finish(_: list[None]) -> None:
            in_parallel(self._erase, [removal.name for removal in removals])
            in_parallel(store.delete, set(self._litter))

        self.peers.agree("clean up", delete_own, finish, (None, None))

    def _show(self, record: Record) -> None:
        try:
            _places.show(self.catalog.store, record)
        except OSError as error:
            self._tended.discard((record.name, False))
            _log.warning(
                "Step %d is saved, but plain Orbax cannot see it: %s", record.name.step, error
            )

    def _is_committed(self, name: Name) -> bool:
        try:
            return self.catalog.read(name) is not None
        except DamageError:  # Its writer died in the middle of the record.
            return False

    def _withdraw(self, removals: list[Removal]) -> list[Removal]:
        """Make these saves cease to exist, for us and for Orbax, while their files are whole."""
        store, names = self.catalog.store, [removal.name for removal in removals]
        for name in names:
            self.known.pop(name, None)
        for is_patch in True, False:  # Patches first, so that none is ever without its parent.
            in_parallel(store.delete, [_keys.record(n) for n in names if n.is_patch == is_patch])
        for name in names:
            if not name.is_patch:
                _places.hide(store, name, self._shown)
        return removals

    def _erase(self, name: Name) -> None:
        store = self.catalog.store
        store.delete(_keys.extras(name))
        if name.is_patch:
            in_parallel(store.delete, store.files(_keys.patch_folder(name)))
        else:
            _places.erase(store, name, self._shown)
