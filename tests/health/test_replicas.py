"""Replicas that differ, on the eight devices of one process. `test_replica_job` has several."""

import logging
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from padding import bloated
from runs import Killed
from simulated_job.state import State
from states import assert_same_bits, flip, make_mesh, normal, put, zoo

import perturbax as px
from perturbax.checkpoint import apply, delta, lossless
from perturbax.health import _checksums, _per_shard
from perturbax.health._checksums import checksum
from perturbax.health._vote import Ballot, Choice, vote

HOST = socket.gethostname()


@pytest.fixture(params=["devices", "host"])
def place(request, monkeypatch):
    """Where checksums are computed. The host does so until the devices' programs are compiled."""
    monkeypatch.setattr(_checksums.Checksums, "prefers_devices", request.param == "devices")


def at(step, mesh):
    w = normal(0, 16, 64) + np.float32(0.1) * normal(step, 16, 64)
    return {"w": put(w, mesh), "half": put(2 * w, mesh, None, "y"), "step": put(step, mesh)}


NARROW = "bfloat16 float16 float8_e4m3fn float8_e5m2 float4_e2m1fn int8 int4 uint2 bool"
WIDE = "float64 int64 complex128"


@pytest.mark.parametrize("dtype", f"float32 uint32 complex64 {NARROW} {WIDE}".split())
def test_every_single_flipped_bit_changes_the_checksum(dtype):
    """From zeros, which gives -0.0 and denormals; from NaNs with payloads; and from noise."""
    dtype = jnp.dtype(dtype)
    width = 1 if dtype == np.bool_ else min(jax.dtypes.itemsize_bits(dtype), 8)
    size = 6 * dtype.itemsize
    starts = np.zeros(size), np.full(size, 255), np.random.default_rng(0).integers(0, 256, size)
    flips = np.kron(np.eye(size), 2 ** np.arange(width)[:, None]).astype("u1")
    with jax.enable_x64(dtype.name in WIDE.split()):
        for start in (x.astype("u1") & np.uint8(2**width - 1) for x in starts):
            rows = [start, start.copy(), *(start ^ flips)]
            sums = np.array([checksum(x.view(dtype).reshape(2, 3)) for x in rows])
            assert (sums[1] == sums[0]).all() and (sums[2:] != sums[0]).all()


def test_damage_that_a_plain_sum_would_miss_changes_it_too():
    x = normal(0, 16, 64)
    two_signs = np.where(np.arange(x.size).reshape(x.shape) < 2, -x, x)
    others = [-x, two_signs, x[::-1], x[:, ::-1], np.roll(x, 1)]
    assert len({np.asarray(checksum(each)).tobytes() for each in [x, *others]}) == 6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool", "complex64"])
def test_it_needs_no_temporary_and_nothing_that_a_tpu_would_pad(dtype):
    jax.config.update("jax_disable_most_optimizations", False)
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.dtype(dtype))
    assert not bloated(checksum, x)
    assert checksum.lower(x).compile().memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.usefixtures("place")
def test_every_kind_of_leaf_passes_when_sound_and_is_mended_when_not(tmp_path):
    mesh = make_mesh(kind="explicit")
    state = zoo(1, mesh)
    for name in "stacked", "half", "eight", "pinned", "int4", "bool", "complex", "keys":
        state[name] = jax.device_put(state[name], state[name].sharding.update(spec=jax.P()))
    state["keys"] = put(jax.random.split(jax.random.key(0), 64), mesh)
    state["own"] = px.PerHost(flip(put(np.zeros(99, np.float32), mesh), 5))
    names = "stacked", "half", "eight", "pinned", "int4", "bool", "complex", "keys", "count"
    with Killed(tmp_path, full_every=1) as manager:
        manager.save(1, state)
        assert (manager.metrics["replicas/count"], manager.metrics["replicas/mismatches"]) == (1, 0)
        with pytest.warns(UserWarning, match="Other leaves that differ: 6. The majority's") as seen:
            manager.save(2, state | {name: flip(state[name], 0) for name in names})
        assert seen[0].filename == __file__
        assert_same_bits(manager.restore(state)[0], state)


