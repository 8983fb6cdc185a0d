"""An open `Checkpointer`: it decides as Orbax does, and has the engine carry that out."""

import concurrent.futures
import contextlib
import dataclasses
import json
import logging
import pathlib
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import jax
from etils import epath
from jax.experimental import multihost_utils
from msgspec.structs import replace
from orbax.checkpoint import v1

from perturbax.catalog import Origin, claim_directory, delete_plain
from perturbax.checkpointer._items import METRICS, Contents, split
from perturbax.checkpointer._listing import Step, Steps, Survey, open_snapshots, request_for, survey
from perturbax.checkpointer._options import Policies
from perturbax.checkpointer._trees import Describer
from perturbax.errors import DamageWarning, SupersededError
from perturbax.health import process
from perturbax.layout.leaves import PyTree
from perturbax.manager import Engine, Metrics, restart_event
from perturbax.recovery import (
    Decision,
    Judge,
    Recovery,
    Report,
    TemplateReader,
    load,
    on_devices,
    reading,
)
from perturbax.schedule import Plan
from perturbax.state import StateLayout, describe_state, from_arrays, to_arrays
from perturbax.storage import Store

_log = logging.getLogger("perturbax")
Due = Literal["checkpoint", "levels"]  # With the latter, the engine chooses what to save.


class _Write(NamedTuple):
    written: Future[None]
    serial: int  # The engine's number for it.
    checkpoint: int | None  # Its step, if it is a checkpoint that was asked for.
    before: Steps


@dataclasses.dataclass
class _Keep:
    """The engine's `keep`: its clean-up removes what the preservation policy has let go."""

    steps: Steps

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        last = {each.step: each for each in checkpoints}  # Earlier ones were overwritten.
        return [x.step not in self.steps.dropped and x is last[x.step] for x in checkpoints]


