"""The Manager in the shape of Orbax's `training.Checkpointer`: arguments, results and errors."""

import dataclasses
import operator
import os
import time
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import jax
from etils import epath
from orbax.checkpoint import v1
from orbax.checkpoint.logging import step_statistics

from perturbax.counts import whole_number
from perturbax.durable import open_store
from perturbax.durable.deletion import delete_unfinished_plain
from perturbax.errors import InputError, StorageError
from perturbax.layout.leaves import PyTree
from perturbax.runtime.adapter._context import (
    MismatchError,
    active_context,
    check_context,
    inside,
)
from perturbax.runtime.adapter._items import STATE, Contents, as_json, check_names
from perturbax.runtime.adapter._ledger import Rules, Saved
from perturbax.runtime.adapter._plain import read_root_metadata, write_root_metadata
from perturbax.runtime.adapter._response import Response
from perturbax.runtime.adapter._run import Run
from perturbax.runtime.adapter._trees import is_tree

Step = Any  # A number, or Orbax's `CheckpointMetadata`. Where it may be None, that is the latest.


class Checkpointer:
    """Stands in for `orbax.checkpoint.v1.training.Checkpointer`, also in a directory of Orbax's.

    Its methods take the same arguments, and give the same results and kinds of error. What it
    cannot do raises `NotImplementedError`. Make the same calls on every rank.

    Args:
        directory: A path, or a `gs://` or `s3://` URL.
        context: Orbax's `Context`, for `partial_load` and for the handlers that it registers.
        save_decision_policy: Orbax's. It says when a full checkpoint is due.
        preservation_policy: Orbax's. Whatever it says, the newest checkpoint stays.
        step_name_format: Only Orbax's default is supported.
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
        self._context = v1.Context(context or active_context())
        check_context(self._context)
        if step_name_format is not None and step_name_format.build_name(7) != "7":
            raise NotImplementedError(
                "px.Checkpointer names its folders by the step alone. Leave `step_name_format` "
                "out: the run still goes on from the last step that Orbax saved with it."
            )
        root_metadata, self._logger = _as_dictionary(custom_metadata), logger
        self._rules = Rules.of(save_decision_policy, preservation_policy, settings)
        self._store = store = open_store(directory)

        def prepare() -> None:
            if store.can_move:
                os.makedirs(store.root, exist_ok=True)
            if cleanup_tmp_directories:
                delete_unfinished_plain(store)
            if root_metadata is not None:
                write_root_metadata(store, root_metadata)

        self._is_closed = True
        peers = self._open().manager.job.peers
        try:
            peers.lead("prepare the directory", prepare)
        except OSError as error:
            self._close(is_failing=True)
            raise StorageError(f"Cannot write to {store.root}: {error}.") from error

    @property
    def directory(self) -> epath.Path:
        """The root directory. Full checkpoints are in its folder `full`."""
        return epath.Path(self._store.root)

    @property
    def checkpoints(self) -> Sequence[Any]:
        """`CheckpointMetadata` for each checkpoint by step, and for a later step if one is saved.

        It includes a save that is still being written, but not another job's until `reload`.
        """
        return [self._describe(saved) for saved in self._run.ledger.by_step.values()]

    @property
    def latest(self) -> Any:
        """The last of `checkpoints`, or None."""
        saved = next(reversed(self._run.ledger.by_step.values()), None)
        return saved and self._describe(saved)

    def should_save(self, step: Step) -> bool:
        """Whether a checkpoint, a patch or a snapshot is due.

        Args:
            step: A number or a `CheckpointMetadata`.
        """
        step = whole_number("step", _number(step), 0)
        return self._open().plan(step, is_final=False).kind is not None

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
        self, step: Step = None, abstract_state: PyTree = None, *, checkpointable_name: str = STATE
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
        self, step: Step = None, abstract_checkpointables: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The checkpointables of a step, by name.

        Args:
            step: A number or a `CheckpointMetadata`. By default the latest.
            abstract_checkpointables: Those to load; by default all. For a pytree, give one with
                the shapes, dtypes and shardings wanted, or None for dictionaries and lists as they
                were saved. For an iterator, give one that is to be moved to the saved position.
        """
        start, saved, abstract = time.time(), self._find(step), abstract_checkpointables
        context, manager = active_context(self._context), self._open().manager
        check_names({} if abstract is None else abstract)
        with manager.patient(restarts=True):
            if saved.is_plain:
                with inside(context):
                    loaded = v1.load_checkpointables(self.directory / saved.folder, abstract)
            elif contents := Contents.of((found := self._locate(saved)).extras):
                loaded = contents.load(context, abstract, lambda some: manager.read(found, some))
            elif set(abstract or ()) <= {STATE}:  # A Manager saved it.
                template, partial = (abstract or {}).get(STATE), context.pytree.loading.partial_load
                loaded = {STATE: manager.read(found, template, allow_unused=partial)}
            else:
                raise MismatchError(f"A Manager saved step {saved.step}. Load it as {STATE!r}.")
        self._log(
            step_statistics.RestoreStepStatistics,
            step=saved.step,
            checkpoint_manager_start_time=start,
            checkpoint_manager_duration_secs=time.time() - start,
        )
        return loaded

    def load_async(self, step: Step = None, abstract_state: PyTree = None) -> NoReturn:
        """As `load`, in the background. Like Orbax's, it is not implemented."""
        raise NotImplementedError("Loading in the background is not supported. Use `load`.")

    def load_checkpointables_async(
        self, step: Step = None, abstract_checkpointables: dict[str, Any] | None = None
    ) -> NoReturn:
        """As `load_checkpointables`, in the background. Like Orbax's, it is not implemented."""
        self.load_async()

    def metadata(self, step: Step = None) -> Any:
        """`CheckpointMetadata` with the abstract tree of "state", or else of the first pytree.

        Args:
            step: A number or a `CheckpointMetadata`. By default the latest.
        """
        saved = self._find(step)
        if saved.is_plain:
            return self._describe_plain(saved, v1.metadata)
        contents = self._contents(saved)
        if not (names := sorted(contents.descriptions, key=lambda name: (name != STATE, name))):
            raise v1.errors.InvalidLayoutError(f"Step {saved.step} holds no pytree.")
        return self._describe(saved, contents.metadata()[names[0]], contents.custom_metadata or {})

    def checkpointables_metadata(self, step: Step = None) -> Any:
        """`CheckpointMetadata` with an abstract tree for each pytree, and None for all else.

        Args:
            step: A number or a `CheckpointMetadata`. By default the latest.
        """
        saved = self._find(step)
        if saved.is_plain:
            return self._describe_plain(saved, v1.checkpointables_metadata)
        contents = self._contents(saved)
        return self._describe(saved, contents.metadata(), contents.custom_metadata or {})

    def root_metadata(self) -> Any:
        """`RootMetadata`, with the `custom_metadata` that was first given for this directory."""
        custom = read_root_metadata(self._store)
        return v1.training.RootMetadata(directory=self.directory, custom_metadata=custom)

    def delete(
        self, step: Step, *, checkpointable_name: str | None = None, missing_ok: bool = False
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
        if missing_ok and step not in run.ledger.by_step:
            return False
        self._find(step)
        if checkpointable_name is not None:
            raise NotImplementedError(
                "px.Checkpointer deletes only whole steps. `perturbax export --only` copies a part."
            )
        run.delete(step)
        return True

    def delete_async(
        self, step: Step, *, checkpointable_name: str | None = None, missing_ok: bool = False
    ) -> Response:
        """As `delete`. It is over when this returns."""
        was_there = self.delete(
            step, checkpointable_name=checkpointable_name, missing_ok=missing_ok
        )
        return Response(value=was_there)

    def cancel(self, step: Step = None) -> None:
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
        return self._run.is_writing

    def wait(self) -> None:
        """Return once all that was saved is written, or raise the error that prevented it."""
        self._run.wait()

    def close(self) -> None:
        """Wait for the writes. If the last was a patch or a snapshot, save its step in full too."""
        self._close(is_failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(is_failing=kind is not None)

    # Orbax's older names.
    save_pytree, save_pytree_async, pytree_metadata = save, save_async, metadata
    load_pytree, load_pytree_async = load, load_async

    def _open(self) -> Run:
        """Orbax's class can be used after `close`."""
        if self._is_closed:
            run = Run(self._store.root, self._rules)
            try:
                run.reload()
            except BaseException:
                run.close(is_failing=True)
                raise
            self._run, self._is_closed = run, False
        return self._run

    def _close(self, *, is_failing: bool) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._run.close(is_failing=is_failing)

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
        if run.ledger.find_listed(step) and not overwrite:
            raise v1.training.errors.StepAlreadyExistsError(f"Step {step} already exists.")
        if (plan := run.plan(step, force=force, overwrite=overwrite)).kind is None:
            return None
        labels = as_json("metrics", metrics), _as_dictionary(custom)
        response = run.save(plan, step, active_context(self._context), checkpointables, *labels)
        self._log(
            step_statistics.SaveStepStatistics,
            step=step,
            checkpoint_manager_blocking_start_time=start,
            checkpoint_manager_blocking_duration_secs=time.time() - start,
        )
        return response

    def _finish(self, response: Response | None) -> bool:
        if response is not None:
            self.wait()
        return response is not None

    def _find(self, step: Step) -> Saved:
        steps = self._open().ledger.by_step
        number = max(steps, default=None) if step is None else _number(step)
        if number is None or number not in steps:
            what = "No checkpoint was found" if step is None else f"Step {number} was not found"
            raise v1.training.errors.StepNotFoundError(f"{what} in {self._store.root}.")
        return steps[number]

    def _locate(self, saved: Saved) -> Any:
        self._run.wait()
        return self._run.manager.find(saved.step, is_tip=saved is self._run.ledger.tip)

    def _contents(self, saved: Saved) -> Contents:
        if (contents := Contents.of(self._locate(saved).extras)) is None:
            raise NotImplementedError(
                f"A Manager saved step {saved.step}, so it has no metadata of Orbax's kind. "
                "`perturbax inspect --tree` lists its leaves."
            )
        return contents

    def _describe(self, saved: Saved, metadata: Any = None, custom: Any = None) -> Any:
        nanoseconds = int(saved.time.timestamp() * 1e9)
        return v1.training.CheckpointMetadata(
            saved.step,
            self.directory / saved.folder,
            metadata=metadata,
            init_timestamp_nsecs=None if custom is None else nanoseconds,
            commit_timestamp_nsecs=nanoseconds,
            custom_metadata=custom,
            metrics=saved.metrics,
        )

    def _describe_plain(self, saved: Saved, read: Any) -> Any:
        with inside(active_context(self._context)):
            found = read(self.directory / saved.folder)
        return self._describe(saved, found.metadata, found.custom_metadata or {})

    def _log(self, kind: type, **fields: Any) -> None:
        if self._logger is not None:
            self._logger.log_entry(dataclasses.asdict(kind(directory=self._store.root, **fields)))


def _one_tree(name: str, state: PyTree) -> dict[str, PyTree]:
    if not is_tree(state):
        raise InputError("`state` has a leaf that is not an array, a number or a string.")
    return {name: state}


def _number(step: Step) -> int:
    return step.step if isinstance(step, v1.training.CheckpointMetadata) else operator.index(step)


def _as_dictionary(custom_metadata: Any) -> dict[str, Any] | None:
    if not isinstance(found := as_json("custom_metadata", custom_metadata), dict | None):
        raise InputError(f"`custom_metadata` must be a dictionary, not {type(found).__name__}.")
    return found
