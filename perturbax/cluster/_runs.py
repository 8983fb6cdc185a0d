"""Fetching small shards that lie side by side in one request: a rank may want thousands."""

from collections.abc import Iterable, Iterator

import numpy as np

from perturbax.cluster._link import Fetch, Link

_SMALL, _LONGEST_RUN = 2**16, 2**18  # A larger part repays a request, and is not worth a copy.
_MOST_STAGED = 2**20  # Bytes that wait to be copied to their places.
_WIDEST_GAP = 64  # Padding between parts is fetched along with them.


def fetch_in_runs(link: Link, parts: Iterable[Fetch]) -> None:
    """As `link.fetch`, with fewer requests."""
    asked: list[Fetch] = []
    staged: list[tuple[Fetch, list[Fetch]]] = []

    def flush() -> None:
        link.fetch(asked)
        for whole, run in staged:
            for _, _, offset, out in run:
                start = offset - whole.offset
                out[:] = whole.out[start : start + len(out)]
        asked.clear()
        staged.clear()

    size = 0
    for run in find_runs(parts):
        asked.append(whole := cover(run))
        if len(run) > 1:
            staged.append((whole, run))
            size += len(whole.out)
        if size >= _MOST_STAGED:
            flush()
            size = 0
    flush()


def find_runs(parts: Iterable[Fetch]) -> Iterator[list[Fetch]]:
    """`parts` in their order, with those together that one request can get."""
    run: list[Fetch] = []
    for part in parts:
        if run and not _continues(run, part):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def cover(run: list[Fetch]) -> Fetch:
    """The one part that has all bytes of `run`."""
    if len(run) == 1:
        return run[0]
    size = run[-1].offset + len(run[-1].out) - run[0].offset
    return run[0]._replace(out=np.empty(size, np.uint8))


def _continues(run: list[Fetch], part: Fetch) -> bool:
    rank, key, offset, out = run[-1]
    return (
        (rank, key) == part[:2]
        and max(len(out), len(part.out)) <= _SMALL
        and 0 <= part.offset - offset - len(out) < _WIDEST_GAP
        and part.offset + len(part.out) - run[0].offset <= _LONGEST_RUN
    )
