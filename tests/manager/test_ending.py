"""However a job ends, its last step is saved; and a call happens whole or not at all."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from disks import LAST_OF_A_FULL, PACK, before_writes, no_space
from runs import assert_loads, full_steps
from states import assert_same_bits, make_mesh, small, zoo

import perturbax as px


@pytest.mark.parametrize("settings", [{}, {"full_every": 100}])
@pytest.mark.parametrize("error", [None, KeyboardInterrupt, KeyError, SystemExit])
def test_leaving_the_block_in_any_way(tmp_path, settings, error):
    with contextlib.suppress(error or ()), px.Manager(tmp_path, **settings) as manager:
        for step in range(1, 30):
            manager.save(step, state := small(step), extra=step, metrics={"loss": state["w"][0, 0]})
        if error:
            raise error
    assert assert_loads(tmp_path, 29).extra == 29
    assert px.history(tmp_path)[-1].metrics == {"loss": state["w"][0, 0].item()}


def test_every_kind_of_leaf_can_be_saved_at_the_end(tmp_path):
    state = zoo(2, make_mesh()) | {"cursor": np.arange(3)}
    with px.Manager(tmp_path, full_every=10) as manager:
        for step in 1, 2:
            manager.save(step, state | {"made for the call": jnp.int32(step)})
        expected = state | {"cursor": np.arange(3), "made for the call": jnp.int32(2)}
        state["cursor"][:] = -1
    assert_same_bits(px.load(tmp_path, expected)[0], expected)


@pytest.mark.parametrize("fate", ["donated", "dropped", "numpy", "nan"])
def test_a_state_that_cannot_be_trusted_gives_way_to_the_newest_capture(tmp_path, fate):
    def at(step):
        w = np.full(5000, np.nan if (fate, step) == ("nan", 7) else step, np.float32)
        return w if fate == "numpy" else jnp.asarray(w)

    options = {"full_every": 100, "local_dir": tmp_path / "local", "snapshot_every": 3}
    said = pytest.warns(UserWarning, match="ended at step 7, but durable storage has step 6")
    said = pytest.raises(px.DivergedError, match="Step 7 has NaN") if fate == "nan" else said
    with said as seen, px.Manager(tmp_path / "run", **options) as manager:
        for step in range(1, 8):
            manager.save(step, state := at(step), extra=step)
        if fate == "donated":
            state.delete()
        elif fate == "dropped":
            del state
    found, report = px.load(tmp_path / "run")
    assert (report.step, report.extra, found[0]) == (6, 6, 6)
    assert fate == "nan" or seen[0].filename == __file__


@pytest.mark.parametrize("again", [{"metrics": {"loss": 1.0}}, {"force": True}, {}])
@pytest.mark.parametrize("at", [10, 20, 22])
def test_a_second_call_at_an_earlier_step_does_not_cost_the_last_one(tmp_path, at, again):
    with px.Manager(tmp_path, full_every=10) as manager:
        for step in range(1, 26):
            manager.save(step, state := small(step))
            if step == at:
                manager.save(step, state, **again)
    assert_loads(tmp_path, 25)


def test_a_manager_that_is_dropped_and_made_again_as_in_a_notebook(tmp_path):
    before = threading.active_count()
    for cell in range(3):
        manager = px.Manager(tmp_path, full_every=5, patch_every=1, policy=px.checkpoint.delta(2))
        state, report = manager.restore({"w": jnp.zeros((64, 64))})
        assert (report.step, report.exact, state["w"][0, 0]) == (7 * cell, True, 7 * cell)
        for step in range(report.step + 1, report.step + 8):
            manager.save(step, state := {"w": state["w"] + 1})
    del manager
    gc.collect()
    assert px.load(tmp_path)[1].step == 21 and threading.active_count() <= before + 1


def test_the_interpreters_exit(tmp_path):
    script = """
import sys, jax.numpy as jnp, perturbax as px
a = px.Manager(sys.argv[1] + "/a", policy=px.checkpoint.lossless(), full_every=9, patch_every=2)
b = px.Manager(sys.argv[1] + "/b")
for step in 1, 2, 3:
    a.save(step, state := [jnp.full(2**19, step), jnp.zeros(2**19)])
b.save(7, jnp.ones(2**20), force=True)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (full_steps(tmp_path / "a"), full_steps(tmp_path / "b")) == ([1, 3], [7])
    assert px.load(tmp_path / "a")[0][0][-1] == 3


@pytest.mark.parametrize("last", [10, 13])
@pytest.mark.parametrize("is_clean", [True, False])
def test_only_a_clean_end_frees_the_snapshots_and_is_no_failure(tmp_path, last, is_clean):
    options = {"full_every": 10, "local_dir": tmp_path / "local", "snapshot_every": 1}
    with contextlib.suppress(KeyError), px.Manager(tmp_path / "run", **options) as manager:
        for step in range(9, last + 1):
            manager.save(step, state := small(step))
        if not is_clean:
            raise KeyError
    assert manager.metrics["full/count"] == 2 + (last > 10)
    assert any(x.is_file() for x in (tmp_path / "local").rglob("*")) != is_clean
    with px.Manager(tmp_path / "run", **options) as manager:
        assert manager.restore(state)[1].step == last
    assert manager.metrics["lost/failures"] == (not is_clean)


def test_a_job_that_only_restores_changes_nothing(tmp_path):
    with px.Manager(tmp_path, full_every=1) as writer:
        writer.save(1, small(1))
        writer.wait()
        with px.Manager(tmp_path) as reader:
            reader.restore(small(0))
        writer.save(2, small(2))
    assert_loads(tmp_path, 2)


