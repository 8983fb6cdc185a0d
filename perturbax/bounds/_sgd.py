"""Bounds for stochastic gradient descent.

Assume `E‖f_k(y) - x*‖² ≤ (1 - α[k]) · ‖y - x*‖² + α[k]² · noise²` at each step k. Write `r[k]` for
the root mean square error. Minkowski's inequality gives `rms(y + δ - x*) ≤ r[k] + rms(δ)`, so

    r[k+1]² ≤ (1 - α[k]) · (r[k] + rms(δ[k]))² + α[k]² · noise².

The mean error is at most `r`. With no noise and a constant α this is the plain envelope, at a
rate of `sqrt(1 - α)`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from perturbax.bounds._checks import number, sizes
from perturbax.errors import InputError


def sgd_error_envelope(
    step_sizes: ArrayLike, initial_error: float, perturbation_norms: ArrayLike, *, noise: float
) -> np.ndarray:
    """The greatest root mean square error that faulty SGD can have, at each step.

    Steps run from 0 to the number of step sizes.

    Args:
        step_sizes: `α[k]`: the learning rate times the loss's strong convexity, in (0, 1).
        initial_error: The root mean square distance to the optimum at step 0.
        perturbation_norms: The root mean square size of each step's fault; 0 past the last given.
        noise: A bound on the gradient's root mean square norm, over the strong convexity.
    """
    alphas, norms = sizes("step_sizes", step_sizes), sizes("perturbation_norms", perturbation_norms)
    if alphas.ndim != 1 or not np.all((alphas > 0) & (alphas < 1)):
        raise InputError("`step_sizes` must be a sequence of numbers between 0 and 1.")
    if norms.ndim != 1 or len(norms) > len(alphas):
        raise InputError(
            f"`perturbation_norms` has shape {norms.shape}. Pass a sequence no longer than the "
            f"{len(alphas)} step sizes."
        )
    noise = number("noise", noise, zero=True)
    errors = [number("initial_error", initial_error, zero=True)]
    norms = np.pad(norms, (0, len(alphas) - len(norms)))
    for alpha, norm in zip(alphas.tolist(), norms.tolist(), strict=True):
        errors.append(math.hypot(math.sqrt(1 - alpha) * (errors[-1] + norm), alpha * noise))
    return np.array(errors)


def sgd_iteration_cost(
    step_sizes: ArrayLike,
    initial_error: float,
    perturbation_norms: ArrayLike,
    target: float,
    *,
    noise: float,
) -> int:
    """How many steps the faults delay the fall of `sgd_error_envelope` to `target`, for good.

    Args:
        step_sizes: `α[k]`: the learning rate times the loss's strong convexity, in (0, 1).
        initial_error: The root mean square distance to the optimum at step 0.
        perturbation_norms: The root mean square size of each step's fault; 0 past the last given.
        target: The error to reach. The envelope must end at or below it.
        noise: A bound on the gradient's root mean square norm, over the strong convexity.
    """
    target = number("target", target)

    def steps(norms: ArrayLike) -> int:
        errors = sgd_error_envelope(step_sizes, initial_error, norms, noise=noise)
        if errors[-1] > target:
            raise InputError(
                f"After {len(errors) - 1} steps the bound is still {errors[-1]:g}, above the "
                f"target of {target:g}. Pass more step sizes, smaller ones, or a higher target."
            )
        return int(np.flatnonzero(errors > target).max(initial=-1)) + 1

    return steps(perturbation_norms) - steps([])
