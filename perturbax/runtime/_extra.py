"""A rank's `extra` as text, and back. It is JSON, in which NumPy values and bytes are tagged."""

import base64
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.errors import InputError

_LARGEST_EXTRA = 2**20
_TAG = "__perturbax__"  # The one key of an object that stands for something else.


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
