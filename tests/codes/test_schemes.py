import itertools
from math import comb

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stripes import assert_same_bits, awkward_shards, exact_kinds, noise, patterns

from perturbax import InputError, codes
from perturbax.codes.stripes import Piece, Stripes, group_members

SCHEMES = [codes.mirroring(3), codes.ring(2), codes.ring(7), codes.pairs(6)] + [
    scheme
    for rotated in (False, True)
    for scheme in (
        codes.checksum(4, rotated=rotated),
        codes.grouped_checksum(6, 3, rotated=rotated),
        codes.grouped_checksum(7, 3, rotated=rotated),
        codes.weighted_checksum(5, 3, rotated=rotated),
        codes.grouped_weighted_checksum(7, 4, 2, rotated=rotated),
    )
]
EACH = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def total(scheme):
    return scheme.num_hosts + scheme.num_holders


def without(entries, lost):
    return [None if host in lost else entry for host, entry in enumerate(entries)]


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@EACH
def test_probabilities_match_enumeration(scheme):
    for count in range(total(scheme) + 1):
        sets = list(itertools.combinations(range(total(scheme)), count))
        assert scheme.survival_probability(count) == sum(map(scheme.survives, sets)) / len(sets)


@pytest.mark.parametrize("k", range(7))
def test_probabilities_match_the_papers_formulas(k):
    n, g, s = 120, 8, 15
    apart = comb(n - k, k) + (comb(n - k - 1, k - 1) if k else 0)
    for scheme, expected in [
        (codes.mirroring(n), comb(n, k) * 2**k / comb(2 * n, k)),
        (codes.ring(n), apart / comb(n, k)),
        (codes.pairs(n), comb(n // 2, k) * 2**k / comb(n, k)),
        (codes.checksum(n), k <= 1),
        (codes.grouped_checksum(n, s), comb(g, k) * (s + 1) ** k / comb(g * (s + 1), k)),
        (codes.weighted_checksum(n, 5), k <= 5),
    ]:
        assert scheme.survival_probability(k) == expected


def test_which_hosts_protect_each_other():
    grouped = codes.grouped_weighted_checksum(6, 3, 2)
    groups = [{0, 1, 2, 6, 7}, {3, 4, 5, 8, 9}]
    for lost in patterns(10, 5):
        assert grouped.survives(lost) == all(len(group & set(lost)) <= 2 for group in groups)
    for a, b in itertools.combinations(range(6), 2):
        assert codes.ring(6).survives([a, b]) == (b - a not in (1, 5))
        assert codes.pairs(6).survives([a, b]) == (a // 2 != b // 2)
        assert codes.mirroring(3).survives([a, b]) == (b != a + 3)


@pytest.mark.parametrize("num_groups", [1, 2, 3, 7])
def test_groups_are_consecutive_or_strided(num_groups):
    for num_hosts in range(16):
        hosts = np.arange(num_hosts)
        for index, consecutive in enumerate(np.array_split(hosts, num_groups)):
            assert list(group_members(index, num_groups, num_hosts)) == consecutive.tolist()
            strided = group_members(index, num_groups, num_hosts, strided=True)
            assert list(strided) == hosts[index::num_groups].tolist()


def test_stripes_take_any_host_numbers():
    (stripe,) = Stripes(codes.exact(2, 1), ((5, -1, -2),), rotated=False).all
    assert stripe.data == (Piece(0, 5, 0), Piece(1, -1, 0))
    assert stripe.checksums == (Piece(2, -2, 0),)
    assert stripe.losses({-1, -2, 0}) == (1, 2)


@EACH
def test_unequal_shards_decode_exactly_when_survivable(scheme):
    shards = [{"w": noise((host * 7 % 11, 3), "uint8", host)} for host in range(scheme.num_hosts)]
    checksums = scheme.encode(shards)
    assert list(map(nbytes, checksums)) == scheme.checksum_bytes(list(map(nbytes, shards)))
    for lost in patterns(total(scheme), 4):
        damaged = without(shards, lost), without(checksums, lost), lost
        if scheme.survives(lost):
            assert_same_bits(scheme.decode(*damaged), shards)
        else:
            with pytest.raises(codes.TooManyLossesError, match="can rebuild at most"):
                scheme.decode(*damaged)


@EACH
def test_memory_overhead_is_what_encoding_takes(scheme):
    shards = list(noise((scheme.num_hosts, 360)))
    assert nbytes(scheme.encode(shards)) / nbytes(shards) == scheme.memory_overhead


def test_rotation_spreads_the_cost_evenly():
    scheme = codes.weighted_checksum(10, 2, rotated=True)
    assert (scheme.num_holders, scheme.checksum_bytes([1280] * 10)) == (0, [320] * 10)
    assert codes.weighted_checksum(8, 2).checksum_bytes([1280] * 8) == [0] * 8 + [1280] * 2


def test_every_kind_of_leaf():
    scheme = codes.weighted_checksum(3, 2, rotated=True)
    stacked = awkward_shards(3) | exact_kinds(3)
    shards = [jax.tree.map(lambda leaf, h=host: leaf[h], stacked) for host in range(3)]
    for host, shard in enumerate(shards):
        shard |= {"numbers": (2**40 + host, 0.1 * host, host > 1, 1j), "weak": jnp.full(2, 1.5)}
    assert_same_bits(scheme.decode(without(shards, [0, 2]), scheme.encode(shards), [0, 2]), shards)


@pytest.mark.parametrize("rotated", [False, True])
def test_gaussian_keeps_small_leaves_apart_from_large_ones(rotated):
    scheme = codes.weighted_checksum(6, 2, rotated=rotated, code=codes.gaussian)
    rng = np.random.default_rng(0)
    shards = [
        {"large": 1e9 * rng.random(40 - 5 * h), "small": 1e-9 * rng.random(9 + h), "step": h}
        for h in range(6)
    ]
    rebuilt = scheme.decode(without(shards, [1, 4]), scheme.encode(shards), [1, 4])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), rebuilt, shards)


def test_a_plain_checksum_has_equal_weights():
    assert len(set(codes.checksum(5, code=codes.gaussian).code.matrix.flat)) == 1


@pytest.mark.parametrize("make", [codes.exact, codes.gaussian])
def test_replicated_leaves_are_encoded_once(make):
    scheme, table = codes.weighted_checksum(2, 2, code=make), noise((4000,), "float32")
    shards = [{"table": table, "own": np.arange(host)} for host in range(2)]
    checksums = scheme.encode(shards, replicated={"table": True, "own": False})
    assert nbytes(checksums) < 1.01 * scheme.memory_overhead * table.nbytes
    assert_same_bits(scheme.decode([None, None], checksums, [0, 1]), shards)


RING, SHARDS = codes.ring(3), [[np.arange(3)], [np.arange(4)], [np.arange(5)]]
HELD, CAUCHY = RING.encode(SHARDS), codes.weighted_checksum(40, 5, code=codes.cauchy)
ONES = [np.ones(2, "float32")] * 40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: codes.ring(1), "`num_hosts` is .* at least 2"),
        (lambda: codes.mirroring(10**9), "at most 65,536 compute hosts"),
        (lambda: codes.pairs(5), "5 hosts cannot be paired"),
        (lambda: codes.grouped_checksum(4, 0), "`group_size` is .* whole number"),
        (lambda: codes.weighted_checksum(2, 2, rotated=True), "at least 3 hosts in every group"),
        (lambda: codes.checksum(3, code=codes.exact(3, 1)), "the scheme chooses the sizes"),
        (lambda: group_members(3, 3, 7), "groups are numbered 0 to 2"),
        (lambda: group_members(-1, 3, 7), "`index` is -1"),
        (lambda: group_members(0, 0, 7), "`num_groups` is 0"),
        (lambda: RING.survives([3]), "numbered 0 to 2"),
        (lambda: RING.survival_probability(4), "only 3 hosts"),
        (lambda: RING.checksum_bytes([1]), "list of 3 entries"),
        (lambda: RING.encode({"w": 1}), "list of 3 entries"),
        (lambda: RING.encode([[1], [1], (1,)]), r"shards\[2\] is a .* every shard must be"),
        (lambda: RING.encode([1, 1, 1.0]), r"shards\[2\] is float64, unlike shards\[0\]"),
        (lambda: RING.encode(SHARDS, replicated=True), r"shards\[1\]\[0\] differs"),
        (lambda: RING.encode(SHARDS, replicated={"w": True}), "must be a prefix"),
        (lambda: jax.jit(RING.encode)(SHARDS), "use `on_mesh`"),
        (lambda: RING.decode(SHARDS[::-1], HELD, [1]), r"is int64\[5\], but was int64\[3\]"),
        (lambda: RING.decode(SHARDS, HELD[::-1], [1]), r"checksums\[0\] is not what"),
        (lambda: RING.decode(SHARDS, without(HELD, [2]), [1]), "list the host in `lost`"),
        (lambda: CAUCHY.decode(ONES, CAUCHY.encode(ONES), range(5, 10)), "no digit of a float32"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()
