"""A service that is slow, throttles, hangs up or refuses; and how many requests it gets."""

import collections
import datetime
import threading

import orbax.checkpoint as ocp
import pytest
from buckets.proxy import AFTER, BEFORE, MIDWAY
from buckets.runs import PATCHES, copy, save
from runs import assert_loads, manager
from states import small

import perturbax as px
from perturbax.catalog import inspect_directory
from perturbax.storage import _bucket, _client, open_store

TRANSIENT = 429, 503, BEFORE, AFTER, MIDWAY


def every_other(*faults):
    """Of the requests to each key, every other one meets the next of these faults."""
    counts, lock = collections.Counter(), threading.Lock()

    def choose(request):
        with lock:
            counts[request] += 1
            counts[None] += counts[request] % 2
            return faults[counts[None] % len(faults)] if counts[request] % 2 else None

    return choose


def calls(store):
    return [
        lambda: store.read("x"),
        lambda: store.write("x", b"1"),
        lambda: store.write("y", b"1", replace=False),
        lambda: store.delete("x"),
        lambda: store.files(""),
        lambda: store.folders(""),
    ]


@pytest.mark.parametrize("fault", [*TRANSIENT, 500])
def test_each_request_is_retried(store, proxy, fault):
    proxy.fault, proxy.page_size = every_other(fault), 1
    store.write("a/x", b"first")
    for data in b"second", b"third":
        store.write("b/x", data, replace=False)
    assert (store.read("a/x"), store.read("b/x", 1, 99)) == (b"first", b"econd")
    assert (store.files(""), store.folders("")) == (["a/x", "b/x"], ["a", "b"])
    store.delete("a/x")
    assert store.read("a/x") is None


@pytest.mark.parametrize("fault", [*TRANSIENT, 403])
def test_retries_are_bounded_and_the_store_works_afterwards(store, root, proxy, fault):
    proxy.fault, most = lambda _: fault, _client.RETRIES["max_retries"] + 1
    for call in calls(store):
        with proxy.counting() as requests, pytest.raises(OSError, match=f"could not .* {root}/"):
            call()
        assert len(requests) == 1 if fault == 403 else most <= len(requests) <= most**2
    proxy.reset()
    for call in calls(store):
        call()


@pytest.mark.parametrize("fault", [429, 503, BEFORE, AFTER])
def test_each_request_of_an_upload_in_parts_is_retried(store, proxy, monkeypatch, fault):
    monkeypatch.setattr(_bucket, "PART_BYTES", 5 * 2**20)
    monkeypatch.setattr(_bucket, "_PARTS_AT_A_TIME", 1)
    faults = iter([fault, None] * 4)  # The start, two parts and the end.
    proxy.fault = lambda _: next(faults, None)
    store.write("x", data := bytes(range(256)) * 24_000)
    proxy.reset()
    assert store.read("x") == data


@pytest.mark.parametrize("fault", [408, 409])
def test_a_write_that_is_too_slow_or_collides_is_sent_again(store, proxy, fault):
    faults = iter([fault])
    proxy.fault = lambda request: next(faults, None) if request.action == "write" else None
    store.write("x", b"1", replace=False)
    assert store.read("x") == b"1"


def test_a_server_that_never_answers_is_given_up(store, proxy, monkeypatch):
    monkeypatch.setattr(_client, "_SILENCE", datetime.timedelta(seconds=0.1))
    released = threading.Event()
    proxy.fault = lambda _: released.wait() and BEFORE
    try:
        with pytest.raises(OSError, match="could not read.*timed out"):
            store.read("x")
    finally:
        released.set()
    assert len(proxy.requests) <= 2 * _client.RETRIES["max_retries"] + 1


def test_a_server_that_is_down_is_named(store, proxy):
    proxy.close()
    with pytest.raises(OSError, match=f"could not list.*{proxy.address}.*Connection refused"):
        store.files("")


def test_an_expired_token_is_a_denial(store, proxy):
    proxy.fault = lambda _: 400
    with pytest.raises(PermissionError, match="could not read.*ExpiredToken"):
        store.read("x")


def test_of_two_writes_that_race_to_create_a_file_the_first_stays(store, proxy):
    rivals = [lambda: store.write("x", b"first")]

    def overtake(request):
        if request.action == "write" and rivals:
            rivals.pop()()

    proxy.fault = overtake
    store.write("x", b"second", replace=False)
    assert store.read("x") == b"first"


