"""Recovering from snapshots: take stock of all hosts, decode what is missing, and hand it out."""

import base64
import dataclasses
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from perturbax.errors import DamageError
from perturbax.layout.boxes import Box, touching
from perturbax.storage._local import Folder, Generation, Snapshot
from perturbax.storage._peers import Peers
from perturbax.storage._placement import Placement, Shard, Stripe
from perturbax.storage._schema import Pieces
from perturbax.storage._seal import as_bytes, digest
from perturbax.storage._snapshot import matrix_text, segment


@dataclasses.dataclass(frozen=True)
class Remains:
    """What is left of a generation. Ranks are those of the job that wrote it, unless they serve."""

    generation: Generation
    header: dict[str, Any]
    placement: Placement
    servers: dict[int, int]  # For each intact file, the rank of this job that has it open.
    segments: dict[int, list[list[str]]]  # For each intact file, digests of its checksums' data.
    files: dict[int, Snapshot]  # Those that this process serves.

    @property
    def lost_hosts(self) -> tuple[str, ...]:
        hosts = self.placement.hosts
        return tuple(dict.fromkeys(h for rank, h in enumerate(hosts) if rank not in self.servers))


@dataclasses.dataclass(frozen=True)
class Stock:
    """The same on every rank, but for the open files."""

    remains: list[Remains]
    damage: list[str]
    tag: str  # A random word that all agree on.


def take_stock(folder: Folder, peers: Peers, hosts: list[str], epochs: Collection[str]) -> Stock:
    """Verify every host's snapshots. Those of `epochs` that the run never had are foreign."""
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[peers.rank]]
    mine: dict[Generation, dict[int, Snapshot]] = {}
    damage = []
    for generation, rank in folder.finished():
        reader = rank if rank in neighbours else neighbours[rank % len(neighbours)]
        if generation.epoch in epochs and reader == peers.rank:
            try:
                snapshot = folder.read(generation, rank)
                mine.setdefault(generation, {})[rank] = snapshot
            except DamageError as error:
                damage.append(f"{error} on host {hosts[peers.rank]}")
            except FileNotFoundError:  # A live writer has replaced it.
                continue
    listing = [
        (dataclasses.astuple(generation), rank, snapshot.header["segments"])
        for generation, files in mine.items()
        for rank, snapshot in files.items()
    ]
    reports = peers.gather((listing, damage, secrets.token_hex(4)), "list its snapshots")
    servers: dict[Generation, dict[int, int]] = {}
    segments: dict[Generation, dict[int, Any]] = {}
    for server, (listing, _, _) in enumerate(reports):
        for fields, rank, digests in listing:
            servers.setdefault(Generation(*fields), {})[rank] = server
            segments.setdefault(Generation(*fields), {})[rank] = digests

    headers = {
        str(generation): next(iter(files.values())).header
        for generation, files in mine.items()
        if min(servers[generation].values()) == peers.rank
    }
    headers = {
        k: v for some in peers.gather(headers, "describe its snapshots") for k, v in some.items()
    }
    remains = []
    for g in sorted(servers, reverse=True):
        header = headers[str(g)]
        placement = Placement.from_json(header["placement"])
        remains.append(Remains(g, header, placement, servers[g], segments[g], mine.get(g, {})))
    return Stock(remains, [line for _, lines, _ in reports for line in lines], reports[0][2])


