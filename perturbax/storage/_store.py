"""What the durable level asks of storage."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

Buffer = bytes | np.ndarray  # An array is of bytes.


class Store(Protocol):
    """Files under `root`, by keys such as "commits/a". A folder's key ends in "/".

    Any thread may call any method. A failure is an `OSError`, and a missing file is no failure.
    """

    root: str
    can_move: bool  # Whether `move` works. Nothing is lost where it does not.

    def read(
        self, key: str, start: int = 0, stop: int | None = None, *, limit: int | None = None
    ) -> bytes | None:
        """These bytes of a file, or as many as it has; None if it is missing.

        Raises:
            DamageError: There are over `limit` of them.
        """
        ...

    def read_into(self, key: str, start: int, buffers: Sequence[np.ndarray]) -> int | None:
        """Fill `buffers` with the bytes from `start` on, and say how many there were."""
        ...

    def write(self, key: str, *parts: Buffer, replace: bool = True) -> None:
        """Return once the file, and every folder above it, would outlast a power cut.

        If the writer dies first, a part of a new file may be there, but a file that is replaced is
        whole. Without `replace`, a file that is already there stays as it is.
        """
        ...

    def delete(self, key: str) -> None:
        """Remove a file, unless it lies behind a link."""
        ...

    def files(self, folder: str, *, deep: bool = True) -> list[str]:
        """The keys of the files in `folder` and, if `deep`, in all folders below it."""
        ...

    def folders(self, folder: str, skip: Collection[str] = ()) -> list[str]:
        """The names of the folders in `folder`, but for those that start with any of `skip`."""
        ...

    def move(self, source: str, target: str) -> None:
        """Rename a file or a folder, given without its "/", to a name that is free."""
        ...

    def spec(self, folder: str) -> dict[str, Any]:
        """How TensorStore opens `folder`."""
        ...
