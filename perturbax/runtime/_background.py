"""One background thread, with a bounded queue."""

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
    """Runs jobs in order, and keeps the first error. Callers wait for room before they submit."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"perturbax-{name}")
        self._jobs: list[tuple[str, Future[None]]] = []
        self.error: Exception | None = None

    def submit(self, kind: str, step: int, job: _Job) -> None:
        self._jobs = [*self._unfinished(), (kind, self._thread.submit(self._run, kind, step, job))]

    def wait(self) -> None:
        """Wait for all jobs."""
        for _, future in self._jobs:
            future.result()

    def wait_for_room(self, kind: str, most: int) -> None:
        """Wait for the oldest job of this kind, so that one more does not lengthen the queue.

        Behind a job of another kind, the queue may grow to `most`.
        """
        jobs = self._unfinished()
        own = [future for key, future in jobs if key == kind]
        if own and (jobs[0][0] == kind or len(own) >= most):
            own[0].result()

    def take_error(self) -> Exception | None:
        """Wait for all jobs, and hand over the first error since the last call."""
        self.wait()
        error, self.error = self.error, None
        return error

    def close(self) -> None:
        self._thread.shutdown()

    def _unfinished(self) -> list[tuple[str, Future[None]]]:
        return [(kind, future) for kind, future in self._jobs if not future.done()]

    def _run(self, kind: str, step: int, job: _Job) -> None:
        start = time.perf_counter()
        try:
            if (size := job()) is not None:
                self._metrics.wrote(kind, step, size, time.perf_counter() - start)
        except Exception as error:
            if isinstance(error, RuntimeError) and not threading.main_thread().is_alive():
                error = StorageError(
                    f"The script ended before step {step} was written, so it is lost. Call "
                    "`close`, or use the Manager in a `with` block."
                )
            self.error = self.error or error
            self._metrics.failed(kind, step, error)  # The script may end before anything can raise.
