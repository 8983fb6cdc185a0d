"""The other ranks' snapshots: what they serve to a real rank, and what they fetch from it."""

import collections
import functools
import json
import types

import msgspec
import numpy as np

from perturbax.cluster import Link
from perturbax.cluster._listener import LARGEST_REPLY, Request
from perturbax.cluster._runs import cover, find_runs
from perturbax.formats import GroupMember, Table
from perturbax.layout.boxes import as_bytes
from perturbax.layout.ties import find_ties
from perturbax.snapshots import Placement, Salvage, Servers, make_rule
from perturbax.snapshots._taker import _Card, segment_slice
from simulated_job.state import extra_of, host_of, true_values


class Snapshots:
    """Every rank's snapshot of `step`, made from the true values, and the loss of one host.

    Keys are those of the link, without the generation that they start with.
    """

    def __init__(self, state, settings, step, lost):
        self.step, self.lost, self._layout = step, lost, state.layout(0)
        self._schema, hosts = self._layout.schema, Table.of(np.arange(state.num_hosts))
        leaders = find_ties(state.tree, self._layout.leaves).kin
        rule = make_rule(self._schema, leaders, hosts, settings.tolerate, settings.group_size)
        self.placement = Placement(rule)
        self.counters = tuple(
            (i, n, self._shard(i, n).tobytes()) for i, n in self.placement.counters(0)
        )
        self.content = functools.cache(self._content)
        self._data = functools.cache(self._data)

    def member(self, rank):
        return GroupMember(rank, host_of(rank), json.dumps(extra_of(rank, self.step)))

    def prepare(self, rank):
        """Make all that `rank` may fetch or serve now, so that none of it counts as its memory."""
        group, span = self.placement.group(rank), self.placement.rule.span
        for other in group:
            for key in "card", "coded", str(other):
                self.content(other, key)
        for other in range(rank - rank % span, rank - rank % span + span):
            self._data(other)

    def serve(self, rank, key, offset, size):
        if key == str(rank) and offset + size <= len(self._data(rank)):
            return self._data(rank)[offset : offset + size]
        return self.content(rank, key)[offset : offset + size]

    def demands(self, rank):
        """What all other ranks fetch from `rank`, by the purpose of the round that they do it in.

        Each is a key, an offset and a size.
        """
        placement, found = self.placement, collections.defaultdict(list)
        for other in set(placement.group(rank)) - {rank}:
            size = len(self.content(rank, "card"))
            found["write its snapshot"] += [("card", 0, 8), ("card", 8, size - 8)]
            for sized, _, _ in placement.checksums(other):
                for piece in (x for x in sized.stripe.data if x.host == rank):
                    for start, size in placement.slices(sized):
                        end, row = placement.coded_size(rank), np.empty(size, np.uint8)
                        places = segment_slice(sized, piece.number, start, end, row)
                        found["exchange checksums"] += [("coded", at, len(x)) for at, x in places]
        if rank != self.lost:
            for purpose, part in self._recovery_parts(rank):
                if part.rank == rank:
                    found[purpose].append((part.key.partition("/")[2], part.offset, len(part.out)))
        return dict(found)

    def _recovery_parts(self, rank):
        """Asks the real `Salvage` of each other rank where it would turn."""
        placement, leaves, lost = self.placement, self._schema.leaves, self.lost
        salvage, room = self._salvage(lost), lambda i: np.empty(leaves[i].shard_nbytes, np.uint8)
        for sized in placement.stripes(lost):
            if any(x.host == lost for x in sized.stripe.data) and salvage._decoder(sized) != rank:
                for number in sized.code.decoding_matrix(sized.stripe.losses([lost]))[1]:
                    for start, size in placement.slices(sized):
                        for part in salvage._slice(sized, number, start, np.empty(size, np.uint8)):
                            yield "decode lost shards", part
        if rank in placement.group(lost):
            end = placement.coded_size(lost)
            coded = (shard for shard, offset in placement.offsets(lost).items() if offset < end)
            parts = (x for shard in coded for x in salvage._decoded(shard, lost, room(shard[0])))
            yield from (("fetch what was decoded", cover(run)) for run in find_runs(parts))
        # Every rank wants every copy. Runs that go on into the next leaf count as two requests.
        copies = collections.defaultdict(lambda: collections.defaultdict(list))
        end = placement.coded_size(rank)
        for (i, n), offset in placement.offsets(rank).items():
            if offset >= end:
                copies[placement.keepers((i, n)).tobytes()][i].append((n, offset))
        for other in set(range(self._schema.num_ranks)) - {rank}:
            salvage = self._salvage(other)
            for alike in copies.values():
                first = next(iter(alike))
                if salvage._choose_keeper((first, alike[first][0][0])) == rank:
                    for i, shards in alike.items():
                        parts = (salvage._kept(rank, offset, room(i)) for _, offset in shards)
                        yield from (("fetch its shards", cover(run)) for run in find_runs(parts))

    def _salvage(self, rank):
        peers = types.SimpleNamespace(rank=rank, size=self._schema.num_ranks)
        stock = types.SimpleNamespace(files={"": [] if rank == self.lost else [rank]})
        servers = Servers(frozenset([self.lost]), {})
        return Salvage(peers, None, stock, "", self.placement, servers, ())

    def _shard(self, i, n):
        leaf = self._schema.leaves[i]
        return true_values(self.step, i, leaf, leaf.box(n))

    def _data(self, rank):
        """No shard of this state needs padding."""
        shards = [self._shard(*shard) for shard in self.placement.offsets(rank)]
        return as_bytes(np.concatenate(shards, axis=None))

    def _segment(self, rank, number, length):
        out = np.zeros(length, np.uint8)
        found = self.content(rank, "coded")[number * length :][:length]
        out[: len(found)] = found
        return out

    def _content(self, rank, key):
        if key == "greeting":
            return np.zeros(1, np.uint8)
        if key == "card":
            data = msgspec.msgpack.encode(_Card(self.member(rank), self.counters))
            return np.frombuffer(len(data).to_bytes(8, "little") + data, np.uint8)
        if key == "coded":
            return self._data(rank)[: self.placement.coded_size(rank)]
        if "/" in key:  # A segment of the lost rank, as `rank` has decoded it.
            length = self.placement.stripes(self.lost)[0].length
            return self.content(self.lost, "coded")[int(key.partition("/")[2]) * length :][:length]
        parts = [self._data(rank)]
        for sized, piece, _ in self.placement.checksums(rank):
            rows = np.stack(
                [self._segment(x.host, x.number, sized.length) for x in sized.stripe.data]
            )
            parts.append(
                as_bytes(sized.code.encode(rows.view(np.uint32))[piece.number - len(rows)])
            )
        return np.concatenate(parts)


