"""Collects the commands, and turns errors into one line and an exit status."""

import io
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from perturbax.cli import (
    _demo,
    _export,
    _fork,
    _inspect,
    _plan,
    _prune,
    _report,
    _reproduce_codes,
    _reproduce_faults,
    _rewind,
    _run,
    _soak,
)
from perturbax.cli._text import complain
from perturbax.errors import PerturbaxError


class _Commands(TyperGroup):
    """The root of the commands. Typer's help would show `<bool>` as if a flag took a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _hide_flag_types(self, ctx)
        return super().parse_args(ctx, args)


def _hide_flag_types(command: Any, ctx: Any) -> None:
    for option in command.get_params(ctx):  # These include `--help`.
        if getattr(option, "is_flag", False):
            option.metavar = ""
    for each in getattr(command, "commands", {}).values():
        _hide_flag_types(each, ctx)


app = typer.Typer(
    cls=_Commands,
    help="Make failures in JAX training cheap.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
reproduce = typer.Typer(help="Repeat an experiment from the two papers.", no_args_is_help=True)
reproduce.add_typer(_reproduce_faults.app)
reproduce.add_typer(_reproduce_codes.app)
for module in _demo, _run, _inspect, _report, _export, _fork, _rewind, _prune, _plan, _soak:
    app.add_typer(module.app)
app.add_typer(reproduce, name="reproduce")


def main() -> None:
    """Run the command named in `sys.argv`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may have no way to write a user's text.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="perturbax")
    except (PerturbaxError, OSError) as error:
        complain("Error", error)
        sys.exit(1)
