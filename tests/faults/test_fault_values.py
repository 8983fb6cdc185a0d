import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

from perturbax import InputError, faults

KEY = jax.random.key(0)


def keys(count):
    """Made in NumPy, since each size of `split` would compile."""
    return jax.random.wrap_key_data(
        np.random.default_rng(0).integers(2**32, size=(count, 2), dtype="u4")
    )


def many(fault, state, count=2000):
    return jax.device_get(jax.jit(jax.vmap(fault, (0, None)))(keys(count), state))


def test_random_has_its_norm_and_no_favourite_direction():
    out = many(faults.random(3.0), {"a": jnp.zeros(1), "b": jnp.zeros(8)})
    moves = np.concatenate([out["a"], out["b"]], axis=1)
    np.testing.assert_allclose(np.linalg.norm(moves, axis=1), 3, rtol=1e-5)
    np.testing.assert_allclose(np.cov(moves.T), np.eye(9), atol=0.15)


def test_adversarial_points_away_and_ignores_an_infinite_mask():
    optimum = jnp.array([1.0, 1.0, -jnp.inf])
    fault = faults.adversarial(10.0, optimum)
    np.testing.assert_allclose(fault(KEY, jnp.array([4.0, 5.0, -jnp.inf])), [10, 13, -np.inf])
    assert np.linalg.norm(
        faults.adversarial(2.0, jnp.ones(3))(KEY, jnp.ones(3)) - 1
    ) == pytest.approx(2)


def test_float16_norms_do_not_overflow():
    state = jnp.array([600, 800], jnp.float16)
    assert faults.adversarial(500.0, jnp.zeros_like(state))(KEY, state).tolist() == [900, 1200]


@pytest.mark.parametrize("bits", [0, 3, 7, 10, 30])
def test_reduced_precision_rounds_to_nearest(bits):
    x = np.random.default_rng(0).normal(size=500).astype(np.float32) * 1e3
    mantissa, exponent = np.frexp(x.astype(float))
    expected = np.ldexp(np.round(mantissa * 2.0 ** (bits + 1)), exponent - bits - 1)
    np.testing.assert_array_equal(faults.reduce_precision(bits)(KEY, jnp.asarray(x)), expected)


def test_a_flip_is_one_uniform_bit_of_one_uniform_value():
    out = many(faults.flip_bits(), {"a": jnp.zeros((2, 3)), "b": jnp.zeros(2)}, 4000)
    words = np.concatenate([out["a"].reshape(-1, 6), out["b"]], axis=1).view(np.uint32)
    assert (np.bitwise_count(words).sum(axis=1) == 1).all()
    np.testing.assert_allclose((words != 0).mean(axis=0), 1 / 8, atol=0.025)
    assert len(np.unique(words)) == 33
    assert jax.jit(faults.flip_bits(bits=[31]))(KEY, jnp.array(2.0)) == -2


def test_reset_returns_its_share_of_values():
    out = jax.jit(faults.reset(jnp.zeros((100, 100)), 0.3))(KEY, jnp.ones((100, 100)))
    assert set(np.unique(out)) == {0, 1}
    assert float(out.mean()) == pytest.approx(0.7, abs=0.02)


def test_rollback_takes_counters_too_and_repairs_nan():
    out = faults.rollback({"w": jnp.ones(2), "n": jnp.array(4)})(
        KEY, {"w": jnp.full(2, jnp.nan, jnp.float32), "n": jnp.array(9)}
    )
    assert (out["w"].tolist(), int(out["n"])) == ([1, 1], 4)


def test_each_row_is_lost_whole_with_the_given_probability():
    out = many(faults.lose_blocks(0.3), {"a": jnp.ones((4, 3)), "b": jnp.ones(1)})
    assert (out["a"].min(axis=2) == out["a"].max(axis=2)).all()
    lost = np.concatenate([out["a"][:, :, 0], out["b"]], axis=1) == 0
    assert set(lost.sum(axis=1)) == {1, 2}
    np.testing.assert_allclose(lost.mean(axis=0), 0.3, atol=0.04)


@pytest.mark.parametrize("lose", [faults.lose_blocks, faults.lose_layers])
def test_adams_moments_go_with_their_parameter_and_its_count_stays(lose):
    params = {"w": jnp.ones((6, 2)), "v": jnp.ones((6, 2))}
    state = jax.tree.map(jnp.ones_like, (params, optax.adam(1.0).init(params)))
    params, (adam, _) = jax.jit(lose(0.5))(KEY, state)
    assert sum(float(x.sum()) for x in params.values()) == 12
    for moment in adam.mu, adam.nu:
        jax.tree.map(np.testing.assert_array_equal, moment, params)
    assert adam.count == 1


