"""An open `Checkpointer`: it decides as Orbax does, and has a Manager carry that out."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from perturbax.runtime.adapter._context import inside
from perturbax.runtime.adapter._items import split
from perturbax.runtime.adapter._ledger import KeepListed, Ledger, Rules, Saved, now
from perturbax.runtime.adapter._manager import AdaptedManager
from perturbax.runtime.adapter._plain import write_plain
from perturbax.runtime.adapter._response import Response
from perturbax.runtime.adapter._trees import Describer


class Plan(NamedTuple):
    """What a call of `save` is to do."""

    kind: Literal["checkpoint", "levels"] | None
    is_preempted: bool


class _Write(NamedTuple):
    response: Response
    checkpoint: int | None  # Its step, if it is of a checkpoint that was asked for.
    before: Ledger


class Run:
    """All ranks make the same calls."""

    def __init__(self, directory: Any, rules: Rules) -> None:
        self._rules, self._keep, self._writes = rules, KeepListed(), list[_Write]()
        self.manager = AdaptedManager(directory, keep=self._keep, **rules.settings)
        self.ledger, self._describer = Ledger(), Describer()

    @property
    def is_writing(self) -> bool:
        return not all(write.response.is_done for write in self._writes)

    def reload(self) -> None:
        self.wait()
        rules = self._rules
        self._set(self.manager.resume(probe=rules.has_levels, first_counts=rules.has_full_every))

    def plan(
        self, step: int, *, force: bool = False, overwrite: bool = False, is_final: bool = True
    ) -> Plan:
        """What is due. Unless that `is_final`, the script only asks, and may yet force a save."""
        rules, is_preempted = self._rules, self.manager.is_preempted(step)
        earlier = self.ledger.without(step) if overwrite else self.ledger
        last = earlier.tip or (earlier.listed[-1] if earlier.listed else None)
        if force:
            return Plan("checkpoint", is_preempted)
        if last is None or last.step < step:
            due = self.manager.due(step)
            writing = next(
                (w.checkpoint for w in self._unfinished() if w.checkpoint is not None), None
            )
            is_wanted = rules.wants(step, earlier.listed, writing, is_preempted)
            if is_wanted or is_preempted or (rules.has_full_every and due.counts):
                return Plan("checkpoint", is_preempted)
            if rules.has_levels and due.anything and step > max(self.ledger.by_step, default=-1):
                return Plan("levels", is_preempted)
        self.manager.pass_step(step, is_final=is_final)
        if is_preempted:
            self._stop()
        return Plan(None, is_preempted)

    def save(
        self, plan: Plan, step: int, context: Any, items: dict[str, Any], metrics: Any, custom: Any
    ) -> Response:
        saved = Saved(step, now(), metrics)
        if plan.kind == "checkpoint":
            self.wait()  # The last clean-up must be over before the list that it goes by changes.
        if self.ledger.is_before_last_listed(step):
            response = self._save_behind(saved, context, items, custom)
        else:
            state, extra = split(context, items, custom, self._describer)
            response = self._save_ahead(plan, saved, state, extra)
        if plan.is_preempted:
            self._stop()
        return response

    def delete(self, step: int) -> None:
        self.wait()
        ledger, saved = self.ledger, self.ledger.by_step[step]
        is_last = not ledger.is_before_last_listed(step)
        self.manager.delete(saved, is_tip=saved is ledger.tip, has_snapshots=is_last)
        listed = ledger.without(step).listed
        if is_last:
            self.reload()
            tip = self.ledger.tip
            self._set(Ledger(tuple(x for x in listed if x.step in self.ledger.by_step), tip))
        else:
            self._set(Ledger(listed, ledger.tip))

    def wait(self) -> None:
        with self._forgetting_failures():
            self.manager.wait()

    def close(self, *, is_failing: bool) -> None:
        if self.manager.is_inherited:
            return
        with self._forgetting_failures():
            try:
                self.manager.wait()
                if (tip := self.ledger.tip) and not is_failing:
                    self.manager.save_last_in_full()
                    if self.manager.store.folders(_in_full(tip).folder):
                        self._set(Ledger(self.ledger.listed, _in_full(tip)))
            finally:
                self.manager.__exit__(Exception if is_failing else None)

    def _save_ahead(self, plan: Plan, saved: Saved, state: Any, extra: Any) -> Response:
        before, is_asked_for = self.ledger, plan.kind == "checkpoint"
        after = Ledger(before.listed, saved)
        if is_asked_for:
            after = before.adding(_in_full(saved), self._rules.preservation)
        obsolete = [x.folder for x in _dropped(before, after) if x.is_plain]
        options = {"extra": extra, "force": is_asked_for, "metrics": saved.metrics}
        with self._forgetting_failures():
            self._set(after)
            try:
                response = self.manager.begin(saved.step, state, obsolete, **options)
            except BaseException:
                self._set(before)
                raise
        self._writes = [w for w in self._writes if not w.response.is_done or w.response.has_failed]
        self._writes.append(_Write(response, saved.step if is_asked_for else None, before))
        return response

    def _save_behind(
        self, saved: Saved, context: Any, items: dict[str, Any], custom: Any
    ) -> Response:
        """A Manager would set the later steps aside. Orbax leaves them, so it writes this one."""
        manager, before = self.manager, self.ledger
        saved = replace(saved, folder=f"{saved.step}/", is_plain=True)
        after = before.adding(saved, self._rules.preservation)
        is_kept = after.find_listed(saved.step) is not None
        if is_kept:
            with inside(context), manager.patient():
                write_plain(manager.store, manager.job.peers, saved, items, custom)
        self._set(after)
        for old in _dropped(before, after):
            if not (is_kept and old.folder == saved.folder):
                manager.delete(old)
        return Response()

    def _stop(self) -> None:
        self.wait()
        self.manager.pass_signal_on()

    def _unfinished(self) -> list[_Write]:
        return [write for write in self._writes if not write.response.is_done]

    def _set(self, ledger: Ledger) -> None:
        self.ledger, self._keep.steps = ledger, frozenset(x.step for x in ledger.listed)

    @contextlib.contextmanager
    def _forgetting_failures(self) -> Iterator[None]:
        """When the error of a write is raised, the list goes back to what it was before that."""
        try:
            yield
        except Exception:
            if failed := next((w for w in self._writes if w.response.has_failed), None):
                self._set(failed.before)
                self._writes = []
            raise


def _in_full(saved: Saved) -> Saved:
    return replace(saved, folder=f"full/{saved.step}/")


def _dropped(before: Ledger, after: Ledger) -> list[Saved]:
    kept = {(saved.step, saved.time) for saved in after.listed}
    return [saved for saved in before.listed if (saved.step, saved.time) not in kept]
