"""Rank 0's judgement of replicas that differ: which copy to save, and what to tell the user."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from perturbax.health._checksums import Family
from perturbax.layout.leaves import Leaf

_MOST_DONORS, _MOST_NAMED = 8, 3


class Ballot(Struct, array_like=True):
    """Copies of one shard of a family's leaves that one rank holds, and that are all alike."""

    family: int
    shard: int
    replicas: list[int]
    sums: bytes  # A `uint64` for each leaf.


class Choice(Struct, array_like=True):
    """The copy to save of one shard of one leaf."""

    leaf: int
    shard: int
    checksum: int
    donors: list[int]  # Ranks that are to offer it. None are, if every holder has it already.


class Outcome(Struct, array_like=True):
    choices: list[Choice]
    account: str  # For the user.
    undecided: list[int]  # The leaves of which some shard has no majority.
    bad_hosts: list[str]  # Those with a copy that a majority contradicts.


def vote(
    ballots: Iterable[Ballot],
    families: Sequence[Family],
    leaves: Sequence[Leaf],
    host_of: Callable[[int], str],
) -> Outcome:
    """The commonest copy of each shard is chosen; of equally common ones, the first replica's."""
    choices, sentences, undecided, bad_ranks = [], {}, set(), set()
    for family, shard, leaf, sums in _disputes(ballots, families):
        _, firsts, counts = np.unique(sums, return_index=True, return_counts=True)
        chosen = int(firsts[counts == counts.max()].min())
        is_good, ranks = sums == sums[chosen], family.ranks[shard]
        num_lacking = len(np.setdiff1d(ranks, ranks[is_good]))
        donors = np.unique(ranks[is_good])[: min(num_lacking, _MOST_DONORS)]
        choices.append(Choice(leaf, shard, int(sums[chosen]), donors.tolist()))
        if 2 * counts.max() > len(sums):
            bad_ranks.update(ranks[~is_good].tolist())
        else:
            undecided.add(leaf)
        if leaf not in sentences and len(sentences) < _MOST_NAMED:
            sentences[leaf] = _describe(leaves[leaf], family, shard, is_good, host_of)
    more = len({choice.leaf for choice in choices}) - len(sentences)
    account = " ".join(sentences.values()) + (f" Other leaves that differ: {more}." if more else "")
    return Outcome(choices, account, sorted(undecided), sorted(set(map(host_of, bad_ranks))))


def _disputes(
    ballots: Iterable[Ballot], families: Sequence[Family]
) -> Iterator[tuple[Family, int, int, np.ndarray]]:
    """Each shard and leaf whose copies differ, with the checksum of every replica."""
    camps: dict[tuple[int, int], dict[bytes, list[int]]] = collections.defaultdict(dict)
    for ballot in ballots:
        camps[ballot.family, ballot.shard].setdefault(ballot.sums, []).extend(ballot.replicas)
    for (number, shard), replicas in sorted(camps.items()):
        family, table = families[number], np.stack([np.frombuffer(x, np.uint64) for x in replicas])
        camp_of = np.zeros(family.ranks.shape[1], int)
        for camp, members in enumerate(replicas.values()):
            camp_of[members] = camp
        for column in np.flatnonzero((table != table[0]).any(axis=0)):
            yield family, shard, family.leaves[column], table[camp_of, column]


def _describe(
    leaf: Leaf, family: Family, shard: int, is_good: np.ndarray, host_of: Callable[[int], str]
) -> str:
    def name(replicas: np.ndarray) -> str:
        devices, ranks = family.devices[shard], family.ranks[shard]
        names = []
        for k in replicas[:_MOST_NAMED]:
            rank = f"rank {ranks[k]} on {host_of(ranks[k])}"
            names.append(rank if devices[k] is None else f"device {devices[k].id} ({rank})")
        if rest := len(replicas) - len(names):
            names.append(f"{rest} more")
        return " and ".join(names)

    good, odd = np.flatnonzero(is_good), np.flatnonzero(~is_good)
    if len(good) > len(odd):
        return f"state{leaf.path} differs on {name(odd)} from the other {len(good)} replicas."
    return (
        f"state{leaf.path} has no majority among its {len(is_good)} replicas: the copy on "
        f"{name(good[:1])} differs from that on {name(odd)}."
    )
