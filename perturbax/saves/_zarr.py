"""Reading arrays that Orbax itself laid out: plain checkpoints, and those of format 1."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from perturbax.layout.boxes import Box
from perturbax.storage import Store

_CONTEXT = {"cache_pool#ocdbt": {"total_bytes_limit": 10**8}}  # For the keys, not the values.
_TRANSIENT = "UNAVAILABLE", "ABORTED", "DEADLINE", "RESOURCE", "PERMISSION", "UNAUTH"
# A failed request, whatever TensorStore calls it: S3 answers an expired token with 400.
_FAILED_REQUEST = re.compile(r"curl_code=|http_response_code='(?!404|416)")


def open_arrays(
    store: Store,
    item: str,
    names: Sequence[str],
    *,
    ocdbt: bool = True,
    zarr3: bool = False,
    has_every_chunk: bool = False,
) -> list[ts.TensorStore]:
    """The arrays with these names in the folder `item`. Damage raises a `ValueError`.

    Args:
        has_every_chunk: Whether chunks of zeros were written too, so that a missing one is damage.
    """
    context = ts.Context(_CONTEXT)

    def spec(name: str) -> dict[str, Any]:
        files = store.spec(f"{item}{name}/")
        if ocdbt:
            files = {"driver": "ocdbt", "base": store.spec(item), "path": name and f"{name}/"}
            files["cache_pool"] = "cache_pool#ocdbt"
        driver = "zarr3" if zarr3 else "zarr"
        options = {"recheck_cached_metadata": False, "fill_missing_data_reads": not has_every_chunk}
        return {"driver": driver, "kvstore": files, **options}

    return _results([ts.open(spec(name), read=True, context=context) for name in names])


def read_regions(
    arrays: Sequence[ts.TensorStore], wanted: Sequence[Sequence[Box]]
) -> list[list[np.ndarray]]:
    """Some boxes of each array, all at once, and nothing else."""
    reading = [
        [array[tuple(slice(*side) for side in box)].read() for box in boxes]
        for array, boxes in zip(arrays, wanted, strict=True)
    ]
    return list(map(_results, reading))


def _results(futures: Sequence[Any]) -> list[Any]:
    try:
        return [future.result() for future in futures]
    except ValueError as error:
        if str(error).startswith(_TRANSIENT) or _FAILED_REQUEST.search(str(error)):
            raise OSError(str(error)[:500]) from error  # Storage failed, which is no damage.
        raise
