import jax
import jax.numpy as jnp
import numpy as np
import pytest

from perturbax import layout

DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "complex64", "int4", "bool"]


@pytest.mark.parametrize("shape", [(), (0, 8), (3, 5)])
@pytest.mark.parametrize("name", DTYPES)
def test_words_hold_the_bytes_that_numpy_sees(name, shape):
    dtype = jnp.dtype(name)
    top = {"int4": 16, "bool": 2}.get(name, 256)
    data = np.random.default_rng(0).integers(top, size=int(np.prod(shape)) * dtype.itemsize)
    data = data.astype(np.uint8)
    x = data.view(dtype).reshape(shape)
    expected = data.tobytes() + bytes(-data.size % 4)
    for words in layout.to_words(x), jax.jit(layout.to_words)(x):
        assert np.asarray(words).tobytes() == expected
        assert len(words) == layout.num_words(shape, dtype)
        back = layout.from_words(words, shape, dtype)
        assert (back.shape, back.dtype) == (shape, dtype)
        assert np.asarray(back).tobytes() == data.tobytes()


@pytest.mark.parametrize("name", ["int8", "float16", "int64", "complex128"])
def test_long_and_wide_arrays(name):
    data = np.random.default_rng(0).integers(256, size=70_001 * np.dtype(name).itemsize)
    x = data.astype(np.uint8).view(name)
    with jax.enable_x64():
        words = jax.jit(layout.to_words)(x)
        back = jax.jit(layout.from_words, static_argnums=(1, 2))(words, x.shape, x.dtype)
    assert np.asarray(words).tobytes() == x.tobytes() + bytes(-x.nbytes % 4)
    assert np.asarray(back).tobytes() == x.tobytes()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_keep_their_kind_and_data(impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 3)
    back = layout.from_words(layout.to_words(keys), keys.shape, keys.dtype)
    assert back.dtype == keys.dtype
    np.testing.assert_array_equal(jax.random.key_data(back), jax.random.key_data(keys))


def test_numpy_float64_is_not_narrowed():
    x = np.array([np.pi, 1e-300])
    np.testing.assert_array_equal(layout.from_words(layout.to_words(x), (2,), x.dtype), x)
