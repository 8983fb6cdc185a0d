"""`perturbax prune`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from perturbax.catalog import Pruning, Verdict, judge_snapshots, plan_pruning
from perturbax.cli._text import say, show_table
from perturbax.errors import InputError

app = typer.Typer()


@app.command()
def prune(
    run: Annotated[str | None, typer.Argument(help="The directory of a run.")] = None,
    keep: Annotated[
        int | None,
        typer.Option(min=1, help="Keep the newest so many checkpoints, as a Manager's keep does."),
    ] = None,
    local_dir: Annotated[
        str | None, typer.Option(help="Clear this folder of the snapshots of runs that are gone.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete, and do not only show.")] = False,
    take_over: Annotated[
        bool,
        typer.Option("--take-over", help="Delete though the run's last job may still be running."),
    ] = False,
) -> None:
    """Show what would be deleted and why. With --yes, delete it."""
    if run is None and (local_dir is None or keep is not None):
        raise InputError("Pass the directory of a run; or only --local-dir, to clear snapshots.")
    snapshots = [] if local_dir is None else judge_snapshots(local_dir)
    pruning = None if run is None else plan_pruning(run, keep or "auto")
    going = [each.size for each, verdict in snapshots if not verdict.stays]
    if pruning:
        if not pruning.saves and local_dir is None:
            raise InputError(f"Nothing was saved in {pruning.catalog.where()}. Check the path.")
        _show_run(pruning)
        going += [save.size or 0 for save in pruning.saves if not save.verdict.stays]
    if snapshots:
        rows = (
            [each.folder.path, each.directory or "unknown", decimal(each.size), *_cells(verdict)]
            for each, verdict in snapshots
        )
        show_table(["Snapshots", "Run", "Size", "Verdict", "Because it"], rows)
    if not going:
        say("There is nothing to delete.")
    elif not yes:
        say(f"Nothing was deleted. Add --yes to delete these {len(going)}: {decimal(sum(going))}.")
    else:
        if pruning:
            pruning.carry_out(take_over=take_over)
        for each, verdict in snapshots:
            if not verdict.stays:
                each.remove()
        say(f"Deleted {len(going)}: {decimal(sum(going))}.")


def _show_run(pruning: Pruning) -> None:
    rows = (
        [x.step, x.kind, "unknown" if x.size is None else decimal(x.size), *_cells(x.verdict)]
        for x in pruning.saves
    )
    show_table(["Step", "Kind", "Size", "Verdict", "Because it"], rows)
    if not all(save.verdict.stays for save in pruning.saves):
        ending = "ended cleanly" if pruning.history.has_ended else "may still be running"
        say(f"Deleting stops any job from saving to this run. Its last job {ending}.")


def _cells(verdict: Verdict) -> tuple[str, str]:
    return "stays" if verdict.stays else "goes", verdict.reason
