"""Forking: a new run that starts from a step of another."""

import dataclasses
import functools
import os

from msgspec.structs import replace

from perturbax.catalog import Journal, find_origin, start_run
from perturbax.errors import InputError, StorageError
from perturbax.formats import Healing
from perturbax.health import wait_for_dropped
from perturbax.recovery._decision import Report
from perturbax.recovery._load import read_alone, request_to_load, warn_of
from perturbax.recovery._recovery import Saved, WithoutTemplate, reading
from perturbax.saves import Destination, Rewriter, copy_plain
from perturbax.storage import Store


def fork(source: str | os.PathLike, target: str | os.PathLike, step: int | None = None) -> Report:
    """Start a new run from one step of another, with its `extra`, metrics and skips. Call it once.

    The new run owes nothing to the old one, which may be going on meanwhile and does not change.

    Args:
        source: A run or one of its checkpoints, of perturbax or of plain Orbax.
        target: A path or a URL, where there is nothing yet or an empty folder.
        step: Any step that can be restored, even an approximate one; by default the newest exact.

    Returns:
        Where the state came from.

    Raises:
        InputError: There is no such step, or `target` is taken.
        DamageError: No state that was asked for is intact.
    """
    request = dataclasses.replace(request_to_load(step, step is None), is_copy=True)
    wait_for_dropped()
    destination = Destination(target, is_file=False)
    with reading(source):
        origin = find_origin(source)
    store = origin.catalog.store
    if origin.only and origin.only.is_file:
        raise InputError(
            f"{origin.only.where(store)} is a file of weights, and no run. To start from it, call "
            "`px.load` in the `init` that you pass to `restore`."
        )
    destination.check_apart_from(store, is_one=origin.only is not None)
    decision = read_alone(source, request, _Forker(store, destination))
    warn_of(decision)
    return decision.report(0, 1)


@dataclasses.dataclass
class _Forker(WithoutTemplate):
    """Implements `Consumer`."""

    source: Store
    destination: Destination

    def consume(self, saved: Saved) -> None:
        try:
            with self.destination.folder() as target:
                if (healing := replace(saved.decision.healing, trouble=None)) != Healing():
                    Journal(target).write_healing(healing)
                if plain := saved.decision.plain:
                    copy_plain(self.source, plain, target)
                else:
                    self._rewrite(saved, target)
        except OSError as error:
            raise StorageError(
                f"Could not copy {saved.where} to {self.destination.root}: {error}."
            ) from error

    def _rewrite(self, saved: Saved, target: Store) -> None:
        decision = saved.decision
        assert decision.route is not None
        rewriter = Rewriter(self.source, decision.route, saved.schema, saved.read)
        # The old run's failures and times are not the new one's.
        stamp = replace(decision.stamp, tally=None, ever_approximate=decision.is_tainted)
        # It was chosen, and the new run may well have other data.
        stamp = replace(stamp, is_suspect=False, watch=None, verdict=None)
        extras = list(decision.extras_of(range(saved.schema.num_ranks)))
        write = functools.partial(rewriter.write, target, stamp=stamp)
        start_run(target, stamp, extras, rewriter.item_names, write)
        if rewriter.left_out:
            decision.cautions.append(
                f"Step {stamp.step} was a patch, so its items {rewriter.left_out} have no folders "
                "in the fork, and only `px.Checkpointer` loads them. If your trainer opens those "
                "folders itself, fork a full checkpoint."
            )
