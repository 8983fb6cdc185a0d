"""A job's part in healing a run: noticing divergence, recording a verdict, and skipping batches."""

import bisect
import logging
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from perturbax.catalog import Journal
from perturbax.errors import DIVERGED_STATUS, DivergedError, GivenUpError, StorageError
from perturbax.faults import Health
from perturbax.formats import Incident, LogEntry, Span, Trouble
from perturbax.health import Watch
from perturbax.manager._chronicle import Chronicle
from perturbax.manager._settings import ManagerSettings
from perturbax.recovery import Decision, describe_giving_up, describe_skip

_log = logging.getLogger("perturbax")
_NEVER_ASKS = (
    "Steps {} to {} are to be skipped, but this script never asks. Begin each step with "
    "`if manager.skips(step): continue`, and start the job again."
)
_Epoch = Callable[[], tuple[str, bool] | None]


class Sighting(Struct, array_like=True):
    """What one rank has seen by a meeting."""

    since: int | None = None  # The first step whose metric is under suspicion.
    has_diverged: bool = False
    is_mild: bool = True
    nan: str = ""  # Where the state has any, if it was searched.


def suspect_since(sightings: Sequence[Sighting]) -> int | None:
    return min((x.since for x in sightings if x.since is not None), default=None)


class Healer:
    """One rank's. Only rank 0 judges."""

    def __init__(self, settings: ManagerSettings, journal: Journal) -> None:
        self.watch = settings.watch and Watch(settings.watch)
        self.chronicle = Chronicle(journal, lambda: self.watch and self.watch.trace())
        self._limit, self._journal = settings.max_rollbacks, journal
        self.is_asked = False  # Whether the script has ever called `skips`.
        self.error: DivergedError | None = None  # The last that all ranks met since the recovery.
        self.suspect_since: int | None = None  # On rank 0, as of the last meeting.
        self._window: Span | None = None  # The last trouble's.
        self._firsts: list[int] = []
        self._lasts: list[int] = []
        # As in a `Stamp`. None if the script goes on by its own choice.
        self.verdict: str | None = None
        self._restored, self._searched = -1, range(0)
        self._judged: tuple[int | None, str, bool] | None = None  # The last save, and the outcome.

    def start(self, decision: Decision, *, is_leader: bool) -> None:
        """Go on from a recovery."""
        skips, trouble, stamp = decision.healing.skips, decision.healing.trouble, decision.stamp
        self._firsts, self._lasts = [x for x, _ in skips], [x for _, x in skips]
        self._restored, self.error, self._judged = stamp.step, None, None
        self.suspect_since, self._window = None, trouble and trouble.window
        self.verdict = trouble.token if trouble else ""
        self._searched = trouble.surroundings if trouble else range(0)
        if self.watch:
            trace = self._journal.trace() if is_leader else None
            self.watch.start(stamp.watch, stamp.step, trace, is_exact=decision.exact)
            self.watch.new_data = sorted(x for x in decision.healing.new_data if x > stamp.step)

    def hear(self, error: DivergedError) -> None:
        self.error, self.verdict = error, None

    def skips(self, step: int) -> bool:
        self.is_asked = True
        n = bisect.bisect_right(self._firsts, step)
        return n > 0 and step <= self._lasts[n - 1]

    def check_asked(self, step: int) -> None:
        """Exit if the script has trained on a step that it was to skip."""
        if self.is_asked or not self._firsts:
            return
        for first, last in zip(self._firsts, self._lasts, strict=True):
            if self._restored < last and max(first, self._restored + 1) <= step:
                _log.error(_NEVER_ASKS.format(first, last))
                sys.exit(DIVERGED_STATUS)

    def is_searching(self, step: int) -> bool:
        """Whether this step is near old trouble, so that NaN is to be found at once."""
        return step in self._searched

    def look(self, step: int, search: Callable[[], str], *, is_ending: bool) -> Sighting:
        """At a meeting, once the devices have finished `step`."""
        seen, must_search = Sighting(), self.is_searching(step)
        if watch := self.watch:
            watch.read(wait=not is_ending)
            health, since = watch.verdict
            # Bad data that go on past their window need no patience.
            goes_on = bool(health and self._window and since == self._window[1] + 1)
            has_diverged = health == Health.DIVERGED or (goes_on and watch.is_harsh)
            seen = Sighting(max(since, 0) if health else None, has_diverged, watch.is_mild)
            must_search, watch.has_new_nan = must_search or watch.has_new_nan, False
        return replace(seen, nan=search() if must_search and not is_ending else "")

    def judge(
        self,
        step: int,
        sightings: Sequence[Sighting],
        saved: int | None,
        previous: int,
        epoch: _Epoch,
    ) -> None:
        """Raise if the run has diverged, once the verdict is durable.

        Args:
            saved: The last step that was saved or restored.
            previous: That of the call before.
            epoch: The run's newest writer, and whether that is this job. None if this job has no
                business in the directory.
        """
        nan = next(filter(None, (x.nan for x in sightings)), "")
        if not (nan or any(x.has_diverged for x in sightings)):
            return
        since = suspect_since(sightings)
        if nan:
            cause = f"Step {step} has NaN in {nan}, so it was not saved."
        else:
            assert self.watch is not None
            cause = f"The metric {self.watch.name!r} has been out of bounds since step {since}."
        if since is not None:  # A step's loss is that of the state which the step before left.
            is_mild, suspects = (
                not nan and all(x.is_mild for x in sightings),
                (max(since - 1, 0), since),
            )
            trouble = Trouble(cause=cause, suspects=suspects, back_to=since - 2, is_mild=is_mild)
        else:
            looked = max(saved or 0, previous if self.is_searching(previous) else 0)
            suspects, is_vague = (min(looked + 1, step), step), looked < previous
            trouble = Trouble(cause=cause, suspects=suspects, back_to=step - 1, is_vague=is_vague)
        if self._judged is None or self._judged[0] != saved:
            self._judged = saved, *self._condemn(trouble, step, epoch)
        self._raise(cause, is_nan=bool(nan))

    def _condemn(self, trouble: Trouble, step: int, epoch: _Epoch) -> tuple[str, bool]:
        """Returns what is to happen next, and whether that is the end of the job."""
        try:
            if self._limit is None or (writer := epoch()) is None:
                return "Earlier checkpoints stay: restore one.", False
            trouble = replace(trouble, epoch=writer[0], noticed=step if writer[1] else None)
            trouble = replace(trouble, token=secrets.token_hex(4))
            old = self._journal.intact_healing()
            if self._judged:  # The script has gone on without a rollback, which proves nothing.
                old = replace(old, trouble=None)
            healing = old.after(trouble, self._restored)
            if healing.trouble and healing.trouble.tries > self._limit:  # No more is skipped.
                window = old.trouble.window if old.trouble and healing.trouble.window else None
                healing = replace(old, trouble=replace(healing.trouble, window=window))
            self._journal.write_healing(healing)
        except OSError as error:
            raise StorageError(f"{trouble.cause} That could not be recorded: {error}.") from error
        trouble, where = healing.trouble or trouble, self._journal.store.root
        if trouble.tries > self._limit:
            advice, is_final = describe_giving_up(trouble, self._limit, where), True
        elif healing.new_data != old.new_data:
            first = trouble.suspects[0]
            advice = f"So the data change at step {first}: `restore` goes back, to skip nothing."
            is_final = False
        elif trouble.window and not self.is_asked:
            advice, is_final = f"It has come again. {_NEVER_ASKS.format(*trouble.window)}", True
        elif trouble.window:
            first, last = trouble.window
            advice = (
                f"It has come again: `restore` goes further back, to skip steps {first} to {last}."
            )
            is_final = False
        else:
            advice = (
                f"`restore` goes back to step {max(trouble.back_to, 0)} or before, for a replay."
            )
            is_final = False
        self._record(trouble, step, advice, with_skip=trouble.tries <= self._limit)
        return advice, is_final

    def _record(self, trouble: Trouble, step: int, advice: str, *, with_skip: bool) -> None:
        cause, now = f"{trouble.cause} {advice}", time.time()
        entries = [LogEntry(Incident(time=now, step=step, kind="rollback", cause=cause), "opens")]
        if trouble.window and with_skip:
            entries.append(LogEntry(describe_skip(trouble.window, trouble.cause)))
        self.chronicle.add(entries)

    def _raise(self, cause: str, *, is_nan: bool) -> NoReturn:
        assert self._judged is not None
        _, advice, is_final = self._judged
        message = (
            f"{cause} {advice}" + " Pass allow_nan=True if NaN belongs in this state." * is_nan
        )
        if is_final:
            _log.error("%s", message)  # Python prints nothing for an exit.
        raise (GivenUpError if is_final else DivergedError)(message)