def test_integers_are_lost_only_when_tied():
    state = {"x": jnp.ones(4), "ids": jnp.ones((4, 2), int)}
    assert faults.lose_blocks(1.0)(KEY, state)["ids"].all()
    out = faults.lose_blocks(0.5, fill=np.nan, ties={"['ids']": "['x']"})(KEY, state)
    np.testing.assert_array_equal(out["ids"][:, 0] == 0, np.isnan(out["x"]))


def test_a_named_layer_is_lost_whole():
    state = {name: {"w": jnp.ones(()), "b": jnp.ones(())} for name in "pq"}
    out = many(faults.lose_layers(0.5, layer=lambda path: path[:5]), state, 20)
    np.testing.assert_array_equal(out["p"]["w"], out["p"]["b"])
    np.testing.assert_array_equal(out["p"]["w"], 1 - out["q"]["b"])


@pytest.fixture
def sharded():
    mesh = jax.make_mesh((4, 2), ("x", "y"))
    specs = {"both": jax.P("x", "y"), "rows": jax.P("x"), "copied": jax.P()}
    ones = -jnp.ones((4, 2))  # Leaves of one shape are lost together if one may be a divisor.
    return {k: jax.device_put(ones, NamedSharding(mesh, s)) for k, s in specs.items()}


def test_a_shard_is_lost_only_with_its_last_replica(sharded):
    out = jax.tree.map(abs, many(faults.lose_devices(sharded, 3), sharded, 200))
    assert (out["both"].sum(axis=(1, 2)) == 5).all()
    np.testing.assert_array_equal(out["rows"][:, :, 0], out["both"].max(axis=2))
    assert out["copied"].all()
    assert not faults.lose_devices(sharded, 8)(KEY, sharded)["copied"].any()


def test_possible_partners_lose_what_either_loses_and_no_more():
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    specs = jax.P("x"), jax.P(None, "y")
    state = [jax.device_put(jnp.ones((2, 2)), NamedSharding(mesh, s)) for s in specs]
    first, second = many(faults.lose_devices(state, 2), state, 200)
    np.testing.assert_array_equal(first, second)
    # Two devices take a row or a column with them, unless they lie on a diagonal.
    assert set(first.sum(axis=(1, 2)).tolist()) == {2, 4}


def test_named_devices_and_hosts(sharded):
    shard = sharded["both"].addressable_shards[5]
    expected = -np.ones((4, 2))
    expected[shard.index] = 0
    np.testing.assert_array_equal(
        faults.lose_devices(sharded, [shard.device])(KEY, sharded)["both"], expected
    )
    out = faults.lose_hosts(sharded, [1], devices_per_host=4)(KEY, sharded)
    assert np.asarray(out["rows"])[:, 0].tolist() == [-1, -1, 0, 0]
    assert not faults.lose_hosts(sharded, [0])(KEY, sharded)["copied"].any()


def test_stale_reads_are_uniform_over_the_ages():
    out = many(faults.stale(jnp.array([1.0, 2.0])), jnp.zeros(()))
    np.testing.assert_allclose(np.bincount(out.astype(int)) / len(out), 1 / 3, atol=0.04)


def test_chained_faults_draw_apart():
    twice = many(faults.chain(faults.random(1.0), faults.random(1.0)), jnp.zeros(50), 100)
    assert np.mean(np.sum(twice**2, axis=1)) == pytest.approx(2, abs=0.1)


def strikes(schedule, runs=4000, steps=200):
    each = jax.vmap(jax.vmap(schedule, (None, 0)), (0, None))
    return np.asarray(jax.jit(each)(keys(runs), np.arange(1, steps + 1)))


def test_at_step():
    assert np.flatnonzero(strikes(faults.at_step(3, 7), 1)[0]).tolist() == [2, 6]


def test_with_probability_is_binomial():
    chances = np.array([0, 0.01, 1])
    each = jax.vmap(lambda p, *at: faults.with_probability(p)(*at), (0, None, None))
    counts = strikes(lambda key, step: each(chances, key, step)).sum(axis=1)
    np.testing.assert_allclose(counts.mean(axis=0), 200 * chances, rtol=0.05)
    np.testing.assert_allclose(counts.var(axis=0), 200 * chances * (1 - chances), rtol=0.1)


