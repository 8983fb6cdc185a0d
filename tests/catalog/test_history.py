"""Which state comes back: schedules, rollbacks, retention, rival writers and bad input."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from disks import LAST_OF_A_FULL, PACK, PATCH, before_writes, no_space
from runs import EXACT_PATCHES, full_steps, load, save
from states import assert_same_bits, small

import perturbax as px


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("last", "options", "step", "source"),
    [
        (17, EXACT_PATCHES, 16, "patches"),
        (13, EXACT_PATCHES, 10, "full"),  # An exact state within a patch interval wins.
        (17, EXACT_PATCHES | {"exact": True}, 10, "full"),
        (17, EXACT_PATCHES | {"step": 14}, 14, "patches"),
        (17, {"exact": True}, 10, "full"),
    ],
)
def test_the_choice_of_state(tmp_path, last, options, step, source):
    save(tmp_path, range(1, last + 1), **EXACT_PATCHES)
    before = listing(tmp_path)
    state, report = load(tmp_path, **options)
    assert (report.step, report.source, report.extra) == (step, source, step)
    assert report.exact == (not report.ever_approximate) == (source == "full")
    assert_same_bits(state, small(step))
    assert listing(tmp_path) == before


def test_a_run_remembers_an_approximate_recovery(tmp_path):
    save(tmp_path, range(1, 8), **EXACT_PATCHES)
    save(tmp_path, [7], **EXACT_PATCHES)
    save(tmp_path, [8, 9, 10], **EXACT_PATCHES)
    report = load(tmp_path)[1]
    assert (report.step, report.exact, report.ever_approximate) == (10, True, True)


def test_steps_may_skip_and_force_saves_now(tmp_path):
    with px.Manager(tmp_path, full_every=10, keep=9) as manager:
        for step in range(3, 25, 3):
            manager.save(step, small(step))
        manager.save(jnp.int32(24), small(24), force=True)
    assert full_steps(tmp_path) == [3, 12, 21, 24]


def test_a_fresh_start(tmp_path):
    manager = px.Manager(tmp_path / "new", full_every=10)
    template = jax.eval_shape(lambda: {"w": jnp.ones(2)})
    state, report = manager.restore(template, init=lambda: {"w": jnp.ones(2)})
    assert (report.step, report.source, state["w"].tolist()) == (0, "fresh", [1, 1])
    assert not (tmp_path / "new").exists()
    with pytest.raises(px.InputError, match="abstract. Pass `init=`"):
        manager.restore(template)


@pytest.mark.parametrize("step", [15, 20])
def test_a_rollback_abandons_the_future(tmp_path, step):
    save(tmp_path, range(10, 25), **EXACT_PATCHES)
    with pytest.warns(UserWarning, match="back from step 24.*after step 10 is set aside"):
        save(tmp_path, [step], offset=100, start=10, **EXACT_PATCHES)
    state, report = load(tmp_path, **EXACT_PATCHES)
    assert (report.step, report.source) == (step, "full")
    assert_same_bits(state, small(100 + step))
    assert full_steps(tmp_path) == [10, step]
    assert_same_bits(load(tmp_path, step=24, **EXACT_PATCHES)[0], small(24))
    with ocp.CheckpointManager(tmp_path) as plain:
        assert_same_bits(plain.restore(step, args=ocp.args.StandardRestore(state)), state)


def test_a_rollback_in_memory_needs_no_restore(tmp_path):
    with pytest.warns(UserWarning, match="Saving step 15 rolls the run back from step 20"):
        save(tmp_path, [10, 20, 15])
    assert (load(tmp_path)[1].step, full_steps(tmp_path)) == (15, [10, 15])


@pytest.mark.parametrize("step", [15, 20])
def test_the_future_stays_until_the_new_commit(tmp_path, monkeypatch, step):
    save(tmp_path, [10, 20])
    before_writes(LAST_OF_A_FULL, no_space, monkeypatch.setattr)
    failing = pytest.raises(px.StorageError, match=f"Could not write step {step}")
    with pytest.warns(UserWarning, match="rolls the run back"), failing:
        save(tmp_path, [step], offset=100, start=10)
    assert_same_bits(load(tmp_path)[0], small(20))


def test_saving_over_a_run_without_restoring_it_is_refused(tmp_path):
    save(tmp_path, [10, 20])
    with pytest.raises(px.InputError, match="reached step 20.*Call `restore` first"):
        px.Manager(tmp_path, full_every=10).save(1, small(1))
    assert full_steps(tmp_path) == [10, 20]


def test_retention_bounds_the_disk_and_spares_the_users_files(tmp_path):
    save(tmp_path, [1])
    own = ["notes.txt", "1/eval.json", "1/plots/a", "30/early", "77/x", "patches/y", "commits/z"]
    for name in own:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    save(tmp_path, range(2, 36), keep=2, **EXACT_PATCHES)
    assert [x.step for x in px.history(tmp_path) if x.kind == "full"] == [20, 30]
    assert full_steps(tmp_path) == [1, 20, 30, 77]
    assert sorted(os.listdir(tmp_path / "1")) == ["eval.json", "plots"]
    patches = sorted(int(path.name.rpartition("-")[2]) for path in tmp_path.glob("patches/*/*"))
    assert patches == [22, 24, 26, 28, 32, 34]
    assert [(tmp_path / name).read_text() for name in own] == own


@pytest.mark.parametrize("options", [{}, EXACT_PATCHES])
def test_the_older_of_two_writers_fails(tmp_path, options):
    old = px.Manager(tmp_path, full_every=2 + 8 * bool(options), **options)
    old.save(1, small(1))
    old.wait()
    save(tmp_path, [2], offset=100)
    old.save(2, small(2))
    with pytest.raises(px.SupersededError, match="Another job has taken over"):
        old.wait()
    with pytest.raises(px.SupersededError):
        old.save(1, small(1))
    assert_same_bits(load(tmp_path, **options)[0], small(102))


@pytest.mark.filterwarnings("ignore:SIGTERM will not")
def test_a_reader_of_a_live_run_always_gets_a_true_state(tmp_path):
    save(tmp_path, [1])
    seen = []

    def read():
        while not done.is_set() or not seen:
            state, report = load(tmp_path, **EXACT_PATCHES)
            assert_same_bits(state, small(report.step))
            seen.append(report.step)

    done = threading.Event()
    with ThreadPoolExecutor() as threads:
        reader = threads.submit(read)
        try:
            save(tmp_path, range(2, 80), full_every=6, keep=1, **EXACT_PATCHES)
        finally:
            done.set()
        reader.result()
    assert load(tmp_path, exact=True)[1].step == 78


def test_a_failed_write_raises_at_the_next_call_and_ends_its_chain(tmp_path, monkeypatch):
    with px.Manager(tmp_path, full_every=100, **EXACT_PATCHES) as manager:
        manager.save(1, small(1))
        with monkeypatch.context() as patched:
            before_writes(PATCH, no_space, patched.setattr)
            manager.save(2, small(2))
            with pytest.raises(px.StorageError, match="step 2 .*No space left"):
                for _ in range(3000):
                    manager.save(3, small(3))
                    time.sleep(0.01)
        assert load(tmp_path, **EXACT_PATCHES)[1].step == 1
        manager.save(4, small(4))
    assert full_steps(tmp_path) == [1, 4]


def test_slow_storage_holds_up_the_loop_instead_of_filling_memory(tmp_path, monkeypatch):
    written = []
    before_writes(PATCH, lambda: (time.sleep(0.05), written.append(1)), monkeypatch.setattr)
    with px.Manager(tmp_path, full_every=100, **EXACT_PATCHES) as manager:
        for n in range(8):
            manager.save(2 * n, small(n))
            assert len(written) >= n - 1


def test_patches_wait_behind_a_first_full_checkpoint_up_to_half_a_state(tmp_path, monkeypatch):
    go, policy = threading.Event(), px.checkpoint.round_robin(1 / 8)
    before_writes(PACK, lambda: go.wait(60), monkeypatch.setattr)

    def state(step):
        return np.random.default_rng(step).integers(2**30, size=2**16, dtype="i4").view("f4")

    with px.Manager(tmp_path, full_every=100, policy=policy, patch_every=1) as manager:
        for step in range(4):  # Each patch is an eighth of the state, which hardly compresses.
            manager.save(step, state(step))
        assert manager.metrics["full/count"] == 0
        threading.Timer(0.2, go.set).start()
        for step in 4, 5:
            manager.save(step, state(step))
        assert manager.metrics["patch/count"] >= 1
        assert manager.restore(state(0))[1].step == 5


def test_nan_is_refused_unless_allowed(tmp_path):
    bad = small(2) | {"w": small(2)["w"].at[3, 4].set(np.nan)}
    opposite = small(1) | {"w": small(1)["w"].at[0, :2].set(np.array([np.inf, -np.inf], "f4"))}
    with px.Manager(tmp_path, full_every=1, keep=1) as manager:
        manager.save(1, opposite)
        for step in 2, 3:
            with pytest.raises(px.InputError, match=rf"Step {step} has NaN in state\['w'\]"):
                manager.save(step, bad)
    assert_same_bits(load(tmp_path)[0], opposite)
    with px.Manager(tmp_path, full_every=1, allow_nan=True) as manager:
        manager.save(2, bad)
    assert_same_bits(load(tmp_path)[0], bad)


@pytest.mark.parametrize("place", [0, 2**18, -1])
def test_nan_is_found_anywhere_in_a_large_leaf(tmp_path, place):
    state = jnp.zeros(2**19 + 1, jnp.bfloat16).at[place].set(np.nan)
    with pytest.raises(px.InputError, match="has NaN"):
        px.Manager(tmp_path, full_every=1).save(1, state)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"w": np.zeros((64, 64), np.float16)},
            r"state\['w'\] is float16\[64, 64\] in the template",
        ),
        (
            {"w": np.zeros((64, 32), np.float32)},
            r"state\['w'\] is float32\[64, 32\] in the template",
        ),
        ({"step": 0.5}, r"state\['step'\] is float64\[\] in the template but int32"),
        ({"more": np.zeros(1)}, r"state\['more'\] is in the template but not"),
        ({"w": None}, r"state\['w'\] is in .* but not in the template"),
    ],
)
def test_another_template_is_refused(tmp_path, change, message, local):
    options = {"local_dir": tmp_path / "local"} if local else {}
    save(tmp_path, [1], **options)
    with pytest.raises(px.InputError, match=message):
        px.Manager(tmp_path, full_every=1, **options).restore(small(0) | change)


@pytest.mark.parametrize("path", ["a run/été", "~/run", "run[1]"])
def test_paths_survive_a_change_of_directory(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with px.Manager(path, full_every=10, **EXACT_PATCHES) as manager:
        monkeypatch.chdir("/")
        for step in range(5):
            manager.save(step, small(step))
    assert_same_bits(load(tmp_path / path.replace("~", "home"), **EXACT_PATCHES)[0], small(4))


def test_sigterm_saves_the_next_step_and_stops(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with px.Manager(tmp_path, full_every=100) as manager:
        for step in range(1, 10):
            if step == 4:
                signal.raise_signal(signal.SIGTERM)
            manager.save(step, small(step))
            if manager.should_stop:
                break
        assert_same_bits(load(tmp_path)[0], small(4))
    assert (step, signal.getsignal(signal.SIGTERM)) == (4, before)


def deleted():
    (x := jnp.ones(2)).delete()
    return {"w": x}


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m(full_every=0), "`full_every` is 0"),
        (lambda m: m(full_every="10min"), r"`full_every` is '10min'.*timedelta\(minutes=10\)"),
        (lambda m: m(snapshot_every=timedelta(0)), "`snapshot_every` is"),
        (lambda m: m(mtbf="6"), "`mtbf` is '6'. Write a time with its unit"),
        (lambda m: m(mtbf=timedelta(0)), "`mtbf` is 0.0"),
        (lambda m: m(max_overhead=2), "0.02 for 2%"),
        (lambda m: m(max_overhead="2%"), "0.02 for 2%"),
        (lambda m: px.Manager(""), "Name a folder"),
        (lambda m: m().restore(small(0), init=small(0)), "`init` is no function"),
        (lambda m: m().restore(small(0), exact="no"), "`exact` is 'no'"),
        (lambda m: m(keep=1.5), "`keep` is 1.5"),
        (lambda m: m(timeout=0), "`timeout` is 0"),
        (lambda m: m(patch_every=2), "needs a `policy`"),
        (lambda m: m(policy=px.checkpoint.delta), r"such as `checkpoint.delta\(2\)`"),
        (lambda m: m(local_dir="file://x"), "host's own disk"),
        (lambda m: m().save(-1, small(0)), "`step` is -1"),
        (lambda m: m().save(1, {}), "holds no values"),
        (lambda m: m().save(1, deleted()), r"state\['w'\] has no values"),
        (lambda m: m().save(1, small(0), extra={1, 2}), "must be JSON"),
        (lambda m: m().save(1, small(0), extra="x" * 2**20), "limit of 1 MiB"),
        (lambda m: jax.jit(lambda x: m().save(1, x))(1.0), "under jit"),
        (lambda m: m().restore(small(0), step=7), "Step 7 cannot be restored.*none"),
        (lambda m: ((x := m()).close(), x.save(1, small(0))), "closed"),
    ],
)
def test_bad_input(tmp_path, act, message):
    with pytest.raises(px.InputError, match=message):
        act(lambda **options: px.Manager(tmp_path, **{"full_every": 1} | options))


def test_importing_changes_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import perturbax
assert {name: jax.config.values[name] for name in before} == before
assert not {"flax", "matplotlib", "typer", "perturbax.models"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # An error once a back end has started.
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
