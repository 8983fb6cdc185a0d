"""Recovering from one generation of snapshots.

Each stripe that misses data is decoded by the rank that has its first checksum, so the work is
spread over the survivors of a group. Every rank then fetches the shards that it wants.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from perturbax.cluster import Fetch, Link, Offer, Peers, fetch_in_runs
from perturbax.formats import Counters, Generation, Wanted, digest
from perturbax.layout.boxes import Box, Pieces, allocate, as_bytes
from perturbax.snapshots._folder import SnapshotFile
from perturbax.snapshots._placement import Checksum, Placement, Shard, SizedStripe, rank_of
from perturbax.snapshots._stock import Servers, Stocktaker
from perturbax.snapshots._taker import matrix_text, segment_slice


class _Segments(NamedTuple):
    """Those of an absent rank, once they are decoded."""

    length: int
    places: dict[int, tuple[int, str]]  # By number: the rank that offers it, and its key.


@dataclasses.dataclass
class Salvage:
    """One rank's part. Ranks in the placement are those of the job that wrote the generation."""

    peers: Peers
    link: Link
    stock: Stocktaker
    generation: Generation
    placement: Placement
    servers: Servers
    counters: Counters
    _keepers: dict[object, int | None] = dataclasses.field(default_factory=dict, init=False)
    _segments: dict[int, _Segments] = dataclasses.field(default_factory=dict, init=False)

    def read(self, wanted: Wanted) -> tuple[list[Pieces], list[list[Box]]] | None:
        """For each leaf, the shards that meet its `wanted` boxes, and those that nobody has.

        All ranks call it. All get None if any file turned out to be damaged, which the next
        stocktaking then leaves out.
        """
        leaves, files = self.placement.rule.schema.leaves, self.stock.files[self.generation]
        pieces: list[Pieces] = [{} for _ in leaves]
        missing: list[list[Box]] = [[] for _ in leaves]
        kept: list[tuple[Shard, int]] = []
        decoded: list[tuple[Shard, int]] = []
        counters = {(i, n): data for i, n, data in self.counters}
        for i, (leaf, boxes) in enumerate(zip(leaves, wanted, strict=True)):
            for n in leaf.touching(boxes):
                if (i, n) in counters:
                    pieces[i][leaf.box(n)] = leaf.view(np.frombuffer(counters[i, n], np.uint8))
                elif (keeper := self._choose_keeper((i, n))) is None:
                    missing[i].append(leaf.box(n))
                else:
                    (decoded if keeper in self.servers.absent else kept).append(((i, n), keeper))

        def room(shard: Shard) -> np.ndarray:
            leaf = leaves[shard[0]]
            values = pieces[shard[0]][leaf.box(shard[1])] = allocate(leaf.shard_shape, leaf.numbers)
            return as_bytes(values)

        with self.link.offering({self._key(rank): file.body for rank, file in files.items()}):
            if not self._all_agree("check its snapshots", self._check_files):
                return None
            # What was decoded is handed out and freed first, so that it adds nothing to the peak.
            parts = (x for shard, rank in decoded for x in self._decoded(shard, rank, room(shard)))
            if self.servers.absent and not self._decode_and_fetch(parts):
                return None
            own = (self._kept(rank, self.placement.offsets(rank)[x], room(x)) for x, rank in kept)
            self.peers.together("fetch its shards", lambda: fetch_in_runs(self.link, own))
        return pieces, missing

    def _decode_and_fetch(self, parts: Iterator[Fetch]) -> bool:
        segments: dict[str, Offer] = {}
        if not self._all_agree("decode lost shards", lambda: self._decode(segments)):
            return False
        with self.link.offering(segments):
            self.peers.together("offer what it decoded")
            self.peers.together("fetch what was decoded", lambda: fetch_in_runs(self.link, parts))
        return True

    def _all_agree(self, purpose: str, work: Callable[[], bool]) -> bool:
        return self.peers.agree(purpose, work, all, (bool, bool))

    def _check_files(self) -> bool:
        files = self.stock.files[self.generation]
        bad = [rank for rank, file in files.items() if not file.is_intact()]
        for rank in bad:
            self.stock.reject(self.generation, rank, "does not match its digest")
        return not bad

    def _choose_keeper(self, shard: Shard) -> int | None:
        """The rank whose file has the shard, or whose coded bytes are decoded for it."""
        key = self.placement.kind(shard[0]), shard[1]
        if key not in self._keepers:  # A search takes longer the more replicas there are.
            self._keepers[key] = self._find_keeper(shard)
        return self._keepers[key]

    def _find_keeper(self, shard: Shard) -> int | None:
        spans, absent, me = self.placement.keepers(shard), self.servers.absent, self.peers.rank
        if spans.size == 1:
            rank = spans.item()
            return rank if rank not in absent or self.placement.can_decode(rank, absent) else None
        for rank in self.stock.files[self.generation]:
            if rank in spans:
                return rank
        # Ranks ask the span that is nearest to them, so no keeper serves more than a few.
        for span in np.roll(spans, -(me * len(spans) // self.peers.size), axis=0):
            if present := [rank for rank in span.tolist() if rank not in absent]:
                return present[me % len(present)]
        return None

    def _decode(self, segments: dict[str, Offer]) -> bool:
        """Decode the stripes that are this rank's into `segments`, and say if they are right."""
        for rank, file in list(self.stock.files[self.generation].items()):
            for n, checksum in enumerate(self.placement.checksums(rank)):
                if problem := self._decode_stripe(file, n, checksum, segments):
                    self.stock.reject(self.generation, rank, problem)
                    return False
        return True

    def _decode_stripe(
        self, file: SnapshotFile, n: int, checksum: Checksum, segments: dict[str, Offer]
    ) -> str | None:
        """Returns what is wrong with the file, whose `n`-th checksum this is, if anything."""
        sized, absent = checksum.sized, self.servers.absent
        lost = [piece.number for piece in sized.pieces() if rank_of(piece) in absent]
        targets = [piece for piece in sized.stripe.data if piece.host in absent]
        if not targets or len(lost) > sized.code.num_checksums:
            return None
        if self._decoder(sized) != file.header.rank:
            return None
        if file.header.matrices[n] != matrix_text(sized):
            return "has checksums that were made with another matrix"
        code, outs = sized.code, [np.empty(sized.length, np.uint8) for _ in targets]
        sources = code.decoding_matrix(lost)[1]
        plan = code.plan(piece.number for piece in sized.pieces() if piece.number not in sources)
        for start, size in self.placement.slices(sized):
            rows = np.empty((code.num_data + code.num_checksums, size), np.uint8)
            self.link.fetch(x for j in sources for x in self._slice(sized, j, start, rows[j]))
            words = rows.view(np.uint32)
            solved = code.decode(words[: code.num_data], words[code.num_data :], plan)
            for piece, out in zip(targets, outs, strict=True):
                out[start : start + size] = as_bytes(solved[piece.number])
        for piece, out in zip(targets, outs, strict=True):
            if digest(out) != file.header.segments[n][piece.number]:
                return f"decodes to shards of rank {piece.host} that do not match their digest"
            segments[self._key(piece.host, piece.number)] = Offer.of(out)
        return None

    def _slice(
        self, sized: SizedStripe, number: int, start: int, out: np.ndarray
    ) -> Iterator[Fetch]:
        """Where to get a slice of one piece of a stripe."""
        piece = sized.pieces()[number]
        rank = rank_of(piece)
        if number < sized.code.num_data:
            size = self.placement.coded_size(rank) if piece.host >= 0 else 0
            places = segment_slice(sized, number, start, size, out)
            yield from (self._kept(rank, offset, part) for offset, part in places)
        else:
            own = self.placement.checksums(rank)
            offset = next(x.offset for x in own if x.sized is sized and x.piece == piece)
            yield self._kept(rank, offset + start, out)

    def _kept(self, rank: int, offset: int, out: np.ndarray) -> Fetch:
        return Fetch(self.servers.of(rank), self._key(rank), offset, out)

    def _decoded(self, shard: Shard, rank: int, out: np.ndarray) -> Iterator[Fetch]:
        """Where to get a shard of an absent rank. It may lie in several of its segments."""
        offset, (length, places) = self.placement.offsets(rank)[shard], self._segments_of(rank)
        while len(out):
            number, start = divmod(offset, length)
            part, out = out[: length - start], out[length - start :]
            yield Fetch(*places[number], start, part)
            offset += len(part)

    def _segments_of(self, rank: int) -> _Segments:
        if rank not in self._segments:
            length, places = 0, {}
            for sized in self.placement.stripes(rank):
                for piece in sized.stripe.data:
                    if piece.host == rank:
                        length, server = sized.length, self.servers.of(self._decoder(sized))
                        places[piece.number] = server, self._key(rank, piece.number)
            self._segments[rank] = _Segments(length, places)
        return self._segments[rank]

    def _decoder(self, sized: SizedStripe) -> int:
        holders = map(rank_of, sized.stripe.checksums)
        return next(rank for rank in holders if rank not in self.servers.absent)

    def _key(self, rank: int, segment: int | None = None) -> str:
        return f"{self.generation}/{rank}" + ("" if segment is None else f"/{segment}")
