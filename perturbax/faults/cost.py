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

    A run that never converged counts as if it had at the step limit. So if `num_unconverged` is
    not 0 and the fault-free runs did converge, the true mean is greater.

    Attributes:
        mean: The mean number of extra steps.
        low: The lower end of the interval.
        high: The upper end of the interval.
        num_trials: The number of trials.
        num_unconverged: The trials in which either run never reached the target.
    """

    mean: float
    low: float
    high: float
    num_trials: int
    num_unconverged: int

    def __str__(self) -> str:
        text = f"{self.mean:.2f} steps (95% interval {self.low:.2f} to {self.high:.2f})"
        if self.num_unconverged:
            text += f"; {self.num_unconverged} of {self.num_trials} trials never converged"
        return text


def summarize(steps: np.ndarray, fault_free_steps: np.ndarray, limit: float) -> Cost:
    """The cost of pairs of runs that took these steps, which are infinite if they never ended."""
    costs = np.minimum(steps, limit) - np.minimum(fault_free_steps, limit)
    mean, margin = float(costs.mean()), half_width(costs)
    unconverged = int(np.sum(np.isinf(steps) | np.isinf(fault_free_steps)))
    return Cost(mean, mean - margin, mean + margin, len(costs), unconverged)


def half_width(samples: np.ndarray) -> float:
    """Half the width of the 95% interval of the mean."""
    from scipy.special import stdtrit  # Here, because it slows `import perturbax`.

    n = len(samples)
    return float(stdtrit(n - 1, 0.975) * samples.std(ddof=1) / math.sqrt(n)) if n > 1 else math.inf


def shortfall(before: Any, after: Any, target: Any) -> jax.Array:
    """How much of a step was not needed to reach `target`, were the loss linear within it."""
    unneeded = (target - after) / (before - after)
    return jnp.where(jnp.isfinite(unneeded), jnp.clip(unneeded, 0, 1 - 2.0**-20), 0)
