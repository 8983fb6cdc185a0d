"""Talk between the ranks of a job: agreement through JAX's coordinator, and bytes host to host."""

from perturbax.cluster._address import ADDRESS, coordinator_address
from perturbax.cluster._alone import ALONE
from perturbax.cluster._coordinator import Coordinator, JaxCoordinator
from perturbax.cluster._link import Fetch, Link
from perturbax.cluster._listener import Offer
from perturbax.cluster._members import HOST, Members, host_name, join
from perturbax.cluster._peers import Peers
from perturbax.cluster._runs import fetch_in_runs

__all__ = [
    "ADDRESS",
    "ALONE",
    "HOST",
    "Coordinator",
    "Fetch",
    "JaxCoordinator",
    "Link",
    "Members",
    "Offer",
    "Peers",
    "coordinator_address",
    "fetch_in_runs",
    "host_name",
    "join",
]
