"""The Manager: what is due at each step, and agreement on it between ranks."""

import functools
import math
import os
import time
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
from etils import epath

from perturbax.checkpoint import Policy
from perturbax.counts import whole_number
from perturbax.errors import DamageWarning, InputError, PeerError, SupersededError
from perturbax.layout.leaves import Leaf, PyTree, describe
from perturbax.runtime import _worker
from perturbax.runtime._background import Background
from perturbax.runtime._checks import (
    check_alive,
    describe_state,
    refuse_extra,
    refuse_nan,
)
from perturbax.runtime._durable import Durable
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._preemption import Preemption
from perturbax.runtime._recovery import Request, recover
from perturbax.runtime._report import Report
from perturbax.runtime._snapshots import Snapshots
from perturbax.storage._catalog import Catalog
from perturbax.storage._local import Folder, Generation
from perturbax.storage._peers import Peers
from perturbax.storage._seal import absolute, digest, is_local

_PATCHES_PER_CHAIN = 48


class Manager:
    """Protects a training run. Call `restore` once, then `save` after every step, on all ranks.

    Args:
        directory: Durable storage that all hosts share: a path, or a URL that `etils.epath` takes.
        full_every: Steps between full checkpoints, which are ordinary Orbax ones.
        policy: From `perturbax.checkpoint`. With it, patches are saved between full checkpoints,
            and recovery may be approximate.
        patch_every: Steps between patches; by default a 48th of `full_every`.
        keep: How many full checkpoints to keep, each with its patches.
        local_dir: A folder in each host's own memory or SSD, for snapshots.
        snapshot_every: Steps between snapshots.
        tolerate: How many hosts may die at once with nothing lost.
        group_size: The most hosts that share checksums. Each group tolerates `tolerate` deaths.
        timeout: Seconds to wait for another rank before naming it in a `PeerError`.
        allow_nan: Save a state that holds NaN, instead of raising an error.
    """

    def __init__(
        self,
        directory: epath.PathLike,
        *,
        full_every: int,
        policy: Policy | None = None,
        patch_every: int | None = None,
        keep: int = 2,
        local_dir: epath.PathLike | None = None,
        snapshot_every: int = 1,
        tolerate: int = 1,
        group_size: int = 8,
        timeout: float = 600.0,
        allow_nan: bool = False,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise InputError(f"`policy` is {policy!r}. Pass one such as `checkpoint.delta(2)`.")
        if policy is None and patch_every is not None:
            raise InputError("`patch_every` needs a `policy`, such as `checkpoint.delta(2)`.")
        if local_dir is not None and not is_local(local_dir):
            raise InputError(f"`local_dir` is {local_dir}. Use a folder on the host's own disk.")
        if not timeout > 0:
            raise InputError(f"`timeout` is {timeout!r}. Pass a positive number of seconds.")
        self._full_every = whole_number("full_every", full_every)
        default = math.ceil(self._full_every / _PATCHES_PER_CHAIN)
        self._patch_every = whole_number(
            "patch_every", default if patch_every is None else patch_every
        )
        self._snapshot_every = whole_number("snapshot_every", snapshot_every)
        self._tolerate = whole_number("tolerate", tolerate, 0)
        self._group_size = whole_number("group_size", group_size, 2)
        self._has_policy, self._allow_nan = policy is not None, allow_nan
        self._catalog = Catalog(absolute(directory))
        self._peers = Peers(digest(os.fsencode(self._catalog.root)), timeout)
        self._local_dir = None if local_dir is None else os.fspath(absolute(local_dir))
        self._metrics = Metrics()
        self._backgrounds = [Background("durable", self._metrics)]
        keep = whole_number("keep", keep)
        self._durable = Durable(self._catalog, self._peers, policy, keep, self._backgrounds[0])
        self._preemption: Preemption | None = None
        self._staged_step = _worker.staged_step()
        self._restored: int | None = None  # The step of the last `restore`.
        self._last: int | None = None  # The step of the last `save` since then.
        self._serial = 0
        self._ever_approximate = self._should_stop = self._closed = False
        self._superseded: SupersededError | None = None

    @property
    def should_stop(self) -> bool:
        """Whether a preemption notice came, and the last step passed to `save` is durable."""
        return self._should_stop

    @property
    def metrics(self) -> dict[str, float]:
        """This rank's counts, bytes and seconds so far, under fixed keys such as "patch/bytes"."""
        return self._metrics.values.copy()

    def restore(
        self,
        template: PyTree,
        *,
        exact: bool = False,
        step: int | None = None,
        init: Callable[[], PyTree] | None = None,
    ) -> tuple[PyTree, Report]:
        """The newest state within reach, and where it came from. Nothing durable changes.

        Args:
            template: A state like the saved one, of arrays or `ShapeDtypeStruct`s. The result has
                its shardings, which need not be the saved ones.
            exact: Rule out approximate recovery.
            step: Restore this step. Later ones are abandoned once the next save is committed.
            init: Makes the first state if nothing was ever saved. The default is `template`.
        """
        self._check_open()
        self.wait()
        start = time.perf_counter()
        leaves = describe_state(template)
        step = None if step is None else whole_number("step", step, 0)
        request = Request(template, leaves, self._has_policy and not exact, self._patch_every, step)
        with jax.set_mesh(None):
            snapshots, stock = self._snapshots, None
            if snapshots:
                snapshots.prepare(template, leaves)
                stock = snapshots.take_stock(self._catalog.epochs())
            found = recover(self._catalog, self._peers, stock, request)
            state = found.state if found else None
            report = found.report if found else Report(0, "fresh")
            if snapshots and stock and found and found.remains:
                snapshots.prepare(state, describe(state))
                header = _record(report.step, list(report.extras), report.ever_approximate)
                snapshots.adopt(found.remains, stock, state, header)
        if not found:
            state = init() if init else self._first_state(template)
        self._durable.resign()
        self._restored, self._last, self._superseded = report.step, None, None
        self._ever_approximate = report.ever_approximate
        seconds, damage = time.perf_counter() - start, found.damage if found else []
        self._metrics.restored(report, seconds, len(damage), aloud=self._peers.rank == 0)
        if damage:
            message = f"Restored step {report.step} in spite of damage: {'; '.join(damage)}."
            warnings.warn(message, DamageWarning, stacklevel=2)
        return state, report

    def save(self, step: int, state: PyTree, *, extra: Any = None, force: bool = False) -> None:
        """Save what is due at `step`, in the background. On return, `state` may be donated.

        The first call after `restore` saves a full checkpoint, and so does a step before the last
        one, which abandons those after it.

        Args:
            step: The number of steps that `state` has been trained for.
            state: A pytree of arrays and scalars.
            extra: JSON data of this rank, such as its input position: at most 1 MiB.
            force: Save a full checkpoint now.

        Raises:
            StorageError: An earlier write failed. With several ranks, all raise it together, at
                the next step that has something due.
        """
        self._check_open()
        step, last = whole_number("step", step, 0), self._last
        self._preemption = self._preemption or Preemption()
        stopping = self._preemption.reached()
        if last is None or step < last or force or stopping:
            full, patch, snapshot = True, False, True
        else:
            full = step // self._full_every > last // self._full_every
            patch = self._has_policy and step // self._patch_every > last // self._patch_every
            snapshot = step // self._snapshot_every > last // self._snapshot_every
        snapshot = snapshot and self._local_dir is not None
        if full or patch or snapshot:
            start, leaves = time.perf_counter(), describe_state(state)
            with jax.set_mesh(None):
                self._save(step, state, leaves, extra, full=full, patch=patch, snapshot=snapshot)
            self._metrics.paused(step, time.perf_counter() - start)
        elif any(each.error for each in self._backgrounds) and self._peers.size == 1:
            self.wait()
        self._last = step
        if stopping:
            self.wait()
            self._should_stop = True
        if self._staged_step is not None and step >= self._staged_step:
            self._stage_death()

    def wait(self) -> None:
        """Return once all that was saved is written, or raise the error that prevented it."""
        errors = [each.take_error() for each in self._backgrounds]
        if errors[0]:  # Every rank has one too.
            self._durable.end_chain()
        if isinstance(errors[0], SupersededError):
            self._superseded = errors[0]
        if any(errors[1:]) and self._snapshots:
            self._snapshots.forget_last()
        if error := next(filter(None, errors), None):
            raise error

    def close(self) -> None:
        """Wait for the writes, and release threads and memory. Closing twice is harmless."""
        try:
            self.wait()
        finally:
            self._closed = True
            self._durable.end_chain()
            for each in [*self._backgrounds, self._preemption]:
                if each:
                    each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _hosts(self) -> list[str]:
        return self._peers.gather(_worker.host_name(), "join the job")

    @functools.cached_property
    def _snapshots(self) -> Snapshots | None:
        if self._local_dir is None:
            return None
        folder = Folder.of(self._local_dir, _worker.host_name(), self._peers.name)
        _worker.note_snapshots(folder.path)
        self._backgrounds.append(background := Background("snapshots", self._metrics))
        sizes = self._tolerate, self._group_size
        return Snapshots(folder, self._peers, self._hosts, *sizes, background)

    def _save(
        self,
        step: int,
        state: PyTree,
        leaves: tuple[Leaf, ...],
        extra: Any,
        *,
        full: bool,
        patch: bool,
        snapshot: bool,
    ) -> None:
        if self._superseded:
            raise self._superseded
        durable, snapshots = self._durable, self._snapshots if snapshot else None
        values = jax.tree.leaves(state)
        check_alive(leaves, values)
        full = full or (patch and not durable.can_patch(leaves))
        if full:  # Waiting before the copy is what bounds the memory.
            durable.background.wait()
        elif patch:
            durable.wait_for_patch()
        counters = []
        if snapshots:
            snapshots.background.wait()
            counters = snapshots.prepare(state, leaves).counters(values)
        refusal = None if self._allow_nan else refuse_nan(step, leaves, values)
        statuses = self._agree(step, full, extra, counters, refusal)

        follows = step - 1
        if durable.epoch is None:
            durable.claim(step, restored=self._restored is not None)
            follows = follows if self._restored is None else min(follows, self._restored)
        self._serial += 1
        record = _record(step, [status["extra"] for status in statuses], self._ever_approximate)
        if full:
            hosts = list(dict.fromkeys(self._hosts)) if self._snapshots else []
            more = {"follows": follows, "hosts": hosts}
            durable.save_full(self._serial, record | more, state, leaves)
        elif patch:
            durable.save_patch(self._serial, record | {"follows": follows}, state)
        if snapshots and durable.epoch:
            header = record | {"counters": [c for status in statuses for c in status["counters"]]}
            snapshots.take(values, Generation(durable.epoch, self._serial), header)

    def _agree(
        self, step: int, full: bool, extra: Any, counters: list[Any], refusal: str | None
    ) -> list[dict[str, Any]]:
        """Every rank's status, if all can go ahead with the same save. Otherwise all raise."""
        unfit = refuse_extra(extra)
        status = {
            "due": f"step {step}{', in full' if full else ''}",
            "failure": next((str(each.error) for each in self._backgrounds if each.error), None),
            "refusal": refusal or unfit,
            "extra": None if unfit else extra,
            "counters": counters,
        }
        statuses = self._peers.gather(status, "reach the next save")
        for rank, other in enumerate(statuses):
            if other["failure"]:
                if self._snapshots:
                    self._snapshots.forget_last()
                self.wait()
                raise PeerError(f"A write failed on rank {rank}: {other['failure']}")
        for rank, other in enumerate(statuses):
            if other["refusal"]:
                raise InputError(other["refusal"])
            if other["due"] != statuses[0]["due"]:
                raise PeerError(
                    f"Rank 0 is saving {statuses[0]['due']}, but rank {rank} {other['due']}. "
                    "Call `save` with the same step and `force` on every rank."
                )
        return statuses

    def _first_state(self, template: PyTree) -> PyTree:
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(template)):
            raise InputError(
                f"Nothing was saved in {self._catalog.root}, and the template is abstract. Pass "
                "`init=`, a function that makes the first state."
            )
        return template

    def _stage_death(self) -> None:
        self._staged_step = None
        if self._snapshots:
            self._snapshots.background.wait()
        self._peers.barrier("reach the staged failure")
        _worker.die_if_staged()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This Manager is closed. Use it inside its `with` block.")


def _record(step: int, extras: list[Any], ever_approximate: bool) -> dict[str, Any]:
    """What every checkpoint and snapshot says about itself."""
    return {"step": step, "extras": extras, "ever_approximate": ever_approximate}
