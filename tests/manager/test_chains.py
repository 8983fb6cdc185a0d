"""A chain goes on: after a restart, and while the next one's full checkpoint is being written."""

import itertools
import shutil
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from disks import LAST_OF_A_FULL, PACK, PATCH, before_writes, no_space, read_tree, write_tree
from runs import EXACT_PATCHES, Killed, assert_loads, full_steps, load, manager, save
from states import assert_same_bits, make_mesh, normal, small

import perturbax as px
from perturbax.catalog import Writer, inspect_directory
from perturbax.checkpoint import apply, delta, lossless, priority, round_robin
from perturbax.manager._capturing import Capturing
from perturbax.storage import Folder

EVERY_STEP = EXACT_PATCHES | {"patch_every": 1}


def kinds(folder):
    return [(each.kind, each.step) for each in px.history(folder)]


def moving(step):
    w = normal(0, 32, 64) + 0.1 * normal(step, 32, 64) * np.linspace(0, 1, 32, dtype="f4")[:, None]
    return {"w": jnp.asarray(w), "counts": np.arange(999) // (step + 1), "step": step}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("local", [False, True], ids=["from storage", "from snapshots"])
@pytest.mark.parametrize(
    "policy", [delta(2), lossless(), priority(1 / 4, reference="copy"), priority(1 / 4)], ids=repr
)
def test_restarts_leave_the_patches_of_a_job_that_never_stopped(tmp_path, policy, local):
    options = {"full_every": 100, "policy": policy, "patch_every": 1}
    with Killed(tmp_path / "steady", **options) as steady:
        for step in range(1, 8):
            steady.save(step, moving(step))
    for steps in (1,), (2, 3), (4,), (5, 6, 7):
        more = {"local_dir": tmp_path / "local"} if local else {}
        with Killed(tmp_path / "run", **options, **more) as job:
            state, report = job.restore(moving(0))
            assert (report.source == "local") == (local and steps != (1,))
            # The chain's references must not be the memory that the script now overwrites.
            jax.jit(lambda x: 0 * x, donate_argnums=0)(state["w"]).block_until_ready()
            state["counts"][:] = -1
            for step in steps:
                job.save(step, moving(step))
    assert kinds(tmp_path / "run") == [("full", 1)] + [("patch", step) for step in range(2, 8)]
    found, expected = (px.load(tmp_path / x, exact=False)[0] for x in ("run", "steady"))
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("state", "options", "restoring"),
    [
        (lambda step: small(step, make_mesh((2, 1))), {}, {}),
        (lambda step: small(step) | {"ema": np.ones(3)}, {}, {"allow_missing": True}),
        (small, {"policy": delta(8)}, {}),
        (small, {"policy": lossless()}, {"exact": True}),
        (small, {"policy": round_robin(1, blocks="row")}, {}),
        (small, {"policy": round_robin(1, offload=False)}, {}),
        (small, {}, {"step": 4}),
    ],
    ids=["mesh", "leaves", "coding", "lossless", "blocks", "on the devices", "a chosen step"],
)
def test_what_does_not_fit_the_chain_starts_another(tmp_path, state, options, restoring):
    save(tmp_path, range(1, 5), **EVERY_STEP)
    with manager(tmp_path, **EVERY_STEP | options) as job:
        step = job.restore(state(0), **restoring)[1].step + 1
        job.save(step, state(step))
    assert kinds(tmp_path)[-1] == ("full", step)
    assert_same_bits(px.load(tmp_path, state(0))[0], state(step))


def test_going_on_from_an_exact_step_sets_the_later_patches_aside(tmp_path):
    save(tmp_path, range(1, 7), **EVERY_STEP)
    with manager(tmp_path, **EVERY_STEP) as job:
        job.restore(small(0), exact=True)
        for step in 2, 3:
            job.save(step, small(100 + step))
    assert kinds(tmp_path) == [("full", 1), ("patch", 2), ("patch", 3)]
    assert_loads(tmp_path, 3, offset=100, **EVERY_STEP)
    assert_loads(tmp_path, 6, step=6, **EVERY_STEP)


def test_snapshots_of_an_abandoned_future_stay_abandoned(tmp_path):
    options = EXACT_PATCHES | {"full_every": 100, "patch_every": 10}
    local = {"local_dir": tmp_path / "local"}
    save(tmp_path / "run", range(1, 25), **options, **local)
    save(tmp_path / "run", [21, 30], offset=100, **options)  # On other hosts.
    assert_loads(tmp_path / "run", 30, offset=100, **options, **local)


