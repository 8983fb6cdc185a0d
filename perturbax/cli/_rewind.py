"""`perturbax rewind`."""

import re
from typing import Annotated

import typer

from perturbax.cli._text import say
from perturbax.errors import InputError
from perturbax.recovery import rewind as rewind_run

app = typer.Typer()


@app.command()
def rewind(
    run: Annotated[str, typer.Argument(help="The run's directory, on a disk or in a bucket.")],
    to: Annotated[int, typer.Option(min=0, help="Go back to the newest step at or before this.")],
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIRST-LAST", help="Steps whose batches to pass over. May be repeated."
        ),
    ] = None,
    clear_skips: Annotated[
        bool, typer.Option("--clear-skips", help="Forget all earlier skips.")
    ] = False,
) -> None:
    """Have the next job go back to an earlier step, and skip batches. Nothing is deleted."""
    step, skips = rewind_run(run, to, list(map(_read_span, skip or ())), clear_skips=clear_skips)
    say(f"The next `restore` goes back to step {step}, or a snapshot nearer to that limit.")
    say(f"Steps to skip: {', '.join(f'{first} to {last}' for first, last in skips) or 'none'}.")
    say("A job that is running goes on as it is until it restarts.")


def _read_span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:(?:-|:|\.\.)\s*([0-9]{1,18})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise InputError(f"--skip is {text!r}. Pass the first and the last step, as in 1200-1400.")
    return int(match[1]), int(match[2] or match[1])
