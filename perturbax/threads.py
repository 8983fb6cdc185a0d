"""Threads that still take work while the interpreter exits, when the last step is being saved.

`ThreadPoolExecutor` refuses work from the moment that the main thread ends.
"""

import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
# Jobs hold the GIL between their stages, so more threads than this would only wait for it.
_MOST_THREADS = 16


class Threads(Executor):
    """Up to `width` daemon threads. One thread at a time may submit, and calls start in order."""

    def __init__(self, width: int, name: str) -> None:
        self._width, self._name = width, name
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_cancelled = False

    def submit(self, fn: Callable[..., _R], /, *args: Any, **kwargs: Any) -> Future[_R]:
        future: Future[_R] = Future()
        self._calls.put((future, lambda: fn(*args, **kwargs)))
        if len(self._threads) < self._width:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:  # Early releases of Python 3.12 start no thread at exit.
                if not self._threads:
                    self._run_next()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_cancelled |= cancel_futures
        threads, self._threads = self._threads, []
        for _ in threads:
            self._calls.put(None)
        for thread in threads if wait else ():
            thread.join()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A method of its own, so that an idle thread holds on to nothing of its last call."""
        if (item := self._calls.get()) is None:
            return False
        future, call = item
        if self._is_cancelled:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True


class Latch:
    """Opens once. Unlike `Event` and `Thread.join`, it is safe under interrupts and handlers."""

    def __init__(self) -> None:
        self.is_open = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def open(self) -> None:
        self.is_open = True
        self._lock.release()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it is open, after at most so long. One waiter hears at once, and others soon."""
        deadline = time.monotonic() + seconds
        while not self.is_open and (left := deadline - time.monotonic()) > 0:
            self._lock.acquire(timeout=min(left, 0.05))
        return self.is_open


def in_parallel(call: Callable[[_T], _R], items: Iterable[_T], width: int = 64) -> list[_R]:
    """`call` for each item, with up to `width` running at a time."""
    items = list(items)
    if len(items) < 2:
        return list(map(call, items))
    with Threads(width, "perturbax-storage") as threads:
        return list(threads.map(call, items))


def on_all_cores(jobs: Iterable[Callable[[], None]]) -> None:
    """Do `jobs`, taking each only when a thread is free for it, and none after one has failed."""
    rest, lock, stop = iter(jobs), threading.Lock(), threading.Event()
    first = list(itertools.islice(rest, num_cores()))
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


def num_cores() -> int:
    """How many `on_all_cores` uses."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, _MOST_THREADS)
