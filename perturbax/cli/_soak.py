"""`perturbax soak`."""

import random
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from perturbax.errors import InputError, StorageError
from perturbax.experiments.promises import SoakError
from perturbax.storage import in_parallel, is_url, open_store

app = typer.Typer()


@app.command()
def soak(
    kills: Annotated[int, typer.Option(min=1, help="How often to kill or freeze the job.")] = 200,
    hosts: Annotated[int, typer.Option(min=1, max=8, help="Processes, each a host.")] = 3,
    seed: Annotated[int, typer.Option(help="Of the moments and the victims.")] = 0,
    patience: Annotated[
        float, typer.Option(min=1, help="Seconds without progress that count as a hang.")
    ] = 120,
    parent: Annotated[
        str | None,
        typer.Option(
            "--dir",
            help="Save to a new folder in this folder, or gs:// or s3:// URL, to try that storage.",
        ),
    ] = None,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Restart the survivors of each kill in place.")
    ] = False,
    spares: Annotated[
        int, typer.Option(min=0, max=4, help="Further processes, which take the seats of the dead.")
    ] = 0,
) -> None:
    """Kill, interrupt and freeze a job at random, and check each state that it comes back with."""
    from perturbax.experiments import soak as experiment

    bucket = parent if parent and is_url(parent) else None
    if parent and not bucket and not Path(parent).is_dir():
        raise InputError(f"--dir is {parent}, which is no folder. Make it, or pass a URL.")
    folder = Path(
        tempfile.mkdtemp(prefix="perturbax-soak-", dir=None if bucket else parent)
    ).resolve()
    store = open_store(f"{bucket}/{folder.name}" if bucket else folder / "durable")
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()

    def clear() -> None:
        in_parallel(store.delete, store.files(""))
        shutil.rmtree(folder)

    try:
        with Progress(*columns, console=Console()) as bar:
            task = bar.add_task("Kills", total=kills)
            soak = experiment.Soak(
                folder, store, hosts, random.Random(seed), patience, in_place, spares
            )
            results = soak.run(kills, lambda n: bar.update(task, completed=n))
    except SoakError as error:
        raise SoakError(
            f"{error}. The files stay in {store.root}, and the log in {folder}."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot use {store.root}: {error}. Check --dir.") from error
    except KeyboardInterrupt:
        clear()
        raise
    clear()

    print(f"{results.kills} kills: no wrong state, no lost commit, no hang, no growth on disk.")
    print(f"The job reached step {results.last_step}.")
    for label, counts in (
        ("Killed", results.moments),
        ("Restored from", results.sources),
        ("Besides", results.accidents),
    ):
        print(f"{label}: {', '.join(f'{name} {n}' for name, n in counts.most_common())}.")
    early, late = results.sizes[: (kills + 1) // 2], results.sizes[kills // 2 :]
    for n, label in enumerate(("Durable storage", "Snapshots")):
        first, second = (decimal(max(sizes[n] for sizes in half)) for half in (early, late))
        limit = decimal(experiment.disk_limits(hosts)[n])
        print(f"{label}: at most {first} in the first half, {second} in the second; bound {limit}.")