@pytest.mark.parametrize("file", ["patches/*/*-3", "1/**/ocdbt.process_0/*/d/*"])
def test_a_damaged_chain_behind_good_snapshots_is_given_up(tmp_path, caplog, file):
    run, options = tmp_path / "run", EVERY_STEP | {"local_dir": tmp_path / "local"}
    save(run, range(1, 5), **options)
    next(run.glob(file)).write_bytes(b"")
    save(run, [5, 6, 7], **options)
    assert "The next save will be a full checkpoint" in caplog.text
    assert kinds(run)[-2:] == [("full", 6), ("patch", 7)]
    assert_loads(run, 7, step=7, **EVERY_STEP)


def test_snapshots_do_not_wait_while_the_chain_is_read(tmp_path, monkeypatch):
    options = EXACT_PATCHES | {"full_every": 100, "patch_every": 10, "local_dir": tmp_path / "l"}
    save(tmp_path / "run", range(1, 13), **options)
    go, read_into = threading.Event(), Folder.read_into
    monkeypatch.setattr(Folder, "read_into", lambda *args: go.wait(60) and read_into(*args))
    with manager(tmp_path / "run", **options) as job:
        job.restore(small(0))
        for step in range(13, 17):
            job.save(step, small(step))
        assert (job.metrics["snapshot/count"] >= 3, job.metrics["patch/count"]) == (True, 0)
        go.set()
    shutil.rmtree(tmp_path / "l")
    assert_loads(tmp_path / "run", 13, **options)


def test_a_run_of_crashes_without_progress_fills_no_disk(tmp_path):
    save(tmp_path, [1], **EVERY_STEP)
    for _ in range(12):
        with manager(tmp_path, **EVERY_STEP) as job:
            job.save(job.restore(small(0), exact=True)[1].step + 1, small(0))
    assert full_steps(tmp_path) == [1]
    assert len(list(tmp_path.glob("commits/*.writer"))) == 1


def test_a_second_save_of_the_restored_step_keeps_its_extra(tmp_path):
    save(tmp_path, [10])
    with manager(tmp_path) as job:
        job.save(10, job.restore(small(0))[0])
    assert load(tmp_path)[1].extra == 10


def test_a_changed_state_does_not_replace_the_one_it_came_from(tmp_path):
    save(tmp_path, [10], keep=None)
    with manager(tmp_path, keep=None) as job:
        state, _ = job.restore({"step": small(0)["step"]}, allow_unused=True)
        for step in range(10, 60, 10):
            job.save(step, state)
    assert [each.aside for each in px.history(tmp_path, aside=True) if each.step == 10] == [1, 0]


def test_lossless_says_that_it_passes_over_approximate_patches(tmp_path):
    save(tmp_path, range(1, 7), **EVERY_STEP)
    with pytest.warns(UserWarning, match="Restored step 1, though patches .* reach step 6"):
        load(tmp_path, policy=lossless())


@pytest.fixture
def hold(monkeypatch):
    """Full checkpoints are not written while it is clear."""
    (go := threading.Event()).set()
    before_writes(PACK, lambda: go.wait(60), monkeypatch.setattr)
    yield go
    go.set()


