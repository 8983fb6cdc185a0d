import hashlib
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from stripes import (
    assert_same_bits,
    awkward_shards,
    exact_kinds,
    is_key,
    noise,
    patterns,
    recover,
    spoil,
    to_numpy,
)

from perturbax import InputError, codes


def parts(code, words):
    padded = np.pad(words, ((0, 0), (0, -words.shape[1] % code.num_parts)))
    return padded.reshape(len(words) * code.num_parts, -1)


def matmul_checksums(code, words):
    return (code.matrix @ parts(code, words)).reshape(code.num_checksums, -1)


def test_every_loss_pattern_at_8_plus_2():
    code, shards = codes.exact(8, 2), awkward_shards(8)
    checksums = code.encode(shards)
    for lost in patterns(10, 2):
        assert_same_bits(recover(code, shards, checksums, lost), shards)


@pytest.mark.slow
def test_every_loss_pattern_at_11_plus_5():
    code, shards = codes.exact(11, 5), awkward_shards(11)
    checksums, decode = code.encode(shards), jax.jit(jax.vmap(code.decode))

    def copies(leaf, gone):
        batch = np.stack([to_numpy(leaf)] * len(gone))
        batch[gone] = 7
        return jax.random.wrap_key_data(batch) if is_key(leaf) else batch

    for size in range(1, 6):
        group = list(itertools.combinations(range(16), size))
        gone = np.array([np.isin(range(16), lost) for lost in group])
        rebuilt = decode(
            {name: copies(leaf, gone[:, :11]) for name, leaf in shards.items()},
            {name: copies(leaf, gone[:, 11:]) for name, leaf in checksums.items()},
            jax.tree.map(lambda *arrays: np.stack(arrays), *map(code.plan, group)),
        )
        for name, leaf in shards.items():
            assert to_numpy(rebuilt[name]).tobytes() == to_numpy(leaf).tobytes() * len(group)


def test_sampled_loss_patterns_at_64_plus_8():
    code, shards, rng = codes.exact(64, 8), awkward_shards(64), np.random.default_rng(0)
    checksums = code.encode(shards)
    for lost in [range(8), range(64, 72), *(rng.choice(72, 8, replace=False) for _ in range(100))]:
        assert_same_bits(recover(code, shards, checksums, lost), shards)


@pytest.mark.parametrize("make", [codes.exact, codes.gaussian])
def test_every_kind_of_leaf(make):
    code, shards = make(3, 2), exact_kinds(3)
    if code.exact:
        shards["complex"] = jnp.asarray(noise((3, 4), "complex64"))
        shards["float64"] = noise((3, 4), "float64")
    checksums = code.encode(shards)
    assert {len(leaf) for leaf in jax.tree.leaves(checksums)} == {2}
    for lost in ([0, 2], [1, 3]):
        assert_same_bits(recover(code, shards, checksums, lost), shards)


@jax.numpy_dtype_promotion("standard")  # As Flax and Optax need.
def test_containers_of_real_training_states(nnx):
    weights = {"w": np.ones((2, 2), np.float32), "frozen": np.ones(2, np.float32)}
    adam = optax.masked(optax.inject_hyperparams(optax.adam)(0.1), {"w": True, "frozen": False})
    state = [
        nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))),
        TrainState.create(apply_fn=None, params=weights, tx=optax.MultiSteps(adam, 2)),
        optax.adafactor(0.1).init(weights),
    ]
    code = codes.exact(3, 2)
    shards = jax.tree.map(lambda x: noise((3, *np.shape(x)), np.asarray(x).dtype), state)
    assert_same_bits(recover(code, shards, code.encode(shards), [0, 1]), shards)


def test_64_bit_leaves_on_a_device():
    with jax.enable_x64():
        code, shards = codes.exact(3, 2), jnp.asarray(noise((3, 1601), "float64"))
        assert_same_bits(recover(code, shards, code.encode(shards), [0, 1]), shards)


