"""The run that each simulated rank goes through."""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np

from perturbax import checkpoint
from perturbax.cluster import ADDRESS
from perturbax.formats import Capture, Name, Stamp
from perturbax.manager._job import JobContext
from perturbax.manager._metrics import Metrics
from perturbax.manager._restore import restore
from perturbax.manager._settings import ManagerSettings
from perturbax.manager._workers import Workers
from perturbax.recovery import RestoreRequest
from perturbax.saves import FullWriter, Outline, boxes_to_write, filenames
from perturbax.schedule import Finished
from simulated_job.coordinators import Following, Leading
from simulated_job.engine import Engine
from simulated_job.link import CountingLink, Snapshots
from simulated_job.meter import Meter
from simulated_job.state import (
    DRIFT,
    Capturer,
    Checksums,
    FiniteCheck,
    State,
    extra_of,
    host_of,
    pool,
    true_values,
)
from simulated_job.store import Blobs, CountingStore


class Simulation(contextlib.ExitStack):
    """A full checkpoint and its patches, another that makes them obsolete, a snapshot, and a
    restart without one host's snapshot. Use it in a `with` block, and call `lead` first.

    Args:
        num_hosts: A multiple of 64. Each has one rank.
        with_restore: Also restore the first full checkpoint and its patches, as a job without
            snapshots.
    """

    def __init__(self, num_hosts, *, num_patches=2, with_restore=False):
        super().__init__()
        self.state, self._size = State(num_hosts), num_hosts
        self._num_patches, self._with_restore = num_patches, with_restore
        # Two of one group, which is not rank 0's.
        self._survivor = num_hosts // 2 + 3
        self._lost = self._survivor + num_hosts // 8
        self._rounds = {}  # Rank 0's, in each of its lives.

    def __enter__(self):
        try:
            self._prepare()
        except BaseException:
            self.close()  # Or else the mocks would stay for all later tests.
            raise
        return self

    def _prepare(self):
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._blobs = Blobs(self.enter_context((self._folder / "blobs").open("w+b")))
        self._settings = ManagerSettings(
            full_every=self._num_patches + 1,
            policy=checkpoint.delta(2),
            patch_every=1,
            keep=1,
            local_dir=str(self._folder),
            snapshot_every=1,
        )
        self._snapshots = Snapshots(self.state, self._settings, self._num_patches + 2, self._lost)
        for step in range(self._num_patches + 3):
            pool(step)
        self.enter_context(mock.patch.dict(os.environ, {ADDRESS: "127.0.0.1"}))
        self.enter_context(mock.patch("jax.devices", lambda: self.state.devices))
        self.enter_context(mock.patch("perturbax.manager._capturing.check_alive", lambda *_: None))
        for module in (
            "manager._capturing",
            "manager._restore",
            "recovery._recovery",
        ):  # The ranks' reports must be alike.
            self.enter_context(mock.patch(f"perturbax.{module}.free_memory", dict))
        self.enter_context(mock.patch.object(FullWriter, "_make_database", _empty_database))
        # What ranks pass on of a restore is counted in `shapes`.
        self.enter_context(mock.patch("perturbax.recovery._sharing.Sharing.leaves", ()))
        self.enter_context(mock.patch("perturbax.health._replicas.Checksums", Checksums))
        self.enter_context(mock.patch("perturbax.manager._capturing.FiniteCheck", FiniteCheck))

    def lead(self, latency=0.0):
        """Rank 0's cost in each phase. `in_sequence` is right only without a `latency`."""
        meter = Meter(latency)
        store = self._first_store = CountingStore(self._blobs, meter)

        def life(name, store=store):
            watched = self._survivor, self._lost
            coordinator = Leading(self._size, meter, store, self._snapshots, watched)
            self._rounds[name] = coordinator.rounds
            return self._life(name, coordinator, store, meter, trace=False)

        def restore_chain():
            self._replicas = self._write_replicas()
            whole = CountingStore(self._blobs, meter, store.places | self._replicas)
            with life("restore", whole) as job:
                self._restore(job, meter, "restore")

        with contextlib.ExitStack() as stack:
            if not latency:
                pools = "perturbax.threads.Threads"
                stack.enter_context(mock.patch(pools, meter.pool))
            with life("save") as job:
                self._save(job, store, meter, restore_chain if self._with_restore else None)
            with life("recovery") as job:
                self._restore(job, meter, "choice")
        return meter.costs

    def follow(self, *, trace=True):
        """An ordinary rank's cost in each phase. To `trace` its memory takes thrice as long."""
        meter = Meter()
        store = CountingStore(self._blobs, meter)

        def life(name, rank, store):
            coordinator = Following(rank, self._size, meter, self._rounds[name])
            return self._life(name, coordinator, store, meter, trace=trace)

        with life("save", self._survivor, store) as job:
            self._save(job, store, meter)
        for phase, rank in ("survivor", self._survivor), ("replacement", self._lost):
            with life("recovery", rank, store) as job:
                self._restore(job, meter, phase)
        self._second_store = store
        if self._with_restore:
            places = self._first_store.written | store.written | self._replicas
            with life("restore", self._survivor, CountingStore(self._blobs, meter, places)) as job:
                self._restore(job, meter, "restore")
        return meter.costs

    def largest(self):
        """The bytes in the largest of each kind of description, after `lead` and `follow`."""
        written = self._first_store.written | self._second_store.written
        sizes = {}

        def note(kind, size):
            sizes[kind] = max(sizes.get(kind, 0), size)

        for key, place in written.items():
            if key.startswith("commits/"):
                note("record", place[1])
            elif key.startswith("patches/"):
                note("patch header", int.from_bytes(self._blobs.read(place, 0, 8), "little"))
            elif key.endswith("/index"):
                note("rank index" if "/ocdbt.process_" in key else "full index", place[1])
            elif "/view/" in key:
                note("Orbax's metadata", place[1])
        for path in self._folder.glob("host-*/*/*"):
            with path.open("rb") as file:
                note("snapshot header", int.from_bytes(file.read(8), "little"))
        for rounds in self._rounds.values():
            for _, answer in (each for some in rounds.values() for each in some):
                note("broadcast", len(answer))
        return sizes

    @contextlib.contextmanager
    def _life(self, name, coordinator, store, meter, *, trace):
        """A rank from its start to its end, as if in a new process that has compiled already."""
        rank, settings, snapshots = coordinator.rank, self._settings, self._snapshots
        if name == "restore":
            settings = dataclasses.replace(settings, local_dir=None)
        snapshots.prepare(rank)
        demands = self._demands(rank)

        def make_link(members):
            coordinator.link = CountingLink(members, snapshots, demands, meter)
            return coordinator.link

        with contextlib.ExitStack() as stack:
            if trace:
                _forget_layouts()
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            job = JobContext.join(settings, store, coordinator, host_of(rank), Metrics(), make_link)
            if job.snapshots:
                stack.callback(job.snapshots.link.close)
            yield job

    @functools.cached_property
    def _demands(self):
        return functools.cache(self._snapshots.demands)

    def _save(self, job, store, meter, after_patches=None):
        engine, last = Engine(job, self.state.tree), self._num_patches

        def save(step, level):
            job.peers.coordinator.step = step
            with meter.phase(level):
                engine.save(step, level)

        save(0, "full")
        meter.costs["first full"] = meter.costs["full"]
        for step in range(1, last + 1):
            save(step, "patch")
        if after_patches:
            after_patches()
        old = [key for key in store.places if key.startswith(("0/", "patches/"))]
        save(last + 1, "full")
        assert old and not any(key in store.places for key in old), "The old chain is still there."
        meter.costs["clean-up"] = meter.costs.pop(f"clean-up {last + 1}")
        del meter.costs["clean-up 0"]
        save(last + 2, "snapshot")
        engine.close()

    def _restore(self, job, meter, phase):
        """`Manager.restore` without the copy to devices, and then the snapshot that follows it."""
        rank, from_chain = job.peers.rank, job.snapshots is None
        step = self._num_patches + 2 * (not from_chain)
        found = []

        def build(template, _leaf, stored, pieces):
            found.append((stored, dict(pieces)))
            return template

        with mock.patch("perturbax.recovery._template.build", build), meter.phase(phase):
            request = RestoreRequest(None, False, True, 1)
            _, report, _, event = restore(job, request, self.state.tree, None)
            assert bool(event.retake) != from_chain
            if event.retake:
                assert isinstance(done := Workers(job).run(event.retake), Finished), done
        tracemalloc.stop()
        assert (report.step, report.source) == (step, "patches" if from_chain else "checksums")
        assert report.lost_hosts == (host_of(self._lost),) * (not from_chain)
        assert report.extra == extra_of(rank, step)
        wanted = self.state.layout(rank).boxes()
        for i, ((leaf, pieces), boxes) in enumerate(zip(found, wanted, strict=True)):
            assert list(pieces) == boxes
            values = np.stack(list(pieces.values()))
            true = np.stack([true_values(step, i, leaf, box) for box in boxes])
            if from_chain and leaf.data_dtype == "float32":
                # Without the patches it would be about DRIFT / 2 for each step.
                assert np.abs(values - true).mean() < DRIFT / 4, leaf.path
            else:
                assert values.tobytes() == true.tobytes(), leaf.path

    def _write_replicas(self):
        """The first full checkpoint's files of the other ranks that write replicated leaves."""
        keys = (key.removeprefix("commits/") for key in self._first_store.written)
        name = min(filter(None, (Name.parse(key.removesuffix(".commit")) for key in keys)))
        store = CountingStore(self._blobs, Meter())
        for rank in range(1, 16):
            _write_part(self.state, store, name, rank)
        return store.written


def _empty_database(writer, item, _parts):
    """Orbax's tree of all ranks' keys is measured apart."""
    folder = filenames.common_part(writer.name, item).removeprefix(f"{item}/")
    return {filenames.MANIFEST: b"", folder + filenames.pack(0): b""}


def _write_part(state, store, name, rank):
    """Write a rank's part of a full checkpoint with the real code."""
    layout, capturer = state.layout(rank), Capturer()
    capturer.step = name.step
    pieces = capturer.copy(layout, layout.order(boxes_to_write(layout.schema, rank)), None)
    capture = Capture(layout.schema, pieces, Stamp(name.step, 0.0, False), json.dumps(None))
    outline = Outline(layout.treedef, layout.leaves)
    FullWriter(store, name, f"{name.step}/", capture, outline).write_part(rank)


def _forget_layouts():
    """Empty the caches of grids and boxes, so that a rank pays for those that it needs."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("perturbax.layout", "perturbax.formats", "perturbax.saves")):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
