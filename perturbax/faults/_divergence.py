"""Telling from a run's loss alone whether it has diverged."""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.faults.base import check_range

# These and the defaults were chosen on the tuning models of benchmarks/detector.py.
_NUM_LEARNED = 20  # The first values only set the level.
_DEVIATIONS = 1.5
_NOT_FINITE_WEIGHT = 5
# A rise of so many times the loss weighs more than an overflow, which fp16 has in a sound run. So
# damage is found even if few batches meet it.
_WILD, _WILD_WEIGHT = 1e6, 25
# New data raise the loss by less than this many allowed rises. After such a shock the loss is back
# only when it is where it was just before, to within this share of the usual allowance.
_SHOCK, _SHARE_AFTER_SHOCK, _NUM_RECENT = 30, 0.2, 100
# A mean remembers about a third of the run, and at most a third of this many values. So a stretch
# of easy data does not make the usual data look like a spike.
_MOST_COUNT = 9000
_LARGEST = 1e30  # Sums of values stay finite in float32.


class Health(enum.IntEnum):
    """What a detector makes of a run.

    Attributes:
        SOUND: Nothing is amiss.
        SUSPECT: Something is, but the run may yet come back by itself.
        DIVERGED: It has not come back. Later values do not change this.
    """

    SOUND = 0
    SUSPECT = 1
    DIVERGED = 2


class Verdict(NamedTuple):
    """What a detector says after a value. Under `jit`, both fields are integer arrays.

    Attributes:
        health: A `Health`.
        since: The step of the first value of the present trouble, or -1 if the run is sound.
    """

    health: Any
    since: Any


class Detector(NamedTuple):
    """A pure `init` and `update` pair that watches one metric. Any such pair will do.

    Attributes:
        init: `state = init()`: a tuple of finite numbers, which can be stored as JSON.
        update: `state, verdict = update(state, step, value)`. Given a sequence of steps and one of
            values, it takes them in order and returns the last `Verdict`.
    """

    init: Callable[[], Any]
    update: Callable[[Any, Any, Any], tuple[Any, Verdict]]


class DetectorState(NamedTuple):
    count: Any  # Finite values so far, up to `_MOST_COUNT`.
    start: Any  # The mean of the first values.
    level: Any  # The running mean.
    noise: Any  # The running mean of the distance from `level`.
    recent: Any  # The running mean of about `_NUM_RECENT` values, without those of shocks.
    evidence: Any  # Of trouble: 0 if the run is sound.
    since: Any
    is_shocked: Any  # 1 if the present trouble has had a shock, or else 0.


_FIRST = DetectorState(0, 0.0, 0.0, 0.0, 0.0, 0, -1, 0)


class _Scalars:
    """What `_observe` needs of `jax.numpy`, for Python numbers."""

    minimum, maximum, isfinite = min, max, math.isfinite

    @staticmethod
    def where(condition: Any, a: Any, b: Any) -> Any:
        return a if condition else b


def detect_divergence(
    *, patience: int = 100, rise: float = 0.5, progress: float = 0.25
) -> Detector:
    """A detector of a loss that stays NaN or infinite, or spikes and does not come back.

    A value is high if it is further above the loss's running mean than `rise`, `progress` and the
    loss's own noise each allow. A high value adds 1 to the evidence, one that is not finite 5, one
    that is a million times too high 25, and any other takes 1 away. With any evidence the run is
    suspect, and with `patience` it has diverged. After a rise of 30 times what is allowed, values
    are high until they are back at the recent mean, to within a fifth of `rise` or of the noise,
    and one that is far too low takes nothing away.

    Outside `jit`, `scan` and `vmap`, `update` works on Python numbers and starts nothing on a
    device. Inside, it rounds to JAX's default float type.

    Args:
        patience: The evidence at which the run has diverged.
        rise: The rise that is allowed, as a share of the mean.
        progress: The rise that is allowed, as a share of how far the mean has fallen so far.

    >>> detector = detect_divergence()
    >>> state, verdict = detector.update(detector.init(), range(1, 51), [2.0] * 49 + [9.0])
    >>> verdict
    Verdict(health=<Health.SUSPECT: 1>, since=50)
    >>> detector.update(state, 51, 2.0)[1]
    Verdict(health=<Health.SOUND: 0>, since=-1)
    >>> detector.update(state, range(51, 71), [math.nan] * 20)[1]
    Verdict(health=<Health.DIVERGED: 2>, since=50)
    """
    patience = whole_number("patience", patience, 1)
    check_range("rise", rise, 0, 1e6)
    check_range("progress", progress, 0, 1e6)
    observe = functools.partial(_observe, patience, float(rise), float(progress))

    def health(xp: Any, state: DetectorState) -> Any:
        return xp.where(
            state.evidence >= patience, Health.DIVERGED.value, xp.minimum(state.evidence, 1)
        )

    def update(state: Any, step: Any, value: Any) -> tuple[DetectorState, Verdict]:
        if len(state) != len(_FIRST):
            raise InputError(
                f"The detector's state has {len(state)} items, not {len(_FIRST)}. Pass what `init` "
                "or `update` returned, or the list that JSON made of it."
            )
        pairs = zip(_FIRST, state, strict=True)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, step, value))):
            state = DetectorState(*(jnp.asarray(x, type(first)) for first, x in pairs))
            columns = _columns(jnp, step, value)
            state, _ = lax.scan(
                lambda state, row: (observe(jnp, state, *row), None), state, columns
            )
            return state, Verdict(health(jnp, state), state.since)
        state = DetectorState(*(type(first)(x) for first, x in pairs))
        for row in zip(*(x.tolist() for x in _columns(np, step, value)), strict=True):
            state = observe(_Scalars, state, *row)
        return state, Verdict(Health(health(_Scalars, state)), state.since)

    return Detector(lambda: _FIRST, update)


