"""Committing full checkpoints and patches across ranks.

Rank 0 marks the save as pending, every rank writes its own files, and rank 0 writes the record.
Whatever fails on whichever rank, all learn the same outcome.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs

from perturbax.cluster import Members, Peers
from perturbax.durable import _chunks, _keys, _places
from perturbax.durable._catalog import Catalog, Listing
from perturbax.durable._cleanup import Cleaner, Removal
from perturbax.durable._history import History
from perturbax.durable._patchers import Patcher
from perturbax.durable._retention import Keep
from perturbax.durable._view import Outline
from perturbax.durable._write_full import FullWriter
from perturbax.errors import InputError, StorageError, SupersededError
from perturbax.formats import Capture, Name, PatchHeader, Record, Schema, Stamp, digest, frame

_log = logging.getLogger("perturbax")
_HOUR = 3600


@dataclasses.dataclass
class Chain:
    """A full checkpoint and the patches that are being added to it."""

    outline: Outline
    patcher: Patcher | None
    tip: Name | None = None  # What the next patch builds on; None while a write is open or failed.
    root: Name | None = None  # The full checkpoint, once patches can be made on it.
    num_patches: int = 0
    is_unreadable: bool = False  # Whether it is an earlier job's, and all ranks have given it up.
    # Set once it has its `root`, or is known to get none.
    is_settled: threading.Event = dataclasses.field(default_factory=threading.Event)


class _Receipt(Struct, array_like=True):
    size: int
    extra: str
    copies: dict[str, str]  # Digests of the leaves of which each rank has its own copy, by path.


class Writer:
    """One epoch's writes. All ranks make the same calls.

    Patches may be written by one thread while another writes a full checkpoint, provided that all
    earlier saves were finished when that began. Each write returns the bytes that this rank wrote.
    """

    def __init__(
        self,
        catalog: Catalog,
        members: Members,
        epoch: str,
        keep: Keep,
        *,
        with_snapshots: bool,
        is_automatic: bool = False,
    ) -> None:
        self._is_automatic = is_automatic
        self.epoch, self._catalog = epoch, catalog
        self._peers, self._patch_peers = map(members.peers.fork, ("durable", "patches"))
        self._hosts = members.names if with_snapshots else ()
        self._cleaner = Cleaner(catalog, self._peers, epoch, keep)
        self._plain_steps: tuple[int, ...] = ()  # On rank 0.
        self._last_full: Name | None = None
        self._last_patch: Name | None = None
        self._additions = itertools.count(1)  # Of metrics to the last full checkpoint.
        self._is_thorough = True  # Searching a bucket is dear, so there a writer does it once.
        self._way_is_free = threading.Event()  # Clear while this rank's part of a patch is sent.
        self._way_is_free.set()

    @property
    def last(self) -> Name | None:
        """The newest commit."""
        return max(filter(None, (self._last_full, self._last_patch)), default=None)

    @staticmethod
    def shards(schema: Schema, rank: int) -> Iterator[tuple[int, int]]:
        """The leaf and shard of each that `rank` needs for a full checkpoint."""
        return ((i, n) for i, some in enumerate(_chunks.written_by(schema, rank)) for n in some)

    def write_full(
        self,
        chain: Chain,
        serial: int,
        capture: Capture,
        copies: dict[str, str],
        *,
        follows: int,
        counts: bool,
        repeats: bool = False,
    ) -> int:
        """Commit a full checkpoint as the start of `chain`. `clean_up` is to follow.

        Args:
            copies: A digest of each leaf that must be the same on all ranks, by its path.
            follows: The last step of the run that stays live. Later ones are set aside.
            counts: Whether it counts towards `keep`.
            repeats: Whether its state is the one last saved or restored. If that has a full
                checkpoint, this one takes over its metrics.
        """
        name, peers = Name(self.epoch, serial, "full", capture.stamp.step), self._peers
        files = FullWriter(self._catalog.store, name, capture, chain.outline)
        thorough = self._is_thorough

        def describe() -> tuple[int, dict[str, Any]]:
            size = files.write_common(chain.patcher and chain.patcher.blocks)
            history = self._cleaner.look(self._catalog.scan(), thorough=thorough)
            self._plain_steps = (
                tuple(x.step for x in history.plain) if thorough else self._plain_steps
            )
            num_counted = history.num_counted + (
                counts and self._ages_the_rest(history, capture.stamp)
            )
            aside = {x: num_counted for x in history.records if x.step > follows and x < name}
            old = next((r for r in history.fulls if r.name.step == name.step), None)
            stamp, same = capture.stamp, old if repeats else None
            return size, {
                "stamp": stamp.with_metrics(same and same.stamp.metrics, stamp.metrics),
                "replaces": same and same.name,
                "follows": follows,
                "exact": True,
                "counts": counts or bool(old and old.counts),
                "num_counted": num_counted,
                "aside": tuple((aside | history.aside).items()),
                "hosts": self._hosts,
                "plain_steps": self._plain_steps,
            }

        self._begin(name, peers, "start a checkpoint", tidy=True)

        def write() -> _Receipt:
            size = files.write_part(peers.rank, give_way=self._way_is_free.wait)
            return _Receipt(size, capture.extra, copies)

        size = self._commit(name, peers, write, describe)
        chain.tip = chain.root = self._last_full = name
        self._additions = itertools.count(1)
        return size

    def clean_up(self, spared: Name | None) -> None:
        """Remove what the last full checkpoint makes obsolete.

        Args:
            spared: The start of a chain that was added to while that checkpoint was written.
        """
        self._cleaner.spared, thorough = spared, self._is_thorough
        self._is_thorough = self._catalog.store.can_move
        self._remove_obsolete(thorough)

    def add_metrics(self, step: int, measured: str) -> None:
        """Add to the metrics of the full checkpoint of `step`, and let `keep` choose again."""
        name, known = self._last_full, self._cleaner.known
        if name is None or name.step != step:  # Its write has failed.
            return

        def write() -> None:
            if record := known.get(name) or self._catalog.read(name):
                stamp = record.stamp.with_metrics(record.stamp.metrics, json.loads(measured))
                self._catalog.put_metrics(name, next(self._additions), stamp)
                known[name] = structs.replace(record, stamp=stamp)

        self._peers.lead("add metrics", self._guarded(name, write))
        self._remove_obsolete(thorough=False)

    def write_patch(
        self,
        chain: Chain,
        serial: int,
        stamp: Stamp,
        extra: str,
        make: Callable[[], tuple[Sequence[np.ndarray], dict[str, str]]],
        *,
        follows: int,
    ) -> int | None:
        """Add a patch to `chain`; or nothing, if what it builds on failed.

        Args:
            make: Returns this rank's bytes, and `copies` as for `write_full`.
            follows: Likewise.
        """
        parent, chain.tip = chain.tip, None
        if parent is None or chain.patcher is None:
            return None
        name, peers = Name(self.epoch, serial, "patch", stamp.step), self._patch_peers
        coding, is_first = chain.patcher.coding, self.last is None
        fields = {"stamp": stamp, "follows": follows, "parent": parent, "coding": coding}
        fields |= {"exact": coding.lossless, "hosts": self._hosts if is_first else ()}

        def write() -> _Receipt:
            pieces, copies = make()
            size = sum(map(len, pieces))
            header = frame(PatchHeader(name, peers.rank, size, digest(*pieces)))
            self._way_is_free.clear()
            try:
                self._catalog.store.write(_keys.patch(name, peers.rank), header, *pieces)
            finally:
                self._way_is_free.set()
            return _Receipt(len(header) + size, extra, copies)

        self._begin(name, peers, "start a patch", tidy=is_first)
        size = self._commit(name, peers, write, lambda: (0, fields))
        chain.tip = self._last_patch = name
        chain.num_patches += 1
        return size

    def _begin(self, name: Name, peers: Peers, purpose: str, *, tidy: bool) -> None:
        """Mark the save as pending. To `tidy` is to remove what earlier, failed writes left."""

        def mark() -> list[Removal]:
            listing = self._catalog.check_writer(self.epoch)
            if not name.is_patch:
                self._check_free(name.step, listing)
            unfinished = self._cleaner.find_unfinished(listing, name) if tidy else []
            self._catalog.mark_pending(name, peers.size)
            return unfinished

        if unfinished := peers.lead(purpose, self._guarded(name, mark), list[Removal]):
            self._tidy(lambda: self._cleaner.remove(unfinished))

    def _ages_the_rest(self, history: History, stamp: Stamp) -> bool:
        """Whether a checkpoint that counts brings what waits for `keep` of them nearer its end.

        Automatic ones may come every second, so of those only one in each hour of training does.
        """
        counted = next((r.stamp.tally for r in history.fulls if r.counts), None)
        if not (self._is_automatic and counted and stamp.tally and stamp.tally.cause == "due"):
            return True
        return stamp.tally.up // _HOUR != counted.up // _HOUR

    def _check_free(self, step: int, listing: Listing) -> None:
        store, folder = self._catalog.store, _keys.step_folder(step)
        label = _places.read_label(store, step)
        known = {n.step for n in listing.names() + listing.names("pending") if not n.is_patch}
        if label is None and step not in known:
            owners = {_keys.owner(key) for key in _places.own_files(store, folder)}
            label = _places.FOREIGN if owners == {None} else None
        if label == _places.FOREIGN and step not in known:
            raise StorageError(
                f"{self._catalog.where(folder)} holds a checkpoint that perturbax did not write. "
                "Move it away."
            )

    def _commit(
        self,
        name: Name,
        peers: Peers,
        write: Callable[[], _Receipt],
        describe: Callable[[], tuple[int, dict[str, Any]]],
    ) -> int:
        """`write` on all ranks, then `describe` on rank 0: more bytes, and the record's fields."""
        sizes = []

        def work() -> _Receipt:
            sizes.append((receipt := write()).size)
            return receipt

        def judge(receipts: list[_Receipt]) -> None:
            _check_copies(receipts)
            common, fields = describe()
            extras, apart = self._catalog.put_extras(name, [x.extra for x in receipts])
            size = common + apart + sum(receipt.size for receipt in receipts)
            record = Record(name=name, num_ranks=len(receipts), size=size, extras=extras, **fields)
            sizes.append(common + apart + self._catalog.commit(record))

        guard = self._guarded
        peers.agree("write its shards", guard(name, work), guard(name, judge), (_Receipt, None))
        return sum(sizes)

    def _remove_obsolete(self, thorough: bool) -> None:
        last, cleaner = self._last_full, self._cleaner
        assert last is not None
        find = functools.partial(cleaner.find_obsolete, last, thorough=thorough)
        self._tidy(
            lambda: cleaner.remove(self._peers.lead("choose what to remove", find, list[Removal]))
        )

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
                    "Earlier checkpoints are intact. Once the cause is gone, the next save starts "
                    "a new chain."
                ) from error

        return run


def _check_copies(receipts: list[_Receipt]) -> None:
    for rank, receipt in enumerate(receipts):
        for path, found in receipt.copies.items():
            if found != receipts[0].copies.get(path):
                raise InputError(
                    f"state{path} differs between ranks 0 and {rank}, but is not a global array. "
                    "Shard it over the job's mesh, or pass it to `save` as `extra`."
                )
