"""What describes the full checkpoints and patches in the durable directory."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from msgspec import Meta, Struct

from perturbax.formats._blocks import Coding, StoredBlockMap
from perturbax.formats._capture import Stamp
from perturbax.formats._fields import Count, NumRanks, Sizes, require, stays_inside
from perturbax.formats._schema import Schema

EPOCH = r"\d{6,}-[0-9a-f]{8}"  # One writer's time in charge: a number and a random word.
_NAME = re.compile(rf"({EPOCH})\.(\d+)\.(full|spare|patch)-(\d+)")


DEFAULT_ITEM = "default"  # Where both of Orbax's APIs look for a lone item.

# Why a full checkpoint was written: for `force`, for a `full_every` in steps, because it fell due
# by the clock or began the run, or for a restart, a rollback, a notice or the end of a job.
Reason = Literal["forced", "interval", "automatic", "other"]


def is_item_name(name: str) -> bool:
    return stays_inside(name) and "/" not in name


class Name(NamedTuple):
    """Names a full checkpoint or a patch. Later saves sort later, whatever their steps."""

    epoch: Annotated[str, Meta(pattern=rf"^{EPOCH}$")]
    serial: Count  # The writer's count of saves.
    kind: Literal["full", "spare", "patch"]  # "spare" is a full checkpoint of format 1.
    step: Count

    def __str__(self) -> str:
        return f"{self.epoch}.{self.serial}.{self.kind}-{self.step}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _NAME.fullmatch(text)
        return cls(match[1], int(match[2]), match[3], int(match[4])) if match else None  # type: ignore

    @property
    def is_patch(self) -> bool:
        return self.kind == "patch"


class Record(Struct, frozen=True, kw_only=True):
    """Commits a full checkpoint or a patch. Only rank 0 reads and writes records."""

    name: Name
    stamp: Stamp
    follows: int  # Older saves of steps after this one are abandoned.
    exact: bool  # Whether it restores the very bits that were saved.
    num_ranks: NumRanks
    size: Count  # The bytes of all its files but this one.
    # Each rank's `extra` as JSON; one, if all are equal; None, if they have a file of their own.
    extras: tuple[str, ...] | None
    hosts: tuple[str, ...] = ()  # Those that kept snapshots. Of patches, a writer's first says so.
    # Of a patch:
    parent: Name | None = None  # What it builds on.
    coding: Coding | None = None
    # Of a full checkpoint:
    reason: Reason = "other"
    is_final: bool = False  # Whether it is the last of a job that ended cleanly.
    has_keep: bool = False  # Whether its job was given a `keep`.
    aside: tuple[tuple[Name, float], ...] = ()  # What is set aside, and since when.
    content: str = ""  # A digest of its values, which is the same if they are saved again alike.
    plain_steps: tuple[int, ...] = ()  # Steps that others wrote, and that the run has passed.
    items: tuple[str, ...] = (DEFAULT_ITEM,)  # Its folders. The first has the indices.
    parent_folder: Literal["", "full/"] = ""  # Where the folder of its step is.
    version: Literal[1, 2, 3] = 3  # The format of its files.

    @property
    def folder(self) -> str:
        return f"{self.parent_folder}{self.name.step}/"

    def __post_init__(self) -> None:
        require(self.follows < self.stamp.step == self.name.step, "its step is not its name's")
        require(self.extras is None or len(self.extras) in (1, self.num_ranks), "extras are amiss")
        if self.version > 1:
            is_patch = self.name.is_patch
            require(is_patch == bool(self.parent) == bool(self.coding), "it is of another kind")
        require(self.parent is None or self.parent < self.name, "it builds on its own future")
        require(bool(self.items) and all(map(is_item_name, self.items)), "an item is outside it")


class File(NamedTuple):
    """A file of a checkpoint, by its path in the checkpoint's folder."""

    path: str
    size: Count
    digest: str


class FullIndex(Struct, frozen=True):
    """What all ranks need to know of a full checkpoint."""

    name: Name
    schema: Schema
    chunks: tuple[Sizes, ...]  # For each leaf, the shape of the equal parts of its shards.
    blocks: StoredBlockMap | None  # None without a policy.
    files: tuple[File, ...]  # Those that rank 0 adds for Orbax.

    def __post_init__(self) -> None:
        require(all(stays_inside(file.path) for file in self.files), "a file is outside it")
        for leaf, chunk in zip(self.schema.leaves, self.chunks, strict=True):
            sides = zip(leaf.shard_shape, leaf.grid, chunk, strict=True)
            fits = all(n % size == 0 or (parts == 1 and size < n) for n, parts, size in sides)
            require(fits, "a chunk does not divide its shard")
        if self.blocks:
            self.blocks.check(self.schema)


class StoredChunk(NamedTuple):
    """Where consecutive bytes of a shard are kept."""

    pack: Count  # An index into `RankIndex.packs`.
    offset: Count
    digest: str  # Taken from memory, before the write.


class RankIndex(Struct, frozen=True):
    """What one rank wrote of a full checkpoint."""

    name: Name
    rank: Count
    packs: tuple[File, ...]  # They are checked by their chunks, so their own digests may be empty.
    shards: tuple[tuple[Count, Count, tuple[StoredChunk, ...]], ...]  # Leaf, shard, and its chunks.
    items: tuple[str, ...] = ()  # The one that each pack is in, unless all are in the first.

    def __post_init__(self) -> None:
        require(all(stays_inside(pack.path) for pack in self.packs), "a file is outside it")
        require(len(self.items) in (0, len(self.packs)), "its packs and their items differ")
        require(all(map(is_item_name, self.items)), "an item is outside it")
        used = (chunk.pack for _, _, chunks in self.shards for chunk in chunks)
        require(max(used, default=-1) < len(self.packs), "a chunk is in no file")


class PatchHeader(Struct, frozen=True):
    """Starts the one object that a rank writes for a patch."""

    name: Name
    rank: Count
    size: Count  # Of what follows,
    digest: str  # and its digest.