class OpenRun:
    """All ranks make the same calls. When it is dropped, the engine ends."""

    def __init__(self, store: Store, policies: Policies) -> None:
        self._store, self._policies, self._keep = store, policies, _Keep(Steps())
        settings = dataclasses.replace(policies.settings, keep=self._keep)
        self.engine = Engine(self, settings, store, Metrics(), ends_with_state=False)
        self._job, self._describer = self.engine.job, Describer()
        self._writes: list[_Write] = []  # Those that are not known to have succeeded.
        self._obsolete: list[str] = []  # Folders without a record, which go once those have.
        self._newest: Decision | None = None  # As it was last found, until the next save.
        self._unpacked: tuple[Decision, pathlib.Path] | None = None

    @property
    def steps(self) -> Steps:
        return self._keep.steps

    def reload(self, *, must_restart: bool = False) -> None:
        """List the directory, and go on from its newest step as after a `restore` of that."""
        job, is_first = self._job, self.engine.run.step is None
        with contextlib.suppress(SupersededError):  # This is how such a job goes on.
            self.wait()
        with self._exclusively():
            found = self._survey(probe=self._policies.has_levels)
            newest = found.newest
            if must_restart or not self._is_own_last(found):
                if job.snapshots:
                    job.snapshots.taker.begin_after(newest.ticket and newest.ticket.generation)
                job.seen, job.ever_approximate = found.seen, newest.stamp.ever_approximate
                job.settings.keep = None if found.has_unasked else self._keep
                event = restart_event(newest, is_rollback=not is_first)
                if job.peers.rank == 0:
                    job.chronicle.recovered(newest, event, process.deaths, is_first=is_first)
                self.engine.restart(event)
        self._keep.steps, self._newest = found.steps, newest
        if damage := "; ".join(newest.damage):
            message = f"The latest step is {newest.stamp.step}, in spite of damage: {damage}."
            warnings.warn(message, DamageWarning, stacklevel=4)
        for caution in newest.cautions:
            _log.warning("%s", caution)

    def find_due(self, step: int, *, overwrite: bool = False) -> Due | None:
        must_meet, is_preempted = self.engine.should_save(step), self._is_preempted(step)
        earlier = self.steps.without(step) if overwrite else self.steps
        last = earlier.tip or next(reversed(earlier.checkpoints), None)
        if last and last.step >= step:
            return None
        unfinished = (x.checkpoint for x in self._writes if not x.written.done())
        writing = next((x for x in unfinished if x is not None), None)
        if self._policies.wants(Step.now(step), earlier.checkpoints, writing, is_preempted):
            return "checkpoint"
        return "levels" if must_meet and self._may_save_unasked(step, is_preempted) else None

    def save(
        self, due: Due, new: Step, context: Any, checkpointables: dict[str, Any], custom: Any
    ) -> Future[None] | None:
        """Returns what completes with the write; None if the engine has found nothing due."""
        metrics, is_asked_for, after = new.metrics, due == "checkpoint", self.steps
        state, extra, items = split(context, checkpointables, metrics, custom, self._describer)
        if is_asked_for:
            self.wait()  # The last clean-up must be over before the list that it goes by changes.
            after = self._list_with(new.in_full())
            if self.steps.has_checkpoint_after(new.step) or not after.has_checkpoint(new.step):
                self._save_without_engine(new, after, context, checkpointables, custom)
                (done := Future[None]()).set_result(None)
                if self.engine.should_save(new.step) and self._may_save_unasked(new.step, False):
                    # The ranks are summoned, as for a notice that only one of them has had.
                    return self.save("levels", new, context, checkpointables, custom) or done
                return done
        old = self.steps.by_number.get(new.step)
        if old and not old.has_record and old.folder == new.in_full().folder:
            self.delete(new.step)  # It is in the way.
        before, serial = self.steps, self.engine.run.serial
        with self._forgetting_failures():
            try:
                if is_asked_for:
                    self._keep.steps = after
                ticket = self.engine.save(
                    new.step, state, extra=extra, force=is_asked_for, metrics=metrics, items=items
                )
            finally:  # An interrupt may be raised when the save is under way.
                if self.engine.run.serial == serial:
                    self._keep.steps = before
                else:
                    self._newest = None
        if not (ticket and ticket.reply and isinstance(plan := ticket.reply.verdict, Plan)):
            return None
        if plan.reason == "forced" and not is_asked_for:  # It makes up for one that failed.
            self._keep.steps = before.adding(new.in_full(), self._policies, keeps_newest=True)
        elif not is_asked_for:
            self._keep.steps = replace(before, tip=new.in_full() if plan.reason else new)
        self._obsolete += [x.folder for x in _find_gone(before, self.steps) if not x.has_record]
        self._writes = [x for x in self._writes if not x.written.done() or x.written.exception()]
        checkpoint = None if self.steps.tip else new.step
        self._writes.append(_Write(ticket.written, plan.serial, checkpoint, before))
        return ticket.written

    def unpack_latest(self) -> tuple[int, pathlib.Path] | None:
        """The step that the job goes on from, and a copy of its files, if its folder lacks them."""
        newest = self._newest
        saved = newest and self.steps.by_number.get(newest.stamp.step)
        if not (newest and saved) or saved.is_plain or saved == saved.in_full():
            return None
        if self._unpacked is None or self._unpacked[0] is not newest:
            folder = pathlib.Path(tempfile.mkdtemp(prefix="perturbax-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            if contents := Contents.of(newest.extras):
                contents.unpack(folder)
            self._unpacked = newest, folder
        return saved.step, self._unpacked[1]

    def locate(self, saved: Step) -> Decision:
        """Where a step of ours is best read from. With snapshots, all ranks must ask alike."""
        self.wait()
        if self._newest is None and saved is self.steps.tip and self._job.snapshots:
            with self._exclusively():
                self._newest = self._survey(probe=False).newest
        if self._newest and self._newest.stamp.step == saved.step and not self._newest.plain:
            return self._newest
        with reading(self._store.root):
            return Judge(Origin(self._job.catalog), request_for(self._job, saved.step)).decide(None)

    def read(self, found: Decision, template: PyTree, *, allow_unused: bool = True) -> PyTree:
        """A part of the state that was `found`. It changes nothing in the engine."""
        step = found.stamp.step
        if found.ticket and template is not None:
            state, report = self._read_with_snapshots(step, template, allow_unused)
        else:
            root, exact = self._store.root, found.exact
            state, report = load(
                root, template, step=step, exact=exact, allow_cast=True, allow_unused=allow_unused
            )
        self._job.ever_approximate |= report.ever_approximate
        if cast := report.cast:
            more = f" and {len(cast) - 3} more" if len(cast) > 3 else ""
            _log.warning("Cast %s%s to the dtypes that were asked for.", ", ".join(cast[:3]), more)
        return state

    def delete(self, step: int) -> None:
        """Remove a step and what builds on it."""
        self.wait()
        steps = self.steps
        is_last = not steps.has_checkpoint_after(step)
        with self._exclusively():
            self._remove(steps.by_number[step], has_snapshots=is_last)
        self._keep.steps = steps.without(step)
        if is_last or self.steps.tip:
            self._find_tip(must_restart=is_last)

    def wait(self) -> None:
        if self.engine.is_inherited:
            return
        with self._forgetting_failures():
            self.engine.wait()
        self._settle_writes()
        obsolete, self._obsolete = self._obsolete, []
        if obsolete and self._job.writer and self._job.peers.rank == 0:
            try:
                with self.engine.watchdog.patient():
                    self._job.catalog.check_writer(self._job.writer.epoch)
                    for folder in obsolete:
                        delete_plain(self._store, folder)
            except OSError as error:
                _log.warning("Could not clean up %s: %s", self._store.root, error)

    def close(self, *, is_clean: bool, may_raise: bool = False) -> None:
        if self.engine.is_inherited:
            return
        try:
            if self._obsolete and is_clean:
                self.wait()
        finally:
            with self._forgetting_failures():
                self.engine.close(is_clean=is_clean, may_raise=may_raise)
        tip, last = self.steps.tip, self._job.writer and self._job.writer.last
        if tip and last and last.step == tip.step and not last.is_patch:
            self._keep.steps = replace(self.steps, tip=tip.in_full())

    def _survey(self, *, probe: bool) -> Survey:
        with reading(self._store.root):
            return survey(self._job, probe=probe, keeps_all=self._policies.preservation is None)

    def _find_tip(self, *, must_restart: bool) -> None:
        """After a removal, since the tip may have built on that. The policies' order is kept."""
        steps = self.steps
        self.reload(must_restart=must_restart)
        left = tuple(x for x in steps.checkpoints if x.step in self.steps.by_number)
        self._keep.steps = replace(steps, checkpoints=left, tip=self.steps.tip)

    def _is_own_last(self, found: Survey) -> bool:
        """Whether the newest step is the last that this job saved, and it is still the writer."""
        writer, newest = self._job.writer, found.newest
        is_writer = writer is not None and found.epochs[-1:] == [writer.epoch]
        is_ours = newest.source != "fresh" and not newest.plain
        return is_writer and is_ours and newest.stamp.step == self.engine.run.step

    def _may_save_unasked(self, step: int, is_preempted: bool) -> bool:
        """The engine would begin a job with a full checkpoint, which only the levels need."""
        may_save = self._policies.has_levels or is_preempted or not self.engine.run.is_first
        return may_save and step > max(self.steps.by_number, default=-1)

    def _list_with(self, new: Step) -> Steps:
        """The steps once `new` is saved. A job that is told to stop keeps its last in any case."""
        steps, policies = self.steps, self._policies
        after = steps.adding(new, policies, keeps_newest=policies.keeps_newest)
        if after.has_checkpoint(new.step) or steps.has_checkpoint_after(new.step):
            return after
        if self.engine.stopped_at is not None or self._is_preempted(new.step):
            return steps.adding(new, policies, keeps_newest=True)
        return after

    def _is_preempted(self, step: int) -> bool:
        """Among several ranks it counts by steps, like Orbax: trainers ask JAX themselves too."""
        if self._job.peers.size == 1:
            return process.is_noticed
        is_on = jax.config.jax_enable_preemption_service  # type: ignore
        return is_on and multihost_utils.reached_preemption_sync_point(step)

    def _read_with_snapshots(
        self, step: int, template: PyTree, allow_unused: bool
    ) -> tuple[PyTree, Report]:
        job, peers = self._job, self._job.peers
        request = request_for(job, step)
        request = dataclasses.replace(request, allow_cast=True, allow_unused=allow_unused)
        arrays = to_arrays(on_devices(template), peers.size)
        treedef, leaves = jax.tree.structure(arrays), describe_state(arrays)
        boxes = StateLayout.of(treedef, leaves, peers.rank, peers.size).boxes()
        reader = TemplateReader(arrays, leaves, boxes, request.allow, peers=peers)
        recovery = Recovery(peers, Origin(job.catalog), request, reader)
        with self._exclusively(), jax.set_mesh(None), open_snapshots(job, recovery.look()) as stock:
            assert stock and job.snapshots
            try:
                decision = recovery.run((stock, job.snapshots.link))
            finally:
                job.snapshots.link.hang_up()
            state = from_arrays(template, reader.build(peers))
        return state, reader.explain(decision.report(peers.rank, peers.size))

    def _save_without_engine(
        self, new: Step, after: Steps, context: Any, checkpointables: dict[str, Any], custom: Any
    ) -> None:
        """Make the directory hold `after`. If that lacks `new`, nothing is written.

        Otherwise `new` is behind a later step, which the engine would set aside. Orbax writes it.
        """
        store, before = self._store, self.steps
        if after.has_checkpoint(new.step) and store.root.startswith("s3://"):
            raise NotImplementedError(
                f"On S3, px.Checkpointer cannot save step {new.step} behind a later one. Delete "
                "the later steps first."
            )
        latest = max(before.by_number, default=None)
        new = replace(new.in_full(), has_record=False, is_plain=True)
        checkpoints = tuple(new if x.step == new.step else x for x in after.checkpoints)
        after = replace(after, checkpoints=checkpoints)
        with self._exclusively():
            self._remove(before.by_number.get(new.step, Step.now(new.step)))
            self._keep.steps = before = before.without(new.step)
            if after.has_checkpoint(new.step):
                with v1.Context(context):
                    path = epath.Path(store.root) / new.folder
                    v1.save_checkpointables(path, checkpointables, custom_metadata=custom)
                if new.metrics is not None:
                    key, text = f"{new.folder}{METRICS}/{METRICS}", json.dumps(new.metrics)
                    self._job.peers.lead("write metrics", lambda: store.write(key, text.encode()))
            self._keep.steps = after
            for old in _find_gone(before, after):
                self._remove(old)
        if after.tip or latest != max(after.by_number, default=None):
            self._find_tip(must_restart=False)

    def _remove(self, saved: Step, *, has_snapshots: bool = False) -> None:
        """Within `_exclusively`. Only the directory's writer may delete, so this job becomes it."""
        job, peers = self._job, self._job.peers
        if (writer := job.writer) is None:
            claim = lambda: claim_directory(job.catalog, job.seen, saved.step)  # noqa: E731
            writer = job.start_writing(peers.lead("claim the directory", claim, str))
        writer.delete(saved.step, with_patches_before=saved is self.steps.tip)
        if has_snapshots and job.snapshots:
            folder = job.snapshots.taker.folder
            peers.together("delete its snapshots", lambda: folder.remove(lambda _: True))
        if not saved.has_record:
            peers.lead("delete a step", lambda: delete_plain(self._store, saved.folder))

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._forgetting_failures(), self.engine.exclusively():
            self._settle_writes()
            yield

    @contextlib.contextmanager
    def _forgetting_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self.engine.is_writing():
                self._settle_writes()
            raise

    def _settle_writes(self) -> None:
        """Once nothing is being written: the list goes back to before the first that failed."""
        if self.engine.is_inherited:
            return
        concurrent.futures.wait([write.written for write in self._writes])
        if failed := next(filter(self._has_failed, self._writes), None):
            self._keep.steps, self._obsolete = failed.before, []
        self._writes = []

    def _has_failed(self, write: _Write) -> bool:
        """A checkpoint stands if only its snapshot failed, or if the job's end wrote it again."""
        if write.checkpoint is None:
            return write.written.exception() is not None
        last = self._job.writer and self._job.writer.last
        if last is None or last.serial < write.serial:
            return True
        return any(name.serial == write.serial for name in self.engine.run.failed)


def _find_gone(before: Steps, after: Steps) -> list[Step]:
    kept = set(after.checkpoints)
    return [each for each in before.checkpoints if each not in kept]
