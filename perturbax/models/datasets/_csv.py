"""A table of numbers, as a publisher or a spreadsheet saves it."""

import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from perturbax.errors import InputError
from perturbax.models.datasets._files import read_bytes

_SEPARATORS = "\t;|,"  # The comma is last because it may be a decimal mark.


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    values: np.ndarray  # float64[rows, columns]
    lines: np.ndarray  # The line of the file that each row came from.

    def require(self, valid: np.ndarray, values: np.ndarray, expected: str) -> None:
        """Raise an error that names the first of `values` that is not `valid`."""
        if not valid.all():
            where = tuple(np.argwhere(~valid)[0])
            raise InputError(
                f"{self.path}, line {self.lines[where[0]]}: found {values[where]:g} where "
                f"{expected} should be. Correct or remove the line."
            )


def read_table(path: Path, columns: Sequence[str] = ()) -> Table:
    """Read the numbers, or the named `columns`, passing over empty rows and titles above them."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    lines = {n: s for n, s in enumerate(text.splitlines(), 1) if s.strip(_SEPARATORS + ' "')}
    middle = list(lines.values())[len(lines) // 2] if lines else ""
    separator = next((s for s in _SEPARATORS if s in middle), " ")
    titles, rows, numbers = [], [], []
    places, width = [], 0
    for number, line in lines.items():
        where = f"{path}, line {number}"
        cells = _split(line.rstrip(separator + " "), separator, where)
        if not rows:
            if sum(map(_is_number, cells)) < 2:
                titles.append(cells)
                continue
            places, width = _find(columns, titles, path) if columns else ([], len(cells))
        if len(cells) > width or len(cells) <= max(places, default=width - 1):
            raise InputError(
                f"{where} has {len(cells)} values, but an earlier line has {width}. "
                "Correct or remove the one that is wrong."
            )
        rows.append(_numbers([cells[i] for i in places] or cells, where))
        numbers.append(number)
    if not rows:
        raise InputError(f"{path} has no rows of numbers. It should be a CSV file.")
    return Table(path, np.stack(rows), np.array(numbers))


def _find(columns: Sequence[str], titles: list[list[str]], path: Path) -> tuple[list[int], int]:
    """Where the columns are, and how many there are, by the title that names each once."""
    for title in titles:
        names = ["".join(filter(str.isalnum, cell)).lower() for cell in title]
        if all(names.count(column.lower()) == 1 for column in columns):
            return [names.index(column.lower()) for column in columns], len(names)
    raise InputError(f"{path} needs a header line that names {', '.join(columns)} once each.")


def _numbers(cells: list[str], where: str) -> np.ndarray:
    try:
        return np.array(cells, float)
    except ValueError:
        word = next(cell for cell in cells if not _is_number(cell))
        found = repr(word[:40]) if word.strip() else "an empty cell"
        raise InputError(
            f"{where}: found {found} where a number should be. Correct or remove the line."
        ) from None


def _split(line: str, separator: str, where: str) -> list[str]:
    if separator != ",":
        line = line.replace(",", ".")
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{where} is not CSV ({error}). Correct or remove the line.") from None


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