@pytest.mark.parametrize("hears_in", ["wait", "save", "close"])
def test_a_failed_write_is_tried_again(tmp_path, monkeypatch, hears_in):
    failures = []
    before_writes(LAST_OF_A_FULL, lambda: failures and failures.pop()(), monkeypatch.setattr)
    manager = px.Manager(tmp_path, full_every=10)
    manager.save(1, small(1))
    manager.wait()
    failures.append(no_space)
    manager.save(10, state := small(10))
    with pytest.raises(px.StorageError, match="step 10 .* No space"):
        if hears_in == "save":
            for _ in range(10**7):
                manager.save(10, state)
        getattr(manager, hears_in)()
    if hears_in != "close":
        assert manager.save(11, small(11))
        manager.close()
    assert full_steps(tmp_path) == [1, 10 if hears_in == "close" else 11]


def test_a_change_of_shape_is_saved_at_once(tmp_path):
    with px.Manager(tmp_path, full_every=100) as manager:
        saved = [manager.save(n, jnp.ones(size)) for n, size in enumerate([3, 3, 4, 4, 5], 1)]
    assert saved == [True, False, True, False, True]


def test_ctrl_c_at_any_call_within_a_save(tmp_path):
    rows = [{"w": jnp.zeros((8, 4096)).at[: n + 1].set(1.0)} for n in range(4)]
    options = {"full_every": 10**6, "patch_every": 1, "policy": px.checkpoint.lossless()}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with px.Manager(tmp_path, **options) as manager:
        manager.save(0, rows[0])
        for point in itertools.count():
            calls, step = itertools.count(), 2 * point + 1

            def interrupt(frame, event, _, calls=calls, point=point):
                is_ours = frame.f_globals.get("__name__", "").startswith("perturbax")
                if is_ours and event in ("call", "c_return") and next(calls) == point:
                    signal.raise_signal(signal.SIGINT)

            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                manager.save(step, rows[step % 4])
            sys.setprofile(None)
            if point % 2:
                manager.save(step, rows[step % 4])
            manager.save(step + 1, rows[(step + 1) % 4], force=point % 16 == 15)
            manager.wait()
            state, report = px.load(tmp_path, rows[0])
            assert report.step == step + 1 and (state["w"] == rows[report.step % 4]["w"]).all()
            if next(calls) <= point:
                break
    signal.signal(signal.SIGINT, before)
    assert point > 30


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_waits_for_nothing(tmp_path, monkeypatch):
    go = threading.Event()
    before_writes(PACK, lambda: go.wait(60), monkeypatch.setattr)
    with px.Manager(tmp_path, full_every=1) as manager:
        manager.save(1, state := small(1))
        if (child := os.fork()) == 0:
            status = 1
            try:
                manager.wait()
                with pytest.raises(px.InputError, match="forked"):
                    manager.save(2, state)
                manager.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        go.set()
    assert_loads(tmp_path, 1)


@pytest.mark.parametrize("value", [3_000_000_000, 2**24 + 0.5])
def test_a_python_number_in_the_template_is_not_narrowed(tmp_path, value):
    with jax.enable_x64(), px.Manager(tmp_path, full_every=10) as manager:
        for step in 1, 2:
            manager.save(step, {"tokens": jnp.asarray(value)})
    assert px.load(tmp_path, {"tokens": type(value)()})[0]["tokens"] == value


def test_a_big_endian_leaf_is_saved_by_its_values(tmp_path):
    with px.Manager(tmp_path) as manager:
        manager.save(1, {"x": np.arange(5, dtype=">i4")})
    assert px.load(tmp_path, {"x": np.zeros(5, ">i4")})[0]["x"].tolist() == [0, 1, 2, 3, 4]


def test_modules_that_share_a_variable_are_refused_as_a_template(tmp_path, nnx):
    class Twice(nnx.Module):
        def __init__(self, seed):
            self.first = self.second = nnx.Linear(3, 3, rngs=nnx.Rngs(seed))

    saved, model = Twice(0), Twice(1)
    with px.Manager(tmp_path) as manager:
        with pytest.raises(px.InputError, match=r"one variable.*`nnx.state\(model\)`"):
            manager.restore({"model": model})
        manager.save(1, nnx.state(saved))
    nnx.update(model, px.load(tmp_path, nnx.state(model))[0])
    assert model.first.kernel is model.second.kernel
    assert_same_bits(model.second.kernel[...], saved.first.kernel[...])


def test_ctrl_c_while_it_closes_is_raised_once_the_last_step_is_saved(tmp_path, monkeypatch):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)

    before, once = signal.signal(signal.SIGINT, signal.default_int_handler), [interrupt]
    with pytest.raises(KeyboardInterrupt), px.Manager(tmp_path, full_every=10) as manager:
        manager.save(1, small(1))
        manager.wait()
        before_writes(LAST_OF_A_FULL, lambda: once and once.pop()(), monkeypatch.setattr)
        manager.save(2, state := small(2))
    signal.signal(signal.SIGINT, before)
    assert full_steps(tmp_path) == [1, 2]
    assert_same_bits(px.load(tmp_path, state)[0], state)


def test_a_state_that_was_refused_is_not_kept_alive(tmp_path):
    with px.Manager(tmp_path, full_every=1) as manager:
        manager.save(1, jnp.ones(9))
        alive = weakref.ref(state := jnp.full(9, np.nan))
        gc.disable()
        with contextlib.suppress(px.InputError):
            manager.save(2, state)
        del state
        manager.wait()
        is_alive = alive() is not None
        gc.enable()
    assert not is_alive
