"""Pruning a run from outside a job: what would go and why, and then deleting it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from perturbax.catalog._catalog import Catalog
from perturbax.catalog._cleanup import Cleaner
from perturbax.catalog._history import History
from perturbax.catalog._inspect import inspect_directory
from perturbax.catalog._origin import check_not_misplaced, find_origin
from perturbax.catalog._retention import Keep, Verdict, judge_saves
from perturbax.cluster import ALONE
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Name
from perturbax.saves import filenames
from perturbax.snapshots import Leftover, list_leftovers
from perturbax.storage import open_store


class Judged(NamedTuple):
    step: int
    kind: str  # "full", "patch", or "other" for a step that the run did not write.
    size: int | None
    verdict: Verdict


@dataclasses.dataclass(frozen=True)
class Pruning:
    """A run as it was found, and the verdict on all that it holds, in the order of the steps."""

    catalog: Catalog
    history: History
    keep: Keep
    saves: Sequence[Judged]

    def carry_out(self, *, take_over: bool) -> None:
        """Become the run's writer, and delete what does not stay.

        Args:
            take_over: Do so even if that may oust a job that is running.

        Raises:
            SupersededError: A job has written to the run since it was found.
        """
        catalog, history, where = self.catalog, self.history, self.catalog.where()
        if all(save.verdict.stays for save in self.saves):
            return
        self._check_sound()
        if not (history.has_ended or take_over):
            raise InputError(
                f"The last job in {where} is not known to have ended, so it may still be running, "
                "and could save no more after this. If it is over, add --take-over."
            )
        epoch = catalog.claim(history.listing)
        cleaner = Cleaner(catalog, ALONE, epoch, self.keep)
        try:
            listing = catalog.check_writer(epoch)
            cleaner.remove(cleaner.find_unfinished(listing, Name(epoch, 0, "full", 0)))
            cleaner.remove(cleaner.find_obsolete(max(history.records), (), thorough=True))
            if left := catalog.check_writer(epoch).names("pending"):
                raise StorageError(f"Could not remove step {left[0].step} from {where}.")
        finally:
            # With this claim gone, a job that has restored and not yet saved can still claim.
            if history.has_ended:
                with contextlib.suppress(OSError):
                    catalog.store.delete(filenames.claim(epoch))

    def _check_sound(self) -> None:
        """What stays is chosen by the records, so the newest checkpoint had better be there."""
        info = inspect_directory(where := self.catalog.where(), quick=True)
        newest = [record.name.step for record in self.history.fulls[:1]]
        if self.history.damage or not newest or newest[0] in info.damaged_steps:
            raise DamageError(
                f"Nothing is deleted from {where}, since an older step may be needed: "
                f"{'; '.join(info.damage) or 'no full checkpoint is left'}. Put the files back, or "
                "let a job restore and save first."
            )


def plan_pruning(directory: str | os.PathLike, keep: Keep) -> Pruning:
    """Judge a run as a Manager with this `keep` would. It changes nothing."""
    origin = find_origin(directory)
    catalog = origin.catalog
    if origin.only:
        raise InputError(f"{directory} is one checkpoint. Pass the directory of its run.")
    history = origin.history()
    if not (history.records or history.plain):
        check_not_misplaced(catalog.store)
    saves = [
        Judged(name.step, _kind(name), history.records[name].size, verdict)
        for name, verdict in judge_saves(history, keep, time.time()).items()
    ]
    if history.records:
        last = max(history.records)
        strays = [name for name in history.strays if name < last]
        unfinished = {*history.listing.names("pending"), *strays} - {*history.listing.names()}
        verdict = Verdict(False, "was not finished")
        saves += [Judged(name.step, _kind(name), None, verdict) for name in sorted(unfinished)]
    verdict = Verdict(True, "was not written by this run")
    saves += [Judged(plain.step, "other", None, verdict) for plain in history.plain]
    return Pruning(catalog, history, keep, sorted(saves, key=lambda save: save.step))


def judge_snapshots(local_dir: str | os.PathLike) -> list[tuple[Leftover, Verdict]]:
    """The verdict on each run's snapshots in a host's `local_dir`."""
    return [(each, _judge_run(each.directory)) for each in list_leftovers(local_dir)]


def _judge_run(directory: str | None) -> Verdict:
    if directory is None:
        return Verdict(True, "does not name its run")
    try:
        store = open_store(directory)
        is_there = Catalog(store).scan().keys or store.read(filenames.BEACON) is not None
    except (OSError, InputError) as error:
        return Verdict(True, f"is of a run that cannot be looked at: {error}")
    return Verdict(bool(is_there), f"is of a run that {'exists' if is_there else 'is gone'}")


def _kind(name: Name) -> str:
    return "patch" if name.is_patch else "full"
