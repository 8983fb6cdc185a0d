"""What the benchmarks share: devices, data, a scratch folder, and tables."""

import contextlib
import functools
import gzip
import logging
import os
import platform
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from scipy import stats

import perturbax as px
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor

NEVER = 10**9  # As an interval.


def start():
    """Eight CPU devices, unless there are accelerators. Returns a mesh of all devices."""
    jax.config.update("jax_num_cpu_devices", 8)
    logging.disable(logging.WARNING)
    devices = jax.devices()
    print(
        f"{len(devices)} x {devices[0].device_kind} on {os.cpu_count()} {platform.machine()} cores,"
        f" JAX {jax.__version__}, Orbax {ocp.__version__}\n"
    )
    return Mesh(np.array(devices), ("devices",))


def shakespeare():
    folder = os.environ.get("PERTURBAX_DATA")
    if not folder:
        raise SystemExit(
            "Set PERTURBAX_DATA to a folder with tinyshakespeare/input.txt.gz: the file "
            "data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn, gzipped."
        )
    return gzip.decompress(Path(folder, "tinyshakespeare", "input.txt.gz").read_bytes()).decode()


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="perturbax-benchmark-") as folder:
        yield Path(folder)


def run_ranks(size, main, *arguments):
    """Run `main` in a job of `size` new processes, and print what they do."""
    with scratch() as folder:
        launch = forked(log := folder / "log", main, *arguments)
        status = Supervisor(launch, size, print, "abort", hang_timeout=600).run()
        print(
            *(
                x
                for x in log.read_text().splitlines()
                if "peer ranks" not in x and "[Gloo]" not in x
            ),
            sep="\n",
            flush=True,
        )
    if status:
        raise SystemExit(status)


def join_on_cpu():
    """Make this process a host with one CPU device. Returns a mesh of all hosts."""
    jax.config.update("jax_platforms", "cpu")
    logging.disable(logging.WARNING)
    px.initialize()
    return Mesh(np.array(jax.devices()), ("devices",))


def normal(mesh, rows, seed):
    """Random `[rows, 1024]` values, split over the mesh by rows."""
    rng = np.random.default_rng([seed, jax.process_index()])
    own = rng.standard_normal((rows // jax.process_count(), 1024), np.float32)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, jax.P("devices")), own)


def make_state(mesh, megabytes, num_leaves):
    rows = megabytes * 2**8 // num_leaves // mesh.size * mesh.size
    return {f"layer{n}": normal(mesh, rows, n) for n in range(num_leaves)}


@functools.partial(jax.jit, donate_argnums=0)
def nudge(x, step):
    """Move every value, each block by an amount that changes from step to step."""
    rows = jax.lax.broadcasted_iota(np.float32, x.shape, 0)
    return x + 1e-3 * ((x * 977.0) % 1 - 0.5) * (1 + (rows * 0.618 * (step + 1)) % 1)


def advance(state, step):
    return jax.block_until_ready(jax.tree.map(lambda x: nudge(x, step), state))


def seconds(*calls):
    """How long the calls take, one after another, until their results are ready."""
    begin = time.perf_counter()
    for call in calls:
        jax.block_until_ready(call())
    return time.perf_counter() - begin


def slowest(*calls):
    """`seconds` of the slowest rank, with all starting together."""
    multihost_utils.sync_global_devices("start")
    return float(multihost_utils.process_allgather(seconds(*calls)).max())


def interval(values):
    """The mean, and the half-width of its 95% interval."""
    return np.mean(values), stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)


def table(header, rows):
    """Print a Markdown table, a row as soon as it is known."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
