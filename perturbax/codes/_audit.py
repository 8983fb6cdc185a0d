"""Finding silent corruption with the checksums that decoding does not need.

Such *spare* checksums overdetermine the shards, so the surviving pieces can be tested against each
other. A corrupt piece is found by treating it as lost, after which the rest agree again.
"""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.codes import _sums
from perturbax.codes._forms import is_traced
from perturbax.codes._leaves import lift_rows, run
from perturbax.codes._matrices import Matrices
from perturbax.codes._plans import Plan, make_plan
from perturbax.codes._rows import namespace
from perturbax.codes._symbols import Symbols, finite_part, matmul, value_dtype
from perturbax.codes._trees import CodedLeaf
from perturbax.errors import InputError


class Status(enum.IntEnum):
    """What `Code.repair` found: `INTACT`, `REPAIRED` or `CORRUPT`.

    Attributes:
        INTACT: The surviving pieces agree.
        REPAIRED: One piece was corrupt, and the shards returned do not depend on it.
        CORRUPT: No one piece explains the damage. Do not use the shards.
    """

    INTACT = 0
    REPAIRED = 1
    CORRUPT = 2


class RepairInfo(NamedTuple):
    """The outcome of `Code.repair`, as arrays, so that it can leave `jit`.

    Attributes:
        status: A `Status`.
        piece: The corrupt piece, numbered as in `lost`; -1 unless it was repaired.
    """

    status: jax.Array
    piece: jax.Array


def agree(leaves: list[CodedLeaf], plan: Plan) -> jax.Array:
    """Whether the pieces that survive in `plan` agree in every leaf, as a boolean array."""
    agreed = jnp.array(True)
    for leaf in leaves:
        agreed &= run(_leaf_agrees, plan.code, leaf.rows, leaf.stored, plan)
    return agreed


def locate(
    matrices: Matrices, leaves: list[CodedLeaf], lost: tuple[int, ...]
) -> tuple[Plan, RepairInfo]:
    """Find the corrupt piece, if there is one, and choose the plan that decodes around it.

    Trying each suspect on all the data would cost a pass each. One column where the survivors
    disagree is enough to choose among them, and one more pass then confirms the choice.
    """
    dtypes = {str(value_dtype(leaf.rows.dtype, matrices.exact)) for leaf in leaves}
    suspects, plans = [-1], [make_plan(matrices, lost, len(lost) + 1)]
    for piece in sorted(set(range(matrices.num_pieces)) - set(lost)):
        plan = make_plan(matrices, tuple(sorted((*lost, piece))), len(lost) + 1)
        if dtypes.isdisjoint(plan.swamped):
            suspects, plans = [*suspects, piece], [*plans, plan]
    arrays = zip(*map(jax.tree.leaves, plans), strict=True)
    stack = jax.tree.unflatten(jax.tree.structure(plans[0]), map(np.stack, arrays))

    fits = jnp.ones(len(plans), bool)
    for leaf in leaves:
        fits &= run(_fits_worst_column, matrices, leaf.rows, leaf.stored, stack)
    choice = jnp.where(fits.sum() == 1, fits.argmax(), 0)
    if is_traced(choice):
        plan = jax.tree.map(lambda array: jnp.asarray(array)[choice], stack)
    else:
        plan = plans[int(choice)]
    sound = agree(leaves, plan)
    status = jnp.where(choice == 0, int(Status.INTACT), int(Status.REPAIRED))
    status = jnp.where(sound, status, int(Status.CORRUPT))
    piece = jnp.where(sound, jnp.asarray(suspects)[choice], -1)
    return plan, RepairInfo(status, piece)


def require_spare(matrices: Matrices, lost: tuple[int, ...], needed: int, purpose: str) -> None:
    """Raise unless `needed` checksums are left over after `lost`. `purpose` opens the message."""
    if (spare := matrices.num_checksums - len(lost)) < needed:
        raise InputError(
            f"{purpose} takes {needed} spare checksum{'s' * (needed > 1)}, and {matrices} has "
            f"{spare} after {len(lost)} losses. Use a code with {len(lost) + needed} checksums."
        )


def _leaf_agrees(matrices: Matrices, leaf: Any, stored: Symbols, plan: Plan) -> Any:
    evidence = _evidence(matrices, leaf, stored)
    return namespace(leaf).array([(misfit(plan, x) <= 1).all() for misfit, x in evidence]).all()


def _fits_worst_column(matrices: Matrices, leaf: Any, stored: Symbols, stack: Plan) -> Any:
    """For each plan, whether it explains the column that the first plan explains worst."""
    fits, first = True, jax.tree.map(lambda array: array[0], stack)
    for misfit, table in _evidence(matrices, leaf, stored) if leaf.size else ():
        fits &= misfit(stack, table[None, :, misfit(first, table).argmax(), None])[:, 0] <= 1
    return fits


def _evidence(matrices: Matrices, leaf: Any, stored: Symbols) -> Iterator[tuple[Any, Any]]:
    """For the words and any values: a table of columns, and the function that judges them.

    The judge takes a plan and the table, or a stack of each, and gives over 1 for a bad column.
    """
    words, values = lift_rows(matrices, leaf)
    syndromes, height = stored.words - _sums.encode(matrices.binary, words), len(matrices.binary)
    yield _word_misfit, syndromes.reshape(height, syndromes.size // height)
    if values is not None:
        shards = finite_part(values.array.reshape(values.count, values.length))
        yield _value_misfit, namespace(leaf).vstack([shards, stored.values])


def _word_misfit(plan: Plan, syndromes: Any) -> Any:
    return (matmul(plan.words.check, syndromes) != 0).any(axis=-2).astype(np.uint8) * 2


def _value_misfit(plan: Plan, pieces: Any) -> Any:
    """The survivors' disagreement in each column, as a multiple of what rounding can cause."""
    assert plan.values is not None
    xp, limits, terms = namespace(pieces), np.finfo(pieces.dtype), plan.code.num_data
    (solve, check, gain), alive = plan.values, plan.alive[..., None]
    values, stored = xp.split(xp.where(alive, pieces, 0), [terms], axis=-2)
    syndromes = xp.where(alive[..., terms:, :], stored - matmul(plan.code.weights, values), 0)
    # The lost were rounded into the checksums too.
    missing = abs(matmul(solve, syndromes)).max(-2, initial=0) * gain[..., None].astype(
        limits.dtype
    )
    largest = xp.minimum(xp.maximum(abs(values).max(-2), missing), limits.max)
    # A row of weights sums to under 1/2, and a checksum sums `num_data` rounded terms.
    rounding = (4 + terms**0.5) * (limits.eps * largest + 2 * terms * limits.tiny)
    misfit = abs(matmul(check, syndromes)).max(-2) / rounding
    return xp.where(xp.isnan(misfit), np.inf, misfit)
