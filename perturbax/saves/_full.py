"""The files of a full checkpoint: each rank's part, and what rank 0 adds for all."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from perturbax.errors import StorageError
from perturbax.formats import (
    DEFAULT_ITEM,
    Capture,
    File,
    FullIndex,
    Name,
    RankIndex,
    Schema,
    StoredBlockMap,
    StoredChunk,
    digest,
    seal,
)
from perturbax.layout.boxes import Box, as_bytes
from perturbax.saves import _chunks, _ocdbt, filenames
from perturbax.saves._view import Items, Outline, describe_array, step_files
from perturbax.storage import Store, in_parallel

_PACKS_AT_A_TIME = 8


class Written(Struct, array_like=True):
    """What one rank has written of a full checkpoint."""

    size: int
    content: str  # A digest of its values.
    files: list[File]  # Those that other items' handlers made.
    packs: list[tuple[str, int]] = []  # The item and the size of each, in order.


class _Chunk(NamedTuple):
    leaf: int
    shard: int
    box: Box
    size: int


class _Pack(NamedTuple):
    item: str
    path: str
    chunks: list[_Chunk]

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


@dataclasses.dataclass
class FullWriter:
    """One rank's work on one full checkpoint, in `folder`."""

    store: Store
    name: Name
    folder: str
    capture: Capture
    outline: Outline
    items: Items | None = None

    @functools.cached_property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return _chunks.chunk_shapes(self.capture.schema)

    @functools.cached_property
    def _trees(self) -> dict[str, Outline]:
        if self.items is None:
            return {DEFAULT_ITEM: self.outline}
        return self.items.outlines(self.outline)

    @property
    def _home(self) -> str:
        return item_names(self.items)[0]

    def write_part(self, rank: int, give_way: Callable[[], object] = lambda: None) -> Written:
        """Write the shards that are this rank's to write, straight from the capture, and an index.

        Args:
            give_way: Called before each pack, to let a more urgent write go first.
        """
        packs = [pack for item in self._trees for pack in self._plan_packs(item, rank)]

        def write(pack: _Pack) -> list[str]:
            parts = [as_bytes(self.capture.read(x.leaf, x.box)) for x in pack.chunks]
            digests = list(map(digest, parts))
            give_way()
            folder = self.folder + filenames.rank_part(self.name, pack.item, rank)
            self.store.write(folder + pack.path, *parts)
            return digests

        digests, shards = in_parallel(write, packs, _PACKS_AT_A_TIME), collections.defaultdict(list)
        for n, (pack, found) in enumerate(zip(packs, digests, strict=True)):
            offsets = itertools.accumulate((x.size for x in pack.chunks), initial=0)
            for chunk, offset, text in zip(pack.chunks, offsets, found, strict=False):
                shards[chunk.leaf, chunk.shard].append(StoredChunk(n, offset, text))
        listed = tuple((*key, tuple(shards[key])) for key in sorted(shards))
        files = tuple(File(pack.path, pack.size, "") for pack in packs)
        items = tuple(pack.item for pack in packs)
        index = seal(RankIndex(self.name, rank, files, listed, items * ({*items} != {self._home})))
        others = self._in_view(self.items.files if self.items else {})
        self._write(others | {filenames.rank_index(self.name, self._home, rank): index})
        size = len(index) + sum(pack.size for pack in packs) + sum(map(len, others.values()))
        content = digest(*(x.digest.encode() for _, _, chunks in listed for x in chunks))
        return Written(size, content, _describe(others), [(x.item, x.size) for x in packs])

    def write_common(self, blocks: StoredBlockMap | None, parts: Sequence[Written]) -> int:
        """On rank 0, once all `parts` are written: write the index, and what Orbax needs."""
        name, schema = self.name, self.capture.schema
        self._check_shared()
        view, files = step_files(self.items), {}
        for item, outline in self._trees.items():
            database = self._make_database(item, parts)
            own = outline.files(schema, self._shapes, self.items.strings if self.items else {})
            own[filenames.MANIFEST] = database.pop(filenames.MANIFEST)
            view |= {f"{item}/{path}": data for path, data in own.items()}
            files |= {f"{item}/{path}": data for path, data in database.items()}
        files |= self._in_view(view)
        # If the handlers of two ranks wrote different bytes to one path, either may be there.
        written = dict.fromkeys(file for part in parts for file in part.files)
        versions = collections.Counter(file.path for file in written)
        listed = {file.path: file for file in written if versions[file.path] == 1}
        listed |= {file.path: file for file in _describe(files)}
        index = FullIndex(name, schema, self._shapes, blocks, tuple(listed.values()))
        self._write(files := files | {filenames.full_index(name, self._home): seal(index)})
        return sum(map(len, files.values()))

    def _plan_packs(self, item: str, rank: int) -> list[_Pack]:
        schema, stream = self.capture.schema, []
        own = _chunks.written_by(schema, rank)
        for i in _chunks.stream_order(schema, self._trees[item].span):
            leaf, shape = schema.leaves[i], self._shapes[i]
            size = math.prod(shape) * leaf.numbers.itemsize
            for n in own[i]:
                stream += (_Chunk(i, n, box, size) for box in _chunks.chunk_boxes(leaf, n, shape))
        sizes = [chunk.size for chunk in stream]
        spans = _chunks.cut_into_packs(sizes, is_first_item=item == self._home)
        return [
            _Pack(item, filenames.pack(n), stream[x.start : x.stop]) for n, x in enumerate(spans)
        ]

    def _make_database(self, item: str, parts: Sequence[Written]) -> dict[str, bytes]:
        """Its files, by their paths in `item`."""
        schema, outline, paths, sizes = self.capture.schema, self._trees[item], [], []
        totals = np.zeros(len(parts), np.int64)
        for rank, part in enumerate(parts):
            own = [size for owner, size in part.packs if owner == item]
            folder = filenames.rank_part(self.name, item, rank).removeprefix(f"{item}/")
            paths += [folder + filenames.pack(n) for n in range(len(own))]
            sizes += own
            totals[rank] = sum(own)
        # With all streams end to end: where each pack starts, and each rank's first.
        starts, firsts = np.cumsum([0, *sizes]), totals.cumsum() - totals
        arrays = []
        for i, writers, offsets in _chunks.locate_chunks(schema, self._shapes, outline.span):
            places = (firsts[writers, None] + offsets).ravel()
            packs = np.searchsorted(starts, places, "right") - 1
            known_as = outline.names[i - outline.first]
            parts_of = schema.leaves[i], self._shapes[i], packs, places - starts[packs]
            arrays.append(describe_array(known_as, *parts_of))
        path = filenames.common_part(self.name, item).removeprefix(f"{item}/") + filenames.pack(0)
        return _ocdbt.make_database(arrays, paths, path)

    def _check_shared(self) -> None:
        ranks = range(1, self.capture.schema.num_ranks)
        keys = [self.folder + filenames.rank_index(self.name, self._home, rank) for rank in ranks]
        if None in (found := in_parallel(lambda key: self.store.read(key, 0, 1), keys)):
            raise StorageError(
                f"Rank 0 does not see the files that rank {ranks[found.index(None)]} wrote in "
                f"{self.store.root}. It must be one directory that all hosts share."
            )

    def _write(self, files: Mapping[str, bytes]) -> None:
        in_parallel(lambda path: self.store.write(self.folder + path, files[path]), files)

    def _in_view(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """In a bucket, the fixed names are not ours until the commit."""
        above = "" if self.store.can_move else filenames.view_copies(self.name, self._home)
        return {above + path: data for path, data in files.items()}


def item_names(items: Items | None) -> tuple[str, ...]:
    return tuple(items.handlers) if items else (DEFAULT_ITEM,)


def boxes_to_write(schema: Schema, rank: int) -> Iterator[tuple[int, Box]]:
    """The leaf and box of each shard that `rank` needs for a full checkpoint."""
    pairs = enumerate(_chunks.written_by(schema, rank))
    return ((i, schema.leaves[i].box(n)) for i, some in pairs for n in some)


def _describe(files: Mapping[str, bytes]) -> list[File]:
    return [File(path, len(data), digest(data)) for path, data in files.items()]
