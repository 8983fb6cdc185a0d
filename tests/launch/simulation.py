"""A job's keepers in one thread, on a network that delays, splits and loses hosts.

The protocol is the real one. Around it, a keeper only starts and ends an imaginary child.
"""

import collections
import heapq
import itertools
import random

from perturbax.launch import _events as events
from perturbax.launch import _messages as messages
from perturbax.launch import _rules as rules
from perturbax.launch._protocol import Protocol

STEP, TICK = 0.02, 0.25  # Seconds between deliveries, and between ticks of an idle keeper.
START_SECONDS = 1.0  # From a `Go` to the child's first save.


class Process:
    def __init__(self, job, number, port):
        self.job, self.number, self.address = job, number, f"h{number}:{port}"
        own = number, job.count, job.sizes, f"h{number}", "h0:1", port, job.founding_seconds
        self.protocol = Protocol(events.Settings(*own), job.now, lambda: 9, lambda: "")
        self.ends, self.links = {}, itertools.count(1)
        self.is_alive, self.is_silent, self.go, self.bad_hosts = True, False, None, ()
        self.advance(messages.Ready(messages.Tally(0)))

    @property
    def rank(self):
        return self.go and self.go.rank

    def advance(self, event):
        if not self.is_alive:
            return
        for action in self.protocol.advance(event, self.job.now):
            match action:
                case events.Dial(link, address):
                    self.job.dial(self, link, address or self.address)
                case events.Send(link, message) if link in self.ends:
                    self.job.num_messages += 1
                    self.ends[link].send(message)
                case events.Close(link) if link in self.ends:
                    self.ends.pop(link).send(None)
                case messages.Go():
                    self.go = action
                    self.job.note_start(self)
                    if action.rank == 0:
                        self.later(START_SECONDS, messages.Saved())
                case messages.Stop(cause):
                    self.job.note(cause)
                    self.later(0.3, messages.Failure(0, "has stopped", 75))
                case messages.Failure():
                    self.recover(action)
                case messages.Done():
                    self.is_alive = False

    def later(self, seconds, report):
        """Unless the child has ended by then."""
        go = self.go
        self.job.at(seconds, lambda: self.go is go and self.advance(report))

    def recover(self, failure):
        go, self.go = self.go, None
        tally = rules.count_failure(go.tally, failure)
        ready = messages.Ready(tally, go.start, go.rank, self.bad_hosts, go.size)
        self.bad_hosts = ()
        self.job.at(self.job.delay(), lambda: self.advance(ready))


class End:
    """One end of a connection. What it sends arrives in order, once the network lets it."""

    def __init__(self, job, process, link):
        self.job, self.process, self.link = job, process, link
        self.other, self.queue = None, collections.deque()
        process.ends[link] = self

    def send(self, message):
        """None closes the connection."""
        self.queue.append(message)
        self.job.at(self.job.delay(), self.deliver)

    def deliver(self):
        if self.other is None or self.job.is_cut(self.process, self.other.process):
            self.job.held.append(self.deliver)
            return
        message, receiver, link = self.queue.popleft(), self.other.process, self.other.link
        if link not in receiver.ends:
            return
        if message is None:
            del receiver.ends[link]
        event = events.Closed(link) if message is None else events.Received(link, message)
        self.job.deliver(receiver, event)


class Job:
    def __init__(self, count, sizes=(), *, seed=0, most_delay=0.0, founding_seconds=1e9, late=()):
        self.count, self.sizes, self.founding_seconds = count, sizes, founding_seconds
        self.rng, self.most_delay, self.now = random.Random(seed), most_delay, 0.0
        self.processes, self.listeners, self.side = {}, {}, set()
        self.held, self.transcript, self.num_messages = [], [], 0
        self._queue, self._order, self._ports = [], itertools.count(), itertools.count(2)
        self._busy, self._ticked, self._starts = {}, 0.0, {}
        self.start(*(number for number in range(count) if number not in late))

    def start(self, *numbers):
        for number in numbers:
            process = Process(self, number, next(self._ports) if number else 1)
            self.processes[number] = self.listeners[process.address] = process

    def kill(self, *numbers, silently=False):
        for number in numbers:
            process = self.processes.pop(number)
            process.is_alive, process.is_silent = False, silently
            for end in () if silently else process.ends.values():
                end.send(None)

    def crash(self, number):
        """Only its child dies."""
        process = self.processes[number]
        process.advance(messages.Failure(process.rank, "has crashed", 137, host=f"h{number}"))

    def split(self, *numbers):
        """Cut these off from the rest. With none, the network is whole again."""
        self.side, held, self.held = set(numbers), self.held, []
        for retry in held:
            self.at(self.delay(), retry)

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += STEP
            while self._queue and self._queue[0][0] <= self.now:
                heapq.heappop(self._queue)[2]()
            busy, self._busy = self._busy, {}
            if self.now - self._ticked >= TICK:
                self._ticked, busy = self.now, self.processes.values()
            for process in busy:
                process.advance(events.Tick())
        return self

    def training(self):
        """For each start whose ranks all have a child, the number of each rank's process."""
        starts = collections.defaultdict(dict)
        for process in self.processes.values():
            if process.rank is not None:
                start = process.go.start, process.go.size, process.go.coordinator
                assert process.rank not in starts[start], "Two processes have one rank."
                starts[start][process.rank] = process.number
        whole = [ranks for (_, size, _), ranks in starts.items() if len(ranks) == size]
        return [[ranks[rank] for rank in sorted(ranks)] for ranks in whole]

    def note(self, line):
        self.transcript.append(f"{self.now:.0f} s: {line}")

    def note_start(self, process):
        go = process.go
        numbers = self._starts.setdefault((go.start, go.coordinator), {})
        if go.rank is not None:
            numbers[go.rank] = process.number
            if len(numbers) == go.size:
                assert len(self.training()) <= 1, "There are two jobs."
                seats = [numbers[rank] for rank in range(go.size)]
                self.note(f"Start {go.tally.number} seats {seats}. Failures: {go.tally.restarts}.")

    def delay(self):
        return self.rng.uniform(0, self.most_delay)

    def at(self, seconds, call):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), call))

    def deliver(self, process, event):
        self._busy[process] = None
        process.advance(event)

    def is_cut(self, one, other):
        return other.is_silent or (one.number in self.side) != (other.number in self.side)

    def dial(self, process, link, address):
        own = End(self, process, link)

        def connect():
            if not process.is_alive or link not in process.ends:
                return
            if (target := self.listeners.get(address)) and self.is_cut(process, target):
                self.held.append(connect)
            elif target and target.is_alive:
                own.other = End(self, target, next(target.links))
                own.other.other = own
                self.deliver(process, events.Opened(link, f"h{process.number}"))
            else:
                del process.ends[link]
                self.deliver(process, events.Closed(link, "Connection refused"))

        self.at(self.delay(), connect)
