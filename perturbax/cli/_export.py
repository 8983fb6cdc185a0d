"""`perturbax export`."""

import enum
from typing import Annotated

import typer
from rich.filesize import decimal

from perturbax.cli._text import say, showing_warnings
from perturbax.recovery import export as export_step

app = typer.Typer()


class Kind(enum.StrEnum):
    ORBAX = "orbax"
    SAFETENSORS = "safetensors"


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="A run or a checkpoint, of perturbax or of Orbax.")],
    out: Annotated[str, typer.Argument(help="A new folder, or a new file NAME.safetensors.")],
    step: Annotated[
        int | None, typer.Option(min=0, help="The step to export; by default the newest exact one.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Export this part, such as params/encoder. Repeatable."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Convert floating-point arrays to this, such as bfloat16.")
    ] = None,
    kind: Annotated[
        Kind | None,
        typer.Option("--format", help="By default orbax, unless OUT ends in .safetensors."),
    ] = None,
) -> None:
    """Write one step as a plain Orbax checkpoint, or as a safetensors file."""
    kind = kind or (Kind.SAFETENSORS if out.lower().endswith(".safetensors") else Kind.ORBAX)
    with showing_warnings():
        done = export_step(run, out, kind.value, step=step, only=only or (), dtype=dtype)
    size = decimal(sum(leaf.nbytes for leaf in done.leaves))
    form = "a folder of Orbax's" if kind is Kind.ORBAX else "a safetensors file"
    say(f"Exported {done.report}: {size} to {done.where}, {form}.")
    if step is None and (last := done.last_patch) > done.report.step:
        say(f"Approximate patches reach step {last}. Pass --step {last} to export that.")
