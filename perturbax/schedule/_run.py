"""The state of a run on one rank, what happens to it, and the work that follows. All are values.

A `payload` belongs to the workers, and is only handed on here. It is freed with the last value
that holds it, so these types also say how long each capture lives.
"""

from datetime import timedelta
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from perturbax.bounds.pace import PatchCosts
from perturbax.formats import Name, Reason, Tally

Level = Literal["full", "patch", "snapshot"]
# What takes memory and can be done without. To overlap is to hold two captures at a time.
Extra = Literal["overlap", "patch", "snapshot"]
Interval = int | timedelta | None  # Steps, a time, or automatic.
Samples = dict[str, tuple[float, ...]]  # The last few measurements of each cost.


class Rules(Struct, frozen=True, kw_only=True):
    """What a front has decided, once and for all."""

    intervals: dict[Level, Interval]  # Of each level that is set up.
    is_leader: bool = True  # Whether this is rank 0, whose clock and verdicts count.
    num_ranks: int = 1
    fulls_fall_due: bool = True  # If not, the front forces them, at about their interval.
    mtbf: float = 21600.0
    max_overhead: float = 0.02
    patches: PatchCosts | None = None  # What is expected of the policy.
    may_overlap: bool = True
    snapshots_wear: bool = False  # Whether they go to a disk.


class Mark(NamedTuple):
    """When a level was last saved."""

    step: int
    time: float


class Chain(Struct, frozen=True):
    """A full checkpoint and its patches, committed or in flight."""

    root: Name
    tip: Name  # What the next patch builds on.
    length: int = 0  # In patches.
    is_restored: bool = False  # Whether the policy's references have yet to be set to its tip.
    payload: Any = None  # Of the root, until the references are set to that.


class Call(Struct, frozen=True, kw_only=True):
    """An event: a call of the front's that needs the engine. Calls are answered in order.

    Attributes:
        kind: "wait" is answered once all is written, "settle" once the captures are used up, and
            "sync" at once. With "object", this rank joins a save that others wait in, although it
            has passed it.
        step: Of a save. At the end, the last one that was passed to `save`, if any was.
        previous: The step of the call before.
        metrics: As JSON, if the call has any.
        has_state: At the end: whether the arrays of `step` are alive and unchanged.
        is_clean: At the end: whether the script got there without an error.
    """

    kind: Literal["save", "wait", "settle", "sync", "end", "object"]
    step: int = -1
    previous: int = -1
    force: bool = False
    is_reshaped: bool = False
    metrics: str | None = None
    has_state: bool = True
    is_clean: bool = False
    payload: Any = None


class Status(Struct, frozen=True, kw_only=True, array_like=True):
    """What one rank brings to a meeting."""

    kind: str
    step: int
    force: bool
    goes_back: bool
    is_reshaped: bool
    adds_metrics: bool
    has_state: bool
    is_clean: bool
    is_noticed: bool
    busy: frozenset[Level]  # The levels that could not start without a wait.
    root: Name | None  # Of the newest chain that it knows to take patches.
    captured: int | None  # The step of its newest capture, if that can become a full checkpoint.
    failure: str | None  # Of a write, if the script has not been told.
    fits_chain: bool = True  # Whether its state has the layout of that chain.
    is_suspect: bool = False  # Whether its watched metric is under suspicion.


class Plan(Struct, frozen=True, kw_only=True, tag=True):
    """A verdict: what all ranks are to save.

    Attributes:
        reason: Why a full checkpoint is written; None if none is.
        parent: What a patch builds on; None if none is written.
        follows: The last step of the run so far that stays live.
        rolled_back_from: The step that the run had reached, if steps other than this are abandoned.
        is_break: Whether the state may not descend from the newest save.
        reuses_capture: Whether to write the newest capture, since the state is gone.
        is_final: Whether it is the last of a job that ends cleanly.
        is_suspect: Whether a watched metric is under suspicion on any rank.
    """

    serial: int
    step: int
    reason: Reason | None = None
    parent: Name | None = None
    snapshot: bool = False
    follows: int
    rolled_back_from: int | None = None
    is_break: bool = False
    reuses_capture: bool = False
    is_final: bool = False
    is_suspect: bool = False
    tally: Tally
    figures: dict[str, float] = {}  # Of the automatic intervals.

    @property
    def levels(self) -> list[Level]:
        used: dict[Level, Any] = {"full": self.reason, "patch": self.parent}
        used["snapshot"] = self.snapshot
        return [level for level, is_used in used.items() if is_used]


