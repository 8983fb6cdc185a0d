"""How the replicas of a shard share the work of saving it: each takes a *slice*.

A state is saved as if it were split that much further, so every level sees shards that one rank
holds. Leaves of one shape and sharding are sliced alike, which keeps a parameter and its optimizer
leaves on the same rank.
"""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from perturbax.formats._schema import Holders, Schema, StoredLeaf
from perturbax.layout.blocks import Slicing

# As parts of a rank's share. The smallest replicated leaves stay whole while they add up to the
# first, since a slice of each would cost more requests than it saves. The others are handed out in
# portions of the second. So no rank has much more than 1 + 1/6 + 1/20 of its share.
_UNSLICED, _PORTION = 1 / 6, 1 / 20
_LEAST_UNSLICED = 2**16  # Bytes.
_LARGEST_FACTOR, _SHORT = 61, 1024  # Of a slice's side, so that it divides into chunks.


class Shares(NamedTuple):
    """A state as it is saved."""

    schema: Schema
    slicings: dict[str, Slicing]  # By the path of each leaf that is sliced.


def share_out(held: Schema) -> Shares:
    """Slice the leaves that several ranks hold. All ranks come to the same result."""
    replicas = functools.cache(lambda n: distinct_replicas(held.holders[n].rows))
    alike = collections.defaultdict(list)
    for i, leaf in enumerate(held.leaves):
        if leaf.num_shards and not leaf.is_counter and replicas(leaf.holders).shape[1] > 1:
            alike[leaf.data_shape, leaf.grid, leaf.holders].append(i)

    def held_bytes(some: list[int]) -> int:
        """By one rank."""
        most = np.bincount(replicas(held.leaves[some[0]].holders).ravel()).max()
        return int(most) * sum(held.leaves[i].shard_nbytes for i in some)

    kinds = sorted((held_bytes(some), some) for some in alike.values())
    totals = np.cumsum([size for size, _ in kinds])
    num_whole = np.searchsorted(totals, max(_UNSLICED * held.share, _LEAST_UNSLICED), "right")
    leaves, slicings = list(held.leaves), {}
    numbers = {holders: n for n, holders in enumerate(held.holders)}
    loads = np.zeros(held.num_ranks)
    for size, some in reversed(kinds[num_whole:]):
        leaf = held.leaves[some[0]]
        ranks = replicas(leaf.holders)
        parts, shape = _choose_parts(leaf, ranks.shape[1], size / (_PORTION * held.share))
        count = math.prod(parts)
        first = count * int(loads[ranks].reshape(len(ranks), -1, count).max((0, 2)).argmin())
        owners = ranks[:, first : first + count]
        loads[owners] += size / count
        order = np.arange(2 * len(parts)).reshape(2, -1).T.ravel()
        holders = Holders.of(owners.reshape(*leaf.grid, *parts).transpose(order).reshape(-1, 1))
        grid = tuple(map(int.__mul__, leaf.grid, parts))
        padded = tuple(map(int.__mul__, grid, shape))
        fields = {"grid": grid, "padded_shape": () if padded == leaf.data_shape else padded}
        for i in some:
            number = numbers.setdefault(holders, len(numbers))
            leaves[i] = replace(leaves[i], holders=number, **fields)
            slicings[leaves[i].path] = Slicing(leaf.grid, parts, shape, first)
    if not slicings:
        return Shares(held, {})
    return Shares(replace(held, holders=tuple(numbers), leaves=tuple(leaves)), slicings)


def distinct_replicas(ranks: np.ndarray) -> np.ndarray:
    """`[shards, replicas]` of ranks, without the replicas that lie on the same ranks as others."""
    if ranks.shape[1] == 1:
        return ranks
    return ranks[:, np.sort(np.unique(ranks, axis=1, return_index=True)[1])]


def _choose_parts(
    leaf: StoredLeaf, num_replicas: int, wanted: float
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The fewest slices that are `wanted`, or else the smallest: their grid and their shape."""
    options = []
    for count in _divisors(num_replicas):
        if found := _split(leaf.shard_shape, leaf.grid, count):
            options.append(found)
            if count >= wanted:
                break
    return min(options, key=lambda found: math.prod(found[1]))


@functools.lru_cache(maxsize=2**14)
def _split(
    shard: tuple[int, ...], grid: tuple[int, ...], count: int
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """`count` equal slices with little padding, cut along the first dimensions if that is possible.

    Only a dimension that the devices do not split can be padded.
    """
    if not shard:
        return ((), ()) if count == 1 else None
    options, length = [], shard[0]
    for parts in reversed(_divisors(count)):
        fits = length % parts == 0 or (grid[0] == 1 and parts <= length)
        if fits and (rest := _split(shard[1:], grid[1:], count // parts)):
            side = -(-length // parts)
            while parts > 1 and grid[0] == 1 and not _divides_well(side):
                side += 1
            options.append(((parts, *rest[0]), (side, *rest[1])))
    least = min((math.prod(shape) for _, shape in options), default=0)
    return next((x for x in options if math.prod(x[1]) <= least * 1.01), None)


def _divides_well(length: int) -> bool:
    for factor in range(2, _LARGEST_FACTOR + 1):
        while length > _SHORT and length % factor == 0:
            length //= factor
    return length <= _SHORT


@functools.cache
def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
