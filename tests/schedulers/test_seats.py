"""What each scheduler's variables mean. Nothing here starts or asks a scheduler."""

import os
import sys

import jax
import pytest

import perturbax as px
from perturbax.errors import InputError
from perturbax.launch._schedulers import UNKNOWN, Seat, connect, find_seat, is_tpu_vm

ADDRESS = {"JAX_COORDINATOR_ADDRESS": "head:1234"}
EXPLICIT = ADDRESS | {"PERTURBAX_RANK": "2", "PERTURBAX_RANKS": "3"}
SLURM = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "node[1-2]",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
MPI_JOB = "prterun-head-7382@1"
OPEN_MPI_5 = {
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "PMIX_NAMESPACE": MPI_JOB,
}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
SLICE = {"MEGASCALE_SLICE_ID": "2", "MEGASCALE_NUM_SLICES": "3", "JOB_COMPLETION_INDEX": "1"}
PORT = {"JAX_COORDINATOR_PORT": "99"}


def open_mpi_4(address):
    return OPEN_MPI_5 | PORT | {"OMPI_MCA_orte_hnp_uri": f"1912078336.0;{address}:57267"}


@pytest.mark.parametrize(
    ("environ", "seat"),
    [
        (EXPLICIT, Seat(2, 3, "head:1234", None, "")),
        (SLURM | EXPLICIT, Seat(2, 3, "head:1234", None, "77")),
        (EXPLICIT | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, Seat(2, 3, "head:1234", (2, 3), "")),
        (
            ADDRESS | {"JOB_COMPLETION_INDEX": "1", "PERTURBAX_RANKS": "4"},
            Seat(1, 4, "head:1234", None, ""),
        ),
        (SLURM | EXPLICIT | {"PERTURBAX_JOB_ID": "x"}, Seat(2, 3, "head:1234", None, "x")),
        (ADDRESS | SLICE | {"PERTURBAX_RANKS": "12"}, Seat(9, 12, "head:1234", None, "")),
        (SLURM | PORT, Seat(3, 4, "node1:99", (1,), "77")),
        (SLURM | ADDRESS, Seat(3, 4, "head:1234", (1,), "77")),
        (SLURM | PORT | {"PMI_RANK": "3", "PMI_SIZE": "4"}, Seat(3, 4, "node1:99", (1,), "77")),
        (open_mpi_4("tcp://10.0.0.1,10.1.0.1"), Seat(5, 8, "10.0.0.1:99", (1,), MPI_JOB)),
        (open_mpi_4("tcp6://[fd00::1,fd00::2]"), Seat(5, 8, "[fd00::1]:99", (1,), MPI_JOB)),
        (OPEN_MPI_5 | ADDRESS, Seat(5, 8, "head:1234", (1,), MPI_JOB)),
        (
            OPEN_MPI_5 | PORT | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"},
            Seat(5, 8, "127.0.0.1:99", (1,), MPI_JOB),
        ),
        (HYDRA | ADDRESS, Seat(5, 8, "head:1234", (1,), "")),
        # Slurm's numbers are those of MPI's daemons.
        (SLURM | OPEN_MPI_5 | ADDRESS, Seat(5, 8, "head:1234", (1,), "77")),
        (SLURM | HYDRA | ADDRESS, Seat(5, 8, "head:1234", (1,), "77")),
        (ADDRESS | {"PMI_RANK": "1", "PMI_SIZE": "2"}, Seat(1, 2, "head:1234", None, "")),
    ],
)
def test_a_seat_is_found(environ, seat):
    assert find_seat(environ) == seat


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"JAX_COORDINATOR_ADDRESS": "", "PERTURBAX_RANKS": " "},
        {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # A batch script.
        SLURM | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},  # The shell of `salloc`.
        OPEN_MPI_5 | {"PERTURBAX_RANKS": "1"},
        {"JOB_COMPLETION_INDEX": "3", "PERTURBAX_RANKS": "1"},
    ],
)
def test_a_process_is_alone(environ):
    assert find_seat(environ) is None


