"""What faults can cost, in theory, and a planner for how to checkpoint.

The bounds are those of Qiao et al., "Fault Tolerance in Iterative-Convergent Machine Learning".
They assume that a step brings any point closer to the optimum by a factor `rate`, and work on the
host in float64.
"""

from perturbax.bounds._contraction import (
    error_envelope,
    error_floor,
    iteration_cost,
    log_discounted_size,
    partial_recovery_norm,
    steady_iteration_cost,
)
from perturbax.bounds._daly import daly_interval, daly_run_time
from perturbax.bounds._plan import Plan, plan
from perturbax.bounds._rate import RateTracker, estimate_rate, rate_tracker
from perturbax.bounds._sgd import sgd_error_envelope, sgd_iteration_cost

__all__ = [
    "Plan",
    "RateTracker",
    "daly_interval",
    "daly_run_time",
    "error_envelope",
    "error_floor",
    "estimate_rate",
    "iteration_cost",
    "log_discounted_size",
    "partial_recovery_norm",
    "plan",
    "rate_tracker",
    "sgd_error_envelope",
    "sgd_iteration_cost",
    "steady_iteration_cost",
]
