"""What a job does without, so that saving never gets it killed for lack of host memory."""

import collections
from collections.abc import Sequence

from msgspec import Struct

from perturbax.cluster import Members
from perturbax.errors import StorageError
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


class Shortage(Struct, array_like=True):
    without: tuple[Extra, ...] = ()
    message: str = ""


def find_shortage(demands: Sequence[Demand], members: Members) -> Shortage:
    """The least that all ranks must give up. Those on one host, or in one cgroup, add up.

    Raises:
        StorageError: Not even one capture fits.
    """
    pools = collections.defaultdict(list)
    for rank, demand in enumerate(demands):
        for name in demand.free:
            pools[members.host_of(rank), name].append(demand)

    def describe_lack(without: tuple[Extra, ...]) -> str | None:
        for (host, name), some in pools.items():
            extras = (size for x in some for key, size in x.extras.items() if key not in without)
            needed, free = (
                sum(x.capture for x in some) + sum(extras),
                min(x.free[name] for x in some),
            )
            if needed and needed > free:
                return (
                    f"Saving needs {needed / 1e6:,.0f} MB more on host {host}, where {name} has "
                    f"room for {max(free, 0) / 1e6:,.0f} MB"
                )
        return None

    wanted = {key for demand in demands for key, size in demand.extras.items() if size}
    for without in (tuple(x for x in saving if x in wanted) for saving in _SAVINGS):
        if describe_lack(without) is None:
            if not without:
                return Shortage()
            shown = [_NAMES[x] for x in without if x != "overlap" or len(without) == 1]
            advice = "Give the job more memory" + ", or a `local_dir` on a disk" * (
                "snapshot" in wanted
            )
            return Shortage(
                without,
                f"{describe_lack(())}. So this job takes no {' or '.join(shown)}. {advice}.",
            )
    raise StorageError(
        f"{describe_lack(_SAVINGS[-1])}, so nothing was saved. Give the job more memory, or more "
        "hosts to share the state."
    )
