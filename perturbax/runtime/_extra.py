"""A rank's `extra` as text, and back."""

import json
from typing import Any

from perturbax.errors import InputError

_LARGEST_EXTRA = 2**20


def encode_extra(extra: Any) -> str:
    """`extra` as JSON, so that later changes to it do not reach the save."""
    try:
        text = json.dumps(extra)
    except (TypeError, ValueError) as error:
        raise InputError(f"`extra` must be JSON data: {error}. Put arrays in the state.") from None
    if len(text) > _LARGEST_EXTRA:
        raise InputError(
            f"`extra` is {len(text):,} bytes of JSON, over the limit of 1 MiB. Put data in "
            "the state."
        )
    return text


def decode_extra(text: str) -> Any:
    return json.loads(text)