@hypothesis.given(
    num_data=st.integers(1, 20),
    num_checksums=st.integers(1, 6),
    size=st.sampled_from([0, 1, 5, 64, 200_003]),
    seed=st.integers(0, 2**40),
    data=st.data(),
)
def test_numpy_words_follow_the_matrices(num_data, num_checksums, size, seed, data):
    code, words = codes.exact(num_data, num_checksums, seed=seed), noise((num_data, size))
    piece = st.integers(0, num_data + num_checksums - 1)
    lost = data.draw(st.sets(piece, max_size=num_checksums))
    checksums = code.encode(words)
    assert isinstance(checksums, np.ndarray)
    assert_same_bits(recover(code, words, checksums, lost), words)
    if 0 < size < 100:
        assert_same_bits(checksums, matmul_checksums(code, words))
        weights, sources = code.decoding_matrix(lost)
        assert len(sources) == num_data and lost.isdisjoint(sources)
        stripe = np.vstack([parts(code, words), parts(code, checksums)])
        pieces = stripe.reshape(num_data + num_checksums, code.num_parts, -1)
        expected = pieces[sorted(i for i in lost if i < num_data)].reshape(-1, stripe.shape[1])
        assert_same_bits(weights @ np.vstack(pieces[list(sources)]), expected)


@pytest.mark.parametrize(
    ("num_data", "num_checksums", "size"),
    [(1, 3, 2000), (3, 2, 3 * 2**14), (8, 2, 140_001), (11, 5, 70_001)],
)
def test_tuned_kernels_match_the_plain_matmul(num_data, num_checksums, size):
    code, words = codes.exact(num_data, num_checksums), noise((num_data, size))
    shards = jnp.asarray(words.view(np.float32))
    checksums = code.encode(shards)
    np.testing.assert_array_equal(checksums, matmul_checksums(code, words))
    for lost in ([num_data - 1, num_data], [0, 1]):
        assert_same_bits(recover(code, shards, checksums, lost), shards)


def test_donated_shards_are_decoded_in_place():
    code, shards = codes.exact(8, 2), jax.ShapeDtypeStruct((8, 1001, 1001), jnp.float32)
    decode = jax.jit(code.decode, donate_argnums=0)
    compiled = decode.lower(
        shards, jax.eval_shape(code.encode, shards), code.plan([1, 2])
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1001 * 1001 * 4 / 2


@pytest.mark.parametrize("make", [codes.exact, codes.gaussian])
def test_patterns_of_one_size_share_a_compilation(make, caplog):
    code, shards, traces = make(3, 2), jnp.ones((3, 17), int), []
    checksums = code.encode(shards)

    @jax.jit
    def decode(plan):
        traces.append(plan)
        return code.decode(shards, checksums, plan)

    with jax.log_compiles():
        for lost in ([0, 1], [1, 2], [2, 3], [3, 4]):
            code.decode(shards, checksums, lost)
    assert sum(record.message.startswith("Compiling") for record in caplog.records) == 1
    for lost in ([0, 1], [2, 3], [3, 4]):
        np.testing.assert_array_equal(decode(code.plan(lost)), shards)
    assert len(traces) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_memory_kinds_and_weak_types_survive(axis_type):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (axis_type,) * 2)
    code, numbers = codes.exact(4, 2), np.arange(32, dtype=np.int32).reshape(4, 8)
    shards = {
        "sharded": jax.device_put(numbers, NamedSharding(mesh, P("x", "y"))),
        "pinned": jax.device_put(numbers, NamedSharding(mesh, P(), memory_kind="pinned_host")),
        "weak": jax.device_put(jnp.full(4, 7), NamedSharding(mesh, P("x"))),
    }
    rebuilt = code.decode(shards, code.encode(shards), [1, 2])
    assert_same_bits(rebuilt, shards)
    assert all(rebuilt[name].sharding == leaf.sharding for name, leaf in shards.items())
    with jax.set_mesh(mesh):
        del shards["pinned"]
        rebuilt = jax.jit(lambda s: code.decode(s, code.encode(s), [1, 2]))(shards)
    assert_same_bits(rebuilt, shards)
    assert jax.tree.map(jax.typeof, rebuilt) == jax.tree.map(jax.typeof, shards)


