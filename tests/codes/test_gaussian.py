import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from stripes import assert_same_bits, patterns, recover

from perturbax import InputError, codes

EACH_PATH = pytest.mark.parametrize(
    ("array", "size"), [(np.asarray, 37), (jnp.asarray, 37), (jnp.asarray, 20_001)]
)


def normal(shape, dtype="float32"):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


@pytest.mark.parametrize(
    "shards",
    [
        jnp.asarray(normal((8, 37))),
        jnp.asarray(normal((8, 20_001))),
        jnp.asarray(normal((8, 3, 2), "complex64")),
        normal((8, 37), "float64"),
        normal((8,), "complex128"),
    ],
    ids=lambda shards: str(shards.dtype),
)
def test_errors_stay_within_the_reported_digits(shards):
    code, expected = codes.gaussian(8, 2), np.asarray(shards)
    checksums = code.encode(shards)
    for lost in patterns(10, 2):
        rebuilt = recover(code, shards, checksums, lost)
        assert (type(rebuilt), rebuilt.dtype) == (type(shards), shards.dtype)
        bound = 10 ** code.digits_lost(lost) * np.finfo(shards.dtype).eps * abs(expected).max(0)
        assert (abs(np.asarray(rebuilt) - expected) <= 2 * bound[None]).all()
        kept = [i for i in range(8) if i not in lost]
        assert_same_bits(np.asarray(rebuilt)[kept], expected[kept])


def test_sampled_loss_patterns_at_64_plus_8():
    code, shards, rng = codes.gaussian(64, 8), normal((64, 9), "float64"), np.random.default_rng(1)
    checksums = code.encode(shards)
    for lost in (rng.choice(72, 8, replace=False) for _ in range(50)):
        np.testing.assert_allclose(recover(code, shards, checksums, lost), shards, atol=1e-10)


def test_checksums_and_decoding_are_matmuls():
    code, shards = codes.gaussian(5, 3), normal((5, 4), "float64")
    sums = code.encode(shards).values
    np.testing.assert_allclose(sums, code.matrix @ shards, rtol=1e-13)
    weights, sources = code.decoding_matrix([1, 6])
    assert sources == (0, 2, 3, 4, 5, 7)
    np.testing.assert_allclose(weights @ np.vstack([shards, sums])[list(sources)], shards[[1]])


@EACH_PATH
def test_non_negative_leaves_stay_so(array, size):
    code = codes.gaussian(8, 2)
    variances = normal((8, size)) ** 12 * (np.arange(size) % 5 != np.arange(8)[:, None])
    checksums = code.encode(array(variances))
    for lost in patterns(10, 2):
        assert recover(code, array(variances), checksums, lost).min() >= 0
    np.testing.assert_array_equal(checksums.words, code.encode(variances).words)
    weights, sources = code.decoding_matrix([0, 1])
    unclipped = weights @ np.vstack([variances, checksums.values])[list(sources)]
    assert unclipped.min() < 0


@EACH_PATH
def test_masks_and_huge_values_do_not_spread(array, size):
    code, shards, huge = codes.gaussian(8, 2), normal((8, size)), np.finfo(np.float32).max
    shards[0, :3], shards[5, 2:5], shards[1] = [-np.inf, np.inf, np.nan], -np.inf, -np.inf
    shards[[0, 2, 3, 4, 5, 6, 7], -1] = huge * np.float32([1, -1, 1, 1, -1, 1, 1])
    checksums = code.encode(array(shards))
    np.testing.assert_array_equal(checksums.words, code.encode(shards).words)
    for lost in ([0, 1], [2, 5], [3, 4], [7, 9]):
        rebuilt = recover(code, array(shards), checksums, lost)
        np.testing.assert_allclose(rebuilt, shards, rtol=1e-4, atol=1e-4)


@jax.numpy_dtype_promotion("standard")  # As Optax needs.
def test_adam_stays_finite_after_every_loss_of_two():
    code, optimizer = codes.gaussian(8, 2), optax.adam(1e-3)
    gradient, update = jnp.asarray(normal((8, 37)) ** 7), jax.jit(jax.vmap(optimizer.update))
    _, moments = update(gradient, jax.vmap(optimizer.init)(gradient))
    checksums = code.encode(moments)
    for lost in patterns(8, 2):
        steps, _ = update(0 * gradient, recover(code, moments, checksums, lost))
        assert np.isfinite(steps).all()


def test_weights_are_normal():
    weights = codes.gaussian(200, 20).matrix.ravel()
    assert scipy.stats.kstest(weights / weights.std(), "norm").pvalue > 0.05


@pytest.mark.parametrize(("num_lost", "num_checksums"), [(2, 2), (2, 5), (5, 5), (4, 8), (8, 8)])
def test_the_bound_on_the_condition_number(num_lost, num_checksums):
    """Chen and Dongarra: E ln(cond) < ln(n / (n - m + 1)) + 2.258, for m x n normal entries."""
    lost = range(num_lost)
    family = [codes.gaussian(num_lost, num_checksums, seed=seed) for seed in range(150)]
    numbers = [code.condition_number(lost) for code in family]
    np.testing.assert_allclose(numbers, [np.linalg.cond(code.matrix) for code in family])
    assert np.log(numbers).mean() < math.log(num_checksums / (num_checksums - num_lost + 1)) + 2.258


@pytest.mark.parametrize("make", [codes.vandermonde, codes.cauchy])
def test_structured_weights_lose_more_digits_and_are_refused_when_none_is_left(make):
    code, lost, shards = make(64, 5), range(59, 64), normal((64, 3), "float64")
    assert code.condition_number(lost) > 1e4 * codes.gaussian(64, 5).condition_number(lost)
    bound = 2 * 10 ** code.digits_lost(lost) * np.finfo(float).eps * abs(shards).max()
    if code.digits_lost(lost) < 15:
        assert abs(recover(code, shards, code.encode(shards), lost) - shards).max() < bound
    single = {"w": shards.astype("float32")}
    with pytest.raises(InputError, match=r"shards\['w'\] cannot be rebuilt.*no digit of a float32"):
        code.decode(single, code.encode(single), lost)


def test_the_exact_code_loses_nothing():
    code = codes.exact(8, 2)
    assert (code.condition_number([0, 1]), code.digits_lost([0, 1])) == (1, 0)
