"""The files of a full checkpoint: each rank's part, what rank 0 adds for all, and reading them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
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
    StoredLeaf,
    Wanted,
    digest,
    seal,
)
from perturbax.layout.boxes import Box, Pieces, allocate, as_bytes, box_shape, overlap
from perturbax.saves import _chunks, _ocdbt, filenames
from perturbax.saves._format1 import StoredFormat1
from perturbax.saves._stored import Stored
from perturbax.saves._view import Items, Outline, step_files
from perturbax.storage import Store, in_parallel
from perturbax.threads import Threads


class Written(Struct, array_like=True):
    """What one rank has written of a full checkpoint."""

    size: int
    content: str  # A digest of its values.
    files: list[File]  # Those that other items' handlers made.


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
        """Write the shards that are this rank's to write, and their index.

        Args:
            give_way: Called before each pack, to let a more urgent write go first.
        """
        packs: list[File] = []
        owners, shards, databases = [], [], {}
        for item, outline in self._trees.items():
            database, digests = _ocdbt.RankDatabase(), collections.defaultdict(list)
            part = self.folder + filenames.rank_part(self.name, item, rank)
            chunks = self._own_chunks(outline, rank, digests)
            if not (new := self._write_packs(part, database, chunks, give_way)):
                continue
            numbers, places = (
                {x.path: n for n, x in enumerate(new, len(packs))},
                database.locations(),
            )
            for (i, shard), found in digests.items():
                stored = (
                    StoredChunk(numbers[places[key][0]], places[key][1], x) for key, x in found
                )
                shards.append((i, shard, tuple(stored)))
            packs, owners = packs + new, owners + [item] * len(new)
            databases[item] = database.keys()
        items = () if set(owners) <= {self._home} else tuple(owners)
        index = seal(RankIndex(self.name, rank, tuple(packs), tuple(shards), items))
        others = self._in_view(self.items.files if self.items else {})
        own = {filenames.rank_index(self.name, self._home, rank): index}
        self._write(others | own | {self._keys_file(rank): msgspec.msgpack.encode(databases)})
        size = len(index) + sum(pack.size for pack in packs) + sum(map(len, others.values()))
        content = digest(*(x.digest.encode() for _, _, chunks in shards for x in chunks))
        return Written(size, content, _describe(others))

    def write_common(self, blocks: StoredBlockMap | None, parts: Sequence[Written]) -> int:
        """On rank 0, once all `parts` are written: write the index, and what Orbax needs."""
        name, schema, store = self.name, self.capture.schema, self.store
        handed = [self.folder + self._keys_file(rank) for rank in range(schema.num_ranks)]
        if None in (found := in_parallel(store.read, handed)):
            raise StorageError(
                f"Rank 0 does not see the files that rank {found.index(None)} wrote in "
                f"{store.root}. It must be one directory that all hosts share."
            )
        databases = [msgspec.msgpack.decode(data or b"") for data in found]
        view, files = step_files(self.items), {}
        for item, outline in self._trees.items():
            start = len(item) + 1
            ranks = {
                filenames.rank_part(name, item, rank)[start:]: keys[item]
                for rank, keys in enumerate(databases)
                if item in keys
            }
            headers = outline.array_headers(schema, self._shapes)
            joined = _ocdbt.join(ranks, headers, filenames.common_part(name, item)[start:] + "d/")
            own = outline.files(schema, self._shapes, self.items.strings if self.items else {})
            own[filenames.MANIFEST] = joined.pop(filenames.MANIFEST)
            view |= {f"{item}/{path}": data for path, data in own.items()}
            files |= {f"{item}/{path}": data for path, data in joined.items()}
        files |= self._in_view(view)
        # If the handlers of two ranks wrote different bytes to one path, either may be there.
        written = dict.fromkeys(file for part in parts for file in part.files)
        versions = collections.Counter(file.path for file in written)
        listed = {file.path: file for file in written if versions[file.path] == 1}
        listed |= {file.path: file for file in _describe(files)}
        index = FullIndex(name, schema, self._shapes, blocks, tuple(listed.values()))
        self._write(files := files | {filenames.full_index(name, self._home): seal(index)})
        in_parallel(store.delete, handed)
        return sum(map(len, files.values()))

    def _write_packs(
        self,
        part: str,
        database: _ocdbt.RankDatabase,
        chunks: Iterator[_chunks.Chunk],
        give_way: Callable[[], object],
    ) -> list[File]:
        packs, width = [], _chunks.num_in_flight(self.capture.schema)
        with Threads(width, "perturbax-storage") as threads:
            writes: collections.deque[Future[None]] = collections.deque()
            for batch in _chunks.in_packs(chunks, self.capture.schema):
                for path, data in database.pack((key, x.tobytes()) for key, x in batch).items():
                    packs.append(File(path, len(data), digest(data)))
                    give_way()
                    writes.append(threads.submit(self.store.write, part + path, data))
                while len(writes) >= width:
                    writes.popleft().result()
            for write in writes:
                write.result()
        return packs

    def _write(self, files: Mapping[str, bytes]) -> None:
        in_parallel(lambda path: self.store.write(self.folder + path, files[path]), files)

    def _in_view(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """In a bucket, the fixed names are not ours until the commit."""
        above = "" if self.store.can_move else filenames.view_copies(self.name, self._home)
        return {above + path: data for path, data in files.items()}

    def _keys_file(self, rank: int) -> str:
        """By which a rank hands the keys of its databases to rank 0."""
        return filenames.rank_part(self.name, self._home, rank) + "keys"

    def _own_chunks(
        self, outline: Outline, rank: int, digests: dict[tuple[int, int], list[tuple[str, str]]]
    ) -> Iterator[_chunks.Chunk]:
        """The chunks that `rank` writes of one item. Each shard's keys and `digests` are noted."""
        schema = self.capture.schema
        own = _chunks.written_by(schema, rank)[outline.span]
        for i, (known_as, shards) in enumerate(zip(outline.names, own, strict=True), outline.first):
            leaf, shape = schema.leaves[i], self._shapes[i]
            for shard in shards:
                data = as_bytes(self.capture.shard(i, shard))
                rows = data.reshape(-1, math.prod(shape) * leaf.numbers.itemsize)
                for place, row in zip(_chunks.chunk_keys(leaf, shard, shape), rows, strict=True):
                    digests[i, shard].append((f"{known_as}/{place}", digest(row)))
                    yield f"{known_as}/{place}", row


