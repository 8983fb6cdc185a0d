"""Schemes: who keeps the redundancy, what it costs, and which failures it survives.

The seven are those of Chen et al., "Fault Tolerant High Performance Computing by a Coding
Approach". Hosts `0` to `num_hosts - 1` compute; dedicated holders are numbered after them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from perturbax.codes import _hosts
from perturbax.codes._code import Code, exact, vandermonde
from perturbax.codes._mesh import MeshCoder
from perturbax.codes._plans import TooManyLossesError, as_indices
from perturbax.codes.stripes import Stripes, group_members
from perturbax.counts import whole_number
from perturbax.errors import InputError

PyTree = Any
MakeCode = Callable[[int, int], Code]
MAX_HOSTS = 2**16


@dataclasses.dataclass(frozen=True, repr=False)
class Scheme:
    """A code laid out over hosts. Build one with `mirroring`, `ring`, `checksum` and the like.

    Attributes:
        name: The name of the function that built it.
    """

    name: str
    _stripes: Stripes

    def __repr__(self) -> str:
        held = f"{self.num_holders} holders" if self.num_holders else "rotated"
        return f"{self.name}({self.num_hosts} hosts, {held}, {self.code})"

    @property
    def code(self) -> Code:
        """The code of each stripe."""
        return self._stripes.code

    @property
    def num_hosts(self) -> int:
        """The number of compute hosts."""
        return self._stripes.num_hosts

    @property
    def num_holders(self) -> int:
        """The number of further hosts that only hold redundancy."""
        return self._stripes.num_holders

    @property
    def memory_overhead(self) -> float:
        """Bytes of redundancy per byte of data, over all hosts, when shards are of one size."""
        checksums = len(self._stripes.all) * self.code.num_checksums
        return checksums / (self._stripes.num_segments * self.num_hosts)

    def checksum_bytes(self, shard_bytes: Sequence[int]) -> list[int]:
        """The bytes of redundancy that each host and each holder keeps, under the exact code.

        Args:
            shard_bytes: The size in bytes of each compute host's shard.
        """
        self._require_length("shard_bytes", shard_bytes, self.num_hosts)
        unit = 4 * self.code.num_parts
        sizes = [whole_number("shard_bytes", size, least=0) for size in shard_bytes]
        held = [0] * (self.num_hosts + self.num_holders)
        for stripe in self._stripes.all:
            largest = max(sizes[piece.host] for piece in stripe.data)
            for piece in stripe.checksums:
                held[piece.host] += unit * -(-largest // (unit * self._stripes.num_segments))
        return held

    def survives(self, lost: Iterable[int]) -> bool:
        """Whether every shard can be rebuilt after these hosts fail together.

        Args:
            lost: The indices of the failed hosts. Dedicated holders follow the compute hosts.
        """
        return not self._fatal(self._indices(lost))

    def survival_probability(self, num_failures: int) -> float:
        """The chance that every shard can be rebuilt after a random set of hosts fails.

        Args:
            num_failures: How many fail at once, drawn uniformly from all hosts and holders.
        """
        count = whole_number("num_failures", num_failures, least=0)
        total = self.num_hosts + self.num_holders
        if count > total:
            raise InputError(f"num_failures is {count}, but {self} has only {total} hosts in all.")
        if self.name == "ring":
            ways = total * math.comb(total - count, count) // max(total - count, 1)
            return ways / math.comb(total, count)
        # The coefficient of x^j in a group's polynomial counts its survivable sets of j hosts.
        product = np.ones(1, object)
        for group in self._stripes.groups:
            terms = [math.comb(len(group), j) for j in range(self.code.num_checksums + 1)]
            product = np.convolve(product, np.array(terms, object))[: count + 1]
        return product[count] / math.comb(total, count) if count < len(product) else 0.0

    def encode(self, shards: Sequence[PyTree], *, replicated: PyTree = False) -> list[Any]:
        """Compute what each host, and then each holder, keeps to protect the others.

        This runs in NumPy, in one process; see `on_mesh` for a sharded state.

        Args:
            shards: One pytree for each compute host, all of one structure. Leaves may differ in
                size.
            replicated: A prefix of that structure, true for leaves that are the same on all hosts.
                Each host then contributes only its share of them.
        """
        self._require_length("shards", shards, self.num_hosts)
        return _hosts.encode(self._stripes, shards, replicated)

    def decode(
        self, shards: Sequence[PyTree], checksums: Sequence[Any], lost: Iterable[int]
    ) -> list[PyTree]:
        """Return `shards` with those of the lost hosts rebuilt.

        Encode again afterwards: the checksums that were lost are not rebuilt.

        Args:
            shards: One pytree for each compute host. A lost host's may be `None`.
            checksums: What `encode` returned. A lost host's entry may be `None`.
            lost: The indices of the failed hosts. Dedicated holders follow the compute hosts.
        """
        self._require_length("shards", shards, self.num_hosts)
        self._require_length("checksums", checksums, self.num_hosts + self.num_holders)
        return _hosts.decode(self._stripes, shards, checksums, self._survivable(lost))

    def on_mesh(
        self,
        template: PyTree,
        axis: str | tuple[str, ...],
        *,
        holders: Any = None,
        chunk_bytes: int = 2**22,
    ) -> MeshCoder:
        """An `encode` and a `decode` for a state that is sharded like `template`.

        Args:
            template: Arrays, or `ShapeDtypeStruct`s with shardings, on one mesh.
            axis: The mesh axis or axes along which the hosts lie.
            holders: The devices of the dedicated holders, host by host.
            chunk_bytes: The most that a device puts into one sum over hosts.
        """
        chunk_bytes = whole_number("chunk_bytes", chunk_bytes)
        return MeshCoder(self._stripes, self._survivable, template, axis, holders, chunk_bytes)

    def _indices(self, lost: Iterable[int]) -> frozenset[int]:
        total = self.num_hosts + self.num_holders
        meaning = f"the hosts of {self} are numbered 0 to {total - 1}"
        return frozenset(as_indices(lost, total, meaning))

    def _fatal(self, lost: frozenset[int]) -> list[int]:
        """The lost hosts of the first stripe that has lost too many, if any has."""
        for stripe in self._stripes.all:
            if len(stripe.losses(lost)) > self.code.num_checksums:
                return sorted(lost & {piece.host for piece in stripe.data + stripe.checksums})
        return []

    def _survivable(self, lost: Iterable[int]) -> frozenset[int]:
        lost = self._indices(lost)
        if fatal := self._fatal(lost):
            raise TooManyLossesError(
                f"Hosts {fatal} protect each other, and {self} can rebuild at most "
                f"{self.code.num_checksums} of them. Restore from a checkpoint."
            )
        return lost

    def _require_length(self, name: str, given: Any, length: int) -> None:
        if not isinstance(given, Sequence | np.ndarray) or len(given) != length:
            raise InputError(f"{name} must be a list of {length} entries for {self}, one per host.")


def mirroring(num_hosts: int) -> Scheme:
    """The scheme in which each host's shard is copied to a dedicated holder of its own.

    Args:
        num_hosts: The number of compute hosts.
    """
    return _grouped("mirroring", num_hosts, 1, 1, False, exact)


def ring(num_hosts: int) -> Scheme:
    """The scheme in which each host's shard is copied to the next host.

    Args:
        num_hosts: The number of compute hosts.
    """
    hosts = tuple(range(_host_count(num_hosts, minimum=2)))
    return Scheme("ring", Stripes(exact(1, 1), (hosts,), rotated=True))


def pairs(num_hosts: int) -> Scheme:
    """The scheme in which hosts `2i` and `2i + 1` hold each other's copy.

    Args:
        num_hosts: The number of compute hosts, which must be even.
    """
    if _host_count(num_hosts, minimum=2) % 2:
        raise InputError(f"{num_hosts} hosts cannot be paired. Use `codes.ring` for an odd number.")
    return _grouped("pairs", num_hosts, 2, 1, True, exact)


def checksum(num_hosts: int, *, rotated: bool = False, code: MakeCode = exact) -> Scheme:
    """The scheme that keeps the plain sum of all shards. It survives one failure.

    Args:
        num_hosts: The number of compute hosts.
        rotated: Spread the checksums over the compute hosts, so that no holders are needed.
        code: `codes.exact`, `codes.gaussian`, or a function like them.
    """
    return _grouped("checksum", num_hosts, num_hosts, 1, rotated, _unweighted(code))


def grouped_checksum(
    num_hosts: int, group_size: int, *, rotated: bool = False, code: MakeCode = exact
) -> Scheme:
    """The scheme that keeps a plain sum for each group of hosts, and survives a failure in each.

    Args:
        num_hosts: The number of compute hosts.
        group_size: The most compute hosts in a group. Groups are consecutive and nearly equal.
        rotated: Spread the checksums over the compute hosts, so that no holders are needed.
        code: `codes.exact`, `codes.gaussian`, or a function like them.
    """
    return _grouped("grouped_checksum", num_hosts, group_size, 1, rotated, _unweighted(code))


def weighted_checksum(
    num_hosts: int, num_checksums: int, *, rotated: bool = False, code: MakeCode = exact
) -> Scheme:
    """The scheme that keeps weighted sums of all shards. It survives any `num_checksums` failures.

    Args:
        num_hosts: The number of compute hosts.
        num_checksums: The number of checksums, which is how many hosts may fail at once.
        rotated: Spread the checksums over the compute hosts, so that no holders are needed.
        code: `codes.exact`, `codes.gaussian`, or a function like them.

    >>> scheme = weighted_checksum(4, 2, rotated=True)
    >>> scheme.memory_overhead, scheme.survives([0, 3]), scheme.survival_probability(3)
    (1.0, True, 0.0)
    >>> checksums = scheme.encode([np.arange(size) for size in (3, 1, 2, 4)])
    >>> scheme.decode([None, np.arange(1), np.arange(2), None], checksums, lost=[0, 3])[3]
    array([0, 1, 2, 3])
    """
    return _grouped("weighted_checksum", num_hosts, num_hosts, num_checksums, rotated, code)


def grouped_weighted_checksum(
    num_hosts: int,
    group_size: int,
    num_checksums: int,
    *,
    rotated: bool = False,
    code: MakeCode = exact,
) -> Scheme:
    """The scheme that keeps weighted sums for each group of hosts.

    Args:
        num_hosts: The number of compute hosts.
        group_size: The most compute hosts in a group. Groups are consecutive and near equal.
        num_checksums: The number of checksums of each group, which is how many of its hosts may
            fail at once.
        rotated: Spread the checksums over the compute hosts, so that no holders are needed.
        code: `codes.exact`, `codes.gaussian`, or a function like them.
    """
    name = "grouped_weighted_checksum"
    return _grouped(name, num_hosts, group_size, num_checksums, rotated, code)


def _grouped(
    name: str, num_hosts: int, group_size: int, num_checksums: int, rotated: bool, code: MakeCode
) -> Scheme:
    num_hosts, m = _host_count(num_hosts), whole_number("num_checksums", num_checksums)
    num_groups = -(-num_hosts // whole_number("group_size", group_size))
    groups = [tuple(group_members(i, num_groups, num_hosts)) for i in range(num_groups)]
    if not rotated:
        made = _make(code, len(groups[0]), m)
        holders = num_hosts + np.arange(num_groups * m).reshape(num_groups, m)
        groups = [(*group, *extra) for group, extra in zip(groups, holders.tolist(), strict=True)]
        return Scheme(name, Stripes(made, tuple(groups), rotated=False))
    if (smallest := len(groups[-1])) <= m:
        raise InputError(
            f"Rotating {m} checksums takes at least {m + 1} hosts in every group, but one has "
            f"{smallest}. Use larger groups, fewer checksums, or dedicated holders."
        )
    # A group with one host more takes stripes of the same width, each leaving one host out.
    return Scheme(name, Stripes(_make(code, smallest - m, m), tuple(groups), rotated=True))


def _host_count(num_hosts: int, minimum: int = 1) -> int:
    if whole_number("num_hosts", num_hosts, minimum) > MAX_HOSTS:
        raise InputError(f"A scheme has at most {MAX_HOSTS:,} compute hosts, not {num_hosts:,}.")
    return int(num_hosts)


def _make(code: MakeCode, num_data: int, num_checksums: int) -> Code:
    if not callable(code):
        raise InputError(
            f"code is {code!r}, but the scheme chooses the sizes. Pass a function such as "
            "`codes.gaussian`, or `functools.partial(codes.exact, seed=1)`."
        )
    return code(num_data, num_checksums)


def _unweighted(code: MakeCode) -> MakeCode:
    """The first row of the exact code is a plain sum, and so is that of Vandermonde weights."""
    return lambda k, m: made if (made := _make(code, k, m)).exact else vandermonde(k, m)
