"""What the `_async` methods return: a way to wait for writes that are under way."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from perturbax.runtime._background import Background


class Response:
    """Orbax's `AsyncResponse`. It is complete once every level has written its part."""

    def __init__(self, parts: Sequence[Future[None]] = (), value: bool = True) -> None:
        self._parts, self._value = parts, value

    def result(self, timeout: float | None = None) -> bool:
        """Wait for the write, and raise its error, or `TimeoutError` after `timeout` seconds."""
        start = time.monotonic()
        for part in self._parts:
            part.result(None if timeout is None else timeout - (time.monotonic() - start))
        return self._value

    def on_complete(self, callback: Callable[[bool], None]) -> None:
        """Call `callback` with the result, unless the write fails."""

        def call() -> None:
            if not any(part.exception() for part in self._parts):
                callback(self._value)

        if self.is_done:
            call()
        else:  # Not on a level's thread, for which the callback might wait.
            threading.Thread(target=call, name="perturbax-callback").start()

    @property
    def is_done(self) -> bool:
        return all(part.done() for part in self._parts)

    @property
    def has_failed(self) -> bool:
        return any(part.done() and part.exception() for part in self._parts)


def after(background: Background, step: int, then: Callable[[], None] = lambda: None) -> Future:
    """Ends as the jobs that `background` has now do. If they succeed, it first calls `then`."""
    outcome: Future[None] = Future()

    def mark() -> None:
        try:
            if background.error is None:
                then()
        finally:
            if background.error:
                outcome.set_exception(background.error)
            else:
                outcome.set_result(None)

    background.submit_last(step, mark)
    return outcome