def _columns(xp: Any, step: Any, value: Any) -> tuple[Any, Any]:
    """The steps and the values, as two vectors of `xp`, which is NumPy or `jax.numpy`."""
    steps, values = xp.asarray(step), xp.asarray(value)
    if steps.shape != values.shape or steps.ndim > 1:
        raise InputError(
            f"`step` has shape {steps.shape} and `value` {values.shape}. Pass one step and one "
            "number, such as the mean loss, or two sequences of one length."
        )
    is_real = any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if steps.size and not (jnp.issubdtype(steps.dtype, jnp.integer) and is_real):
        raise InputError(
            f"`step` is of type {steps.dtype} and `value` of {values.dtype}. Pass a whole number, "
            "and then a real one."
        )
    return steps.astype(int).reshape(-1), values.astype(float).reshape(-1)


def _observe(
    patience: int, rise: float, progress: float, xp: Any, old: DetectorState, step: Any, value: Any
) -> DetectorState:
    """The state after one value. `xp` is `jax.numpy` or `_Scalars`."""
    where, minimum, maximum = xp.where, xp.minimum, xp.maximum
    is_finite, is_learning = xp.isfinite(value), old.count < _NUM_LEARNED
    value = where(is_finite, minimum(maximum(value, -_LARGEST), _LARGEST), old.level)
    allowed = maximum(rise * abs(old.level), progress * (old.start - old.level))
    allowed = maximum(allowed, _DEVIATIONS * old.noise)
    change = value - old.level

    is_judged = old.count >= _NUM_LEARNED
    is_shocked = (old.is_shocked > 0) | (is_judged & (change > _SHOCK * allowed))
    strict = _SHARE_AFTER_SHOCK * maximum(rise * abs(old.recent), _DEVIATIONS * old.noise)
    is_high = where(is_shocked, value - old.recent > strict, change > allowed)
    weight = where(is_judged & is_high, 1, where(is_shocked & (change < -allowed), 0, -1))
    is_wild = (weight > 0) & (change > _WILD * maximum(abs(old.level), abs(old.start)))
    weight = where(is_wild, _WILD_WEIGHT, weight)
    evidence = maximum(old.evidence + where(is_finite, weight, _NOT_FINITE_WEIGHT), 0)
    evidence = where(old.evidence >= patience, old.evidence, evidence)
    since = where(evidence == 0, -1, where(old.evidence == 0, step, old.since))

    # Zeros at the start stand for a loss that is not computed yet, as while a replay buffer fills.
    is_counted = is_finite & ((old.count > 0) | (value != 0))
    count = minimum(old.count + where(is_counted, 1, 0), _MOST_COUNT)
    # Trouble moves the means only slowly, so that it does not become the norm before its verdict.
    rate = where(is_learning, 1.0, where(old.evidence > 0, 0.75, 3.0)) * (1 / maximum(count, 1))
    rate = where(is_counted, rate, 0.0)
    change = where(is_learning, change, minimum(maximum(change, -2 * allowed), 2 * allowed))
    level = old.level + rate * change
    noise = old.noise + rate * (where(old.count > 0, abs(change), 0.0) - old.noise)
    rate = where(is_counted, where(is_shocked, 0.0, maximum(rate, 1 / _NUM_RECENT)), 0.0)
    recent = old.recent + rate * minimum(value - old.recent, 2 * allowed)
    start, recent = where(is_learning, level, old.start), where(is_learning, level, recent)
    is_shocked = where(is_shocked & (evidence > 0), 1, 0)
    return DetectorState(count, start, level, noise, recent, evidence, since, is_shocked)
