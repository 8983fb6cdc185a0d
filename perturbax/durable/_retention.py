"""Which saves stay: a pure function of the history."""

from perturbax.durable._history import History
from perturbax.formats import Name, Record


def choose_kept(history: History, keep: int) -> set[Name]:
    """The full checkpoints and patches that a clean-up must leave.

    Only checkpoints that fall due make others go, so no run of crashes or rollbacks can.
    """
    fulls = history.fulls
    due = [record for record in fulls if record.due][:keep]
    # Those that restarts caused serve until the next falls due, or while there are too few others.
    restarts = [record for record in fulls if not record.due]
    since = sum(not due or record.name > due[0].name for record in restarts)
    roots = due + restarts[: max(min(since, keep), keep - len(due))]
    true = next((record for record in fulls if not record.stamp.ever_approximate), None)
    if true and history.num_due - true.num_due < keep:
        roots.append(true)

    chains, kept = history.chains, {record.name for record in roots}
    kept |= {n for n, chain in chains.items() if chain[0].name in kept and n not in history.aside}
    waiting = [
        chains[name]
        for name, num_due in history.aside.items()
        if name in chains and history.num_due - num_due < keep
    ]
    dropped = _newest_first([chain[0] for chain in waiting if not chain[0].due])[keep:]
    return kept | {r.name for chain in waiting if chain[0].name not in dropped for r in chain}


def _newest_first(records: list[Record]) -> list[Name]:
    return sorted({record.name for record in records}, reverse=True)
