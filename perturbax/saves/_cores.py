"""Running jobs that are limited by the processor on all the cores that this process may use."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable

from perturbax.storage import in_parallel

# Jobs hold the GIL between their stages, so more threads than this would only wait for it.
_MOST_THREADS = 16


def on_all_cores(jobs: Iterable[Callable[[], None]]) -> None:
    """Do `jobs`, taking each only when a thread is free for it, and none after one has failed."""
    rest, lock, stop = iter(jobs), threading.Lock(), threading.Event()
    first = list(itertools.islice(rest, min(_num_cores(), _MOST_THREADS)))
    count = len(first)

    def take() -> Callable[[], None] | None:
        with lock:
            if stop.is_set():
                return None
            return first.pop(0) if first else next(rest, None)

    def work(_: int) -> None:
        try:
            while job := take():
                job()
        finally:
            stop.set()

    in_parallel(work, range(count), count)


def _num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