def item_names(items: Items | None) -> tuple[str, ...]:
    return tuple(items.handlers) if items else (DEFAULT_ITEM,)


def shards_to_write(schema: Schema, rank: int) -> Iterator[tuple[int, int]]:
    """The leaf and shard of each that `rank` needs for a full checkpoint."""
    return ((i, n) for i, some in enumerate(_chunks.written_by(schema, rank)) for n in some)


def _describe(files: Mapping[str, bytes]) -> list[File]:
    return [File(path, len(data), digest(data)) for path, data in files.items()]


class _Wanted(NamedTuple):
    """A chunk in a pack, and the memory that it is read into."""

    offset: int
    digest: str
    out: np.ndarray


def read_boxes(stored: Stored, index: FullIndex, wanted: Wanted) -> list[Pieces]:
    """For each leaf, pieces that cover its `wanted` boxes. It reads the chunks that meet those."""
    pairs = zip(index.schema.leaves, wanted, strict=True)
    shards = [leaf.touching(boxes) for leaf, boxes in pairs]
    if isinstance(stored, StoredFormat1):
        return stored.read_shards(shards)
    return read_shards(stored, index, shards, wanted)


def read_shards(
    stored: Stored, index: FullIndex, shards: Sequence[Sequence[int]], within: Wanted | None = None
) -> list[Pieces]:
    """These shards of each leaf, or as much of them as covers `within`.

    It reads only their bytes, and their writers' indices.
    """
    schema = index.schema
    by_rank = collections.defaultdict(list)
    for i, some in enumerate(shards):
        for shard in some:
            by_rank[_chunks.writer_of(schema, i, shard)].append((i, shard))
    pieces: list[Pieces] = [{} for _ in schema.leaves]
    packs: dict[str, list[_Wanted]] = collections.defaultdict(list)

    def find(rank: int) -> None:
        own = stored.rank_index(rank)
        chunks = {(i, shard): some for i, shard, some in own.shards}
        paths = [pack.path for pack in stored.packs(own)]
        for i, shard in by_rank[rank]:
            leaf, found = schema.leaves[i], chunks.get((i, shard), ())
            if len(found) * math.prod(index.chunks[i]) != math.prod(leaf.shard_shape):
                raise stored.fault(
                    stored.rank_index_path(rank), f"lacks chunks of state{leaf.path}"
                )
            part_of = _some_chunks(leaf, shard, index.chunks[i], within[i]) if within else None
            for box, numbers in part_of or [(leaf.box(shard), range(len(found)))]:
                pieces[i][box] = values = allocate(box_shape(box), leaf.numbers)
                for n, out in zip(numbers, as_bytes(values).reshape(len(numbers), -1), strict=True):
                    packs[paths[found[n].pack]].append(
                        _Wanted(found[n].offset, found[n].digest, out)
                    )

    def read(path: str) -> None:
        for run in _runs(packs[path]):
            stored.read_into(path, run[0].offset, [each.out for each in run])
            if any(digest(each.out) != each.digest for each in run):
                raise stored.fault(path, "does not match its digest")

    in_parallel(find, by_rank, width=8)
    in_parallel(read, packs, width=max(_chunks.num_in_flight(schema), 4))
    return pieces


def _some_chunks(
    leaf: StoredLeaf, shard: int, chunk: tuple[int, ...], boxes: Sequence[Box]
) -> list[tuple[Box, Sequence[int]]] | None:
    """The box and the number of each of a shard's chunks that meets `boxes`; None if all do."""
    if (own := leaf.box(shard)) in boxes:
        return None
    near = [box for box in boxes if overlap(box, own) is not None]
    chunks = list(_chunks.chunk_boxes(leaf, shard, chunk))
    some = [(x, [n]) for n, x in enumerate(chunks) if any(overlap(x, box) for box in near)]
    return list(some) if len(some) < len(chunks) else None


def _runs(chunks: list[_Wanted]) -> list[list[_Wanted]]:
    """Chunks that follow each other in a pack are read with one request."""
    runs: list[list[_Wanted]] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.offset):
        if runs and runs[-1][-1].offset + len(runs[-1][-1].out) == chunk.offset:
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    return runs
