"""Reads format 1, and turns it into today's types. Nothing else knows its fields."""

import base64
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from perturbax.errors import DamageError
from perturbax.formats._blocks import Coding, StoredBlockMap, StoredGroup, StoredPool
from perturbax.formats._capture import Stamp
from perturbax.formats._fields import Axes, Count, Sizes, require, stays_inside
from perturbax.formats._headers import Generation, GroupMember, PlacementRule, SnapshotHeader
from perturbax.formats._records import File, FullIndex, Name, Record
from perturbax.formats._schema import Holders, Schema, StoredLeaf
from perturbax.formats._seal import body_of, digest, refusing
from perturbax.formats._table import Table

PATCH_FILE = "rank{}/packed/0"  # In a patch's folder: a rank's bytes, without a header.


class _Saved(Struct, kw_only=True):
    format: int
    step: Count
    extras: list[Any]
    ever_approximate: bool

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.step, 0.0, self.ever_approximate)


class _Pool(Struct):
    outer: Axes
    inner: Axes
    sizes: Sizes
    owners: list[Count]
    groups: tuple[StoredGroup, ...]


class _Index(Struct):
    bits: int | None
    everything: bool
    pools: list[_Pool]
    exact: list[tuple[Count, list[Count]]]


class _Record(_Saved, kw_only=True):
    follows: int
    files: dict[str, tuple[Count, str]]
    previous: Count | None = None
    leaves: list[StoredLeaf] = []
    names: list[str | None] = []
    digests: list[list[str]] = []
    hosts: tuple[str, ...] = ()
    plain_steps: tuple[int, ...] = ()
    index: _Index | None = None


class _Placement(Struct):
    hosts: list[str]
    tolerate: Count
    groups: list[list[int]]
    leaves: list[StoredLeaf]
    keepers: list[list[list[Count]] | None]


class _Header(_Saved, kw_only=True):
    name: tuple[str, Count]
    digest: str
    counters: list[tuple[Count, Count, str]]
    placement: _Placement
    segments: tuple[tuple[str, ...], ...]
    matrices: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Full:
    """A full checkpoint, which format 1 described in its record and left to Orbax to lay out."""

    index: FullIndex
    coding: Coding | None  # Of all its patches.
    names: list[str | None]  # Of each leaf, in Orbax.
    digests: list[list[str]]  # Of each leaf's shards.


def is_format_1(sealed: bytes) -> bool:
    """Whether `sealed` is intact and of format 1, whose JSON may hold NaN but always starts so."""
    body = body_of(sealed)
    return body[:12] == b'{"format":1,' and sealed.startswith(digest(body).encode() + b"\n")


def read_record(sealed: bytes, name: Name, names: Sequence[Name], source: object) -> Record:
    """The record of `name`. Its parent is among `names`, or else it has none."""
    old = _decode(sealed, _Record, source)
    with refusing(source):
        require(name.is_patch == (old.previous is not None), "it is of another kind")
        parents = (other for other in names if other[:2] == (name.epoch, old.previous))
        return Record(
            name=name,
            stamp=old.stamp,
            follows=old.follows,
            exact=not name.is_patch,
            num_ranks=len(old.extras),
            size=sum(size for size, _ in old.files.values()),
            extras=tuple(map(json.dumps, old.extras)),
            parent=max(parents, default=None),
            reason="automatic",
            has_keep=True,
            parent_folder="full/",
            hosts=old.hosts,
            plain_steps=old.plain_steps,
            version=1,
        )


def read_files(sealed: bytes, source: object) -> tuple[File, ...]:
    """All the files of a full checkpoint or a patch, from its record."""
    return _files(_decode(sealed, _Record, source), source)


def read_full(sealed: bytes, name: Name, source: object) -> Full:
    """What the record of a full checkpoint says about its contents."""
    old = _decode(sealed, _Record, source)
    with refusing(source):
        for leaf, known_as, digests in zip(old.leaves, old.names, old.digests, strict=True):
            require(len(digests) == leaf.num_shards, "a leaf's shards and digests differ")
            require(stays_inside(known_as or "") or not digests, "it names an array outside it")
        owners = dict(old.index.exact) if old.index else {}
        rows = [[[rank] for rank in owners.get(i, [])] for i in range(len(old.leaves))]
        schema = _schema(old.leaves, rows, len(old.extras))
        blocks = coding = None
        if old.index:
            pools = tuple(
                StoredPool(p.outer, p.inner, p.sizes, Holders.of(np.array(p.owners)), p.groups)
                for p in old.index.pools
            )
            blocks = StoredBlockMap(pools, tuple(i for i, _ in old.index.exact))
            coding = msgspec.convert(old.index, Coding, from_attributes=True)
        chunks = tuple(tuple(max(n, 1) for n in leaf.shard_shape) for leaf in schema.leaves)
        index = FullIndex(name, schema, chunks, blocks, _files(old, source))
    return Full(index, coding, old.names, old.digests)


def read_header(sealed: bytes, generation: Generation, source: object) -> SnapshotHeader:
    """A snapshot's header. Each shard's keepers become its only holders, so it is their turn."""
    old = _decode(sealed, _Header, source)
    placement = old.placement
    with refusing(source):
        require(old.name[0] == str(generation), "it is of another generation")
        numbers = {host: n for n, host in enumerate(dict.fromkeys(placement.hosts))}
        hosts = [numbers[host] for host in placement.hosts]
        firsts = {hosts[max(group[0], ~group[0])] for group in placement.groups}
        rule = PlacementRule(
            _schema(placement.leaves, [rows or [] for rows in placement.keepers], len(hosts)),
            tuple(None if rows is None else 0 for rows in placement.keepers),
            Table.of(np.array(hosts)),
            placement.tolerate,
            num_groups=len(firsts) or len(numbers),
            span=placement.tolerate + 1,
            slice_size=0,
        )
        pairs = enumerate(zip(placement.hosts, old.extras, strict=True))
        return SnapshotHeader(
            generation=generation,
            rank=old.name[1],
            stamp=old.stamp,
            durable=None,
            placement=rule,
            members=tuple(GroupMember(rank, host, json.dumps(x)) for rank, (host, x) in pairs),
            counters=tuple((i, n, base64.b64decode(text)) for i, n, text in old.counters),
            matrices=old.matrices,
            segments=old.segments,
            digest=old.digest,
        )


def _decode(sealed: bytes, kind: Any, source: object) -> Any:
    if not is_format_1(sealed):
        raise DamageError(f"{source} does not match its digest")
    with refusing(source):
        return msgspec.convert(json.loads(bytes(body_of(sealed))), kind)


def _files(old: _Record, source: object) -> tuple[File, ...]:
    with refusing(source):
        require(all(map(stays_inside, old.files)), "it names a file outside its folder")
    return tuple(File(path, *rest) for path, rest in old.files.items())


def _schema(leaves: Sequence[StoredLeaf], ranks: list[list[list[int]]], num_ranks: int) -> Schema:
    """`ranks` lists some for each shard of each leaf, or none if it does not matter who held it."""
    numbers: dict[Holders, int] = {}
    stored = []
    for leaf, rows in zip(leaves, ranks, strict=True):
        count = math.prod(leaf.grid)
        holders = Holders(count, Table((0,), ((count, 0),)))
        if rows:
            width = max(map(len, rows))
            holders = Holders.of(np.array([row + row[:1] * (width - len(row)) for row in rows]))
        number = numbers.setdefault(holders, len(numbers))
        stored.append(msgspec.structs.replace(leaf, holders=number))
    return Schema(num_ranks, tuple(numbers), tuple(stored))
