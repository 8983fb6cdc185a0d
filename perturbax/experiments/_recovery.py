"""One trial of recovery: a run, a failure, and the rework under each way of checkpointing."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from perturbax import checkpoint, faults
from perturbax.errors import InputError
from perturbax.experiments.pairs import Pair
from perturbax.faults.base import PyTree, euclidean
from perturbax.faults.cost import shortfall
from perturbax.faults.units import groups

INTERVAL = 8  # Iterations between full checkpoints.
MEAN_FAILURE = 20
PATIENCE = 60  # Iterations after the fault-free run's end at which a run is given up.
POLICIES = "priority", "round-robin", "random"


class Condition(NamedTuple):
    """A share `every / INTERVAL` of the bytes is saved every `every` iterations."""

    policy: str  # "full", "delta" or one of `POLICIES`.
    every: int
    lost: float

    @property
    def name(self) -> str:
        return f"{self.policy} every {self.every}, {self.lost:g} lost"


PARTIAL = [Condition("full", INTERVAL, lost) for lost in (0.25, 0.5, 0.75)]
DELTA = Condition("delta", 1, 0.5)
PRIORITY = [Condition(policy, every, 0.5) for policy in POLICIES for every in (4, 2, 1)]


def conditions(experiment: str, pair: Pair) -> list[Condition]:
    if experiment == "partial-recovery":
        return PARTIAL
    return [*PARTIAL, *PRIORITY, *([DELTA] if pair.quantises else [])]


@functools.cache
def _policy(pair: Pair, name: str, every: int) -> checkpoint.Policy:
    options: Any = {"blocks": pair.blocks, "ties": pair.ties, "exact_below": 0}
    fraction = every / INTERVAL
    match name:
        case "priority":
            return checkpoint.priority(
                fraction, scope="global", reference="copy", distance=pair.distance, **options
            )
        case "round-robin":
            return checkpoint.round_robin(fraction, **options)
        case "random":
            return checkpoint.random(fraction, **options)
        case _:
            return checkpoint.delta(round(32 * fraction), exact_below=0)


@functools.partial(jax.jit, static_argnames="batched")
def advance(model: Any, key: jax.Array, done: int, state: PyTree, batched: bool = False) -> Any:
    """The state after iteration number `done`, and its loss."""

    def one(state: PyTree) -> Any:
        state = model.step(jax.random.fold_in(key, done), state)
        return state, model.loss(state)

    return jax.vmap(one)(state) if batched else one(state)


def crossing(losses: Sequence[float], target: float) -> float:
    """When `losses` first reach `target`, interpolated within the step. Infinite if never."""
    for i, loss in enumerate(losses):
        if loss <= target:
            return i - float(shortfall(np.float64(losses[i - 1]), loss, target)) if i else 0.0
    return math.inf


class Experiment:
    """The trials of one pair. A trial's number alone decides its draws."""

    def __init__(self, pair: Pair, model: Any, seed: int) -> None:
        self._pair, self._model, self._seed = pair, model, seed

    def trial(self, number: int, wanted: Sequence[Condition]) -> dict[str, Any]:
        """Fail once, and train on from each condition's recovery. All lose the same blocks."""
        key = jax.random.fold_in(jax.random.key(self._seed), number)
        start, run, when, what = jax.random.split(key, 4)
        states, losses, target = self._fault_free(start, run)
        end = crossing(losses, target)
        schedule = faults.geometric(MEAN_FAILURE, before=max(math.ceil(end), 2))
        failure = int(jnp.argmax(jax.vmap(schedule, (None, 0))(when, jnp.arange(len(losses)))))
        state = states[failure]
        recovered = [
            _recover(self._pair, what, state, self._saved(number, c, states[: failure + 1]), c.lost)
            for c in wanted
        ]
        limit = math.ceil(end) + PATIENCE
        ends = self._finish(run, [x for x, _ in recovered], losses[: failure + 1], target, limit)
        return {
            "failure": failure,
            "target": target,
            "fault_free": end,
            "limit": limit,
            # Training is deterministic, so a full rollback repeats exactly these iterations.
            "full_recovery": failure % INTERVAL,
            "full_norm": float(euclidean(state, states[failure - failure % INTERVAL])),
            "runs": {
                condition.name: {"end": None if math.isinf(end) else end, "norm": float(norm)}
                for condition, end, (_, norm) in zip(wanted, ends, recovered, strict=True)
            },
        }

    def evenness(self) -> float:
        """How evenly an iteration moves the blocks: 1 if all alike, 1/n if only one of n.

        With `u` the blocks' moves at the mean failure time, it is `mean(u)² / mean(u²)`. To first
        order, the best schedule of exact blocks leaves this share of round robin's staleness.
        """
        pair, key = self._pair, jax.random.key(self._seed)
        old = new = _begin(self._model, key)[0]
        for done in range(1, MEAN_FAILURE + 1):
            old, new = new, advance(self._model, key, done, new)[0]
        moves = []
        for leader, *_ in groups(new, pair.ties):
            a, b = (jax.tree.leaves(x)[leader] for x in (new, old))
            a, b = (x.reshape(len(x) if pair.blocks == "row" else 1, -1) for x in (a, b))
            moves.append(
                pair.distance("", a, b) if pair.distance else jnp.linalg.norm(a - b, axis=1)
            )
        moves = np.concatenate(moves)
        return float(moves.mean() ** 2 / np.mean(moves**2)) if moves.any() else 1.0

    def _fault_free(self, start: jax.Array, run: jax.Array) -> tuple[list, list[float], float]:
        pair = self._pair
        state, loss = _begin(self._model, start)
        states, losses = [state], [float(loss)]
        limit = pair.iterations if pair.target is None else 10 * pair.iterations
        for done in range(1, limit + 1):
            state, loss = advance(self._model, run, done, state)
            states.append(state)
            losses.append(float(loss))
            if pair.target is not None and losses[-1] <= pair.target:
                return states, losses, pair.target
        if pair.target is not None or not losses[-1] < losses[0]:
            raise InputError(
                f"Without any fault the loss goes from {losses[0]:g} to {losses[-1]:g}, so there "
                "is no convergence to delay. Check the data, or use more examples."
            )
        return states, losses, losses[-1]

    def _saved(self, number: int, condition: Condition, states: list) -> PyTree:
        """The running checkpoint after the last of `states`."""
        due = states[:: condition.every]
        if condition.policy == "full":
            return due[-1]
        policy = _policy(self._pair, condition.policy, condition.every)
        carry, saved = policy.init(due[0]), due[0]
        if condition.policy == "random":
            # A new seed would compile again, so trials start at different draws of one seed.
            for _ in range(number % 64):
                carry, _ = _save(policy, carry, saved, saved)
        for state in due[1:]:
            carry, saved = _save(policy, carry, saved, state)
        return saved

    def _finish(
        self, key: jax.Array, states: list, before: list[float], target: float, limit: int
    ) -> list[float]:
        """When each of `states` reaches the target, having had the losses `before`."""
        batched = self._pair.batched
        batches = [jax.tree.map(lambda *xs: jnp.stack(xs), *states)] if batched else states
        ends = []
        for state in batches:
            losses = [np.full(len(states) if batched else 1, loss) for loss in before]
            while len(losses) <= limit and not np.all(np.fmin.reduce(losses) <= target):
                state, loss = advance(self._model, key, len(losses), state, batched)
                losses.append(np.atleast_1d(loss))
            ends += [crossing(run, target) for run in np.transpose(losses).tolist()]
        return ends


@functools.partial(jax.jit, static_argnums=0)
def _save(policy: checkpoint.Policy, carry: Any, saved: PyTree, state: PyTree) -> Any:
    carry, patch = policy.update(carry, state)
    return carry, checkpoint.apply(saved, patch)


@functools.partial(jax.jit, static_argnums=0)
def _recover(pair: Pair, key: jax.Array, state: PyTree, saved: PyTree, lost: float) -> Any:
    """The state with a share `lost` taken from `saved`, and how far that moved it."""
    lose = faults.lose_blocks if pair.blocks == "row" else faults.lose_layers
    recovered = lose(lost, saved, ties=pair.ties)(key, state)
    return recovered, euclidean(recovered, state)


@jax.jit
def _begin(model: Any, key: jax.Array) -> Any:
    state = model.init(key)
    return state, model.loss(state)
