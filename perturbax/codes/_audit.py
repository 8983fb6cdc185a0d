"""Finding silent corruption with the checksums that decoding does not need."""

import enum
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.codes import _leaves
from perturbax.codes._forms import is_traced, run
from perturbax.codes._solvers import Plan, Solver, make_plan
from perturbax.codes._symbols import Symbols, lift, matmul, namespace, value_dtype
from perturbax.codes._trees import stacked_leaves, stored_symbols
from perturbax.errors import InputError

if TYPE_CHECKING:
    from perturbax.codes._code import Code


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


def check(code: "Code", shards: Any, checksums: Any, lost: tuple[int, ...]) -> jax.Array:
    """See `Code.check`."""
    _require_spare(code, lost, 1, "Detecting corruption")
    return _agree(code, shards, checksums, code.plan(lost))


def repair(
    code: "Code", shards: Any, checksums: Any, lost: tuple[int, ...]
) -> tuple[Any, RepairInfo]:
    """See `Code.repair`.

    Trying each suspect on all the data would cost a pass each. One column where the survivors
    disagree is enough to choose among them, and one more pass then confirms the choice.
    """
    _require_spare(code, lost, 2, "Locating a corrupt shard")
    _, leaves, _ = stacked_leaves(code, shards)
    stored = stored_symbols(code, shards, checksums)
    dtypes = {str(value_dtype(leaf.dtype, code.exact)) for leaf in leaves}
    suspects, plans = [-1], [make_plan(code, lost, len(lost) + 1)]
    for piece in sorted(set(range(code.num_data + code.num_checksums)) - set(lost)):
        plan = code.plan((*lost, piece))
        if dtypes.isdisjoint(plan.swamped):
            suspects.append(piece)
            plans.append(plan)
    arrays = zip(*map(jax.tree.leaves, plans), strict=True)
    stack = jax.tree.unflatten(jax.tree.structure(plans[0]), map(np.stack, arrays))

    fits = jnp.ones(len(plans), bool)
    for leaf, symbols in zip(leaves, stored, strict=True):
        fits &= run(_fits_worst_column, code, leaf, symbols, stack)
    choice = jnp.where(fits.sum() == 1, fits.argmax(), 0)
    if is_traced(choice):
        plan = jax.tree.map(lambda array: jnp.asarray(array)[choice], stack)
    else:
        plan = plans[int(choice)]
    sound = _agree(code, shards, checksums, plan)
    status = jnp.where(choice == 0, int(Status.INTACT), int(Status.REPAIRED))
    status = jnp.where(sound, status, int(Status.CORRUPT))
    piece = jnp.where(sound, jnp.asarray(suspects)[choice], -1)
    return code.decode(shards, checksums, plan), RepairInfo(status, piece)


def _require_spare(code: "Code", lost: tuple[int, ...], needed: int, purpose: str) -> None:
    if (spare := code.num_checksums - len(lost)) < needed:
        raise InputError(
            f"{purpose} takes {needed} spare checksum{'s' * (needed > 1)}, and {code} has {spare} "
            f"after {len(lost)} losses. Use a code with {len(lost) + needed} checksums."
        )


def _agree(code: "Code", shards: Any, checksums: Any, plan: Plan) -> jax.Array:
    _, leaves, _ = stacked_leaves(code, shards)
    agree = jnp.array(True)
    for leaf, symbols in zip(leaves, stored_symbols(code, shards, checksums), strict=True):
        agree &= run(_leaf_agrees, code, leaf, symbols, plan)
    return agree


def _leaf_agrees(code: "Code", leaf: Any, stored: Symbols, plan: Plan) -> Any:
    symbols = lift(leaf, code.exact)
    agree = ~_word_misfit(plan.words, _syndromes(code, symbols.words, stored.words)).any()
    if symbols.values is not None:
        agree &= (_value_misfit(code, symbols.values, stored.values, plan) <= 1).all()
    return agree


def _fits_worst_column(code: "Code", leaf: Any, stored: Symbols, stack: Plan) -> Any:
    """For each plan, whether it explains the column that the first plan explains worst."""
    xp, symbols = namespace(leaf), lift(leaf, code.exact)
    if not leaf.size:
        return xp.ones(len(stack.alive), bool)
    first = jax.tree.map(lambda array: array[0], stack)
    syndromes = _syndromes(code, symbols.words, stored.words)
    columns = [syndromes[:, _word_misfit(first.words, syndromes).argmax(), None]]
    if symbols.values is not None:
        worst = _value_misfit(code, symbols.values, stored.values, first).argmax()
        columns += [symbols.values[:, worst, None], stored.values[:, worst, None]]

    def fits(plan: Plan) -> Any:
        fit = ~_word_misfit(plan.words, columns[0])[0]
        return fit & (_value_misfit(code, *columns[1:], plan=plan)[0] <= 1) if columns[1:] else fit

    if xp is jnp:
        return jax.vmap(fits)(stack)
    return np.array(
        [fits(jax.tree.map(lambda a, i=i: a[i], stack)) for i in range(len(stack.alive))]
    )


def _syndromes(code: "Code", words: Any, stored: Any) -> Any:
    """`uint32[num_checksums * d, width of a part]`."""
    sums = _leaves.encode_words(code, words)
    return (stored - sums).reshape(len(code._binary), stored.size // len(code._binary))


def _word_misfit(solver: Solver, syndromes: Any) -> Any:
    """Whether the survivors disagree, for each column."""
    return (matmul(solver.check, syndromes) != 0).any(axis=0)


def _value_misfit(code: "Code", values: Any, stored: Any, plan: Plan) -> Any:
    """The survivors' disagreement in each column, as a multiple of what rounding can cause."""
    assert plan.values is not None
    xp, limits = namespace(values), np.finfo(values.dtype)
    values, syndromes, found = _leaves.estimate_values(code, values, stored, plan)
    missing = abs(found).max(axis=0, initial=0)  # The lost were rounded into the checksums too.
    largest = xp.minimum(xp.maximum(abs(values).max(axis=0), missing), limits.max)
    # A row of weights sums to under 1/2, and a checksum sums `num_data` rounded terms.
    rounding = (4 + code.num_data**0.5) * (limits.eps * largest + 2 * code.num_data * limits.tiny)
    misfit = abs(matmul(plan.values.check, syndromes)).max(axis=0) / rounding
    return xp.where(xp.isnan(misfit), np.inf, misfit)
