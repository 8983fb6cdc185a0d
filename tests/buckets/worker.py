"""A rank that restores, checks what it got, and saves three more steps."""

import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

import perturbax as px


def values(step):
    return np.arange(8 * 256, dtype=np.float32).reshape(8, 256) + step


def main(root):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    px.initialize()
    rank, restart = jax.process_index(), int(os.environ["PERTURBAX_RESTART"])
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), jax.P("x"))

    def state(step):
        return {"w": jax.make_array_from_callback((8, 256), sharding, values(step).__getitem__)}

    options = {"policy": px.checkpoint.round_robin(1), "patch_every": 1, "keep": 1}
    with px.Manager(root, full_every=100, timeout=120, **options) as manager:
        restored, report = manager.restore(state(0))
        assert (report.step, report.extra) == ((3, [rank, 3]) if restart else (0, None))
        for shard in restored["w"].addressable_shards:
            np.testing.assert_array_equal(shard.data, values(report.step)[shard.index])
        for step in range(report.step + 1, report.step + 4):
            manager.save(step, state(step), extra=[rank, step])
