"""What is kept: the verdicts on made-up histories, and what a Manager then leaves."""

import dataclasses
import random
import threading
import time
from datetime import timedelta

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from msgspec.structs import replace
from runs import EXACT_PATCHES, assert_loads, full_steps, manager, pass_time, save
from states import small

import perturbax as px
from perturbax.catalog import History, Listing, Writer
from perturbax.catalog._retention import judge_saves
from perturbax.formats import Coding, Name, Record, Stamp, Tally

orbax = ocp.checkpoint_managers
MINUTE, HOUR = 60, 3600
KEEPS = ["auto", 1, 2, orbax.LatestN(1), orbax.CustomSteps([])]
rolling_back = lambda: pytest.warns(UserWarning, match="rolls the run back")  # noqa: E731


class Run:
    """Records without files. Each full checkpoint is followed by a clean-up, as in a real run."""

    def __init__(self, keep="auto"):
        self.keep, self.records, self.links = keep, {}, set()
        self.serial, self.now, self.up = 0, 1e9, 0.0

    @property
    def history(self):
        return History(Listing(frozenset()), dict(self.records), links=frozenset(self.links))

    @property
    def steps(self):
        return sorted(name.step for name in self.records)

    def train(self, seconds):
        self.now, self.up = self.now + seconds, self.up + seconds

    def add(self, kind, step, *, approximate=False, infinite=(), follows=None, **fields):
        self.serial += 1
        name = Name("000001-00000000", self.serial, kind, step)
        stamp = Stamp(step, self.now, approximate, tally=Tally(up=self.up), not_finite=infinite)
        fields |= {"exact": True, "num_ranks": 1, "size": 0, "extras": ("null",)}
        follows = step - 1 if follows is None else follows
        self.records[name] = Record(name=name, stamp=stamp, follows=follows, **fields)
        return name

    def patch(self, step, parent):
        return self.add("patch", step, parent=parent, coding=Coding(8, True))

    def full(self, step, reason="automatic", **fields):
        name = self.add("full", step, reason=reason, has_keep=self.keep != "auto", **fields)
        aside = tuple(self.history.aside.items())
        self.records[name] = replace(self.records[name], aside=aside)
        self.verdicts = judge_saves(self.history, self.keep, self.now)
        self.records = {n: x for n, x in self.records.items() if self.verdicts[n].stays}
        return name


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("start", ["fresh", "after Orbax"])
def test_at_most_six_stay_with_one_from_ten_minutes_and_one_from_an_hour_ago(seed, start):
    run, rng, trained = Run(), random.Random(seed), {0: 0.0}
    if start == "after Orbax":  # Its step has no count of the time, so that begins again.
        run.train(100 * HOUR)
    run.full(0)
    run.up, longest = 0.0, rng.choice([30, 2 * MINUTE, 5 * MINUTE])
    for step in range(1, 800):
        run.train(rng.uniform(1, longest))
        run.now += rng.choice([0, 0, 0, 24 * HOUR])  # In the scheduler's queue.
        run.full(step, rng.choice(["automatic", "automatic", "other"]))
        trained[step] = run.up
        ages = [run.up - trained[kept] for kept in run.steps]
        assert len(ages) <= 6 and run.steps[-2:] == [step - 1, step]
        for age in 10 * MINUTE, HOUR:
            assert run.up < age or any(age <= x <= 2 * (age + longest) for x in ages)
    assert run.up > 3 * HOUR


def test_without_keep_all_that_was_asked_for_stays_and_says_why():
    run = Run(keep=1)
    names = [run.full(1)]
    run.keep = "auto"
    names += [run.full(2, "forced"), run.full(3, "interval"), run.full(4, "other", is_final=True)]
    for step in range(5, 200):
        run.train(10 * MINUTE)
        run.full(step)
    assert run.steps[:4] == [1, 2, 3, 4] and len(run.steps) <= 4 + 6
    for name, words in zip(names, ["`keep`", "forced", "`full_every`", "cleanly"], strict=True):
        assert words in run.verdicts[name].reason


