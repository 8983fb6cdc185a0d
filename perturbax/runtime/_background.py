"""One background thread, with a queue that cannot grow."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from perturbax.runtime._metrics import Metrics

_Job = Callable[[], int | None]  # Returns the bytes written, or None if it had nothing to do.


class Background:
    """Runs jobs in order, holds at most one of each kind, and keeps the first error."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"perturbax-{name}")
        self._jobs: dict[str, Future[None]] = {}
        self.error: Exception | None = None

    def submit(self, kind: str, step: int, job: _Job) -> None:
        self.wait(kind)
        self._jobs[kind] = self._thread.submit(self._run, kind, step, job)

    def wait(self, kind: str | None = None) -> None:
        """Wait for the job of this kind, or for all."""
        for key, future in self._jobs.items():
            if kind in (None, key):
                future.result()

    def take_error(self) -> Exception | None:
        """Wait for all jobs, and hand over the first error since the last call."""
        self.wait()
        error, self.error = self.error, None
        return error

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self, kind: str, step: int, job: _Job) -> None:
        start = time.perf_counter()
        try:
            if (size := job()) is not None:
                self._metrics.wrote(kind, step, size, time.perf_counter() - start)
        except Exception as error:
            self.error = self.error or error
            self._metrics.failed(kind, step, error)  # The script may end before anything can raise.
