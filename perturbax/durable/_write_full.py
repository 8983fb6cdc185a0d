"""The files of a full checkpoint: each rank's part, and then what rank 0 adds for all."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from perturbax.durable import _chunks, _keys, _ocdbt, _places
from perturbax.durable._view import Outline
from perturbax.errors import StorageError
from perturbax.formats import (
    Capture,
    File,
    FullIndex,
    Name,
    RankIndex,
    StoredBlockMap,
    StoredChunk,
    digest,
    seal,
)
from perturbax.layout.boxes import as_bytes
from perturbax.storage import Store, in_parallel


@dataclasses.dataclass
class FullWriter:
    """One rank's work on one full checkpoint. Each method returns the bytes that it leaves."""

    store: Store
    name: Name
    capture: Capture
    outline: Outline

    @functools.cached_property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return _chunks.chunk_shapes(self.capture.schema)

    @property
    def _folder(self) -> str:
        return _places.first_folder(self.store, self.name)

    def write_part(self, rank: int, give_way: Callable[[], object] = lambda: None) -> int:
        """Write the shards that are this rank's to write, and their index.

        Args:
            give_way: Called before each pack, to let a more urgent write go first.
        """
        schema, part = self.capture.schema, self._folder + _keys.rank_part(self.name, rank)
        database, width = _ocdbt.RankDatabase(), _chunks.num_in_flight(schema)
        packs: list[File] = []
        digests: dict[tuple[int, int], list[tuple[str, str]]] = collections.defaultdict(list)
        with ThreadPoolExecutor(width, "perturbax-storage") as threads:
            writes: collections.deque[Future[None]] = collections.deque()
            for batch in _chunks.in_packs(self._own_chunks(rank, digests), schema):
                for path, data in database.pack((key, x.tobytes()) for key, x in batch).items():
                    packs.append(File(path, len(data), digest(data)))
                    give_way()
                    writes.append(threads.submit(self.store.write, part + path, data))
                while len(writes) >= width:
                    writes.popleft().result()
            for write in writes:
                write.result()
        numbers = {pack.path: n for n, pack in enumerate(packs)}
        places = database.locations() if packs else {}
        shards = tuple(
            (
                i,
                shard,
                tuple(StoredChunk(numbers[places[k][0]], places[k][1], x) for k, x in chunks),
            )
            for (i, shard), chunks in digests.items()
        )
        index = seal(RankIndex(self.name, rank, tuple(packs), shards))
        self.store.write(self._folder + _keys.rank_index(self.name, rank), index)
        self.store.write(self._keys_file(rank), database.keys() if packs else b"")
        return len(index) + sum(pack.size for pack in packs)

    def write_common(self, blocks: StoredBlockMap | None) -> int:
        """On rank 0, once all parts are written: write the index, and what Orbax needs."""
        name, schema, store = self.name, self.capture.schema, self.store
        found = in_parallel(store.read, map(self._keys_file, range(schema.num_ranks)))
        if None in found:
            raise StorageError(
                f"Rank 0 does not see the files that rank {found.index(None)} wrote in "
                f"{store.root}. It must be one directory that all hosts share."
            )
        inside = lambda path: path.removeprefix(f"{_keys.ITEM}/")  # noqa: E731
        joined = _ocdbt.join(
            {inside(_keys.rank_part(name, rank)): keys for rank, keys in enumerate(found) if keys},
            self.outline.array_headers(schema, self._shapes),
            inside(_keys.common_part(name)) + "d/",
        )
        files = {f"{_keys.ITEM}/{path}": data for path, data in joined.items()}
        files |= self.outline.files(name, schema, self._shapes)
        if not store.can_move:  # These names are not ours until the commit.
            files = {
                _keys.view_copy(name, k) if k in _keys.VIEW else k: x for k, x in files.items()
            }
        listed = tuple(File(path, len(data), digest(data)) for path, data in files.items())
        files[_keys.full_index(name)] = seal(FullIndex(name, schema, self._shapes, blocks, listed))
        in_parallel(lambda path: store.write(self._folder + path, files[path]), files)
        in_parallel(store.delete, map(self._keys_file, range(schema.num_ranks)))
        return sum(map(len, files.values()))

    def _keys_file(self, rank: int) -> str:
        """By which a rank hands the keys of its database to rank 0."""
        return f"{self._folder}{_keys.rank_part(self.name, rank)}keys"

    def _own_chunks(
        self, rank: int, digests: dict[tuple[int, int], list[tuple[str, str]]]
    ) -> Iterator[_chunks.Chunk]:
        """The chunks that `rank` writes. Each shard's keys and `digests` are noted."""
        schema = self.capture.schema
        for i, shards in enumerate(_chunks.written_by(schema, rank)):
            leaf, shape = schema.leaves[i], self._shapes[i]
            for shard in shards:
                data = as_bytes(self.capture.shard(i, shard))
                rows = data.reshape(-1, math.prod(shape) * leaf.numbers.itemsize)
                for place, row in zip(_chunks.chunk_keys(leaf, shard, shape), rows, strict=True):
                    key = f"{self.outline.names[i]}/{place}"
                    digests[i, shard].append((key, digest(row)))
                    yield key, row
