"""What every `Store` does."""

import subprocess
import sys

import numpy as np
import pytest
import servers

import perturbax as px
from perturbax.storage import _bucket, open_store


def test_ranges(store):
    store.write("a/b", data := b"0123", np.frombuffer(b"456789", np.uint8))
    data += b"456789"
    spans = [(0, None), (3, None), (2, 5), (0, 10), (8, 99), (4, 4), (5, 2), (10, None), (20, 30)]
    for start, stop in spans:
        assert store.read("a/b", start, stop) == data[start:stop]
    assert store.read("a/b", limit=10) == data
    with pytest.raises(px.DamageError, match="a/b has 10 bytes"):
        store.read("a/b", limit=9)


def test_empty_and_missing_files(store):
    assert store.files("") == store.folders("") == []
    store.write("a/empty", b"")
    for span in (0, None), (0, 1), (0, 0), (5, None):
        assert store.read("a/empty", *span) == b""
        assert store.read("a/missing", *span) is None
    assert store.read("a") is None
    for _ in range(2):
        store.delete("a/empty")
    assert store.read("a/empty") is None


def test_reading_into_buffers(store):
    store.write("x", b"0123456789")
    for start, size, expected in (1, 7, b"1234567"), (6, 4, b"6789..."), (12, 0, b"......."):
        memory = np.full(7, ord("."), np.uint8)
        assert store.read_into("x", start, [memory[:3], memory[3:]]) == size
        assert memory.tobytes() == expected
    assert store.read_into("y", 0, [memory]) is None


def test_a_write_may_leave_what_is_there(store):
    store.write("x", b"first", replace=False)
    store.write("x", b"second", replace=False)
    assert store.read("x") == b"first"
    store.write("x", b"third")
    assert store.read("x") == b"third"


def test_listings(store, root):
    keys = ["f/1/a", "f/1/b/c", "f/10/a", "f/2/a", "f/rank0/a", "f/rank1/a", "f/x", "f0/a", "g"]
    for key in keys:
        store.write(key, b"")
    open_store(f"{root}2").write("f/neighbour/a", b"")
    assert sorted(store.files("")) == keys
    assert sorted(store.files("f/")) == keys[:7]
    assert (store.files("f/", deep=False), store.files("", deep=False)) == (["f/x"], ["g"])
    assert (store.folders(""), store.folders("", ["f/"])) == (["f", "f0"], ["f0"])
    assert store.folders("f/") == ["1", "10", "2", "rank0", "rank1"]
    assert store.folders("f/", ["rank", "1/"]) == ["10", "2"]
    assert store.folders("f/", ["1", "10/", "rank0/", "rank"]) == ["2"]
    assert store.files("g/") == store.folders("none/") == []


def test_odd_names(root):
    names = ["a b+c", "100%25", "été 数", "q?x=1&y#z", "<'\">", "[*]{~}", "a\\b", ".hidden"]
    if servers.is_seaweed():
        names.remove("a\\b")  # It turns a backslash into a slash.
    store = open_store(f"{root}//a run+é%20/")
    for name in names:
        store.write(f"{name}/{name}", name.encode())
    assert store.folders("") == sorted(names)
    for name in names:
        key = f"{name}/{name}"
        assert store.files(f"{name}/") == [key]
        assert store.read(key) == name.encode()
        store.delete(key)
    assert store.files("") == []


def test_listings_of_several_pages(store, proxy):
    keys = [f"f/{n:02}/{name}" for n in range(7) for name in "ab"]
    for key in keys:
        store.write(key, b"1")
    proxy.page_size = 3
    with proxy.counting() as requests:
        assert store.files("f/") == keys
    assert len(requests) == 5
    with proxy.counting() as requests:
        assert store.folders("f/", ["01/", "03/", "05/"]) == ["00", "02", "04", "06"]
    assert len(requests) == 3


def test_a_shallow_listing_does_not_go_through_the_folders_below(store, proxy):
    for key in "f/x", *(f"f/{folder}/{n}" for folder in "ab" for n in range(6)):
        store.write(key, b"")
    proxy.page_size = 4
    with proxy.counting() as requests:
        assert (store.folders("f/"), store.files("f/", deep=False)) == (["a", "b"], ["f/x"])
    assert len(requests) == 2


def test_an_object_that_stands_for_a_folder_is_no_file(store, proxy):
    for key in "f/", "f/1/", "f/2/":
        servers.send(proxy.scheme, "PUT", f"{store.root[4:]}/{key}")
    store.write("f/2/a", b"")
    assert store.files("f/", deep=False) == []
    assert store.files("f/2/") == ["f/2/a"]
    assert store.folders("f/") == ["1", "2"]
    store.write("f/1/a", b"")
    assert store.files("f/") == ["f/1/a", "f/2/a"]


def test_a_large_file_goes_in_parts(store, proxy, monkeypatch):
    monkeypatch.setattr(_bucket, "PART_BYTES", 5 * 2**20)  # The least that S3 takes.
    data = np.random.default_rng(0).integers(256, size=11 * 2**20, dtype=np.uint8)
    data.flags.writeable = False
    with proxy.counting() as requests:
        store.write("x", data[:7].tobytes(), data[7:7], data[7:])
    assert len(requests) == 1 + 3 + 1
    store.write("x", data[1:], replace=False)
    memory = np.zeros_like(data)
    buffers = np.split(memory, [5, 5, 2**20 + 1, 9 * 2**20])
    assert store.read_into("x", 3, buffers) == len(data) - 3
    np.testing.assert_array_equal(memory[:-3], data[3:])
    assert store.read("x") == data.tobytes()


def test_the_parts_grow_to_stay_within_their_greatest_number(store, proxy, monkeypatch):
    monkeypatch.setattr(_bucket, "PART_BYTES", 2**20)
    monkeypatch.setattr(_bucket, "_MOST_PARTS", 2)
    with proxy.counting() as requests:
        store.write("x", bytes(10 * 2**20), b"end")
    assert len(requests) == 1 + 2 + 1
    assert store.read("x", 10 * 2**20 - 1) == b"\0end"


_FORKS = """
import atexit, os, signal, sys
from perturbax.storage import open_store

store = open_store(sys.argv[1])

def use(name):
    store.write(f"{name}/x", name.encode())
    assert store.read(f"{name}/x") == name.encode() and name in store.folders("")

atexit.register(lambda: use(f"{name}-exit"))
for name in "parent", "child", "grandchild":
    signal.alarm(120)
    use(name)
    if name != "grandchild" and (pid := os.fork()):
        assert os.waitpid(pid, 0)[1] == 0
        break
"""


def test_it_works_in_forked_children_and_at_exit(root, store, bucket):
    subprocess.run([sys.executable, "-c", _FORKS, root], check=True)
    names = "child", "grandchild", "parent"
    assert store.folders("") == [name + end for name in names for end in ("", "-exit")]


def test_a_whole_bucket_as_the_store(store, root, proxy):
    store.write("x", b"1")
    bucket, parent, _ = root.rsplit("/", 2)
    assert open_store(bucket).files(f"{parent}/") == [f"{parent}/run/x"]
    assert parent in open_store(f"{bucket}/").folders("")


def test_what_is_no_bucket(proxy):
    for url in "ftp://lab/run", f"{proxy.scheme}://", f"{proxy.scheme}://lab?x/run":
        with pytest.raises(px.InputError, match="Pass a path, gs://bucket/folder or"):
            open_store(url)
