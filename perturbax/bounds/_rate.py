"""Estimates of the contraction rate: from a finished run, and while one goes on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from perturbax.bounds._checks import number, sizes
from perturbax.errors import InputError


def estimate_rate(errors: ArrayLike, *, worst: bool = False) -> float:
    """The contraction rate of a fault-free run, from its distance to the optimum at each step.

    Steps from the first error of 0 on are ignored. Leave out any that rounding has stalled.

    Args:
        errors: The distance to the optimum at each step.
        worst: Give the greatest ratio of successive errors, the least rate at which the assumption
            holds along this run. By default, fit a line to the errors' logarithms, which noise
            disturbs less.

    >>> round(estimate_rate([8.0, 4.0, 2.0, 1.0]), 6)
    0.5
    """
    values = sizes("errors", errors)
    if values.ndim == 1:
        values = values[np.logical_and.accumulate(values > 0)]
    if values.ndim != 1 or len(values) < 2:
        raise InputError("`errors` must be a sequence that starts with two or more above 0.")
    logs = np.log(values) - np.log(values[0])
    slope = np.diff(logs).max() if worst else np.polyfit(np.arange(len(logs)), logs, 1)[0]
    if slope >= 0:
        raise InputError(
            f"The errors do not shrink: their {'worst' if worst else 'fitted'} rate is "
            f"{np.exp(slope):.6g}, so the bounds do not apply. Leave out steps where the run has "
            "stalled, or measure the cost with `faults.run_trials`."
        )
    return float(np.exp(slope))


class RateState(NamedTuple):
    """What a tracker remembers: one copy of the parameters and a few numbers."""

    previous: list[jax.Array]
    sums: jax.Array  # Decayed sums of 1, t, t², y and t·y, where y is a step's log length.


class RateTracker(NamedTuple):
    """A pure `init` and `update` pair that estimates the contraction rate; see `rate_tracker`.

    Attributes:
        init: `carry = init(params)`, before the first step.
        update: `carry, rate = update(carry, params)`, after each step.
    """

    init: Callable[[Any], RateState]
    update: Callable[[RateState, Any], tuple[RateState, jax.Array]]


def rate_tracker(window: float = 50) -> RateTracker:
    """An `init` and `update` pair that estimates the contraction rate during training, under jit.

    Call `carry = init(params)`, and after each step `carry, rate = update(carry, params)`.

    Near the optimum the steps `‖x[k+1] - x[k]‖` shrink at the slowest mode's rate, as the error
    does. The estimate is the slope of their logarithms, by least squares with weights that decay
    over about `window` steps. It is NaN until two steps have moved, and about 1 when steps have
    stopped shrinking, as those of SGD at a constant rate do.

    Args:
        window: About how many recent steps the estimate rests on.
    """
    if number("window", window) <= 1:
        raise InputError(f"`window` is {window!r}. Pass a number of steps above 1.")
    decay = 1 - 1 / window

    def floats(params: Any) -> list[jax.Array]:
        leaves = map(jnp.asarray, jax.tree.leaves(params))
        return [x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]

    def init(params: Any) -> RateState:
        if not floats(params):
            raise InputError("There are no floating-point parameters to track.")
        return RateState([x.copy() for x in floats(params)], jnp.zeros(5))

    def update(carry: RateState, params: Any) -> tuple[RateState, jax.Array]:
        current = [x.copy() for x in floats(params)]  # The caller may donate `params`.
        pairs = zip(current, carry.previous, strict=True)
        y = jnp.log(sum(jnp.sum((a.astype(float) - b.astype(float)) ** 2) for a, b in pairs)) / 2
        moved = jnp.isfinite(y)
        # Time is counted back from the present, so the sums stay small however long the run.
        n, t, tt, sy, ty = decay * carry.sums
        t, tt, ty = t - n, tt - 2 * t + n, ty - sy
        n, sy = n + moved.astype(float), sy + jnp.where(moved, y, 0)
        spread = n * tt - t * t
        rate = jnp.where(spread > 1e-4 * n * tt, jnp.exp((n * ty - t * sy) / spread), jnp.nan)
        return RateState(current, jnp.stack([n, t, tt, sy, ty])), rate

    return RateTracker(init, update)
