"""Any `tolerate` hosts can die, in jobs far larger than the tests can start."""

import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np

from perturbax.formats import Holders, Schema, StoredLeaf, Table
from perturbax.snapshots import Placement, make_rule

SHARD = 4 * 4096


def placement(hosts, tolerate, group_size, replicas=1):
    """Of one leaf with a row for each `replicas` ranks."""
    n = len(hosts) // replicas
    leaf = StoredLeaf("w", (n, 4096), "float32", "jax", False, (n, 4096), "float32", (n, 1))
    holders = Holders.of(np.arange(len(hosts)).reshape(n, replicas))
    schema = Schema(len(hosts), (holders,), (leaf,))
    return Placement(make_rule(schema, {}, Table.of(np.array(hosts)), tolerate, group_size))


@hypothesis.given(
    counts=st.lists(st.integers(1, 3), min_size=4, max_size=11),
    tolerate=st.integers(1, 3),
    group_size=st.integers(2, 8),
)
def test_every_stripe_outlives_any_tolerated_loss(counts, tolerate, group_size):
    hosts = [h for h, count in enumerate(counts) for _ in range(count)]
    placed = placement(hosts, tolerate, group_size)
    for dead in itertools.combinations(set(hosts), tolerate):
        absent = {rank for rank, host in enumerate(hosts) if host in dead}
        for sized in (sized for rank in absent for sized in placed.stripes(rank)):
            assert len(sized.stripe.losses(absent | {~rank for rank in absent})) <= tolerate
        assert placed.loss(absent) == (True, 0)
    for rank in range(len(hosts)):
        pieces = ((p, s.length) for s in placed.stripes(rank) for p in s.stripe.data)
        own = [(piece.number, length) for piece, length in pieces if piece.host == rank]
        assert sorted(number for number, _ in own) == list(range(len(own)))
        assert sum(length for _, length in own) >= SHARD


@hypothesis.given(n=st.integers(4, 16), m=st.integers(1, 3), num_groups=st.integers(1, 4))
def test_balanced_shards_cost_what_the_code_must(n, m, num_groups):
    placed = placement(range(n * num_groups), m, n)
    total = sum(map(placed.body_size, range(n * num_groups)))
    assert 1 <= total / (SHARD * n * num_groups * n / (n - m)) < 1.01


def test_one_death_too_many_loses_the_shards_of_that_group_alone():
    placed = placement(range(16), 1, 8)  # The even hosts are one group, and the odd another.
    assert placed.loss({0, 1}) == (True, 0)
    assert placed.loss({0, 2}) == (False, 2 * SHARD)
    assert placed.loss({0, 1, 2}) == (True, 2 * SHARD)


def test_a_replicated_shard_has_copies_near_every_holder_and_no_checksums():
    placed = placement(range(64), 2, 8, replicas=64)
    spans = placed.keepers((0, 0))
    assert spans.shape == (8, 3) and (spans // 8 == np.arange(8)[:, None]).all()
    assert sum(map(placed.body_size, range(64))) == 24 * SHARD
    assert placed.loss(set(spans.ravel().tolist()[1:])) == (False, 0)
    assert placed.loss(set(spans.ravel().tolist())) == (False, SHARD)
