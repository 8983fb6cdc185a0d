"""A job of one rank, for what a process does without the others of its job."""

from collections.abc import Callable

from perturbax.cluster import Peers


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


ALONE = Peers(_Alone(), "alone", 0.0)
