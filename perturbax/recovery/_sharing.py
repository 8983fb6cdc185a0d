"""Reading each byte from storage once: of the ranks that want it, one reads it and passes it on.

A saved leaf is a regular grid of *units*, the least that its source can read. Every rank works out
the reader of each unit that it wants from the two schemas alone, so none has to be told.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from perturbax.cluster import Fetch, Link, Offer, Peers, fetch_in_runs, host_name, join
from perturbax.errors import InputError, PeerError
from perturbax.formats import Schema, digest
from perturbax.layout.boxes import Box, Pieces, allocate, as_bytes, clip, overlap, within
from perturbax.saves import Units

_log = logging.getLogger("perturbax")
# Ranks read for themselves unless that would read this share of the state again, and so many bytes.
_WORTHWHILE, _LEAST_SAVED = 0.18, 2**19
# What is small and replicated has a reader for every so many ranks, so that none is swamped.
_SMALL, _SPAN = 0.25, 16
_ROUNDS, _LEAST_ROUND = 8, 2**26  # What was read is freed after each round of passing it on.


class _Part(NamedTuple):
    """What one shard of the template needs of one unit."""

    unit: Box
    box: Box
    reader: int


@dataclasses.dataclass
class Sharing:
    """One rank's part in one reading.

    Attributes:
        held: The template, as the devices hold it.
        sources: For its leaves that are read, the index of the saved one.
    """

    rank: int
    held: Schema
    saved: Schema
    units: Units
    sources: Mapping[int, int]

    @functools.cached_property
    def leaves(self) -> list[int]:
        """Those that are passed on: none, unless that pays."""
        again = {
            i: (self._num_readings(i) - 1) * self.saved.leaves[j].nbytes
            for i, j in self.sources.items()
            if self.held.leaves[i].num_shards
        }
        shared = [i for i, size in again.items() if size > 0]
        total = sum(self.saved.leaves[self.sources[i]].nbytes for i in again)
        # A rank's part of a patch is read whole, however little of it is wanted.
        is_worthwhile = sum(again.values()) > max(_WORTHWHILE * total, _LEAST_SAVED)
        return shared if is_worthwhile or self.units.patch_bytes > _LEAST_SAVED else []

    @property
    def signature(self) -> str:
        """Ranks can pass on only if this is the same on all, and not empty."""
        facts = self.held, self.saved, [(i, self.sources[i]) for i in self.leaves]
        return digest(msgspec.msgpack.encode(facts)) if self.leaves else ""

    def to_read(self, i: int) -> list[Box]:
        """The units of leaf `i` that this rank reads."""
        parts = (x for n in self.held.held_by(i, self.rank) for x in self._parts(i, n))
        return sorted({part.unit for part in parts if part.reader == self.rank})

    def pass_on(self, peers: Peers, pieces: list[Pieces]) -> bool:
        """Turn the `pieces` that were read into this rank's shards. False if that failed."""
        try:
            members = join(peers.fork("sharing"), host_name(), "", linked=True)
            with contextlib.closing(Link(members)) as link:
                link.open([(peers.rank + 1) % peers.size])
                for leaves in self._rounds():
                    self._exchange(members.peers, link, leaves, pieces)
        except (PeerError, InputError) as error:
            level = logging.DEBUG if peers.rank else logging.WARNING
            _log.log(level, "Every rank reads its own shards, which is slower. %s", error)
            return False
        return True

    def offers(self, leaves: Sequence[int], pieces: list[Pieces]) -> dict[str, Offer]:
        """For each shard of the template, what this rank has read of it in all `leaves`."""
        streams = collections.defaultdict(list)
        for i in leaves:
            leaf = self.held.leaves[i]
            for unit in sorted(pieces[i]):
                for n in leaf.touching([unit]):
                    part = pieces[i][unit][*within(_meet(unit, leaf.box(n)), unit), ...]
                    streams[self._stream(i, n, unit)].append((i, unit, as_bytes(part)))
        return {_key(*x): _offer([data for *_, data in x[1]]) for x in streams.items()}

    def fetches(
        self, leaves: Sequence[int], shards: dict[int, Pieces], then: list[Callable[[], None]]
    ) -> Iterator[Fetch]:
        """What fills this rank's `shards` of `leaves`, once the calls in `then` have been made."""
        streams = collections.defaultdict(list)
        for i in leaves:
            leaf = self.held.leaves[i]
            for n in self.held.held_by(i, self.rank):
                dtype, outer = self.saved.leaves[self.sources[i]].numbers, leaf.box(n)
                shards[i][outer] = values = allocate(leaf.shard_shape, dtype)
                for unit, box, reader in self._parts(i, n):
                    out = place = values[*within(box, outer), ...]
                    if not place.flags.c_contiguous:
                        out = np.empty(place.shape, dtype)
                        then.append(functools.partial(np.copyto, place, out))
                    streams[reader, self._stream(i, n, unit)].append((i, unit, as_bytes(out)))
        # Each rank begins with its own neighbour, so that not all ask the same one at once.
        for reader, name in sorted(streams, key=lambda x: (x[0] - self.rank) % self.held.num_ranks):
            key, offset = _key(name, streams[reader, name]), 0
            for *_, out in streams[reader, name]:
                yield Fetch(reader, key, offset, out)
                offset += len(out)

    def _exchange(self, peers: Peers, link: Link, leaves: list[int], pieces: list[Pieces]) -> None:
        shards: dict[int, Pieces] = {i: {} for i in leaves}

        def fetch() -> None:
            fetch_in_runs(link, self.fetches(leaves, shards, then := []))
            for call in then:
                call()

        with link.offering(self.offers(leaves, pieces)):
            peers.together("offer what it has read")
            peers.together("fetch what others have read", fetch)
        for i in leaves:
            pieces[i] = shards[i]

    def _rounds(self) -> list[list[int]]:
        sizes = [self.held.leaves[i].shard_nbytes for i in self.leaves]
        length, rounds = max(sum(sizes) // _ROUNDS, _LEAST_ROUND), collections.defaultdict(list)
        for i, start in zip(self.leaves, itertools.accumulate(sizes, initial=0), strict=False):
            rounds[start // length].append(i)
        return list(rounds.values())

    def _stream(self, i: int, n: int, unit: Box) -> str:
        """Whoever fetches from a reader's stream wants all of it."""
        return f"{self.held.leaves[i].holders}/{n}/{self._is_read_by_spans(i, unit)}"

    def _is_read_by_spans(self, i: int, unit: Box) -> bool:
        return self.sources[i] in self._small and len(self.held.leaves[i].touching([unit])) == 1

    def _num_readings(self, i: int) -> float:
        """How often a byte of leaf `i` would be read, on average, if each rank read for itself."""
        leaf, holders = self.held.leaves[i], self.held.holders_of(i)
        count = float(len(holders.ranks(0)))
        sides = zip(leaf.data_shape, leaf.grid, self.units.shapes[self.sources[i]], strict=True)
        for length, parts, unit in sides:
            cuts = np.arange(1, parts) * (length // parts)
            count *= 1 + np.count_nonzero(cuts % unit) / -(-length // unit)
        return count

    def _parts(self, i: int, n: int) -> Iterator[_Part]:
        """Those of shard `n` of leaf `i`, in the order of their units."""
        leaf, shape = self.held.leaves[i], self.units.shapes[self.sources[i]]
        sides = zip(leaf.box(n), shape, strict=True)
        spans = ([(at, at + size) for at in range(a - a % size, b, size)] for (a, b), size in sides)
        for unit in (clip(box, leaf.data_shape) for box in itertools.product(*spans)):
            yield _Part(unit, _meet(unit, leaf.box(n)), self._reader(i, unit))

    def _reader(self, i: int, unit: Box) -> int:
        """A rank that wants `unit`: its writer if possible, who then reads its own files."""
        leaf, j = self.held.leaves[i], self.sources[i]
        shape, touched = self.units.shapes[j], leaf.touching([unit])
        n = touched[0]
        if len(touched) > 1:
            whole = tuple((0, length) for length in leaf.data_shape)
            n = touched[int(self._position(i, unit, shape, whole) * len(touched))]
        holders, writer = self.held.holders_of(i), -1
        ranks, places = holders.ranks(n), self._places(leaf.holders, n)
        if self.saved.num_ranks == self.held.num_ranks:
            writer = self.saved.holders_of(j).rows[self.saved.leaves[j].touching([unit])[0], 0]
        if self._is_read_by_spans(i, unit):
            first = places[self.rank] - places[self.rank] % _SPAN
            return int(writer if first <= places.get(writer, -1) < first + _SPAN else ranks[first])
        if writer in places and self.saved.holders_of(j).rows.shape[1] == 1:
            return int(writer)
        return int(ranks[int(self._position(i, unit, shape, leaf.box(n)) * len(ranks))])

    def _position(self, i: int, unit: Box, shape: tuple[int, ...], outer: Box) -> float:
        """From 0 to below 1: where `unit` is among those of `outer`, then its leaf in the state."""
        number, count = 0, 1
        for (start, _), size, (a, b) in zip(unit, shape, outer, strict=True):
            along = -(-b // size) - a // size
            number, count = number * along + start // size - a // size, count * along
        return (number + self._starts[i]) / count

    @functools.cached_property
    def _starts(self) -> dict[int, float]:
        sizes = [self.held.leaves[i].nbytes for i in self.leaves]
        return dict(zip(self.leaves, np.cumsum([0, *sizes]) / (1 + sum(sizes)), strict=False))

    @functools.cached_property
    def _small(self) -> set[int]:
        """The saved leaves that their replicas did not slice, unless those are much."""
        saved = self.saved
        whole = {j for j in self.sources.values() if len(saved.holders_of(j).ranks(0)) > 1}
        is_small = sum(saved.leaves[j].nbytes for j in whole) <= _SMALL * saved.share
        return whole if is_small else set()

    @functools.cached_property
    def _places(self) -> Callable[[int, int], dict[int, int]]:
        """For a shard with these holders, the place of each rank among its replicas."""
        holders = self.held.holders
        return functools.cache(
            lambda k, n: dict(zip(holders[k].ranks(n).tolist(), itertools.count()))
        )


def _key(stream: str, parts: Sequence[tuple[int, Box, np.ndarray]]) -> str:
    """It names the contents, so ranks that differ about those get nothing, not the wrong bytes."""
    return f"shared/{stream}/{digest(msgspec.msgpack.encode([x[:2] for x in parts]))}"


def _meet(unit: Box, shard: Box) -> Box:
    return overlap(unit, shard) or ()


def _offer(arrays: list[np.ndarray]) -> Offer:
    """The bytes of `arrays`, end to end."""
    starts = list(itertools.accumulate(map(len, arrays), initial=0))

    def read(offset: int, out: np.ndarray) -> None:
        n = bisect.bisect_right(starts, offset) - 1
        while len(out):
            part = arrays[n][offset - starts[n] :][: len(out)]
            out[: len(part)] = part
            out, offset, n = out[len(part) :], offset + len(part), n + 1

    return Offer(starts[-1], read)