class Amend(Struct, frozen=True, kw_only=True, tag=True):
    """A verdict: the step has a full checkpoint already, and only its record changes."""

    name: Name
    metrics: str | None = None
    cause: Literal["forced", "notice"] | None = None  # Of the job's end, which is then no failure.
    is_final: bool = False


class Pass(Struct, frozen=True, tag=True):
    """A verdict: there is nothing to save, or saving `is_put_off` for a suspicion."""

    is_put_off: bool = False


class Refuse(Struct, frozen=True, tag=True):
    """A verdict: all ranks raise. Those that are ending meet again instead, if others are not."""

    message: str
    cause: Literal["failure", "mismatch", "leaving"]


Verdict = Plan | Amend | Pass | Refuse


class Work(Struct, frozen=True):
    """A job for one of the levels' workers. All ranks run those of a worker in the same order.

    Attributes:
        kind: "rebase" sets the policy's references to a full checkpoint, "resume" to a restored
            chain, and "encode" makes a patch from them. "clean" removes what is no longer kept,
            and "discard" the snapshots. The others write.
        name: The save that it is for.
        needs: A save that must be committed first. If that fails, so does this job, silently.
        root: Of the chain that a patch is on.
        spared: For "clean": the roots of the chains that patches may still go on.
    """

    kind: Literal[
        "rebase", "resume", "encode", "patch", "full", "amend", "clean", "snapshot", "discard"
    ]
    name: Name
    verdict: Plan | Amend | None = None
    payload: Any = None
    needs: Name | None = None
    root: Name | None = None
    spared: tuple[Name, ...] = ()
    is_started: bool = False

    @property
    def worker(self) -> str:
        return _WORKERS[self.kind]


_WORKERS = {
    **dict.fromkeys(["rebase", "resume", "encode"], "encode"),
    **dict.fromkeys(["full", "amend", "clean"], "full"),
    **dict.fromkeys(["snapshot", "discard"], "snapshot"),
    "patch": "patch",
}


class Bounds(NamedTuple):
    """What lets a call pass without the engine. It is the same on all ranks."""

    first: int = 0  # Nothing is due from this step,
    end: float = 0  # up to the one before this.
    full_step: int | None = None  # The step of the last save, if that was a full checkpoint.


class Run(Struct, frozen=True, kw_only=True):
    """All that one rank knows of its run."""

    rules: Rules

    # What was saved, counting what is in flight:
    serial: int = 0
    step: int | None = None  # Of the last save or restore.
    reached: int = -1  # The last step that the run is known to have got to.
    last: dict[Level, Mark] = {}
    full: Name | None = None  # The last save, if that is a full checkpoint,
    metrics: str | None = None  # and what it was given.
    chain: Chain | None = None  # Where patches go,
    next_chain: Chain | None = None  # until this one's full checkpoint is committed.
    captured: Any = None  # The newest capture, if it can become a full checkpoint.
    is_first: bool = True  # Whether nothing was saved since the start, a restore or a rollback.
    follows: int | None = None  # The next commit is to set aside what lies after this step.
    owed: Reason | None = None  # That of a full checkpoint which a failure calls for.
    lacks_room: bool = False  # For snapshots. Each full checkpoint looks again.
    not_before: float = 0.0  # The time until which a suspicion puts off what goes by the clock.

    # What is going on:
    calls: tuple[Call, ...] = ()
    phase: Literal["idle", "meeting", "room", "capturing", "finishing"] = "idle"  # Of the first.
    verdict: Verdict | None = None
    queue: tuple[Work, ...] = ()
    most_waiting: int = 1  # Patches that may wait in memory for their full checkpoint.
    failed: frozenset[Name] = frozenset()
    error: Any = None  # The first that the script has not been told of.
    summons: Literal["none", "sent", "agreed"] = "none"
    is_noticed: bool = False
    is_stopping: bool = False  # Whether all ranks know of the notice.
    bounds: Bounds = Bounds()

    # What it costs:
    costs: Samples = {}
    tally: Tally = Tally()  # Without the time up since `began`.
    began: float | None = None  # At the first save since a restore.
    restored_at: float | None = None  # If the time until that save is lost.
    progress: Mark | None = None  # The loop's, when it was last looked at.


