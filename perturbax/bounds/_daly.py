"""Plain checkpoints under random failures.

From Daly, "A higher order estimate of the optimum checkpoint interval for restart dumps". Times
are in any one unit, and `mtbf` is the whole job's mean time between failures.
"""

import math

import numpy as np

from perturbax.bounds._checks import number


def daly_run_time(solve: float, interval: float, dump: float, restart: float, mtbf: float) -> float:
    """The expected time to do `solve` of work, with a plain checkpoint after each `interval`.

    That is the sum of the solve, dump, rework and restart times, with failures that arrive as a
    Poisson process and can strike during dumps and restarts too. Times are in any one unit.

    Args:
        solve: The time that the work takes without checkpoints or failures.
        interval: The working time between checkpoints.
        dump: The time for which one checkpoint blocks training.
        restart: The time from a failure until work goes on.
        mtbf: The mean time between the whole job's failures.
    """
    solve, interval = number("solve", solve), number("interval", interval)
    dump, restart = number("dump", dump, zero=True), number("restart", restart, zero=True)
    mtbf = number("mtbf", mtbf)
    with np.errstate(over="ignore"):
        segment = mtbf * np.exp(restart / mtbf) * np.expm1((interval + dump) / mtbf)
        return float(segment * solve / interval)


def daly_interval(dump: float, mtbf: float) -> float:
    """The work between plain checkpoints that loses least time: about `sqrt(2 · dump · mtbf)`.

    It minimises `daly_run_time`. Times are in any one unit.

    Args:
        dump: The time for which one checkpoint blocks training.
        mtbf: The mean time between the whole job's failures.

    >>> round(daly_interval(dump=60, mtbf=86400))
    3180
    """
    from scipy.special import lambertw  # Here, because it slows `import perturbax`.

    mtbf = number("mtbf", mtbf)
    ratio = number("dump", dump) / mtbf
    if ratio < 1e-5:  # Too near the branch point of W; the series is as exact there.
        return mtbf * (math.sqrt(2 * ratio) * (1 + ratio / 18) - 2 * ratio / 3)
    return mtbf * (1 + float(lambertw(-math.exp(-1 - ratio)).real))
