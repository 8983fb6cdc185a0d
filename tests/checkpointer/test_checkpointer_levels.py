"""`px.Checkpointer` with patches and snapshots: crashes, damage, signals and several processes."""

import functools
import itertools
import random
import shutil
import signal
import threading
import time

import checkpointer_worker
import numpy as np
import pytest
from checkpointer_worker import Position, crashing
from disks import PACK, before_writes
from jobs import deadline
from orbax.checkpoint import v1 as ocp
from states import assert_same_bits, small

import perturbax as px
from perturbax.errors import STOPPED_STATUS
from perturbax.launch.processes import forked
from perturbax.launch.supervisor import Supervisor

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
EVERY_TEN = ocp.training.save_decision_policies.FixedIntervalPolicy(10)


@pytest.fixture(params=["patches", "snapshots"])
def opened(request, tmp_path):
    """Opens a run in which a level is due at every second step, and restores every bit."""
    level = {"policy": px.checkpoint.round_robin(1), "patch_every": 2}
    if request.param == "snapshots":
        level = {"local_dir": tmp_path / "local", "snapshot_every": 2}
    return functools.partial(
        px.Checkpointer, tmp_path / "run", save_decision_policy=EVERY_TEN, **level
    )


def items(step):
    return {"model": small(step), "notes": {"text": f"step {step}"}}


def train(checkpointer, numbers):
    saved = []
    for step in numbers:
        is_due = checkpointer.should_save(step)
        options = {"metrics": {"n": step}, "custom_metadata": {"at": step}}
        assert checkpointer.save_checkpointables(step, items(step), **options) == is_due
        saved += [step] * is_due
    return saved


def assert_latest(checkpointer, expected):
    step = expected[-1]
    assert [each.step for each in checkpointer.checkpoints] == expected
    assert (checkpointer.latest.step, checkpointer.latest.metrics) == (step, {"n": step})
    assert checkpointer.checkpointables_metadata().custom_metadata == {"at": step}
    assert_same_bits(checkpointer.load(None, small(0), checkpointable_name="model"), small(step))
    assert_same_bits(checkpointer.load_checkpointables(), items(step))


def test_latest_is_the_newest_step_that_can_be_recovered(opened):
    with crashing(opened()) as checkpointer:
        assert train(checkpointer, range(1, 16)) == [1, 2, 4, 6, 8, 10, 12, 14]
        assert_latest(checkpointer, [10, 14])
    with crashing(opened()) as checkpointer:
        assert_latest(checkpointer, [10, 14])
        assert train(checkpointer, range(13, 24)) == [15, 16, 18, 20, 22]
    with opened() as checkpointer:
        assert_latest(checkpointer, [10, 20, 22])
        assert_same_bits(checkpointer.load_checkpointables(10), items(10))


def test_a_run_ends_in_a_full_checkpoint_with_or_without_force(opened, tmp_path):
    with opened() as checkpointer:
        train(checkpointer, range(9, 13))
        assert checkpointer.save_checkpointables(12, items(12), force=True)
        with pytest.raises(ocp.training.errors.StepAlreadyExistsError):
            checkpointer.save_checkpointables(12, items(12), force=True)
        train(checkpointer, range(13, 15))
        checkpointer.reload()
        assert_latest(checkpointer, [10, 12, 14])
    with px.Checkpointer(tmp_path / "run") as without_levels:
        assert_latest(without_levels, [10, 12, 14])
    assert_same_bits(ocp.load_checkpointables(checkpointer.latest.path), items(14))


def test_a_trainer_finds_its_iterators_files_in_a_step_that_has_no_folder(opened, tmp_path):
    with crashing(opened()) as checkpointer:
        for step in 10, 12:
            checkpointer.save_checkpointables(step, items(step) | {"iter": Position(step)})
    with opened() as checkpointer:
        assert checkpointer.directory == tmp_path / "run" and not (tmp_path / "run/12").exists()
        for step in 10, 12:
            folder = checkpointer.directory / str(step) / "iter"
            assert [path.read_text() for path in folder.glob("process_*")] == [str(step)]
        assert (checkpointer.directory / "12/iter").exists()
        assert not (checkpointer.directory / "12" / "other").exists()


