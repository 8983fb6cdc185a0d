"""The rest of the job, as rank 0 and as an ordinary rank hear it through the coordinator."""

import collections
import json
import re

from msgspec import msgpack

from simulated_job.state import extra_of, host_of

_RANK_0 = re.compile(r"(?<=/ocdbt\.process_)0(?=/)|(?<=^patches/rank)0(?=/)")
_ENDPOINT = len("tcp://255.255.255.255:65535")


class _Counting:
    """Implements `Coordinator`, with the requests that `JaxCoordinator` makes."""

    def __init__(self, rank, size, meter):
        self.rank, self.size, self._meter = rank, size, meter
        self.link = None
        self.step = 0  # The one that is being saved.

    def decide(self, channel, purpose, report, judge, timeout):
        _, failure, _ = msgpack.decode(report)
        assert failure is None, failure
        if purpose == "choose what to remove":
            self._meter.begin(f"clean-up {self.step}")
        if self.link:
            self.link.be_fetched_from(purpose)
        self._meter.count("coordinator", 2 * len(channel) + len(report), 2)  # With the barrier.
        return self._answer(channel, purpose, report, judge)

    def put(self, key, value):
        self._meter.count("coordinator", len(key) + _ENDPOINT)

    def get(self, key):
        self._meter.count("coordinator", len(key) + _ENDPOINT)


class Leading(_Counting):
    """For rank 0. The stand-ins report like it, and leave and delete files like it.

    Their files are empty.
    """

    def __init__(self, size, meter, store, snapshots, watched):
        super().__init__(0, size, meter)
        # By channel: each round's answer, after the reports of the `watched` ranks.
        self.rounds = collections.defaultdict(list)
        self._store, self._snapshots, self._watched = store, snapshots, watched
        self._mirrored = set()

    def _answer(self, channel, purpose, report, judge):
        if purpose in ("write its shards", "clean up"):
            self._mirror()
        reports = [report] * self.size
        if make := self._reporter(purpose, msgpack.decode(msgpack.decode(report)[2])):
            for rank in range(1, self.size):
                reports[rank] = msgpack.encode([purpose, None, msgpack.encode(make(rank))])
        self._meter.count("coordinator", sum(map(len, reports)))
        answer = judge(reports)
        self._meter.count("coordinator", len(answer), 2)  # With the deletion of the last round.
        self.rounds[channel].append(({rank: reports[rank] for rank in self._watched}, answer))
        if purpose == "choose what to restore" and self._meter.current == "choice":
            self._meter.begin("recovery")
        return answer

    def _reporter(self, purpose, own):
        """What makes each rank's report from rank 0's `own`; None if they are the same."""
        snapshots = self._snapshots

        def listed(rank):
            files = [(generation, rank, size) for generation, _, size in own["files"]]
            return own | {"files": files * (rank != snapshots.lost)}

        def described(rank):
            # Groups are strided, and the lost host is not the first of its own.
            groups = snapshots.placement.rule.num_groups
            if rank >= groups:
                return []
            members = list(map(snapshots.member, range(rank, self.size, groups)))
            return [each | {"members": members, "shared": None} for each in own]

        return {
            "join the job": lambda rank: [host_of(rank), *own[1:]],
            "write its shards": lambda rank: [own[0], json.dumps(extra_of(rank, self.step))],
            "list its snapshots": listed,
            "describe its snapshots": described,
        }.get(purpose)

    def _mirror(self):
        places = self._store.places
        own = {key for key in self._store.written if key in places and _RANK_0.search(key)}
        for key in own ^ self._mirrored:
            before, after = _RANK_0.split(key)
            others = (f"{before}{rank}{after}" for rank in range(1, self.size))
            if key in own:
                places.update(dict.fromkeys(others, (0, 0)))
            else:
                collections.deque(map(places.pop, others), maxlen=0)
        self._mirrored = own


class Following(_Counting):
    """For an ordinary rank, which gets the answers that rank 0 gave in its `rounds`."""

    def __init__(self, rank, size, meter, rounds):
        super().__init__(rank, size, meter)
        self._rounds = {channel: iter(some) for channel, some in rounds.items()}

    def _answer(self, channel, purpose, report, _judge):
        reports, answer = next(self._rounds[channel])
        own, expected = (_essence(x) for x in (report, reports[self.rank]))
        assert own == expected, f"Rank {self.rank} reports {own}, but its stand-in {expected}."
        self._meter.count("coordinator", len(channel) + len(answer))
        return answer


def _essence(report):
    """All but what a rank has written and the memory that it needs, which are its own."""
    purpose, _, body = msgpack.decode(report)
    if (own := {"write its shards": 0, "reach the next save": 2}.get(purpose)) is None:
        return purpose, body
    return purpose, [x for n, x in enumerate(msgpack.decode(body)) if n != own]
