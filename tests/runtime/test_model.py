"""Random histories of a Manager, against a model that is a list of what was saved."""

import dataclasses
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
from disks import before_each_change, read_tree, write_tree
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from states import assert_same_bits, assert_same_types, make_mesh, small

import perturbax as px

FULL_EVERY, PATCH_EVERY, KEEP = 8, 2, 2
MESHES = st.sampled_from([None, (2, 1), (2, 2)])


@dataclasses.dataclass
class Saved:
    step: int
    value: int  # Rises with every save, so a step that is saved twice can be told apart.
    damaged: bool = False


@dataclasses.dataclass
class Model:
    chains: list[list[Saved]] = dataclasses.field(default_factory=list)
    snapshots: list[Saved] = dataclasses.field(default_factory=list)

    def add_full(self, saved, follows):
        chains = ([x for x in chain if x.step <= follows] for chain in self.chains)
        self.chains = [*filter(None, chains), [saved]][-KEEP:]

    def options(self):
        """What can be restored, and whether it is exact."""
        found = [(x, True) for x in self.snapshots if not x.damaged]
        for chain in self.chains:
            sound = next((n for n, x in enumerate(chain) if x.damaged), len(chain))
            found += [(x, n == 0) for n, x in enumerate(chain[:sound])]
        return [(x.step, x.value, exact) for x, exact in found]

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
        self.model, self.manager, self.mesh, self.value = Model(), None, None, 0

    def teardown(self):
        self.stop()
        shutil.rmtree(self.root)

    def stop(self):
        if self.manager:
            self.manager.close()

    def restore(self, step=None):
        self.stop()
        self.manager = px.Manager(
            self.root / "run",
            full_every=FULL_EVERY,
            policy=px.checkpoint.round_robin(1),  # Its patches are exact, so every bit is known.
            patch_every=PATCH_EVERY,
            keep=KEEP,
            local_dir=self.root / "local",
        )
        template = small(0, self.mesh)
        with warnings.catch_warnings():
            if any(x.damaged for xs in (*self.model.chains, self.model.snapshots) for x in xs):
                warnings.simplefilter("ignore", px.DamageWarning)
            state, report = self.manager.restore(template, step=step)
        assert_same_bits(state, small(report.extra or 0))
        assert_same_types(state, template)
        self.step, self.first = report.step, True
        return report.step, report.extra or 0, report.exact

    def save(self):
        self.step, self.value = self.step + 1, self.value + 1
        self.manager.save(self.step, small(self.value, self.mesh), extra=self.value)
        self.manager.wait()
        if self.first or self.step % FULL_EVERY == 0:
            self.model.add_full(Saved(self.step, self.value), self.step - 1)
        elif self.step % PATCH_EVERY == 0:
            self.model.chains[-1].append(Saved(self.step, self.value))
        earlier = [] if self.first else self.model.snapshots[-1:]
        self.model.snapshots, self.first = [*earlier, Saved(self.step, self.value)], False

    @initialize(mesh=MESHES)
    def start(self, mesh):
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
        self.model = Model()
        self.start(None)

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
        step = data.draw(st.sampled_from(sorted({o[0] for o in self.model.options()})))
        assert self.restore(step) in [o for o in self.model.options() if o[0] == step]
        self.save()

    @precondition(lambda self: not self.first)
    @rule(data=st.data(), how=st.sampled_from(["flip", "cut", "delete"]), wipe=st.booleans())
    def corrupt(self, data, how, wipe):
        saved = data.draw(st.sampled_from([x for chain in self.model.chains for x in chain]))
        if saved.damaged:
            return
        is_full = any(chain[0] is saved for chain in self.model.chains)
        pattern = f"full/{saved.step}/**/*" if is_full else f"patches/*-{saved.step}/**/*"
        paths = sorted(path for path in (self.root / "run").glob(pattern) if path.is_file())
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
        before, images = [chain.copy() for chain in self.model.chains], []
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
            self.model.chains = before
        self.restart()
        self.save()  # It ends the clean-up that the crash may have cut short.


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=15, stateful_step_count=12, suppress_health_check=list(HealthCheck)
)