@pytest.mark.parametrize("policy", [lossless(), delta(8, offload=False)])
def test_every_level_saves_the_majoritys_copy(tmp_path, policy, caplog):
    """The odd devices are the ones that captures are made from."""
    mesh, options = make_mesh(), {"full_every": 100, "policy": policy, "patch_every": 1}
    states = [at(step, mesh) for step in range(3)]
    caplog.set_level(logging.INFO, "perturbax")
    with Killed(tmp_path / "run", local_dir=tmp_path / "local", **options) as manager:
        with pytest.warns(UserWarning) as seen:
            for step, x in enumerate(states):
                manager.save(step, x | {"w": flip(x["w"], 0, bit=29), "half": flip(x["half"], 1)})
        (message,) = (str(each.message) for each in seen)
        assert f"state['w'] differs on device 0 (rank 0 on {HOST}) from the other 7 " in message
        assert f"state['half'] differs on device 1 (rank 0 on {HOST}) from the other 3 " in message
        restored, report = manager.restore(states[0])
    assert report.source == "local"
    assert_same_bits(restored, states[2])
    assert_same_bits(px.load(tmp_path / "run", states[0], step=0)[0], states[0])
    carry, expected = policy.init(states[0]), states[0]
    for each in states[1:]:
        carry, patch = policy.update(carry, each)
        expected = apply(expected, patch)
    assert_same_bits(px.load(tmp_path / "run", states[0], exact=False)[0], expected)
    assert [manager.metrics[f"replicas/{x}"] for x in ("count", "mismatches", "step")] == [3, 3, 2]
    events = [getattr(record, "perturbax", {}) for record in caplog.records]
    assert [x["step"] for x in events if x.get("event") == "replicas"] == [0, 1, 2]


@pytest.mark.parametrize(("shape", "odd"), [((2, 1), [1]), ((2, 1), [0]), ((4, 1), [0, 2])])
def test_with_warn_and_no_majority_the_copy_named_first_is_saved(tmp_path, shape, odd):
    x = put(normal(0, 8), make_mesh(shape))
    x = flip(x, *odd)
    said = f"no majority among its {shape[0]} replicas: the copy on device 0 .* that on device 1 "
    warning = pytest.warns(UserWarning, match=said + ".* may be the wrong one")
    with Killed(tmp_path, full_every=1, on_replica_mismatch="warn") as manager, warning:
        manager.save(1, {"w": x})
    assert_same_bits(px.load(tmp_path)[0]["w"], x.addressable_shards[0].data)


def test_raise_saves_nothing_and_the_manager_goes_on(tmp_path):
    state = at(1, make_mesh())
    bad = state | {"w": flip(state["w"], 6)}
    with Killed(tmp_path / "run", full_every=1, on_replica_mismatch="raise") as manager:
        for step in 1, 2:
            with pytest.raises(px.ReplicaError, match=r"state\['w'\] .* device 6 .* Nothing was"):
                manager.save(step, bad)
            manager.wait()
            assert len(list(tmp_path.glob("run/commits/*.commit"))) == step - 1
            manager.save(step, state)
    with px.Checkpointer(tmp_path / "other", on_replica_mismatch="raise") as checkpointer:
        with pytest.raises(px.ReplicaError):
            checkpointer.save(1, bad)
        assert checkpointer.latest is None


def test_with_raise_no_snapshot_holds_a_bad_copy(tmp_path):
    state = at(1, make_mesh())
    options = {"full_every": 100, "local_dir": tmp_path / "local", "max_overhead": 1e-6}
    with Killed(tmp_path / "run", on_replica_mismatch="raise", **options) as manager:
        for step in 1, 2:
            manager.save(step, state)
        with pytest.raises(px.ReplicaError):
            manager.save(3, state | {"w": flip(state["w"], 0)})
        restored, report = manager.restore(state)
    assert report.step == 2
    assert_same_bits(restored, state)