def salvage(
    remains: Remains, peers: Peers, wanted: Sequence[Sequence[Sequence[Box]]]
) -> tuple[list[Pieces], list[list[Box]], list[str]]:
    """Bring each rank the shards that meet its `wanted[rank][leaf]` boxes.

    Returns:
        For each leaf, this rank's pieces and the boxes that it needs but nobody has; and what
        this rank found wrong, in which case no rank may use its pieces.
    """
    placement = remains.placement
    keepers = dict(placement.shards())
    to_decode, lost = map(set, placement.survey(remains.servers))
    data = {rank: snapshot.body for rank, snapshot in remains.files.items()}
    servers, damage = dict(remains.servers), []
    absent = sorted({keepers[shard][0] for shard in to_decode})
    # Ranks that serve nothing have just replaced the dead, and will want most of their shards.
    idle = [rank for rank in range(peers.size) if rank not in servers.values()] or range(peers.size)
    decoders = {rank: idle[n % len(idle)] for n, rank in enumerate(absent)}
    data |= _decode(remains, peers, decoders, damage)

    pieces: list[Pieces] = [{} for _ in placement.leaves]
    missing: list[list[Box]] = [[] for _ in placement.leaves]
    routes: list[tuple[Shard, int, int, int]] = []  # With its keeper, sender and receiver.
    for i, leaf in enumerate(placement.leaves):
        boxes = leaf.boxes() if placement.keepers[i] is not None else []
        for to in range(peers.size if boxes else 0):
            for box in touching(boxes, wanted[to][i]):
                if (i, box) in lost:
                    missing[i] += [box] if to == peers.rank else []
                    continue
                options = [(rank, servers[rank]) for rank in keepers[i, box] if rank in servers]
                options = options or [(keepers[i, box][0], decoders[keepers[i, box][0]])]
                keeper, sender = next(
                    (o for o in options if o[1] == to), options[to % len(options)]
                )
                routes.append(((i, box), keeper, sender, to))

    def content(index: int) -> np.ndarray:
        shard, keeper, _, _ = routes[index]
        return data[keeper][placement.offsets(keeper)[shard] :][: placement.nbytes(shard)]

    messages = [(sender, to, placement.nbytes(shard)) for shard, _, sender, to in routes]
    for index, values in peers.exchange(messages, content).items():
        i, box = routes[index][0]
        pieces[i][box] = placement.leaves[i].view(values.copy(), box)
    for i, n, text in remains.header["counters"]:
        leaf = placement.leaves[i]
        box = leaf.boxes()[n]
        pieces[i][box] = leaf.view(np.frombuffer(base64.b64decode(text), np.uint8), box)
    return pieces, missing, damage


def _decode(
    remains: Remains, peers: Peers, decoders: dict[int, int], damage: list[str]
) -> dict[int, np.ndarray]:
    """The coded bytes of the absent ranks that this process is the decoder of."""
    placement = remains.placement
    parts: dict[int, dict[int, np.ndarray]] = {
        r: {} for r, d in decoders.items() if d == peers.rank
    }
    # One segment of every absent rank at a time, so that a decoder holds one stripe for each.
    for turn in range(max((len(stripe.data) for stripe in placement.stripes), default=0)):
        jobs = [
            (s, stripe, stripe.data[turn].rank)
            for s, stripe in enumerate(placement.stripes)
            if turn < len(stripe.data)
            if not stripe.data[turn].blank and stripe.data[turn].rank in decoders
        ]
        routes = [
            (s, n, rank)
            for s, stripe, rank in jobs
            for n in stripe.code.decoding_matrix(stripe.lost(remains.servers))[1]
        ]
        messages = []
        for s, n, rank in routes:
            stripe = placement.stripes[s]
            source = (stripe.data + stripe.checksums)[n].rank
            messages.append((remains.servers[source], decoders[rank], stripe.length))
        received = peers.exchange(messages, lambda i, r=routes: _piece(remains, *r[i][:2], damage))
        for s, stripe, rank in jobs:
            if rank in parts:
                pieces = {routes[i][1]: x for i, x in received.items() if routes[i][0] == s}
                parts[rank][turn] = found = _solve(stripe, pieces, turn)
                holder = next(p for p in stripe.checksums if p.rank in remains.servers)
                if digest(found) != remains.segments[holder.rank][holder.index][turn]:
                    damage.append(f"the shards decoded for rank {rank} do not match their digest")
    return {rank: np.concatenate(list(found.values())) for rank, found in parts.items()}


def _piece(remains: Remains, s: int, n: int, damage: list[str]) -> np.ndarray:
    """Piece `n` of stripe `s`, from a file that this process serves."""
    placement = remains.placement
    stripe = placement.stripes[s]
    piece = (stripe.data + stripe.checksums)[n]
    file = remains.files[piece.rank]
    if n < len(stripe.data):
        return segment(file.body[: placement.coded_size(piece.rank)], stripe, n)
    if file.header["matrices"][piece.index] != matrix_text(stripe):
        damage.append(f"the checksums of rank {piece.rank} were made with another matrix")
    earlier = placement.held(piece.rank)[: piece.index]
    start = placement.data_size(piece.rank) + sum(placement.stripes[t].length for t, _ in earlier)
    return file.body[start : start + stripe.length]


def _solve(stripe: Stripe, pieces: dict[int, np.ndarray], n: int) -> np.ndarray:
    k, m = len(stripe.data), len(stripe.checksums)
    stack = np.empty((k + m, stripe.length), np.uint8)
    for place, values in pieces.items():
        stack[place] = values
    words = stack.view(np.uint32)
    unread = [place for place in range(k + m) if place not in pieces]
    return as_bytes(stripe.code.decode(words[:k], words[k:], unread)[n])
