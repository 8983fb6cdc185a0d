"""The linen example under a real `mpirun`, of Open MPI 4 and 5 and of MPICH."""

import os
import shutil
import subprocess
import sys

import pytest
from schedulers.programs import INSTALLED, ROOT, search_path

import perturbax as px

EXAMPLE = [sys.executable, ROOT / "examples" / "flax_linen.py"]
NEVER_JOINS = [sys.executable, ROOT / "examples" / "plain_jax.py"]
OPEN_MPI = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"


def mpirun(package, *words):
    if not shutil.which("mpirun", path=str(INSTALLED / package / "bin")):
        pytest.skip(f"Install micromamba, with which `make cluster` fetches {package}.")
    options = OPEN_MPI if package.startswith("openmpi") else ("-hosts", "localhost")
    options += ("--mca", "oob_tcp_if_include", "lo") * (package == "openmpi4")
    return subprocess.run(
        ["mpirun", *options, "-n", "2", *map(str, words)],
        env=os.environ | {"PATH": search_path(INSTALLED / package / "bin")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def assert_one_job_of_two(done, directory):
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("Loss") == 2
    _, report = px.load(directory)
    assert (report.step, len(report.extras)) == (3, 2)


@pytest.mark.parametrize("package", ["openmpi4", "openmpi5"])
def test_ranks_of_open_mpi_on_one_host_are_one_job(tmp_path, package):
    assert_one_job_of_two(mpirun(package, *EXAMPLE, tmp_path, 3), tmp_path)


def test_ranks_that_cannot_find_rank_0_name_a_fix_that_works(tmp_path):
    run, fix = tmp_path / "run", ["-genv", "JAX_COORDINATOR_ADDRESS", "login:61440"]
    done = mpirun("mpich", *EXAMPLE, run, 3)
    assert done.returncode != 0
    assert "-genv JAX_COORDINATOR_ADDRESS" in done.stdout
    assert not run.exists()
    assert_one_job_of_two(mpirun("mpich", *fix, *EXAMPLE, run, 3), run)


def test_ranks_that_never_join_cannot_share_a_directory_and_are_told_why(tmp_path):
    done = mpirun("openmpi5", *NEVER_JOINS, tmp_path, 10**9)
    assert done.returncode != 0
    assert "SupersededError" in done.stdout
    assert "Call `px.initialize()` first" in done.stdout


def test_independent_ranks_each_have_their_directory(tmp_path):
    script = f'exec "$@" {tmp_path}/$OMPI_COMM_WORLD_RANK 3'
    done = mpirun("openmpi5", "-x", "PERTURBAX_RANKS=1", "sh", "-c", script, "sh", *EXAMPLE)
    assert done.returncode == 0, done.stdout
    assert "Warning" not in done.stdout
    assert [len(px.load(tmp_path / rank)[1].extras) for rank in "01"] == [1, 1]
