"""Replicas share the work of saving and restoring, whatever the shapes."""

import collections
import math

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import shares_worker
import tensorstore as ts
from jobs import deadline
from simulated_job.state import Device
from states import assert_same_bits

import perturbax as px
from perturbax.formats import Holders, Schema, StoredLeaf, share_out
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor
from perturbax.layout.boxes import box_shape, clip
from perturbax.layout.leaves import Leaf, describe
from perturbax.recovery._sharing import Sharing
from perturbax.saves import Units, _chunks, _ocdbt


def run(folder, size, task):
    launch = forked(log := folder / f"{task}.log", shares_worker.main, folder, task)
    status = Supervisor(launch, size, print, "abort", tick=deadline(600)).run()
    assert status == 0, log.read_text()[-6000:]


def test_three_replicas_save_a_third_each_and_any_job_reads_it_once(tmp_path):
    run(tmp_path, 3, "save")
    first = shares_worker.values(1)
    with ocp.StandardCheckpointer() as plain:
        like = jax.tree.map(np.asarray, first)
        assert_same_bits(plain.restore(tmp_path / "delta/1/default", like), like)
        plain.save(tmp_path / "orbax", like)
    px.fork(tmp_path / "lossless", tmp_path / "fork", step=3)
    last = jax.tree.map(np.asarray, shares_worker.values(3))
    assert_same_bits(px.load(tmp_path / "fork", last)[0], last)
    files = [x for x in (tmp_path / "delta/1").rglob("*") if x.is_file()]
    assert sum("ocdbt.process" in str(x) for x in files) <= 4 * 3
    run(tmp_path, 2, "resize")


@pytest.mark.parametrize("seed", range(12))
def test_every_value_has_one_writer_and_no_rank_much_more_than_its_share(seed):
    rng = np.random.default_rng(seed)
    replicas, shards = int(rng.choice([2, 3, 7, 12, 64])), int(rng.choice([1, 4]))
    devices = [Device(n, n) for n in range(replicas * shards)]
    mesh = jax.sharding.Mesh(np.reshape(devices, (replicas, shards)), ("data", "model"))
    state = []
    for _ in range(rng.integers(1, 30)):
        rows, columns = (int(2 ** rng.uniform(a, b)) for a, b in ((8, 17), (0, 8)))
        spec = [jax.P(), jax.P(None, "model")][rng.integers(2)]
        sharding = jax.NamedSharding(mesh, spec)
        state += [jax.ShapeDtypeStruct((rows, 4 * columns), "f4", sharding=sharding)] * 3
    held = Schema.of(describe(state), 0, len(devices))
    schema, loads = share_out(held).schema, collections.Counter()
    for i, leaf in enumerate(schema.leaves):
        boxes = [clip(leaf.box(n), leaf.data_shape) for n in range(leaf.num_shards)]
        assert sum(math.prod(box_shape(box)) for box in boxes) == math.prod(leaf.shape)
        for n, box in enumerate(boxes):
            for rank in schema.holders_of(i).ranks(n):
                loads[rank] += leaf.shard_nbytes
                if 0 not in box_shape(box):
                    (shard,) = held.leaves[i].touching([box])
                    assert rank in held.holders_of(i).ranks(shard)
    assert max(loads.values()) <= 1.25 * held.nbytes / len(devices) + 2**16


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((10000019, 256), (1, 1)),
        ((2**31 + 11,), (1,)),
        ((3, 10000019, 251), (1, 1, 1)),
        ((2 * 10000019, 256), (2, 1)),
        ((7, 2 * 100000007), (1, 1)),
    ],
)
def test_a_leaf_of_any_shape_has_bounded_chunks_in_few_packs(shape, grid):
    leaf = StoredLeaf.of(Leaf("", shape, np.dtype("f4"), "jax"), grid)
    holders = Holders.of(np.zeros((leaf.num_shards, 1), int))
    (chunk,) = _chunks.chunk_shapes(Schema(1, (holders,), (leaf,)))
    size, count = 4 * math.prod(chunk), math.prod(_chunks.chunks_along(leaf, chunk))
    assert 2**20 <= size <= 2**28 and leaf.shard_nbytes <= count * size <= 1.01 * leaf.shard_nbytes
    packs = _chunks.cut_into_packs([size] * count, is_first_item=True)
    assert [n for pack in packs for n in pack] == list(range(count))
    assert len(packs) <= 3 + count * size / 256e6


