"""Finding silent corruption with the checksums that decoding does not need.

Such *spare* checksums overdetermine the shards, so the surviving pieces can be tested against each
other. A corrupt piece is found by treating it as lost, after which the rest agree again.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.codes._forms import is_traced
from perturbax.codes._leaves import encode_words, estimate_values, run
from perturbax.codes._matrices import Matrices
from perturbax.codes._solvers import Plan, Solver
from perturbax.codes._symbols import Symbols, lift, matmul, namespace, value_dtype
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
    """The outcome of `Code.repair`, as arrays, so that it can leave `jit`."""

    status: jax.Array  # A `Status`.
    piece: jax.Array  # The corrupt piece, numbered as in `lost`; -1 unless it was repaired.


def agree(matrices: Matrices, leaves: list[CodedLeaf], plan: Plan) -> jax.Array:
    """Whether the pieces that survive in `plan` agree in every leaf, as a boolean array."""
    agreed = jnp.array(True)
    for leaf in leaves:
        agreed &= run(_leaf_agrees, matrices, leaf.rows, leaf.stored, plan)
    return agreed


def locate(
    matrices: Matrices, leaves: list[CodedLeaf], trusting: Plan, without: dict[int, Plan]
) -> tuple[Plan, RepairInfo]:
    """Find the corrupt piece, if there is one, and choose the plan that decodes around it.

    Trying each suspect on all the data would cost a pass each. One column where the survivors
    disagree is enough to choose among them, and one more pass then confirms the choice.

    Args:
        trusting: The plan that trusts every survivor, padded to the shapes of the others.
        without: For each surviving piece, the plan that counts it as lost too.
    """
    dtypes = {str(value_dtype(leaf.rows.dtype, matrices.exact)) for leaf in leaves}
    usable = {piece: plan for piece, plan in without.items() if dtypes.isdisjoint(plan.swamped)}
    suspects, plans = [-1, *usable], [trusting, *usable.values()]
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
    sound = agree(matrices, leaves, plan)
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
    symbols = lift(leaf, matrices.exact)
    agreed = ~_word_misfit(plan.words, _syndromes(matrices, symbols.words, stored.words)).any()
    if symbols.values is not None:
        agreed &= (_value_misfit(matrices, symbols.values, stored.values, plan) <= 1).all()
    return agreed


def _fits_worst_column(matrices: Matrices, leaf: Any, stored: Symbols, stack: Plan) -> Any:
    """For each plan, whether it explains the column that the first plan explains worst."""
    xp, symbols = namespace(leaf), lift(leaf, matrices.exact)
    if not leaf.size:
        return xp.ones(len(stack.alive), bool)
    first = jax.tree.map(lambda array: array[0], stack)
    syndromes = _syndromes(matrices, symbols.words, stored.words)
    columns = [syndromes[:, _word_misfit(first.words, syndromes).argmax(), None]]
    if symbols.values is not None:
        worst = _value_misfit(matrices, symbols.values, stored.values, first).argmax()
        columns += [symbols.values[:, worst, None], stored.values[:, worst, None]]

    def fits(plan: Plan) -> Any:
        fit = ~_word_misfit(plan.words, columns[0])[0]
        if columns[1:]:
            fit &= _value_misfit(matrices, *columns[1:], plan=plan)[0] <= 1
        return fit

    if xp is jnp:
        return jax.vmap(fits)(stack)
    return np.array(
        [fits(jax.tree.map(lambda a, i=i: a[i], stack)) for i in range(len(stack.alive))]
    )


def _syndromes(matrices: Matrices, words: Any, stored: Any) -> Any:
    """The stored checksums minus those of `words`, with a row for each part of each checksum."""
    sums = encode_words(matrices, words)
    return (stored - sums).reshape(len(matrices.binary), stored.size // len(matrices.binary))


def _word_misfit(solver: Solver, syndromes: Any) -> Any:
    """Whether the survivors disagree, for each column."""
    return (matmul(solver.check, syndromes) != 0).any(axis=0)


def _value_misfit(matrices: Matrices, values: Any, stored: Any, plan: Plan) -> Any:
    """The survivors' disagreement in each column, as a multiple of what rounding can cause."""
    assert plan.values is not None
    xp, limits = namespace(values), np.finfo(values.dtype)
    values, syndromes, found = estimate_values(matrices, values, stored, plan)
    missing = abs(found).max(axis=0, initial=0)  # The lost were rounded into the checksums too.
    largest = xp.minimum(xp.maximum(abs(values).max(axis=0), missing), limits.max)
    # A row of weights sums to under 1/2, and a checksum sums `num_data` rounded terms.
    terms = matrices.num_data
    rounding = (4 + terms**0.5) * (limits.eps * largest + 2 * terms * limits.tiny)
    misfit = abs(matmul(plan.values.check, syndromes)).max(axis=0) / rounding
    return xp.where(xp.isnan(misfit), np.inf, misfit)
