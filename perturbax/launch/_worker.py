"""A process's side of `perturbax run`: joining the job, the heartbeat, and staged deaths."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from perturbax.runtime import Progress, note_jax_handler

JOB = "PERTURBAX_JOB"  # JSON from the supervisor; see `processes.running`.
RESTART = "PERTURBAX_RESTART"
HEARTBEAT_SECONDS = 0.25


def initialize() -> None:
    """Join the job. Call it before anything else that uses JAX.

    Under `perturbax run` this joins that job, on this machine. Anywhere else it calls
    `jax.distributed.initialize()`, which finds the job from Slurm, Kubernetes, MPI or Cloud TPU.
    Started by none of these, the process runs alone. In a job, an uncaught exception then ends
    the process at once, without `atexit` handlers, so that the restart is not held up.
    """
    if jax.distributed.is_initialized():
        return
    job = _job()
    if job is None:
        if any(name in os.environ for name in _SCHEDULERS):
            jax.distributed.initialize()
            _joined()
        return
    threading.Thread(target=_beat, args=(job,), name="perturbax-heartbeat", daemon=True).start()
    if job["size"] > 1:
        # Source lines in a program's name make ranks that call it from different ones deadlock.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        address = f"127.0.0.1:{job['port']}"
        jax.distributed.initialize(
            address,
            job["size"],
            job["rank"],
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        _joined()


def _joined() -> None:
    note_jax_handler()
    _exit_at_once_on_error()


def _exit_at_once_on_error() -> None:
    """At exit JAX waits minutes for all ranks, while those wait for this one in a collective."""
    report = sys.excepthook

    def hook(*error: Any) -> None:
        report(*error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    sys.excepthook = hook


_SCHEDULERS = (
    "JAX_COORDINATOR_ADDRESS",
    "SLURM_STEP_NODELIST",
    "OMPI_MCA_orte_hnp_uri",
    "JOB_COMPLETION_INDEX",
    "TPU_WORKER_HOSTNAMES",
    "TPU_PROCESS_ADDRESSES",
)


def _job() -> dict | None:
    return json.loads(os.environ[JOB]) if JOB in os.environ else None


def status_file(folder: str | Path, rank: int, kind: str) -> Path:
    return Path(folder) / f"{rank}.{kind}"


def _beat(job: dict) -> None:
    path = status_file(job["status"], job["rank"], "beat")
    try:
        while True:
            path.touch()
            os.kill(job["supervisor"], 0)
            time.sleep(HEARTBEAT_SECONDS)
    except (ProcessLookupError, FileNotFoundError):  # The supervisor is gone: leave no orphan.
        os._exit(1)


def stage_deaths() -> Callable[[Progress], None] | None:
    """What follows a Manager's saves under `perturbax run --kill`, and ends the chosen ranks."""
    job = _job()
    if job is None or job["kill_step"] is None:
        return None
    is_over = False

    def after_save(progress: Progress) -> None:
        nonlocal is_over
        if is_over or progress.step < job["kill_step"]:
            return
        is_over = True
        if progress.snapshots:  # What the supervisor is to wipe.
            note = status_file(job["status"], job["rank"], "snapshots")
            note.write_bytes(os.fsencode(progress.snapshots))
        progress.settle()
        if job["rank"] in job["kill_ranks"]:
            status_file(job["status"], job["rank"], "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return after_save
