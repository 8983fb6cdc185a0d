"""`perturbax run`."""

import enum
import re
import sys
from typing import Annotated

import typer

from perturbax.errors import InputError
from perturbax.launch import processes
from perturbax.launch.processes import Kill
from perturbax.launch.supervisor import Supervisor

app = typer.Typer()
_MOST_RANKS = 64


class Mode(enum.StrEnum):
    rebuild = "rebuild"
    shrink = "shrink"
    abort = "abort"


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="What each rank runs, after --.")],
    size: Annotated[
        int, typer.Option("--ranks", "-n", min=1, max=_MOST_RANKS, help="Processes to start.")
    ] = 1,
    mode: Annotated[
        Mode,
        typer.Option(
            case_sensitive=False,
            help="After a failure: restart all ranks, restart without the dead, or stop.",
        ),
    ] = Mode.rebuild,
    max_restarts: Annotated[int, typer.Option(min=0, help="Give up after so many.")] = 3,
    hang_timeout: Annotated[
        float, typer.Option(min=1, help="Seconds without a heartbeat that count as a hang.")
    ] = 30,
    kill: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RANKS@STEP",
            help="Kill these ranks after that step and wipe their snapshots, as in 1,2@300 or "
            "all@500. Repeatable.",
        ),
    ] = None,
    in_place: Annotated[
        bool,
        typer.Option(
            "--in-place",
            help="Replace only the ranks that died, and restart the others in place, as if the "
            "script passed `restarts` to px.initialize.",
        ),
    ] = False,
    sizes: Annotated[
        str | None,
        typer.Option(
            metavar="N,N,...",
            help="Train with the largest of these numbers of ranks that the living processes "
            "allow, and keep the rest as spares, as if the script passed `sizes` to px.initialize.",
        ),
    ] = None,
) -> None:
    """Run a job of several processes on this machine, and restart it when one dies or hangs."""
    allowed = () if sizes is None else _parse_sizes(sizes)
    num_ranks = min(size, max(allowed, default=size))
    kills = [_parse_kill(text, num_ranks) for text in kill or ()]
    launch = processes.command(command)
    supervisor = Supervisor(
        launch,
        size,
        _say,
        mode.value,
        max_restarts,
        hang_timeout,
        kills,
        in_place=in_place,
        sizes=allowed,
    )
    raise typer.Exit(supervisor.run())


def _parse_sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,8}(,[1-9]\d{0,8})*", text.replace(" ", "")):
        raise InputError(f"--sizes is {text!r}. Write numbers of ranks, such as 4 or 4,3.")
    return tuple(sorted(set(map(int, text.replace(" ", "").split(","))), reverse=True))


def _parse_kill(text: str, size: int) -> Kill:
    match = re.fullmatch(r"(all|\d{1,9}(?:,\d{1,9})*)@(\d{1,18})", text.lower().replace(" ", ""))
    if not match:
        raise InputError(
            f"--kill is {text!r}. Write RANKS@STEP, such as 1@200, 0,3@200 or all@200."
        )
    ranks = range(size) if match[1] == "all" else map(int, match[1].split(","))
    return Kill(int(match[2]), tuple(sorted(set(ranks))))


def _say(line: str) -> None:
    print(f"perturbax run: {line}", file=sys.stderr, flush=True)
