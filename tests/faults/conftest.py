import jax
import pytest


@pytest.fixture(autouse=True)
def unoptimised():
    """These tests compile many tiny programs. Those in `experiments` run faults optimised."""
    name = "jax_disable_most_optimizations"
    before = jax.config.values[name]
    jax.config.update(name, True)
    yield
    jax.config.update(name, before)
