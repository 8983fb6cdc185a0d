"""What the benchmarks share: devices, data, a scratch folder, and tables."""

import contextlib
import gzip
import logging
import os
import platform
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh
from scipy import stats


def start():
    """Eight CPU devices, unless there are accelerators. Returns a mesh of all devices."""
    jax.config.update("jax_num_cpu_devices", 8)
    logging.getLogger("absl").setLevel(logging.ERROR)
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


def size_on_disk(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def interval(values):
    """The mean, and the half-width of its 95% interval."""
    return np.mean(values), stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)


def table(header, rows):
    """Print a Markdown table, a row as soon as it is known."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
