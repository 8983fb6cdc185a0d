"""Paired runs, with and without faults, of any step function."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.faults._inject import Injector, check_injector
from perturbax.faults.base import PyTree, check_like, euclidean
from perturbax.faults.cost import Cost, shortfall, summarize

_BATCH_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Trials:
    """What `run_trials` found: each trial's steps and faults, and their mean `cost`.

    Attributes:
        steps: When the faulty run reached the target, interpolated within the last step, so that
            `np.ceil` gives whole steps. Infinite if it never did.
        fault_free_steps: The same for each trial's run without faults.
        num_faults: How often a fault struck before the faulty run ended.
        norms: `[trials, max_steps]`: the size of the fault after each number of steps, as
            `bounds.iteration_cost` takes it.
    """

    steps: np.ndarray
    fault_free_steps: np.ndarray
    num_faults: np.ndarray
    norms: np.ndarray = dataclasses.field(repr=False)

    @property
    def costs(self) -> np.ndarray:
        """Each trial's extra steps. Not finite if either run never converged."""
        with np.errstate(invalid="ignore"):
            return self.steps - self.fault_free_steps

    @property
    def cost(self) -> Cost:
        """The mean of the extra steps, with its interval. NaN unless every run converged."""
        return summarize(self.steps, self.fault_free_steps, self.norms.shape[1])


class _Run(NamedTuple):
    state: PyTree
    carry: Any
    loss: jax.Array
    ended: jax.Array  # The first step at the target, or -1.
    unneeded: jax.Array
    num_faults: jax.Array


def run_trials(
    key: jax.Array,
    state: PyTree,
    step: Callable[[jax.Array, PyTree], PyTree],
    injector: Injector,
    *,
    loss: Callable[[PyTree], ArrayLike],
    target: float,
    max_steps: int,
    num_trials: int = 100,
    batch_size: int | None = None,
    distance: Callable[[PyTree, PyTree], ArrayLike] | None = None,
) -> Trials:
    """Measure how many more steps training takes with faults than without.

    Each trial runs twice from `state`, with and without `injector`, until the loss is at most
    `target`. Both runs give `step` the same keys, so a trial with no fault costs exactly 0.

    Args:
        key: The random key from which all steps and faults get theirs.
        state: The state from which every run starts.
        step: `state = step(key, state)`, with a new key for each step and trial.
        injector: Makes a run faulty; see `inject`, `crash` and `staleness`.
        loss: A scalar function of the state, evaluated after each step and before its fault.
        target: The loss at which a run has converged.
        max_steps: The step at which a run that has not converged is stopped.
        num_trials: The number of pairs of runs.
        batch_size: How many trials run at once, under `vmap`. By default, as many as have 64 MiB of
            state together. It does not change which keys a trial gets.
        distance: Measures each fault from the states after and before it. By default, the Euclidean
            distance over all floats.

    >>> from perturbax import faults
    >>> double = faults.inject(lambda key, x: 2 * x, faults.at_step(3))
    >>> trials = run_trials(
    ...     jax.random.key(0), jnp.array(1.0), lambda key, x: x / 2, double,
    ...     loss=jnp.abs, target=1e-3, max_steps=50,
    ... )
    >>> print(trials.cost)
    1.00 steps (95% interval 1.00 to 1.00)
    """
    check_injector(injector)
    whole_number("max_steps", max_steps, 1)
    whole_number("num_trials", num_trials, 1)
    state = jax.tree.map(jnp.asarray, state)
    check_like("step(key, state)", jax.eval_shape(step, key, state), state)
    first = jnp.asarray(loss(state))
    if first.shape:
        raise InputError(f"`loss` returns shape {first.shape}. It must return a scalar.")
    if not float(first) > target:
        raise InputError(
            f"The loss starts at {float(first):g}, which is not above the target, {target:g}. "
            "Pass a lower target."
        )
    if batch_size is None:
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        batch_size = max(1, _BATCH_BYTES // max(size, 1))
    whole_number("batch_size", batch_size, 1)
    num_batches = -(-num_trials // batch_size)
    batch_size = -(-num_trials // num_batches)

    none = jnp.array(-1, jnp.int32)
    start = _Run(state, injector.init(state), first.astype(float), none, jnp.zeros(()), none + 1)
    run = _runner(step, injector, loss, distance or euclidean, target, max_steps)
    batches = []
    for numbers in np.arange(num_batches * batch_size).reshape(num_batches, batch_size):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
        # One program serves both runs, so that they round alike.
        pair = [run(keys, start, faulty) for faulty in (True, False)]
        if isinstance(pair[0][0], jax.core.Tracer):
            raise InputError(
                "`run_trials` returns NumPy arrays, so it cannot run under `jit` or `vmap`. Call "
                "it once for each setting, or `vmap` a loop of your own over `injector.update`."
            )
        batches.append(jax.device_get(pair))
    faulty, fault_free = jax.tree.map(lambda *xs: np.concatenate(xs)[:num_trials], *batches)

    def steps(ended: np.ndarray, unneeded: np.ndarray) -> np.ndarray:
        return np.where(ended < 0, np.inf, ended - unneeded.astype(np.float64))

    return Trials(steps(*faulty[:2]), steps(*fault_free[:2]), *faulty[2:])


def _runner(
    step: Callable,
    injector: Injector,
    loss: Callable,
    distance: Callable,
    target: float,
    max_steps: int,
) -> Callable[..., Any]:
    def advance(key: jax.Array, run: _Run, done: jax.Array, faulty: jax.Array) -> Any:
        for_steps, for_faults = jax.random.split(key)
        state = step(jax.random.fold_in(for_steps, done), run.state)
        value = jnp.asarray(loss(state)).astype(float)
        arrives = (run.ended < 0) & (value <= target)
        ended = jnp.where(arrives, done, run.ended)
        unneeded = jnp.where(arrives, shortfall(run.loss, value, target), run.unneeded)
        carry, damaged, struck = lax.cond(
            faulty,
            lambda: injector.update(for_faults, done, run.carry, state),
            lambda: (run.carry, state, jnp.array(False)),
        )
        struck &= (ended < 0) & (done < max_steps)
        norm = jnp.where(struck, jnp.asarray(distance(damaged, state)).astype(float), 0)
        num_faults = run.num_faults + struck.astype(jnp.int32)
        return _Run(damaged, carry, value, ended, unneeded, num_faults), norm

    def run(keys: jax.Array, start: _Run, faulty: jax.Array) -> Any:
        # The loop is outside the vmap, so that all trials share the step number and a save that
        # is not due is skipped, not computed and thrown away.
        def body(loop: Any) -> Any:
            done, runs, norms = loop
            runs, norm = jax.vmap(advance, (0, 0, None, None))(keys, runs, done + 1, faulty)
            return done + 1, runs, norms.at[done + 1].set(norm, mode="drop")

        def unfinished(loop: Any) -> jax.Array:
            return (loop[0] < max_steps) & jnp.any(loop[1].ended < 0)

        runs = jax.vmap(lambda _: start)(keys)
        loop = jnp.zeros((), jnp.int32), runs, jnp.zeros((max_steps, len(keys)))
        _, runs, norms = lax.while_loop(unfinished, body, loop)
        return runs.ended, runs.unneeded, runs.num_faults, norms.T

    return jax.jit(run)