@pytest.mark.parametrize(("mean", "before"), [(1, None), (10, None), (20, 8)])
def test_geometric_strikes_once(mean, before):
    found = strikes(faults.geometric(mean, before=before))
    assert (found.sum(axis=1) == 1).all()
    expected = (1 - 1 / mean) ** np.arange(200) * (np.arange(1, 201) < (before or 999))
    np.testing.assert_allclose(found.mean(axis=0), expected / expected.sum(), atol=0.02)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: faults.at_step(n, 7, 2 * n),
        faults.geometric,
        lambda n: faults.geometric(20.0, before=n),
    ],
)
def test_a_swept_schedule_strikes_as_each_does_alone(make):
    settings = np.array([2, 30], np.int16)
    swept = strikes(lambda *at: jax.vmap(lambda n: make(n)(*at))(settings), 20)
    for i, n in enumerate(settings.tolist()):
        np.testing.assert_array_equal(swept[..., i], strikes(make(n), 20))


def test_the_number_of_flips_can_be_swept():
    flip = lambda count: faults.flip_bits(count, bits=[31])(KEY, jnp.ones(1000))  # noqa: E731
    assert (jax.vmap(flip)(np.arange(4)) < 0).sum(axis=1).tolist() == [0, 1, 2, 3]


def make_batch():
    return {
        "x": jnp.full((400, 3), 2, jnp.bfloat16),
        "tokens": jnp.arange(800).reshape(400, 2),
        "weights": np.ones(400, np.float32),
        "epoch": jnp.array(3.0),
    }


def test_a_nan_batch_has_whole_examples_of_nan():
    batch = faults.nan_batch(0.25)(KEY, make_batch())
    struck = np.isnan(batch["weights"])
    assert struck.mean() == pytest.approx(0.25, abs=0.07)
    np.testing.assert_array_equal(np.float32(batch["x"]).T, [np.where(struck, np.nan, 2)] * 3)
    np.testing.assert_array_equal(batch["tokens"], make_batch()["tokens"])
    assert batch["epoch"] == 3


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_poisoned_batch_has_whole_examples_wrong_and_keeps_its_sharding(kind):
    mesh, clean = jax.make_mesh((8,), ("x",), axis_types=(kind,)), make_batch()
    place = lambda x: jax.device_put(x, NamedSharding(mesh, jax.P(*["x"][: x.ndim])))  # noqa: E731
    clean = jax.tree.map(place, clean)
    batch = jax.jit(faults.poison_batch(0.5, scale=8))(KEY, clean)
    for name, x in batch.items():
        assert x.dtype == clean[name].dtype
        assert x.sharding.is_equivalent_to(clean[name].sharding, x.ndim)
    batch, clean = jax.device_get([batch, clean])
    struck = batch["weights"] == 8
    assert struck.mean() == pytest.approx(0.5, abs=0.08)
    np.testing.assert_array_equal(np.float32(batch["x"]).T, [np.where(struck, 16, 2)] * 3)
    np.testing.assert_array_equal(batch["tokens"].T, np.where(struck, 799, clean["tokens"].T))


def test_poison_does_not_overflow():
    batch = faults.poison_batch(scale=1e6)(KEY, jnp.array([1, -1], jnp.float16))
    assert batch.tolist() == [65504, -65504]


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: faults.random(-1), "`norm` is -1. Pass a number 0 or more"),
        (lambda: faults.random("3"), "`norm` is '3'"),
        (lambda: faults.reset(ONES, 50), "`fraction` is 50. Pass a number from 0 to 1"),
        (lambda: faults.lose_blocks(np.nan), "`fraction` is nan"),
        (lambda: faults.reduce_precision(2.5), "whole number"),
        (lambda: faults.rollback(None), "`saved` is None"),
        (lambda: faults.at_step(0), "`steps` is 0"),
        (lambda: faults.at_step(), "`steps` is None"),
        (lambda: jax.vmap(faults.at_step)(ONES), r"`steps` is float32\[\]. Pass one whole"),
        (lambda: faults.nan_batch()(KEY, jnp.arange(3)), "no array of floats"),
        (lambda: faults.poison_batch()(KEY, [ONES, ONES[:3]]), r"lengths \[3, 4\]"),
        (lambda: faults.geometric(0.05), "`mean` is 0.05"),
        (lambda: faults.flip_bits(bits=[32])(KEY, ONES), "bits 0 to 31"),
        (lambda: faults.random(1)(KEY, jnp.arange(3)), "no floating-point arrays"),
        (lambda: faults.rollback([ONES[:2]])(KEY, [ONES]), r"saved\[0\] of float32\[2\] where"),
        (lambda: faults.rollback([ONES])(KEY, [ONES] * 2), r"nothing where that has state\[1\]"),
        (lambda: faults.lose_devices(ONES, 1), "no array on any device"),
        (lambda: faults.lose_devices(jnp.ones(2), 2), "Cannot lose 2 of the state's 1 devices"),
        (lambda: faults.lose_hosts(jnp.ones(2), [3]), r"on hosts \[0\], not on 3"),
        (lambda: jax.jit(lambda x: faults.lose_devices(x, 1)(KEY, x))(ONES), "being traced"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()
