"""What the benchmarks share: devices, data, a scratch folder, and tables."""

import contextlib
import ctypes
import functools
import gc
import gzip
import logging
import os
import platform
import sys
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

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from runs import Killed as Killed  # So that a measurement ends without one more save.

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
def scratch(parent=None):
    with tempfile.TemporaryDirectory(prefix="perturbax-benchmark-", dir=parent) as folder:
        yield Path(folder)


def run_ranks(size, main, *arguments):
    """Run `main` in a job of `size` new processes, and print what they do."""
    with scratch() as folder:
        launch = forked(log := folder / "log", main, *arguments)
        status = Supervisor(launch, size, print, "abort", hang_timeout=600).run()
        for line in log.read_text().splitlines():
            if line.strip() and "peer ranks" not in line and "[Gloo]" not in line:
                print(line, flush=True)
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


def adam_template(mesh, megabytes, num_leaves):
    """Parameters of six shapes and Adam's two moments, split over the mesh by rows."""
    unit = megabytes * 2**8 / num_leaves / 3.5 / mesh.size
    heights = [max(round(unit * (1 + n % 6)), 1) * mesh.size for n in range(num_leaves // 3)]
    sharding = NamedSharding(mesh, jax.P("devices"))
    shapes = [jax.ShapeDtypeStruct((rows, 1024), np.float32, sharding=sharding) for rows in heights]
    return {part: {f"layer{n}": x for n, x in enumerate(shapes)} for part in ("params", "mu", "nu")}


def make_adam_state(mesh, megabytes, num_leaves):
    state = {
        part: {name: normal(mesh, len(x), n) for n, (name, x) in enumerate(shapes.items())}
        for part, shapes in adam_template(mesh, megabytes, num_leaves).items()
    }
    for name, x in state["nu"].items():
        state["nu"][name] = 1 + x * x
    return advance(state, 0)


class PeakMemory:
    """How far this process's resident size rises from now on."""

    def __init__(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(
            0
        )  # Or else memory that is free but resident would hide some.
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        self.before = self.peak()

    def peak(self):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    def rise(self):
        return self.peak() - self.before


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