def test_without_a_majority_nothing_is_saved_by_any_level(tmp_path):
    x = put(normal(0, 8), make_mesh((2, 1)))
    with Killed(tmp_path / "run", full_every=3, local_dir=tmp_path / "local", keep=1) as manager:
        manager.save(1, {"w": x})
        for step in range(2, 7):
            with pytest.raises(px.ReplicaError, match="no majority .* Nothing was saved"):
                manager.save(step, {"w": flip(x, 0)})
        restored, report = manager.restore({"w": x})
    assert report.step == 1
    assert_same_bits(restored, {"w": x})


def test_nan_on_one_device_is_a_bad_replica_and_on_most_is_refused(tmp_path):
    x = put(np.full(99, 1.5, np.float32), make_mesh())  # Bit 30 makes it NaN.
    with Killed(tmp_path, full_every=1) as manager:
        with pytest.warns(UserWarning, match="differs on device 0"):
            manager.save(1, {"w": flip(x, 0, bit=30)})
            with pytest.raises(px.InputError, match="Step 2 has NaN"):
                manager.save(2, {"w": flip(x, *range(1, 8), bit=30)})
        with pytest.raises(px.InputError, match="Step 2 has NaN"):
            manager.save(2, {"w": flip(x, *range(8), bit=30)})
    assert_same_bits(px.load(tmp_path)[0], {"w": x})


@pytest.mark.parametrize("why", ["ignore", "no replicas"])
def test_nothing_is_done_if_there_is_nothing_to_compare(tmp_path, monkeypatch, why):
    monkeypatch.delattr(_checksums.Checksums, "compute")
    mesh, x = make_mesh(), normal(0, 8, 8)
    state = {"split": put(x, mesh, "x", "y"), "one": jnp.asarray(x), "numpy": x, "python": 1}
    state |= {"bad": flip(put(x, mesh), 3)} if why == "ignore" else {"empty": put(x[:0], mesh)}
    mode = "ignore" if why == "ignore" else "raise"
    with Killed(tmp_path, full_every=1, on_replica_mismatch=mode) as manager:
        manager.save(1, state)
    assert manager.metrics["replicas/count"] == 0


def test_like_leaves_share_a_program_and_counters_need_none(tmp_path, monkeypatch):
    mesh, compiled, compile_ = make_mesh(), [], _per_shard._compile
    monkeypatch.setattr(_per_shard, "_compile", lambda *x: (compiled.append(x), compile_(*x))[1])
    monkeypatch.setattr(_checksums, "_MOST_READ_ON_HOST", 0)
    state = [put(np.full((4, 4), n, np.int32), mesh) for n in range(41)] + [put(7, mesh)]
    with Killed(tmp_path, full_every=1, on_replica_mismatch="raise") as manager:
        manager.save(1, state)
        with pytest.raises(px.ReplicaError, match=r"state\[40\] differs on device 7 "):
            manager.save(2, [*state[:40], flip(state[40], 7), state[41]])
    assert len(compiled) == 1


def test_a_bad_setting_is_refused(tmp_path):
    with pytest.raises(px.InputError, match="`on_replica_mismatch` is 'fix'. Pass 'mend', "):
        Killed(tmp_path, on_replica_mismatch="fix")


def test_the_verdict_on_a_large_job_is_short_and_needs_few_donors():
    """All eight devices of ranks 100 to 119 have one wrong leaf."""
    layout = State(512).layout(0)
    families = _checksums.find_families(layout)
    number = next(n for n, x in enumerate(families) if x.ranks.shape == (1, 4096))
    leaves, ballots = families[number].leaves, []
    for rank in range(512):
        sums = np.arange(len(leaves), dtype=np.uint64)
        sums[3] += np.uint64(100 <= rank < 120)
        ballots.append(Ballot(number, 0, list(range(8 * rank, 8 * rank + 8)), sums.tobytes()))
    outcome = vote(ballots, families, layout.leaves, "n{}".format)
    assert outcome.choices == [Choice(leaves[3], 0, 3, list(range(8)))] and not outcome.undecided
    assert "device 802 (rank 100 on n100) and 157 more from the other 3936 " in outcome.account
    assert [len(x.own) for x in families] == [8, 8]
