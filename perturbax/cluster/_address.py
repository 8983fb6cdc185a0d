"""Which of this host's addresses to listen on: that of the interface to the coordinator."""

import collections
import ipaddress
import os
import socket

import psutil

from perturbax.errors import InputError, PeerError

ADDRESS = "PERTURBAX_ADDRESS"
_TPU_PORT = 8482  # Where JAX starts its coordination service on Cloud TPU.
_FIX = f"Set {ADDRESS} on each host to the IP address at which the other hosts reach it."


def coordinator_address() -> str:
    """On rank 0: its address on the network that joins the ranks to JAX's coordination service.

    JAX does not say, but this process has accepted the other ranks' connections to that service.
    On TPU, where `jax.process_index()` follows the wiring, the service may be another rank's, and
    then this process has made a connection to it.
    """
    connections = [c for c in psutil.Process().net_connections("tcp") if c.laddr]
    ports = {c.laddr[1] for c in connections if c.status == psutil.CONN_LISTEN}
    accepted = [c for c in connections if c.raddr and c.laddr[1] in ports]
    made = [c for c in connections if c.raddr and c.laddr[1] not in ports]
    to_service = [c for c in made if c.raddr and c.raddr[1] in _service_ports() - ports]
    counts = collections.Counter(_plain(c.laddr[0]) for c in to_service or accepted or made)
    if not counts:
        if chosen := os.environ.get(ADDRESS):
            return chosen
        raise PeerError(f"Rank 0 has no connection that shows which network the job uses. {_FIX}")
    # Ranks on its own host may have come over loopback, which is of no use to the others.
    return str(max(counts, key=lambda address: (not address.is_loopback, counts[address])))


def own_address(coordinator: str) -> str:
    """The address to listen on, given the `coordinator`'s."""
    if chosen := os.environ.get(ADDRESS):
        try:
            address = _plain(chosen.strip())
        except ValueError:
            address = None
        if address is None or address.is_unspecified:
            raise InputError(f"{ADDRESS} is {chosen!r}, which is not one IP address. {_FIX}")
        return str(address)
    family = socket.AF_INET6 if ":" in coordinator else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((coordinator, 9))  # This only looks up the route: nothing is sent.
            return probe.getsockname()[0]
    except OSError as error:
        raise PeerError(f"This host has no route to {coordinator}: {error}. {_FIX}") from error


def _service_ports() -> set[int]:
    """Those that JAX's coordination service may have, as far as that can be known."""
    names = "JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT"
    given = (os.environ.get(name, "").rpartition(":")[2] for name in names)
    return {int(port) for port in given if port.isdecimal()} or {_TPU_PORT}


def _plain(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address
