"""What the last call of `save` was given, for a second call at that step and for a last rescue."""

import functools
import weakref
from typing import Any, Self

import jax
import numpy as np

from perturbax.errors import InputError
from perturbax.formats import Stamp
from perturbax.layout.leaves import PyTree
from perturbax.runtime._extra import encode_extra
from perturbax.runtime._measured import encode_metrics, freeze

Flat = tuple[list[Any], Any]  # What `jax.tree.flatten` returns.


class Given:
    """It keeps no array of the state alive, and waits for no device until `measure` is called.

    Args:
        before: The call before. If it had the same step, it supplies what this one leaves out.
    """

    def __init__(
        self, step: int, flat: Flat, extra: Any, metrics: Any = None, before: Self | None = None
    ) -> None:
        self.step, self.measured = step, "null"
        values, self._treedef = flat
        self._values = [weakref.ref(x) if _is_array(type(x)) else x for x in values]
        self._metrics = freeze(metrics)
        try:
            self._extra: str | InputError = encode_extra(extra)
        except InputError as error:  # It is raised where the other ranks hear of it.
            self._extra = error
        if before and before.step == step:
            self._extra = before._extra if extra is None else self._extra
            self._metrics = Stamp.merge_metrics(before._metrics, self._metrics)

    def extra(self) -> str:
        """As JSON. Raises if it cannot be saved."""
        if isinstance(self._extra, InputError):
            raise self._extra
        return self._extra

    def measure(self) -> None:
        """Fetch the metrics from the devices into `measured`."""
        self.measured = encode_metrics(self._metrics)

    def state(self) -> PyTree | None:
        """The state, if it is still alive and cannot have been changed in place."""
        values = [x() if isinstance(x, weakref.ref) else x for x in self._values]
        sound = (
            not isinstance(held, weakref.ref) or (isinstance(x, jax.Array) and not x.is_deleted())
            for held, x in zip(self._values, values, strict=True)
        )
        return self._treedef.unflatten(values) if all(sound) else None


@functools.lru_cache(maxsize=256)
def _is_array(kind: type) -> bool:
    """An array with unreduced axes takes no weak reference. It cannot be saved either."""
    return issubclass(kind, jax.Array | np.ndarray | jax.Ref) and kind.__weakrefoffset__ != 0
