"""Bounds for a run `y[k+1] = f(y[k] + δ[k])`, where `‖f(y) - x*‖ ≤ rate · ‖y - x*‖`.

`perturbation_norms[..., l]` is `‖δ[l]‖`, or its expectation; leading axes are separate runs.
`initial_error` is `‖x[0] - x*‖`. Sums are taken in logarithms, since `rate^-l` soon overflows.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from perturbax.bounds._checks import contraction, log, number, sizes
from perturbax.errors import InputError


def log_discounted_size(rate: float, perturbation_norms: ArrayLike) -> Any:
    """The logarithm of `Δ = Σ rate^-l · ‖δ[l]‖`: all the faults, as one fault at step 0.

    Args:
        rate: The factor, between 0 and 1, by which a step shrinks the distance to the optimum.
        perturbation_norms: The size of the fault at each step, along the last axis.
    """
    terms = _log_terms(rate, perturbation_norms)
    return np.logaddexp.reduce(terms, axis=-1, initial=-np.inf)


def error_envelope(rate: float, initial_error: float, perturbation_norms: ArrayLike) -> np.ndarray:
    """The greatest distance from the optimum that a faulty run can have, at each step.

    Steps run from 0 to the number of norms.

    Args:
        rate: The factor, between 0 and 1, by which a step shrinks the distance to the optimum.
        initial_error: The distance to the optimum at step 0.
        perturbation_norms: The size of the fault at each step, along the last axis.

    >>> error_envelope(0.5, 8.0, [0.0, 2.0, 0.0]).round(6).tolist()
    [8.0, 4.0, 3.0, 1.5]
    """
    terms = _log_terms(rate, perturbation_norms)
    first = np.full((*terms.shape[:-1], 1), log(number("initial_error", initial_error, zero=True)))
    totals = np.logaddexp.accumulate(np.concatenate([first, terms], axis=-1), axis=-1)
    return np.exp(totals + np.arange(totals.shape[-1]) * math.log(rate))


def iteration_cost(rate: float, initial_error: float, perturbation_norms: ArrayLike) -> Any:
    """The most extra iterations that the faults can cost: `log(1 + Δ/e0) / log(1/rate)`.

    `e0` is `initial_error`, and `Δ` is the sum of the faults' sizes, with that at step `l`
    multiplied by `rate^-l`.

    The cost is counted from the fault-free run's own bound, `log(e0/ε) / log(1/rate)`. It bounds
    the difference between two real runs only if the fault-free one contracts at exactly `rate`.

    Args:
        rate: The factor, between 0 and 1, by which a step shrinks the distance to the optimum.
        initial_error: The distance to the optimum at step 0.
        perturbation_norms: The size of the fault at each step, along the last axis. Leading axes
            are separate runs.

    >>> round(float(iteration_cost(0.5, 1.0, [0.0, 0.0, 0.75])), 6)
    2.0
    """
    size = log_discounted_size(rate, perturbation_norms)
    size -= math.log(number("initial_error", initial_error))
    return np.logaddexp(0, size) / -math.log(rate)


def error_floor(rate: float, norm: float) -> float:
    """The error below which a fault of size `norm` in every step can hold a run for ever.

    Args:
        rate: The factor, between 0 and 1, by which a step shrinks the distance to the optimum.
        norm: The size of the fault in every step.
    """
    rate = contraction(rate)
    return rate * number("norm", norm, zero=True) / (1 - rate)


def steady_iteration_cost(rate: float, initial_error: float, norm: float, target: float) -> float:
    """The most extra iterations to an error of `target`, with a fault of `norm` in every step.

    Args:
        rate: The factor, between 0 and 1, by which a step shrinks the distance to the optimum.
        initial_error: The distance to the optimum at step 0.
        norm: The size of the fault in every step.
        target: The error to reach, which must be above `error_floor`.
    """
    floor = error_floor(rate, norm)
    initial_error, target = number("initial_error", initial_error), number("target", target)
    if target <= floor:
        raise InputError(
            f"Faults of size {norm:g} in every step can keep the error at {floor:g}, so a target "
            f"of {target:g} may never be reached. Pass a target above that floor."
        )
    if initial_error <= target:
        return 0.0
    return (math.log1p(-floor / initial_error) - math.log1p(-floor / target)) / -math.log(rate)


def partial_recovery_norm(full_norm: float, fraction: float) -> float:
    """The root mean square size of the fault when a uniformly random `fraction` is restored.

    The result is at least the expected size, so it can stand for that in the other bounds.

    Args:
        full_norm: The size of a full rollback, which no partial one exceeds.
        fraction: The share of the state that is restored.
    """
    if number("fraction", fraction, zero=True) > 1:
        raise InputError(f"`fraction` is {fraction!r}. Pass the share lost, from 0 to 1.")
    return math.sqrt(fraction) * number("full_norm", full_norm, zero=True)


def _log_terms(rate: float, perturbation_norms: ArrayLike) -> np.ndarray:
    norms = sizes("perturbation_norms", perturbation_norms)
    return log(norms) - np.arange(norms.shape[-1]) * math.log(contraction(rate))