@pytest.mark.parametrize("keep", [2, orbax.LatestN(2)])
def test_a_given_keep_chooses_among_those_that_fell_due_or_were_forced(keep):
    run = Run(keep)
    for step, reason in enumerate(["forced", "interval", "other", "forced", "other", "automatic"]):
        run.full(step, reason)
    assert run.steps == [3, 5]


@pytest.mark.parametrize("keep", KEEPS)
def test_the_newest_state_stays_with_what_it_builds_on(keep):
    run = Run(keep)
    tip = run.patch(2, run.full(1))
    run.add("full", 3, reason="automatic")
    run.patch(4, tip)  # It has overtaken the full checkpoint.
    assert all(verdict.stays for verdict in judge_saves(run.history, keep, run.now).values())


@pytest.mark.parametrize("keep", ["auto", 2, orbax.LatestN(2)])
def test_restarts_push_out_nothing_and_do_not_pile_up(keep):
    run = Run(keep)
    for step in range(1, 50):
        run.full(step, "automatic" if step < 4 else "other")
    assert run.steps[-4:] == [2, 3, 48, 49] and len(run.steps) <= 5


@pytest.mark.parametrize("keep", KEEPS)
def test_what_a_rollback_sets_aside_stays_for_an_hour(keep):
    run = Run(keep)
    run.patch(104, run.patch(102, run.full(100)))
    run.train(5 * HOUR)
    run.full(1)
    for step in range(2, 62):
        assert run.steps[-3:] == [100, 102, 104]
        run.train(MINUTE)
        run.full(step)
    assert run.steps[-1] == 61


def test_a_job_that_ends_on_a_patch_has_rolled_nothing_back():
    run = Run(keep=1)
    run.patch(2, run.full(1))
    run.full(2, "forced")
    assert run.steps == [2]


def test_a_milestone_that_was_set_aside_stays_for_good():
    run = Run()
    run.full(100, "forced")
    for step in 1, 2, 3:
        run.train(2 * HOUR)
        run.full(step)
    assert 100 in run.steps


@pytest.mark.parametrize("keep", KEEPS)
def test_a_suspect_state_never_pushes_out_the_last_sound_one(keep):
    run = Run(keep)
    for step in range(1, 60):
        run.train(HOUR)
        infinite = [leaf for leaf, since in {"mask": 0, "a": 11, "b": 21}.items() if step >= since]
        run.full(step, infinite=tuple(infinite), approximate=step > 30)
    assert [step for step in run.steps if step < 50] == [10, 20, 30]
    for step in 60, 61, 62:  # The leaves are finite again, but the past stays approximate.
        run.train(HOUR)
        run.full(step, infinite=("mask",), approximate=True)
    assert [step for step in run.steps if step < 50] == [30]


@pytest.mark.parametrize("content", ["", "same", "other"])
def test_a_step_that_is_saved_again_replaces_the_first_at_once_only_if_they_are_alike(content):
    run = Run(keep=5)
    run.full(1, content=content and "same")
    run.full(1, content=content)
    assert run.steps == ([1] if content == "same" else [1, 1])


# Through a Manager.


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def at(value):
    return {"w": jnp.full(4, value, jnp.float32)}


def test_a_long_run_leaves_its_milestones_and_at_most_six_others(tmp_path, monkeypatch):
    def write_full(writer, name, capture, *arguments, write=Writer.write_full, **options):
        stamp = replace(capture.stamp, tally=Tally(up=name.step * 5.0 * MINUTE))
        return write(writer, name, dataclasses.replace(capture, stamp=stamp), *arguments, **options)

    monkeypatch.setattr(Writer, "write_full", write_full)  # Each step takes five minutes.
    with px.Manager(tmp_path, full_every=timedelta(milliseconds=1)) as writer:
        for step in range(1, 31):
            while not (step in (3, 4) or writer.should_save(step)):
                time.sleep(0.002)
            assert writer.save(step, at(step), force=step in (3, 4))
            writer.wait()
    others = set(full_steps(tmp_path)) - {3, 4}
    assert {3, 4, 29, 30} <= set(full_steps(tmp_path)) and len(others) <= 6
    assert others & set(range(25, 29)) and others & set(range(5, 19))
    assert px.history(tmp_path)[0].reason == "was forced"