@pytest.mark.parametrize("policy", [delta(2), priority(1 / 4, reference="copy")], ids=repr)
def test_patches_are_durable_while_a_full_checkpoint_is_written(tmp_path, hold, policy):
    def running(first, *steps):
        saved, carry = moving(first), policy.init(moving(first))
        for step in steps:
            carry, patch = policy.update(carry, moving(step))
            saved = apply(saved, patch)
        return np.asarray(saved["w"])

    def assert_newest(step, expected):
        state, report = px.load(tmp_path, exact=False)
        assert report.step == inspect_directory(tmp_path).approximate_step == step
        assert_same_bits(state["w"], expected)

    with Killed(tmp_path, full_every=10, policy=policy, patch_every=2, keep=1) as job:
        for step in 6, 8:
            job.save(step, moving(step))
        job.wait()
        hold.clear()
        for step in 10, 12, 14:
            job.save(step, moving(step))
        until(lambda: job.metrics["patch/step"] == 14)
        assert full_steps(tmp_path) == [6]
        assert_newest(14, running(6, 8, 12, 14))
        hold.set()
        job.wait()
        assert full_steps(tmp_path) == [6, 10]  # Whatever `keep` says, the newest state stays.
        assert_newest(14, running(6, 8, 12, 14))
        job.save(16, moving(16))
        job.wait()
        assert_newest(16, running(10, 16))
        job.save(20, moving(20))
    assert full_steps(tmp_path) == [20] and kinds(tmp_path) == [("full", 20)]


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_restart_makes_up_for_a_full_checkpoint_that_was_cut_short(tmp_path, hold, is_committed):
    with manager(tmp_path, **EVERY_STEP) as job:
        job.save(9, small(9))
        job.wait()
        hold.clear()
        for step in 10, 11, 12:
            job.save(step, small(step))
        until(lambda: job.metrics["patch/step"] == 12)
        image = read_tree(tmp_path)
        hold.set()
    if not is_committed:
        write_tree(tmp_path, image)
    save(tmp_path, range(13, 17), **EVERY_STEP)
    assert full_steps(tmp_path) == [9, 10 if is_committed else 14]
    assert not list(tmp_path.glob("spare/*"))
    for step in 13, 16:
        assert_loads(tmp_path, step, step=step, **EVERY_STEP)


def test_a_restart_shows_a_checkpoint_that_orbax_was_never_shown(tmp_path, monkeypatch):
    save(tmp_path, [9], **EVERY_STEP)
    with monkeypatch.context() as patched:
        patched.setattr(Writer, "clean_up", lambda *_, **__: None)
        save(tmp_path, [10], **EVERY_STEP)
    assert full_steps(tmp_path) == [9]
    save(tmp_path, [11, 12], **EVERY_STEP)
    assert full_steps(tmp_path) == [9, 10]


@pytest.mark.parametrize("moment", range(4))
def test_a_commit_at_any_moment_leaves_each_patch_on_its_chain(tmp_path, hold, monkeypatch, moment):
    """The full checkpoint is committed after the meeting or the capture of any of two patches."""
    calls = itertools.count()

    def committing(call):
        def run(*arguments):
            result = call(*arguments)
            if next(calls) == moment:
                hold.set()
                until(lambda: job.metrics["full/count"] == 2)
            return result

        return run

    with manager(tmp_path, policy=lossless(), patch_every=1) as job:
        job.save(9, small(9))
        job.wait()
        hold.clear()
        job.save(10, small(10))
        for name in "meet", "take":
            monkeypatch.setattr(Capturing, name, committing(getattr(Capturing, name)))
        for step in range(11, 15):
            job.save(step, small(step))
    for step in range(11, 15):
        assert_same_bits(px.load(tmp_path, small(0), step=step)[0], small(step))


def test_a_failed_full_checkpoint_leaves_the_patches_beside_it(tmp_path, hold, monkeypatch):
    with manager(tmp_path, **EVERY_STEP) as job:
        job.save(9, small(9))
        job.wait()
        with monkeypatch.context() as patched:
            before_writes(LAST_OF_A_FULL, no_space, patched.setattr)
            hold.clear()
            for step in 10, 11, 12:
                job.save(step, small(step))
            until(lambda: job.metrics["patch/step"] == 12)
            hold.set()
            with pytest.raises(px.StorageError, match="step 10"):
                job.wait()
        assert_loads(tmp_path, 12, **EVERY_STEP)
        job.save(13, small(13))
    assert kinds(tmp_path)[-1] == ("full", 13)


def test_a_full_checkpoint_gives_way_to_a_patch(tmp_path, hold, monkeypatch):
    state = lambda step: np.full(2**22, step, np.float32)  # noqa: E731  Sixteen packs.
    monkeypatch.setattr("perturbax.saves._chunks._PACK", 2**20)
    monkeypatch.setattr("perturbax.saves._full._PACKS_AT_A_TIME", 2)
    packs, is_sending, go = [], threading.Event(), threading.Event()
    with manager(tmp_path, **EVERY_STEP) as job:
        job.save(9, state(9))
        job.wait()
        before_writes(PACK, lambda: packs.append(1), monkeypatch.setattr)
        before_writes(PATCH, lambda: (is_sending.set(), go.wait(60)), monkeypatch.setattr)
        hold.clear()
        job.save(10, state(10))
        job.save(11, state(11))
        assert is_sending.wait(60)
        hold.set()
        time.sleep(0.3)
        sent = len(packs)
        go.set()
    assert sent <= 2 and len(packs) > 16
