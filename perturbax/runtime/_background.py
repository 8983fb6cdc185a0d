"""Background threads, with bounded queues."""

import collections
import concurrent.futures
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from perturbax.errors import StorageError
from perturbax.formats import Capture
from perturbax.runtime._metrics import Metrics

_Job = Callable[[], int | None]  # Returns the bytes written, or None if it had nothing to do.
_T = TypeVar("_T")


def using_up(capture: Capture, call: Callable[[Capture], _T]) -> Callable[[], _T]:
    """`call` on `capture`, of which it lets go before anyone hears that it is done."""
    held = [capture]
    return lambda: call(held.pop())


class Background:
    """Runs the jobs of each kind in order, and keeps the first error.

    Callers wait for room before they submit.
    """

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._metrics = metrics
        self._threads = collections.defaultdict(lambda: ThreadPoolExecutor(1, f"perturbax-{name}"))
        self._jobs: list[tuple[str, Future[None]]] = []
        self.error: Exception | None = None

    @property
    def kinds(self) -> set[str]:
        """Those that have work."""
        return {kind for kind, _ in self._unfinished()}

    def submit(
        self, kind: str, step: int, job: _Job, after: Callable[[], object] = lambda: None
    ) -> None:
        """Run `job` once `after` has returned. That wait does not count as its time."""
        future = self._threads[kind].submit(self._run, kind, step, job, after)
        self._jobs = [*self._unfinished(), (kind, future)]

    def submit_last(self, step: int, job: _Job) -> None:
        """Run `job` once all jobs so far are over."""
        earlier = [future for _, future in self._jobs]
        self.submit("full", step, job, lambda: concurrent.futures.wait(earlier))

    def wait(self) -> None:
        """Wait for all jobs."""
        for _, future in self._jobs:
            future.result()

    def wait_for_room(self, kind: str, most: int) -> None:
        """Wait until one more job of this kind makes no more than `most`, or else just one."""
        own = [future for key, future in self._unfinished() if key == kind]
        concurrent.futures.wait(own[: max(len(own) + 1 - max(most, 1), 0)])

    def take_error(self) -> Exception | None:
        """Wait for all jobs, and hand over the first error since the last call."""
        self.wait()
        error, self.error = self.error, None
        return error

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()

    def _unfinished(self) -> list[tuple[str, Future[None]]]:
        return [(kind, future) for kind, future in self._jobs if not future.done()]

    def _run(self, kind: str, step: int, job: _Job, after: Callable[[], object]) -> None:
        try:
            after()
            start, patched = time.perf_counter(), self._metrics.values["patch/bytes"]
            if (size := job()) is not None:
                beside = self._metrics.values["patch/bytes"] - patched if kind == "full" else 0
                self._metrics.wrote(kind, step, size, time.perf_counter() - start, beside)
        except Exception as error:
            if isinstance(error, RuntimeError) and not threading.main_thread().is_alive():
                error = StorageError(
                    f"The script ended before step {step} was written, so it is lost. Call "
                    "`close`, or use the Manager in a `with` block."
                )
            self.error = self.error or error
            self._metrics.failed(kind, step, error)  # The script may end before anything can raise.
