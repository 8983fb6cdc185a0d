"""A process's place in its job, as the variables that its scheduler set describe it."""

import os
import re
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from perturbax.errors import InputError
from perturbax.manager import observe_saves

ADDRESS, RANK, RANKS = "JAX_COORDINATOR_ADDRESS", "PERTURBAX_RANK", "PERTURBAX_RANKS"
JOB_ID = "PERTURBAX_JOB_ID"
UNKNOWN = -1
_INDEX = "JOB_COMPLETION_INDEX"  # Kubernetes sets it in the pods of an indexed Job.
_TPU_HOSTS = "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_ADDRESSES_PATH"
_LEFT_TO_JAX = (ADDRESS, _INDEX, *_TPU_HOSTS)
_LOOPBACK = "127.0.0.1"
_FIRST_PORT = 61440  # From here up, Linux gives no port to outgoing connections.
SAY_WHERE = (
    f"Set {ADDRESS} to HOST:PORT of rank 0, {RANKS} to the number of processes and {RANK} to this "
    "one's number, from 0."
)


@dataclass(frozen=True)
class Seat:
    """One process's place in a job of several.

    Either `rank`, `size` and `address` are all known, or only JAX's own detection can find them,
    by asking Kubernetes or a TPU's metadata server. Then `address` is None, and `rank` and `size`
    are `UNKNOWN` (-1).

    Attributes:
        rank: This process's number. On TPU, `jax.process_index()` may be another.
        size: The number of processes.
        address: "host:port" of the coordinator, which rank 0 runs. An IPv6 host is in brackets.
        local_devices: The GPUs that this process uses, or None for all that it sees.
        job: The job's id, the same on all ranks and on a replacement. It may be a secret, or empty.
    """

    rank: int
    size: int
    address: str | None
    local_devices: tuple[int, ...] | None
    job: str = field(repr=False)


