"""`keep` as None or as a preservation policy of Orbax's, and the metrics that those may rank by."""

import collections
import datetime
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1
from runs import EXACT_PATCHES, assert_loads, full_steps, manager, pass_time, save
from states import assert_same_bits, make_mesh, small

import perturbax as px
from perturbax.storage import Folder

orbax = ocp.checkpoint_managers
rolling_back = lambda: pytest.warns(UserWarning, match="rolls the run back")  # noqa: E731


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def best(n, **options):
    return orbax.BestN(get_metric_fn=lambda m: m["loss"], reverse=True, n=n, **options)


def score(folder, losses, *, start=None, **options):
    with manager(folder, **options) as writer:
        writer.restore(small(0), step=start)
        for step, loss in losses.items():
            writer.save(step, small(step), metrics=None if loss is None else {"loss": loss})


def metrics_of(folder, kind="full"):
    return {x.step: x.metrics for x in px.history(folder) if x.kind == kind}


class Own:
    def __init__(self, choose):
        self.choose = choose

    def should_preserve(self, checkpoints, *, context):
        return [self.choose(each) for each in checkpoints]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, [10, 20, 30, 40, 50, 60]),
        (orbax.LatestN(3), [40, 50, 60]),
        (orbax.EveryNSteps(20), [20, 40, 60]),
        (orbax.EveryNSeconds(3600), [10, 60]),
        (orbax.LatestDuration(datetime.timedelta(hours=1)), [10, 20, 30, 40, 50, 60]),
        (best(2), [20, 40, 60]),
        (orbax.AnyPreservationPolicy([best(1), orbax.CustomSteps([30])]), [20, 30, 60]),
        (v1.training.preservation_policies.LatestN(1), [60]),
        (Own(lambda each: each.metrics["loss"] > 5), [10, 50, 60]),
        (Own(lambda _: False), [60]),
    ],
)
def test_a_policy_keeps_what_it_names_and_the_newest_across_a_restart(tmp_path, keep, expected):
    score(tmp_path, {10: 9, 20: 1, 30: 4}, keep=keep)
    score(tmp_path, {40: 2, 50: 6, 60: 3}, keep=keep)
    assert full_steps(tmp_path) == list(metrics_of(tmp_path)) == expected
    assert_loads(tmp_path, expected[0], step=expected[0])


def test_the_same_steps_stay_as_under_orbax(tmp_path):
    rng = random.Random(0)
    losses = {step: rng.random() for step in range(1, 9)} | {9: 0.0}
    keep = orbax.AnyPreservationPolicy([best(2), orbax.EveryNSteps(4, max_to_keep=1)])
    options = ocp.CheckpointManagerOptions(preservation_policy=keep, best_fn=lambda m: m["loss"])
    with ocp.CheckpointManager(tmp_path / "plain", options=options) as plain:
        for step, loss in losses.items():
            plain.save(step, args=ocp.args.JsonSave({}), metrics={"loss": loss})
    score(tmp_path / "run", losses, keep=keep, full_every=1)
    assert full_steps(tmp_path / "run") == sorted(plain.all_steps())


@pytest.mark.parametrize(
    "keep",
    [
        Own(lambda _: 1 / 0),
        orbax.BestN(get_metric_fn=len, n="1"),
        orbax.BestN(get_metric_fn=lambda m: m["lsos"], n=1),
    ],
)
def test_a_policy_that_fails_removes_nothing(tmp_path, caplog, keep):
    score(tmp_path, {10: 1, 20: 2, 30: 3}, keep=keep)
    assert full_steps(tmp_path) == [10, 20, 30] and "`keep` failed" in caplog.text


def test_nan_is_never_the_best_and_pushes_nothing_out(tmp_path):
    score(tmp_path, {10: 1, 20: math.nan, 30: 2, 40: math.nan, 50: math.inf, 60: 3}, keep=best(2))
    assert full_steps(tmp_path) == [10, 30, 60]


@pytest.mark.parametrize("keep", [None, orbax.CustomSteps([10, 30, 40])])
def test_patches_stay_only_for_the_newest_chains(tmp_path, keep):
    save(tmp_path, range(10, 44), keep=keep, **EXACT_PATCHES)
    assert list(metrics_of(tmp_path, "patch")) == [32, 34, 36, 38, 42]
    assert_loads(tmp_path, 10, step=10)


def test_restarts_neither_push_out_nor_pile_up_but_may_be_the_best(tmp_path):
    score(tmp_path, {10: 3, 20: 4}, keep=best(2))
    for step, loss in {21: None, 22: 1, 23: None, 24: 8}.items():
        score(tmp_path, {step: loss}, keep=best(2))
    assert full_steps(tmp_path) == [10, 20, 22, 23, 24]
    score(tmp_path, {30: 9}, keep=best(2))
    assert full_steps(tmp_path) == [10, 20, 22, 30]


@pytest.mark.parametrize(("keep", "aside"), [(best(1), [30]), (None, [20, 30, 40])])
def test_what_a_policy_protects_outlasts_a_rollback(tmp_path, monkeypatch, keep, aside):
    score(tmp_path, {10: 5, 20: 6, 30: 1, 40: 7}, keep=None)
    with rolling_back():
        score(tmp_path, {11: 4}, start=10, keep=keep, full_every=1)
    pass_time(monkeypatch, 3601)
    score(tmp_path, {15: 4}, keep=keep, full_every=1)
    assert [x.step for x in px.history(tmp_path, aside=True) if x.aside] == aside
    assert_loads(tmp_path, 30, step=30)
    assert_loads(tmp_path, 15)


