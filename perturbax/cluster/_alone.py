"""The peers of a process that works by itself, whatever job it is a part of."""

from collections.abc import Callable

from perturbax.cluster._peers import Peers
from perturbax.errors import PeerError


class _Alone:
    """Implements `Coordinator`."""

    rank, size = 0, 1

    def decide(
        self,
        channel: str,
        purpose: str,
        report: bytes,
        judge: Callable[[list[bytes]], bytes],
        timeout: float,
    ) -> bytes:
        return judge([report])

    def put(self, key: str, value: bytes) -> None:
        """Nobody would read it."""

    def get(self, key: str) -> bytes | None:
        return None

    def wait(self, key: str) -> None:
        raise PeerError("No other rank could leave a note.")

    def delete(self, key: str) -> None:
        """There is none."""


ALONE = Peers(_Alone(), "alone", 0.0)
