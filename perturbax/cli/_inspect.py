"""`perturbax inspect`."""

import dataclasses
import datetime
import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from perturbax.catalog import DirectoryInfo, Save, inspect_directory
from perturbax.cli._text import say, show_table
from perturbax.formats import StoredLeaf
from perturbax.recovery import list_leaves

app = typer.Typer()


@app.command()
def inspect(
    directory: Annotated[str, typer.Argument(help="A run, or one of its checkpoints.")],
    quick: Annotated[bool, typer.Option("--quick", help="Check large files by size only.")] = False,
    tree: Annotated[bool, typer.Option("--tree", help="Also list the state's leaves.")] = False,
    step: Annotated[
        int | None, typer.Option(min=0, help="List the leaves of this step, instead of the newest.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what can be restored from a directory, and check it for damage (exit status 1)."""
    info, leaves = inspect_directory(directory, quick=quick), None
    if step is not None or (tree and (info.exact_step is not None or info.plain_steps)):
        step, leaves = list_leaves(directory, step)
    if as_json:
        found = {"format_version": 1, **dataclasses.asdict(info)}
        if leaves is not None:
            found["tree"] = {"step": step, "leaves": list(map(_describe, leaves))}
        # JSON has no NaN or infinity, so they become null.
        print(json.dumps(json.loads(json.dumps(found), parse_constant=lambda _: None), indent=2))
    else:
        _show(directory, info)
        if leaves is not None:
            say(f"The leaves of step {step}:")
            rows = ((x.path or "state", list(x.shape), x.dtype, decimal(x.nbytes)) for x in leaves)
            show_table(["Path", "Shape", "Type", "Size"], rows)
    raise typer.Exit(1 if info.damage else 0)


def _describe(leaf: StoredLeaf) -> dict[str, Any]:
    return {"path": leaf.path, "shape": leaf.shape, "dtype": leaf.dtype, "bytes": leaf.nbytes}


def _show(directory: str, info: DirectoryInfo) -> None:
    if info.saves:
        _show_saves(info.saves, info)
    if info.chains:
        newest = info.chains[0]
        unit = "leaf" if newest.num_leaves == 1 else "leaves"
        say(f"State: {newest.num_leaves} {unit}, {decimal(newest.state_bytes)}.")
        if newest.ever_approximate:
            say("This run has been through an approximate recovery.")
            if true := next((x for x in info.chains if not x.ever_approximate), None):
                say(f"The last checkpoint from before that is of step {true.step}.")
    if info.exact_step is not None:
        say(f"Exact restore: step {info.exact_step}.")
    elif not info.plain_steps:
        say(f"Nothing can be restored from {directory}.")
    if info.plain_steps:
        say(f"Written by another program, not checked: {', '.join(map(str, info.plain_steps))}.")
    if info.approximate_step is not None:
        say(f"Approximate restore, with a policy: step {info.approximate_step}.")
    if aside := ", ".join(map(str, info.aside_steps)):
        say(f"Set aside by a rollback or a second save, not checked: {aside}.")
    for root in info.runs_below:
        say(f"There is a run in {root}.")
    for line in info.damage:
        say(f"Damage: {line}")
    if info.chains and not info.damage:
        say("No damage found.")


def _show_saves(saves: Sequence[Save], info: DirectoryInfo) -> None:
    def restores(save: Save) -> str:
        if not (save.aside or save.plain) and save.step in info.damaged_steps:
            return "damaged"
        notes = ["exact" if save.exact else "approximate"]
        if save.exact and save.ever_approximate:
            notes.append("approximate past")
        if save.aside:
            notes.append("set aside")
        return ", ".join(notes)

    def row(save: Save) -> list[object]:
        kind, size = "other" if save.plain else save.kind, decimal(save.bytes)
        cells = [save.step, kind, _time(save.time), size, restores(save)]
        return [*cells, save.reason, _metrics(save.metrics)]

    heads = ["Step", "Kind", "Time (UTC)", "Size", "Restores", "Here because it", "Metrics"]
    show_table(heads, map(row, saves))


def _time(seconds: float | None) -> str:
    try:
        moment = seconds and datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    except (OverflowError, OSError, ValueError):
        moment = None
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else "unknown"


def _metrics(value: Any, name: str = "") -> str:
    if isinstance(value, dict):
        return ", ".join(_metrics(x, f"{name}/{k}" if name else k) for k, x in value.items())
    text = format(value, ".6g" if isinstance(value, float) else "")
    return f"{name}={text}" if name else text
