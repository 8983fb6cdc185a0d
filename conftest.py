"""Settings for the tests and the doctests: eight CPU devices and JAX's strictest rules."""

import os
from pathlib import Path

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# The first example of a property pays for compilation, hence no deadline.
hypothesis.settings.register_profile(
    "seeded", deadline=None, derandomize=True, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

pytest_plugins = ["time_limit"]

QUICK = {"catalog", "checkpointer", "cli", "cluster", "faults", "formats", "health", "layout"}
QUICK |= {"manager", "recovery", "snapshots", "tests"}

# The search for doctests imports every module; these must be imported only by their own tests.
collect_ignore = ["perturbax/models/nnx_transformer.py", "tests/manager/worker.py"]


@pytest.fixture(autouse=True)
def optimisation(request):
    """Tests that are about files or logic, and not about arithmetic, compile a third faster."""
    quick = request.path.parent.name in QUICK
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(scope="session")
def nnx():
    """Flax NNX. It uses private names of JAX, whose newest release can therefore break it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets."""
    folder = os.environ.get("PERTURBAX_DATA")
    if not folder:
        pytest.skip("Set PERTURBAX_DATA to the folder of data sets.")
    return Path(folder)
