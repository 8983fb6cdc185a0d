"""A save pauses for one copy, which owns its bytes, and compiles nothing meanwhile."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from disks import PACK, before_writes
from jax.experimental.layout import Format, Layout
from runs import Killed
from states import assert_same_bits, make_mesh, normal, put, small, zoo

import perturbax as px
from perturbax.checkpoint import delta, priority
from perturbax.health import _per_shard
from perturbax.layout.boxes import allocate
from perturbax.manager import _capturing
from perturbax.state import _capture


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({"full_every": 1}, "full"),
        ({"policy": priority(1.0), "patch_every": 1}, "patches"),
        ({"policy": priority(1.0, offload=False), "patch_every": 1}, "patches"),
        ({"local_dir": "local"}, "local"),
    ],
)
def test_leaves_may_be_overwritten_as_soon_as_save_returns(tmp_path, monkeypatch, options, source):
    monkeypatch.chdir(tmp_path)
    w = allocate((2**20,), np.float32)  # JAX uses memory like this in place.
    state, options = {"numpy": w, "shared": jax.device_put(w)}, {"full_every": 99} | options
    with Killed("run", **options) as manager:
        for step in range(1, 6):
            w[:] = step
            manager.save(step, state)
            w[::-1] = -1
        restored, report = manager.restore(state)
    assert (report.step, report.source) == (5, source)
    assert all((x == 5).all() for x in restored.values())


def test_all_levels_share_one_copy_and_the_loop_compiles_nothing(tmp_path, monkeypatch):
    copies, compiled, copy = [], [], _capture.Capturer.copy
    monkeypatch.setattr(_capture.Capturer, "copy", lambda *x: copies.append(1) or copy(*x))
    mesh = make_mesh()
    states = [
        {"w": put(normal(n, 72, 224), mesh, "x"), "n": put(np.int32(n), mesh)} for n in range(4)
    ]

    def note(event, *_, **__):
        if event.endswith(("backend_compile_duration", "jaxpr_trace_duration")):
            compiled.append(threading.current_thread())

    options = {"policy": delta(4), "patch_every": 1, "local_dir": tmp_path / "local"}
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with Killed(tmp_path / "run", full_every=3, **options) as manager:
            for step, state in enumerate(states):
                manager.save(step, state)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert [manager.metrics[f"{kind}/count"] for kind in ("full", "patch", "snapshot")] == [2, 2, 4]
    assert len(copies) == 4
    assert compiled and threading.current_thread() not in compiled


def test_the_memory_of_a_capture_is_used_again_but_never_while_it_is_read(tmp_path, monkeypatch):
    arenas, go = [], threading.Event()
    monkeypatch.setattr(_capture, "allocate", lambda *x: arenas.append(1) or allocate(*x))
    before_writes(PACK, lambda: go.wait(60), monkeypatch.setattr)
    options = {"policy": priority(1.0), "patch_every": 2, "local_dir": tmp_path / "local"}
    with Killed(tmp_path / "run", full_every=5, keep=9, **options) as manager:
        for step in range(1, 12):
            manager.save(step, small(step))
            if step > 1:  # The first full checkpoint is still being written during the second.
                go.set()
                manager.wait()
        assert len(arenas) == 2
        assert_same_bits(manager.restore(small(0), step=1)[0], small(1))


def test_shards_that_come_from_an_accelerator_need_no_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(_capture, "is_in_host_memory", lambda leaf: leaf.sharding is None)
    sizes, state = [], zoo(1, make_mesh())
    monkeypatch.setattr(_capture, "allocate", lambda *x: sizes.append(x[0][0]) or allocate(*x))
    with Killed(tmp_path, full_every=1) as manager:
        manager.save(1, state)
        assert_same_bits(manager.restore(state)[0], state)
        manager.save(2, small(2))
    assert len(sizes) == 1 and sizes[0] < 5000  # The leaves that are NumPy's and Python's.


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("place", [0, 2**18, -1])
def test_the_devices_find_nan_once_their_search_is_compiled(tmp_path, monkeypatch, dtype, place):
    searched, mesh = [], make_mesh((2, 1))
    _per_shard._compile.cache_clear()
    monkeypatch.setattr(_capturing, "search_on_host", lambda x: searched.append(list(x)) or {})
    values = np.full((2, 2**19 + 1), np.inf, dtype)
    values[:, ::2] = -np.inf
    good = put(values.copy(), mesh, "x")
    values[1, place] = np.nan
    with Killed(tmp_path, full_every=10**6, local_dir=tmp_path / "local") as manager:
        for step in range(1, 6000):
            manager.save(step, [good] * 3)
            if not searched[-1]:
                break
            time.sleep(0.01)
        with pytest.raises(px.InputError, match=r"has NaN in state\[1\], so"):
            manager.save(step + 1, [good, put(values, mesh, "x"), good])
    assert (searched[0], searched[-1]) == ([0, 1, 2], [])


def test_a_large_state_waits_for_the_devices_search(tmp_path, monkeypatch):
    monkeypatch.setattr(_capturing, "_MOST_SEARCHED_ON_HOST", 0)
    monkeypatch.setattr(_per_shard, "_BATCH", 2)
    monkeypatch.setattr(_capturing, "search_on_host", lambda _: {})
    turned = Format(Layout(major_to_minor=(1, 0)), jnp.ones(()).sharding)
    with pytest.raises(px.InputError, match="has NaN"):
        Killed(tmp_path, full_every=1).save(1, jax.device_put(jnp.full((3, 4), np.nan), turned))
    with pytest.raises(px.InputError, match=r"has NaN in state\[4\], so"):
        Killed(tmp_path, full_every=1).save(1, [jnp.ones(3)] * 4 + [jnp.full(3, np.nan)])


def test_a_donated_restore_leaves_the_shards_that_were_read_as_they_are():
    """A snapshot that is taken again reads them while training has gone on."""
    shard = allocate((2**16,), np.float32)
    shard[:] = 1
    bumped = jax.jit(lambda x: x + 1, donate_argnums=0)(jax.device_put(shard, jax.devices()[0]))
    assert (bumped == 2).all() and (shard == 1).all()


def test_a_policy_without_the_cpu_back_end_is_refused_at_once(tmp_path):
    before = jax.config.jax_platforms
    jax.devices()
    jax.config.update("jax_platforms", "tpu")
    try:
        with pytest.raises(px.InputError, match="switched off.*JAX_PLATFORMS=tpu,cpu"):
            Killed(tmp_path, full_every=1, policy=delta(2))
        Killed(tmp_path, full_every=1)
        Killed(tmp_path, full_every=1, policy=delta(2, offload=False))
    finally:
        jax.config.update("jax_platforms", before)


def test_a_policy_that_fails_in_the_background_is_reported_and_commits_nothing(tmp_path):
    policy = priority(1 / 2, reference="copy", distance=lambda *_: 1 / 0)
    with Killed(tmp_path, full_every=9, policy=policy, patch_every=1) as manager:
        manager.save(1, small(1))
        manager.save(2, small(2))
        with pytest.raises(ZeroDivisionError):
            manager.wait()
        assert manager.restore(small(0))[1].step == 1
