"""Injectors: faults joined to a schedule, and to whatever they must remember between steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from perturbax import checkpoint
from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.faults._loss import rollback, stale
from perturbax.faults._schedules import Schedule
from perturbax.faults.base import (
    Fault,
    PyTree,
    check_whole,
    difference,
    floats,
    widen,
    with_floats,
)
from perturbax.layout.leaves import copy
from perturbax.layout.ties import Ties


class Injector(NamedTuple):
    """A pure `init` and `update` pair that turns a run into a faulty one.

    Attributes:
        init: `carry = init(state)`, for the state before the first step.
        update: `carry, state, struck = update(key, step, carry, state)`, once `step` steps are
            done, counting from 1. The key stays the same throughout a run.
    """

    init: Callable[[PyTree], Any]
    update: Callable[[jax.Array, ArrayLike, Any, PyTree], tuple[Any, PyTree, jax.Array]]


def inject(fault: Fault, schedule: Schedule) -> Injector:
    """An injector that applies `fault` whenever `schedule` says so.

    Args:
        fault: A function `state = fault(key, state)`.
        schedule: Says after which steps the fault strikes.
    """

    def update(key: jax.Array, step: ArrayLike, carry: Any, state: PyTree) -> Any:
        return carry, *_strike(fault, schedule, key, step, state)

    return Injector(lambda state: (), update)


def crash(
    schedule: Schedule,
    *,
    every: ArrayLike,
    policy: checkpoint.Policy | None = None,
    recover: Callable[[PyTree], Fault] = rollback,
) -> Injector:
    """An injector that keeps a checkpoint, and recovers from it whenever `schedule` says so.

    A checkpoint that is due at the step of a crash is taken first.

    Args:
        schedule: Says after which steps the run crashes.
        every: The steps between saves.
        policy: What each save adds to the running checkpoint. By default, the whole state.
        recover: Makes the fault from the checkpoint. By default everything rolls back; for partial
            recovery pass, say, `lambda saved: faults.lose_blocks(1 / 2, saved)`.
    """
    check_whole("every", every, 1)

    def init(state: PyTree) -> Any:
        return jax.tree.map(copy, state), policy.init(state) if policy else ()

    def save(carry: Any, state: PyTree) -> Any:
        if policy is None:
            return state, ()
        memory, patch = policy.update(carry[1], state)
        return checkpoint.apply(carry[0], patch), memory

    def update(key: jax.Array, step: ArrayLike, carry: Any, state: PyTree) -> Any:
        due = jnp.asarray(step, int) % jnp.asarray(every, int) == 0
        carry = lax.cond(due, save, lambda carry, _: carry, carry, state)
        return carry, *_strike(recover(carry[0]), schedule, key, step, state)

    return Injector(init, update)


def staleness(max_age: int, *, ties: Ties | None = None) -> Injector:
    """An injector under which every update is computed from values up to `max_age` steps old.

    This is stale synchronous parallel training. The carry holds the true state, to which each
    step's change is added, and the step is given a `stale` read of it. The carry is `max_age + 1`
    copies of the state.

    Args:
        max_age: The greatest age of a value, in steps.
        ties: Corrects which optimizer leaves go with which parameter, as in `checkpoint.Options`.
    """
    whole_number("max_age", max_age, 1)

    def init(state: PyTree) -> Any:
        return [jax.tree.map(copy, state) for _ in range(max_age + 1)]

    def update(key: jax.Array, step: ArrayLike, carry: Any, state: PyTree) -> Any:
        given, *history = carry  # The newest true state is first.
        changes = zip(floats(history[0]), difference(state, given), strict=True)
        true = with_floats(state, [widen(x) + change for x, change in changes])
        stacked = jax.tree.map(lambda *values: jnp.stack(values), *history)
        read = stale(stacked, ties=ties)(jax.random.fold_in(key, step), true)
        return [read, true, *history[:-1]], read, jnp.array(True)

    return Injector(init, update)


def check_injector(injector: Any) -> None:
    if not isinstance(injector, Injector):
        raise InputError(
            f"`injector` is a {type(injector).__name__}. To say when a fault strikes, pass "
            "`faults.inject(fault, schedule)`."
        )


def _strike(
    fault: Fault, schedule: Schedule, key: jax.Array, step: ArrayLike, state: PyTree
) -> tuple[PyTree, jax.Array]:
    when, what = jax.random.split(key)
    struck = schedule(when, step)
    damage = lambda state: fault(jax.random.fold_in(what, step), state)  # noqa: E731
    return lax.cond(struck, damage, lambda state: state, state), struck