@pytest.mark.parametrize(
    "name",
    [
        *ADDRESS,
        "JOB_COMPLETION_INDEX",
        "TPU_WORKER_HOSTNAMES",
        "TPU_PROCESS_ADDRESSES",
        "TPU_PROCESS_ADDRESSES_PATH",
    ],
)
def test_the_rest_is_left_to_jax(name):
    assert find_seat({name: "1"}) == Seat(UNKNOWN, UNKNOWN, None, None, "")


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("a", "a"),
        ("a,b[1-2]", "a"),
        ("n[007]", "n007"),
        ("n[001,007-015],b", "n001"),
        ("rack[1-2]-gpu[07,09-12],login", "rack1-gpu07"),
    ],
)
def test_rank_0_is_on_the_first_host_of_a_step(hosts, first):
    assert find_seat(SLURM | PORT | {"SLURM_STEP_NODELIST": hosts}).address == f"{first}:99"


def test_neighbouring_jobs_and_steps_have_ports_of_their_own():
    launches = [{"SLURM_JOB_ID": job, "SLURM_STEP_ID": step} for job in "789" for step in "012"]
    ports = {int(find_seat(SLURM | each).address.split(":")[1]) for each in launches}
    assert len(ports) == len(launches)
    assert all(61440 <= port <= 65535 for port in ports)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (OPEN_MPI_5, "rank 5 of 8.*mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT"),
        (SLURM | OPEN_MPI_5, "mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT"),
        (ADDRESS | SLICE | {"PERTURBAX_RANKS": "4"}, "does not divide into 3 slices"),
        (HYDRA, "mpiexec -genv JAX_COORDINATOR_ADDRESS HOST:PORT"),
        (EXPLICIT | {"JAX_COORDINATOR_ADDRESS": ""}, "nothing says where rank 0 is"),
        (EXPLICIT | {"JAX_COORDINATOR_ADDRESS": "head"}, "is 'head'. Set it to HOST:PORT"),
        (EXPLICIT | {"JAX_COORDINATOR_ADDRESS": "head:70000"}, "Set it to HOST:PORT"),
        (EXPLICIT | {"PERTURBAX_RANK": "3"}, "rank 3 of 3. Ranks count from 0"),
        (EXPLICIT | {"PERTURBAX_RANK": "-1"}, "PERTURBAX_RANK is '-1'"),
        (EXPLICIT | {"PERTURBAX_RANK": ""}, "PERTURBAX_RANK is not set"),
        (EXPLICIT | {"PERTURBAX_RANKS": ""}, "PERTURBAX_RANKS is not set"),
        (EXPLICIT | {"JAX_LOCAL_DEVICE_IDS": "all"}, "JAX_LOCAL_DEVICE_IDS is 'all'"),
    ],
)
def test_a_rank_that_cannot_meet_the_others_is_told_the_fix(environ, message):
    with pytest.raises(InputError, match=message):
        find_seat(environ)


def test_a_plain_tpu_vm_is_left_to_jax_unless_it_is_to_run_alone(monkeypatch):
    calls, chips = [], {"TPU_ML_PLATFORM": "JAX"}
    monkeypatch.setattr(type(jax.config), "jax_platforms", "tpu,cpu")
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args: calls.append(args))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(os, "environ", chips)
    px.initialize()
    assert calls == [()]
    assert not is_tpu_vm(chips | {"PERTURBAX_RANKS": "1"})
    assert not is_tpu_vm(chips | {"TPU_SKIP_MDS_QUERY": "1"})
    monkeypatch.setattr(type(jax.config), "jax_platforms", "cpu")
    assert not is_tpu_vm(chips)


def test_a_job_that_jax_cannot_find_is_told_the_fix(monkeypatch):
    def find_nothing():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", find_nothing)
    with pytest.raises(InputError, match="should be defined.*PERTURBAX_RANKS"):
        connect(find_seat({"JOB_COMPLETION_INDEX": "0"}))


def test_a_manager_warns_in_a_task_that_has_not_joined_unless_it_is_independent(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "environ", dict(os.environ) | SLURM)
    with pytest.warns(UserWarning, match=r"rank 3 of 4, but it has not joined.*px.initialize"):
        px.Manager(tmp_path).close()
    os.environ["PERTURBAX_RANKS"] = "1"
    px.Manager(tmp_path).close()
