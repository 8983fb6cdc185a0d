"""Random histories of a Manager, against a model that is a list of what was saved."""

import copy
import dataclasses
import itertools
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import orbax.checkpoint as ocp
import pytest
from disks import before_each_change, read_tree, write_tree
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from runs import Freezer
from states import assert_same_bits, assert_same_types, make_mesh, small

import perturbax as px
from perturbax.formats import Name

FULL_EVERY, PATCH_EVERY, KEEP = 8, 2, 2
# Each `keep`, and which steps it protects if it is no number.
RULES = st.sampled_from(
    [
        (KEEP, None),
        (KEEP, None),
        (None, lambda step: True),
        (ocp.checkpoint_managers.EveryNSteps(3), lambda step: step % 3 == 0),
    ]
)
MESHES = st.sampled_from([None, (2, 1), (2, 2)])


@dataclasses.dataclass
class Saved:
    step: int
    value: int  # Rises with every save, so a step that is saved twice can be told apart.
    damaged: bool = False
    aside_since: int | None = None  # How many checkpoints had fallen due when it was set aside.
    parent: "Saved | None" = None  # Of a patch.
    # Of a full checkpoint:
    mesh: object = None
    life: int = 0  # How many jobs had claimed the directory.
    due: bool = False
    num_due: int = 0
    true: bool = True  # Whether no approximate recovery came before it.

    @property
    def line(self):
        """All that is read for it."""
        return [*(self.parent.line if self.parent else ()), self]


