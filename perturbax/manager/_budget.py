"""What a job does without, so that saving never gets it killed for lack of host memory."""

from collections.abc import Sequence

from msgspec import Struct

from perturbax.cluster import Members
from perturbax.errors import StorageError
from perturbax.memory import describe_lack
from perturbax.schedule import Extra

RESERVE = 2**26  # Bytes for a rank's programs, threads and buffers.
_NAMES: dict[Extra, str] = {
    "overlap": "patches or snapshots while a full checkpoint is being written",
    "patch": "patches",
    "snapshot": "snapshots",
}
# What to give up, from least to most. Snapshots lose less work than patches.
_SAVINGS: list[tuple[Extra, ...]] = [
    (),
    ("overlap",),
    ("overlap", "patch"),
    ("overlap", "snapshot"),
    ("overlap", "patch", "snapshot"),
]


class Demand(Struct, array_like=True):
    """The bytes that one rank is about to take, on top of what it holds."""

    free: dict[str, int] = {}  # Under each of its limits.
    capture: int = 0  # Without which nothing can be saved.
    extras: dict[Extra, int] = {}

    def total(self, without: tuple[Extra, ...]) -> int:
        return self.capture + sum(x for key, x in self.extras.items() if key not in without)


class Shortage(Struct, array_like=True):
    without: tuple[Extra, ...] = ()
    message: str = ""


def find_shortage(demands: Sequence[Demand], members: Members) -> Shortage:
    """The least that all ranks must give up.

    Raises:
        StorageError: Not even one capture fits.
    """

    def lack(without: tuple[Extra, ...]) -> str | None:
        return describe_lack(
            (members.host_of(rank), x.free, x.total(without))
            for rank, x in enumerate(demands)
            if x.free
        )

    wanted = {key for demand in demands for key, size in demand.extras.items() if size}
    options: list[tuple[Extra, ...]] = [tuple(x for x in xs if x in wanted) for xs in _SAVINGS]
    if (without := next((x for x in options if lack(x) is None), None)) is None:
        raise StorageError(
            f"Saving {lack(_SAVINGS[-1])}, so nothing was saved. Give the job more memory, or more "
            "hosts to share the state."
        )
    if not without:
        return Shortage()
    shown = " or ".join(_NAMES[x] for x in without if x != "overlap" or len(without) == 1)
    advice = "Give it more memory" + ", or a `local_dir` on a disk" * ("snapshot" in wanted)
    return Shortage(without, f"Saving {lack(())}. So this job takes no {shown}. {advice}.")
