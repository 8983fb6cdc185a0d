"""The iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from perturbax.models.pcg._system import System


class SolverState(NamedTuple):
    """The state of conjugate gradient: three sharded vectors and two replicated scalars.

    Attributes:
        x: The estimate of the solution.
        residual: `b - A x`, as the iteration carries it.
        direction: The direction of the next step.
        rho: The residual times the preconditioned residual.
        step: The number of iterations done.
    """

    x: Any
    residual: Any
    direction: Any
    rho: Any
    step: Any


@jax.jit
def init(system: System) -> SolverState:
    """The solver's state at `x = 0`.

    Args:
        system: The system, from `shard_system`.
    """

    def start(local: System) -> SolverState:
        z = local.inverse_diagonal * local.rhs
        rho = _dot(local, local.rhs, z)
        return SolverState(jnp.zeros_like(z), local.rhs, z, rho, jnp.zeros((), jnp.int32))

    return _per_device(start, system, (), _state_specs(system))(system)


@jax.jit
def iterate(system: System, state: SolverState, num_steps: int | jax.Array = 1) -> SolverState:
    """The solver's state `num_steps` later. How steps are split between calls changes no bit.

    Args:
        system: The system, from `shard_system`.
        state: The solver's state, from `init` or `iterate`.
        num_steps: The number of iterations to do.
    """

    def advance(local: System, state: SolverState, num_steps: jax.Array) -> SolverState:
        return lax.fori_loop(0, num_steps, lambda _, state: _step(local, state), state)

    specs = _state_specs(system)
    return _per_device(advance, system, (specs, P()), specs)(system, state, num_steps)


@jax.jit
def relative_residual(system: System, state: SolverState) -> jax.Array:
    """`|b - A x| / |b|`, from `x` itself: after a fault the carried residual could mislead.

    Args:
        system: The system, from `shard_system`.
        state: The solver's state, from `init` or `iterate`.
    """

    def measure(local: System, x: jax.Array) -> jax.Array:
        error = local.rhs - local.multiply(x)
        return jnp.sqrt(_ratio(_dot(local, error, error), _dot(local, local.rhs, local.rhs)))

    return _per_device(measure, system, (_state_specs(system).x,), P())(system, state.x)


def solution(system: System, state: SolverState) -> np.ndarray:
    """The unknowns as one NumPy vector.

    Args:
        system: The system, from `shard_system`.
        state: The solver's state, from `init` or `iterate`.
    """
    whole = jax.device_put(state.x, NamedSharding(system.mesh, P()))
    return np.asarray(whole).reshape(-1)[: system.order]


def _step(local: System, state: SolverState) -> SolverState:
    product = local.multiply(state.direction)
    alpha = _ratio(state.rho, _dot(local, state.direction, product))
    residual = state.residual - alpha * product
    z = local.inverse_diagonal * residual
    rho = _dot(local, residual, z)
    direction = z + _ratio(rho, state.rho) * state.direction
    return SolverState(state.x + alpha * state.direction, residual, direction, rho, state.step + 1)


def _dot(local: System, a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.psum(jnp.sum(a * b), local.mesh.axis_names)


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Zero where the denominator is, so that a converged solution stays put."""
    return jnp.where(denominator == 0, 0, numerator / denominator)


def _state_specs(system: System) -> SolverState:
    rows = P(system.mesh.axis_names)
    return SolverState(rows, rows, rows, P(), P())


def _per_device(function: Callable[..., Any], system: System, rest: tuple, out: Any) -> Any:
    in_specs = P(system.mesh.axis_names), *rest
    return jax.shard_map(function, mesh=system.mesh, in_specs=in_specs, out_specs=out)
