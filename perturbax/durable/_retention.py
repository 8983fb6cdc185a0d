"""Which saves stay: a function of the history and of `keep`."""

import logging
import reprlib

from orbax.checkpoint.checkpoint_managers import PreservationPolicy

from perturbax.durable._history import History
from perturbax.durable._preservation import find_protected
from perturbax.formats import Name

_log = logging.getLogger("perturbax")

Keep = int | PreservationPolicy | None
_NEWEST = 2  # What stands for a number `keep` in the rules that hold whatever a policy says.


def patience(keep: Keep) -> int:
    """How many checkpoints must fall due before what was set aside may go."""
    return keep if isinstance(keep, int) else _NEWEST


def choose_kept(history: History, keep: Keep) -> set[Name]:
    """The full checkpoints and patches that a clean-up must leave."""
    if isinstance(keep, int):
        kept = _choose_recent(history, keep, keep)
        return kept | _reprieve(history, kept, keep)
    protected, fulls = find_protected(history, keep), history.fulls
    newest = {r.name for r in fulls if r.counts and history.num_counted - r.num_counted < _NEWEST}
    # What cannot be read cannot be judged, and plain Orbax may still load it.
    unread = {*history.listing.names()} - {*history.records, *history.listing.names("pending")}
    unread |= history.orphans
    steps = {record.name.step for record in fulls}
    last = max(steps, default=-1)
    unread = {n for n in unread if not n.is_patch and n.step < last and n.step not in steps}
    patches = _with_patches(history, newest & protected)
    return _choose_recent(history, 1, _NEWEST) | protected | patches | unread


def _reprieve(history: History, kept: set[Name], keep: int) -> set[Name]:
    """What an earlier job's `keep` left stays until a checkpoint falls due. It may be the best."""
    fulls = history.fulls
    if not fulls or fulls[0].counts:
        return set()
    surplus = {record.name for record in fulls if record.counts} - kept
    # A chain that got patches beside a later full checkpoint was spared for that, not by `keep`.
    newest = next(record.name for record in fulls if record.counts) if surplus else fulls[0].name
    spared = {chain[0].name for name, chain in history.chains.items() if name > newest}
    if steps := sorted(name.step for name in surplus - spared):
        _log.warning(
            "With keep=%d, the next full checkpoint that falls due removes the steps %s. To save "
            "them, stop this job and pass keep=None, or the `keep` that the run had.",
            keep,
            reprlib.repr(steps),
        )
    return surplus


def _with_patches(history: History, roots: set[Name]) -> set[Name]:
    chains = history.chains.items()
    return roots | {n for n, chain in chains if chain[0].name in roots and n not in history.aside}


def _choose_recent(history: History, num_due: int, keep: int) -> set[Name]:
    """The newest `num_due` chains that count, and what the manual's other rules add for `keep`.

    Only checkpoints that fall due make others go, so no run of crashes or rollbacks can.
    """
    fulls = history.fulls
    due = [record for record in fulls if record.counts][:num_due]
    # Those that restarts caused serve until the next falls due, or while there are too few others.
    restarts = [record for record in fulls if not record.counts]
    since = sum(not due or record.name > due[0].name for record in restarts)
    roots = due + restarts[: max(min(since, keep), num_due - len(due))]
    true = next((record for record in fulls if not record.stamp.ever_approximate), None)
    if true and history.num_counted - true.num_counted < keep:
        roots.append(true)

    chains, kept = history.chains, _with_patches(history, {record.name for record in roots})
    waiting = [
        chains[name]
        for name, num_counted in history.aside.items()
        if name in chains and history.num_counted - num_counted < keep
    ]
    # A job that rolls back at every start must neither fill the disk nor push out what it left.
    reach: dict[Name, int] = {}
    for chain in (chain for chain in waiting if not chain[0].counts):
        reach[chain[0].name] = max(reach.get(chain[0].name, 0), chain[-1].name.step)
    furthest = sorted(reach, key=lambda name: (-reach[name], name))[:keep]
    dropped = set(sorted(reach)[:-keep]) - set(furthest)
    return kept | {r.name for chain in waiting if chain[0].name not in dropped for r in chain}
