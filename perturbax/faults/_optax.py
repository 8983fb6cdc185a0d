"""Faults inside an existing Optax optimizer."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from perturbax.errors import InputError
from perturbax.faults._inject import Injector, check_injector
from perturbax.faults.base import PyTree, cast_like, is_float, widen

if TYPE_CHECKING:
    import optax


class FaultyState(NamedTuple):
    """The state of a wrapped optimizer."""

    inner_state: Any
    carry: Any
    step: jax.Array  # Steps taken; no fault rolls it back.
    num_faults: jax.Array


def wrap_optimizer(
    optimizer: "optax.GradientTransformation",
    injector: Injector,
    *,
    seed: int = 0,
    with_state: bool = False,
) -> "optax.GradientTransformationExtraArgs":
    """An optimizer whose updates take the parameters to where a fault would leave them.

    Make it the outermost transformation, and pass `params` to its `update`. Its state counts the
    faults so far in `num_faults`. An update is added to its parameter, so a faulty value arrives
    to within that sum's rounding, and no fault repairs a parameter that is already NaN.

    Args:
        optimizer: The Optax optimizer to wrap.
        injector: Says which faults strike, and when.
        seed: The seed of the schedule and the faults.
        with_state: Whether the injector gets `{"params": ..., "opt_state": ...}`, so that the
            optimizer's own state is lost or rolled back too, and not the parameters alone.

    >>> import optax
    >>> from perturbax import faults
    >>> params = jnp.ones(2)
    >>> injector = faults.inject(faults.rollback(jnp.zeros(2)), faults.at_step(1))
    >>> optimizer = wrap_optimizer(optax.sgd(0.5), injector)
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)
    >>> optax.apply_updates(params, updates).tolist(), int(state.num_faults)
    ([0.0, 0.0], 1)
    """
    import optax  # Here, because it slows `import perturbax`.

    check_injector(injector)
    inner = optax.with_extra_args_support(optimizer)

    def exposed(params: PyTree, inner_state: Any) -> PyTree:
        return {"params": params, "opt_state": inner_state} if with_state else params

    def init(params: PyTree) -> Any:
        inner_state = inner.init(params)
        carry = injector.init(exposed(params, inner_state))
        return FaultyState(inner_state, carry, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if params is None:
            raise InputError("Faults act on the parameters. Call `update(grads, state, params)`.")
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        intact = optax.apply_updates(params, updates)
        step = state.step + 1
        carry, damaged, struck = injector.update(
            jax.random.key(seed), step, state.carry, exposed(intact, inner_state)
        )
        if with_state:
            damaged, inner_state = damaged["params"], damaged["opt_state"]

        def redirect(update: Any, old: Any, intact: Any, damaged: Any) -> Any:
            if not is_float(update):
                return update
            # What the fault spared keeps its own update, bit for bit.
            moved = cast_like(widen(damaged) - widen(old), update)
            return jnp.where(struck & (damaged != intact), moved, update)

        updates = jax.tree.map(redirect, updates, params, intact, damaged)
        num_faults = state.num_faults + struck.astype(jnp.int32)
        return updates, FaultyState(inner_state, carry, step, num_faults)

    return optax.GradientTransformationExtraArgs(init, update)
