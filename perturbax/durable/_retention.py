"""Which saves stay: a pure function of the history."""

from perturbax.durable._history import History
from perturbax.formats import Name


def choose_kept(history: History, keep: int) -> set[Name]:
    """The full checkpoints and patches that a clean-up must leave.

    Only checkpoints that fall due make others go, so no run of crashes or rollbacks can.
    """
    fulls = history.fulls
    due = [record for record in fulls if record.counts][:keep]
    # Those that restarts caused serve until the next falls due, or while there are too few others.
    restarts = [record for record in fulls if not record.counts]
    since = sum(not due or record.name > due[0].name for record in restarts)
    roots = due + restarts[: max(min(since, keep), keep - len(due))]
    true = next((record for record in fulls if not record.stamp.ever_approximate), None)
    if true and history.num_counted - true.num_counted < keep:
        roots.append(true)

    chains, kept = history.chains, {record.name for record in roots}
    kept |= {n for n, chain in chains.items() if chain[0].name in kept and n not in history.aside}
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
