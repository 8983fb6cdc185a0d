"""Snapshots and their recovery, over real sockets, by ranks that are threads."""

import collections
import contextlib
import shutil

import numpy as np
import pytest
from threaded_job import make_members, on_all

import perturbax as px
from perturbax.cluster import Link
from perturbax.formats import Capture, Generation, Holders, Schema, Stamp, StoredLeaf
from perturbax.snapshots import HostFolder, Placement, Salvage, Stocktaker, Taker, make_rule

EPOCH, WIDTH = "000001-00000000", 300_001  # Several slices, and no multiple of anything.


class Job:
    """Each rank holds a row of one leaf, and all hold another."""

    def __init__(self, root, hosts, tolerate, monkeypatch, group_size=8, timeout=60):
        n, self.root = len(hosts), root
        self.members = make_members(hosts, monkeypatch, timeout)
        self.links = [Link(each) for each in self.members]
        on_all(lambda link: link.open(range(n)), self.links)
        self.folders = [HostFolder.of(str(root), host, "run") for host in hosts]
        self.takers = [Taker(*x) for x in zip(self.folders, self.members, self.links, strict=True)]
        rows = StoredLeaf("w", (n, WIDTH), "float32", "jax", False, (n, WIDTH), "float32", (n, 1))
        bias = StoredLeaf("b", (9,), "float32", "jax", False, (9,), "float32", (1,), 1)
        holders = Holders.of(np.arange(n)[:, None]), Holders.of(np.arange(n)[None])
        self.schema = Schema(n, holders, (rows, bias))
        self.rule = make_rule(self.schema, {}, self.members[0].hosts, tolerate, group_size)

    def pieces(self, rank, step):
        row = np.random.default_rng([rank, step]).standard_normal((1, WIDTH), np.float32)
        return [{((rank, rank + 1), (0, WIDTH)): row}, {((0, 9),): np.full(9, step, np.float32)}]

    def take(self, step):
        def take(rank):
            capture = Capture(
                self.schema, self.pieces(rank, step), Stamp(step, 0, False), str(rank)
            )
            generation = Generation(EPOCH, step)
            return self.takers[rank].take(Placement(self.rule), capture, generation, None)

        return on_all(take, range(len(self.members)))

    def assert_recovers(self, step):
        ranks = range(len(self.members))
        takers = [Stocktaker(self.folders[r], self.members[r], [EPOCH]) for r in ranks]
        stock = on_all(Stocktaker.take_stock, takers)[0]
        remains = next(x for x in stock.remains if not x.loss.lost_bytes)
        assert (remains.stamp.step, remains.extras(), stock.damage) == (
            step,
            [*map(str, ranks)],
            [],
        )

        def read(rank):
            parts = remains.generation, Placement(self.rule), remains.servers, remains.counters
            salvage = Salvage(self.members[rank].peers, self.links[rank], takers[rank], *parts)
            with contextlib.closing(takers[rank]):
                return salvage.read([list(x) for x in self.pieces(rank, step)])

        for rank, found in enumerate(on_all(read, ranks)):
            np.testing.assert_equal(found, (self.pieces(rank, step), [[], []]))

    def close(self):
        for link in self.links:
            link.close()


@pytest.fixture
def start(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield lambda hosts, tolerate, **more: stack.enter_context(
            contextlib.closing(Job(tmp_path, hosts, tolerate, monkeypatch, **more))
        )


@pytest.mark.parametrize(
    ("hosts", "tolerate", "group_size", "lost"),
    [
        ("ab", 1, 8, "a"),
        ("abcde", 2, 8, "be"),
        ("abcdef", 3, 8, "abc"),
        ("abcdef", 1, 3, "ab"),  # One of each group.
        ("aabcc", 1, 8, "b"),
        ("aabcc", 2, 8, "ac"),
    ],
)
def test_lost_hosts_come_back_bit_for_bit(start, tmp_path, hosts, tolerate, group_size, lost):
    job = start(hosts, tolerate, group_size=group_size)
    job.take(1)
    for host in lost:
        shutil.rmtree(tmp_path / host)
    job.assert_recovers(1)


def test_all_survivors_of_a_group_share_the_decoding(start, tmp_path, monkeypatch):
    job, decoded, decode = start("abcde", 1), collections.Counter(), Salvage._decode

    def counted(salvage, segments):
        is_right = decode(salvage, segments)
        decoded[salvage.peers.rank] = len(segments)
        return is_right

    monkeypatch.setattr(Salvage, "_decode", counted)
    job.take(1)
    shutil.rmtree(tmp_path / "c")
    job.assert_recovers(1)
    assert decoded == {0: 1, 1: 1, 2: 0, 3: 1, 4: 1}


def test_a_peer_that_dies_in_the_exchange_fails_all_and_changes_nothing(
    start, tmp_path, monkeypatch
):
    job, fetch, calls = start("abc", 1, timeout=3600), Link.fetch, []
    job.take(1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.rank*")}

    def dying(link, parts):
        calls.extend([1] * (link is job.links[0]))
        if link is job.links[0] and len(calls) == 4:  # After the cards and the first slice.
            job.links[2]._listener.close()
        return fetch(link, parts)

    with monkeypatch.context() as patched:
        patched.setattr(Link, "fetch", dying)
        assert all(isinstance(x, px.PeerError) and "rank 2" in str(x) for x in job.take(2))
    assert not list(tmp_path.rglob("*.draft"))
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_header_knows_its_own_group_alone(start):
    job = start("abcdef", 1, group_size=3)
    job.take(1)
    file = job.folders[1].open(Generation(EPOCH, 1), 1)
    file.file.close()
    assert [(x.rank, x.host) for x in file.header.members] == [(1, "b"), (3, "d"), (5, "f")]
