"""`px.initialize`: joining the job, either directly or from a keeper's child."""

import dataclasses
import os
import signal
import sys
import warnings
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import jax

from perturbax.bounds.pace import seconds
from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.health import process
from perturbax.launch._child import is_child
from perturbax.launch._drill import find_drill
from perturbax.launch._forking import check_can_fork, flush_files
from perturbax.launch._keeper import Keeper
from perturbax.launch._messages import Go
from perturbax.launch._schedulers import (
    ADDRESS,
    JOB_ID,
    RANK,
    RANKS,
    SAY_WHERE,
    UNKNOWN,
    Seat,
    connect,
    find_seat,
    is_tpu_vm,
)
from perturbax.launch._signals import exit_as
from perturbax.launch._wire import await_listener, split_address


def initialize(
    *,
    restarts: int = 0,
    sizes: Iterable[int] | None = None,
    rejoin_timeout: float | str | timedelta = 600.0,
) -> None:
    """Join the job. Call it on every rank, before anything else that uses JAX's devices.

    It finds the job from `perturbax run`, Slurm, MPI, Kubernetes or Cloud TPU, and calls
    `jax.distributed.initialize`. Started by none of these, the process runs alone. In a job, or
    with `restarts`, an uncaught exception ends the process at once, without `atexit` handlers, so
    that the restart is not held up.

    Args:
        restarts: How many failures to survive by restarting in place. Above 0, this call returns
            in a forked child, and again in a new child after each failure of any rank. The process
            that made the call stays behind, with all that it had imported and loaded.
        sizes: The numbers of ranks that the script can train with, such as `(8, 6)`. Each start
            takes the largest that the living processes allow, and the others wait in this call as
            spares. It needs `restarts`, and a job id: the scheduler's or `PERTURBAX_JOB_ID`.
            Without it, every process is a rank and the job waits for all of them.
        rejoin_timeout: How long to wait for enough processes, at the start and after a failure:
            seconds, a `timedelta`, or text such as "10m".

    Raises:
        InputError: This process cannot find the others of its job, or cannot restart in place.
    """
    restarts = whole_number("restarts", restarts, 0)
    allowed = () if sizes is None else _read_sizes(sizes)
    patience = seconds("rejoin_timeout", rejoin_timeout)
    if is_child() or (jax.distributed.is_initialized() and not restarts and not allowed):
        return
    if drill := find_drill():
        restarts, allowed = restarts or drill.restarts, allowed or drill.sizes
        process.deaths += filter(None, [drill.death])
    if allowed and not restarts:
        raise InputError("`sizes` needs restarts in place. Pass `restarts` too, such as 20.")
    if restarts:
        check_can_fork()
    seat, options = drill.seat if drill else find_seat(os.environ), {}
    if seat is None and is_tpu_vm(os.environ):
        seat = _seat_on_tpu_vm(restarts)
    seat = seat if seat and seat.size != 1 else None
    if restarts:
        _check_seat(seat, allowed)
        flush_files()  # Or else every child would write the same buffers.
        keeper = Keeper(seat, restarts, allowed if seat else (), patience, drill)
        go = keeper.run()
        if seat:
            seat, options = _take_seat(seat, go, keeper.interface)
    if drill:
        drill.keep_beating()
    if seat:
        if (drill or restarts) and "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
            # With source lines in a program, ranks that got it by different ways deadlock in gloo.
            jax.config.update("jax_traceback_in_locations_limit", 0)
        connect(seat, **options)
        process.find_jax_handler()  # Now, so that it still runs if the script has its own.
        process.listen()
    if seat or restarts:
        _exit_at_once_on_error()


def _read_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    """From the largest down."""
    try:
        found = {whole_number("sizes", size) for size in sizes}
    except (TypeError, InputError):
        found = set()
    if not found:
        raise InputError(f"`sizes` is {sizes!r}. Pass numbers of ranks, such as (8, 6) or (8,).")
    return tuple(sorted(found, reverse=True))


def _seat_on_tpu_vm(restarts: int) -> Seat | None:
    """Only the VM's metadata says whether it has peers, and only JAX's own detection reads that."""
    if not restarts:
        return Seat(UNKNOWN, UNKNOWN, None, None, "")
    warnings.warn(
        f"With `restarts`, this TPU VM joins no others. {SAY_WHERE} If it is alone, set {RANKS}=1.",
        stacklevel=3,
    )
    return None


def _check_seat(seat: Seat | None, sizes: tuple[int, ...]) -> None:
    if seat and seat.address is None:
        raise InputError(
            f"To restart in place, the ranks need an address to meet at. Set {ADDRESS} to "
            f"HOST:PORT of rank 0, {RANKS} to the number of processes, and {RANK} to this "
            "one's number unless it is an indexed Kubernetes Job's."
        )
    count = seat.size if seat else 1
    if sizes and min(sizes) > count:
        raise InputError(
            f"`sizes` is {sizes}, but the number of processes in this job is {count}. Start at "
            f"least {min(sizes)}, or add {count} to `sizes`."
        )
    if sizes and seat and not seat.job:
        raise InputError(
            f"`sizes` needs a job id, so that no other job's process is taken for a spare. Set "
            f"{JOB_ID} to the same random text for all processes, as from `openssl rand -hex 16`."
        )


def _take_seat(seat: Seat, go: Go, interface: str) -> tuple[Seat, dict[str, Any]]:
    """Keepers hold the job's port. JAX gets a new one at each start, which no old child knows."""
    assert go.rank is not None
    host, port = split_address(go.coordinator)
    if go.rank:  # After one refusal, JAX's client would sleep for a second or more.
        await_listener(host, port)
    bind = interface or "::"
    bind = f"[{bind}]" if ":" in bind else bind
    taken = dataclasses.replace(seat, rank=go.rank, size=go.size, address=go.coordinator)
    return taken, {"coordinator_bind_address": f"{bind}:{port}"}


def _exit_at_once_on_error() -> None:
    """At exit Python waits for its threads, and JAX for ranks that are stuck in a collective."""
    report = sys.excepthook

    def hook(kind: type[BaseException], *error: Any) -> None:
        try:
            report(kind, *error)
            process.end_all(is_clean=False)
            sys.stdout.flush()
            sys.stderr.flush()
            flush_files()
        finally:
            exit_as(-signal.SIGINT if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = hook
