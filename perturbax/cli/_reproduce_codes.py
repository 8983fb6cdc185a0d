"""`perturbax reproduce pcg` and `perturbax reproduce conditioning`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from perturbax.errors import InputError

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="Folder for results.json and the figure.", file_okay=False)]
Seed = Annotated[int, typer.Option(min=0, help="Chooses the shards that are lost.")]


@app.command()
def pcg(
    data: Annotated[Path | None, typer.Option(help="Folder that holds matrices/.")] = None,
    out: Out = Path("results/pcg"),
    model: Annotated[
        str,
        typer.Option(
            "--model", "--matrix", help="A name in DATA/matrices, or a Matrix Market file."
        ),
    ] = "bcsstk17",
    trials: Annotated[int, typer.Option(min=1, help="Runs per code and number of failures.")] = 1,
    shards: Annotated[
        int, typer.Option(min=1, max=120, help="Devices, each with a copy of the matrix.")
    ] = 15,
    failures: Annotated[int, typer.Option(min=1, max=16, help="Most shards lost at once.")] = 5,
    iterations: Annotated[int, typer.Option(min=1, help="Iterations in a run.")] = 2000,
    interval: Annotated[int, typer.Option(min=1, help="Iterations between checkpoints.")] = 100,
    seed: Seed = 0,
) -> None:
    """Conjugate gradient through simultaneous failures: overheads and residuals of both codes."""
    import jax

    from perturbax.experiments import pcg as experiment

    settings = experiment.Settings(shards, failures, iterations, interval, trials, seed)
    matrix = _find_matrix(model, data)
    with contextlib.suppress(RuntimeError):  # JAX has started; the experiment counts its devices.
        jax.config.update("jax_num_cpu_devices", shards + failures)
    experiment.reproduce(matrix, out.expanduser(), settings, typer.echo)
    typer.echo(f"Wrote results.json and pcg.png to {out}")


@app.command()
def conditioning(
    data: Annotated[
        Path | None, typer.Option(help="Ignored: this experiment needs no data.")
    ] = None,
    out: Out = Path("results/conditioning"),
    trials: Annotated[int, typer.Option(min=1, help="Loss patterns per point.")] = 1000,
    seed: Seed = 0,
) -> None:
    """Conditioning of Gaussian, Vandermonde and Cauchy weights, and each scheme's survival."""
    from perturbax.experiments import conditioning as experiment

    experiment.reproduce(out.expanduser(), trials, seed, typer.echo)
    typer.echo(f"Wrote results.json and conditioning.png to {out}")


def _find_matrix(name: str, data: Path | None) -> Path:
    places = [Path(name)]
    if data is not None:
        places += [data / "matrices" / f"{name}{suffix}" for suffix in (".mtx.gz", ".mtx")]
    for place in places:
        if place.expanduser().is_file():
            return place.expanduser()
    raise InputError(
        f"There is no matrix at {' or '.join(map(str, places))}. Pass --data with a folder that "
        "holds matrices/NAME.mtx.gz, or --matrix with a Matrix Market file. bcsstk17 is in the "
        "HB group of the SuiteSparse Matrix Collection."
    )
