"""The `perturbax` command."""

from perturbax.cli._app import main

__all__ = ["main"]
