"""`perturbax reproduce bounds`, `partial-recovery` and `priority`."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import rich.console
import rich.progress
import rich.table
import typer

from perturbax.errors import InputError

app = typer.Typer()

Data = Annotated[
    Path | None,
    typer.Option(
        help="Folder that holds mnist/, covertype/, movielens/, jester/, 20newsgroups/ or "
        "reuters21578/."
    ),
]
Out = Annotated[
    Path,
    typer.Option(
        help="Folder for results.json and the figure. Trials found there are not run again.",
        file_okay=False,
    ),
]
Pairs = Annotated[
    list[str] | None,
    typer.Option(
        help="mlr-mnist, mlr-covertype, mf-movielens, mf-jester, lda-20news, lda-reuters, "
        "cnn-layer or cnn-shard. May be repeated. All of them by default."
    ),
]
Trials = Annotated[int, typer.Option(min=1, max=100_000, help="Trials for each point.")]
Examples = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="How many images, rows, users or documents to use; 0 for all. By default, a subset.",
    ),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**31 - 1, help="Seed of the starts, failures and losses.")
]


@app.command()
def bounds(
    data: Data = None,
    out: Out = Path("results/bounds"),
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="quadratic (the default; needs no data), mlr-mnist, mlr-covertype, lda-20news or "
            "lda-reuters. May be repeated."
        ),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100_000,
            help="Trials per fault: by default 1,000 on the quadratic, else 100.",
        ),
    ] = None,
    examples: Examples = None,
    seed: Seed = 0,
) -> None:
    """The measured cost of faults beside its bound."""
    from perturbax.experiments import bounds as experiment

    names = _choose(model or ["quadratic"], experiment.MODELS)
    results = experiment.reproduce(
        names,
        data and data.expanduser(),
        out.expanduser(),
        trials=trials,
        examples=examples,
        seed=seed,
        track=_track,
    )
    rows = [
        [name, kind, str(x["trials"]), _number(x["mean_cost"], ".1f"), f"{x['mean_bound']:.1f}",
         _number(x["greatest_excess"], ".2f"), str(x["unconverged"])]
        for name, result in results.items()
        for kind, x in result["faults"].items()
    ]  # fmt: skip
    _show(["Model", "Fault", "Trials", "Cost", "Bound", "Most over", "Unconverged"], rows)
    typer.echo(f"Wrote results.json and a figure for each model to {out}")


@app.command()
def partial_recovery(
    data: Data = None,
    out: Out = Path("results/partial-recovery"),
    model: Pairs = None,
    trials: Trials = 100,
    examples: Examples = None,
    seed: Seed = 0,
) -> None:
    """Rework when only what was lost is restored, beside a full rollback."""
    _rework("partial-recovery", data, out, model, trials=trials, examples=examples, seed=seed)


@app.command()
def priority(
    data: Data = None,
    out: Out = Path("results/priority"),
    model: Pairs = None,
    trials: Trials = 100,
    examples: Examples = None,
    seed: Seed = 0,
) -> None:
    """Rework under each policy, for the same bytes saved, with half of the state lost."""
    _rework("priority", data, out, model, trials=trials, examples=examples, seed=seed)


def _rework(
    experiment: str, data: Path | None, out: Path, model: list[str] | None, **settings: Any
) -> None:
    from perturbax.experiments import pairs, rework

    names = _choose(model or list(pairs.PAIRS), list(pairs.PAIRS))
    results = rework.reproduce(
        experiment, names, data and data.expanduser(), out.expanduser(), track=_track, **settings
    )
    for name, result in results.items():
        rows = [["full recovery", _spread(result["full_recovery"], ".2f"), "", "0"]]
        rows += [
            [
                label,
                _spread(x["rework"], ".2f"),
                _spread(x["reduction"], ".0%"),
                str(x["unconverged"]),
            ]
            for label, x in result["conditions"].items()
        ]
        _show([name, "Rework", "Less by", "Unconverged"], rows)
    typer.echo(f"Wrote results.json and {experiment}.png to {out}")


def _choose(names: list[str], known: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for name in names]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--model is {unknown[0]!r}. Choose from {', '.join(known)}.")
    return list(dict.fromkeys(names))


def _track(items: Sequence[Any], description: str) -> Iterable[Any]:
    return rich.progress.track(items, description, console=rich.console.Console(stderr=True))


def _number(value: float, style: str) -> str:
    return f"{value:{style}}" if math.isfinite(value) else "-"


def _spread(interval: dict[str, float], style: str) -> str:
    margin = f" ± {interval['margin']:{style}}" if math.isfinite(interval["margin"]) else ""
    return _number(interval["mean"], style) + margin


def _show(header: list[str], rows: list[list[str]]) -> None:
    table = rich.table.Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    rich.console.Console().print(table)
