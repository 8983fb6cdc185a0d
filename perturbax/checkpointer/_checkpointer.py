"""Orbax's `training.Checkpointer`: its arguments, results and errors."""

import dataclasses
import functools
import inspect
import json
import logging
import operator
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, Self, cast

import jax
from etils import epath
from orbax.checkpoint import v1
from orbax.checkpoint.logging import step_statistics

from perturbax.catalog import delete_unfinished_plain
from perturbax.checkpointer._items import STATE, Contents, as_json, check_names
from perturbax.checkpointer._listing import Step
from perturbax.checkpointer._options import (
    Policies,
    active_context,
    checked_context,
    find_unsupported,
)
from perturbax.checkpointer._run import OpenRun
from perturbax.checkpointer._trees import MismatchError, is_tree
from perturbax.counts import whole_number
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import DEFAULT_ITEM
from perturbax.layout.leaves import PyTree
from perturbax.manager import is_clean_exit
from perturbax.saves import filenames
from perturbax.storage import open_store

AnyStep = Any  # A number, or Orbax's `CheckpointMetadata`. None stands for the latest.
_log = logging.getLogger("perturbax")
_ROOT_METADATA = "metadata/_ROOT_METADATA"
_OrbaxCheckpointer = v1.training.Checkpointer  # A script may put our class under that name.
_ORBAX_ARGUMENTS = frozenset(inspect.signature(_OrbaxCheckpointer).parameters)


class Response:
    """Orbax's `AsyncResponse`. Without a write to wait for, it is complete."""

    def __init__(self, written: Future[None] | None = None, value: bool = True) -> None:
        self._written, self._value = written, value

    def result(self, timeout: float | None = None) -> bool:
        """Wait for the write, and raise its error, or `TimeoutError` after `timeout` seconds."""
        if self._written:
            self._written.result(timeout)
        return self._value

    def on_complete(self, callback: Callable[[bool], None]) -> None:
        """Call `callback` with the result, unless the write fails."""

        def call() -> None:
            if not (self._written and self._written.exception()):
                callback(self._value)

        if self._written is None or self._written.done():
            call()
        else:  # Not on the engine's thread, for which the callback might wait.
            threading.Thread(target=call, name="perturbax-callback").start()


def _older_name(name: str) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(f"Use `{name}` instead.", DeprecationWarning, stacklevel=2)
        return getattr(self, name)(*args, **kwargs)

    call.__name__, call.__doc__ = name, f"Orbax's older name for `{name}`."
    return call


