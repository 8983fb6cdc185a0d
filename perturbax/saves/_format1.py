"""Saves of format 1. Orbax laid out their arrays, and their records have all digests."""

import functools
from collections.abc import Sequence

from perturbax.errors import StorageError
from perturbax.formats import LARGEST_SEALED, File, FullIndex, digest, format1
from perturbax.layout.boxes import Pieces
from perturbax.saves import _zarr, filenames
from perturbax.saves._stored import Entry, Stored
from perturbax.storage import Store


def open_save(store: Store, entry: Entry) -> Stored:
    """The one place where a save's format chooses its reader."""
    return (StoredFormat1 if entry.version == 1 else Stored)(store, entry)


class StoredFormat1(Stored):
    @functools.cached_property
    def full(self) -> format1.Full:
        with self.blaming():
            return format1.read_full(self._record, self.entry.name, self._record_path)

    def full_index(self) -> FullIndex:
        return self.full.index

    def common_files(self) -> Sequence[File]:
        """All of them."""
        return self._files

    def check(self, file: File, *, quick: bool) -> None:
        # Taking the marker away is how a checkpoint in a bucket was hidden from Orbax.
        if file.path != filenames.MARKER or self.store.can_move:
            super().check(file, quick=quick)

    def check_part(self, rank: int, *, quick: bool) -> None:
        """No file is known as one rank's."""

    def patch_path(self, rank: int) -> str:
        return format1.PATCH_FILE.format(rank)

    def read_shards(self, shards: Sequence[Sequence[int]]) -> list[Pieces]:
        """These shards of each leaf of a full checkpoint."""
        old, leaves = self.full, self.full.index.schema.leaves
        boxes = {i: list(map(leaves[i].box, some)) for i, some in enumerate(shards) if some}
        pieces: list[Pieces] = [{} for _ in leaves]
        try:
            names = [old.names[i] or "" for i in boxes]
            arrays = _zarr.open_arrays(self.store, f"{self.folders[0]}{self.entry.item}/", names)
            values = _zarr.read_regions(arrays, list(boxes.values()))
        except (ValueError, IndexError) as error:
            self._find_bad_file()
            raise StorageError(
                f"Could not read {self.where()}, though its files are intact: {error}. Try again."
            ) from error
        for i, found in zip(boxes, values, strict=True):
            for shard, box, x in zip(shards[i], boxes[i], found, strict=True):
                if digest(x) != old.digests[i][shard]:
                    self._find_bad_file()
                    raise self.fault(
                        "", f"has a state{leaves[i].path} that does not match its digest"
                    )
                pieces[i][box] = x.view(leaves[i].numbers)
        return pieces

    def _find_bad_file(self) -> None:
        for file in self._files:
            self.check(file, quick=False)

    def _find_body(self, rank: int, data: bytes) -> tuple[str | None, int]:
        return next((x.digest for x in self._files if x.path == self.patch_path(rank)), None), 0

    @functools.cached_property
    def _files(self) -> tuple[File, ...]:
        with self.blaming():
            return format1.read_files(self._record, self._record_path)

    @property
    def _record(self) -> bytes:
        return self.store.read(filenames.record(self.entry.name), limit=LARGEST_SEALED) or b""

    @property
    def _record_path(self) -> str:
        return f"{self.store.root}/{filenames.record(self.entry.name)}"
