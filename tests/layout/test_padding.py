"""No transform of `layout` or `faults` has an intermediate that a TPU's tiles would bloat."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from padding import bloated

from perturbax import checkpoint, faults, layout

SHAPE = 2048, 1024


def test_the_check_finds_short_axes():
    x = jax.ShapeDtypeStruct(SHAPE, "uint16")
    pairs = bloated(lambda x: lax.bitcast_convert_type(x.reshape(-1, 2), jnp.uint32), x)
    assert pairs == ["16 bits [1048576, 2]"]
    assert "16 bits [2, 1048576]" in bloated(lambda x: x.reshape(2, -1).sum(0), x)
    assert bloated(lambda x: x.reshape(4, -1).sum(0), x) == []


@pytest.mark.parametrize("shape", [SHAPE, (1001, 999)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "int4", "complex64"])
def test_words(dtype, shape):
    x = jax.ShapeDtypeStruct(shape, dtype)
    assert bloated(lambda x: layout.from_words(layout.to_words(x), shape, x.dtype), x) == []


@pytest.mark.parametrize("grid", [(), (4,), (4, 2), (1, 4), SHAPE[:1], SHAPE])
def test_partial_restore(grid):
    x, lost = jax.ShapeDtypeStruct(SHAPE, "int8"), jax.ShapeDtypeStruct(grid, bool)
    assert bloated(checkpoint.partial_restore, x, x, lost) == []


def test_faults():
    mesh = jax.make_mesh((4, 2), ("hosts", "model"), (jax.sharding.AxisType.Auto,) * 2)
    sharding = jax.NamedSharding(mesh, jax.P("hosts", "model"))
    state = [jax.ShapeDtypeStruct(SHAPE, t, sharding=sharding) for t in ("float32", "bfloat16")]

    def strike(key, x, other):
        fault = faults.chain(
            faults.rollback(other),
            faults.reset(other, 1 / 4),
            faults.lose_blocks(1 / 4, other),
            faults.lose_layers(1 / 4),
            faults.lose_devices(state, 1, other),
            faults.lose_hosts(state, [1], devices_per_host=2),
            faults.stale(jax.tree.map(lambda x: x[None], other)),
            faults.random(1.0),
            faults.adversarial(1.0, other),
            faults.reduce_precision(3),
            faults.flip_bits(2),
        )
        return fault(key, x)

    assert bloated(strike, jax.random.key(0), state, state) == []
