"""A job whose ranks are threads of this process, for what needs several ranks but no devices."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

from perturbax.cluster import Peers, join
from perturbax.errors import PeerError


class Channel:
    def __init__(self, size):
        self.barrier, self.reports, self.answer = threading.Barrier(size), {}, None


class Notes(dict):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()


@dataclasses.dataclass
class ThreadCoordinator:
    rank: int
    size: int
    channels: dict
    notes: Notes

    def decide(self, channel, purpose, report, judge, timeout):
        shared = self.channels.setdefault(channel, Channel(self.size))
        shared.reports[self.rank] = report
        try:
            shared.barrier.wait(timeout)
            if self.rank == 0:
                shared.answer = judge([shared.reports[rank] for rank in range(self.size)])
            shared.barrier.wait(timeout)
        except threading.BrokenBarrierError:
            raise PeerError(f"Another rank did not {purpose}.") from None
        return shared.answer

    def put(self, key, value):
        with self.notes.changed:
            self.notes[key] = value
            self.notes.changed.notify_all()

    def get(self, key):
        return self.notes.get(key)

    def wait(self, key):
        with self.notes.changed:
            self.notes.changed.wait_for(lambda: key in self.notes)

    def delete(self, key):
        self.notes.pop(key, None)


def make_peers(size, timeout=60):
    channels, notes = {}, Notes()
    return [Peers(ThreadCoordinator(r, size, channels, notes), "job", timeout) for r in range(size)]


def on_all(call, items):
    """What `call` returns or raises for each item, all at once."""
    with ThreadPoolExecutor(len(items)) as threads:
        futures = [threads.submit(call, item) for item in items]
    return [future.exception() or future.result() for future in futures]


def make_members(hosts, monkeypatch, timeout=60):
    monkeypatch.setenv("PERTURBAX_ADDRESS", "127.0.0.1")
    everyone = make_peers(len(hosts), timeout)
    return on_all(lambda peers: join(peers, hosts[peers.rank], "", linked=True), everyone)