@dataclasses.dataclass
class Model:
    """The manual's rules on what is kept, and on what comes back."""

    protects: Callable[[int], bool] | None
    chains: list[list[Saved]] = dataclasses.field(default_factory=list)
    snapshots: list[Saved] = dataclasses.field(default_factory=list)
    num_due: int = 0

    def add_full(self, new, follows):
        self.num_due = new.num_due = self.num_due + new.due
        roots = (chain[0] for chain in self.chains)
        new.due |= any(x.due and x.step == new.step and x.aside_since is None for x in roots)
        self.set_aside(follows)
        self.chains.append([new])
        live = [chain[0] for chain in reversed(self.chains) if chain[0].aside_since is None]
        newest = 1 if self.protects else KEEP
        due = [x for x in live if x.due][:newest]
        restarts = [x for x in live if not x.due]
        stay = due + [x for x in restarts[:KEEP] if not due or x.value > due[0].value]
        stay += [x for x in restarts if x not in stay][: max(newest - len(stay), 0)]
        stay += [x for x in live if x.true and self.num_due - x.num_due < KEEP][:1]
        protected = [c[0] for c in self.chains if self.protects and self.protects(c[0].step)]
        stay += [x for x in live if x in protected and x.due and self.num_due - x.num_due < KEEP]

        def waits(saved):
            return saved.aside_since is not None and self.num_due - saved.aside_since < KEEP

        waiting = [c for c in self.chains if any(map(waits, c)) and not c[0].due]
        furthest = sorted(waiting, key=lambda c: -max(x.step for x in c if waits(x)))[:KEEP]
        dropped = [chain[0] for chain in waiting[:-KEEP] if chain not in furthest]
        for chain in self.chains:
            root = chain[0]
            stays = (
                x
                for x in chain
                if (waits(x) and root not in dropped)
                or (x.aside_since is None and root in stay)
                or x in protected
            )
            needed = {each.value for x in stays for each in x.line}
            chain[:] = [x for x in chain if x.value in needed]
        self.chains = list(filter(None, self.chains))

    def add_patch(self, new):
        new.parent = self.tip(new.step - 1)
        self.set_aside(new.step - 1)
        next(chain for chain in self.chains if chain[0] is new.parent.line[0]).append(new)

    def set_aside(self, follows):
        for saved in itertools.chain(*self.chains):
            if saved.step > follows and saved.aside_since is None:
                saved.aside_since = self.num_due

    def tip(self, step):
        """The newest live save up to `step`."""
        live = (x for x in itertools.chain(*self.chains) if x.aside_since is None)
        return max((x for x in live if x.step <= step), key=lambda x: x.value, default=None)

    def options(self, *, aside=False):
        """What can be restored, and whether it is exact."""
        found = [(x, True) for x in self.snapshots if not x.damaged]
        for x in itertools.chain(*self.chains):
            found += [] if any(each.damaged for each in x.line) else [(x, x.parent is None)]
        return [(x.step, x.value, exact) for x, exact in found if aside or x.aside_since is None]

    def best(self):
        if not (options := self.options()):
            return None
        newest = max(options, key=lambda o: o[1:])
        close = [o for o in options if o[2] and 0 <= newest[0] - o[0] <= PATCH_EVERY]
        return max(close, key=lambda o: o[1], default=newest)


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.manager, self.mesh, self.value, self.life = None, None, 0, 0

    def teardown(self):
        self.stop()
        shutil.rmtree(self.root)

    def stop(self):
        if self.manager:
            self.manager.close()

    def make_manager(self, *, local=True):
        return px.Manager(
            self.root / "run",
            full_every=FULL_EVERY,
            policy=px.checkpoint.round_robin(1),  # Its patches are exact, so every bit is known.
            patch_every=PATCH_EVERY,
            keep=self.keep,
            local_dir=self.root / "local" if local else None,
        )

    def restore_with(self, manager, step=None):
        template = small(0, self.mesh)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Restored step .* snapshots")  # After `write_tree`.
            if any(x.damaged for xs in (*self.model.chains, self.model.snapshots) for x in xs):
                warnings.simplefilter("ignore", px.DamageWarning)
            state, report = manager.restore(template, step=step)
        assert_same_bits(state, small(report.extra or 0))
        assert_same_types(state, template)
        return report

    def restore(self, step=None):
        self.stop()
        self.manager = self.make_manager()
        self.report = report = self.restore_with(self.manager, step)
        self.step, self.first, self.is_rollback = report.step, True, step is not None
        return report.step, report.extra or 0, report.exact

    def expected_kind(self):
        """Of the next durable save; "any" where damage or a run of crashes leaves it open."""
        model, step = self.model, self.step + 1
        if step % FULL_EVERY == 0:
            return "full"
        if any(x.damaged for x in itertools.chain(*model.chains)):
            return "any"
        if not self.first:
            return "patch" if step % PATCH_EVERY == 0 else None
        root = (tip := model.tip(self.step)) and tip.line[0]
        if not root or self.is_rollback or root.mesh != self.mesh:
            return "full"
        return "patch" if self.life - root.life < 8 else "any"

    def save(self):
        expected, before = self.expected_kind(), self.manager.metrics
        self.step, self.value, self.life = self.step + 1, self.value + 1, self.life + self.first
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Saving step .* rolls the run back")
            self.manager.save(self.step, small(self.value, self.mesh), extra=self.value)
        self.manager.wait()
        after, new = self.manager.metrics, Saved(self.step, self.value)
        kind = next(
            (x for x in ("full", "patch") if after[f"{x}/count"] > before[f"{x}/count"]), None
        )
        is_owed = not self.first and self.owes_full  # A crash had cut it short.
        assert kind == "full" if is_owed else expected in (kind, "any")
        if kind == "full":
            new.due = self.step % FULL_EVERY == 0 or is_owed
            new.due |= self.first and self.report.source == "fresh"
            new.true, new.mesh, new.life = not self.report.ever_approximate, self.mesh, self.life
            self.model.add_full(new, self.step - 1)
        elif kind == "patch":
            self.model.add_patch(new)
        fulls = [chain[0].step for chain in self.model.chains if chain[0].aside_since is None]
        self.owes_full = (
            self.first and kind != "full" and fulls[-1] // FULL_EVERY < self.step // FULL_EVERY
        )
        earlier = [] if self.first else self.model.snapshots[-1:]
        self.model.snapshots, self.first = [*earlier, Saved(self.step, self.value)], False

    @initialize(mesh=MESHES, rule=RULES)
    def start(self, mesh, rule):
        self.keep, self.model = rule[0], Model(rule[1])
        self.mesh = mesh and make_mesh(mesh)
        assert self.restore() == (0, 0, True)
        self.save()

    @rule(count=st.integers(1, 7))
    def train(self, count):
        for _ in range(count):
            self.save()

    @rule()
    def restart(self):
        if expected := self.model.best():
            assert self.restore() == expected
            return
        with pytest.raises(px.DamageError):
            self.restore()
        shutil.rmtree(self.root)  # As the error advises.
        self.start(None, (self.keep, self.model.protects))

    @rule(mesh=MESHES)
    def change_mesh(self, mesh):
        self.mesh = mesh and make_mesh(mesh)
        self.restart()

    @rule()
    def lose_the_host(self):
        self.stop()
        shutil.rmtree(self.root / "local", ignore_errors=True)
        self.model.snapshots = []
        self.restart()

    @rule(data=st.data())
    def roll_back(self, data):
        options = self.model.options(aside=True)
        step = data.draw(st.sampled_from(sorted({option[0] for option in options})))
        live = [option for option in self.model.options() if option[0] == step]
        assert self.restore(step) in (live or [option for option in options if option[0] == step])
        self.save()

    @rule(count=st.integers(2, 5))
    def crash_again_and_again(self, count):
        for _ in range(count):
            self.lose_the_host()
            self.save()

    @precondition(lambda self: not self.first)
    @rule(moment=st.integers(0, 30), count=st.integers(1, 9))
    def read_slowly(self, moment, count):
        reader, before = (
            self.make_manager(local=False),
            dataclasses.replace(self.model, snapshots=[]),
        )
        least, restore = before.best(), lambda: self.restore_with(reader)
        with warnings.catch_warnings(action="ignore", category=px.DamageWarning):
            report, _ = Freezer(reader._store, moment).run(restore, lambda: self.train(count))
        assert report.extra >= least[1]

    @precondition(lambda self: not self.first)
    @rule(count=st.integers(1, 9))
    def sleep_after_restoring(self, count):
        with self.make_manager(local=False) as sleeper:
            step = self.restore_with(sleeper).step
            self.restart()
            self.train(count)
            with pytest.raises(px.SupersededError):
                sleeper.save(step + 1, small(0))

    @precondition(lambda self: not self.first)
    @rule(moment=st.integers(0, 20), count=st.integers(1, 9))
    def freeze_in_a_write_and_wake(self, moment, count):
        """Before its commit, so the model needs to know nothing of it."""
        old, self.manager = self.manager, None
        freezer, snapshots = Freezer(old._store, moment), read_tree(self.root / "local")
        old.save(self.step + 1, small(0), force=True)
        old._joined.job.snapshots.settle()
        write_tree(self.root / "local", snapshots)

        def succeed():
            self.restart()
            self.train(count)

        error, _ = freezer.run(old.wait, succeed)
        old.close()
        assert isinstance(error, px.SupersededError)

    @precondition(lambda self: not self.first)
    @rule(data=st.data(), how=st.sampled_from(["flip", "cut", "delete"]), wipe=st.booleans())
    def corrupt(self, data, how, wipe):
        live = [x for x in itertools.chain(*self.model.chains) if x.aside_since is None]
        saved = data.draw(st.sampled_from(live))
        if saved.damaged:
            return
        is_full = any(chain[0] is saved for chain in self.model.chains)
        pattern = f"full/{saved.step}/**/*" if is_full else f"patches/*/*-{saved.step}"
        paths = sorted(path for path in (self.root / "run").glob(pattern) if path.is_file())
        if not is_full:  # Others of this step are set aside, and so older.
            paths = [max(paths, key=lambda path: Name.parse(path.name))]
        path = paths[data.draw(st.integers(0, 99)) % len(paths)]
        old = path.read_bytes()
        path.write_bytes(old[:-1] + (bytes([old[-1] ^ 1]) if how == "flip" else b""))
        if how == "delete":
            path.unlink()
        saved.damaged = True
        self.lose_the_host() if wipe else self.restart()

    @rule(moment=st.integers(0, 99))
    def crash_in_a_save(self, moment):
        """The host dies, and leaves the directory as it was at some moment of the next save."""
        before, images = copy.deepcopy(self.model), []
        with before_each_change(lambda: images.append(read_tree(self.root / "run"))):
            self.save()
        image = images[moment * len(images) // 100]
        self.stop()
        write_tree(self.root / "run", image)
        shutil.rmtree(self.root / "local")
        self.model.snapshots = []
        try:
            found = self.restore()
        except px.DamageError:
            found = None
        if found != self.model.best():  # The save is whole or absent.
            self.model = dataclasses.replace(before, snapshots=[])
        self.restart()
        self.is_rollback, self.manager._schedule.may_patch = True, False
        self.save()  # In full: that ends the clean-up that the crash may have cut short.


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # They are most of the time that it takes.


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=15,
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # Shrinking a failure takes many minutes.
)
