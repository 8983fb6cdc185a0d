"""A clock, and processes that are generators. Each yields seconds to sleep, or a `Signal`."""

import heapq
import itertools


class Signal:
    """Set once. A process that yields it gets its value."""

    def __init__(self):
        self.is_set, self.value, self.waiting = False, None, []


class Kernel:
    def __init__(self, now):
        self.now, self.dead = now, set()  # The ranks whose processes no longer run.
        self._heap, self._order, self._processes = [], itertools.count(), []

    def start(self, rank, process, time=None):
        self._processes.append(process)
        self._resume(rank, process, time or self.now)

    def close(self):
        for process in self._processes:
            process.close()

    def set(self, signal, value=None):
        signal.is_set, signal.value = True, value
        while signal.waiting:
            self._resume(*signal.waiting.pop(0), self.now, value)

    def step(self):
        """Run the next process until it waits. False if all of them wait for signals."""
        if not self._heap:
            return False
        self.now, _, rank, process, value = heapq.heappop(self._heap)
        if rank in self.dead:
            return True
        try:
            wanted = process.send(value)
        except StopIteration:
            return True
        if not isinstance(wanted, Signal):
            self._resume(rank, process, self.now + wanted)
        elif wanted.is_set:
            self._resume(rank, process, self.now, wanted.value)
        else:
            wanted.waiting.append((rank, process))
        return True

    def _resume(self, rank, process, time, value=None):
        heapq.heappush(self._heap, (time, next(self._order), rank, process, value))
