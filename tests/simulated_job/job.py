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

import jax
import numpy as np

from perturbax import checkpoint
from perturbax.cluster import ADDRESS
from perturbax.durable import Outline, Writer
from perturbax.durable._write_full import FullWriter
from perturbax.formats import Capture, Name, Stamp
from perturbax.runtime._decision import RestoreRequest
from perturbax.runtime._given import Given
from perturbax.runtime._job import Job
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._replicas import Replicas
from perturbax.runtime._restore import restore
from perturbax.runtime._saver import Saver
from perturbax.runtime._schedule import Due
from perturbax.runtime._settings import ManagerSettings
from simulated_job.coordinators import Following, Leading
from simulated_job.link import CountingLink, Snapshots
from simulated_job.meter import Meter
from simulated_job.state import (
    DRIFT,
    Capturer,
    Checksums,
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
            keep=1,
            local_dir=str(self._folder),
            allow_nan=True,
        )
        self._snapshots = Snapshots(self.state, self._settings, self._num_patches + 2, self._lost)
        for step in range(self._num_patches + 3):
            pool(step)
        self.enter_context(mock.patch.dict(os.environ, {ADDRESS: "127.0.0.1"}))
        self.enter_context(mock.patch("jax.devices", lambda: self.state.devices))
        self.enter_context(mock.patch("perturbax.runtime._saver.check_alive", lambda *_: None))
        self.enter_context(mock.patch("perturbax.runtime._replicas.Checksums", Checksums))
        self.enter_context(mock.patch.object(Replicas, "is_due", lambda _: True))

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
                pools = "perturbax.storage._store.ThreadPoolExecutor"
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
            job = Job.join(settings, store, coordinator, host_of(rank), Metrics(), make_link)
            for level in job.levels:
                stack.callback(level.close)
            yield job

    @functools.cached_property
    def _demands(self):
        return functools.cache(self._snapshots.demands)

    def _save(self, job, store, meter, after_patches=None):
        saver = Saver(job, capturer := Capturer())
        coordinator, last = job.peers.coordinator, self._num_patches

        def save(step, kind):
            capturer.step = coordinator.step = step
            due = Due(step, kind == "full", kind == "patch", kind == "snapshot", step - 1, True)
            with meter.phase(kind):
                flat = jax.tree.flatten(self.state.tree)
                given = Given(step, flat, extra_of(job.peers.rank, step))
                saver.save(due, self.state.tree, flat, given)
                saver.wait()

        save(0, "full")
        meter.costs["first full"] = meter.costs["full"]
        for step in range(1, last + 1):
            save(step, "patch")
        if after_patches:
            after_patches()
        old = [key for key in store.places if key.startswith(("full/", "patches/"))]
        save(last + 1, "full")
        assert old and not any(key in store.places for key in old), "The old chain is still there."
        meter.costs["clean-up"] = meter.costs.pop(f"clean-up {last + 1}")
        del meter.costs["clean-up 0"]
        save(last + 2, "snapshot")
        saver.close()

    def _restore(self, job, meter, phase):
        """All of `Manager.restore` but the copy to devices, and the snapshot that follows it."""
        rank, from_chain = job.peers.rank, job.snapshots is None
        step = self._num_patches + 2 * (not from_chain)
        found = []

        def build(template, _leaf, stored, pieces):
            found.append((stored, dict(pieces)))
            return template

        with mock.patch("perturbax.runtime._template.build", build), meter.phase(phase):
            report = restore(
                job, RestoreRequest(None, False, True, 1), self.state.tree, None
            ).report
            for level in job.levels:
                if error := level.take_error():
                    raise error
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


def _write_part(state, store, name, rank):
    """Write a rank's part of a full checkpoint with the real code."""
    layout, capturer = state.layout(rank), Capturer()
    capturer.step = name.step
    pieces = capturer.copy(layout, layout.order(Writer.shards(layout.schema, rank)), None)
    capture = Capture(layout.schema, pieces, Stamp(name.step, 0.0, False), json.dumps(None))
    FullWriter(store, name, capture, Outline(layout.treedef, layout.leaves)).write_part(rank)


def _forget_layouts():
    """Empty the caches of grids and boxes, so that a rank pays for those that it needs."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("perturbax.layout", "perturbax.formats", "perturbax.durable")):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
