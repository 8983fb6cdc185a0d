"""What a rank pays in a job of 64, 512 and 4,096 hosts of 8 devices, with 1,000 leaves."""

from typing import NamedTuple

import jax
import pytest
from simulated_job import Cost, Simulation

pytestmark = pytest.mark.slow

SIZES = 64, 512, 4096
TRACED = 64, 4096  # Tracing is slow, so memory is compared between the ends of the range.
PHASES = "patch", "snapshot", "clean-up", "survivor", "replacement", "full"
LATENCY = 0.02


class Run(NamedTuple):
    first: dict[str, Cost]  # Rank 0's, by phase.
    ordinary: dict[str, Cost]
    largest: dict[str, int]


@pytest.fixture(scope="module")
def runs():
    """Each run also checks every byte that is served or recovered."""
    jax.config.update("jax_disable_most_optimizations", True)
    found = {}
    for size in SIZES:
        with Simulation(size, num_patches=1) as simulation:
            assert len(jax.tree.leaves(simulation.state.tree)) == 1000
            first, ordinary = simulation.lead(), simulation.follow(trace=size in TRACED)
            found[size] = Run(first, ordinary, simulation.largest())
    return found


@pytest.mark.parametrize("measure", ["bytes", "requests"])
@pytest.mark.parametrize("phase", PHASES)
def test_an_ordinary_rank_pays_the_same_in_any_job(runs, phase, measure):
    values = [getattr(run.ordinary[phase], measure).total() for run in runs.values()]
    assert 0 < max(values) <= 2 * min(values), values


@pytest.mark.parametrize("phase", PHASES)
def test_an_ordinary_rank_needs_the_same_memory_in_any_job(runs, phase):
    small, large = (runs[size].ordinary[phase] for size in TRACED)
    assert 0 < large.peak <= 2 * small.peak
    # What it held before must not hide growth. The timing of threads decides how much of what it
    # writes is in flight at once.
    assert large.rise <= 2 * max(small.rise, small.bytes["store"] // 2, 2**16)


@pytest.mark.parametrize(
    "kind", ["record", "full index", "rank index", "patch header", "snapshot header", "broadcast"]
)
def test_no_description_is_large(runs, kind):
    assert all(0 < run.largest[kind] <= 5e6 for run in runs.values())


@pytest.mark.parametrize("phase", ["patch", "snapshot", "clean-up", "choice", "recovery"])
def test_rank_0_makes_no_request_for_each_rank(runs, phase):
    assert len({run.first[phase].requests.total() for run in runs.values()}) == 1


def test_rank_0_makes_one_request_for_each_rank_in_a_full_checkpoint(runs):
    for size, run in runs.items():
        assert run.first["full"].requests.total() <= size + 100


@pytest.mark.parametrize(("phases", "seconds"), [(["patch"], 1), (["full", "clean-up"], 6)])
def test_rank_0_waits_for_few_requests_in_a_commit(runs, phases, seconds):
    """A commit may take 10 s, so this leaves it time to compute."""
    for run in runs.values():
        assert LATENCY * sum(run.first[phase].in_sequence for phase in phases) < seconds
