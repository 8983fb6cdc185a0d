"""Start real jobs of several processes, on loopback, and read what they leave."""

import dataclasses
import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np

from perturbax.cli._run import _parse_kill
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor

WORKER = Path(__file__).parent / "manager" / "worker.py"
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


def work(folder, settings):
    sys.argv = [str(WORKER), str(folder), json.dumps(settings)]
    runpy.run_path(str(WORKER))


def deadline(seconds):
    """A `tick` for a supervisor, which fails the test if the job hangs."""
    end = time.monotonic() + seconds

    def tick():
        assert time.monotonic() < end, "The job hangs."

    return tick


def run_job(folder, size, kills="", supervisor=None, expect=0, **settings):
    """What `perturbax run` does, but with forked ranks, which start seconds sooner."""
    said, tick = [], deadline(600)
    launch = forked(log := folder / "ranks.log", work, folder, settings)
    staged = [_parse_kill(text, size) for text in kills.split()]
    status = Supervisor(
        launch, size, said.append, kills=staged, tick=tick, **supervisor or {}
    ).run()
    job = Job(folder, status, "\n".join([log.read_text(), *said]))
    assert job.status == expect, job.output[-6000:]
    # A restart must not hide a crash.
    assert expect or "exited with status 1" not in job.output, job.output[-6000:]
    return job
