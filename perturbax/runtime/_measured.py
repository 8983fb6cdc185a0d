"""The `metrics` of a save as JSON text, in which NaN and the infinities have their usual names."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.experimental import multihost_utils

from perturbax.errors import InputError
from perturbax.layout.words import is_key

_LARGEST = 2**16  # Each record holds them, and a restore reads all records.


def freeze(metrics: Any, path: str = "metrics") -> Any:
    """`metrics` as new dictionaries and lists, with JAX arrays as they are: it waits for none."""
    x = metrics
    if x is None or isinstance(x, int | float | str):
        return x
    if isinstance(x, jax.Array):
        if isinstance(x, Tracer) or is_key(x.dtype) or x.dtype.kind == "c":
            raise InputError(f"{path} is {x!r}. Pass real numbers that have been computed.")
        return x
    if isinstance(x, np.ndarray | np.generic):
        return freeze(x.tolist(), path) if x.dtype != np.longdouble else x.astype(float).tolist()
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    elif isinstance(x, tuple) and hasattr(x, "_asdict"):
        x = x._asdict()  # type: ignore
    if isinstance(x, Mapping):
        return {str(key): freeze(value, f"{path}[{key!r}]") for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [freeze(value, f"{path}[{n}]") for n, value in enumerate(x)]
    raise InputError(
        f"{path} is a {type(x).__name__}. Metrics are real numbers, strings and small arrays, in "
        "any dictionaries and lists."
    )


def encode_metrics(frozen: Any) -> str:
    """Fetch the values. For an array that is split over hosts, all ranks must do so."""
    text = json.dumps(frozen, default=_fetch)
    if len(text) > _LARGEST:
        raise InputError(
            f"`metrics` are {len(text):,} bytes of JSON, over the limit of 64 KiB. Pass summaries."
        )
    return text


def _fetch(x: jax.Array) -> Any:
    if x.is_deleted():
        raise InputError("An array in `metrics` was donated. Pass one that the step returned.")
    if not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x).tolist()
