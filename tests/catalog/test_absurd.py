"""Metadata that has the right digest and makes no sense is refused like any other damage."""

import copy
import json
import random
import re
import warnings

import pytest
import xxhash
from runs import load, manager
from states import assert_same_bits, make_mesh, small

import perturbax as px

OPTIONS = {"full_every": 10, "policy": px.checkpoint.round_robin(1), "patch_every": 1}
HUGE = 2**62
FRAMED = "rows", "snapshot"  # A body follows their header.


def sealed(text):
    return xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text


class Run:
    """Steps 9 and 10 in full, patches to 13, and snapshots of 12 and 13."""

    def __init__(self, folder):
        self.folder, self.local = folder / "run", folder / "local"
        with manager(self.folder, local_dir=self.local, **OPTIONS) as writer:
            for step in range(9, 14):
                writer.save(step, small(step, make_mesh((2, 1))))
                writer.wait()
        full = self.folder / "10"
        self.paths = {
            "full": next(self.folder.glob("commits/*.full-10.commit")),
            "index": next(full.glob("default/perturbax/*/index")),
            "rank": next(full.glob("default/ocdbt.process_0/*/index")),
            "patch": next(self.folder.glob("commits/*.patch-13.commit")),
            "rows": next(self.folder.glob("patches/rank0/*-13")),
            "snapshot": max(self.local.glob("*/*/*")),
        }
        self.originals = {kind: path.read_bytes() for kind, path in self.paths.items()}

    def split(self, kind):
        data = self.originals[kind]
        if kind not in FRAMED:
            return json.loads(data[17:]), b""
        end = 8 + int.from_bytes(data[:8], "little")
        return json.loads(data[25:end]), data[end:]

    def put(self, kind, text):
        data = sealed(text)
        if kind in FRAMED:
            data = len(data).to_bytes(8, "little") + data + self.split(kind)[1]
        self.paths[kind].write_bytes(data)

    def change(self, kind, keys, value):
        node = body = self.split(kind)[0]
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = copy.deepcopy(value)
        self.put(kind, json.dumps(body).encode())

    def restore(self, kind):
        local = self.local if kind == "snapshot" else None
        state, report = load(self.folder, local_dir=local, **OPTIONS)
        assert_same_bits(state, small(report.step))
        return report


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("absurd"))


@pytest.fixture
def run(saved):
    yield saved
    for kind, path in saved.paths.items():
        path.write_bytes(saved.originals[kind])


def assert_passed_over(run, kind):
    with pytest.warns(px.DamageWarning, match=re.escape(str(run.paths[kind]))):
        # A step stands alone without its record, but its patches do not.
        assert run.restore(kind).step == {"full": 10, "index": 9, "rank": 9}.get(kind, 12)


GROUP, LEAF = ("blocks", "pools", 0, "groups", 0), ("schema", "leaves", 1)


@pytest.mark.parametrize(
    ("kind", "keys", "value"),
    [
        ("full", ["stamp", "step"], 11),
        ("full", ["num_ranks"], HUGE),
        ("full", ["items"], ["../9"]),
        ("full", ["parent_folder"], "../"),
        ("index", ["files", 0, 0], "../../../outside"),
        ("index", ["files", 0, 0], "/outside"),
        ("index", [*LEAF, 5], [HUGE, 64]),
        ("index", [*LEAF, 6], "object"),
        ("index", [*LEAF, 7], [64, 64]),
        ("index", ["schema", "holders", 1, 1, 1], [[HUGE, 0]]),
        ("index", ["chunks", 1], [5, 5]),
        ("index", [*GROUP, "count"], HUGE),
        ("index", [*GROUP, "members", 0, 3], HUGE),
        ("index", ["blocks", "pools", 0, "sizes"], [HUGE, 1]),
        ("index", ["blocks", "pools"], []),
        ("rank", ["packs", 0, 0], "../../../../../9/default/w"),
        ("rank", ["shards", 1, 2], []),
        ("rank", ["shards", 1, 2, 0, 0], 7),
        ("patch", ["parent"], "3"),
        ("patch", ["coding"], None),
        ("patch", ["extras"], []),
        ("rows", ["rank"], 1),
        ("snapshot", ["placement", *LEAF, 7], [HUGE, 1]),
        ("snapshot", ["placement", "hosts"], [[7], []]),
        ("snapshot", ["placement", "tolerate"], HUGE),
        ("snapshot", ["counters"], []),
    ],
    ids=str,
)
def test_an_absurd_field(run, kind, keys, value):
    run.change(kind, keys, value)
    assert_passed_over(run, kind)


@pytest.mark.parametrize("kind", ["full", "snapshot"])
@pytest.mark.parametrize("text", [b"[]", b"{", b"\xff", b"[" * 10**5], ids=lambda x: str(x[:2]))
def test_what_is_no_record_at_all(run, kind, text):
    run.put(kind, text)
    assert_passed_over(run, kind)


@pytest.mark.parametrize(("kind", "size"), [("full", 2**23), ("full", 2**36), ("snapshot", 2**36)])
def test_a_file_that_has_grown_is_not_loaded(run, kind, size):
    with run.paths[kind].open("r+b") as file:
        file.truncate(size)  # Sparse, so it takes no room.
    assert_passed_over(run, kind)


def places(node, keys=()):
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        yield (*keys, key)
        if isinstance(value, dict | list):
            yield from places(value, (*keys, key))


@pytest.mark.parametrize("kind", ["full", "index", "rank", "patch", "snapshot"])
def test_no_change_of_one_field_gives_a_wrong_state_or_a_foreign_error(run, kind):
    rng, refused = random.Random(0), 0
    # Nothing else says which step a snapshot is of: only its digest guards that field.
    fields = [keys for keys in places(run.split(kind)[0]) if keys != ("stamp", "step")]
    for keys in rng.sample(fields, min(len(fields), 80)):
        run.change(kind, keys, rng.choice([HUGE, -1, 0, 3, None, "../x", [], [HUGE], {}, 1.5]))
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                run.restore(kind)
            except px.PerturbaxError:
                refused += 1
        refused += bool(caught)
    assert refused > min(len(fields), 80) / 3
