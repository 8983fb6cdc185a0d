"""What keepers tell each other.

A process has the *number* that its scheduler gave it, and in each start of the job either a *rank*
or none, as a spare. Without `sizes`, its rank is its number.
"""

from collections.abc import Iterable

import msgspec

PING_SECONDS, SILENCE_SECONDS = 1.0, 10.0


class Roll(msgspec.Struct, frozen=True):
    """The members of the job at one time, spares included. A later roll has a higher `serial`."""

    serial: int
    bits: bytes  # One for each process, by its number.

    @classmethod
    def of(cls, serial: int, numbers: Iterable[int], count: int) -> "Roll":
        bits = bytearray(-(-count // 8))
        for number in numbers:
            bits[number // 8] |= 1 << number % 8
        return cls(serial, bytes(bits))

    def __contains__(self, number: int) -> bool:
        return bool(self.bits[number // 8] >> number % 8 & 1)

    def __len__(self) -> int:
        return int.from_bytes(self.bits).bit_count()


class Rolls(msgspec.Struct, frozen=True):
    """The rolls that may be in force."""

    adopted: Roll | None = None  # The newest that all its members are known to have accepted.
    proposed: tuple[Roll, ...] = ()  # Later ones, which a hub may have adopted without our hearing.

    @property
    def all(self) -> tuple[Roll, ...]:
        return self.proposed if self.adopted is None else (self.adopted, *self.proposed)

    @property
    def serial(self) -> int:
        return 0 if self.adopted is None else self.adopted.serial

    def merged(self, other: "Rolls") -> "Rolls":
        newest = other if other.serial > self.serial else self
        proposed = dict.fromkeys(self.proposed + other.proposed)
        return Rolls(newest.adopted, tuple(x for x in proposed if x.serial > newest.serial))


class Failure(msgspec.Struct, frozen=True, tag=True):
    """The first thing that went wrong in one start of the job."""

    rank: int | None  # None for a spare.
    cause: str  # To follow "Rank 3".
    status: int = 1  # The exit status that stands for it.
    symptom: str = ""  # The same each time for a bug that repeats. Empty for a death from outside.
    is_superseded: bool = False  # Another job has taken over the run.
    host: str = ""  # The one to blame, if that is not the script.
    is_planned: bool = False  # The hub has asked the ranks to save and stop.

    def __str__(self) -> str:
        return f"{'A spare' if self.rank is None else f'Rank {self.rank}'} {self.cause}."


class Tally(msgspec.Struct, frozen=True):
    """What the job has been through. Every keeper has a copy, so any of them may die."""

    number: int  # The value of PERTURBAX_RESTART.
    restarts: int = 0  # After failures.
    symptom: str = ""
    repeats: int = 0  # Of that symptom, in a row.
    strikes: dict[str, int] = {}  # By host.


class Join(msgspec.Struct, frozen=True, tag=True):
    """A keeper's first words to a hub."""

    number: int
    count: int  # Of the job's processes.
    sizes: tuple[int, ...]
    host: str
    address: str  # Where its own hub listens.
    rolls: Rolls = Rolls()
    since: int | None = None  # The serial of the first roll that this very process accepted.
    lost: int | None = None  # The number of the process whose hub it has lost.


class Ready(msgspec.Struct, frozen=True, tag=True):
    """From a keeper that has no child."""

    tally: Tally
    start: int = 0  # The last that it heard of,
    rank: int | None = None  # and its rank in that.
    bad_hosts: tuple[str, ...] = ()  # Those that its last child named for a bad replica.
    size: int = 0  # Of that start.


class Propose(msgspec.Struct, frozen=True, tag=True):
    """From the hub to everyone on a new roll."""

    roll: Roll
    rank: int | None = None  # This keeper's, if the roll is for a start.


class Accept(msgspec.Struct, frozen=True, tag=True):
    serial: int
    port: int = 0  # From rank 0: a free one, for JAX's coordinator.
    cache: str = ""  # From each rank: a digest of what it sees in the compilation cache, if usable.


class Adopt(msgspec.Struct, frozen=True, tag=True):
    """Everyone on the roll has accepted it."""

    roll: Roll
    successors: tuple[str, ...]  # The addresses to try, in this order, if the hub is lost.


class Go(msgspec.Struct, frozen=True, tag=True):
    """A start of the job. Each keeper that has a rank forks a child."""

    start: int  # The serial of the roll with which it began.
    tally: Tally
    size: int
    coordinator: str  # The address of JAX's.
    shares_cache: bool
    hub_rank: int | None
    rank: int | None = None
    keeps_rank: bool = False  # It had that rank in the start before.


class Saved(msgspec.Struct, frozen=True, tag=True):
    """From rank 0's keeper: its child has called `save`, and so would obey a `Stop`."""


class Stop(msgspec.Struct, frozen=True, tag=True):
    """To rank 0's keeper: have all ranks save and exit."""

    cause: str  # As a sentence.


class Done(msgspec.Struct, frozen=True, tag=True):
    """From a keeper, that its child has finished. From the hub, that all have."""


class Ping(msgspec.Struct, frozen=True, tag=True):
    """A keeper's sign of life."""


class Beacon(msgspec.Struct, frozen=True, tag=True):
    """A hub's answer to a `Join` or a `Ping`, and what hubs show each other in order to merge."""

    address: str
    number: int
    host: str
    is_leading: bool  # Its own keeper has joined it.
    has_quorum: bool
    serial: int  # Of its adopted roll.
    awaited: str = ""  # What it needs for a start.


class Redirect(msgspec.Struct, frozen=True, tag=True):
    """The job's hub is elsewhere."""

    address: str


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """Why the hub does not let a keeper in."""

    reason: str
    is_taken: bool = False  # Another process has its number.


Message = (
    Join | Ready | Accept | Saved | Ping  # To a hub.
    | Propose | Adopt | Go | Stop | Beacon | Redirect | Refusal  # From a hub.
    | Failure | Done  # Both ways.
)  # fmt: skip
