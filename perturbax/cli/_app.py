"""Collects the commands, and turns errors into one line and an exit status."""

import sys

import typer

from perturbax.cli import (
    _demo,
    _export,
    _inspect,
    _plan,
    _reproduce_codes,
    _reproduce_faults,
    _run,
    _soak,
)
from perturbax.cli._text import complain
from perturbax.errors import PerturbaxError

app = typer.Typer(
    help="Make failures in JAX training cheap.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
reproduce = typer.Typer(help="Repeat an experiment from the two papers.", no_args_is_help=True)
reproduce.add_typer(_reproduce_faults.app)
reproduce.add_typer(_reproduce_codes.app)
for module in _demo, _run, _inspect, _export, _plan, _soak:
    app.add_typer(module.app)
app.add_typer(reproduce, name="reproduce")


def main() -> None:
    """Run the command named in `sys.argv`."""
    try:
        app(prog_name="perturbax")
    except (PerturbaxError, OSError) as error:
        complain("Error", error)
        sys.exit(1)