def test_each_clean_end_stays(tmp_path):
    for step in range(1, 40, 5):
        with px.Manager(tmp_path) as writer:
            writer.restore(at(0))
            for n in range(step, step + 5):
                writer.save(n, state := at(n))
    assert px.load(tmp_path)[0]["w"][0] == state["w"][0]
    assert set(range(5, 41, 5)) <= set(full_steps(tmp_path))


def test_a_rollback_script_without_the_runs_keep_deletes_nothing(tmp_path, monkeypatch):
    with manager(tmp_path, keep=None, full_every=100) as writer:
        for step in range(10, 100, 10):  # None of these would stay for its own sake.
            writer.restore(at(0))
            writer.save(step, at(step))
    with rolling_back(), px.Manager(tmp_path) as script:
        script.save(70, script.restore(at(0), step=70)[0], force=True)
    pass_time(monkeypatch, 2 * HOUR)
    with px.Manager(tmp_path) as script:
        script.save(71, script.restore(at(0))[0])
    assert full_steps(tmp_path) == [10, 20, 30, 40, 50, 60, 70, 71]
    assert [x.step for x in px.history(tmp_path, aside=True) if x.aside] == [80, 90]


def test_a_milestone_stays_one_when_its_step_is_trained_again(tmp_path, monkeypatch):
    with manager(tmp_path, full_every=100) as writer:
        for step in 1, 20:
            writer.save(step, small(step), force=True)
    with rolling_back():
        save(tmp_path, [2], start=1, full_every=100)
    pass_time(monkeypatch, 2 * HOUR)
    for step in range(20, 26):  # Each is a restart's checkpoint.
        save(tmp_path, [step], offset=100, full_every=100)
    assert_loads(tmp_path, 20, step=20, offset=100)


@pytest.mark.parametrize("keep", [1, orbax.LatestN(1)])
def test_infinite_states_leave_the_last_finite_one_across_a_restart(tmp_path, keep):
    for steps in range(1, 6), range(6, 9):
        with manager(tmp_path, full_every=1, keep=keep) as writer:
            writer.restore(at(0))
            for step in steps:
                writer.save(step, at(step if step < 4 else np.inf))
    assert full_steps(tmp_path) == [3, 8]
    assert px.history(tmp_path)[0].reason == "is the last in which state['w'] is finite"


def test_a_patch_that_overtook_a_checkpoint_goes_with_its_chain(tmp_path, monkeypatch):
    def write_full(writer, *arguments, write=Writer.write_full, **options):
        has_overtaken.wait(60)
        return write(writer, *arguments, **options)

    def clean_up(writer, *arguments, clean=Writer.clean_up):
        has_gone_on.wait(60)
        clean(writer, *arguments)

    def save_patch(step):
        count = writer.metrics["patch/count"]
        writer.save(step, small(step))
        while writer.metrics["patch/count"] == count:
            time.sleep(0.01)

    has_overtaken, has_gone_on = threading.Event(), threading.Event()
    with manager(tmp_path, keep=1, **EXACT_PATCHES) as writer:
        writer.save(10, small(10))
        writer.wait()
        monkeypatch.setattr(Writer, "write_full", write_full)
        monkeypatch.setattr(Writer, "clean_up", clean_up)
        writer.save(20, small(20))
        save_patch(22)
        while any(work.kind == "patch" for work in writer._engine.run.queue):
            time.sleep(0.01)
        has_overtaken.set()
        while writer._engine.run.next_chain:
            time.sleep(0.01)
        save_patch(24)
        has_gone_on.set()
    assert [x.step for x in px.history(tmp_path)] == [20, 24]
    assert_loads(tmp_path, 24, **EXACT_PATCHES)  # With no warning of damage.
