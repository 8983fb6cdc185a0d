"""`perturbax plan`."""

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perturbax.errors import InputError

if TYPE_CHECKING:
    from perturbax.bounds import Plan

app = typer.Typer()


def _assumed(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Assumptions")


def _measured(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Measured in a drill")


@app.command()
def plan(
    state_size: Annotated[str, typer.Option(help="Size of the whole state, such as 80GB.")],
    hosts: Annotated[int, typer.Option(help="Number of hosts in the job.")],
    step_time: Annotated[str, typer.Option(help="Time of one training step, such as 1.5s.")],
    bandwidth: Annotated[
        str, typer.Option(help="Rate to storage for all hosts together, such as 2GB/s.")
    ],
    mtbf: Annotated[
        str | None, typer.Option(help="Mean time between the job's failures, such as 6h.")
    ] = None,
    host_mtbf: Annotated[
        str | None, typer.Option(help="Mean time between one host's failures, such as 1y.")
    ] = None,
    outages: Annotated[float, _assumed("Share of failures that take every host.")] = 0.05,
    spread: Annotated[float, _assumed("Chance that a failure takes one more host.")] = 0.1,
    group_size: Annotated[int, _assumed("Hosts that share checksums.")] = 8,
    host_bandwidth: Annotated[str, _assumed("Rate at which a host copies its shards.")] = "10GB/s",
    shards: Annotated[int, _assumed("Shards in the state: split leaves times devices.")] = 0,
    bits: Annotated[int | None, _assumed("Consider only delta with this many bits.")] = None,
    restart: Annotated[
        str, _measured("Time from a failure to the next step, without reading storage.")
    ] = "60s",
    full_pause: Annotated[
        str | None, _measured("How long a full checkpoint holds up the loop.")
    ] = None,
    patch_pause: Annotated[str | None, _measured("How long a patch holds up the loop.")] = None,
    snapshot_pause: Annotated[
        str | None, _measured("How long a snapshot holds up the loop, with tolerate=1.")
    ] = None,
    patch_cost: Annotated[
        float | None, _measured("Steps lost by recovering from a fresh patch of --bits bits.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Recommend checkpoint settings, and predict the time that failures will cost."""
    arguments = {name: value for name, value in locals().items() if name != "as_json"}
    from perturbax import bounds

    try:
        found = bounds.plan(**arguments)
    except InputError as error:
        names = f"`({'|'.join(arguments)})`"
        raise InputError(
            re.sub(names, lambda m: f"--{m[1]}".replace("_", "-"), str(error))
        ) from None
    record = {"format_version": 1, "policy": found.policy, **dataclasses.asdict(found)}
    typer.echo(json.dumps(record, indent=2) if as_json else _describe(found, group_size))


def _describe(found: "Plan", group_size: int) -> str:
    settings = [f"full_every={found.full_every}"]
    if found.policy:
        settings += [f"policy={found.policy}", f"patch_every={found.patch_every}"]
    if found.snapshot_every:
        settings += ["local_dir=local_dir", f"snapshot_every={found.snapshot_every}"]
        settings += [f"tolerate={found.tolerate}", f"group_size={group_size}"]
    background = f"Plain, in the background, every {found.background_every} steps"
    rows = {
        "These settings": found.time_lost,
        "  saving": found.time_saving,
        "  restarting": found.time_restarting,
        "  repeating work": found.time_reworking,
        background: found.background_time_lost,
        f"Plain, blocking, every {found.daly_every} steps (Daly's optimum)": found.daly_time_lost,
    }
    width = max(map(len, rows))
    return "\n".join(
        [
            "px.Manager(",
            *(f"    {setting}," for setting in ["directory", *settings]),
            ")",
            "",
            "Predicted share of time lost",
            *(f"  {label:{width}}  {share:7.2%}" for label, share in rows.items()),
            "",
            f"These settings write {found.bytes_ratio:.0%} of the bytes that Daly's optimum does.",
        ]
    )
