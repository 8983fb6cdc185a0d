"""Who is in the job: each rank's host, and what all need in order to reach each other."""

import dataclasses
import os
import secrets
import socket

import msgspec
import numpy as np

from perturbax.cluster._address import ADDRESS, coordinator_address
from perturbax.cluster._peers import Peers
from perturbax.errors import InputError
from perturbax.formats import Table

HOST = "PERTURBAX_HOST"


class _Welcome(msgspec.Struct):
    hosts: Table
    token: str
    secret: str
    coordinator: str


@dataclasses.dataclass(frozen=True)
class Members:
    """The job as one Manager found it."""

    peers: Peers  # A channel that no other Manager has.
    host: str  # This rank's.
    hosts: Table  # The number of each rank's host, in order of appearance.
    names: tuple[str, ...]  # Of those hosts; on rank 0 only.
    secret: str = dataclasses.field(repr=False)  # New with every Manager.
    coordinator: str  # The address at which the other ranks reach rank 0, if that was asked for.

    @property
    def num_hosts(self) -> int:
        return int(self.hosts.values.max()) + 1

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this host."""
        return np.flatnonzero(self.hosts.values == self.hosts.values[self.peers.rank]).tolist()

    def host_of(self, rank: int) -> str:
        """On rank 0: the name of any rank's host."""
        return self.names[self.hosts.values[rank]]


def host_name() -> str:
    """The name of what this process would die with."""
    return os.environ.get(HOST) or socket.gethostname()


def join(peers: Peers, host: str, settings: str, *, linked: bool) -> Members:
    """Meet the other ranks, which must have the same `settings`.

    Args:
        linked: Whether the ranks are going to exchange bytes.
    """
    numbers: dict[str, int] = {}

    def welcome(reports: list[tuple[str, str, bool]]) -> _Welcome:
        for rank, (_, other, _) in enumerate(reports):
            if other != settings:
                raise InputError(
                    f"Rank 0 has a Manager with {settings}, but rank {rank} one with {other}. "
                    "Pass the same settings on every rank."
                )
        hosts = np.array([numbers.setdefault(name, len(numbers)) for name, _, _ in reports])
        needed = linked and peers.size > 1 and not all(chosen for _, _, chosen in reports)
        address = coordinator_address() if needed else ""
        return _Welcome(Table.of(hosts), secrets.token_hex(4), secrets.token_hex(32), address)

    report = host, settings, bool(os.environ.get(ADDRESS))
    found = peers.agree("join the job", lambda: report, welcome, (tuple[str, str, bool], _Welcome))
    names = tuple(numbers)
    return Members(
        peers.fork(found.token), host, found.hosts, names, found.secret, found.coordinator
    )
