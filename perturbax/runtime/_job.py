"""What a Manager has once its ranks have met: the directory, the other ranks, and the levels."""

import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Self

from perturbax.cluster import Coordinator, Link, Members, Peers, join
from perturbax.durable import Catalog, Listing, Store, Writer, read_history
from perturbax.errors import InputError, StorageError
from perturbax.formats import digest
from perturbax.runtime._account import Account
from perturbax.runtime._claims import forget_claim, note_claim
from perturbax.runtime._durable_level import DurableLevel
from perturbax.runtime._level import Level
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._settings import ManagerSettings
from perturbax.runtime._snapshot_level import SnapshotLevel
from perturbax.snapshots import HostFolder

_log = logging.getLogger("perturbax")


@dataclasses.dataclass
class Job:
    settings: ManagerSettings
    catalog: Catalog
    members: Members
    durable: DurableLevel
    snapshots: SnapshotLevel | None
    account: Account
    metrics: Metrics
    seen: Listing | None = None  # On rank 0: the directory as the last `restore` found it.
    ever_approximate: bool = False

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
        peers, shared = Peers(coordinator, run, settings.timeout), settings.shared()
        members = join(peers, host, shared, linked=local_dir is not None)
        if peers.rank:
            forget_claim(Catalog(store))
        durable, snapshots = DurableLevel(settings, peers, store, metrics), None
        if local_dir is not None:
            folder = HostFolder.of(local_dir, host, run)
            snapshots = SnapshotLevel(
                settings, folder, members, make_link(members), durable, metrics
            )
        return cls(settings, Catalog(store), members, durable, snapshots, Account(metrics), metrics)

    @property
    def peers(self) -> Peers:
        """The channel of the thread that calls the Manager."""
        return self.members.peers

    @property
    def levels(self) -> list[Level]:
        return [self.durable, self.snapshots] if self.snapshots else [self.durable]

    def claim(self, step: int) -> str:
        """On rank 0: become the directory's writer, before the first save. Returns the epoch."""
        catalog, seen = self.catalog, self.seen
        try:
            if seen is None:
                seen = catalog.scan()
                names = seen.names()
                # Orbax may be saving the same steps beside us.
                plain = (
                    [] if names else [x.step for x in read_history(catalog).plain if x.step > step]
                )
                last = names[-1].step if names else max(plain, default=-1)
                if step <= last:
                    raise InputError(
                        f"{catalog.where()} holds a run that reached step {last}, and saving step "
                        f"{step} would abandon it. Call `restore` first, or use a new directory."
                    )
                if names:
                    _log.warning(
                        "%s holds a run that reached step %d. It was not restored, and `keep` "
                        "will remove it as this job saves on.",
                        catalog.where(),
                        last,
                    )
            note_claim(catalog, seen)
            return catalog.claim(seen)
        except OSError as error:
            raise StorageError(
                f"Cannot write to {catalog.where()}: {error}. Check the directory."
            ) from error

    def start_writing(self, epoch: str) -> None:
        self.durable.writer = Writer(
            self.catalog,
            self.members,
            epoch,
            self.settings.keep,
            with_snapshots=bool(self.snapshots),
            is_automatic=self.settings.full_every is None,
        )
