"""`perturbax fork`."""

from typing import Annotated

import typer

from perturbax.cli._text import say, showing_warnings
from perturbax.recovery import fork as fork_run

app = typer.Typer()


@app.command()
def fork(
    source: Annotated[str, typer.Argument(help="A run or a checkpoint, of perturbax or of Orbax.")],
    target: Annotated[str, typer.Argument(help="A new folder, on a disk or in a bucket.")],
    step: Annotated[
        int | None, typer.Option(min=0, help="The step to fork; by default the newest exact one.")
    ] = None,
) -> None:
    """Start a new run from one step of another, with its extra and its metrics."""
    with showing_warnings():
        report = fork_run(source, target, step)
    say(f"Forked {report} to {target}.")