@jax.numpy_dtype_promotion("standard")  # As Optax needs.
def test_adamw_continues_bit_for_bit():
    code, optimizer = codes.exact(8, 2), optax.adamw(1e-2)

    @jax.jit
    @jax.vmap
    def step(state):
        weights, moments, key = state
        key, draw = jax.random.split(key)
        x = jax.random.uniform(draw, (4, 13)) - 0.5
        gradient = jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w) - x[:, 0]) ** 2))(weights)
        updates, moments = optimizer.update(gradient, moments, weights)
        return optax.apply_updates(weights, updates), moments, key

    def train(state):
        for _ in range(20):
            state = step(state)
        return state

    start = jnp.zeros((8, 13))
    state = train((start, jax.vmap(optimizer.init)(start), awkward_shards(8)["key"]))
    assert_same_bits(train(recover(code, state, code.encode(state), [2, 5])), train(state))


@pytest.mark.parametrize(
    ("code", "digest"),
    [
        (codes.exact(8, 2), "005c193218ade4e6"),
        (codes.exact(64, 8, seed=1), "a159bfc2b9338ae8"),
        (codes.gaussian(15, 5), "b18f331c094252fd"),
        (codes.gaussian(64, 8, seed=1), "82c47ee8569d2080"),
    ],
    ids=str,
)
def test_matrices_never_change(code, digest):
    """Stored checksums depend on these matrices. A new construction needs a new name."""
    data = code.matrix.astype("<f8").tobytes()
    assert hashlib.sha256(data).hexdigest()[:16] == digest


def test_the_seed_chooses_the_matrix():
    assert not np.array_equal(codes.exact(8, 2).matrix, codes.exact(8, 2, seed=1).matrix)
    assert set(codes.exact(8, 2).matrix.flat) == {0, 1}


def test_too_many_losses_name_the_limit():
    code, shards = codes.exact(8, 2), noise((8, 4))
    with pytest.raises(codes.TooManyLossesError, match=r"3 pieces are lost.*at most 2"):
        code.decode(shards, code.encode(shards), [0, 1, 9])
    assert_same_bits(code.decode(spoil(shards, [1]), code.encode(shards), [1, 1, 1]), shards)


CODE, SHARDS = codes.exact(3, 2), {"w": noise((3, 6))}
SUMS, WIDE = CODE.encode(SHARDS), np.array([0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: codes.exact(0, 2), "`num_data` is .* at least 1"),
        (lambda: codes.exact(3, 1.5), "`num_checksums` is .* whole number"),
        (lambda: codes.gaussian(3, 1, seed=-1), "`seed` is .* whole number"),
        (lambda: codes.exact(10**9, 2), "at most 256 shards and checksums"),
        (lambda: CODE.encode({"w": np.ones(4)}), r"shards\['w'\] has shape \(4,\).*axis of 3"),
        (lambda: CODE.encode({"step": 1}), r"shards\['step'\] has shape \(\)"),
        (lambda: CODE.encode(["text"]), r"shards\[0\] is a str"),
        (lambda: CODE.decode(SHARDS, SUMS, [5]), r"holds \[5\].*numbered 0 to 4"),
        (lambda: CODE.decode(SHARDS, SUMS, [-1]), r"holds \[-1\]"),
        (lambda: CODE.decode(SHARDS, SUMS, 1), "must list indices"),
        (lambda: CODE.decode(SHARDS, SUMS, [True, False]), "Convert a mask"),
        (lambda: CODE.decode(SHARDS, SUMS, np.ones(3, bool)), "Convert a mask"),
        (lambda: jax.jit(CODE.decode)(SHARDS, SUMS, jnp.array([1])), "must be concrete"),
        (lambda: jax.jit(CODE.decode)(WIDE, CODE.encode(WIDE), CODE.plan([0])), "another width"),
        (
            lambda: jax.jit(lambda sums: CODE.decode(WIDE, sums, [0]))(CODE.encode(WIDE)),
            "would narrow a NumPy float64",
        ),
        (lambda: CODE.decode(SHARDS, [SUMS], [0]), "belong to another tree"),
        (lambda: CODE.decode({"w": noise((3, 9))}, SUMS, [0]), r"\[2, 9\], not uint32\[2, 6\]"),
        (lambda: CODE.decode(SHARDS, SUMS, codes.exact(3, 2, seed=1).plan([0])), "plan is for"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()
