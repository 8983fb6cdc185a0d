"""`perturbax soak`."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

app = typer.Typer()


@app.command()
def soak(
    kills: Annotated[int, typer.Option(min=1, help="How often to kill the job.")] = 200,
    hosts: Annotated[int, typer.Option(min=1, max=8, help="Processes, each a host.")] = 3,
    seed: Annotated[int, typer.Option(help="Of the moments and the victims.")] = 0,
    patience: Annotated[
        float, typer.Option(min=1, help="Seconds without progress that count as a hang.")
    ] = 120,
    parent: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            exists=True,
            file_okay=False,
            help="Work in a new folder here, to try this file system. By default, a temporary one.",
        ),
    ] = None,
) -> None:
    """SIGKILL a job at random moments, and check every state that it comes back with."""
    from perturbax.experiments import soak as experiment

    folder = Path(tempfile.mkdtemp(prefix="perturbax-soak-", dir=parent)).resolve()
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    try:
        with Progress(*columns, console=Console()) as bar:
            task = bar.add_task("Kills", total=kills)
            results = experiment.run_soak(
                folder, kills, hosts, seed, patience, lambda n: bar.update(task, completed=n)
            )
    except experiment.SoakError as error:
        raise experiment.SoakError(
            f"{error}. The files and the ranks' log stay in {folder}."
        ) from None
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)

    print(f"{results.kills} kills: no wrong state, no lost commit, no hang, no growth on disk.")
    print(f"The job reached step {results.last_step}.")
    for label, counts in ("Killed", results.moments), ("Restored from", results.sources):
        print(f"{label}: {', '.join(f'{name} {n}' for name, n in counts.most_common())}.")
    early, late = results.sizes[: (kills + 1) // 2], results.sizes[kills // 2 :]
    for n, label in enumerate(("Durable storage", "Snapshots")):
        first, second = (decimal(max(sizes[n] for sizes in half)) for half in (early, late))
        limit = decimal(experiment.disk_limits(hosts)[n])
        print(f"{label}: at most {first} in the first half, {second} in the second; bound {limit}.")
