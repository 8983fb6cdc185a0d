"""Turn pieces in host memory into leaves like the template's."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from perturbax.layout.boxes import Box, assemble, box_of, whole
from perturbax.layout.leaves import Leaf, like_keys, move, weaken
from perturbax.storage._schema import Pieces, StoredLeaf, ranks_holding


def wanted_boxes(leaf: Leaf, rank: int) -> list[Box]:
    """What a rank needs to build its part of the template's `leaf`."""
    return [box for box, ranks in ranks_holding(leaf).items() if rank in ranks]


def build(template: Any, leaf: Leaf, stored: StoredLeaf, pieces: Pieces) -> Any:
    """The stored values and weak type, in the place that `template` has.

    A Python scalar in the template stands for whatever scalar was saved, so that the first step
    after a restore sees the types that every other step sees.
    """
    shape, dtype = stored.data_shape, stored.numbers
    kind = stored.kind if "python" in (leaf.kind, stored.kind) else leaf.kind
    if kind != "jax":
        x = np.array(assemble(whole(shape), pieces, dtype))
        return x.item() if kind == "python" else x if isinstance(template, np.ndarray) else x[()]

    sharding = leaf.sharding
    if sharding is None or not getattr(template, "committed", True):
        # It stays free to follow the other arguments of a jitted step to their devices.
        x = jax.numpy.array(assemble(whole(shape), pieces, dtype))
        return _weaken(x) if stored.weak else like_keys(x, leaf.dtype)
    if stored.weak:
        sharding = sharding.with_memory_kind("device")
    if len(sharding.device_set) == 1:
        x = jax.device_put(assemble(whole(shape), pieces, dtype), sharding)
    else:
        x = jax.make_array_from_callback(
            shape,
            sharding,
            lambda index: assemble(box_of(index or (), shape), pieces, dtype),
            dtype,
        )
    if stored.weak:
        x = _weaken_shards(x, sharding) if isinstance(sharding, NamedSharding) else _weaken(x)
        return move(x, to_host=True) if leaf.offloaded else x
    if stored.dtype == stored.data_dtype:
        return x
    return jax.device_put(like_keys(x, leaf.dtype), sharding)


_weaken = jax.jit(weaken)


def _weaken_shards(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    spec = sharding.spec
    run = jax.shard_map(weaken, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(run, out_shardings=sharding)(x)
