"""Run one program on the host's CPU over the rows of many NumPy arrays, a batch at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perturbax.layout.boxes import allocate

# Values in a batch: few enough to stay in the cache and take little memory, and enough to repay a
# dispatch and to give several cores work.
_LEAST_BATCH, _MOST_BATCH, _NUM_BATCHES = 2**19, 2**22, 128


class Values(NamedTuple):
    """The rows of `array` that `ids` lists; None is all."""

    array: np.ndarray
    ids: np.ndarray | None = None

    @property
    def count(self) -> int:  # type: ignore
        return len(self.array if self.ids is None else self.ids)

    def rows(self, span: slice) -> slice | np.ndarray:
        return span if self.ids is None else self.ids[span]


class Task(NamedTuple):
    """Each row of the `outputs` is a function of that row of the `inputs`."""

    inputs: Sequence[Values]
    outputs: Sequence[Values]


def host_device() -> Any:
    """This process's CPU device; None if JAX's CPU back end is switched off."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


@contextlib.contextmanager
def on_host(dtypes: Iterable[np.dtype] = ()) -> Iterator[None]:
    """In this thread, programs on NumPy arrays of these types run on the CPU and keep all bits."""
    wide = any(dtype.itemsize == 8 for dtype in dtypes)
    with jax.default_device(host_device()), jax.enable_x64(wide):
        yield


def run_in_batches(
    program: Callable[..., Sequence[Any]], tasks: Iterable[Task], count: int, width: int
) -> Iterator[Task]:
    """Do `tasks`, which have at most `count` rows in all, each of `width` values.

    Yields each, in order, once it is done. The program only ever sees one size of batch, which many
    states share.
    """
    values = min(max(count * width // _NUM_BATCHES, _LEAST_BATCH), _MOST_BATCH)
    size = min(1 << max(values // width, 1).bit_length() - 1, 1 << (count - 1).bit_length())
    buffers: list[np.ndarray] = []
    spans: list[tuple[Task, slice, slice]] = []  # A task's rows, and their place in the batch.

    def flush(inputs: Sequence[np.ndarray]) -> Iterator[Task]:
        with on_host(x.dtype for x in inputs):
            results = [np.asarray(x) for x in program(*inputs)]
        for task, span, place in spans:
            for out, result in zip(task.outputs, results, strict=True):
                out.array[out.rows(span)] = result[place]
        done = [task for task, span, _ in spans if span.stop == task.inputs[0].count]
        spans.clear()
        yield from done

    for task in tasks:
        start, total = 0, task.inputs[0].count
        if not total and not spans:
            yield task
        elif not total:
            spans.append((task, slice(0, 0), slice(spans[-1][2].stop, spans[-1][2].stop)))
        while start < total:
            used = spans[-1][2].stop if spans else 0
            length = min(total - start, size - used)
            span, place = slice(start, start + length), slice(used, used + length)
            inputs = [x.array[x.rows(span)] for x in task.inputs]
            if length < size:
                buffers = buffers or [_blank((size, *x.shape[1:]), x.dtype) for x in inputs]
                for buffer, x in zip(buffers, inputs, strict=True):
                    buffer[place] = x
                inputs = buffers
            spans.append((task, span, place))
            start += length
            if place.stop == size:
                yield from flush(inputs)
    if spans:
        yield from flush(buffers)


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    buffer = allocate(shape, dtype)
    buffer.view(np.uint8).fill(0)
    return buffer
