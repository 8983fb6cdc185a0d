"""One background thread, with a queue that cannot grow."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_log = logging.getLogger("perturbax")


class Background:
    """Runs jobs in order, holds at most one of each kind, and keeps the first error."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"perturbax-{name}")
        self._jobs: dict[str, Future[None]] = {}
        self.error: Exception | None = None

    def submit(self, kind: str, job: Callable[[], None]) -> None:
        self.wait(kind)
        self._jobs[kind] = self._thread.submit(self._run, job)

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

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            _log.error("%s", error)  # The script may end before anything can raise it.
            self.error = self.error or error
