"""What the Manager asks of a level of protection."""

from typing import Protocol

from perturbax.formats import Capture
from perturbax.layout.leaves import PyTree
from perturbax.runtime._background import Background
from perturbax.runtime._capture import Shards, StateLayout
from perturbax.runtime._schedule import Due


class Level(Protocol):
    """Turns captures into files, on its own thread, and removes those that it has outdated.

    All ranks make the same calls in the same order.
    """

    background: Background

    def prepare(self, due: Due, layout: StateLayout, state: PyTree) -> Due:
        """Wait until it can take a new capture, and return `due` as it has to be done."""
        ...

    def busy(self) -> set[str]:
        """Which of "full", "patch" and "snapshot" `prepare` would now wait for."""
        ...

    def shards(self, due: Due, layout: StateLayout) -> Shards:
        """Those that the capture must have."""
        ...

    def save(
        self, due: Due, layout: StateLayout, capture: Capture, serial: int, state: PyTree
    ) -> None:
        """Start on its part of what is `due`, as the writer's save with this `serial`."""
        ...

    def settle(self) -> None:
        """Wait until it has used up its captures, but for one that storage is slow to take."""
        ...

    def take_error(self) -> Exception | None:
        """Wait for all its work, and hand over the first error since the last call."""
        ...

    def close(self) -> None: ...