class CountingLink(Link):
    """The real link, down to its sockets, of which it opens none."""

    def __init__(self, members, snapshots, demands, meter):
        super().__init__(members)
        self._snapshots, self._demands, self._meter = snapshots, demands, meter

    def be_fetched_from(self, purpose):
        """The other ranks take what they need in this round, which must be the true bytes."""
        for key, offset, size in self._demands.get(purpose, ()):
            (name,) = (name for name in self._offers if name.partition("/")[2] == key)
            for start in range(offset, offset + size, LARGEST_REPLY):
                out = np.empty(min(LARGEST_REPLY, offset + size - start), np.uint8)
                self._offers[name].read(start, out)
                assert np.array_equal(out, self._exchange(self._peers.rank, name, start, len(out)))

    def _exchange(self, rank, name, offset, size):
        self._meter.count("link", len(msgspec.msgpack.encode(Request(name, offset, size))) + size)
        return self._snapshots.serve(rank, name.partition("/")[2] or name, offset, size)

    def _listen(self):
        self._peers.put(f"endpoint/{self._peers.rank}", b"")

    def _connect(self, rank):
        if rank not in self._connections:
            self._peers.get(f"endpoint/{rank}")
            self._connections[rank] = _Connection(functools.partial(self._exchange, rank))
        return self._connections[rank]


class _Connection:
    def __init__(self, exchange):
        self._exchange, self._asked = exchange, collections.deque()

    def ask(self, request):
        self._asked.append(request)

    def receive(self, out, _timeout):
        request = self._asked.popleft()
        out[:] = self._exchange(request.key, request.offset, request.size)

    def close(self):
        pass
