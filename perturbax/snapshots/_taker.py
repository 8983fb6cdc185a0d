"""Taking a snapshot from a capture, in the background.

Each rank writes its shards to a draft and offers them. It then fetches the segments under its
checksums from its team, a slice at a time, and appends their sums.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import IO

import msgspec
import numpy as np
import xxhash

from perturbax.cluster import Fetch, Link, Members, Offer
from perturbax.errors import PeerError, StorageError
from perturbax.formats import (
    Capture,
    Counters,
    Generation,
    GroupMember,
    Name,
    SnapshotHeader,
    frame,
)
from perturbax.layout.boxes import Box, as_bytes
from perturbax.memory import is_in_memory
from perturbax.snapshots._folder import HostFolder, body_of
from perturbax.snapshots._placement import Checksum, Placement, SizedStripe

_NO_DIGEST = "0" * 16
_LARGEST_CARD = 2**26


class _Card(msgspec.Struct):
    """What a rank tells its group, for their headers."""

    member: GroupMember
    counters: Counters


class Taker:
    """One rank's snapshots. All ranks make the same calls, one at a time."""

    def __init__(self, folder: HostFolder, members: Members, link: Link) -> None:
        self.folder, self._members, self._link = folder, members, link
        self._peers = members.peers.fork("snapshots")
        self.begin_after(None)

    def begin_after(self, whole: Generation | None) -> None:
        """Go on from a recovery, whose generation stays until the next is whole."""
        self._whole, self._inherited = whole, self.folder.generations()

    def boxes(self, placement: Placement) -> list[tuple[int, Box]]:
        """The leaf and box of each shard that a capture must have."""
        shards = *placement.offsets(self._peers.rank), *placement.counters(self._peers.rank)
        return [(i, placement.rule.schema.leaves[i].box(n)) for i, n in shards]

    def check_room(self, placement: Placement) -> None:
        """Raise unless this host has room for two generations."""
        needed = 2 * sum(map(placement.body_size, self._members.neighbours))
        where = f"{self.folder.path} on host {self._members.host}"
        try:
            room = self.folder.room()
        except OSError as error:
            raise StorageError(f"Cannot use {where}: {error}. Check `local_dir`.") from error
        if room < needed:
            raise StorageError(
                f"Two generations of snapshots need {needed:,} bytes in {where}, which has room "
                f"for {room:,}. Free some, or choose another `local_dir`."
            )

    def memory(self, placement: Placement) -> int:
        """The host memory that two generations of this rank's would take, beyond those there."""
        if not is_in_memory(self.folder.path):
            return 0
        there = self.folder.used() // len(self._members.neighbours)
        return max(2 * placement.body_size(self._peers.rank) - there, 0)

    def take(
        self, placement: Placement, capture: Capture, generation: Generation, durable: Name | None
    ) -> int:
        """Write this rank's file, and return its size once every rank has written its own."""
        peers, rank = self._peers, self._peers.rank
        ends = self._members, self._link, self.folder.directory
        draft = _Draft(placement, capture, generation, durable, *ends)

        def write_shards() -> None:
            self.folder.remove(functools.partial(self._is_obsolete, generation))
            file = stack.enter_context(self.folder.drafting(generation, rank))
            stack.enter_context(self._link.offering(draft.write_shards(file)))

        def write_checksums() -> None:
            draft.write_checksums()
            self.folder.finish(generation, rank)

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._link.offering(draft.card()))
            peers.together("start a snapshot")
            peers.together("write its snapshot", self._guarded(write_shards))
            peers.together("exchange checksums", self._guarded(write_checksums))
        self._whole = generation
        if generation.retake:  # It has the epoch of the job that saved the state.
            self._inherited.add(generation)
        return draft.size

    def discard(self, epoch: str) -> None:
        """Remove all snapshots of the writer with this `epoch`, and those that it found."""
        self.folder.remove(lambda old: old in self._inherited or old.epoch == epoch)

    def _is_obsolete(self, new: Generation, old: Generation) -> bool:
        # What came after we looked is a newer writer's, and not ours to remove.
        ours = old in self._inherited or old.epoch == new.epoch
        return ours and old not in (self._whole, new)

    def _guarded(self, call: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            try:
                call()
            except OSError as error:
                raise StorageError(
                    f"Could not write a snapshot to {self.folder.path}: {error}. The previous "
                    "one is intact. Make room there, or choose another `local_dir`."
                ) from error

        return run


class _Draft:
    """One file while it is written. Its header comes first, but is filled in last."""

    def __init__(
        self,
        placement: Placement,
        capture: Capture,
        generation: Generation,
        durable: Name | None,
        members: Members,
        link: Link,
        directory: bytes,
    ) -> None:
        self._directory = directory
        self._placement, self._capture, self._link = placement, capture, link
        self._generation, self._durable = generation, durable
        self._rank, self._host = members.peers.rank, members.host
        self._checksums = placement.checksums(self._rank)
        self._digest, self.size = xxhash.xxh3_64(), 0

    def card(self) -> dict[str, Offer]:
        shards = self._placement.counters(self._rank)
        counters = tuple((i, n, self._capture.shard(i, n).tobytes()) for i, n in shards)
        member = GroupMember(self._rank, self._host, self._capture.extra, self._capture.inherited)
        data = msgspec.msgpack.encode(_Card(member, counters))
        data = len(data).to_bytes(8, "little") + data
        return {f"{self._generation}/card": Offer.of(np.frombuffer(data, np.uint8))}

    def write_shards(self, file: IO[bytes]) -> dict[str, Offer]:
        """Returns the coded bytes, to offer."""
        self._file, self._header = file, self._blank_header()
        start = file.write(frame(self._header))
        offsets = self._placement.offsets(self._rank)
        ends = [*list(offsets.values())[1:], self._placement.data_size(self._rank)]
        for (shard, offset), end in zip(offsets.items(), ends, strict=False):
            self._append(data := as_bytes(self._capture.shard(*shard)))
            if padding := end - offset - len(data):
                self._append(np.zeros(padding, np.uint8))
        file.flush()
        coded = body_of(file, start, self._placement.coded_size(self._rank))
        return {f"{self._generation}/coded": coded}

    def write_checksums(self) -> None:
        segments = tuple(map(self._write_checksum, self._checksums))
        digest = self._digest.hexdigest()
        self.size = self._file.tell()
        self._file.seek(0)
        self._file.write(
            frame(msgspec.structs.replace(self._header, segments=segments, digest=digest))
        )
        self._file.flush()

    def _write_checksum(self, checksum: Checksum) -> tuple[str, ...]:
        """Returns the digests of the segments under it."""
        sized, placement = checksum.sized, self._placement
        digests = [xxhash.xxh3_64() for _ in sized.stripe.data]
        sizes = [placement.coded_size(p.host) if p.host >= 0 else 0 for p in sized.stripe.data]
        for start, size in placement.slices(sized):
            rows = np.empty((len(digests), size), np.uint8)
            self._link.fetch(
                Fetch(piece.host, f"{self._generation}/coded", offset, out)
                for piece, row, end in zip(sized.stripe.data, rows, sizes, strict=True)
                for offset, out in segment_slice(sized, piece.number, start, end, row)
            )
            for state, row in zip(digests, rows, strict=True):
                state.update(row.data)
            sums = sized.code.encode(rows.view(np.uint32))
            self._append(as_bytes(sums[checksum.piece.number - len(rows)]))
        return tuple(state.hexdigest() for state in digests)

    def _blank_header(self) -> SnapshotHeader:
        """Of the final length, since every digest is as long as any other."""
        cards = self._fetch_cards()
        counters = {(i, n): data for card in cards for i, n, data in card.counters}
        return SnapshotHeader(
            generation=self._generation,
            rank=self._rank,
            stamp=self._capture.stamp,
            durable=self._durable,
            placement=self._placement.rule,
            members=tuple(card.member for card in cards),
            counters=tuple((i, n, data) for (i, n), data in counters.items()),
            matrices=tuple(matrix_text(each.sized) for each in self._checksums),
            segments=tuple((_NO_DIGEST,) * each.sized.code.num_data for each in self._checksums),
            digest=_NO_DIGEST,
            directory=self._directory,
        )

    def _fetch_cards(self) -> list[_Card]:
        group, key = self._placement.group(self._rank), f"{self._generation}/card"
        sizes = np.empty(len(group), "<u8")
        self._link.fetch(Fetch(r, key, 0, sizes[n : n + 1].view("u1")) for n, r in enumerate(group))
        if sizes.max() > _LARGEST_CARD:
            raise PeerError(
                f"Rank {group[sizes.argmax()]} has over 64 MiB of counters and `extra`."
            )
        data = [np.empty(size, np.uint8) for size in sizes]
        self._link.fetch(Fetch(rank, key, 8, out) for rank, out in zip(group, data, strict=True))
        return [msgspec.msgpack.decode(each.data, type=_Card) for each in data]

    def _append(self, data: np.ndarray) -> None:
        self._digest.update(data.data)
        self._file.write(data.data)


def segment_slice(
    sized: SizedStripe, segment: int, start: int, coded_size: int, out: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Where in a rank's coded bytes to read a slice of a segment, and into what part of `out`.

    The rest of `out` lies past their end, and is zeroed.
    """
    offset = segment * sized.length + start
    size = max(coded_size - offset, 0)
    out[size:] = 0
    if size:
        yield offset, out[:size]


def matrix_text(sized: SizedStripe) -> str:
    """The stripe's matrix of zeros and ones, row after row, in hexadecimal."""
    return np.packbits(sized.code.matrix.astype(bool)).tobytes().hex()
