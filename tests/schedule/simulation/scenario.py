"""What a seed draws: the settings, the script's calls, the times that things take, and faults."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from orbax.checkpoint import checkpoint_managers as orbax

from perturbax.bounds.pace import Pace, PatchCosts
from perturbax.catalog._retention import judge_saves
from perturbax.schedule import Rules, advance, decide

LONGEST_AUTOMATIC = 3.0  # Seconds between the full checkpoints of `quick_pace`.
# The usual chance of each, at each place where it can strike.
FAULTS = {
    "death": 0.002,
    "notice": 0.0007,
    "interrupt": 0.004,
    "failed write": 0.12,
    "lost chain": 0.12,
    "refused capture": 0.08,
    "no room": 0.15,
    "lost snapshots": 0.3,
    "failed restore": 0.2,
    "rollback": 0.08,
    "restore": 0.05,
    "step jump": 0.08,
    "slow phase": 0.1,
    "reshape": 0.02,
}


class Core(NamedTuple):
    """The decisions under test. A test may put a fault into any of them."""

    advance: Callable = advance
    decide: Callable = decide
    judge_saves: Callable = judge_saves


class State(NamedTuple):
    """Stands for the values of a state. No two that training makes are equal."""

    step: int
    number: int
    past: tuple["State", ...] = ()  # The one that it was trained from, if any.

    def lineage(self):
        """Itself and its ancestors, newest first."""
        found = [self]
        while found[-1].past:
            found += found[-1].past
        return found

    def __hash__(self):
        return self.number

    def __repr__(self):
        return f"state #{self.number} of step {self.step}"


@dataclasses.dataclass
class Save:
    state: State
    seconds: float = 0.0  # Of training, before the call.
    force: bool = False
    metrics: str | None = None
    asks_first: bool = False  # With `should_save`.
    is_new_step: bool = True
    goes_back: bool = False
    is_reshaped: bool = False


class Wait(NamedTuple):
    ranks: range


class Restore(NamedTuple):
    goes_back: bool


class Scenario:
    """All chance comes from here. Each seed has only some kinds of fault, so that none masks."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.size = rng.choice([3, 3, 3, 3, 3, 4, 5, 1])
        self.intervals = {"full": self._interval([1, 3, 4, 6, 1000], [1.0, 2.0, 4.0])}
        for level in "patch", "snapshot":
            if rng.random() < (0.8 if level == "patch" else 0.4):
                self.intervals[level] = self._interval([1, 1, 1, 2, 3], [0.05, 0.4, 1.5])
        self.fulls_fall_due = rng.random() < 0.9
        self.keep, self.num_kept = rng.choice(
            [("auto", None)] * 3 + [(None, None), (1, 1), (2, 2), (orbax.LatestN(2), 2), (_BEST, 0)]
        )
        self.is_on_host = rng.random() < 0.8  # Whether the policy's references are.
        self.is_lossless = rng.random() < 0.3
        self.most_waiting = rng.choice([1, 2, 8])
        self.drift = rng.choice([0, 0, 2])  # The calls by which a rank may be ahead of another.
        self.asks_first = rng.random() < 0.3
        self.step_seconds = rng.choice([0.01, 0.3, 0.3, 1.0])
        self._latency = rng.choice([0.001, 0.03, 0.3])
        self._write_seconds = {
            worker: rng.choice([0.01, 0.1, 0.6]) * (4 if worker == "full" else 1)
            for worker in ("full", "patch", "encode", "snapshot")
        }
        self._chances = {kind: x * rng.choice([0, 0, 1, 2.5]) for kind, x in FAULTS.items()}
        self.counts = collections.Counter()  # Of the faults that struck, and of what was done.
        self._numbers = itertools.count()

    def rules(self, rank):
        return Rules(
            intervals=self.intervals,
            is_leader=rank == 0,
            fulls_fall_due=self.fulls_fall_due,
            patches=PatchCosts(0.1, 0.0) if "patch" in self.intervals else None,
        )

    def strikes(self, kind):
        if self.rng.random() >= self._chances[kind]:
            return False
        self.counts[kind] += 1
        return True

    def latency(self):
        return self._latency * self.rng.random() ** 3

    def seconds_for(self, worker):
        return self._write_seconds[worker] * self.rng.expovariate(1.0)

    def new_state(self, step, parent=None):
        return State(step, next(self._numbers), (parent,) if parent else ())

    def next_action(self, state, known_step):
        """What the script does next. The engine knows that the run has got to `known_step`."""
        rng, luck = self.rng, self.rng.random()
        metrics = str(rng.randrange(9)) if rng.random() < 0.2 else None
        if self.strikes("restore"):
            return Restore(goes_back=rng.random() < 0.6)
        if luck < 0.06:
            return Wait(range(rng.choice([1, self.size])))
        if luck < 0.2:
            return Save(state, force=rng.random() < 0.3, metrics=metrics, is_new_step=False)
        earlier = [x for x in state.lineage() if x.step + 1 < known_step]
        if earlier and self.strikes("rollback"):
            parent = rng.choice(earlier[:4])
            return Save(self.new_state(parent.step + 1, parent), goes_back=True)
        step = state.step + (rng.choice([7, 10**6]) if self.strikes("step jump") else 1)
        seconds = 3.5 if self.strikes("slow phase") else self.step_seconds
        save = Save(self.new_state(step, state), seconds, rng.random() < 0.06, metrics)
        save.is_reshaped = self.strikes("reshape")
        save.asks_first = self.asks_first and not (save.force or save.is_reshaped)
        return save

    def _interval(self, steps, seconds):
        rng = self.rng
        return rng.choice([None, rng.choice(steps), timedelta(seconds=rng.choice(seconds))])


_BEST = orbax.BestN(get_metric_fn=float, n=1, keep_checkpoints_without_metrics=False)


def quick_pace(measured, patches, with_snapshots, *_others):
    """Stands in for the planner, which takes as long as a whole seed. It too follows the costs."""
    full = min(1 + 2 * measured.full_write, LONGEST_AUTOMATIC)
    patch = full / 4 if patches and measured.full_write > 0.03 else 0.0
    return Pace(full, patch, full / 6 if with_snapshots else 0.0, 2, 0.0, 0.0)
