"""`perturbax inspect`."""

import dataclasses
import json
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from perturbax.durable import DirectoryInfo, inspect_directory

app = typer.Typer()


@app.command()
def inspect(
    directory: Annotated[str, typer.Argument(help="The directory given to Manager.")],
    quick: Annotated[bool, typer.Option("--quick", help="Check large files by size only.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what can be restored from a directory, and check it for damage (exit status 1)."""
    info = inspect_directory(directory, quick=quick)
    if as_json:
        print(json.dumps({"format_version": 1, **dataclasses.asdict(info)}, indent=2))
    else:
        _show(directory, info)
    raise typer.Exit(1 if info.damage else 0)


def _show(directory: str, info: DirectoryInfo) -> None:
    if info.chains:
        table = Table("Full step", "Size", "Patches", "Size", "Restores to step")
        for chain in info.chains:
            table.add_row(
                str(chain.step),
                decimal(chain.full_bytes),
                str(chain.num_patches),
                decimal(chain.patch_bytes),
                "damaged" if chain.reaches is None else str(chain.reaches),
            )
        Console().print(table)
        newest = info.chains[0]
        print(f"State: {newest.num_leaves} leaves, {decimal(newest.state_bytes)}.")
        if newest.ever_approximate:
            print("This run has been through an approximate recovery.")
            if true := next((x for x in info.chains if not x.ever_approximate), None):
                print(f"The last checkpoint from before that is of step {true.step}.")
    if info.exact_step is not None:
        print(f"Exact restore: step {info.exact_step}.")
    elif not info.plain_steps:
        print(f"Nothing can be restored from {directory}.")
    if info.plain_steps:
        print(f"Written by plain Orbax, not checked: {', '.join(map(str, info.plain_steps))}.")
    if info.approximate_step is not None:
        print(f"Approximate restore, with a policy: step {info.approximate_step}.")
    if info.aside_steps:
        print(f"Set aside by a rollback, not checked: {', '.join(map(str, info.aside_steps))}.")
    for root in info.runs_below:
        print(f"There is a run in {root}.")
    for line in info.damage:
        print(f"Damage: {line}")
    if info.chains and not info.damage:
        print("No damage found.")
