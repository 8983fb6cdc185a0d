"""`perturbax report`."""

import datetime
from pathlib import Path
from typing import Annotated

import typer

from perturbax.bounds.pace import show_time
from perturbax.cli._text import say, show_table
from perturbax.errors import InputError
from perturbax.formats import Incident
from perturbax.recovery import Account, read_account

app = typer.Typer()
_MOST_HOSTS = 10
Table = tuple[list[str], list[list[str]]]


@app.command()
def report(
    run: Annotated[str, typer.Argument(help="The run's directory, on a disk or in a bucket.")],
    html: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Also write one page with a timeline to this file."),
    ] = None,
) -> None:
    """List a run's incidents, with its goodput and the hosts that fail most."""
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html is {html}. Name a file that ends in .html.")
    account = read_account(run)
    for line in summarise(account):
        say(line)
    for table in tabulate(account).values():
        show_table(*table)
    if html:
        write_report(account, html)
        say(f"Wrote {html}.")


def write_report(account: Account, path: Path) -> None:
    from perturbax.cli._report_page import make_page  # Matplotlib is slow to import.

    path.write_text(make_page(account, summarise(account), tabulate(account)), "utf-8")


def summarise(account: Account) -> list[str]:
    live, count = [x for x in account.saves if not x.aside], len(account.incidents)
    reached = f"has reached step {live[-1].step}" if live else "has no save"
    lines = [f"{account.where} {reached}, with {count or 'no'} incident{'s' * (count != 1)}."]
    if (tally := account.tally) and (goodput := account.goodput) is not None:
        lines.append(
            f"Goodput is {goodput:.1%} of {show_time(tally.up + tally.restarting)}. It has lost "
            f"{show_time(tally.saving)} to saving, {show_time(tally.restarting)} to restarting and "
            f"{show_time(tally.repeating)} to repeating work."
        )
    if account.skips:
        lines.append(f"Skipped steps: {', '.join(f'{a} to {b}' for a, b in account.skips)}.")
    if any(x.is_estimate for x in account.incidents):
        lines.append("Nothing witnessed the deaths with a ~, so their steps are estimates.")
    return lines


def tabulate(account: Account) -> dict[str, Table]:
    """The tables that have any rows, by their titles."""
    heads = ["", "Time (UTC)", "Kind", "Step", "Hosts", "Went on from", "Steps lost", "Time lost"]
    incidents = [[str(n), *_describe(x)] for n, x in enumerate(account.incidents, 1)]
    hosts = [[x, str(n), show_time(seconds)] for x, n, seconds in account.hosts[:_MOST_HOSTS]]
    tables = {
        "Incidents": ([*heads, "Cause"], incidents),
        "The hosts that fail most": (["Host", "Incidents", "Time lost"], hosts),
    }
    return {title: table for title, table in tables.items() if table[1]}


def _describe(x: Incident) -> list[str]:
    when, about = datetime.datetime.fromtimestamp(x.time, datetime.UTC), "~" * x.is_estimate
    source = x.source or ""
    if not x.is_exact:
        cost = "not observed" if x.iteration_cost is None else f"{x.iteration_cost} steps"
        source += f" (approximate; iteration cost: {cost})"
    lost = f"{about}{x.steps_lost}", show_time(x.seconds_lost) if x.seconds_lost else ""
    cause = " ".join(x.cause.split())
    return [
        f"{when:%Y-%m-%d %H:%M:%S}",
        x.kind,
        f"{about}{x.step}",
        ", ".join(x.hosts),
        source,
        *lost,
        cause,
    ]
