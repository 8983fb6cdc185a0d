"""The listener serves the job's ranks and nobody else, and no client or server can hang another."""

import contextlib
import dataclasses
import errno
import gc
import resource
import socket
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq
import zmq.utils.garbage
from threaded_job import make_members, on_all

import perturbax as px
from perturbax.cluster import Fetch, Link, Offer, _listener

DATA = np.random.default_rng(0).integers(256, size=3 * 2**20 + 5, dtype=np.uint8)


@dataclasses.dataclass
class Pair:
    members: list
    links: list

    @property
    def endpoint(self):
        return self.members[1].peers.get("endpoint/1").decode()

    def fetch(self, key="data", offset=0, size=DATA.size, link=None):
        out = np.zeros(size, np.uint8)
        (link or self.links[0]).fetch([Fetch(1, key, offset, out)])
        return out

    def assert_still_serves(self):
        np.testing.assert_array_equal(self.fetch(), DATA)


@pytest.fixture
def pair(monkeypatch):
    """Rank 1 offers `DATA`. The timeout is far longer than any test may take."""
    members = make_members(["a", "b"], monkeypatch, timeout=3600)
    links = [Link(each) for each in members]
    assert on_all(lambda link: link.open([0, 1]), links) == [None, None]
    with links[1].offering({"data": Offer.of(DATA.copy())}):
        yield Pair(members, links)
    for link in links:
        link.close()


def test_any_range_arrives(pair):
    pair.assert_still_serves()
    np.testing.assert_array_equal(pair.fetch(offset=2**20 - 1, size=7), DATA[2**20 - 1 :][:7])
    assert pair.endpoint.startswith("tcp://127.0.0.1:")


def test_each_start_has_its_own_secret(pair, monkeypatch):
    secrets = {each.secret for each in make_members(["a", "b"], monkeypatch)}
    assert len(secrets) == 1 and pair.members[0].secret not in secrets
    assert pair.members[0].secret not in repr(pair.members[0])


def test_another_secret_gets_nothing(pair):
    stranger = Link(dataclasses.replace(pair.members[0], secret="0" * 64))
    with pytest.raises(px.PeerError, match="rank 1 at tcp://.*refused or lost"):
        pair.fetch(link=stranger)
    stranger.close()
    pair.assert_still_serves()


def test_a_client_without_a_secret_gets_nothing(pair):
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, events = 0, client.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        client.connect(pair.endpoint)
        client.send(_listener.msgspec.msgpack.encode(_listener.Request("data", 0, 8)))
        assert events.poll(60_000) and not client.poll(0)
        events.close(0)
    pair.assert_still_serves()


def test_a_connection_that_says_nothing_or_nonsense_holds_up_nobody(pair):
    address = "127.0.0.1", int(pair.endpoint.rpartition(":")[2])
    with socket.create_connection(address), socket.create_connection(address) as talker:
        talker.sendall(b"GET / HTTP/1.1\r\n\r\n" * 20)
        pair.assert_still_serves()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps silent connections waiting.")
def test_idle_connections_take_none_of_a_ranks_descriptors(pair):
    most_waiting = int(Path("/proc/sys/net/core/somaxconn").read_text())
    count = min(1100, most_waiting // 2, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    address = "127.0.0.1", int(pair.endpoint.rpartition(":")[2])
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection(address))
        pair.links[0].hang_up()
        pair.assert_still_serves()  # Over a connection that came after all those.
        held = [x for x in psutil.Process().net_connections() if x.laddr == address and x.raddr]
    assert 1 <= len(held) <= 2  # The one that was hung up may not be closed yet.


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"size": DATA.size + 1}, "no such bytes"),
        ({"offset": 2**40, "size": 1}, "no such bytes"),
        ({"offset": -1, "size": 1}, "makes no sense"),
        ({"key": "other"}, "no such bytes"),
        ({"key": "k" * 10_000}, "refused or lost"),
    ],
)
def test_a_request_of_the_wrong_size_is_refused(pair, request_, message):
    with pytest.raises(px.PeerError, match=message):
        pair.fetch(**request_)
    pair.assert_still_serves()