def test_a_listing_that_is_refused_halfway_is_not_a_short_one(store, proxy):
    for key in "abc":
        store.write(key, b"")
    faults = iter([None, 403])
    proxy.fault, proxy.page_size = lambda _: next(faults, None), 2
    with pytest.raises(PermissionError, match="could not list.*403"):
        store.files("")


def test_a_run_on_a_bad_day(root, store, proxy):
    proxy.fault, proxy.page_size = every_other(*TRANSIENT), 8
    save(root, [10, 11, 12], **PATCHES)
    assert_loads(root, 12, **PATCHES)
    proxy.reset()
    assert store.read("10/commit_success.txt")


def test_a_run_far_from_its_bucket(root, proxy, gcs):
    with manager(root, **PATCHES) as writer:
        proxy.latency = 0.05
        for step in 1, 2, 3:
            writer.save(step, small(step))
    assert_loads(root, 3, **PATCHES)


def test_a_failed_read_is_never_fresh_nor_an_older_state(root, proxy):
    save(root, [9, 10, 11, 12], **PATCHES)
    cases = [
        (403, lambda request: True),
        (403, lambda request: request.action == "list"),
        (503, lambda request: request.action == "list"),
        (403, lambda request: request.key.endswith("full-10.commit")),
        (429, lambda request: "full-10/d/" in request.key),
        (BEFORE, lambda request: "/patches/rank0/0" in request.key),
    ]
    for fault, is_hit in cases:
        proxy.fault = lambda r, fault=fault, is_hit=is_hit: fault if is_hit(r) else None
        with pytest.raises(px.StorageError, match=f"Could not read {root}.*No older state") as e:
            assert_loads(root, 12, **PATCHES)
        assert not isinstance(e.value, px.DamageError)
    with pytest.raises(px.StorageError, match=f"Could not read {root}"):
        inspect_directory(root)
    proxy.fault = lambda request: 503 if "/run/commits/" in request.key else None
    with pytest.raises(px.StorageError, match="Could not read"):
        assert_loads(root.rpartition("/")[0], 0)


def test_a_failed_read_of_orbaxs_arrays_is_no_damage(root, proxy, tmp_path):
    save(root, [1])
    ocp.PyTreeCheckpointer().save(tmp_path / "5", small(5))
    (tmp_path / "5/commit_success.txt").touch()
    copy(tmp_path / "5", f"{root}/5")
    for fault in 400, 403, 503, BEFORE:
        proxy.fault = lambda request, fault=fault: fault if "/d/" in request.key else None
        with pytest.raises(px.StorageError, match="No older state"):
            assert_loads(root, 5)


@pytest.mark.parametrize(("fault", "key"), [(403, "/d/"), (AFTER, ".commit")])
def test_a_failed_write_is_reported_and_the_run_goes_on(root, store, proxy, gcs, fault, key):
    with manager(root, keep=1) as writer:
        proxy.fault = lambda r: fault if r.action == "write" and key in r.key else None
        writer.save(10, small(10))
        with pytest.raises(px.StorageError, match=f"Could not write step 10 to {root}"):
            writer.wait()
        proxy.reset()
        writer.save(20, small(20))
    assert_loads(root, 20)
    assert not [key for key in store.files("") if "full-10" in key or key.startswith("10/")]


def test_a_missing_bucket(proxy):
    root = f"{proxy.scheme}://missing/run"
    for call in (
        lambda: manager(root).restore(small(0)),
        lambda: manager(root).save(1, small(1)),
        lambda: inspect_directory(root),
    ):
        with pytest.raises(px.StorageError, match=f"{root}.*bucket does not exist"):
            call()
    with pytest.raises(OSError, match="could not write"):
        open_store(root).write("x", b"", replace=False)


def test_the_number_of_requests(root, proxy):
    """For one rank with `keep=2`, once each full checkpoint makes another and its 2 patches go."""
    counts = {}

    def count(what, call):
        with proxy.counting() as requests:
            call()
            run.wait()
        counts[what] = len(requests)

    with manager(root, keep=2, **PATCHES) as run:
        for step in 10, 11, 12, 20, 21, 22:
            run.save(step, small(step))
            run.wait()
        count("full", lambda: run.save(30, small(30)))
        count("restore", lambda: assert_loads(root, 30, **PATCHES))
        count("patch", lambda: run.save(31, small(31)))
        for step in 32, 33, 34:
            run.save(step, small(step))
        run.wait()
        count("restore with 4 patches", lambda: assert_loads(root, 34, **PATCHES))
    expected = {"patch": 9, "full": 109, "restore": 26, "restore with 4 patches": 34}
    assert counts == pytest.approx(expected, rel=0.05)
