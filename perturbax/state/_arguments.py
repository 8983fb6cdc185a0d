"""What the last call of `save` was given, for a second call at that step and for the job's end."""

import functools
import math
import weakref
from typing import Any, Self

import jax
import numpy as np

from perturbax.errors import InputError
from perturbax.formats import Stamp
from perturbax.layout.leaves import PyTree
from perturbax.state._extra import encode_extra, encode_metrics, freeze

# Values in a JAX array that is kept alive, such as a counter or a key that was made for the call;
# and in a NumPy array that is copied, since it can change.
_MOST_HELD, _MOST_COPIED = 2, 4096


class SaveArguments:
    """It keeps no large array alive, and waits for no device until `fetch_metrics` is called.

    Args:
        values: The leaves of the state, which `treedef` puts together.
        before: The call before. If it had the same step, it supplies what this one leaves out.
    """

    def __init__(
        self,
        step: int,
        values: list[Any],
        treedef: Any,
        extra: Any = None,
        metrics: Any = None,
        before: Self | None = None,
    ) -> None:
        self.step, self._treedef = step, treedef
        self._shapes = [getattr(x, "shape", ()) for x in values]
        self.is_reshaped = before is not None and before._shapes != self._shapes
        if before is None or self.is_reshaped:
            self._small = [i for i, shape in enumerate(self._shapes) if not _is_large(shape)]
        else:
            self._small = before._small
        try:
            self._values = _hold_all(values, self._small)
        except TypeError:  # An array with unreduced axes, which cannot be saved either.
            self._values = list(map(_hold, values))
        self.metrics = freeze(metrics)
        try:
            self._extra: str | InputError = encode_extra(extra)
        except InputError as error:  # It is raised where the other ranks hear of it.
            self._extra = error
        if before and before.step == step:
            self._extra = before._extra if extra is None else self._extra
            self.metrics = Stamp.merge_metrics(before.metrics, self.metrics)

    def extra(self) -> str:
        """As JSON. Raises if it cannot be saved."""
        if isinstance(self._extra, InputError):
            raise self._extra
        return self._extra

    def fetch_metrics(self, *, is_ending: bool = False) -> str | None:
        """As JSON, if there are any. A job that `is_ending` waits for no device or rank."""
        return None if self.metrics is None else encode_metrics(self.metrics, is_ending)

    def state(self) -> PyTree | None:
        """The state, if it is still alive and cannot have been changed in place."""
        values = [x() if isinstance(x, weakref.ref) else x for x in self._values]
        for held, x in zip(self._values, values, strict=True):
            if isinstance(held, weakref.ref) and not isinstance(x, jax.Array):
                return None
            if isinstance(x, jax.Array) and x.is_deleted():
                return None
        return self._treedef.unflatten(values)


def _is_large(shape: Any) -> bool:
    return isinstance(shape, tuple) and math.prod(shape) > _MOST_COPIED


def _hold_all(values: list[Any], small: list[int]) -> list[Any]:
    """As `_hold` for each. Every `save` pays for it, so only the `small` ones cost a call."""
    large = values.copy()
    for i in small:
        large[i] = _hold_all  # Anything that takes a weak reference.
    held: list[Any] = list(map(weakref.ref, large))
    for i in small:
        held[i] = _hold(values[i])
    return held


def _hold(x: Any) -> Any:
    kind = _kind_of(type(x))
    if kind is None or (kind is jax.Array and math.prod(x.shape) <= _MOST_HELD):
        return x
    return x.copy() if kind is np.ndarray and x.size <= _MOST_COPIED else weakref.ref(x)


@functools.lru_cache(maxsize=256)
def _kind_of(kind: type) -> type | None:
    """None for what is no array, or takes no weak reference."""
    bases = (base for base in (jax.Ref, np.ndarray, jax.Array) if issubclass(kind, base))
    return next(bases, None) if kind.__weakrefoffset__ else None
