"""The keepers' decisions, as pure functions: who may go on, in which seats, and when to stop."""

import signal
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from perturbax.errors import DIVERGED_STATUS
from perturbax.launch._messages import Failure, Roll, Rolls, Tally

STOPPED_STATUS = 75  # Of a script that has saved and is not done.
STOP_STATUSES = STOPPED_STATUS, 128 + signal.SIGTERM  # What SIGTERM makes of a child.
MOST_REPEATS = 3
_SUSPECT_STRIKES = 2  # A host with so many is the last to get a seat.
_MOST_SUCCESSORS = 16


class Candidate(NamedTuple):
    """A process that could take a seat."""

    number: int
    host: str
    rank: int | None  # In the last start.


def has_quorum(
    rolls: Rolls, present: Mapping[int, int | None], count: int, *, may_found: bool
) -> bool:
    """Whether these processes may be the job. No two groups that share no process both may.

    They need a majority of every roll that may be in force. A replacement does not count for its
    predecessor, whose later votes it does not know. If all processes are present, no other group
    can exist.

    Args:
        present: By each one's number, the serial of the first roll that it accepted, if any.
        count: The number of processes that the scheduler starts.
        may_found: Whether a job that has never started has waited long enough for all of them.
    """

    def is_majority(roll: Roll) -> bool:
        voters = [n for n, since in present.items() if since is not None and since <= roll.serial]
        return 2 * sum(number in roll for number in voters) > len(roll)

    if len(present) == count:
        return True
    if rolls.adopted is None and not (may_found and 2 * len(present) > count):
        return False
    return all(map(is_majority, rolls.all))


def largest_size(sizes: Iterable[int], num_present: int) -> int:
    """The size that so many processes train with, or 0."""
    return max((size for size in sizes if size <= num_present), default=0)


def choose_seats(
    candidates: Collection[Candidate], size: int, last_size: int, strikes: Mapping[str, int]
) -> list[int]:
    """The number of the process for each rank.

    Survivors keep their ranks, since they hold the snapshots. Suspect hosts come last, but one that
    has a seat loses it only alone, so that the checksums can make up for its snapshots.
    """

    def suspicion(host: str) -> int:
        return strikes.get(host, 0) if strikes.get(host, 0) >= _SUSPECT_STRIKES else 0

    seated = [x for x in candidates if x.rank is not None]
    must_choose = len(seated) > size
    worst = max((x.host for x in seated), key=suspicion) if 0 < len(seated) == last_size else None

    def order(x: Candidate) -> tuple[int, bool, int, int]:
        if x.rank is None:
            return suspicion(x.host), True, strikes.get(x.host, 0), x.number
        may_yield = must_choose or x.host == worst
        return suspicion(x.host) if may_yield else 0, False, 0, x.rank

    chosen = sorted(candidates, key=order)[:size]
    kept = {x.rank: x.number for x in chosen if x.rank is not None and x.rank < size}
    others = iter(sorted({x.number for x in chosen} - set(kept.values())))
    return [kept[rank] if rank in kept else next(others) for rank in range(size)]


def choose_successors(addresses: Sequence[str]) -> tuple[str, ...]:
    """A few of them, evenly spread, since neighbours tend to fail together."""
    return tuple(addresses[:: len(addresses) // _MOST_SUCCESSORS + 1])


def seconds_before_growing(size: int, larger: int, start_seconds: float, strikes: int) -> float:
    """How long there must have been processes for the `larger` size before the job takes it.

    By then, staying small has cost as much as growing will, which is taken to be a start and as
    long again for the save. So processes that come and go cost at most twice what they must. Each
    of the `strikes` of a newcomer's host adds that time again.
    """
    return 2 * start_seconds * larger / (larger - size) * (1 + strikes)


def count_failure(tally: Tally, failure: Failure) -> Tally:
    if failure.is_planned:
        return msgspec.structs.replace(tally, number=tally.number + 1)
    repeats = 0
    if failure.symptom:
        repeats = tally.repeats + 1 if failure.symptom == tally.symptom else 1
    strikes = dict(tally.strikes)
    if failure.host:
        strikes[failure.host] = strikes.get(failure.host, 0) + 1
    return Tally(tally.number + 1, tally.restarts + 1, failure.symptom, repeats, strikes)


def count_bad_hosts(tally: Tally, hosts: Iterable[str]) -> Tally:
    """One bad replica makes a host suspect."""
    added = {host: tally.strikes.get(host, 0) + _SUSPECT_STRIKES for host in hosts}
    return msgspec.structs.replace(tally, strikes=tally.strikes | added)


def reason_to_end(tally: Tally, failure: Failure, limit: int) -> str | None:
    """Why the job is not to restart after a `failure` that `tally` has counted."""
    if failure.status == DIVERGED_STATUS:
        return "The training has diverged, and a restart would not help."
    if failure.is_superseded:
        return "A restart would take the run from the newer job."
    if tally.repeats >= MOST_REPEATS:
        return f"That happened {tally.repeats} times in a row, so a restart would not help."
    if tally.restarts > limit:
        return f"The limit of {limit} on restarts in place is reached."
    return None
