"""The Manager's host-local level: when generations are made, and when they may go."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax

from perturbax.errors import StorageError
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.layout.ties import find_ties
from perturbax.runtime._background import Background
from perturbax.storage._local import Folder, Generation
from perturbax.storage._peers import Peers
from perturbax.storage._placement import Placement
from perturbax.storage._salvage import Remains, Stock, take_stock
from perturbax.storage._snapshot import Snapshotter


class Snapshots:
    """All ranks make the same calls in the same order."""

    def __init__(
        self,
        folder: Folder,
        peers: Peers,
        hosts: list[str],
        tolerate: int,
        group_size: int,
        background: Background,
    ) -> None:
        num_hosts = len(set(hosts))
        if tolerate > max(num_hosts - 1, 1):
            warnings.warn(
                f"tolerate={tolerate} needs {tolerate + 1} hosts, and this job has {num_hosts}: "
                f"it can lose {num_hosts - 1}. Set PERTURBAX_HOST if its ranks fail apart.",
                stacklevel=4,
            )
        self._folder, self._peers, self._hosts = folder, peers, hosts
        self._tolerate, self._group_size = min(tolerate, num_hosts - 1), group_size
        self._snapshotter: Snapshotter | None = None
        self._whole: Generation | None = None  # The newest that every rank is known to have.
        self._taken: Generation | None = None  # Being written, or written here but maybe not there.
        self._inherited = folder.generations()
        self.background = background

    def take_stock(self, epochs: Collection[str]) -> Stock:
        self._inherited = self._folder.generations()
        self._whole = self._taken = None
        return take_stock(self._folder, self._peers, self._hosts, epochs)

    def prepare(self, state: PyTree, leaves: Sequence[Leaf]) -> Snapshotter:
        """Lay out snapshots for a state like this, and check that every host has room."""
        if self._snapshotter is None or self._snapshotter.leaves != tuple(leaves):
            leaders = find_ties(state, leaves).leaders
            placement = Placement.make(
                leaves, leaders, self._hosts, self._tolerate, self._group_size
            )
            self._check_room(placement)
            self._snapshotter = Snapshotter(self._peers, leaves, placement)
        return self._snapshotter

    def take(self, values: Sequence[Any], generation: Generation, header: dict[str, Any]) -> None:
        """Start a generation. Every rank must have finished the one before, without an error."""
        assert self._snapshotter is not None
        finish = self._snapshotter.take(values, self._folder, generation, header)
        keep = self._whole = self._taken or self._whole
        self._taken = generation

        def is_obsolete(old: Generation) -> bool:
            # What came after we looked is a newer writer's, and not ours to remove.
            ours = old in self._inherited or old.epoch == generation.epoch
            return ours and old not in (keep, generation)

        def write() -> int:
            try:
                self._folder.remove(is_obsolete)
                return finish()
            except OSError as error:
                raise StorageError(
                    f"Could not write a snapshot to {self._folder.path}: {error}. The previous "
                    "one is intact. Make room there, or choose another `local_dir`."
                ) from error

        self.background.submit("snapshot", header["step"], write)

    def forget_last(self) -> None:
        """Some rank may have failed to write the last generation, so the one before must stay."""
        self._taken = None

    def adopt(self, remains: Remains, stock: Stock, state: PyTree, header: dict[str, Any]) -> None:
        """Go on from a recovery, and protect its state again if any of it has one copy too few."""
        assert self._snapshotter is not None
        self._whole = old = remains.generation
        unchanged = not remains.lost_hosts and remains.placement == self._snapshotter.placement
        if unchanged or not self._tolerate:
            return
        values = jax.tree.leaves(state)
        counters = self._peers.gather(self._snapshotter.counters(values), "snapshot again")
        retake = 1 + max(some.generation.retake for some in stock.remains)
        generation = dataclasses.replace(old, retake=retake, tag=stock.tag)
        self.take(values, generation, header | {"counters": [c for some in counters for c in some]})
        self._inherited.add(generation)
        error = self.background.take_error()
        self._peers.raise_any(StorageError, error and str(error), "snapshot again")

    def _check_room(self, placement: Placement) -> None:
        host = self._hosts[self._peers.rank]
        ranks = [rank for rank, other in enumerate(self._hosts) if other == host]
        needed, problem = 2 * sum(map(placement.file_size, ranks)), None
        try:
            if (room := self._folder.room()) < needed:
                problem = (
                    f"Two generations of snapshots need {needed:,} bytes in {self._folder.path} on "
                    f"host {host}, which has room for {room:,}. Free some, or choose another "
                    "`local_dir`."
                )
        except OSError as error:
            problem = f"Cannot use {self._folder.path} on host {host}: {error}. Check `local_dir`."
        self._peers.raise_any(StorageError, problem, "check its room for snapshots")
