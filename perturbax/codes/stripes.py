"""Which host holds which piece of which stripe.

A *stripe* is one use of a code: some data and its checksums, each *piece* on a different host. With
dedicated holders a group of hosts is one stripe. With *rotated* checksums a group has as many
stripes as hosts, each starting one host further on, and every host cuts its data into *segments*,
one for each stripe in which it holds data.

This module only does the bookkeeping, and touches no array. In `Stripes.all` host numbers are mere
labels, so any distinct integers will do, negative ones included.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection
from typing import NamedTuple

from perturbax.codes._code import Code
from perturbax.codes._plans import Plan
from perturbax.counts import whole_number
from perturbax.errors import InputError


class Piece(NamedTuple):
    """A place in a stripe, and where its content is kept."""

    number: int  # As in `lost`: data first, then checksums.
    host: int
    slot: int  # Which of the host's data segments, or which of its checksums.


@dataclasses.dataclass(frozen=True)
class Stripe:
    """One use of a code. A stripe with fewer data pieces than the code counts the rest as zero."""

    data: tuple[Piece, ...]
    checksums: tuple[Piece, ...]

    def losses(self, hosts: Collection[int]) -> tuple[int, ...]:
        """The numbers of the pieces that these hosts keep, as `lost` for the code's methods."""
        return tuple(piece.number for piece in self.data + self.checksums if piece.host in hosts)


@dataclasses.dataclass(frozen=True)
class Stripes:
    """The stripes of a scheme. No host has two pieces of one stripe, and none leaves its group."""

    code: Code
    groups: tuple[tuple[int, ...], ...]  # Each lists its compute hosts, then its holders.
    rotated: bool

    @functools.cached_property
    def all(self) -> tuple[Stripe, ...]:
        """Every stripe, group by group. A host's slots are numbered in this order."""
        data_slots, checksum_slots = collections.Counter(), collections.Counter()

        def pieces(hosts: tuple[int, ...], first: int, slots: collections.Counter) -> tuple:
            placed = tuple(Piece(first + i, host, slots[host]) for i, host in enumerate(hosts))
            slots.update(hosts)
            return placed

        k, m = self.code.num_data, self.code.num_checksums
        members = self.groups
        if self.rotated:
            members = [
                tuple(group[(start + i) % len(group)] for i in range(k + m))
                for group in self.groups
                for start in range(len(group))
            ]
        return tuple(
            Stripe(pieces(hosts[:-m], 0, data_slots), pieces(hosts[-m:], k, checksum_slots))
            for hosts in members
        )

    @property
    def num_segments(self) -> int:
        """The number of equal segments into which a compute host's data is cut."""
        return self.code.num_data if self.rotated else 1

    @property
    def num_slots(self) -> int:
        """The number of checksums on a host that holds any."""
        return self.code.num_checksums if self.rotated else 1

    @property
    def num_holders(self) -> int:
        """The number of dedicated holders."""
        return 0 if self.rotated else len(self.groups) * self.code.num_checksums

    @property
    def num_hosts(self) -> int:
        """The number of compute hosts."""
        return sum(map(len, self.groups)) - self.num_holders

    def damaged(self, lost: Collection[int]) -> list[tuple[Stripe, Plan]]:
        """The stripes that have data on the `lost` hosts, each with the plan that rebuilds it."""
        hit = [stripe for stripe in self.all if any(piece.host in lost for piece in stripe.data)]
        return [(stripe, self.code.plan(stripe.losses(lost))) for stripe in hit]


def group_members(index: int, num_groups: int, num_hosts: int, *, strided: bool = False) -> range:
    """The hosts in group `index`, when hosts `0` to `num_hosts - 1` form `num_groups` groups.

    Groups differ in size by at most one, and the larger come first. With more groups than hosts,
    the last are empty.

    Args:
        strided: Deal the hosts out in turn, so that neighbours fall in different groups. Otherwise
            each group is consecutive, as `numpy.array_split` cuts them.

    >>> [list(group_members(index, 3, 7)) for index in range(3)]
    [[0, 1, 2], [3, 4], [5, 6]]
    >>> [list(group_members(index, 3, 7, strided=True)) for index in range(3)]
    [[0, 3, 6], [1, 4], [2, 5]]
    """
    index, num_groups = whole_number("index", index, 0), whole_number("num_groups", num_groups)
    num_hosts = whole_number("num_hosts", num_hosts, 0)
    if index >= num_groups:
        raise InputError(f"`index` is {index}, but the groups are numbered 0 to {num_groups - 1}.")
    if strided:
        return range(index, num_hosts, num_groups)
    size, num_larger = divmod(num_hosts, num_groups)
    start = index * size + min(index, num_larger)
    return range(start, start + size + (index < num_larger))
