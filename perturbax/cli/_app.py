"""Collects the commands, and turns errors into one line and an exit status."""

import sys

import typer

from perturbax._errors import PerturbaxError

app = typer.Typer(
    help="Make failures in JAX training cheap.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    """Run the command named in `sys.argv`."""
    try:
        app(prog_name="perturbax")
    except (PerturbaxError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
