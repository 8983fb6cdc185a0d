"""Work on the host's CPU, as jobs that each finish one batch of rows while it is in the cache."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from perturbax.checkpoint.runs import piece_length
from perturbax.layout.boxes import allocate

Job = Callable[[], None]
RunJobs = Callable[[Iterable[Job]], None]  # Does them all, in any order and on any threads.
_T = TypeVar("_T")

_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # Where there are such registers, XLA would use half.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # The other cores have other jobs.
}


class Task(NamedTuple):
    """Some rows of a program's inputs, and what to do with those rows of its outputs."""

    inputs: Sequence[np.ndarray]
    finish: Callable[..., None]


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


def jit_for_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for the program of a job. Call the result `on_host`."""
    return jax.jit(function, compiler_options=_COMPILER_OPTIONS if _knows_options() else None)


def batch_length(count: int, width: int) -> int:
    """The rows in a batch, for `count` rows in all. Many states share it, and so a program."""
    return min(1 << (count - 1).bit_length(), piece_length(width))


def in_batches(
    items: Iterable[_T], length_of: Callable[[_T], int], length: int
) -> Iterator[list[tuple[_T, slice]]]:
    """Put items of at most `length` rows into batches of that many, each with its place there."""
    batch, used = [], 0
    for item in items:
        count = length_of(item)
        if count == length:
            yield [(item, slice(0, length))]
            continue
        if used + count > length:
            yield batch
            batch, used = [], 0
        batch.append((item, slice(used, used + count)))
        used += count
    if batch:
        yield batch


def join_rows(arrays: Sequence[np.ndarray], length: int) -> np.ndarray:
    """`arrays` end to end, and zeros up to `length` rows: the first itself, if it has all."""
    first, used = arrays[0], sum(map(len, arrays))
    if len(first) == length:
        return first
    joined = allocate((length, *first.shape[1:]), first.dtype)
    np.concatenate(arrays, out=joined[:used])
    joined[used:].view(np.uint8).fill(0)
    return joined


def batch_jobs(
    program: Callable[..., Sequence[Any]], tasks: Iterable[Task], length: int
) -> Iterator[Job]:
    """Jobs that do `tasks` of at most `length` rows. The program only ever sees that many."""
    for batch in in_batches(tasks, lambda task: len(task.inputs[0]), length):
        yield functools.partial(_run_batch, program, batch, length)


def _run_batch(
    program: Callable[..., Sequence[Any]], batch: Sequence[tuple[Task, slice]], length: int
) -> None:
    inputs = [join_rows(xs, length) for xs in zip(*(x.inputs for x, _ in batch), strict=True)]
    with on_host(x.dtype for x in inputs):
        outputs = [np.asarray(x) for x in program(*inputs)]
    for task, place in batch:
        task.finish(*(x[place] for x in outputs))


@functools.cache
def _knows_options() -> bool:
    """Whether this version of XLA does. They only affect speed."""
    try:
        with on_host():
            jax.jit(lambda: None, compiler_options=_COMPILER_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
