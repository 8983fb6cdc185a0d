"""Parts that are fetched together get the bytes that they would get alone."""

import hypothesis
import numpy as np
from hypothesis import strategies as st

from perturbax.cluster import Fetch
from perturbax.cluster._runs import fetch_in_runs

DATA = np.random.default_rng(0).integers(256, size=(2, 2**23), dtype=np.uint8)


class FakeLink:
    num_requests = 0

    def fetch(self, parts):
        for rank, _, offset, out in parts:
            out[:] = DATA[rank, offset : offset + len(out)]
            self.num_requests += 1


def fetch(steps):
    """Each step is a rank, the gap after the part before, and a size. Counts the requests."""
    link, parts, end = FakeLink(), [], 0
    for rank, gap, size in steps:
        parts.append(Fetch(rank, "file", start := max(end + gap, 0), np.zeros(size, np.uint8)))
        end = start + size
    fetch_in_runs(link, iter(parts))
    for rank, _, offset, out in parts:
        np.testing.assert_array_equal(out, DATA[rank, offset : offset + len(out)])
    return link.num_requests


gaps, sizes = st.sampled_from([0, 0, 15, 64, -8]), st.sampled_from([1, 1000, 2**16, 2**16 + 1])


@hypothesis.given(st.lists(st.tuples(st.integers(0, 1), gaps, sizes), max_size=100))
def test_every_part_gets_its_bytes(steps):
    assert fetch(steps) <= len(steps)


def test_small_neighbours_share_requests_and_large_ones_do_not():
    assert fetch([(0, 8, 1016)] * 4096) == 16
    assert fetch([(0, 0, 2**17)] * 8) == 8
