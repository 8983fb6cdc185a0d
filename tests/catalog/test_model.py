"""Random histories of a run, checked against the manual's promises.

The model is a list of what was saved. It does not know what a Manager saves when, or what it
removes: only what may come back, and what must still be there.
"""

import copy
import dataclasses
import shutil
import tempfile
import warnings
from pathlib import Path

import orbax.checkpoint as ocp
import pytest
from disks import before_each_change, read_tree, write_tree
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from runs import Freezer, full_steps, manager, pass_time
from states import assert_same_bits, assert_same_types, make_mesh, small

import perturbax as px

FULL_EVERY, PATCH_EVERY = 6, 2
EVERY_FOURTH = ocp.checkpoint_managers.EveryNSteps(4)
MESHES = st.sampled_from([None, (2, 1), (2, 2)])

pytestmark = pytest.mark.filterwarnings(
    "ignore:Saving step .* rolls the run back", "ignore:Restored step .* snapshots"
)


@dataclasses.dataclass
class Model:
    """Each call of `save` has a value of its own, which its state, extra and metrics all show."""

    live: dict[int, int] = dataclasses.field(default_factory=dict)  # The step of each value.
    abandoned: dict[int, int] = dataclasses.field(default_factory=dict)
    asked_for: list[int] = dataclasses.field(default_factory=list)  # Values, while they are live.
    promised: set[int] = dataclasses.field(default_factory=set)  # Steps that must be there.
    set_aside: set[int] = dataclasses.field(default_factory=set)  # Values, in the last hour.
    spoilt: set[int] = dataclasses.field(default_factory=set)  # Values whose files were hurt.
    durable: int = 0  # The step of the last commit,
    reached: int = 0  # and of the last snapshot.


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.patches = Path(tempfile.mkdtemp()), pytest.MonkeyPatch()
        self.run, self.local = self.root / "run", self.root / "local"
        self.patches.setattr("os.fsync", lambda _: None)  # They are most of the time that it takes.
        self.manager, self.mesh, self.value, self.model = None, None, 0, Model()

    def teardown(self):
        self.stop()
        self.patches.undo()
        shutil.rmtree(self.root)

    def stop(self):
        if self.manager:
            self.manager.close()

    def make_manager(self, *, local=True):
        return manager(
            self.run,
            full_every=FULL_EVERY,
            policy=px.checkpoint.round_robin(1),  # Its patches are exact, so every bit is known.
            patch_every=PATCH_EVERY,
            keep=self.keep,
            local_dir=self.local if local else None,
        )

    def listed(self):
        """The saves in the directory, by value."""
        return {save.metrics["value"]: save for save in px.history(self.run, aside=True)}

    def intact_fulls(self):
        saves = self.listed().items()
        return {n: x for n, x in saves if x.kind == "full" and n not in self.model.spoilt}

    def least_step(self):
        """What a restore must reach without snapshots. It may prefer an exact, older state."""
        fulls = [save.step for save in self.intact_fulls().values() if not save.aside]
        return max([*fulls, 0 if self.model.spoilt else self.model.durable - PATCH_EVERY])

    def restore_with(self, reader, step=None):
        model, template = self.model, small(0, self.mesh)
        with warnings.catch_warnings():
            if model.spoilt:
                warnings.simplefilter("ignore", px.DamageWarning)
            state, report = reader.restore(template, step=step)
        assert_same_bits(state, small(report.extra))
        assert_same_types(state, template)
        allowed = model.live if step is None else model.live | model.abandoned
        assert allowed[report.extra] == report.step
        assert not (report.extra in model.spoilt and report.source in ("full", "patches"))
        return report

    def restore(self, step=None):
        self.stop()
        self.manager, self.is_first = self.make_manager(), True
        self.step = self.restore_with(self.manager, step).step

    def save(self, *, force=False):
        model, step, value = self.model, self.step + 1, self.value + 1
        self.step, self.value = step, value
        before = self.listed() if self.is_first and model.live else {}
        counts = self.manager.metrics
        state, metrics = small(value, self.mesh), {"value": value}
        self.manager.save(step, state, extra=value, metrics=metrics, force=force)
        self.manager.wait()
        is_full, is_patch = (
            self.manager.metrics[key] > counts[key] for key in ("full/count", "patch/count")
        )
        is_asked_for = force or step % FULL_EVERY == 0
        assert is_full or not is_asked_for
        assert is_full or is_patch or not (self.is_first or step % PATCH_EVERY == 0)

        model.abandoned |= {n: at for n, at in model.live.items() if at >= step}
        model.live = {n: at for n, at in model.live.items() if at < step} | {value: step}
        model.set_aside |= {n for n, save in before.items() if save.step >= step and not save.aside}
        model.asked_for = [n for n in model.asked_for if n in model.live]
        if is_asked_for:
            model.asked_for.append(value)
            if self.keep in ("auto", None) or (self.keep is EVERY_FOURTH and step % 4 == 0):
                model.promised.add(step)
        if is_full and isinstance(self.keep, int):
            # Any other may be one that fell due before a restart, or be of a step that had.
            model.asked_for = model.asked_for[-self.keep if is_asked_for else 1 - self.keep :]
        model.durable, model.reached = step if is_full or is_patch else model.durable, step
        self.is_first = False

    @initialize(mesh=MESHES, keep=st.sampled_from(["auto", "auto", 2, 3, None, EVERY_FOURTH]))
    def start(self, mesh, keep):
        self.keep, self.mesh = keep, mesh and make_mesh(mesh)
        self.manager, self.step, self.is_first = self.make_manager(), 0, True
        assert self.manager.restore(small(0, self.mesh))[1].source == "fresh"
        self.save()

    @invariant()
    def what_was_promised_is_there(self):
        model, listed = self.model, self.listed()
        for value, save in listed.items():
            assert (model.abandoned if save.aside else model.live)[value] == save.step
        assert model.promised <= {save.step for save in listed.values() if save.kind == "full"}
        assert model.set_aside <= listed.keys()
        if self.keep is not EVERY_FOURTH:
            assert set(model.asked_for) <= listed.keys()

    @invariant()
    def orbax_sees_what_is_live_and_room_is_bounded(self):
        saves = self.listed().values()
        live = [save.step for save in saves if save.kind == "full" and not save.aside]
        assert full_steps(self.run) == live
        if self.keep is not None and not any(save.aside for save in saves):
            assert len(set(live) - self.model.promised) <= 6

    @rule(count=st.integers(1, 7))
    def train(self, count):
        for _ in range(count):
            self.save()

    @rule()
    def force(self):
        self.save(force=True)

    @rule()
    def let_an_hour_pass(self):
        pass_time(self.patches, 3601)
        self.model.set_aside.clear()

    @rule()
    def restart(self):
        least = max(self.least_step(), self.model.reached)
        self.restore()
        assert self.step >= least

    @rule(mesh=MESHES)
    def change_mesh(self, mesh):
        self.mesh = mesh and make_mesh(mesh)
        self.restart()

    @rule()
    def lose_the_host(self):
        self.stop()
        shutil.rmtree(self.local, ignore_errors=True)
        self.model.reached = 0
        self.restart()

    @rule(data=st.data())
    def roll_back(self, data):
        listed, spoilt = self.listed(), self.model.spoilt
        saves = self.intact_fulls() if spoilt else listed
        step = data.draw(st.sampled_from(sorted({save.step for save in saves.values()})))
        self.restore(step)
        assert self.step == step
        self.save()

    @rule(count=st.integers(2, 4))
    def crash_again_and_again(self, count):
        for _ in range(count):
            self.lose_the_host()
            self.save()

    @precondition(lambda self: not (self.is_first or self.model.spoilt))
    @rule(moment=st.integers(0, 30), count=st.integers(1, 9))
    def read_slowly(self, moment, count):
        least = self.least_step()
        with self.make_manager(local=False) as reader:
            freezer = Freezer(reader._store, moment)
            report, _ = freezer.run(lambda: self.restore_with(reader), lambda: self.train(count))
        assert report.step >= least

    @precondition(lambda self: not self.is_first)
    @rule(count=st.integers(1, 5))
    def sleep_after_restoring(self, count):
        with self.make_manager(local=False) as sleeper:
            step = self.restore_with(sleeper).step
            self.restart()
            self.train(count)
            with pytest.raises(px.SupersededError):
                sleeper.save(step + 1, small(0))

    @rule(moment=st.integers(0, 20), count=st.integers(1, 7))
    def freeze_before_a_commit_and_wake(self, moment, count):
        def write():
            old.save(step + 1, small(0), force=True)
            old.wait()

        def succeed():
            self.restart()
            self.train(count)

        with self.make_manager(local=False) as old:
            step = self.restore_with(old).step
            error, _ = Freezer(old._store, moment).run(write, succeed)
        assert isinstance(error, px.SupersededError)

    def has_two_intact_fulls(self):
        return sum(not save.aside for save in self.intact_fulls().values()) > 1

    def draw_full(self, data):
        live = {n: save.step for n, save in self.intact_fulls().items() if not save.aside}
        return data.draw(st.sampled_from(sorted(live.items())))

    @precondition(has_two_intact_fulls)
    @rule(data=st.data(), how=st.sampled_from(["flip", "cut", "delete"]))
    def corrupt(self, data, how):
        value, step = self.draw_full(data)
        paths = sorted(path for path in self.run.glob(f"{step}/default/**/*") if path.is_file())
        path = paths[data.draw(st.integers(0, 99)) % len(paths)]
        old = path.read_bytes()
        path.write_bytes(old[:-1] + (bytes([old[-1] ^ 1]) if how == "flip" else b""))
        if how == "delete":
            path.unlink()
        self.model.spoilt.add(value)
        self.lose_the_host()
        self.save(force=True)

    @precondition(has_two_intact_fulls)
    @rule(data=st.data())
    def remove_a_step_by_hand(self, data):
        model, (value, step) = self.model, self.draw_full(data)
        shutil.rmtree(self.run / str(step))
        model.promised.discard(step)
        model.asked_for = [n for n in model.asked_for if n != value]
        model.set_aside &= {n for n in model.set_aside if n < value} | self.intact_fulls().keys()
        del model.live[value]
        model.durable = 0
        self.lose_the_host()
        self.save()

    @rule(moment=st.integers(0, 99), force=st.booleans())
    def crash_in_a_save(self, moment, force):
        """The host dies, and leaves the directory as it was at some moment of the next save."""
        before, images = copy.deepcopy(self.model), []
        with before_each_change(lambda: images.append(read_tree(self.run))):
            self.save(force=force)
        self.stop()
        write_tree(self.run, images[moment * len(images) // 100])
        if self.value not in self.listed():
            self.model = before
        self.lose_the_host()
        self.save()


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=15,
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # Shrinking a failure takes many minutes.
)