class Checkpointer:
    """Stands in for `orbax.checkpoint.v1.training.Checkpointer`, also in a directory of Orbax's.

    Its methods take the same arguments, and give the same results and kinds of error. What it
    cannot do raises `NotImplementedError`. Make the same calls on every rank.

    If `context` or `step_name_format` has an option that only Orbax can follow, the constructor
    logs that and returns an instance of Orbax's class. With `settings`, that is an error.

    Args:
        directory: A path, or a `gs://` or `s3://` URL.
        context: Orbax's `Context`, for `partial_load`, `timeout_secs` and its handlers.
        save_decision_policy: Orbax's. It says when a full checkpoint is due.
        preservation_policy: Orbax's. With `full_every`, `policy` or `local_dir`, the newest
            checkpoint stays whatever it says.
        step_name_format: Orbax's.
        custom_metadata: JSON data about the whole run, for `root_metadata`.
        cleanup_tmp_directories: Remove what plain Orbax left unfinished.
        lightweight_initialize: Has no effect.
        logger: Orbax's. It gets the step and the duration of each save and load.
        **settings: A `Manager`'s. With `policy` or `local_dir`, steps between the full checkpoints
            are saved too, and `latest` is the newest step that can be recovered.
    """

    def __init__(
        self,
        directory: str | os.PathLike,
        *,
        context: Any = None,
        save_decision_policy: Any = None,
        preservation_policy: Any = None,
        step_name_format: Any = None,
        custom_metadata: Any = None,
        cleanup_tmp_directories: bool = False,
        lightweight_initialize: bool = False,
        logger: Any = None,
        **settings: Any,
    ) -> None:
        if options := find_unsupported(context, step_name_format):
            ours = f"`{'`, `'.join(settings)}`" if settings else "a subclass"
            raise InputError(
                f"Only Orbax's own class can follow {options}, and that does not go with {ours}. "
                "Leave out one or the other."
            )
        self._context = checked_context(context or active_context())
        root_metadata, self._logger = _as_dictionary(custom_metadata), logger
        seconds = self._context.asynchronous.timeout_secs
        if seconds not in (None, v1.options.AsyncOptions().timeout_secs):
            settings.setdefault("timeout", seconds)
        self._policies = Policies.of(save_decision_policy, preservation_policy, settings)
        self._store = store = open_store(directory)
        self._root = epath.Path(store.root)

        def prepare() -> None:
            if store.can_move:
                os.makedirs(store.root, exist_ok=True)
            if cleanup_tmp_directories:
                delete_unfinished_plain(store)
            if root_metadata is not None and store.read(_ROOT_METADATA, 0, 1) is None:
                body = {"internal_metadata": {}, "custom_metadata": root_metadata}
                store.write(_ROOT_METADATA, json.dumps(body).encode(), replace=False)

        self._is_closed = True
        peers = self._open().engine.job.peers
        try:
            peers.lead("prepare the directory", prepare)
        except OSError as error:
            self._close(error)
            raise StorageError(f"Cannot write to {store.root}: {error}.") from error

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        is_for_orbax = cls is Checkpointer and kwargs.keys() <= _ORBAX_ARGUMENTS
        options = find_unsupported(kwargs.get("context"), kwargs.get("step_name_format"))
        if not (options and is_for_orbax):
            return super().__new__(cls)
        _log.warning(
            "perturbax does not support %s, so Orbax's own class saves this run. Its steps have no "
            "digests, and SIGTERM and a second writer are handled as in Orbax.",
            options,
        )
        return cast(Self, _OrbaxCheckpointer(*args, **kwargs))

    functools.update_wrapper(__new__, __init__, assigned=())  # For the class's signature.

    @property
    def directory(self) -> epath.Path:
        """The root directory.

        Trainers look into `directory / str(step)` for their iterator's files. If the job goes on
        from a patch or a snapshot, that leads to a temporary folder which has them.
        """
        found = self._run.unpack_latest()
        if found is None:
            return self._root
        return _redirecting(self._root, self._root / str(found[0]), epath.Path(found[1]))

    @property
    def checkpoints(self) -> Sequence[Any]:
        """`CheckpointMetadata` for each checkpoint by step, and for a later step if one is saved.

        It includes a save that is still being written, but not another job's until `reload`.
        """
        return [self._describe(saved) for saved in self._run.steps.by_number.values()]

    @property
    def latest(self) -> Any:
        """The last of `checkpoints`, or None."""
        saved = next(reversed(self._run.steps.by_number.values()), None)
        return saved and self._describe(saved)

    def should_save(self, step: AnyStep) -> bool:
        """Whether a checkpoint, a patch or a snapshot is due.

        Args:
            step: A number or a `CheckpointMetadata`.
        """
        step = whole_number("step", _number(step), 0)
        return self._open().find_due(step) is not None

    def save(
        self,
        step: int,
        state: PyTree,
        *,
        checkpointable_name: str = STATE,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> bool:
        """As `save_async`, but it waits. Returns whether anything was saved."""
        items = _one_tree(checkpointable_name, state)
        return self._finish(self._save(step, items, force, overwrite, metrics, custom_metadata))

    def save_async(
        self,
        step: int,
        state: PyTree,
        *,
        checkpointable_name: str = STATE,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> Response | None:
        """As `save_checkpointables_async`, for one pytree of arrays, numbers and strings.

        Args:
            state: The pytree.
            checkpointable_name: The name under which it is saved.
        """
        items = _one_tree(checkpointable_name, state)
        return self._save(step, items, force, overwrite, metrics, custom_metadata)

    def save_checkpointables(
        self,
        step: int,
        checkpointables: dict[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> bool:
        """As `save_checkpointables_async`, but it waits. Returns whether anything was saved."""
        response = self._save(step, checkpointables, force, overwrite, metrics, custom_metadata)
        return self._finish(response)

    def save_checkpointables_async(
        self,
        step: int,
        checkpointables: dict[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> Response | None:
        """Save what is due at `step`, in the background. On return, arrays may be donated.

        Args:
            step: The number of steps done.
            checkpointables: By name: pytrees, and up to 1 MiB of what Orbax has other handlers
                for, such as Grain's iterators.
            force: Save a full checkpoint, whatever the policy and the latest step are.
            overwrite: Replace this step's checkpoint, instead of raising an error.
            metrics: JSON data for the preservation policy.
            custom_metadata: A dictionary of JSON data about this step.

        Returns:
            None if nothing is due. Otherwise a response, whose `result()` waits for the write.
        """
        return self._save(step, checkpointables, force, overwrite, metrics, custom_metadata)

    def load(
        self,
        step: AnyStep = None,
        abstract_state: PyTree = None,
        *,
        checkpointable_name: str = STATE,
    ) -> PyTree:
        """As `load_checkpointables`, for one pytree.

        Args:
            abstract_state: A pytree with the shapes, dtypes and shardings wanted, or None.
            checkpointable_name: The name under which it was saved.
        """
        for leaf in jax.tree.leaves(abstract_state):
            if not (
                is_tree(leaf) or hasattr(leaf, "shape") or isinstance(leaf, type) or leaf is ...
            ):
                raise TypeError(f"`abstract_state` has a leaf of type {type(leaf).__name__}.")
        name = checkpointable_name
        return self.load_checkpointables(step, {name: abstract_state})[name]

    def load_checkpointables(
        self, step: AnyStep = None, abstract_checkpointables: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The checkpointables of a step, by name.

        Args:
            step: A number or a `CheckpointMetadata`. By default the latest.
            abstract_checkpointables: Those to load; by default all. For a pytree, give one with
                the shapes, dtypes and shardings wanted, or None for dictionaries and lists as they
                were saved. For an iterator, give one that is to be moved to the saved position.
        """
        start, saved, abstract = time.time(), self._find(step), abstract_checkpointables
        context, watchdog = active_context(self._context), self._run.engine.watchdog
        check_names({} if abstract is None else abstract)
        with watchdog.patient():
            read = self._load_plain if saved.is_plain else self._load_own
            loaded = read(saved, context, abstract)
            watchdog.restart()  # The loop may compile again.
        self._log(
            step_statistics.RestoreStepStatistics,
            step=saved.step,
            checkpoint_manager_start_time=start,
            checkpoint_manager_duration_secs=time.time() - start,
        )
        return loaded

    def load_async(self, step: AnyStep = None, abstract_state: PyTree = None) -> NoReturn:
        """As `load`, in the background. Like Orbax's, it is not implemented."""
        raise NotImplementedError("Loading in the background is not supported. Use `load`.")

    def load_checkpointables_async(
        self, step: AnyStep = None, abstract_checkpointables: dict[str, Any] | None = None
    ) -> NoReturn:
        """As `load_checkpointables`, in the background. Like Orbax's, it is not implemented."""
        self.load_async()

    def metadata(self, step: AnyStep = None) -> Any:
        """`CheckpointMetadata` with the abstract tree of "state", or else of the first pytree.

        Args:
            step: A number or a `CheckpointMetadata`. By default the latest.
        """
        saved = self._find(step)
        if (contents := self._contents(saved)) is None:
            return self._describe_by_orbax(saved, v1.metadata)
        if not (trees := contents.abstract_trees()):
            raise v1.errors.InvalidLayoutError(f"Step {saved.step} holds no pytree.")
        tree = trees[STATE if STATE in trees else min(trees)]
        return self._describe(saved, tree, contents.custom_metadata or {})

    def checkpointables_metadata(self, step: AnyStep = None) -> Any:
        """`CheckpointMetadata` with an abstract tree for each pytree, and what other handlers say.

        Args:
            step: A number or a `CheckpointMetadata`. By default the latest.
        """
        saved = self._find(step)
        if (contents := self._contents(saved)) is not None:
            metadata = contents.metadata(active_context(self._context))
            return self._describe(saved, metadata, contents.custom_metadata or {})
        if not self._is_bare_tree(saved):
            return self._describe_by_orbax(saved, v1.checkpointables_metadata)
        found = self._describe_by_orbax(saved, v1.metadata)
        return self._describe(saved, {STATE: found.metadata}, found.custom_metadata)

    def root_metadata(self) -> Any:
        """`RootMetadata`, with the `custom_metadata` that was first given for this directory."""
        try:
            body = json.loads(self._store.read(_ROOT_METADATA) or b"{}")
            custom = body.get("custom_metadata") or {}
        except (ValueError, AttributeError) as error:
            where = self._root / _ROOT_METADATA
            raise DamageError(f"{where} cannot be read: {error}. Delete it.") from None
        return v1.training.RootMetadata(directory=self._root, custom_metadata=custom)

    def delete(
        self, step: AnyStep, *, checkpointable_name: str | None = None, missing_ok: bool = False
    ) -> bool:
        """Remove a step, and what builds on it. False if it is missing.

        If the step is a patch or a snapshot, all since the last full checkpoint are removed.

        Args:
            step: A number or a `CheckpointMetadata`.
            checkpointable_name: Must be None, since only whole steps are deleted.
            missing_ok: Return False for a missing step, instead of raising an error.
        """
        if step is None or isinstance(step, bool):
            raise TypeError(f"`step` is {step}. Say which step to delete.")
        step, run = whole_number("step", _number(step), 0), self._open()
        if missing_ok and step not in run.steps.by_number:
            return False
        self._find(step)
        if checkpointable_name is not None:
            raise NotImplementedError(
                "px.Checkpointer deletes only whole steps. `perturbax export --only` copies a part."
            )
        run.delete(step)
        return True

    def delete_async(
        self, step: AnyStep, *, checkpointable_name: str | None = None, missing_ok: bool = False
    ) -> Response:
        """As `delete`. It is over when this returns."""
        was_there = self.delete(
            step, checkpointable_name=checkpointable_name, missing_ok=missing_ok
        )
        return Response(value=was_there)

    def cancel(self, step: AnyStep = None) -> None:
        """Delete `step`, if it is given and exists. A write that has begun is finished first.

        Args:
            step: A number or a `CheckpointMetadata`, or None to delete nothing.
        """
        self.wait()
        if step is not None:
            self.delete(step, missing_ok=True)

    def reload(self) -> None:
        """Look at the directory again, for what another job has saved or removed."""
        self._open().reload()

    def is_saving_in_progress(self) -> bool:
        """Whether a checkpoint, a patch or a snapshot is being written."""
        return self._run.engine.is_writing()

    def wait(self) -> None:
        """Return once all that was saved is written, or raise the error that prevented it."""
        self._run.wait()

    def close(self) -> None:
        """Wait for the writes. If the last was a patch or a snapshot, save its step in full too."""
        self._close(sys.exc_info()[1], may_raise=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None = None, *_: object) -> None:
        self._close(error)

    save_pytree, save_pytree_async = _older_name("save"), _older_name("save_async")
    load_pytree, load_pytree_async = _older_name("load"), _older_name("load_async")
    pytree_metadata = _older_name("metadata")

    def _open(self) -> OpenRun:
        """Orbax's class can be used after `close`."""
        if self._is_closed:
            run = OpenRun(self._store, self._policies)
            try:
                run.reload()
            except BaseException:
                run.close(is_clean=False)
                raise
            self._run, self._is_closed = run, False
        return self._run

    def _close(self, error: BaseException | None, *, may_raise: bool = False) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._run.close(is_clean=is_clean_exit(error), may_raise=may_raise)

    def _save(
        self,
        step: int,
        checkpointables: Any,
        force: bool,
        overwrite: bool,
        metrics: Any,
        custom: Any,
    ) -> Response | None:
        start, step, run = time.time(), whole_number("step", step, 0), self._open()
        check_names(checkpointables)
        if not checkpointables:
            raise InputError("There are no checkpointables to save. Pass at least one.")
        if run.steps.has_checkpoint(step) and not overwrite:
            raise v1.training.errors.StepAlreadyExistsError(f"Step {step} already exists.")
        if (due := "checkpoint" if force else run.find_due(step, overwrite=overwrite)) is None:
            return None
        new, context = Step.now(step, as_json("metrics", metrics)), active_context(self._context)
        if (
            written := run.save(due, new, context, checkpointables, _as_dictionary(custom))
        ) is None:
            return None
        self._log(
            step_statistics.SaveStepStatistics,
            step=step,
            checkpoint_manager_blocking_start_time=start,
            checkpoint_manager_blocking_duration_secs=time.time() - start,
        )
        return Response(written)

    def _finish(self, response: Response | None) -> bool:
        if response is not None:
            self.wait()
        return response is not None

    def _find(self, step: AnyStep) -> Step:
        steps = self._open().steps.by_number
        number = max(steps, default=None) if step is None else _number(step)
        if number is None or number not in steps:
            what = "No checkpoint was found" if step is None else f"Step {number} was not found"
            raise v1.training.errors.StepNotFoundError(f"{what} in {self._store.root}.")
        return steps[number]

    def _load_own(self, saved: Step, context: Any, abstract: Any) -> dict[str, Any]:
        run = self._run
        if contents := Contents.of((found := run.locate(saved)).extras):
            return contents.load(context, abstract, lambda some: run.read(found, some))
        # A Manager saved it. Orbax's class knows its item by another name than it looks for.
        (name, template), *others = (abstract or {STATE: None}).items()
        if others or name not in (STATE, DEFAULT_ITEM):
            raise MismatchError(f"A Manager saved step {saved.step}. Load it as {STATE!r}.")
        return {name: run.read(found, template, allow_unused=context.pytree.loading.partial_load)}

    def _load_plain(self, saved: Step, context: Any, abstract: Any) -> dict[str, Any]:
        path = self._root / saved.folder
        with context:
            if not self._is_bare_tree(saved):
                return v1.load_checkpointables(path, abstract)
            if set(abstract or ()) - {STATE}:
                raise MismatchError(f"{path} holds one pytree. Load it as {STATE!r}.")
            return {STATE: v1.load(path, (abstract or {}).get(STATE), checkpointable_name=None)}

    def _is_bare_tree(self, saved: Step) -> bool:
        """Whether it has no items, as when Flax or Brax wrote it."""
        return self._store.read(saved.folder + filenames.TREE, 0, 1) is not None

    def _contents(self, saved: Step) -> Contents | None:
        """None unless a `Checkpointer` of ours saved it."""
        return None if saved.is_plain else Contents.of(self._run.locate(saved).extras)

    def _describe(self, saved: Step, metadata: Any = None, custom: Any = None) -> Any:
        nanoseconds = int(saved.time.timestamp() * 1e9)
        return v1.training.CheckpointMetadata(
            saved.step,
            self._root / saved.folder,
            metadata=metadata,
            init_timestamp_nsecs=None if custom is None else nanoseconds,
            commit_timestamp_nsecs=nanoseconds,
            custom_metadata=custom,
            metrics=saved.metrics,
        )

    def _describe_by_orbax(self, saved: Step, read: Any) -> Any:
        if not saved.folder:
            raise NotImplementedError(
                f"Step {saved.step} is a Manager's patch or snapshot, so it has no metadata of "
                "Orbax's kind. `perturbax inspect --tree` lists its leaves."
            )
        with active_context(self._context):
            found = read(self._root / saved.folder)
        return self._describe(saved, found.metadata, found.custom_metadata or {})

    def _log(self, kind: type, **fields: Any) -> None:
        if self._logger is not None:
            self._logger.log_entry(dataclasses.asdict(kind(directory=self._store.root, **fields)))


def _redirecting(root: epath.Path, source: epath.Path, target: epath.Path) -> epath.Path:
    """A path like `root`, from which `/` leads to `target` in place of `source`."""
    kind: Any = type(root)

    class Redirecting(kind):
        def __truediv__(self, other: Any) -> epath.Path:
            path = kind(self) / other
            return target / path.relative_to(source) if path.is_relative_to(source) else path

    return Redirecting(root)


def _one_tree(name: str, state: PyTree) -> dict[str, PyTree]:
    if not is_tree(state):
        raise InputError("`state` has a leaf that is not an array, a number or a string.")
    return {name: state}


def _number(step: AnyStep) -> int:
    return step.step if isinstance(step, v1.training.CheckpointMetadata) else operator.index(step)


def _as_dictionary(custom_metadata: Any) -> dict[str, Any] | None:
    if not isinstance(found := as_json("custom_metadata", custom_metadata), dict | None):
        raise InputError(f"`custom_metadata` must be a dictionary, not {type(found).__name__}.")
    return found
