"""What a record and a snapshot's header must look like.

A digest shows that a file is as it was written, not that it makes sense. Nothing is allocated,
looped over or opened on a file's word until it has passed here. The work is linear in its length.
"""

import base64
import contextlib
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypedDict

import jax.numpy as jnp
import msgspec

from perturbax.errors import DamageError
from perturbax.storage._placement import Placement
from perturbax.storage._schema import StoredLeaf
from perturbax.storage._seal import stays_inside

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
_Shape = Annotated[list[_Count], msgspec.Meta(max_length=64)]
_Sizes = Annotated[list[_Positive], msgspec.Meta(max_length=64)]
_Axes = Annotated[list[str], msgspec.Meta(max_length=64)]
_TypeName = Annotated[str, msgspec.Meta(pattern=r"^[a-z][a-z0-9_]{2,30}$")]
_Leaf = tuple[str, _Shape, str, Literal["jax", "numpy", "python"], bool, _Shape, _TypeName, _Sizes]


class _Saved(TypedDict):
    step: _Count
    extras: Annotated[list[Any], msgspec.Meta(min_length=1)]
    ever_approximate: bool


class _Record(_Saved):
    follows: int
    files: dict[str, tuple[_Count, str]]


class _PatchRecord(_Record):
    previous: _Count


class _Group(TypedDict):
    leaves: Annotated[list[_Count], msgspec.Meta(min_length=1)]
    count: _Positive
    chunk: _Positive
    squares: list[_Count | None]
    members: list[tuple[_Sizes, str, list[_Axes], _Positive]]


class _Pool(TypedDict):
    outer: _Axes
    inner: _Axes
    sizes: _Sizes
    owners: list[_Count]
    groups: Annotated[list[_Group], msgspec.Meta(min_length=1)]


class _Index(TypedDict):
    bits: Literal[1, 2, 4, 8] | None
    everything: bool
    pools: list[_Pool]
    exact: list[tuple[_Count, list[_Count]]]


class _FullRecord(_Record):
    leaves: list[_Leaf]
    names: list[str | None]
    digests: list[list[str]]
    hosts: list[str]
    plain_steps: list[int]
    index: _Index | None


class _Placement(TypedDict):
    hosts: list[str]
    tolerate: _Count
    groups: list[list[int]]
    leaves: list[_Leaf]
    keepers: list[list[Annotated[list[_Count], msgspec.Meta(min_length=1)]] | None]


class _Header(_Saved):
    name: tuple[str, _Count]
    digest: str
    counters: list[tuple[_Count, _Count, str]]
    placement: _Placement
    segments: list[list[str]]
    matrices: list[str]


def check_record(record: dict[str, Any], is_patch: bool, step: int, source: object) -> None:
    with _refusing(source):
        msgspec.convert(record, _PatchRecord if is_patch else _FullRecord)
        _require(record["follows"] < record["step"] == step, "its step is not that of its name")
        _require(all(map(stays_inside, record["files"])), "it names a file outside its folder")
        if is_patch:
            return
        leaves = [_check_leaf(fields) for fields in record["leaves"]]
        for leaf, name, digests in zip(leaves, record["names"], record["digests"], strict=True):
            _require(len(digests) == leaf.num_shards, "a leaf's shards and digests differ")
            _require(stays_inside(name or "") or not digests, "it names an array outside it")
        if record["index"]:
            _check_index(record["index"], leaves, num_ranks=len(record["extras"]))