@pytest.mark.parametrize("size", [0, 7, 9, 2**21])
def test_a_reply_of_the_wrong_size_is_not_taken(pair, monkeypatch, size):
    out = np.zeros(8, np.uint8)
    with monkeypatch.context() as patched:
        patched.setattr(_listener.Listener, "_answer", lambda *_: (b"", b"\1" * size))
        with pytest.raises(px.PeerError, match="not the 8 bytes asked for|refused or lost"):
            pair.links[0].fetch([Fetch(1, "data", 0, out)])
    assert not out.any()
    pair.assert_still_serves()


def test_a_peer_that_dies_halfway_is_noticed_at_once(pair):
    closing = threading.Thread(target=pair.links[1].close)
    probe = pair.links[1]._listener._context.socket(zmq.PULL)

    def read(offset, out):
        if offset and closing.ident is None:
            closing.start()
            with probe, contextlib.suppress(zmq.ContextTerminated):
                probe.recv()  # Returns only once the listener is being closed.

    with pair.links[1].offering({"dying": Offer(DATA.size, read)}):
        with pytest.raises(px.PeerError, match="rank 1 .*refused or lost"):
            pair.fetch("dying")
        closing.join()


def test_the_port_of_a_dead_peer_is_left_alone(pair):
    """ZeroMQ would try it several times a second, and block for good after two thousand tries."""
    address = "127.0.0.1", int(pair.endpoint.rpartition(":")[2])
    pair.links[1].close()
    with socket.create_server(address) as successor, pytest.raises(TimeoutError):
        successor.settimeout(1)
        successor.accept()[0].close()
    with pytest.raises(px.PeerError, match="rank 1 .*refused or lost"):
        pair.fetch()


def test_listeners_of_one_process_share_no_socket(pair, monkeypatch):
    """Two that begin to lend buffers to ZeroMQ at the same moment can block each other for good."""
    lender = zmq.utils.garbage.gc
    lent, store = [], lender.store
    monkeypatch.setattr(lender, "store", lambda *args: lent.append(1) or store(*args))
    pair.assert_still_serves()
    assert not lent


def test_a_link_that_is_dropped_without_closing_can_be_collected(pair):
    link = Link(pair.members[0])
    np.testing.assert_array_equal(pair.fetch(link=link), DATA)
    link.circle, dropped = link, weakref.ref(link)
    del link
    collecting = threading.Thread(target=gc.collect, daemon=True)
    collecting.start()
    collecting.join(60)
    assert not collecting.is_alive() and dropped() is None
    pair.assert_still_serves()


def test_a_link_closes_after_a_connection_was_only_half_made(pair, monkeypatch):
    def no_descriptor(*_):
        raise zmq.ZMQError(errno.EMFILE)

    link = Link(pair.members[0])
    monkeypatch.setattr(zmq.Socket, "get_monitor_socket", no_descriptor)
    with pytest.raises(px.PeerError, match="rank 1 .*Too many open files") as holds_the_socket:
        pair.fetch(link=link)
    closing = threading.Thread(target=link.close, daemon=True)
    closing.start()
    closing.join(60)
    assert not closing.is_alive(), holds_the_socket


def test_hosts_that_cannot_reach_each_other_are_told_how_to_mend_it(monkeypatch):
    members = make_members(["a", "b"], monkeypatch, timeout=3600)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # Taken, so that nobody else listens there.
        closed = f"tcp://127.0.0.1:{unused.getsockname()[1]}".encode()
        monkeypatch.setattr(members[0].peers.coordinator, "get", lambda _: closed)
        found = on_all(lambda each: Link(each).open([0, 1]), members)
    assert all(isinstance(x, px.PeerError) and "set PERTURBAX_ADDRESS" in str(x) for x in found)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "*", "eth0"])
def test_it_never_listens_on_all_interfaces(monkeypatch, address):
    members = make_members(["a", "b"], monkeypatch)
    monkeypatch.setenv("PERTURBAX_ADDRESS", address)
    found = on_all(lambda each: Link(each).open([]), members)
    assert all(isinstance(x, px.InputError) and "not one IP address" in str(x) for x in found)
