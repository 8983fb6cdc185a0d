"""Feeding a metric to a detector of divergence, without ever waiting for the devices."""

import collections
import json
import math
import statistics
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from msgspec.structs import replace

from perturbax.errors import InputError
from perturbax.faults import Detector, Health, Verdict, detect_divergence
from perturbax.formats import Trace

_BATCH, _LONGEST_WAIT = 32, 0.5  # Values and seconds, after which those that are ready are read.
_MOST_WITHOUT = 10  # Steps at the start of a job that may lack the metric.
_RECENT = 8  # Values whose mean stands for the metric's level.
_MOST_SILENT = 100  # Calls without the metric, after which a suspicion lapses.
_MILD = 4  # A rise of up to so many times the level.
_MOST_COSTS = 1000
_SOUND = Verdict(Health.SOUND, -1)


class Watched(NamedTuple):
    name: str
    detector: Detector | None  # None for the usual one.


def read_watch(watch: Any) -> Watched | None:
    """The `watch` argument of a Manager."""
    if watch is None:
        return None
    pair: Any = (
        (watch, None)
        if isinstance(watch, str)
        else ("loss", watch)
        if _is_detector(watch)
        else watch
    )
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
    if not (is_pair and pair[0] and (pair[1] is None or _is_detector(pair[1]))):
        raise InputError(
            f"`watch` is {watch!r}. Pass the name of one metric, such as 'loss'; a detector, such "
            "as `faults.detect_divergence(patience=50)`; or a pair of a name and a detector."
        )
    return Watched(*pair)


