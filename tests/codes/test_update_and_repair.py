import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stripes import assert_same_bits, awkward_shards, edit, lose, noise, recover

from perturbax import InputError, codes
from perturbax.codes import Status

BOTH = pytest.mark.parametrize("make", [codes.exact, codes.gaussian])


def make_shards(count, seed=0):
    weights = np.random.default_rng(seed).standard_normal((count, 21))
    return {
        "w": weights.astype("float32"),
        "wide": weights * 1e-9,
        "n": noise((count, 5), seed=seed),
    }


def row(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def flip(tree, index, leaf=-1, bit=30):
    """Flip one bit in row `index` of one leaf."""

    def change(array):
        array[index].reshape(-1).view(np.uint32)[-1] ^= np.uint32(1 << bit)

    leaves, structure = jax.tree.flatten(tree)
    leaves[leaf] = edit(leaves[leaf], change)
    return structure.unflatten(leaves)


def corrupt(code, shards, checksums, piece, **where):
    if piece < code.num_data:
        return flip(shards, piece, **where), checksums
    return shards, flip(checksums, piece - code.num_data, **where)


def assert_close(code, actual, expected):
    if code.exact:
        assert_same_bits(actual, expected)
    for new, old in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-4 * (old.dtype.kind == "f"))


@BOTH
def test_updated_checksums_rebuild_the_new_shards(make):
    code, old, new = make(5, 2), make_shards(5), make_shards(5, seed=1)
    new["w"] = abs(new["w"]) + 9  # Outside the range that was recorded before.
    new["w"][3, 0] = -np.inf
    checksums = code.encode(old)
    for index in range(5):
        checksums = code.update(checksums, index, code.difference(row(old, index), row(new, index)))
    assert_close(code, recover(code, new, checksums, [0, 3]), new)
    if code.exact:
        assert_same_bits(checksums, code.encode(new))


def test_update_under_jit_with_a_traced_index():
    code, old = codes.exact(8, 2), awkward_shards(8)
    new = jax.tree.map(lambda leaf: edit(leaf, lambda a: a.__setitem__(6, a[1])), old)

    @jax.jit
    def update(checksums, index, change):
        return code.update(checksums, index, change)

    before, after = (jax.tree.map(lambda leaf: leaf[6:7], tree) for tree in (old, new))
    assert_same_bits(update(code.encode(old), 6, code.difference(before, after)), code.encode(new))


@BOTH
def test_one_spare_checksum_detects_any_corrupt_piece(make):
    code, shards = make(5, 2), make_shards(5)
    checksums = code.encode(shards)
    assert code.check(shards, checksums)
    assert code.check(*lose(code, shards, checksums, [1]), lost=[1])
    for piece in (0, 2, 3, 4, 5, 6):
        for leaf in range(3):
            damaged = corrupt(code, shards, checksums, piece, leaf=leaf)
            assert not code.check(*lose(code, *damaged, [1]), lost=[1])


def test_the_exact_code_notices_every_bit():
    code, shards = codes.exact(5, 1), noise((5, 3))
    assert not any(code.check(flip(shards, 2, bit=bit), code.encode(shards)) for bit in range(32))


@pytest.mark.parametrize("scale", [1e-37, 1, 1e37])
def test_rounding_raises_no_false_alarm(scale):
    code, rng = codes.gaussian(64, 8), np.random.default_rng(0)
    shards = (scale * rng.standard_normal((64, 5000))).astype("float32")
    shards[:3] *= 5
    shards[3:, :2000] *= 1e-6  # Here the lost shards alone set the rounding.
    for array in (shards, jnp.asarray(shards)):
        checksums = code.encode(array)
        for lost in ([], [0, 1, 2], [0, 1, 2, 3, 4, 70, 71]):
            assert code.check(*lose(code, array, checksums, lost), lost=lost)


@BOTH
@pytest.mark.parametrize(("num_checksums", "lost"), [(2, []), (3, [1]), (4, [1, 6])])
def test_two_spare_checksums_locate_and_repair_any_piece(make, num_checksums, lost):
    code, shards = make(5, num_checksums), make_shards(5)
    checksums = code.encode(shards)
    repaired, info = code.repair(*lose(code, shards, checksums, lost), lost)
    assert (info.status, info.piece) == (Status.INTACT, -1)
    assert_close(code, repaired, shards)
    for piece in set(range(5 + num_checksums)) - set(lost):
        for where in ({"leaf": 0, "bit": 31}, {"leaf": 1, "bit": 22}, {"leaf": -1}):
            damaged = lose(code, *corrupt(code, shards, checksums, piece, **where), lost)
            repaired, info = code.repair(*damaged, lost)
            assert (info.status, info.piece) == (Status.REPAIRED, piece)
            assert_close(code, repaired, shards)


@BOTH
def test_repair_under_jit(make):
    code, shards = make(5, 3), jnp.asarray(make_shards(5)["w"])
    checksums, repair = code.encode(shards), jax.jit(code.repair)
    for damaged in (flip(shards, 3, bit=20), shards.at[3].set(jnp.nan)):
        repaired, info = repair(damaged, checksums)
        assert (info.status, info.piece) == (Status.REPAIRED, 3)
        assert_close(code, repaired, shards)
    assert repair(flip(flip(shards, 0), 4), checksums)[1].status == Status.CORRUPT


@BOTH
def test_two_corrupt_shards_are_not_passed_as_repaired(make):
    code, shards = make(5, 2), make_shards(5)
    checksums = code.encode(shards)
    other_leaf, other_place = flip(flip(shards, 0, leaf=0), 1, leaf=1), flip(shards, 0, leaf=1)
    other_place["w"][1, 0] += 1
    for damaged in (other_leaf, other_place):
        assert code.repair(damaged, checksums)[1] == (Status.CORRUPT, -1)


CODE, SHARDS = codes.exact(3, 2), {"w": noise((3, 6))}
SUMS, CHANGE = CODE.encode(SHARDS), CODE.difference(row(SHARDS, 0), row(SHARDS, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CODE.check(SHARDS, SUMS, [0, 1]), "takes 1 spare checksum, .* with 3 checksums"),
        (lambda: CODE.repair(SHARDS, SUMS, [0]), "takes 2 spare checksums, .* has 1"),
        (lambda: CODE.difference([1], [1, 2]), "structure changes"),
        (lambda: CODE.difference([1], [1.0]), r"shard\[0\] was int64\[\] and is now float64"),
        (lambda: CODE.update(SUMS, 3, CHANGE), "has shards 0 to 2"),
        (lambda: CODE.update(SUMS, -1, CHANGE), "`index` is .* at least 0"),
        (lambda: CODE.update(SUMS, 0, [CHANGE]), "fits other checksums"),
        (lambda: CODE.update(SUMS, 0, CODE.difference(SHARDS, SHARDS)), "no leading axis"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()
