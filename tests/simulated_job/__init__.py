"""A job of thousands of hosts, of which one rank at a time runs its real code.

Rank 0 runs first, against stand-ins that report what real ranks would, and its answers are kept.
An ordinary rank then runs against those answers. Its reports must be those that its stand-in gave,
and all that it serves or recovers is compared with the true values.
"""

from simulated_job.job import Simulation
from simulated_job.meter import Cost

__all__ = ["Cost", "Simulation"]