class Watch:
    """One rank's. The script's thread adds values, and any thread may read them."""

    def __init__(self, watched: Watched) -> None:
        self.name, self._is_usual = watched.name, watched.detector is None
        self._detector = watched.detector or detect_divergence()
        self._lock = threading.Lock()
        self.start(None, -1)

    def start(
        self, saved: str | None, step: int, trace: Trace | None = None, *, is_exact: bool = True
    ) -> None:
        """Go on from a recovery of `step`, at which `describe` had given `saved`."""
        self.verdict, self._state = _SOUND, self._detector.init()
        self.new_data: list[int] = []  # The steps ahead at which the detector starts afresh.
        self._level = self._peak = math.nan  # Before the present suspicion, and in it.
        self._num_silent = 0  # Calls since the last value.
        self.has_new_nan = False  # Whether the values have just stopped being finite.
        self._waiting: collections.deque[tuple[float, int, Any]] = collections.deque()
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._step, self._read_at, self._num_without, self._is_finite = step, 0.0, 0, True
        self._trace = trace if trace and trace.name == self.name else Trace(self.name)
        name, numbers, recent = json.loads(saved) if saved else (None, (), ())
        first, treedef = jax.tree.flatten(self._state)
        if name == self.name and len(numbers) == len(first):
            self._state = treedef.unflatten(map(_like, first, numbers))
            self._recent.extend(recent)
        # After an approximate recovery: its step, the level to regain, and the values since.
        self._lag = None if is_exact or not self._recent else [step, statistics.fmean(recent), 0]

    def add(self, step: int, metrics: Any) -> bool:
        """Take in a call's metrics. Returns whether the ranks must meet and look."""
        value = _find(metrics, self.name)
        if value is None:
            self._miss(step, metrics)
        elif step != self._step:
            now = time.time()
            self._waiting.append((now, step, value))
            self._step, self._num_without, self._num_silent = step, -math.inf, 0
            is_due = len(self._waiting) >= _BATCH or now - self._read_at > _LONGEST_WAIT
            if is_due or self.verdict.health or (isinstance(value, float) and value != value):
                self._read_at = now
                self.read(wait=False)
        return self.has_new_nan or self.verdict.health == Health.DIVERGED

    def read(self, *, wait: bool) -> None:
        """Give the detector all values; or without `wait`, those that the devices have finished."""
        if not self._lock.acquire(timeout=1.0 if wait else 0.0):
            return
        try:
            rows, waiting = [], self._waiting
            while waiting and (wait or _is_ready(waiting[0][2])):
                rows.append(waiting.popleft())
            with jax.transfer_guard("allow"):
                rows = [(when, step, self._to_float(value)) for when, step, value in rows]
            if self.new_data and (old := sum(x[1] < self.new_data[0] for x in rows)) < len(rows):
                self._take_in(rows[:old])
                self._state, self.verdict, rows = self._detector.init(), _SOUND, rows[old:]
                del self.new_data[0]
            self._take_in(rows)
        finally:
            self._lock.release()

    @property
    def is_mild(self) -> bool:
        """Whether the values under suspicion are such as new data could give."""
        return self._peak - self._level <= _MILD * abs(self._level)

    @property
    def is_harsh(self) -> bool:
        """Whether they are too high for that. One that is not finite may be fp16's overflow."""
        return _MILD * abs(self._level) < self._peak - self._level < math.inf

    def describe(self) -> str:
        """What a save keeps of it, as JSON."""
        numbers = [np.asarray(x).tolist() for x in jax.tree.leaves(self._state)]
        return json.dumps([self.name, numbers, list(self._recent)])

    def trace(self) -> Trace:
        return replace(self._trace, points=self._trace.points[:], costs=self._trace.costs[:])

    def _take_in(self, rows: list[tuple[float, int, float]]) -> None:
        if rows and self.verdict.health != Health.DIVERGED:
            self._detect(rows)
        since = self.verdict.since if self.verdict.health else math.inf
        for when, step, value in rows:
            if step == since:
                self._level, self._peak = statistics.fmean(self._recent or [math.nan]), value
            elif step > since and not value <= self._peak:
                self._peak = value if math.isfinite(value) else math.inf
            self._note(when, step, value)

    def _detect(self, rows: list[tuple[float, int, float]]) -> None:
        _, steps, values = zip(*rows, strict=True)
        for step, value in [(steps, values)] if self._is_usual else zip(steps, values, strict=True):
            self._state, (health, since) = self._detector.update(self._state, step, value)
            self.verdict = Verdict(Health(int(health)), int(since))
            if self.verdict.health == Health.DIVERGED:
                return

    def _note(self, when: float, step: int, value: float) -> None:
        is_finite = math.isfinite(value)
        self.has_new_nan |= self._is_finite and not is_finite
        self._is_finite = is_finite
        self._trace.add(when, step, value)
        if is_finite:
            self._recent.append(value)
        if is_finite and (lag := self._lag):
            lag[2] += 1
            if lag[2] >= _RECENT and statistics.fmean(self._recent) <= lag[1]:
                costs, self._lag = self._trace.costs, None
                # A cost below the length of the mean cannot be told from none.
                costs[:] = [*costs[1 - _MOST_COSTS :], (lag[0], lag[2] * (lag[2] > _RECENT))]

    def _to_float(self, value: Any) -> float:
        """Of an array, the mean of what this rank has."""
        try:
            if isinstance(value, jax.Array):
                if not value.ndim:
                    return float(np.asarray(value))
                value = [np.asarray(x.data, float).mean() for x in value.addressable_shards]
            return value if isinstance(value, float) else float(np.asarray(value, float).mean())
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The watched metric {self.name!r} is no number, or was donated ({error}). Pass a "
                "number that the step has returned."
            ) from None

    def _miss(self, step: int, metrics: Any) -> None:
        self._num_without, self._num_silent = self._num_without + 1, self._num_silent + 1
        if self._num_silent > _MOST_SILENT and self.verdict.health == Health.SUSPECT:
            self.verdict = _SOUND  # Or else saving would stop for good.
        if self._num_without > _MOST_WITHOUT:
            given = f"only {list(metrics)[:8]}" if isinstance(metrics, Mapping) else "none"
            raise InputError(
                f"The Manager is to watch {self.name!r}, but up to step {step} `save` has been "
                f"given {given} as metrics. Pass `metrics={{{self.name!r}: ...}}` at every step."
            )


def _is_detector(x: Any) -> bool:
    return callable(getattr(x, "init", None)) and callable(getattr(x, "update", None))


def _like(first: Any, number: Any) -> Any:
    return np.asarray(number, first.dtype) if hasattr(first, "dtype") else number


def _is_ready(value: Any) -> bool:
    return not isinstance(value, jax.Array) or value.is_deleted() or value.is_ready()  # type: ignore


def _find(metrics: Any, name: str) -> Any:
    """A bare number is the metric. In nested dictionaries its name is the keys joined by dots."""
    if not isinstance(metrics, dict):
        return metrics
    if name in metrics:
        return metrics[name]
    head, _, rest = name.partition(".")
    return _find(metrics[head], rest) if isinstance(metrics.get(head), dict) else None