@pytest.mark.parametrize(("saved_by", "size"), [(17, 17), (8, 40), (40, 6)])
def test_what_many_ranks_pass_on_is_right(saved_by, size):
    def schema(count):
        devices = np.reshape([Device(n, n) for n in range(count)], (-1, 2 - count % 2))
        mesh = jax.sharding.Mesh(devices, ("data", "model"))
        specs = [jax.P(), jax.P(), jax.P(None, "model"), jax.P(), jax.P("model")]
        shardings = (jax.NamedSharding(mesh, spec) for spec in specs)
        pairs = zip(values, shardings, strict=True)
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in pairs]
        return Schema.of(describe(like), 0, count)

    shapes = (), (256,), (512, 1024), (1009, 500), (64,)
    values = [np.random.default_rng(len(x)).random(x, np.float32) for x in shapes]
    saved, held = share_out(schema(saved_by)).schema, schema(size)
    units, sources = Units(_chunks.chunk_shapes(saved)), dict(enumerate(range(len(values))))
    ranks = [Sharing(rank, held, saved, units, sources) for rank in range(size)]
    cut = lambda i, box: values[i][*(slice(*side) for side in box), ...]  # noqa: E731
    read = [[{box: cut(i, box) for box in x.to_read(i)} for i in sources] for x in ranks]
    assert sum(x.nbytes for own in read for leaf in own for x in leaf.values()) < 1.01 * held.nbytes
    offers = [x.offers(x.leaves, own) for x, own in zip(ranks, read, strict=True)]
    for sharing in ranks:
        shards, then = {i: {} for i in sources}, []
        for rank, key, offset, out in sharing.fetches(sharing.leaves, shards, then):
            offers[rank][key].read(offset, out)
        for call in then:
            call()
        for i in sources:
            ((box, found),) = shards[i].items()
            np.testing.assert_array_equal(found, cut(i, box))


def test_a_leaf_with_a_prime_side_comes_back_through_us_and_through_orbax(tmp_path):
    state = {"w": np.random.default_rng(0).random((10007, 101), np.float32), "v": np.arange(400009)}
    with px.Manager(tmp_path) as manager:
        manager.save(1, state)
    assert_same_bits(px.load(tmp_path, state)[0], state)
    with ocp.StandardCheckpointer() as plain:
        assert_same_bits(plain.restore(tmp_path / "1/default", state), state)


@pytest.mark.parametrize("names", [[], [""], ["a", "a/0", "a/0/b", "a.b", "é", "z" * 300]])
def test_tensorstore_reads_every_key_of_the_database(tmp_path, monkeypatch, names):
    monkeypatch.setattr(_ocdbt, "_KEYS_IN_NODE", 20)
    rng, arrays, expected = np.random.default_rng(0), [], {}
    packs = {f"part{n}/d/0": rng.bytes(20_000) for n in range(130)}
    for name in names:
        keys = [b"%d" % n for n in range(150)]
        numbers, offsets = rng.integers(130, size=150), rng.integers(19_000, size=150)
        arrays.append(
            _ocdbt.StoredArray(name, name.encode() + b"!", 200, np.array(keys), numbers, offsets)
        )
        prefix = name and f"{name}/"
        expected[f"{prefix}.zarray".encode()] = arrays[-1].header
        for key, n, start in zip(keys, numbers, offsets, strict=True):
            expected[prefix.encode() + key] = packs[f"part{n}/d/0"][start : start + 200]
    for path, data in (packs | _ocdbt.make_database(arrays, list(packs), "d/0")).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(data)
    database = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/"}).result()
    assert {key: database[key] for key in database.list().result()} == expected
