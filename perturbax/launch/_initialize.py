"""`px.initialize`: joining the job, either directly or from a keeper's child."""

import dataclasses
import os
import signal
import sys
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
from perturbax.launch._schedulers import ADDRESS, RANK, RANKS, Seat, connect, find_seat
from perturbax.launch._signals import exit_as
from perturbax.launch._wire import await_listener, listening_host, split_address


def initialize(*, restarts: int = 0, rejoin_timeout: float | str | timedelta = 600.0) -> None:
    """Join the job. Call it on every rank, before anything else that uses JAX's devices.

    It finds the job from `perturbax run`, Slurm, MPI, Kubernetes or Cloud TPU, and calls
    `jax.distributed.initialize`. Started by none of these, the process runs alone. In a job, or
    with `restarts`, an uncaught exception ends the process at once, without `atexit` handlers, so
    that the restart is not held up.

    Args:
        restarts: How many failures to survive by restarting in place. Above 0, this call returns
            in a forked child, and again in a new child after each failure of any rank. The process
            that made the call stays behind, with all that it had imported and loaded.
        rejoin_timeout: How long to wait for all ranks, at the start and for the replacement of
            one that died: seconds, a `timedelta`, or text such as "10m".

    Raises:
        InputError: This process cannot find the others of its job, or cannot restart in place.
    """
    restarts = whole_number("restarts", restarts, 0)
    patience = seconds("rejoin_timeout", rejoin_timeout)
    if is_child() or (jax.distributed.is_initialized() and not restarts):
        return
    drill = find_drill()
    if restarts := restarts or (drill.restarts if drill else 0):
        check_can_fork()
    seat, options = drill.seat if drill else find_seat(os.environ), {}
    seat = seat if seat and seat.size != 1 else None
    if restarts:
        if seat and seat.address is None:
            raise InputError(
                f"To restart in place, the ranks need an address to meet at. Set {ADDRESS} to "
                f"HOST:PORT of rank 0, {RANKS} to the number of processes, and {RANK} to this "
                "one's number unless it is an indexed Kubernetes Job's."
            )
        flush_files()  # Or else every child would write the same buffers.
        port = Keeper(seat, restarts, patience, drill).run()
        if seat:
            seat, options = _move_coordinator(seat, port)
    if drill:
        drill.keep_beating()
    if seat:
        if (drill or restarts) and "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
            # With source lines in a program, ranks that got it by different ways deadlock in gloo.
            jax.config.update("jax_traceback_in_locations_limit", 0)
        connect(seat, **options)
        process.listen()  # Now, so that JAX's handler still runs if the script sets its own.
    if seat or restarts:
        _exit_at_once_on_error()


def _move_coordinator(seat: Seat, port: int) -> tuple[Seat, dict[str, Any]]:
    """Keepers hold the job's port. JAX gets a new one at each start, which no old child knows."""
    assert seat.address
    host = seat.address.rpartition(":")[0]
    if seat.rank:  # After one refusal, JAX's client would sleep for a second or more.
        await_listener(split_address(seat.address)[0], port)
    bind = listening_host(seat.address) or "::"
    bind = f"[{bind}]" if ":" in bind else bind
    moved = dataclasses.replace(seat, address=f"{host}:{port}")
    return moved, {"coordinator_bind_address": f"{bind}:{port}"}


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
