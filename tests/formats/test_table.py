"""Lists of ranks come back as they were, and regular ones are stored as a rule."""

import hypothesis
import hypothesis.strategies as st
import numpy as np

from perturbax.formats import Table


@hypothesis.given(st.lists(st.integers(0, 5), min_size=1, max_size=24))
def test_any_list_comes_back(values):
    table = Table.of(np.array(values))
    assert table.values.tolist() == values
    assert table.is_below(max(values) + 1) and not table.is_below(max(values))


@hypothesis.given(order=st.permutations(range(3)), per_host=st.sampled_from([1, 4, 8]))
def test_a_mesh_of_any_size_takes_a_few_numbers(order, per_host):
    ranks = (np.arange(2**15) // per_host).reshape(64, 32, 16).transpose(order)
    table = Table.of(ranks)
    assert len(table.starts) == 1 and len(table.steps) <= 4
    np.testing.assert_array_equal(table.values, ranks.ravel())