def test_a_trainer_that_never_closes_ends_with_its_last_step_in_full(opened, tmp_path):
    checkpointer = opened()
    train(checkpointer, range(10, 15))
    del checkpointer
    assert [x.step for x in px.history(tmp_path / "run")][-1] == 14
    assert_same_bits(ocp.load_checkpointables(tmp_path / "run" / "14"), items(14))


def test_intervals_that_are_left_out_are_chosen(tmp_path):
    rarely = ocp.training.save_decision_policies.FixedIntervalPolicy(10**5)  # So snapshots pay.
    options = {"save_decision_policy": rarely, "local_dir": tmp_path / "local", "mtbf": 10}
    with px.Checkpointer(tmp_path / "run", **options, max_overhead=0.5) as checkpointer:
        numbers, end = itertools.count(0), time.time() + 120
        saved = []
        while len(saved) < 3 and time.time() < end:
            if checkpointer.save(step := next(numbers), small(1)):
                saved.append(step)
            time.sleep(0.01)
        assert len(saved) == 3 and [x.step for x in checkpointer.checkpoints] == [0, saved[-1]]
        assert [x.step for x in px.history(tmp_path / "run")] == [0]


def test_damage_is_passed_over_before_latest_is_known(opened, tmp_path):
    with crashing(opened()) as checkpointer:
        train(checkpointer, range(10, 15))
    (path,) = [*tmp_path.glob("run/patches/*/*-14"), *tmp_path.glob("local/*/*/*.3.0-*")]
    path.write_bytes((data := path.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with pytest.warns(px.DamageWarning, match=path.name):
        checkpointer = opened()
    with checkpointer:
        assert checkpointer.latest.step == 12
        assert_same_bits(checkpointer.load_checkpointables(), items(12))
        assert train(checkpointer, [13, 14]) == [13, 14]


def test_deleting_goes_back_to_an_earlier_step(opened):
    with crashing(opened()) as checkpointer:
        train(checkpointer, [10, 12, 20, 22, 24])
        checkpointer.delete(checkpointer.latest)
        assert_latest(checkpointer, [10, 20])
        train(checkpointer, [21, 22])
        checkpointer.delete(20)
        while checkpointer.latest.step > 10:
            checkpointer.cancel(checkpointer.latest)
        assert train(checkpointer, [11, 12]) == [11, 12]
    with opened() as checkpointer:
        assert_latest(checkpointer, [10, 12])


def test_a_patch_that_overtook_a_checkpoint_goes_with_the_older_one(tmp_path, monkeypatch):
    options = {"policy": px.checkpoint.lossless(), "patch_every": 1}
    go = threading.Event()
    with px.Checkpointer(tmp_path, save_decision_policy=EVERY_TEN, **options) as checkpointer:
        train(checkpointer, [10])
        before_writes(PACK, lambda: go.wait(120), monkeypatch.setattr)
        for step in 20, 21:
            checkpointer.save_checkpointables_async(step, items(step))
        go.set()
        checkpointer.delete(10)
        assert [each.step for each in checkpointer.checkpoints] == [20]
        assert_same_bits(checkpointer.load_checkpointables(), items(20))


def test_a_load_does_not_hide_that_another_job_has_gone_on(opened):
    with opened() as checkpointer:
        train(checkpointer, [10])
    with opened() as late, opened() as other:
        train(other, [20])
        assert_same_bits(late.load_checkpointables(10), items(10))
        with pytest.raises(px.SupersededError):
            train(late, [11])


def check_random_calls(opened, seed):
    rng, values, listed = random.Random(seed), {}, []
    for _ in range(4):
        with rng.choice([crashing, lambda x: x])(opened(keep=2)) as checkpointer:
            assert [each.step for each in checkpointer.checkpoints] == listed
            for _ in range(10):
                last, n, chance = max(listed, default=0), rng.randrange(1000), rng.random()
                if chance < 0.7 or not listed:
                    step = max(0, last + rng.choice([1, 1, 2, 2, 4, 6, 0, -3]))
                    options = {"force": rng.random() < 0.2, "overwrite": True}
                    if checkpointer.save_checkpointables_async(step, items(n), **options):
                        values[step] = n
                elif chance < 0.8:
                    checkpointer.delete(rng.choice(listed))
                elif chance < 0.85:
                    checkpointer.reload()
                else:
                    step = rng.choice(listed)
                    assert_same_bits(checkpointer.load_checkpointables(step), items(values[step]))
                listed = [each.step for each in checkpointer.checkpoints]
    with opened() as checkpointer:
        for step in listed:
            assert_same_bits(checkpointer.load_checkpointables(step), items(values[step]))


@pytest.mark.filterwarnings("ignore:Saving step .* rolls the run back")
def test_after_random_calls_each_listed_step_is_the_one_last_saved(opened):
    check_random_calls(opened, seed=0)


def test_an_approximate_recovery_is_close_and_is_remembered(tmp_path):
    options = {"save_decision_policy": EVERY_TEN, "policy": px.checkpoint.delta(8)}
    options["patch_every"] = 1
    with crashing(px.Checkpointer(tmp_path, **options)) as checkpointer:
        assert all(checkpointer.save(step, small(step)) for step in (10, 11))
    with px.Checkpointer(tmp_path) as exact:
        assert exact.latest.step == 10
    with px.Checkpointer(tmp_path, **options) as checkpointer:
        state = checkpointer.load(checkpointer.latest, small(0))
        error, drift = (np.abs(x["w"] - small(11)["w"]).max() for x in (state, small(10)))
        assert state["step"] == 11 and 0 < error < drift / 50
        checkpointer.save(12, state)
    assert [each.ever_approximate for each in px.history(tmp_path)][-1]


def test_without_its_snapshots_a_run_goes_on_from_the_full_checkpoint(tmp_path):
    options = {"save_decision_policy": EVERY_TEN, "local_dir": tmp_path / "local"}
    options["snapshot_every"] = 1
    with crashing(px.Checkpointer(tmp_path / "run", **options)) as checkpointer:
        train(checkpointer, [10, 11])
    shutil.rmtree(tmp_path / "local")
    with px.Checkpointer(tmp_path / "run", **options) as checkpointer:
        assert_latest(checkpointer, [10])


def test_sigterm_saves_the_next_step_and_then_ends_the_process_unless_the_script_has_a_handler(
    tmp_path,
):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append("signal"))
    try:
        with px.Checkpointer(tmp_path / "own", save_decision_policy=EVERY_TEN) as checkpointer:
            assert train(checkpointer, [1]) == []
            signal.raise_signal(signal.SIGTERM)
            assert train(checkpointer, [2]) == [2] and seen == ["signal"]
    finally:
        signal.signal(signal.SIGTERM, before)

    rank = forked(tmp_path / "log", checkpointer_worker.terminated, tmp_path / "default")({})
    rank.process.join(120)
    assert rank.process.exitcode == STOPPED_STATUS, (tmp_path / "log").read_text()
    assert [each.step for each in px.history(tmp_path / "default")] == [100, 104]


def test_a_step_that_the_policy_lets_go_stays_if_it_is_saved_for_sigterm(tmp_path):
    policy = ocp.training.preservation_policies.EveryNSteps(10)
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with px.Checkpointer(tmp_path, preservation_policy=policy) as checkpointer:
            for step in 10, 11:
                checkpointer.save(step, {"w": step})
            signal.raise_signal(signal.SIGTERM)
            checkpointer.save(12, {"w": 12})
    finally:
        signal.signal(signal.SIGTERM, before)
    assert [each.step for each in px.history(tmp_path)] == [10, 12]


def test_sigterm_ends_a_trainer_that_is_far_from_its_next_call(tmp_path):
    rank = forked(tmp_path / "log", checkpointer_worker.silent, tmp_path)({})
    rank.process.join(120)
    assert rank.process.exitcode == STOPPED_STATUS, (tmp_path / "log").read_text()
    assert [each.step for each in px.history(tmp_path / "run")] == [100, 101]


def test_two_processes_recover_from_a_lost_host_each_with_its_own_iterator(tmp_path):
    launch = forked(log := tmp_path / "log", checkpointer_worker.pair, tmp_path)
    status = Supervisor(launch, 2, print, "abort", hang_timeout=300, tick=deadline(200)).run()
    assert status == 0, log.read_text()[-6000:]
