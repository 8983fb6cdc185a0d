"""Snapshots as a level: their placement, and the thread that takes them."""

import warnings
from collections.abc import Callable

from perturbax.cluster import Link, Members
from perturbax.errors import StorageError
from perturbax.formats import Capture, Generation, Name
from perturbax.layout.leaves import PyTree
from perturbax.layout.ties import find_ties
from perturbax.runtime._background import Background, using_up
from perturbax.runtime._capture import Shards, StateLayout
from perturbax.runtime._durable_level import DurableLevel
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._schedule import Due
from perturbax.runtime._settings import ManagerSettings
from perturbax.snapshots import HostFolder, Placement, Taker, count_groups, group_of, make_rule


class SnapshotLevel:
    """Implements `Level`. Generations are named after the `durable` level's writer."""

    def __init__(
        self,
        settings: ManagerSettings,
        folder: HostFolder,
        members: Members,
        link: Link,
        durable: DurableLevel,
        metrics: Metrics,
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
        link.open(
            r for host in group_of(members.hosts, num_groups, members.peers.rank) for r in host
        )
        self.link, self.taker = link, Taker(folder, members, link)
        self.background = Background("snapshots", metrics)
        self._is_suspended = False  # For lack of room. Each full checkpoint looks again.
        self._is_by_steps = isinstance(settings.snapshot_every, int)
        self._members, self._durable = members, durable
        self._placed: tuple[StateLayout, Placement] | None = None
        self._has_room_for: StateLayout | None = None

    def place(self, layout: StateLayout, state: PyTree) -> Placement:
        if self._placed is None or self._placed[0] is not layout:
            leaders = find_ties(state, layout.leaves).kin if self._members.num_hosts > 1 else {}
            sizes = self._members.hosts, self.tolerate, self._group_size
            self._placed = layout, Placement(make_rule(layout.schema, leaders, *sizes))
        return self._placed[1]

    def lack_of_room(self) -> str | None:
        """Why this host cannot hold the snapshots that were last placed, if it cannot."""
        assert self._placed is not None
        try:
            if self._has_room_for is not self._placed[0]:
                self.taker.check_room(self._placed[1])
                self._has_room_for = self._placed[0]
        except StorageError as error:
            return str(error)
        return None

    def note_room(self, lack: str | None) -> None:
        """Take in what all hosts found. Without room, the run goes on without snapshots."""
        if lack and not self._is_suspended:
            warnings.warn(f"{lack} Until then, no snapshots are taken.", stacklevel=5)
        self._is_suspended = bool(lack)

    def prepare(self, due: Due, layout: StateLayout, state: PyTree) -> Due:
        self.settle()
        if due.snapshot and (due.full or not self._is_suspended):
            self.place(layout, state)
            return due
        return due._replace(snapshot=False)

    def busy(self) -> set[str]:
        if self._is_by_steps or not self.background.kinds:  # The loop waits for those in any case.
            return set()
        return {"full", "patch", "snapshot"}

    def shards(self, due: Due, layout: StateLayout) -> Shards:
        return self.taker.shards(self._placed[1]) if due.snapshot and self._placed else ()

    def save(
        self, due: Due, layout: StateLayout, capture: Capture, serial: int, state: PyTree
    ) -> None:
        if not (due.snapshot and (writer := self._durable.writer)):
            return

        def is_safe() -> bool:
            """A snapshot removes older ones, which a rollback must not until it is committed."""
            self._durable.background.wait()
            return writer.last is not None and writer.last.serial == serial

        generation = Generation(writer.epoch, serial)
        self.take(capture, generation, writer.last, is_safe if due.rolls_back else lambda: True)

    def take(
        self,
        capture: Capture,
        generation: Generation,
        durable: Name | None,
        is_safe: Callable[[], bool] = lambda: True,
    ) -> None:
        assert self._placed is not None
        placement = self._placed[1]

        def job(capture: Capture) -> int | None:
            return self.taker.take(placement, capture, generation, durable) if is_safe() else None

        self.background.submit("snapshot", capture.stamp.step, using_up(capture, job))

    def settle(self) -> None:
        self.background.wait()

    def take_error(self) -> Exception | None:
        return self.background.take_error()

    def close(self) -> None:
        self.background.close()
        self.link.close()
