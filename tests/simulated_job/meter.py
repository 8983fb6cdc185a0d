"""Counting what one rank does, phase by phase."""

import collections
import contextlib
import dataclasses
import heapq
import threading
import time
import tracemalloc


@dataclasses.dataclass
class Cost:
    """Of one phase. `bytes` and `requests` go by "store", "link" and "coordinator", in and out."""

    bytes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    requests: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    in_sequence: int = 0  # Requests to the store and the coordinator that wait for one another.
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak: int = 0  # Of all memory that the rank has taken since it started, if that is traced.
    rise: int = 0  # The part of `peak` that it did not hold before this phase.


class Meter:
    """Each request to the store or the coordinator takes `latency` seconds."""

    def __init__(self, latency=0.0):
        self.latency, self.costs, self.current = latency, {}, None
        self._lock, self._open = threading.Lock(), None
        self._depths = collections.Counter()  # By thread.

    def count(self, way, size, requests=1):
        """Note requests that go one after another, and the bytes of them all."""
        waits = requests * (way != "link")
        with self._lock:
            if self._open:
                self._open.bytes[way] += size
                self._open.requests[way] += requests
                self._depths[threading.get_ident()] += waits
        if self.latency and waits:
            time.sleep(self.latency * waits)

    def begin(self, name):
        """End the current phase, and start this one unless it is None."""
        with self._lock:
            held, peak = tracemalloc.get_traced_memory()
            if cost := self._open:
                cost.seconds = time.perf_counter() - self._start
                cost.cpu_seconds = time.process_time() - self._cpu
                cost.peak, cost.rise = peak, peak - self._held
                cost.in_sequence = self._depths.total()  # As if no two threads overlapped.
            self._depths.clear()
            self._open, self.current = None, name
            if name:
                self._open = self.costs[name] = Cost()
            tracemalloc.reset_peak()
            self._start, self._cpu, self._held = time.perf_counter(), time.process_time(), held

    @contextlib.contextmanager
    def phase(self, name):
        self.begin(name)
        yield
        self.begin(None)

    @contextlib.contextmanager
    def pool(self, width, _name):
        """Stands in for a pool of threads, so that `in_sequence` does not depend on their timing.

        It makes the calls one by one, and books each to the thread that would be free first.
        """

        def run(call, items):
            me, results = threading.get_ident(), []
            free = [self._depths[me]] * width
            for item in items:
                self._depths[me] = free[0]
                results.append(call(item))
                heapq.heapreplace(free, self._depths[me])
            self._depths[me] = max(free)
            return results

        yield collections.namedtuple("Pool", "map")(run)
