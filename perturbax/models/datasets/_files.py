"""Finding a data set's files, and saying where to get those that are missing."""

import fnmatch
import gzip
import os
import zlib
from pathlib import Path

from perturbax.errors import InputError

PathLike = str | os.PathLike[str]


def matches(folder: Path, pattern: str) -> list[Path]:
    """The files in `folder` that match, in any letter case. Of `x` and `x.gz`, only `x`."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        name = path.name.lower().removesuffix(".gz")
        if path.is_file() and fnmatch.fnmatchcase(name, pattern):
            found.setdefault(name, path)
    return list(found.values())


def find(where: PathLike, patterns: list[str], source: str) -> Path:
    """`where` if it is a file, else the first file in it that matches the earliest pattern."""
    where = Path(where).expanduser()
    if where.is_file():
        return where
    for pattern in patterns:
        if found := matches(where, pattern):
            return found[0]
    raise InputError(f"There is no {patterns[0]} or {patterns[0]}.gz in {where}. {source}")


def read_bytes(path: Path) -> bytes:
    """The contents of a file, decompressed if its name ends in `.gz`."""
    data = path.read_bytes()
    try:
        return gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole gzip file ({error}). Download it again or, if it is already "
            "unpacked, take .gz off its name."
        ) from None
