"""Shards of awkward values for the tests of `codes`, and ways to damage and compare them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

# A signalling NaN and a negative quiet one with payloads, -0, denormals and both infinities.
AWKWARD = [0x7F800001, 0xFFC12345, 0x80000000, 0x00000001, 0x807FFFFF, 0x7F800000, 0xFF800000]


def noise(shape, dtype="uint32", seed=0):
    """A NumPy array of uniformly random bits."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def awkward_shards(count):
    """The values that arithmetic would spoil, in every one of `count` shards."""
    words = noise((count, 13))
    words[:, :7] = [np.roll(AWKWARD, i) for i in range(count)]
    halves = noise((count, 9), "uint16")
    halves[:, :4] = [np.roll([0x7F81, 0xFFC5, 0x8000, 0x0001], i) for i in range(count)]
    return {
        "float32": jnp.asarray(words.view(np.float32)),
        "bfloat16": jnp.asarray(halves.view(jnp.bfloat16)),
        "key": jax.random.split(jax.random.key(1), count),
    }


def exact_kinds(count):
    """One leaf of each kind that every code carries bit for bit."""
    return {
        "float16": jnp.asarray(noise((count, 3), "float16")),
        "float8": jnp.asarray(noise((count, 33), jnp.float8_e5m2)),
        "int4": jnp.asarray(noise((count, 5), "int8") >> 4, jnp.int4),
        "bool": jnp.asarray(noise((count, 2, 3), "int8") > 0),
        "rbg": jax.random.split(jax.random.key(2, impl="rbg"), count),
        "legacy key": jax.random.split(jax.random.PRNGKey(3), count),
        "counter": jnp.arange(count),
        "empty": jnp.zeros((count, 0, 8)),
        "numpy": {1: noise((count, 3), "int64"), 2: noise((count, 3), "int8"), 3: None},
    }


def is_key(leaf):
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_numpy(leaf):
    return np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for new, (path, old) in zip(
        jax.tree.leaves(actual), jax.tree.leaves_with_path(expected), strict=True
    ):
        assert type(new) is type(old), path
        for name in ("dtype", "shape", "weak_type"):
            assert getattr(new, name, None) == getattr(old, name, None), (path, name)
        assert to_numpy(new).tobytes() == to_numpy(old).tobytes(), path


def edit(leaf, change):
    """A leaf like `leaf`, after `change` has modified its NumPy copy in place."""
    array = to_numpy(leaf)
    change(array)
    if is_key(leaf):
        return jax.random.wrap_key_data(array, dtype=leaf.dtype)
    return jax.device_put(array, leaf.sharding) if isinstance(leaf, jax.Array) else array


def spoil(tree, rows):
    """Overwrite the given rows of every leaf with NaN, or with other garbage."""

    def overwrite(array):
        inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        array[[row for row in rows if 0 <= row < len(array)]] = np.nan if inexact else 7

    return jax.tree.map(lambda leaf: edit(leaf, overwrite), tree)


def lose(code, shards, checksums, lost):
    return spoil(shards, lost), spoil(checksums, [index - code.num_data for index in lost])


def recover(code, shards, checksums, lost):
    return code.decode(*lose(code, shards, checksums, lost), lost)


def patterns(count, most):
    """Every way to lose up to `most` of `count` pieces."""
    sizes = range(most + 1)
    return [lost for size in sizes for lost in itertools.combinations(range(count), size)]