@dataclass(frozen=True)
class _Task:
    """What a launcher says of the process that it started."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None = None  # Among those on its host, if each is to take one GPU.
    host: str | None = None  # Rank 0's.
    launch: str = ""  # Differs between launches that may share a host.
    fix: str = f"Set {ADDRESS} to HOST:PORT of rank 0 for every process."


def find_seat(environ: Mapping[str, str]) -> Seat | None:
    """The seat that `environ` describes, or None if the process is alone.

    It reads nothing but `environ`, in which an empty variable counts as unset.

    Raises:
        InputError: The process is one of several, but cannot know where to meet the others.
    """
    environ = _without_blanks(environ)
    task = _find_task(environ)
    job = environ.get(JOB_ID) or environ.get("SLURM_JOB_ID") or (task.launch if task else "")
    if task is None:
        if any(name in environ for name in _LEFT_TO_JAX):
            return Seat(UNKNOWN, UNKNOWN, None, None, job)
        return None
    if not 0 <= task.rank < task.size:
        raise InputError(
            f"According to {task.launcher}, this is rank {task.rank} of {task.size}. Ranks count "
            "from 0, and must be below the number of processes."
        )
    if task.size == 1:
        return None
    return Seat(task.rank, task.size, _address(task, environ), _devices(task, environ), job)


def is_tpu_vm(environ: Mapping[str, str]) -> bool:
    """Whether JAX is going to use a Cloud TPU VM, of whose job no launcher has said anything."""
    environ = _without_blanks(environ)
    platforms = jax.config.jax_platforms or "tpu"  # type: ignore
    # JAX sets the first on import if it finds TPU chips, and the second if it finds none.
    has_chips = "TPU_ML_PLATFORM" in environ and "TPU_SKIP_MDS_QUERY" not in environ
    return has_chips and "tpu" in platforms and _find_task(environ) is None


def connect(seat: Seat, **options: Any) -> None:
    """Call `jax.distributed.initialize` for `seat`, with any further `options` that it takes.

    Raises:
        InputError: The seat was left to JAX's detection, which found no job.
    """
    if seat.address is not None:
        if seat.address.startswith(f"{_LOOPBACK}:"):  # JAX would listen on every interface.
            options.setdefault("coordinator_bind_address", seat.address)
        jax.distributed.initialize(
            seat.address,
            seat.size,
            seat.rank,
            seat.local_devices,
            cluster_detection_method="deactivate",
            **options,
        )
        return
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        raise InputError(
            f"This process seems to be one of a job's, but JAX cannot find the others: {error} "
            f"{SAY_WHERE} If it is to run alone, set {RANKS}=1."
        ) from error


def _warn_if_not_joined() -> None:
    """For each new Manager. It is no error, since the tasks may each have their own directory.

    If they share one, all but one fail with a `SupersededError`, which cannot know the cause.
    """
    try:
        task = _find_task(_without_blanks(os.environ))
    except InputError:  # It is for `initialize` to complain of variables that make no sense.
        return
    if task and task.size > 1 and not jax.distributed.is_initialized():
        warnings.warn(
            f"According to {task.launcher}, this is rank {task.rank} of {task.size}, but it has "
            "not joined the others, so they cannot share a directory. Call `px.initialize()` "
            f"first. If the processes are independent, each with its own directory, set {RANKS}=1.",
            stacklevel=2,
        )


observe_saves(_warn_if_not_joined)


def _without_blanks(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if value.strip()}


def _find_task(environ: Mapping[str, str]) -> _Task | None:
    # `mpirun` comes before Slurm: inside an allocation it starts its daemons with `srun`, and the
    # ranks inherit the numbers that Slurm gave to those.
    finders = _explicit, _open_mpi, _hydra, _slurm, _pmi
    return next(filter(None, (find(environ) for find in finders)), None)


def _explicit(environ: Mapping[str, str]) -> _Task | None:
    if RANK not in environ and RANKS not in environ:
        return None
    size = _number(environ, RANKS)
    if size == 1 and RANK not in environ:
        return _Task(RANKS, 0, 1)
    if RANK in environ or _INDEX not in environ:
        return _Task(f"{RANK} and {RANKS}", _number(environ, RANK), size)
    return _Task(
        f"{_INDEX} and {RANKS}", _first_of_slice(environ, size) + _number(environ, _INDEX), size
    )


def _first_of_slice(environ: Mapping[str, str], size: int) -> int:
    """On TPU multislice each slice is a Kubernetes Job, and counts its pods from 0."""
    if "MEGASCALE_SLICE_ID" not in environ:
        return 0
    num_slices = _number(environ, "MEGASCALE_NUM_SLICES")
    if not num_slices or size % num_slices:
        raise InputError(
            f"{RANKS} is {size}, which does not divide into {num_slices} slices. Set it to the "
            "number of processes in all slices together."
        )
    return _number(environ, "MEGASCALE_SLICE_ID") * (size // num_slices)


def _open_mpi(environ: Mapping[str, str]) -> _Task | None:
    if "OMPI_COMM_WORLD_SIZE" not in environ:
        return None
    rank, size, local_rank, local_size = (
        _number(environ, f"OMPI_COMM_WORLD_{name}")
        for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    # Only Open MPI 4 says where `mpirun` is, which JAX too takes for rank 0's host.
    uri = environ.get("OMPI_MCA_orte_hnp_uri", "")
    found = re.search(r"tcp://([^,:]+)|tcp6://\[([^],]+)", uri)
    host = found and (found[1] or f"[{found[2]}]")
    return _Task(
        "Open MPI",
        rank,
        size,
        local_rank,
        _LOOPBACK if local_size == size else host,
        environ.get("PMIX_NAMESPACE", uri),
        f"Name rank 0's host and a free port: `mpirun -x {ADDRESS}=HOST:PORT ...`.",
    )


def _hydra(environ: Mapping[str, str]) -> _Task | None:
    """The `mpiexec` of MPICH and Intel MPI. It names neither a host nor the launch."""
    if "PMI_SIZE" not in environ or "MPI_LOCALNRANKS" not in environ:
        return None
    size = _number(environ, "PMI_SIZE")
    return _Task(
        "mpiexec",
        _number(environ, "PMI_RANK"),
        size,
        _number(environ, "MPI_LOCALRANKID"),
        fix=f"Name rank 0's host and a free port: `mpiexec -genv {ADDRESS} HOST:PORT ...`.",
    )


def _slurm(environ: Mapping[str, str]) -> _Task | None:
    if "SLURM_STEP_NODELIST" not in environ:  # A batch script is not a step of several tasks.
        return None
    # In the shell of `salloc`, SLURM_NTASKS counts the tasks that a step could have.
    count = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environ else "SLURM_NTASKS"
    # The first host of "rack[1-2]-gpu[07,09-12],login" is rack1-gpu07.
    hosts = re.sub(r"\[(\w+)[^]]*]", r"\1", environ["SLURM_STEP_NODELIST"])
    return _Task(
        "Slurm",
        _number(environ, "SLURM_PROCID"),
        _number(environ, count),
        _number(environ, "SLURM_LOCALID"),
        hosts.partition(",")[0],
        f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}",
    )


def _pmi(environ: Mapping[str, str]) -> _Task | None:
    if "PMI_SIZE" not in environ:
        return None
    return _Task("PMI", _number(environ, "PMI_RANK"), _number(environ, "PMI_SIZE"))


def _address(task: _Task, environ: Mapping[str, str]) -> str:
    if ADDRESS in environ:
        address = environ[ADDRESS].strip()
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"{ADDRESS} is {address!r}. Set it to HOST:PORT of rank 0.")
        return address
    if task.host is None:
        raise InputError(
            f"According to {task.launcher}, this is rank {task.rank} of {task.size}, but nothing "
            f"says where rank 0 is. {task.fix} If the processes are independent, each with a "
            f"directory of its own, set {RANKS}=1."
        )
    if "JAX_COORDINATOR_PORT" in environ:
        return f"{task.host}:{_number(environ, 'JAX_COORDINATOR_PORT')}"
    return f"{task.host}:{_FIRST_PORT + zlib.crc32(task.launch.encode()) % 4096}"


def _devices(task: _Task, environ: Mapping[str, str]) -> tuple[int, ...] | None:
    if chosen := environ.get("JAX_LOCAL_DEVICE_IDS"):
        if not re.fullmatch(r" *\d+ *(, *\d+ *)*", chosen):
            raise InputError(f"JAX_LOCAL_DEVICE_IDS is {chosen!r}. Set it to numbers, as in 0,1.")
        return tuple(map(int, chosen.split(",")))
    return None if task.local_rank is None else (task.local_rank,)


def _number(environ: Mapping[str, str], name: str) -> int:
    if name not in environ:
        raise InputError(f"This process is one of a job's, but {name} is not set. {SAY_WHERE}")
    if not environ[name].strip().isdecimal():
        raise InputError(f"{name} is {environ[name]!r}. Set it to a whole number, from 0.")
    return int(environ[name])