# Events, besides `Call`:


class Tick(Struct, frozen=True):
    """Time has passed. `progress` is the loop's last call."""

    progress: Mark | None = None


class Noticed(Struct, frozen=True):
    """This process has had SIGTERM."""


class Summoned(Struct, frozen=True):
    """The ranks have agreed on a call at which to meet."""


class Decided(Struct, frozen=True):
    verdict: Verdict
    is_noticed: bool = False  # On any rank.
    without: tuple[Extra, ...] = ()  # What the job gives up from now on.


class Captured(Struct, frozen=True, kw_only=True):
    """All ranks have copied their shards, and found them fit to be saved."""

    epoch: str
    payload: Any
    is_whole: bool = True  # Whether it has all that a full checkpoint needs.
    overlaps: bool = True  # Whether the policy can stay on one chain while the next is begun.
    lacks_room: bool = False
    seconds: float = 0.0
    size: float = 0.0  # The bytes of a rank's state.


class Refused(Struct, frozen=True):
    """A meeting or a capture has failed, on all ranks."""

    error: Any


class Finished(Struct, frozen=True):
    """A worker's job is done. The outcome of a write is the same on all ranks."""

    worker: str
    seconds: float = 0.0
    size: int = 0
    payload: Any = None  # Of "encode": the patch.
    most_waiting: int = 1


class Failed(Struct, frozen=True):
    """A worker's job has failed, on all ranks. Without an `error`, the script need not be told."""

    worker: str
    error: Any = None


class Released(Struct, frozen=True):
    """A recovery needs the memory of the newest capture and of the policy's references."""


class Restored(Struct, frozen=True, kw_only=True):
    """A recovery is over. Nothing was in flight.

    Attributes:
        step: None if nothing was ever saved.
        reached: The step that the run would have gone on from, had no other been asked for.
        full: The newest full checkpoint's step, and the seconds of training since.
        chain: The one that patches may go on.
        tally: The run's, with the failure that led here.
        retake: A snapshot to take of the restored state.
    """

    step: int | None
    reached: int = -1
    full: Mark | None = None
    chain: Chain | None = None
    tally: Tally = Tally()
    counts_as_lost: bool = False  # Whether the time until the next save does.
    lacks_room: bool = False
    retake: Work | None = None


Event = (
    Call
    | Tick
    | Noticed
    | Summoned
    | Decided
    | Captured
    | Refused
    | Finished
    | Failed
    | Released
    | Restored
)


# Jobs, besides `Work`:


class Summon(Struct, frozen=True):
    """Have the ranks agree on a call at which to meet. `Summoned` follows."""


class Meet(Struct, frozen=True):
    """Send `status` to rank 0, which judges by its `run`. `Decided` or `Refused` follows."""

    call: Call
    status: Status
    run: Run


class Take(Struct, frozen=True):
    """Capture the call's state, or else confirm `reused`. `Captured` or `Refused` follows."""

    call: Call
    plan: Plan
    reused: Any = None


class Reply(Struct, frozen=True):
    """Let a call return, or raise `error`."""

    call: Call
    verdict: Verdict | None = None
    error: Any = None
    should_stop: bool = False


Job = Summon | Meet | Take | Reply | Work
