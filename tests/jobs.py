"""Start real jobs of several processes, on loopback, and read what they leave."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

WORKER = Path(__file__).parent / "runtime" / "worker.py"
PERTURBAX = [sys.executable, "-m", "perturbax"]


@dataclasses.dataclass
class Job:
    folder: Path
    status: int
    output: str

    def notes(self, restart=0, rank=0):
        return json.loads((self.folder / f"notes-{restart}-{rank}.json").read_text())

    def state(self, name):
        with np.load(self.folder / f"{name}.npz") as arrays:
            return dict(arrays)


def run_job(folder, flags, expect=0, **settings):
    command = [*PERTURBAX, "run", *flags.split(), "--", sys.executable, WORKER, folder]
    done = subprocess.run(
        [*command, json.dumps(settings)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=900,
    )
    job = Job(folder, done.returncode, done.stdout.decode())
    assert job.status == expect, job.output[-6000:]
    # A restart must not hide a crash.
    assert expect or "exited with status 1" not in job.output, job.output[-6000:]
    return job
