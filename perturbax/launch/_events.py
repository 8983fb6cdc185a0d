"""What goes into the keepers' protocol and comes out of it. It has no socket, clock or thread.

A link is a number that stands for a connection: negative if this keeper dialed it.
"""

from dataclasses import dataclass

from perturbax.launch._messages import Done, Failure, Go, Message, Ready, Saved, Stop


@dataclass(frozen=True)
class Settings:
    """One process's part in the job."""

    number: int
    count: int  # Of the processes that the scheduler starts.
    sizes: tuple[int, ...]  # Empty if every process must take part.
    host: str
    first_address: str  # Process 0's, which the scheduler tells all.
    port: int  # On which this process listens.
    founding_seconds: float  # How long the first start waits for all processes.


@dataclass(frozen=True)
class Opened:
    """A link that this keeper dialed leads to a keeper of its job."""

    link: int
    local_host: str  # The IP address of this end, or "" for loopback.


@dataclass(frozen=True)
class Received:
    link: int
    message: Message


@dataclass(frozen=True)
class Closed:
    link: int
    reason: str = ""


@dataclass(frozen=True)
class Tick:
    """Time has passed. It follows each batch of other events."""


@dataclass(frozen=True)
class Resign:
    """This process is about to leave. If it is the hub, the ranks should save first."""


@dataclass(frozen=True)
class Dial:
    link: int
    address: str | None  # None for this keeper's own hub.


@dataclass(frozen=True)
class Send:
    link: int
    message: Message


@dataclass(frozen=True)
class Close:
    link: int


Report = Ready | Saved | Failure | Done | Resign  # From the keeper.
News = Go | Stop | Failure | Done  # For the keeper.
Event = Opened | Received | Closed | Tick | Report
Action = Dial | Send | Close | News