def check_header(header: dict[str, Any], rank: int, body_size: int, source: object) -> None:
    with _refusing(source):
        msgspec.convert(header, _Header)
        leaves = [_check_leaf(fields) for fields in header["placement"]["leaves"]]
        placement = Placement.from_json(header["placement"])
        size = len(placement.hosts)
        _require(max(rank, placement.tolerate) < size, "it has too few hosts")
        members = [member for group in placement.groups for member in group]
        own = sorted(member for member in members if member >= 0)
        _require(
            own == list(range(size if placement.tolerate else 0))
            and all(~member < size for member in members)
            and all(placement.tolerate < len(group) <= size for group in placement.groups),
            "its groups do not fit its hosts",
        )
        counters = {(i, n): text for i, n, text in header["counters"]}
        for i, (leaf, keepers) in enumerate(zip(leaves, placement.keepers, strict=True)):
            if keepers is not None:
                _require(len(keepers) == leaf.num_shards, "a leaf's shards and keepers differ")
                _require(all(max(ranks) < size for ranks in keepers), "a keeper is not a rank")
                continue
            for n in range(leaf.num_shards):
                found = len(base64.b64decode(counters.pop((i, n), "")))
                _require(found * leaf.num_shards == leaf.nbytes(), "a counter is incomplete")
        _require(not counters, "it has a counter of no leaf")
        _require(body_size == placement.file_size(rank), "its length is not what it describes")
        widths = [len(placement.stripes[s].data) for s, _ in placement.held(rank)]
        _require(
            widths == list(map(len, header["segments"])) and len(widths) == len(header["matrices"]),
            "its checksums are not those it describes",
        )


def _check_leaf(fields: list[Any]) -> StoredLeaf:
    leaf = StoredLeaf.from_json(fields)
    numbers, tail = leaf.numbers, leaf.data_shape[len(leaf.shape) :]
    is_key = leaf.dtype != leaf.data_dtype
    _require(
        (numbers.kind == "b" or jnp.issubdtype(numbers, jnp.number))
        and leaf.data_shape == leaf.shape + tail
        and (len(tail) == 1 and tail[0] <= 64 if is_key else not tail),
        "a leaf's type and data differ",
    )
    sides = zip(leaf.data_shape, leaf.grid, strict=True)
    empty = 0 in leaf.data_shape
    _require(all(parts == 1 if empty else n % parts == 0 for n, parts in sides), "a grid is uneven")
    return leaf


def _check_index(index: _Index, leaves: list[StoredLeaf], num_ranks: int) -> None:
    listed = [i for pool in index["pools"] for group in pool["groups"] for i in group["leaves"]]
    listed += [i for i, _ in index["exact"]]
    _require(sorted(listed) == list(range(len(leaves))), "its index does not list each leaf once")
    _require(bool(index["bits"]) or not index["everything"], "its index is of no policy")
    writers = [(owners, leaves[i].num_shards) for i, owners in index["exact"]]
    for pool in index["pools"]:
        sizes = dict(zip(pool["outer"] + pool["inner"], pool["sizes"], strict=True))
        writers.append((pool["owners"], math.prod(pool["sizes"])))
        for group in pool["groups"]:
            _check_group(group, sizes, leaves)
        _require(len(sizes) == len(pool["sizes"]), "its index repeats an axis")
    for owners, count in writers:
        _require(len(owners) == count and max(owners, default=0) < num_ranks, "a shard has no rank")


def _check_group(group: _Group, sizes: dict[str, int], leaves: list[StoredLeaf]) -> None:
    members, count = group["members"], group["count"]
    used = [sorted(axis for axes in spec for axis in axes) for _, _, spec, _ in members]
    _require(sorted(sizes) in used and group["chunk"] <= count, "its blocks do not fit their cells")
    for i, (shape, dtype, spec, width), j in zip(
        group["leaves"], members, group["squares"], strict=True
    ):
        whole = [n * math.prod(sizes[a] for a in axes) for n, axes in zip(shape, spec, strict=True)]
        size = math.prod(shape)
        _require(
            (tuple(whole), dtype) == (leaves[i].data_shape, leaves[i].data_dtype)
            and width <= size
            and count == -(-size // width)
            and (j is None or (members[j][0] == shape and group["squares"][j] is None)),
            "its blocks do not fit their leaf",
        )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


@contextlib.contextmanager
def _refusing(source: object) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, ValueError, TypeError, LookupError) as error:
        raise DamageError(f"{source} makes no sense ({str(error)[:200]})") from None
