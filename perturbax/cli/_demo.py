"""`perturbax demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from perturbax.cli._report import write_report
from perturbax.errors import InputError
from perturbax.recovery import read_account

app = typer.Typer()


@app.command()
def demo(
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A UTF-8 text file to train on. By default, Python's own reference text.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Folder for the plot and checkpoints.")] = Path(
        "perturbax-demo"
    ),
    steps: Annotated[int, typer.Option(min=40, max=100_000, help="Steps to train.")] = 200,
    hosts: Annotated[
        int | None,
        typer.Option(
            help="Run 4 processes on CPU, or 1 with all devices (the default on accelerators)."
        ),
    ] = None,
) -> None:
    """Train a transformer, really kill its processes, compare with Orbax, and poison a batch."""
    from perturbax.experiments import demo as experiment

    if hosts not in (None, 1, 4):
        raise InputError(f"--hosts is {hosts}. The demo runs with 1 or 4.")
    corpus = experiment.read_text(text)
    hosts = hosts or (1 if experiment.has_accelerator() else 4)
    console = Console(markup=False, highlight=False)
    console.print(f"Training on {len(corpus):,} characters. Processes, each a host: {hosts}.")
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console) as bar:
        task = bar.add_task("Training", total=steps)
        results = experiment.run_demo(
            corpus, out, steps, hosts, console.print, lambda step: bar.update(task, completed=step)
        )
    console.print(_table(results))
    ours, clean = results["losses"][-1][1], results["fault_free"][-1][1]
    console.print(f"Final held-out loss: {ours:.3f}, and {clean:.3f} without failures.")
    console.print(f"Loss curves: {out / 'loss.png'}", soft_wrap=True)
    write_report(read_account(out / "checkpoints"), page := out / "report.html")
    console.print(f"Every incident, on a timeline: {page}", soft_wrap=True)


def _table(results: dict[str, Any]) -> Table:
    table = Table("", "perturbax", f"Orbax, every {results['orbax_every']} steps")
    failures = results["failures"]
    for failure in failures:
        table.add_row(
            f"{failure['died']} killed at step {failure['step']}",
            f"{failure['steps_lost']} (from {failure['source']})",
            str(failure["orbax_steps_lost"]),
        )
    table.add_section()
    totals = (
        sum(failure[key] for failure in failures) for key in ("steps_lost", "orbax_steps_lost")
    )
    table.add_row("Steps lost", *map(str, totals))
    table.add_row("Bytes written to durable storage", *map(decimal, results["bytes"].values()))
    return table
