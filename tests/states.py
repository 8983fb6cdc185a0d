"""States for tests, and comparisons that see every bit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding


def make_mesh(shape=(4, 2), kind="auto"):
    kinds = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, ("x", "y"), axis_types=(kinds[kind],) * 2, devices=devices)


def put(x, mesh, *spec, memory=None):
    if mesh is None:
        return jax.device_put(x, jnp.zeros(()).sharding.with_memory_kind(memory or "device"))
    return jax.device_put(x, NamedSharding(mesh, jax.P(*spec), memory_kind=memory))


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def small(step, mesh=None):
    """A weight and a counter, with other values at each step."""
    w = normal(0, 64, 64) + np.float32(0.01) * normal(step, 64, 64)
    return {"w": put(w, mesh, "x", "y"), "step": put(np.int32(step), mesh)}


def zoo(step, mesh):
    """Every kind of leaf and sharding in one tree, with other values at each step."""

    def drift(*shape, dtype=np.float32):
        return (normal(1000, *shape) + 0.1 * normal(step, *shape)).astype(dtype)

    mask = np.where(np.tri(32, dtype=bool), drift(32, 32), -np.inf)
    return {
        # Tied, though sharded in three ways.
        "params": {"w": put(drift(32, 96), mesh)},
        "opt": {
            "mu": {"w": put(drift(32, 96), mesh, "x", "y")},
            "nu": {"w": put(drift(32, 96) ** 2, mesh, "y", "x")},
        },
        "stacked": put(drift(3, 16, 34, dtype=jnp.bfloat16), mesh, None, "x"),
        "half": put(300 * drift(16, 32, dtype=np.float16), mesh, "x"),
        "eight": put(drift(16, 32, dtype=jnp.float8_e4m3fn), mesh, "x"),
        "mask": put(mask, mesh, "x"),
        "pinned": put(drift(32, 32), mesh, "x", memory="pinned_host"),
        "weak_array": put(jnp.full((32, 32), step + 0.5), mesh, "x"),
        "int4": put((3 * drift(8, 6)).clip(-8, 7).astype(jnp.int4), mesh, "x"),
        "bool": put(normal(step, 8, 5) > 0, mesh, "x"),
        "complex": put((drift(8, 40) * (1 + 2j)).astype(np.complex64), mesh, "x"),
        "keys": put(jax.random.split(jax.random.key(step), 8), mesh, "x"),
        "rbg": jax.random.key(step, impl="rbg"),
        "legacy_key": jax.random.PRNGKey(step),
        "count": put(np.int32(step), mesh),
        "weak": jnp.asarray(step / 8),
        "python": {1: step, 2: step / 3, 3: step % 2 == 0},
        "numpy": (drift(300, dtype=np.float64) / 3, np.int64(2**40 + step), drift(300)),
        "empty": put(np.zeros((0, 8), np.float32), mesh, None, "y"),
        "none": None,
    }


def flip(x, *devices, bit=0):
    """`x` with one bit of its shard flipped on the devices with these ids, as by a fault."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(flip(jax.random.key_data(x), *devices, bit=bit))
    shards = []
    for shard in x.addressable_shards:
        data = np.array(shard.data)
        data.reshape(-1).view(np.uint8)[bit // 8] ^= (shard.device.id in devices) << bit % 8
        shards.append(jax.device_put(data, shard.data.sharding))
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)


def bits(x):
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return np.shape(x), np.asarray(x).dtype, np.asarray(x).tobytes()


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert bits(a) == bits(b), jax.tree_util.keystr(path)


def assert_same_types(actual, expected):
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert type(a) is type(b), name
        if isinstance(a, jax.Array):
            assert jax.typeof(a) == jax.typeof(b), name
            assert a.sharding == b.sharding, name
