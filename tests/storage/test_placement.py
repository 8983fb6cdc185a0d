"""Any `tolerate` hosts can die, in jobs far larger than the tests can start."""

import itertools

import hypothesis
import hypothesis.strategies as st

from perturbax.storage._placement import Placement, _groups
from perturbax.storage._schema import StoredLeaf


def placement(hosts, tolerate, group_size):
    n = len(hosts)
    leaf = StoredLeaf("w", (n, 4096), "float32", "jax", False, (n, 4096), "float32", (n, 1))
    keepers = [[[rank] for rank in range(n)]]
    return Placement(hosts, tolerate, _groups(hosts, tolerate, group_size), [leaf], keepers)


@hypothesis.given(
    counts=st.lists(st.integers(1, 3), min_size=4, max_size=11),
    tolerate=st.integers(1, 3),
    group_size=st.integers(2, 8),
)
def test_every_stripe_outlives_any_tolerated_loss(counts, tolerate, group_size):
    hosts = [f"h{h}" for h, count in enumerate(counts) for _ in range(count)]
    plan = placement(hosts, tolerate, group_size)
    for dead in itertools.combinations(set(hosts), tolerate):
        alive = {rank for rank, host in enumerate(hosts) if host not in dead}
        assert all(len(stripe.lost(alive)) <= tolerate for stripe in plan.stripes)
        assert plan.survey(alive)[1] == []
    for rank in range(len(hosts)):
        own = [
            (p.index, s.length)
            for s in plan.stripes
            for p in s.data
            if p.rank == rank and not p.blank
        ]
        assert sorted(index for index, _ in own) == list(range(len(own)))
        assert sum(length for _, length in own) >= 4 * 4096


@hypothesis.given(n=st.integers(4, 16), m=st.integers(1, 3), num_groups=st.integers(1, 4))
def test_balanced_shards_cost_what_the_code_must(n, m, num_groups):
    plan = placement([f"h{h}" for h in range(n * num_groups)], m, n)
    total = sum(map(plan.file_size, range(n * num_groups)))
    assert 1 <= total / (plan.leaves[0].nbytes() * n / (n - m)) < 1.01
