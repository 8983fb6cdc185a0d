"""Iteration cost from runs: where a run reaches its target, and the mean over trials."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Cost:
    """The mean iteration cost, with its 95% confidence interval (Student's t).

    It is known only if every run reached the target. Otherwise the mean and its interval are NaN,
    since leaving a run out, or counting it as ended at the step limit, would make a fault look
    cheaper than it is.

    Attributes:
        mean: The mean number of extra steps.
        low: The lower end of the interval.
        high: The upper end of the interval.
        num_trials: The number of trials.
        num_unconverged: The trials in which either run never reached the target.
        at_least: What the mean of these trials would be if every faulty run that was stopped had
            converged just then. NaN if a fault-free run was stopped.
    """

    mean: float
    low: float
    high: float
    num_trials: int
    num_unconverged: int
    at_least: float = math.nan

    def __str__(self) -> str:
        if not self.num_unconverged:
            return f"{self.mean:.2f} steps (95% interval {self.low:.2f} to {self.high:.2f})"
        stopped = f"{self.num_unconverged} of {self.num_trials} trials never converged"
        if math.isnan(self.at_least):
            return f"unknown: {stopped}, some even without faults. Raise `max_steps` or `target`."
        return f"unknown, but at least {self.at_least:.2f} steps: {stopped}"


def summarize(steps: np.ndarray, fault_free_steps: np.ndarray, limit: float) -> Cost:
    """The cost of pairs of runs that took these steps, which are infinite if they never ended."""
    fault_free_steps = known(fault_free_steps)
    costs = known(steps) - fault_free_steps
    mean, margin = float(costs.mean()), half_width(costs)
    at_least = float(np.mean(np.minimum(steps, limit) - fault_free_steps))
    return Cost(
        mean, mean - margin, mean + margin, len(costs), int(np.isnan(costs).sum()), at_least
    )


def known(steps: np.ndarray) -> np.ndarray:
    """`steps`, with NaN for the runs that never ended, so that nothing made of them is a number."""
    return np.where(np.isinf(steps), np.nan, steps)


def half_width(samples: np.ndarray) -> float:
    """Half the width of the 95% interval of the mean."""
    from scipy.special import stdtrit  # Here, because it slows `import perturbax`.

    n = len(samples)
    return float(stdtrit(n - 1, 0.975) * samples.std(ddof=1) / math.sqrt(n)) if n > 1 else math.inf


def shortfall(before: Any, after: Any, target: Any) -> jax.Array:
    """How much of a step was not needed to reach `target`, were the loss linear within it."""
    unneeded = (target - after) / (before - after)
    return jnp.where(jnp.isfinite(unneeded), jnp.clip(unneeded, 0, 1 - 2.0**-20), 0)
