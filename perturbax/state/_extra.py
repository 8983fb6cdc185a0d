"""A save's `extra` and `metrics` as JSON text, and back."""

import base64
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.experimental import multihost_utils

from perturbax.errors import InputError
from perturbax.layout.words import is_key

_LARGEST_EXTRA = 2**20
_TAG = "__perturbax__"  # The one key of an object that stands for something else.
_LARGEST_METRICS = 2**16  # Each record holds them, and a restore reads all records.


def encode_extra(extra: Any) -> str:
    """`extra` as JSON, so that later changes to it do not reach the save."""
    try:
        text = "null" if extra is None else json.dumps(extra, default=_tag)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"`extra` must be JSON data, NumPy scalars and arrays, or bytes: {error}."
        ) from None
    if len(text) > _LARGEST_EXTRA:
        raise InputError(
            f"`extra` is {len(text):,} bytes of JSON, over the limit of 1 MiB. Put data in "
            "the state, in a `PerHost` if each rank has its own."
        )
    return text


def decode_extra(text: str) -> Any:
    return json.loads(text, object_hook=_untag)


def _tag(x: Any) -> dict[str, list[Any]]:
    if isinstance(x, np.generic) or type(x) is np.ndarray:
        array, dtype = np.asarray(x), x.dtype
        name = dtype.name if dtype.isbuiltin == 2 else dtype.str  # Such as bfloat16.
        if dtype.hasobject or dtype.kind == "T" or jnp.dtype(name) != dtype:
            raise TypeError(f"values of type {dtype} cannot be stored")
        shape = array.shape if isinstance(x, np.ndarray) else None
        return {_TAG: [base64.b64encode(array.tobytes()).decode(), name, shape]}
    if isinstance(x, bytes):
        return {_TAG: [base64.b64encode(x).decode()]}
    fix = ""
    if isinstance(x, jax.Array):
        fix = ". Put it in the state, or convert it with `np.asarray`"
    elif isinstance(x, np.random.Generator):
        fix = ". Pass its `bit_generator.state`"
    raise TypeError(f"it holds a {type(x).__name__}{fix}")


def _untag(found: dict[str, Any]) -> Any:
    if found.keys() != {_TAG}:
        return found
    try:
        text, *description = found[_TAG]
        data = base64.b64decode(text)
        if not description:
            return data
        name, shape = description
        array = np.frombuffer(data, jnp.dtype(name))
        return array[0] if shape is None else array.reshape(shape).copy()
    except (TypeError, ValueError, IndexError):  # It only has the same key.
        return found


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


def encode_metrics(frozen: Any, is_ending: bool) -> str:
    """Fetch the values. For an array that is split over hosts, all ranks must do so."""
    text = json.dumps(frozen, default=lambda x: _fetch(x, is_ending))
    if len(text) > _LARGEST_METRICS:
        raise InputError(
            f"`metrics` are {len(text):,} bytes of JSON, over the limit of 64 KiB. Pass summaries."
        )
    return text


def _fetch(x: jax.Array, is_ending: bool) -> Any:
    if x.is_deleted():
        raise InputError("An array in `metrics` was donated. Pass one that the step returned.")
    is_split = not (x.is_fully_addressable or x.is_fully_replicated)
    if is_ending and (is_split or not x.is_ready()):  # pyright: ignore[reportAttributeAccessIssue]
        return None
    if is_split:
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x).tolist()
