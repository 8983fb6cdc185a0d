"""Replay stored patches on sites, wherever they were written."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from perturbax.checkpoint import quantise
from perturbax.checkpoint._numbers import Numbers
from perturbax.checkpoint.batches import on_host
from perturbax.checkpoint.runs import RowChanges, Rows
from perturbax.layout.boxes import allocate

_decode = jax.jit(quantise.decode)


class Run(NamedTuple):
    """Some rows of a site, and what each of some patches does to them."""

    layout: Rows
    values: np.ndarray  # The rows, which are updated in place.
    read: Sequence[Callable[[], RowChanges] | None]  # Oldest first; None if it leaves them alone.


def replay_jobs(runs: Sequence[Run]) -> Iterator[Callable[[], None]]:
    """Jobs that bring the `values` of all runs up to date. They may run at the same time.

    Short runs of one width and type are decoded together, so all leaves share one program.
    """
    alike = collections.defaultdict(list)
    for run in runs:
        if run.layout.is_coded:
            alike[run.layout.width, run.layout.dtype].append(run)
        elif any(run.read):
            yield functools.partial(_copy_rows, run)
    for some in alike.values():
        size, batch, used = _batch_size(some[0].layout, sum(len(x.values) for x in some)), [], 0
        for run in (run for run in some if any(run.read)):
            if used + len(run.values) > size:
                yield functools.partial(_decode_batch, batch, size)
                batch, used = [], 0
            batch.append((run, used))
            used += len(run.values)
        if batch:
            yield functools.partial(_decode_batch, batch, size)


def compile_replay(sites: Iterable[Rows]) -> None:
    """Compile what `replay_jobs` will run for all the runs of these sites."""
    alike = collections.defaultdict(list)
    for rows in sites:
        if rows.is_coded:
            alike[rows.width, rows.dtype].append(rows)
    for layout, *others in alike.values():
        size = _batch_size(layout, layout.count + sum(rows.count for rows in others))
        with on_host([layout.dtype]):
            _decode(*_blank(layout, size))


def _batch_size(layout: Rows, total: int) -> int:
    return min(1 << (total - 1).bit_length(), layout.run_length)


def _blank(layout: Rows, size: int) -> tuple[quantise.Coded, np.ndarray]:
    """Room for a batch's codes and values."""
    values, ends = allocate((size, layout.width), layout.dtype), Numbers.of(layout.dtype).int
    headers = (np.zeros(size, dtype) for dtype in (np.uint16, ends, ends))
    return quantise.Coded(allocate(values.shape, np.uint8), *headers), values


def _copy_rows(run: Run) -> None:
    for read in filter(None, run.read):
        changes = read()
        run.values[changes.ids] = changes.rows


def _decode_batch(batch: Sequence[tuple[Run, int]], size: int) -> None:
    """All patches in turn, so that the rows stay in the cache from one to the next."""
    layout = batch[0][0].layout
    coded, values = _blank(layout, size)
    for run, offset in batch:
        values[offset : offset + len(run.values)] = run.values
    for n in range(len(batch[0][0].read)):
        found = [(read(), offset) for run, offset in batch if (read := run.read[n])]
        coded.codes.fill(quantise.KEEP)
        for changes, offset in found:
            for field, part in zip(coded, changes.coded, strict=True):  # type: ignore
                field[changes.coded_ids + offset] = part  # type: ignore
        # NumPy's 64-bit leaves are never in blocks, so whatever is 64-bit here was so in JAX.
        with on_host([layout.dtype]):
            values = np.asarray(_decode(coded, values)) if found else values
        if any(len(changes.ids) for changes, _ in found):
            values = values.copy()
            for changes, offset in found:
                values[changes.ids + offset] = changes.rows
    for run, offset in batch:
        run.values[:] = values[offset : offset + len(run.values)]
