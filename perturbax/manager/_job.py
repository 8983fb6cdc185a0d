"""What a rank has once it has met the others: the directory, its channels and its snapshots."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from perturbax.catalog import Catalog, Journal, Listing, Tail, Writer, forget_claim
from perturbax.cluster import Coordinator, Link, Members, Peers, join
from perturbax.errors import StorageError
from perturbax.formats import Schema, digest
from perturbax.layout.boxes import Pieces
from perturbax.layout.leaves import PyTree
from perturbax.layout.ties import find_ties
from perturbax.manager._chronicle import Chronicle
from perturbax.manager._healing import Healer
from perturbax.manager._metrics import Metrics
from perturbax.manager._settings import ManagerSettings
from perturbax.snapshots import HostFolder, Placement, Taker, count_groups, group_of, make_rule
from perturbax.state import StateLayout
from perturbax.storage import Store


class ResumedChain(NamedTuple):
    """What a recovery leaves, so that the next patch can go on with the chain that it found."""

    tail: Tail
    schema: Schema  # Of the state that was restored.
    pieces: Sequence[Pieces] | None  # This rank's shards at the chain's end, if it has read them.


class Snapshots:
    """This rank's snapshots: where they go, and what takes them."""

    def __init__(
        self, settings: ManagerSettings, folder: HostFolder, members: Members, link: Link
    ) -> None:
        num_hosts = members.num_hosts
        if settings.tolerate > max(num_hosts - 1, 1):
            warnings.warn(
                f"tolerate={settings.tolerate} needs {settings.tolerate + 1} hosts, and this job "
                f"has {num_hosts}: it can lose {num_hosts - 1}. Set PERTURBAX_HOST if its ranks "
                "fail apart.",
                stacklevel=2,
            )
        self.tolerate, self._group_size = min(settings.tolerate, num_hosts - 1), settings.group_size
        num_groups = count_groups(num_hosts, self.tolerate, self._group_size)
        group = group_of(members.hosts, num_groups, members.peers.rank)
        link.open(rank for host in group for rank in host)
        self.link, self.taker, self._members = link, Taker(folder, members, link), members
        self._placed: tuple[StateLayout, Placement] | None = None
        self._has_room_for: Placement | None = None

    def place(self, layout: StateLayout, state: PyTree) -> Placement:
        if self._placed is None or self._placed[0] is not layout:
            leaders = find_ties(state, layout.leaves).kin if self._members.num_hosts > 1 else {}
            sizes = self._members.hosts, self.tolerate, self._group_size
            self._placed = layout, Placement(make_rule(layout.schema, leaders, *sizes))
        return self._placed[1]

    def lack_of_room(self, placement: Placement) -> str | None:
        """Why this host cannot hold such snapshots, if it cannot."""
        try:
            if self._has_room_for is not placement:
                self.taker.check_room(placement)
                self._has_room_for = placement
        except StorageError as error:
            return str(error)
        return None


@dataclasses.dataclass
class JobContext:
    """Only a recovery and a capture change it, and the engine lets no two of those overlap."""

    settings: ManagerSettings
    catalog: Catalog
    members: Members
    snapshots: Snapshots | None
    metrics: Metrics
    healer: Healer
    chronicle: Chronicle
    writer: Writer | None = None  # Once this job has claimed the directory.
    seen: Listing | None = None  # On rank 0: the directory as the last recovery found it.
    resumed: ResumedChain | None = None  # From a recovery, until the next durable save.
    ever_approximate: bool = False
    has_restored: bool = False
    lacks_room: bool = False  # For snapshots, when that was last looked at.

    @classmethod
    def join(
        cls,
        settings: ManagerSettings,
        store: Store,
        coordinator: Coordinator,
        host: str,
        metrics: Metrics,
        make_link: Callable[[Members], Link] = Link,
    ) -> Self:
        """Meet the other ranks. A test may stand in for them, and for the store."""
        run, local_dir = digest(os.fsencode(store.root)), settings.local_dir
        peers, catalog = Peers(coordinator, run, settings.timeout), Catalog(store)
        members = join(peers, host, settings.shared(), linked=local_dir is not None)
        if peers.rank:
            forget_claim(catalog)
        snapshots = None
        if local_dir is not None:
            folder = HostFolder.of(local_dir, host, run, os.fsencode(store.root))
            snapshots = Snapshots(settings, folder, members, make_link(members))
        healer = Healer(settings, Journal(store))
        return cls(settings, catalog, members, snapshots, metrics, healer, healer.chronicle)

    @property
    def peers(self) -> Peers:
        """The channel of the script's own thread."""
        return self.members.peers

    def newest_writer(self) -> tuple[str, bool] | None:
        """On rank 0: the run's last epoch, and whether it is this job's.

        None if this job has neither restored nor saved.

        Raises:
            SupersededError: Another job has taken over.
        """
        if self.writer:
            self.catalog.check_writer(self.writer.epoch)
            return self.writer.epoch, True
        if self.seen is None:
            return None
        self.catalog.check_unchanged(self.catalog.scan(), self.seen)
        return max(self.seen.epochs, default=""), False

    def start_writing(self, epoch: str) -> Writer:
        keep, with_snapshots = self.settings.keep, self.snapshots is not None
        self.writer = Writer(self.catalog, self.members, epoch, keep, with_snapshots=with_snapshots)
        return self.writer
