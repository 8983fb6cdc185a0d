"""Printing text that comes from users' files, so that it stays text."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_WIDEST = 10_000  # Outside a terminal, no line is broken.


def printable(text: object) -> str:
    """`text` on one line, with control characters spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(line: str) -> None:
    print(printable(line))


def complain(label: str, message: object) -> None:
    print(f"{label}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def show_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(head, overflow="fold") for head in heads))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _WIDEST).print(table)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Print warnings as sentences, without the line of code that gave them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        complain("Warning", warning.message)
