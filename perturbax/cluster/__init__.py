"""Talk between the ranks of a job: agreement through JAX's coordinator, and bytes host to host."""

from perturbax.cluster._address import ADDRESS
from perturbax.cluster._coordinator import Coordinator, JaxCoordinator
from perturbax.cluster._link import Link, Part
from perturbax.cluster._listener import Source
from perturbax.cluster._members import HOST, Members, host_name, join
from perturbax.cluster._peers import Peers

__all__ = [
    "ADDRESS",
    "HOST",
    "Coordinator",
    "JaxCoordinator",
    "Link",
    "Members",
    "Part",
    "Peers",
    "Source",
    "host_name",
    "join",
]
