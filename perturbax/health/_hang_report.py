"""Where the threads of this process, and the ranks of a hung job, have got to."""

import collections
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

from msgspec import Struct, msgpack

from perturbax.cluster import Members

_MOST_NAMED, _MOST_GROUPS = 4, 6
_ALARM, _SURVEY = "alarm", "survey"


class StuckAt(Struct, frozen=True, array_like=True):
    """Of a rank that has stopped calling its Manager."""

    step: int  # The last that it passed, or -1.
    place: str  # The line of Python that its loop is in.


def describe_step(step: int) -> str:
    return "before its first step" if step < 0 else f"after step {step}"


def place_of(thread: threading.Thread) -> str:
    """Its innermost line. If it is in a Manager, the line that called that."""
    if (top := sys._current_frames().get(thread.ident or 0)) is None:
        return "a thread that has ended"
    frames, method = [frame for frame, _ in traceback.walk_stack(top)], ""
    for inner, outer in itertools.pairwise(frames):
        if inner.f_globals.get("__name__", "").startswith(
            ("perturbax.manager.", "perturbax.checkpointer.")
        ):
            top, method = outer, f"perturbax's `{inner.f_code.co_name}`, from "
    code = top.f_code
    return f"{method}{code.co_name} ({os.path.basename(code.co_filename)}:{top.f_lineno})"


def format_stacks(last: threading.Thread) -> str:
    """Those of all other threads. It opens no source file, since storage may be what hangs."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames, lines = sys._current_frames(), []
    del frames[threading.get_ident()]
    for ident in sorted(frames, key=lambda ident: ident == last.ident):
        lines.append(f"Thread {names.get(ident, ident)} (most recent call last):")
        for frame, line in reversed(list(traceback.walk_stack(frames[ident]))):
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {line}, in {code.co_name}')
    return "\n".join(lines)


class Board:
    """Notes about a hang, kept by the coordinator. If that is frozen, any method may block.

    A rank writes one note and reads two. Only rank 0 reads every rank's.
    """

    def __init__(self, members: Members) -> None:
        self._members, self._peers = members, members.peers.fork("hangs")

    def post(self, position: StuckAt | None) -> None:
        """Say where this rank is stuck, or that it has gone on."""
        self._peers.put(f"rank/{self._peers.rank}", msgpack.encode(position))

    def raise_alarm(self) -> None:
        self._peers.put(_ALARM, str(self._peers.rank).encode())

    def alarm(self) -> int | None:
        """A rank that has given up, if any has."""
        note = self._peers.get(_ALARM)
        return None if note is None else int(note)

    def make_survey(self) -> list[str]:
        """On rank 0: sum up where all ranks are. Returns the hosts that lag behind the others."""
        notes = (self._peers.get(f"rank/{rank}") for rank in range(self._peers.size))
        positions = [msgpack.decode(x, type=StuckAt | None) if x else None for x in notes]
        text = summarise(positions, self._members.host_of)
        self._peers.put(_SURVEY, text.encode())
        first, *others = _group(positions).values()
        return sorted(set(map(self._members.host_of, first))) if others else []

    def survey(self) -> str | None:
        note = self._peers.get(_SURVEY)
        return None if note is None else note.decode()


def summarise(positions: Sequence[StuckAt | None], host_of: Callable[[int], str]) -> str:
    """A few lines, however many ranks there are, with the likeliest culprits first.

    Ranks that wait in a collective have often passed the same step as the one that they wait for.
    So those at one step are told apart by their line of Python, and the fewest come first.
    """
    order = list(groups := _group(positions))
    lines = ["The ranks, those furthest behind first:"]
    for position in order[:_MOST_GROUPS]:
        ranks = groups[position]
        who = ", ".join(f"rank {rank} on {host_of(rank)}" for rank in ranks[:_MOST_NAMED])
        who += f" and {len(ranks) - _MOST_NAMED} more" * (len(ranks) > _MOST_NAMED)
        where = position and f"{describe_step(position.step)}, in {position.place}"
        lines.append(f"  {who}: {where or 'no answer (frozen, dead, or not stuck)'}")
    if rest := sum(len(groups[position]) for position in order[_MOST_GROUPS:]):
        lines.append(f"  and {rest} more, which are no further behind")
    return "\n".join(lines)


def _group(positions: Sequence[StuckAt | None]) -> dict[StuckAt | None, list[int]]:
    groups: dict[StuckAt | None, list[int]] = collections.defaultdict(list)
    for rank, position in enumerate(positions):
        groups[position].append(rank)
    return dict(sorted(groups.items(), key=lambda x: (x[0].step if x[0] else -2, len(x[1]))))
