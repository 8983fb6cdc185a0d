"""Threads that still take work while the interpreter exits, when the last step is being saved.

`ThreadPoolExecutor` refuses work from the moment that the main thread ends.
"""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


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
            thread.start()
            self._threads.append(thread)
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


def in_parallel(call: Callable[[_T], _R], items: Iterable[_T], width: int = 64) -> list[_R]:
    """`call` for each item, with up to `width` running at a time."""
    items = list(items)
    if len(items) < 2:
        return list(map(call, items))
    with Threads(width, "perturbax-storage") as threads:
        return list(threads.map(call, items))