def test_a_checkpoint_whose_record_is_damaged_stays_for_orbax(tmp_path):
    save(tmp_path, [10, 20], keep=None)
    next(tmp_path.glob("commits/*full-10.commit")).write_bytes(b"?")
    with pytest.warns(px.DamageWarning):
        save(tmp_path, [30, 40], keep=None)
    assert full_steps(tmp_path) == [10, 20, 30, 40]


def test_a_job_that_forgets_the_policy_removes_nothing_that_it_left(tmp_path):
    score(tmp_path, {10: 1, 20: 2, 30: 3}, keep=best(2))
    score(tmp_path, {31: None, 40: None, 50: None})
    assert full_steps(tmp_path) == [10, 20, 30, 40, 50]


def test_a_checkpoint_whose_record_is_lost_stays_too(tmp_path):
    save(tmp_path, [10, 20], keep=None)
    next(tmp_path.glob("commits/*full-10.commit")).unlink()
    save(tmp_path, [30, 40], keep=None)
    assert_same_bits(px.load(tmp_path / "10", small(0))[0], small(10))


@pytest.mark.parametrize("keep", [0, 1.5, "all", orbax.LatestN, px.checkpoint.delta(2)])
def test_anything_else_is_refused(tmp_path, keep):
    with pytest.raises(px.InputError, match="`keep` is .*None to keep all"):
        manager(tmp_path, keep=keep)


def test_a_commit_costs_the_same_however_many_checkpoints_are_kept(tmp_path, monkeypatch):
    calls = []
    for name in "read", "folders", "files":
        call = getattr(Folder, name)
        monkeypatch.setattr(Folder, name, lambda *a, c=call, **k: calls.append(1) or c(*a, **k))
    counts = {}
    with manager(tmp_path, keep=None, full_every=1) as writer:
        for step in range(1, 21):
            calls.clear()
            writer.save(step, np.ones(1))
            writer.wait()
            counts[step] = len(calls)
    assert counts[20] == counts[10] > 0


def test_metrics_of_any_kind_come_back_as_json(tmp_path):
    spread = jax.device_put(
        np.arange(2.0), jax.NamedSharding(mesh := make_mesh((2, 1)), jax.P(mesh.axis_names))
    )
    pair = collections.namedtuple("Pair", "a b")(np.int8(1), (True, None, "x"))
    given = {"eval": {"loss": jnp.bfloat16(0.5), "top": -np.inf}, "each": spread, "pair": pair}
    with manager(tmp_path) as writer:
        writer.save(1, small(1), metrics=given)
        writer.save(10, small(10), metrics=spread.sum() * jnp.nan)
    found = metrics_of(tmp_path)
    assert math.isnan(found[10]) and found[1] == {
        "eval": {"loss": 0.5, "top": -math.inf},
        "each": [0, 1],
        "pair": {"a": 1, "b": [True, None, "x"]},
    }


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"a": [len]}, r"metrics\['a'\]\[0\] is a"), (1j, "complex"), (np.ones(20_000), "64 KiB")],
)
def test_other_metrics_are_refused(tmp_path, metrics, message):
    with manager(tmp_path) as writer, pytest.raises(px.InputError, match=message):
        writer.save(1, small(1), metrics=metrics)


def test_metrics_stay_with_their_step_and_are_not_fetched_with_nothing_due(tmp_path, caplog):
    (gone := jnp.ones(())).delete()
    with manager(tmp_path, keep=best(9), **EXACT_PATCHES) as writer:
        for step, loss in {7: 7, 8: 8, 9: gone, 10: None}.items():
            writer.save(step, small(step), metrics=None if loss is None else {"loss": loss})
        assert not caplog.text
        for step in 11, 13:
            writer.save(step, small(step), metrics={"loss": 0})
    assert metrics_of(tmp_path) == {7: {"loss": 7}, 10: {}}
    assert metrics_of(tmp_path, "patch") == {8: {"loss": 8}, 13: {"loss": 0}}
    assert caplog.text.count("no full checkpoint") == 1 and "Step 11 has metrics" in caplog.text


def test_metrics_of_a_later_evaluation_are_added_without_a_second_write(tmp_path, caplog):
    with manager(tmp_path, keep=best(1, keep_checkpoints_without_metrics=False)) as writer:
        for step, loss in {10: 3, 20: 1, 30: 2}.items():
            assert writer.save(step, small(step), metrics={"train": step})
            assert writer.save(step, small(step), metrics={"loss": 9})
            assert writer.save(step, small(step), metrics={"loss": jnp.float32(loss)})
            assert not writer.save(step, small(step), metrics={"loss": float(loss)})
    assert writer.metrics["full/count"] == 3 and not caplog.text
    assert metrics_of(tmp_path) == {20: {"train": 20, "loss": 1}, 30: {"train": 30, "loss": 2}}
    assert not list(tmp_path.glob("commits/*full-10*"))
    assert metrics_of(tmp_path / "30") == {30: {"train": 30, "loss": 2}}


def test_saving_a_state_again_keeps_its_metrics_and_no_copy(tmp_path):
    with manager(tmp_path, keep=None) as writer:
        writer.save(10, small(10), metrics={"loss": 1})
        writer.save(10, small(10), force=True)
    score(tmp_path, {10: None, 20: 2, 30: 3}, keep=None)
    assert [(x.step, x.metrics["loss"]) for x in px.history(tmp_path, aside=True)] == [
        (10, 1),
        (20, 2),
        (30, 3),
    ]
    with rolling_back():
        save(tmp_path, [30], start=20, offset=100, keep=None)
    assert metrics_of(tmp_path)[30] == {}
